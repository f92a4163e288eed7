"""Training on BERT's TFRecords, and writing the examples of a token store as such records."""

import logging
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.console.progress import progress
from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.masking import Masker
from forerun.data.batching.pairs import text_examples
from forerun.data.batching.ragged import Ints, offsets_of, padded
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.corpus.store import TokenStore
from forerun.files.errors import UserError
from forerun.formats.tfrecord import PretrainingRecords, encode_records, record_writer
from forerun.settings.commands import PrepareSettings

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 1 << 17


class RecordExamples:
    """These examples are already masked. Only their order changes from epoch to epoch."""

    def __init__(self, records: PretrainingRecords, seed: int) -> None:
        self._records, self._seed = records, seed

    def count(self, epoch: int) -> int:
        return len(self._records)

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return permute(positions, len(self._records), make_key(self._seed, Purpose.ORDER, epoch))

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        """These lengths include padding, since the true ones need the records to be read."""
        return np.full(len(numbers), self._records.summary.layout.sequence_length)

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        batch = self.load(0, numbers)
        batch.input_ids[batch.masked_positions] = batch.masked_labels
        return batch.input_ids, batch.offsets

    def load(self, epoch: int, numbers: Ints) -> MaskedBatch:
        rows = self._records.read(numbers)
        is_token = np.arange(rows.input_ids.shape[1]) < rows.lengths[:, np.newaxis]
        offsets, is_prediction = offsets_of(rows.lengths), rows.masked_weights > 0
        positions = (rows.masked_positions + offsets[:-1, np.newaxis])[is_prediction]
        order = np.argsort(positions, kind="stable")
        return MaskedBatch(
            rows.input_ids[is_token],
            rows.segment_ids[is_token],
            offsets,
            positions[order],
            rows.masked_ids[is_prediction][order],
            rows.pair_labels,
        )


def write_records(store: TokenStore, settings: PrepareSettings) -> dict[str, Any]:
    """Write one epoch, in its shuffled order, round-robin to the files."""
    masker = Masker(store.vocabulary, settings)
    examples = text_examples(store, masker, settings)
    length, total, paths = settings.max_seq_length, examples.count(0), settings.record_paths
    if not total:
        raise UserError("the text is too short to make an example of", settings.text_files[0])
    slots = settings.prediction_slots(length)
    step = max(1, _TOKENS_AT_ONCE // length)
    with record_writer(paths) as write, progress("Writing TFRecords") as show:
        for first in range(0, total, step):
            numbers = examples.shuffled(0, np.arange(first, min(first + step, total)))
            for sequences in examples.sequences(0, numbers):
                features = padded_features(masker(sequences), length, slots)
                if settings.recipe == "albert":
                    lengths = np.diff(sequences.offsets)
                    features["token_boundary"] = padded(sequences.starts_word, lengths, length)
                write(encode_records(features))
            show(first / total, f"{first:,} of {total:,} examples")
    if settings.output_tfrecord_dir:
        _remove_later_files(settings.output_tfrecord_dir, len(paths))
    return {"examples": total, "tfrecord_files": [str(path) for path in paths]}


def padded_features(batch: MaskedBatch, length: int, slots: int) -> dict[str, NDArray[Any]]:
    """Pad each feature to `[examples, width]`, under the name that Google's BERT gives it."""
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


def _remove_later_files(folder: Path, first: int) -> None:
    """Files left from a larger set would be trained on along with the new ones."""
    later = (folder / f"example_{number}.tfrecord" for number in count(first))
    for path in takewhile(Path.is_file, later):
        path.unlink()
        logger.info("Removed %s, which belonged to the set that was replaced.", path)
