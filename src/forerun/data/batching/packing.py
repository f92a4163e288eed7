"""Dynamic batching: grouping consecutive examples into packs under a token budget."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from forerun.data.batching.ragged import Ints, kernel

NO_LIMIT = 1 << 62


class PackRules(NamedTuple):
    max_tokens: int = NO_LIMIT
    min_examples: int = 1
    max_examples: int = NO_LIMIT


class Packs(NamedTuple):
    """Pack `i` is `members[offsets[i] : offsets[i + 1]]`, which index the given lengths."""

    members: Ints
    offsets: Ints
    used: int
    """The next pack starts here. Each earlier example is a member, or is counted below."""
    too_long: int
    in_small_packs: int

    @property
    def size(self) -> int:
        return len(self.offsets) - 1


def cut_packs(lengths: Ints, rules: PackRules, max_packs: int = NO_LIMIT) -> Packs:
    """Cut up to `max_packs` packs, each of as many consecutive examples as the rules allow."""
    members, offsets, used = _cut(lengths, rules, max_packs)
    too_long = int(np.count_nonzero(lengths[:used] > rules.max_tokens))
    return Packs(members, offsets, used, too_long, used - len(members) - too_long)


def cut_sorted_packs(lengths: Ints, rules: PackRules, max_packs: int) -> Packs:
    """Take as many of the first examples as fill `max_packs` packs when sorted by length."""

    def first(count: int, rules: PackRules) -> Packs:
        order = np.argsort(lengths[:count], kind="stable")
        packs = cut_packs(lengths[order], rules)
        return packs._replace(members=order[packs.members])

    # Small packs count here, so that more examples never make fewer packs.
    any_size = rules._replace(min_examples=1)
    counts = range(1, len(lengths) + 1)
    fitting = bisect_right(counts, max_packs, key=lambda count: first(count, any_size).size)
    return first(fitting, rules)


@kernel
def _cut(lengths: Ints, rules: PackRules, max_packs: int) -> tuple[Ints, Ints, int]:
    members = np.empty(len(lengths), np.int64)
    offsets = np.zeros(min(len(lengths), max_packs) + 1, np.int64)
    packs = end = tokens = 0
    for index, length in enumerate(lengths):
        if length > rules.max_tokens:
            continue
        size = end - offsets[packs]
        if tokens + length > rules.max_tokens or size == rules.max_examples:
            if size >= rules.min_examples:
                packs += 1
                offsets[packs] = end
            end, tokens = offsets[packs], 0
        members[end] = index
        end, tokens = end + 1, tokens + length
        # Stop only once one more pack is sure, so that what is left out before it is used up.
        if packs == max_packs and end - offsets[packs] >= rules.min_examples:
            return members[: offsets[packs]], offsets[: packs + 1], members[offsets[packs]]
    if end - offsets[packs] >= rules.min_examples:
        packs += 1
        offsets[packs] = end
    return members[: offsets[packs]], offsets[: packs + 1], len(lengths)
