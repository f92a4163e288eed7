"""Dropping tokens from a batch: cutting its examples short for a curriculum of sequence length,
and choosing which go through each layer for random layerwise token dropping (arXiv 2211.11586)."""

from dataclasses import dataclass

import numpy as np

from forerun.data.batching.keys import Keys, Purpose, fold_in, keys_for, make_key, randint
from forerun.data.batching.ragged import Ints, kernel, offsets_of, ranges
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.curriculum.step_plan import StepPlan


@dataclass(frozen=True)
class KeptTokens:
    offsets: Ints
    """Each sequence starts here among the kept tokens. All layers keep equally many."""
    by_layer: dict[int, Ints]
    """Each dropping layer has ascending indices into the batch, as `[kept tokens]`."""


def dropping_keys(seed: int, step: int, examples: Ints, pieces: Ints) -> Keys:
    """Make a key for each piece of these examples, independent of the rest of the batch."""
    keys = keys_for(make_key(seed, Purpose.TOKEN_DROPPING, step), examples)
    return np.repeat(keys, pieces) + ranges(0, pieces).astype(np.uint64)


def choose_kept(plan: StepPlan, offsets: Ints, keys: Keys) -> KeptTokens:
    kept = offsets_of(plan.kept_counts(np.diff(offsets)))
    layers = {layer: _choose(offsets, kept, keys, layer) for layer in plan.dropping_layers}
    return KeptTokens(kept, layers)


@kernel
def _choose(offsets: Ints, kept_offsets: Ints, keys: Keys, layer: int) -> Ints:
    """This is selection sampling, which is uniform and keeps the order."""
    kept, at = np.empty(kept_offsets[-1], np.int64), 0
    for sequence, sequence_key in enumerate(keys):
        key, start, end = fold_in(sequence_key, layer), offsets[sequence], offsets[sequence + 1]
        for place in range(start, end):
            if randint(key, place - start, end - place) < kept_offsets[sequence + 1] - at:
                kept[at] = place
                at += 1
    return kept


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
