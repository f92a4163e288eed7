"""Between batches and the padded rows of BERT's TFRecords."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of, padded
from forerun.data.batching.sequences import Batch
from forerun.formats.tfrecord import PretrainingRecords


class RecordExamples:
    """Examples that are already masked. Only their order changes from epoch to epoch."""

    def __init__(self, records: PretrainingRecords, seed: int) -> None:
        self._records, self._seed = records, seed

    def count(self, epoch: int) -> int:
        return len(self._records)

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return permute(positions, len(self._records), make_key(self._seed, Purpose.ORDER, epoch))

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        """With their padding: the true lengths are known only by reading the records."""
        return np.full(len(numbers), self._records.summary.layout.sequence_length)

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        batch = self.load(0, numbers)
        batch.input_ids[batch.masked_positions] = batch.masked_labels
        return batch.input_ids, batch.offsets

    def load(self, epoch: int, numbers: Ints) -> Batch:
        rows = self._records.read(numbers)
        is_token = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, np.newaxis]
        offsets, is_prediction = offsets_of(rows.lengths), rows.masked_weights > 0
        positions = (rows.masked_positions + offsets[:-1, np.newaxis])[is_prediction]
        order = np.argsort(positions, kind="stable")
        return Batch(
            rows.input_ids[is_token],
            rows.segment_ids[is_token],
            offsets,
            positions[order],
            rows.masked_ids[is_prediction][order],
            rows.pair_labels,
        )


def padded_features(batch: Batch, length: int, slots: int) -> dict[str, NDArray[Any]]:
    """A row for each example, under the names that Google's BERT gives them."""
    lengths, counts = np.diff(batch.offsets), batch.prediction_counts
    within = batch.masked_positions - np.repeat(batch.offsets[:-1], counts)
    features = {
        "input_ids": padded(batch.input_ids, lengths, length),
        "input_mask": padded(np.ones_like(batch.input_ids), lengths, length),
        "segment_ids": padded(batch.segment_ids, lengths, length),
        "masked_lm_positions": padded(within, counts, slots),
        "masked_lm_ids": padded(batch.masked_labels, counts, slots),
        "masked_lm_weights": padded(np.ones(len(within), np.float32), counts, slots),
    }
    if batch.pair_labels is not None:
        features["next_sentence_labels"] = batch.pair_labels[:, np.newaxis]
    return features
