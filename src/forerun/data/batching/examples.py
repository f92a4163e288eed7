"""Sets of examples: how many an epoch has, their order, and each one masked."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

import numpy as np

from forerun.data.batching.keys import Purpose, keys_for, make_key, permute
from forerun.data.batching.masking import Masker
from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.batching.sequences import MaskedBatch, Sequences, Spans, read_sequences
from forerun.data.batching.spans import Selection, example_starts
from forerun.data.corpus.store import TokenStore
from forerun.settings.batching import ExampleSettings, MaskSettings

# Whatever a run trains with, it is scored on these, so that losses compare across recipes.
EVALUATION_MASKS = MaskSettings(
    masked_lm_prob=0.15, do_whole_word_mask=False, ngram=1, max_predictions_per_seq=None
)
EVALUATION_SEED = 0


class ExampleOrder(Protocol):
    """Every method is a pure function: an example is the same on any rank and at any time."""

    def count(self, epoch: int) -> int: ...

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        """Return the numbers of the examples at these ascending positions in the epoch's order."""

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        """Return the examples' lengths, with their special tokens."""


class Examples(ExampleOrder, Protocol):
    def load(self, epoch: int, numbers: Ints) -> MaskedBatch: ...


class FixedExamples(Examples, Protocol):
    """A number names the same text in every epoch, so these examples can be analyzed once. Pairs
    qualify after `fix_cuts`."""

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return the token ids as `[tokens]`, and the offsets as `[examples + 1]`."""


class TextExamples(ABC):
    """Examples made from a token store on the fly.

    A *pass* goes over the text once, with masks of its own. An epoch is one new pass or, with a
    `dupe_factor`, always the same few. A pass is made and shuffled in *windows* of documents.
    One window of one pass is a *part*, and an epoch's examples are numbered part by part.
    """

    def __init__(
        self, store: TokenStore, masker: Masker, seed: int, settings: ExampleSettings | None
    ) -> None:
        settings = settings or ExampleSettings()
        self._store, self._masker, self._seed = store, masker, seed
        self._dupe_factor, self._has_fixed_cuts = settings.dupe_factor, False
        # The last window takes the remainder too, so that none is left with a lone document.
        size = len(store) if settings.random_queue_size == -1 else settings.random_queue_size
        self._windows = np.append(np.arange(max(len(store) // size, 1)) * size, len(store))
        self._part_offsets = lru_cache(maxsize=4)(self._count_parts)

    @abstractmethod
    def keep(self, tokens: Selection) -> None:
        """Use only this text. Like `leave_out`, it is called before anything else."""

    @abstractmethod
    def leave_out(self, tokens: Selection) -> None: ...

    @abstractmethod
    def _size(self, pass_index: int, window: int) -> int:
        """Count the examples that a window has in this pass."""

    @abstractmethod
    def _spans(self, pass_index: int, window: int, indices: Ints) -> Spans: ...

    def count(self, epoch: int) -> int:
        return int(self._offsets_in(epoch)[-1])

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        offsets = self._offsets_in(epoch)
        numbers = []
        for part, indices in self._by_part(epoch, positions):
            key = make_key(self._seed, Purpose.ORDER, epoch, part)
            numbers.append(offsets[part] + permute(indices, offsets[part + 1] - offsets[part], key))
        return np.concatenate(numbers)

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        return np.concatenate([spans.lengths for _, spans in self._locate(epoch, numbers)])

    def load(self, epoch: int, numbers: Ints) -> MaskedBatch:
        return MaskedBatch.join([self._masker(part) for part in self.sequences(epoch, numbers)])

    def fix_cuts(self) -> None:
        """From now on epochs differ in their masks alone, as for `FixedExamples`."""
        self._has_fixed_cuts = True

    def unmasked(self, numbers: Ints) -> tuple[Ints, Ints]:
        parts = list(self.sequences(0, numbers))
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return np.concatenate([part.input_ids for part in parts]), offsets_of(lengths)

    def sequences(self, epoch: int, numbers: Ints) -> Iterator[Sequences]:
        """Yield the examples before masking, a part at a time."""
        for pass_index, spans in self._locate(epoch, numbers):
            keys = keys_for(make_key(self._seed, Purpose.MASKS, pass_index), spans.names)
            yield read_sequences(self._store, spans, keys)

    def _passes(self, epoch: int) -> range:
        return range(self._dupe_factor) if self._dupe_factor else range(epoch, epoch + 1)

    def _cutting_pass(self, pass_index: int) -> int:
        return 0 if self._has_fixed_cuts and not self._dupe_factor else pass_index

    def _offsets_in(self, epoch: int) -> Ints:
        return self._part_offsets(self._passes(self._cutting_pass(epoch)))

    def _count_parts(self, passes: range) -> Ints:
        windows = range(len(self._windows) - 1)
        sizes = [self._size(pass_index, window) for pass_index in passes for window in windows]
        return offsets_of(np.array(sizes))

    def _by_part(self, epoch: int, numbers: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield each run of numbers that lie in one part, counted from that part's start."""
        offsets = self._offsets_in(epoch)
        if len(offsets) == 2:
            yield 0, numbers
            return
        parts = np.searchsorted(offsets, numbers, "right") - 1
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(parts)) + 1):
            yield int(parts[run[0]]), numbers[run] - offsets[parts[run[0]]]

    def _locate(self, epoch: int, numbers: Ints) -> Iterator[tuple[int, Spans]]:
        for part, indices in self._by_part(epoch, numbers):
            which, window = divmod(part, len(self._windows) - 1)
            pass_index = self._passes(epoch)[which]
            yield pass_index, self._spans(self._cutting_pass(pass_index), window, indices)


class SpanExamples(TextExamples):
    """Each span of the store gives `[CLS] span [SEP]`. Passes differ in their masks alone."""

    def __init__(
        self,
        store: TokenStore,
        max_seq_length: int,
        masker: Masker,
        seed: int,
        settings: ExampleSettings | None = None,
    ) -> None:
        super().__init__(store, masker, seed, settings)
        self._starts = example_starts(store, max_seq_length - 2)
        self._select(Selection.everything(len(self._starts) - 1))

    def keep(self, tokens: Selection) -> None:
        self._select(tokens.among(self._starts))

    def leave_out(self, tokens: Selection) -> None:
        self._select(tokens.among(self._starts).complement(len(self._starts) - 1))

    @property
    def tokens(self) -> int:
        """Count the tokens of one pass, with the special tokens."""
        text = self._starts[self._selected.ends] - self._starts[self._selected.starts]
        return int(text.sum()) + 2 * len(self._selected)

    def _select(self, spans: Selection) -> None:
        self._selected = spans
        first_spans = np.searchsorted(self._starts, self._store.document_starts[self._windows])
        self._window_offsets = spans.count_below(first_spans)

    def _size(self, pass_index: int, window: int) -> int:
        return int(self._window_offsets[window + 1] - self._window_offsets[window])

    def _spans(self, pass_index: int, window: int, indices: Ints) -> Spans:
        spans = self._selected[self._window_offsets[window] + indices]
        return Spans(self._starts[spans, np.newaxis], self._starts[spans + 1, np.newaxis], spans)


def evaluation_examples(store: TokenStore, max_seq_length: int) -> SpanExamples:
    masker = Masker(store.vocabulary, EVALUATION_MASKS)
    return SpanExamples(store, max_seq_length, masker, EVALUATION_SEED)
