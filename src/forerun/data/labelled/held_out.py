"""Choosing the examples to evaluate on when there is no file of them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import xxhash

from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

_SHARE, _MOST = 0.1, 5000


def hold_out(keys: Sequence[str], path: Path) -> tuple[list[int], list[int]]:
    """Return the rows to train on and those to evaluate on. Rows with the same key stay together,
    or a repeated text would be scored after it was learned. Only the keys decide, so that runs
    with other seeds or models are scored on the same rows."""
    groups: dict[int, list[int]] = defaultdict(list)
    for row, key in enumerate(keys):
        groups[xxhash.xxh3_64_intdigest(key.encode())].append(row)
    wanted = min(max(1, round(_SHARE * len(keys))), _MOST)
    held: list[int] = []
    for digest in sorted(groups):
        if len(held) < wanted and 2 * (len(held) + len(groups[digest])) <= len(keys):
            held += groups[digest]
    if not held:
        raise UserError("has too few different examples to hold some out; give --eval_file", path)
    logger.info(f"Without --eval_file, {len(held):,} of {len(keys):,} examples are held out.")
    return sorted(set(range(len(keys))).difference(held)), sorted(held)
