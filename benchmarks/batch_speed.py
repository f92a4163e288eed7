"""How many tokens a second the batch thread makes for a ModernBERT, on one core.

A step's batch is sampled, read from the token store, masked and laid out as on CUDA. The tensors
stay on the host, so pinning them and starting their copies is not counted.
"""

import argparse
import statistics
import sys
import tempfile
from itertools import islice
from unittest.mock import patch

import torch
from measuring import machine, rates

import forerun
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.curriculum_sampler import PlainSampler
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.masking import Masker
from forerun.data.batching.negative_samples import NegativeSampler
from forerun.data.batching.sampling import Cursor, TokenBudgetSampler
from forerun.data.curriculum.schedules import Schedules
from forerun.distributed.parallelize import DataParallel
from forerun.models.attention import VariableLengthLayout
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.tasks.execution import Execution
from forerun.tasks.mlm.task import MaskedLM

STEP_TOKENS, STEPS_A_ROUND, TARGET = 32_768, 20, 5e6
SETTINGS = forerun.TrainSettings(data_dir=".", output_dir=".")


def batch_maker(store, length, *, fused):
    config, size = ModernBertConfig.of_size("small", len(store.vocabulary)), STEP_TOKENS // length
    with torch.device("meta"):
        model = ModernBert(config)
    examples = SpanExamples(store, length, Masker(store.vocabulary, SETTINGS), SETTINGS.seed)
    sampler = PlainSampler(examples, TokenBudgetSampler(STEP_TOKENS))
    task = MaskedLM(
        model=model,
        parallel=DataParallel(model),
        vocabulary=store.vocabulary,
        examples=examples,
        batch_scheduler=BatchScheduler(Schedules(SETTINGS.efficiency, {}, length), sampler, 2),
        negative_sampler=NegativeSampler(store.token_counts, config.vocab_size, 4096, seed=0),
        matching_weight=1.0,
        evaluation=None,
        token_counts=store.token_counts,
        max_seq_length=length,
        global_batch_size=size,
        execution=Execution(
            device=torch.device("cpu"),
            precision="bf16",
            micro_batch_size=size,
            length=length,
            compile=True,
            fused_attention=fused,
            prefetch=0,
        ),
    )
    batches = task.batches(Cursor())
    next(batches)  # The first one loads the compiled loops.
    return lambda: sum(batch.tokens for batch in islice(batches, STEPS_A_ROUND))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab_file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    files, met = {"input_files": arguments.corpus, "vocab_file": arguments.vocab_file}, True
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(VariableLengthLayout, "works", return_value=True),
    ):
        forerun.prepare(forerun.PrepareSettings(**files, data_dir=folder))
        store = forerun.TokenStore(folder)
        for length in 128, 1024:
            layouts = {"CUDA's layout": True, "the plain layout": False}
            makers = {name: batch_maker(store, length, fused=on) for name, on in layouts.items()}
            for name, values in rates(makers, arguments.rounds).items():
                median, spread = (
                    statistics.median(values),
                    f"{min(values):,.0f} to {max(values):,.0f}",
                )
                print(f"length {length}, {name}: {median:,.0f} tokens/s ({spread})")
                met &= median >= TARGET or not layouts[name]
    print(f"At least {TARGET:,.0f} tokens/s in CUDA's layout: {'met' if met else 'MISSED'}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
