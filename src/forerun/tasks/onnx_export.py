"""An encoder as ONNX, with the inputs and outputs that transformers' model of its kind has.

forerun's modules take packed batches, which a server would have to lay out. So the graph is traced
from transformers' module, loaded from the export, and is then checked against forerun's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.data.batching.labelled import TokenizedSequences
from forerun.data.batching.ragged import padded
from forerun.data.batching.sequences import PackedBatch
from forerun.data.corpus.vocabulary import PAD, Vocabulary
from forerun.files.extras import import_extra
from forerun.models.embedder import Embedder
from forerun.models.heads import PretrainingModel
from forerun.models.inputs import PackedCollator
from forerun.models.onnx_files import Sample, write_onnx
from forerun.models.sentence_head import SentenceHead
from forerun.models.tuned import TunedModel
from forerun.tasks.execution import encoder_of

_OUTPUTS = {
    "Model": ("sentence_embedding",),
    "ForQuestionAnswering": ("start_logits", "end_logits"),
}
_PER_SEQUENCE = ("Model", "ForSequenceClassification")
# Plain prose, since int8's error on random ids would say little about its error on text.
_TEXTS = (
    "The river rose two metres overnight, and the bridge to the old town was closed until Friday.",
    "Who pays for the repairs?",
    "Patients who took the drug for six months slept better, but reported more headaches.",
    "I liked the first half of the film. The ending, sadly, made no sense at all.",
)
_LONGEST_CHECKED = 512


def export_onnx(
    folder: Path,
    exported: Path,
    model: PretrainingModel | TunedModel,
    vocabulary: Vocabulary,
    *,
    int8: bool,
) -> None:
    """`exported` holds the model in transformers' format, and `folder` is being staged."""
    architecture = model.architecture if isinstance(model, TunedModel) else "ForMaskedLM"
    library = import_extra("transformers", "onnx", "--format onnx")
    factory = getattr(library, "AutoModel" + architecture.removeprefix("Model"))
    with _muted(library):
        module = factory.from_pretrained(
            exported, trust_remote_code=False, attn_implementation="eager"
        )
        outputs = _OUTPUTS.get(architecture, ("logits",))
        served = _Served(module, outputs, model.head if isinstance(model, Embedder) else None)
        is_per_token = architecture not in _PER_SEQUENCE
        samples = [
            _sample(model.eval(), batch, vocabulary, outputs, is_per_token)
            for batch in _batches(model, vocabulary)
        ]
        axes = {name: {0: "batch", 1: "sequence"} for name in samples[0].inputs}
        write_onnx(folder, served, samples, axes, int8=int8)


class _Served(nn.Module):
    def __init__(
        self, module: nn.Module, outputs: Sequence[str], head: SentenceHead | None
    ) -> None:
        super().__init__()
        self.module, self.outputs, self.head = module, outputs, head

    def forward(self, input_ids: Tensor, attention_mask: Tensor, *segment_ids: Tensor) -> Any:
        """The inputs are [batch, sequence], padded on the right."""
        segments = {"token_type_ids": segment_ids[0]} if segment_ids else {}
        result = self.module(input_ids=input_ids, attention_mask=attention_mask, **segments)
        if not self.head:
            return tuple(result[name] for name in self.outputs)
        states, is_real = result.last_hidden_state, attention_mask[:, :, None] > 0
        vectors = torch.cat([_pool(states, is_real, mode) for mode in self.head.pooling], dim=1)
        return F.normalize(vectors, dim=1) if self.head.normalizes else vectors


def _pool(states: Tensor, is_real: Tensor, mode: str) -> Tensor:
    """Reduce [batch, sequence, hidden] states over the tokens that are no padding."""
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(~is_real, -torch.inf).amax(1)
    lengths = is_real.to(states).sum(1)
    return states.masked_fill(~is_real, 0).sum(1) / (lengths if mode == "mean" else lengths.sqrt())


def _batches(model: nn.Module, vocabulary: Vocabulary) -> Iterator[PackedBatch]:
    """Yield some texts to trace, a lone short one, and pairs of which one is as long as can be."""
    config = encoder_of(model).config
    length = min(config.max_length, _LONGEST_CHECKED)
    long_pair = " ".join(_TEXTS), " ".join(_TEXTS * (length // len(_TEXTS)))
    for texts, limit in (
        ([(text,) for text in _TEXTS[:3]], min(length, 16)),
        ([_TEXTS[1:2]], length),
        ([long_pair, _TEXTS[2:]], length),
    ):
        sequences = TokenizedSequences.of_texts(
            texts, vocabulary, limit, has_segments=config.has_segments
        )
        yield sequences.pack(np.arange(len(sequences)))


@torch.no_grad()
def _sample(
    model: PretrainingModel | TunedModel,
    batch: PackedBatch,
    vocabulary: Vocabulary,
    names: Sequence[str],
    is_per_token: bool,
) -> Sample:
    config, lengths = encoder_of(model).config, np.diff(batch.offsets)
    longest = int(lengths.max())
    arrays = {
        "input_ids": padded(batch.input_ids, lengths, longest, vocabulary.id_of(PAD)),
        "attention_mask": padded(np.ones_like(batch.input_ids), lengths, longest),
    }
    if config.has_segments:
        arrays["token_type_ids"] = padded(batch.segment_ids, lengths, longest)
    inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}

    collate = PackedCollator(torch.device("cpu"), rotary_window=config.rotary_window)
    if isinstance(model, TunedModel):
        rows = model.outputs(collate(batch, batch.offsets[:-1]))
    else:
        rows = model.logits(model.encode(collate(batch, np.arange(len(batch.input_ids)))))
    outputs = rows[: len(batch)]
    if is_per_token:
        outputs = torch.full((len(batch), longest, rows.shape[1]), torch.nan)
        outputs[inputs["attention_mask"] > 0] = rows[: len(batch.input_ids)]
    parts = outputs.unbind(-1) if len(names) > 1 else (outputs,)
    return Sample(inputs, dict(zip(names, parts, strict=True)))


@contextmanager
def _muted(transformers: Any) -> Iterator[None]:
    """transformers would show a progress bar, and list the heads that it has no use for."""
    console = transformers.utils.logging
    verbosity, has_bars = console.get_verbosity(), console.is_progress_bar_enabled()
    console.set_verbosity_error()
    console.disable_progress_bar()
    try:
        yield
    finally:
        console.set_verbosity(verbosity)
        if has_bars:
            console.enable_progress_bar()
