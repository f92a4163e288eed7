"""Writing the examples that training would make as TFRecords."""

import logging
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from forerun.console.progress import progress
from forerun.data.batching.masking import Masker
from forerun.data.batching.pairs import text_examples
from forerun.data.batching.ragged import padded
from forerun.data.batching.records import padded_features
from forerun.data.corpus.store import TokenStore
from forerun.files.errors import UserError
from forerun.formats.tfrecord import encode_records, record_writer
from forerun.settings.commands import PrepareSettings

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 1 << 17


def write_records(store: TokenStore, settings: PrepareSettings) -> dict[str, Any]:
    """One epoch, in its shuffled order, dealt to the files in turn."""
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


def _remove_later_files(folder: Path, first: int) -> None:
    """Left from a set of more files, they would be trained on along with the new ones."""
    later = (folder / f"example_{number}.tfrecord" for number in count(first))
    for path in takewhile(Path.is_file, later):
        path.unlink()
        logger.info("Removed %s, which belonged to the set that was replaced.", path)
