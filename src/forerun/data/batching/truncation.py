"""Shortening the examples of a batch, for a curriculum of sequence length."""

import numpy as np

from forerun.data.batching.ragged import Ints, kernel, offsets_of
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.curriculum.step_plan import StepPlan


def cut_batch(batch: MaskedBatch, plan: StepPlan, specials: int) -> MaskedBatch:
    """Each piece becomes an example, with `[CLS]` and `[SEP]` of its own. A piece of a pair takes
    from both segments in proportion, so that its label can still be told."""
    lengths = np.diff(batch.offsets)
    if lengths.max(initial=0) <= plan.length:
        return batch
    pieces, sizes = plan.piece_counts(lengths, specials), plan.cut_lengths(lengths, specials)
    piece_lengths = np.full(pieces.sum(), plan.length)
    piece_lengths[pieces.cumsum() - 1] = sizes - (pieces - 1) * plan.length
    offsets = offsets_of(piece_lengths)
    sources = _sources(batch.segment_ids, batch.offsets, pieces, offsets, specials)

    labels = np.full(len(batch.input_ids), -1)
    labels[batch.masked_positions] = batch.masked_labels
    labels = labels[sources]
    masked = np.flatnonzero(labels >= 0)
    pair_labels = None if batch.pair_labels is None else np.repeat(batch.pair_labels, pieces)
    ids, segment_ids = batch.input_ids[sources], batch.segment_ids[sources]
    return MaskedBatch(ids, segment_ids, offsets, masked, labels[masked], pair_labels)


@kernel
def _sources(segment_ids: Ints, old: Ints, pieces: Ints, new: Ints, specials: int) -> Ints:
    """Return the index in the batch of each token of the pieces."""
    sources, piece = np.empty(new[-1], np.int64), 0
    for example, count in enumerate(pieces):
        start, end = old[example], old[example + 1]
        text = in_a = end - start - specials
        while specials == 3 and in_a > 0 and segment_ids[start + in_a + 1]:
            in_a -= 1
        separator, taken = start + 1 + in_a, 0
        for _ in range(count):
            at, until = new[piece], taken + new[piece + 1] - new[piece] - specials
            if until - taken == text:
                _fill(sources, at, start, end)
            else:
                first, last = _tokens_from_a(taken, in_a, text), _tokens_from_a(until, in_a, text)
                at = _fill(sources, at, start, start + 1)
                at = _fill(sources, at, start + 1 + first, start + 1 + last)
                at = _fill(sources, at, separator, separator + 1)
                _fill(sources, at, separator + 1 + taken - first, separator + 1 + until - last)
                sources[new[piece + 1] - 1] = end - 1
            piece, taken = piece + 1, until
    return sources


@kernel
def _fill(sources: Ints, at: int, start: int, end: int) -> int:
    for offset in range(end - start):
        sources[at + offset] = start + offset
    return at + end - start


@kernel
def _tokens_from_a(taken: int, in_a: int, text: int) -> int:
    """Count how many of the first `taken` tokens come from segment A."""
    return (2 * taken * in_a + text) // (2 * text)
