"""BERT's pre-training examples in one form, whichever script wrote them.

Google's, ALBERT's and QunBB's TensorFlow scripts list the predictions in a fixed number of slots.
QunBB's PyTorch script uses transformers' names and gives a label to every position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.formats.tfrecord.example import decode_column, parse_feature, split_features
from forerun.formats.tfrecord.framing import BadRecord

LIMIT_ID = 1 << 22
LIMIT_SEQUENCE_LENGTH = 1 << 20

_NOT_PREDICTED = -100
# These name the mask, the segments and the pair label, by whether every position has a label.
_NAMES = {
    False: ("input_mask", "segment_ids", "next_sentence_labels"),
    True: ("attention_mask", "token_type_ids", "next_sentence_label"),
}

_Predictions = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]


@dataclass(frozen=True)
class PretrainingBatch:
    """The examples are padded. A slot without a prediction has position, id and weight 0."""

    input_ids: NDArray[np.int64]  # [examples, sequence length], already masked
    lengths: NDArray[np.int64]  # [examples]
    segment_ids: NDArray[np.int64]  # [examples, sequence length]
    masked_positions: NDArray[np.int64]  # [examples, slots]
    masked_ids: NDArray[np.int64]  # [examples, slots], the original tokens
    masked_weights: NDArray[np.float32]  # [examples, slots]
    pair_labels: NDArray[np.int64] | None  # [examples]; 1 is swapped or random

    def original_tokens(self) -> NDArray[np.int64]:
        """Return the tokens before masking, without padding, as `[tokens]`."""
        tokens = self.input_ids.copy()
        rows, slots = np.nonzero(self.masked_weights)
        tokens[rows, self.masked_positions[rows, slots]] = self.masked_ids[rows, slots]
        return tokens[np.arange(tokens.shape[1]) < self.lengths[:, None]]


@dataclass(frozen=True)
class RecordLayout:
    """All records of a data set have these in common."""

    sequence_length: int
    prediction_slots: int  # With labels per position, a batch is padded to at least this many.
    has_pairs: bool
    labels_per_position: bool

    @classmethod
    def of(cls, record: bytes) -> "RecordLayout":
        widths = {name: len(parse_feature(f)[1]) for name, f in split_features(record).items()}
        if "input_ids" not in widths or not widths.keys() & {"masked_lm_positions", "labels"}:
            cause = (
                "is not a BERT pre-training example, which has input_ids and either "
                f"masked_lm_positions or labels; it has {', '.join(sorted(widths)[:20]) or 'none'}"
            )
            raise BadRecord(cause)
        length, slots = widths["input_ids"], widths.get("masked_lm_positions")
        if length == 0:
            raise BadRecord("has no values in input_ids")
        if max(length, slots or 0) > LIMIT_SEQUENCE_LENGTH:
            raise BadRecord(f"is longer than the limit of {LIMIT_SEQUENCE_LENGTH:,} tokens")
        per_position = slots is None
        _, _, label_name = _NAMES[per_position]
        return cls(length, slots or 0, label_name in widths, per_position)


def decode_batch(records: Sequence[bytes], layout: RecordLayout) -> PretrainingBatch:
    """Decode framed records, refusing any value that training could not use."""
    examples = [split_features(record, row) for row, record in enumerate(records)]
    mask_name, segments_name, label_name = _NAMES[layout.labels_per_position]
    length = layout.sequence_length

    input_ids = _integers(examples, "input_ids", length, below=LIMIT_ID)
    mask = _integers(examples, mask_name, length, below=2)
    _refuse(mask[:, 1:] > mask[:, :-1], f"has padding before a token in {mask_name}")
    lengths = mask.sum(axis=1)
    _refuse(lengths == 0, f"has no tokens: {mask_name} is all 0")
    segment_ids = _integers(examples, segments_name, length, below=LIMIT_ID)

    predictions = _from_labels if layout.labels_per_position else _from_slots
    positions, ids, weights = predictions(examples, layout)
    _refuse((positions < 0) | (positions >= lengths[:, None]), "predicts outside its tokens")
    _refuse((ids < 0) | (ids >= LIMIT_ID), f"predicts an id outside 0 to {LIMIT_ID - 1:,}")

    pair_labels = None
    if layout.has_pairs:
        pair_labels = _integers(examples, label_name, 1, below=2)[:, 0]
    else:
        labelled = np.array([label_name in example for example in examples], bool)
        _refuse(labelled, f"has {label_name}, which the first record lacks")
    return PretrainingBatch(input_ids, lengths, segment_ids, positions, ids, weights, pair_labels)


def _from_slots(examples: Sequence[Mapping[str, bytes]], layout: RecordLayout) -> _Predictions:
    slots = layout.prediction_slots
    positions = decode_column(examples, "masked_lm_positions", "int64", slots)
    ids = decode_column(examples, "masked_lm_ids", "int64", slots)
    weights = decode_column(examples, "masked_lm_weights", "float32", slots)
    _refuse(~np.isfinite(weights) | (weights < 0), "has negative or non-finite masked_lm_weights")
    return positions * (weights > 0), ids * (weights > 0), weights


def _from_labels(examples: Sequence[Mapping[str, bytes]], layout: RecordLayout) -> _Predictions:
    labels = decode_column(examples, "labels", "int64", layout.sequence_length)
    predicted = labels != _NOT_PREDICTED
    counts = predicted.sum(axis=1)
    filled = np.arange(counts.max(initial=layout.prediction_slots)) < counts[:, None]
    positions, ids = np.zeros((2, *filled.shape), np.int64)
    positions[filled], ids[filled] = np.nonzero(predicted)[1], labels[predicted]
    return positions, ids, filled.astype(np.float32)


def _integers(
    examples: Sequence[Mapping[str, bytes]], name: str, width: int, *, below: int
) -> NDArray[np.int64]:
    values = decode_column(examples, name, "int64", width)
    _refuse((values < 0) | (values >= below), f"has a value outside 0 to {below - 1:,} in {name}")
    return values


def _refuse(is_wrong: NDArray[Any], cause: str) -> None:
    if is_wrong.any():
        raise BadRecord(cause, int(np.nonzero(is_wrong)[0][0]))
