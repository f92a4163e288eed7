"""Made-up text, batches and clicks, so that a check needs no data and no download."""

from pathlib import Path
from typing import Any

import numpy as np

from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.clicks.rows import ClickRows

_SPECIAL_TOKENS = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
_SENTENCE_TOKENS = 16


def zipf_ids(random: np.random.Generator, count: int, bound: int) -> Ints:
    """Draw ids below `bound` with a few very frequent ones, as words and categories have."""
    return (bound ** random.random(count)).astype(np.int64) - 1


def write_corpus(folder: Path, lengths: Ints, vocab_size: int) -> dict[str, Any]:
    """Write documents of so many tokens, and return the settings of `train` that read them."""
    words = np.array([f"w{index}" for index in range(vocab_size - len(_SPECIAL_TOKENS))])
    tokens = words[zipf_ids(np.random.default_rng(0), int(lengths.sum()), len(words))]

    def as_lines(document: list[str]) -> str:
        starts = range(0, len(document), _SENTENCE_TOKENS)
        return "".join(" ".join(document[at : at + _SENTENCE_TOKENS]) + "\n" for at in starts)

    documents = np.split(tokens, offsets_of(lengths)[1:-1])
    (text := folder / "text.txt").write_text("\n".join(as_lines(d.tolist()) for d in documents))
    (vocabulary := folder / "vocab.txt").write_text("\n".join([*_SPECIAL_TOKENS, *words]) + "\n")
    return {
        "recipe": "fast",
        "input_files": text,
        "vocab_file": vocabulary,
        "input_format": "sentences",
        "prepare_workers": 1,
        "context_start": False,
        "do_eval": False,
    }


def masked_batch(lengths: Ints, vocab_size: int) -> MaskedBatch:
    random, tokens = np.random.default_rng(0), int(lengths.sum())
    positions = np.flatnonzero(random.random(tokens) < 0.15)
    return MaskedBatch(
        input_ids=zipf_ids(random, tokens, vocab_size),
        segment_ids=np.zeros(tokens, np.int64),
        offsets=offsets_of(lengths),
        masked_positions=positions,
        masked_labels=zipf_ids(random, len(positions), vocab_size),
    )


def click_rows(rows: int, dense_features: int, tables: int, table_rows: int) -> ClickRows:
    """A cell has up to two ids."""
    random = np.random.default_rng(0)
    counts = random.integers(0, 3, (rows, tables), np.uint16)
    return ClickRows(
        labels=(random.random(rows) < 0.25).astype(np.uint8),
        dense=random.standard_normal((rows, dense_features), np.float32),
        counts=counts,
        ids=zipf_ids(random, int(counts.sum()), table_rows).astype(np.uint32),
    )
