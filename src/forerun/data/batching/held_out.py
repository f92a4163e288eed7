"""Choosing the text to evaluate on. The choice depends on the token stores alone."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from forerun.data.batching import spans
from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.spans import Selection
from forerun.data.corpus.store import TokenStore

HELD_OUT_VERSION = 2
"""Runs record this. One that lacks it was split by `spans.held_out_tokens`, and stays so."""

_TOLERANCE = 0.1
_ENOUGH_STORES = 32


def hold_out(stores: Sequence[TokenStore]) -> list[Selection | None]:
    """Choose about 2% of these stores' tokens, up to a limit. Of very many large stores only some
    give text, so that each one's part is still worth whole documents."""
    sizes = [len(store.tokens) for store in stores]
    uncapped = spans.HELD_OUT_SHARE * sum(sizes)
    target = min(uncapped, spans.MAX_HELD_OUT_TOKENS)
    stride = max(1, min(len(stores) // _ENOUGH_STORES, int(uncapped / target)))
    share = min(spans.HELD_OUT_SHARE, target / sum(sizes[::stride]))
    return [
        None if index % stride else _choose(store, math.ceil(share * size))
        for index, (store, size) in enumerate(zip(stores, sizes, strict=True))
    ]


def _choose(store: TokenStore, target: int) -> Selection:
    """Take whole documents where they fit. Those larger than the target give their ends instead,
    by their share of the text, so that a few headings never stand for a shelf of books."""
    starts = store.document_starts
    held: Counter[int] = Counter()  # This counts the tokens taken from the end of each document.

    # Evenly spaced probes find the large documents without a pass over all the others.
    probes = max(1, math.isqrt(target) // 8)
    places = (2 * np.arange(probes) + 1) * len(store.tokens) // (2 * probes)
    for document in (np.searchsorted(starts, places, "right") - 1).tolist():
        if starts[document + 1] - starts[document] > target:
            held[document] += target // probes

    count = min(len(store), max(spans.MAX_HELD_OUT_DOCUMENTS, target))
    documents = permute(np.arange(count), len(store), make_key(0, Purpose.HELD_OUT))
    lengths = starts[documents + 1] - starts[documents]
    missing, slack = target - held.total(), _TOLERANCE * target
    for document, length in zip(documents.tolist(), lengths.tolist(), strict=True):
        if missing <= 0:
            break
        if length <= missing + slack and document not in held:
            held[document], missing = length, missing - length
    for document, length in zip(documents.tolist(), lengths.tolist(), strict=True):
        if missing <= slack:
            break
        if (more := min(missing, length - held[document])) > 0:
            held[document], missing = held[document] + more, missing - more

    chosen, sizes = np.array(sorted(held.items())).T
    return Selection(starts[chosen + 1] - sizes, starts[chosen + 1])
