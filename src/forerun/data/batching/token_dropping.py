"""Random layerwise token dropping (arXiv 2211.11586): which tokens go through each layer."""

from dataclasses import dataclass

import numpy as np

from forerun.data.batching.keys import Keys, Purpose, fold_in, keys_for, make_key, randint
from forerun.data.batching.ragged import Ints, kernel, offsets_of, ranges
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
