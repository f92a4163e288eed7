"""What a rank's forward passes hold, from the lengths of a step's examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.data.batching.ragged import Ints
from forerun.data.curriculum.plan import StepPlan
from forerun.models.attention import length_classes

_PASSES_SAMPLED = 4


class Attention(NamedTuple):
    """With padding."""

    groups: float
    queries: float
    keys: float
    scores: float


class DrawnStep(NamedTuple):
    """A global batch, once the curriculum has cut it."""

    lengths: Ints
    selected: Ints
    """For each example, the tokens whose final states are wanted."""
    plan: StepPlan


class Pass(NamedTuple):
    tokens: float
    attention: Attention
    kept: float
    """The tokens that go through a dropping layer."""
    kept_attention: Attention
    selected: float
    selected_attention: Attention


def attention_shape(queries: Ints, keys: Ints, *, padded: bool) -> Attention:
    if not padded:
        return Attention(
            1, max(1, int(queries.sum())), int(keys.sum()), max(1, int(queries @ keys))
        )
    classes = length_classes(keys)
    groups = [
        (int(members.sum()), max(1, int(queries[members].max())), int(keys[members].max()))
        for members in classes == np.unique(classes)[:, None]
    ]
    return Attention(
        len(groups),
        sum(count * longest for count, longest, _ in groups),
        sum(count * longest for count, _, longest in groups),
        sum(count * a * b for count, a, b in groups),
    )


def passes_of(step: DrawnStep, ranks: int, passes: int, *, padded: bool) -> tuple[int, list[Pass]]:
    """How many passes the busiest rank makes, and a few of them."""
    own = max(
        _split(np.arange(len(step.lengths)), step, ranks), key=lambda each: step.lengths[each].sum()
    )
    parts = _split(own, step, passes)
    shapes = []
    for part in parts[:_PASSES_SAMPLED]:
        lengths, selected = step.lengths[part], step.selected[part]
        kept = step.plan.kept_counts(lengths)
        shapes.append(
            Pass(
                int(lengths.sum()),
                attention_shape(lengths, lengths, padded=padded),
                int(kept.sum()),
                attention_shape(kept, kept, padded=padded),
                max(1, int(selected.sum())),
                attention_shape(selected, lengths, padded=padded),
            )
        )
    # The sampled passes stand for all, so they are brought to the mean size.
    scale = step.lengths[own].sum() / len(parts) / np.mean([each.tokens for each in shapes])
    return len(parts), [_scaled(each, float(scale)) for each in shapes]


def mean_pass(passes: Sequence[Pass]) -> Pass:
    columns = (np.mean(column, axis=0).tolist() for column in zip(*passes, strict=True))
    return Pass._make(Attention(*each) if isinstance(each, list) else each for each in columns)


def _scaled(shape: Pass, scale: float) -> Pass:
    return Pass._make(
        Attention(each.groups, *(scale * size for size in each[1:]))
        if isinstance(each, Attention)
        else scale * each
        for each in shape
    )


def _split(examples: Ints, step: DrawnStep, parts: int) -> list[Ints]:
    """Runs of about as many tokens each. An example goes where its middle lies."""
    lengths = step.lengths[examples]
    owners = (2 * np.cumsum(lengths) - lengths) * parts // (2 * lengths.sum())
    return np.split(examples, np.flatnonzero(np.diff(owners)) + 1)
