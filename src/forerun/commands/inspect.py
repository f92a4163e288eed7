"""Looking into a token store or TFRecords."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from forerun.data.corpus.store import MANIFEST, TokenStore
from forerun.files.errors import UserError
from forerun.formats.tfrecord import read_examples
from forerun.settings.commands import InspectSettings


def inspect(settings: InspectSettings) -> Iterator[dict[str, Any]]:
    """Yield a store's documents, as `input_ids` without special tokens, or a TFRecord's
    examples."""
    path = settings.path
    records = [path] if path.is_file() else sorted(path.glob("*.tfrecord"))
    if not records or (path / MANIFEST).exists():
        return _documents(TokenStore(path), settings)
    if settings.text:
        raise UserError("--text needs a token store: a TFRecord does not name its vocabulary", path)
    return islice(chain.from_iterable(map(read_examples, records)), settings.limit)


def _documents(store: TokenStore, settings: InspectSettings) -> Iterator[dict[str, Any]]:
    for index in range(len(store))[: settings.limit]:
        record: dict[str, Any] = {"input_ids": store.document(index).tolist()}
        if settings.text:
            record["source"] = store.source_of(index)
            record["text"] = store.vocabulary.tokenizer.decode(
                record["input_ids"], skip_special_tokens=False
            )
            record["sentences"] = _sentences(store, index)
        yield record


def _sentences(store: TokenStore, document: int) -> list[str]:
    first, last = np.searchsorted(store.sentence_starts, store.document_starts[document:][:2])
    decode = store.vocabulary.tokenizer.decode
    return [
        decode(store.tokens[start:end].tolist(), skip_special_tokens=False)
        for start, end in pairwise(store.sentence_starts[first : last + 1])
    ]
