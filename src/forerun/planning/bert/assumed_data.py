"""What stands in for the corpus when a plan is given only a number of tokens."""

from dataclasses import dataclass

import numpy as np

from forerun.data.batching.ragged import Ints
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.batching.spans import MAX_HELD_OUT_TOKENS
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData
from forerun.tasks.mlm.evaluation import Evaluation
from forerun.tasks.mlm.model_init import StartingPoint

_VOCAB_SIZE = 1 << 15  # A large corpus gets a vocabulary of this size.


@dataclass(frozen=True)
class FullSequences:
    """Examples that all have the full length and the usual number of masks, and no content."""

    examples: int
    length: int
    masks: int

    def count(self, epoch: int) -> int:
        return self.examples

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return positions

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        return np.full(len(numbers), self.length)

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        offsets = self.length * np.arange(len(numbers) + 1)
        return np.zeros(offsets[-1], np.int64), offsets

    def load(self, epoch: int, numbers: Ints) -> MaskedBatch:
        ids, offsets = self.unmasked(numbers)
        masked = (offsets[:-1, None] + 1 + np.arange(self.masks)).ravel()
        return MaskedBatch(ids, ids, offsets, masked, ids[masked])


def assumed_data(settings: TrainSettings, start: StartingPoint) -> TrainingData:
    """Assume a corpus of `--train_tokens` tokens, in documents that fill every sequence."""
    assert settings.train_tokens
    if settings.efficiency or settings.max_epochs:
        what = "--max_epochs" if settings.max_epochs else "a data-efficiency schedule"
        raise UserError(f"{what} depends on the corpus; give --input_files or --data_dir")
    vocabulary = start.vocabulary if isinstance(start.vocabulary, Vocabulary) else None
    if isinstance(start.vocabulary, Vocabulary):
        size = len(start.vocabulary)
    else:
        size = start.vocabulary.size or _VOCAB_SIZE
    length = settings.max_seq_length
    masks = min(max(1, round(length * settings.masked_lm_prob)), settings.prediction_slots(length))

    def sequences(tokens: int) -> FullSequences:
        return FullSequences(-(-tokens // length), length, min(masks, length - 2))

    held_out = sequences(MAX_HELD_OUT_TOKENS)
    evaluation = Evaluation(held_out, None, settings.eval_batch_size, settings.max_eval_steps)
    counts = np.full(size, -(-settings.train_tokens // size))
    examples = sequences(settings.train_tokens)
    return TrainingData(vocabulary, examples, settings.has_pairs, evaluation, counts, {})
