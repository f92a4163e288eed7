"""The tokenized texts of a labelled dataset. Their labels stay with the task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol, Self

import numpy as np
from tokenizers import Encoding, Tokenizer

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of, ranges
from forerun.data.batching.sequences import PackedBatch
from forerun.data.corpus.vocabulary import Vocabulary

TEXTS_AT_ONCE = 1 << 10
_TEXTS_MEASURED, _SHARE_KEPT_WHOLE = 1000, 0.99
_DEFAULT_LENGTHS = 128, 256, 384, 512


class Tokens(Protocol):
    """An `Encoding` of the tokenizers library, or a part of one."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def type_ids(self) -> list[int]: ...

    def __len__(self) -> int: ...


class TokenizedSequences:
    """Sequences as transformers' pipeline will tokenize them, special tokens included."""

    def __init__(self, batches: Iterable[Sequence[Tokens]], *, has_segments: bool) -> None:
        ids, segments = [np.empty(0, np.int32)], [np.empty(0, np.int8)]
        lengths: list[int] = []
        for encoded in batches:
            ids.append(np.fromiter(chain.from_iterable(each.ids for each in encoded), np.int32))
            segments.append(np.fromiter(chain.from_iterable(e.type_ids for e in encoded), np.int8))
            lengths += map(len, encoded)
        self._ids, self._segments = np.concatenate(ids), np.concatenate(segments)
        if not has_segments:
            self._segments[:] = 0
        self.lengths: Ints = np.array(lengths, np.int64)
        self.starts = offsets_of(self.lengths)
        self.cut = 0
        """The number of sequences that have lost tokens."""

    @classmethod
    def of_texts(
        cls,
        texts: Sequence[tuple[str, ...]],
        vocabulary: Vocabulary,
        max_length: int,
        *,
        has_segments: bool,
    ) -> Self:
        """Each item is one text or a pair. One that is too long is cut, the longer text first."""
        tokenizer = Tokenizer.from_str(vocabulary.definition)
        tokenizer.enable_truncation(max_length)

        cut = 0

        def batches() -> Iterator[list[Encoding]]:
            nonlocal cut
            for first in range(0, len(texts), TEXTS_AT_ONCE):
                part = texts[first : first + TEXTS_AT_ONCE]
                encoded = _encode(tokenizer, part)
                full = [t for t, each in zip(part, encoded, strict=True) if len(each) == max_length]
                cut += sum(len(each) > max_length for each in _encode(vocabulary.tokenizer, full))
                yield encoded

        sequences = cls(batches(), has_segments=has_segments)
        sequences.cut = cut
        return sequences

    def __len__(self) -> int:
        return len(self.lengths)

    def pack(self, numbers: Ints) -> PackedBatch:
        lengths = self.lengths[numbers]
        indices = ranges(self.starts[numbers], lengths)
        ids, segments = self._ids[indices], self._segments[indices]
        return PackedBatch(ids.astype(np.int64), segments.astype(np.int64), offsets_of(lengths))


def fitting_length(texts: Sequence[tuple[str, ...]], vocabulary: Vocabulary, limit: int) -> int:
    """Return the shortest of the usual lengths that holds nearly all of the texts whole."""
    sample = texts[:: -(-len(texts) // _TEXTS_MEASURED)]
    lengths = [len(each) for each in _encode(vocabulary.tokenizer, sample)]
    needed = np.quantile(lengths, _SHARE_KEPT_WHOLE)
    return min(next((n for n in _DEFAULT_LENGTHS if n >= needed), _DEFAULT_LENGTHS[-1]), limit)


def _encode(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]]) -> list[Encoding]:
    return list(tokenizer.encode_batch_fast([each if each[1:] else each[0] for each in texts]))


@dataclass(frozen=True)
class ShuffledExamples:
    """The same examples in every epoch, each time in another order."""

    tokens: Ints
    """The length of each example."""
    seed: int

    def count(self, epoch: int) -> int:
        return len(self.tokens)

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return permute(positions, self.count(epoch), make_key(self.seed, Purpose.ORDER, epoch))

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        return self.tokens[numbers]
