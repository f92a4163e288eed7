"""transformers is the judge of a model: it takes the examples one to a padded row."""

from itertools import pairwise

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.models.heads import collate_masked
from forerun.models.inputs import PackedCollator
from forerun.models.pretrained import Pretrained

CPU = torch.device("cpu")
LENGTHS = [64, 5, 63, 17, 3, 40, 18]


def shaken_pair(folder, judge):
    """The judge with weights far from their start, and forerun's reading of it."""
    with torch.no_grad():
        for parameter in judge.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    judge.save_pretrained(folder)
    return Pretrained(folder).load().eval(), judge.eval()


def random_batch(vocab_size, lengths=LENGTHS, segments=2):
    rng = np.random.default_rng(0)
    offsets = offsets_of(np.array(lengths))
    total = offsets[-1]
    masked = np.flatnonzero(rng.random(total) < 0.2)
    ids, labels = rng.integers(2, vocab_size, total), rng.integers(1, vocab_size, len(masked))
    return MaskedBatch(ids, rng.integers(0, segments, total), offsets, masked, labels)


def judge_results(judge, batch):
    def rows(values, padding=0):
        parts = [torch.from_numpy(values[a:b]) for a, b in pairwise(batch.offsets)]
        return pad_sequence(parts, batch_first=True, padding_value=padding)

    labels = np.full_like(batch.input_ids, -100)
    labels[batch.masked_positions] = batch.masked_labels
    output = judge(
        input_ids=rows(batch.input_ids, judge.config.pad_token_id),
        **({"token_type_ids": rows(batch.segment_ids)} if batch.segment_ids.any() else {}),
        attention_mask=rows(np.ones_like(labels)),
        labels=rows(labels, -100),
    )
    output.loss.backward()
    tied = ".decoder.bias", "decoder.weight"
    named = judge.named_parameters(remove_duplicate=False)
    gradients = {name: parameter.grad for name, parameter in named if not name.endswith(tied)}
    return output.logits[rows(labels, -100) != -100], output.loss, gradients


def own_results(model, batch, collate=None):
    collate = collate or PackedCollator(CPU, rotary_window=model.config.rotary_window)
    (inputs, targets), count = collate_masked(collate, batch), len(batch.masked_labels)
    model.zero_grad()
    loss = model(inputs, targets)[0] / count
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return (
        model.logits(model.encode(inputs))[:count].cpu(),
        loss.cpu(),
        model.names.to_transformers(gradients),
    )


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
