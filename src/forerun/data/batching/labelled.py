"""The tokenized texts of a labelled dataset. Their labels stay with the task."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of, ranges
from forerun.data.batching.sequences import PackedBatch
from forerun.data.corpus.vocabulary import Vocabulary

_TEXTS_AT_ONCE = 1 << 14


class LabelledExamples:
    """Texts are tokenized as transformers' pipeline will do it, special tokens included."""

    def __init__(
        self,
        texts: Sequence[tuple[str, ...]],
        vocabulary: Vocabulary,
        max_length: int,
        seed: int,
        *,
        has_segments: bool,
    ) -> None:
        tokenizer = Tokenizer.from_str(vocabulary.definition)
        tokenizer.enable_truncation(max_length)
        ids, segments = [], []
        lengths: list[int] = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = texts[first : first + _TEXTS_AT_ONCE]
            encoded = tokenizer.encode_batch([each if each[1:] else each[0] for each in part])
            ids.append(np.fromiter(chain.from_iterable(each.ids for each in encoded), np.int32))
            segments.append(np.fromiter(chain.from_iterable(e.type_ids for e in encoded), np.int8))
            lengths += map(len, encoded)
        self._ids, self._segments = np.concatenate(ids), np.concatenate(segments)
        if not has_segments:
            self._segments[:] = 0
        self._lengths, self._seed = np.array(lengths), seed
        self._starts = offsets_of(self._lengths)

    def count(self, epoch: int) -> int:
        return len(self._lengths)

    def shuffled(self, epoch: int, positions: Ints) -> Ints:
        return permute(positions, self.count(epoch), make_key(self._seed, Purpose.ORDER, epoch))

    def lengths(self, epoch: int, numbers: Ints) -> Ints:
        return self._lengths[numbers]

    def pack(self, numbers: Ints) -> PackedBatch:
        lengths = self._lengths[numbers]
        indices = ranges(self._starts[numbers], lengths)
        ids, segments = self._ids[indices], self._segments[indices]
        return PackedBatch(ids.astype(np.int64), segments.astype(np.int64), offsets_of(lengths))
