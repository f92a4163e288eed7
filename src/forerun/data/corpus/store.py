"""The token store: a tokenized corpus as memory-mapped arrays. docs/formats.md has the layout."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from forerun.data.corpus.vocabulary import Vocabulary, load_saved_vocabulary
from forerun.files.arrays import cached_array, map_array
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json

FORMAT_VERSION = 2
MANIFEST = "store.json"
MIXTURE = "mixture.json"  # A folder with this file stands for the stores that it lists.
LOCK = ".store.lock"  # not a run's, since the two may share a folder
TOKENS, WORDS, SENTENCES, DOCUMENTS = "tokens.bin", "words.bin", "sentences.bin", "documents.bin"
COUNTS, TOKENIZER, DERIVED, BUILDING = "counts.bin", "tokenizer", "derived", ".building"
ENTRIES = (TOKENS, WORDS, SENTENCES, DOCUMENTS, COUNTS, TOKENIZER, DERIVED, MANIFEST)


def token_dtype(vocabulary_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary_size <= 1 << 16 else "<u4")


class TokenStore:
    """The store is read-only. Sentence or document `i` is `tokens[starts[i] : starts[i + 1]]`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / MANIFEST).is_file():
            if (self.folder / MIXTURE).exists():
                raise UserError(f"holds several token stores, which {MIXTURE} lists", folder)
            if (self.folder / BUILDING).exists():
                raise UserError("is only partly prepared; run `forerun prepare` again", folder)
            cause = "is not a token store" if self.folder.exists() else "no such folder"
            raise UserError(f"{cause}; `forerun prepare` makes a token store", folder)
        self.manifest = read_versioned_json(self.folder / MANIFEST, FORMAT_VERSION)
        try:
            count, size = self.manifest["tokens"], self.manifest["vocab_size"]
            self.digest: str = self.manifest["digest"]
            self.tokens = self._map(TOKENS, token_dtype(size), count)
            self.sentence_starts = self._map(SENTENCES, "<i8", self.manifest["sentences"] + 1)
            self.document_starts = self._map(DOCUMENTS, "<i8", self.manifest["documents"] + 1)
            self.token_counts = self._map(COUNTS, "<i8", size)
            self.word_bits = self._map(WORDS, "u1", (count + 7) // 8)
        except (KeyError, TypeError) as error:
            raise UserError(f"is damaged (at {error})", self.folder / MANIFEST) from None

    def __len__(self) -> int:
        return len(self.document_starts) - 1

    def document(self, index: int) -> NDArray[Any]:
        index = range(len(self))[index]
        return self.tokens[self.document_starts[index] : self.document_starts[index + 1]]

    def source_of(self, index: int) -> str | None:
        """Return the path of the file that a document came from. Format version 1 did not record
        that, so there it is known only if there was one file."""
        sources = self.manifest.get("sources", ())
        if len(sources) == 1:
            return str(sources[0]["path"])
        place = int(np.searchsorted(self._source_ends, range(len(self))[index], "right"))
        return str(sources[place]["path"]) if place < len(sources) else None

    @cached_property
    def _source_ends(self) -> NDArray[np.int64]:
        counts = [each.get("documents", 0) for each in self.manifest.get("sources", ())]
        return np.cumsum(counts, dtype=np.int64)

    def starts_word(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Tell whether the tokens at these offsets each begin a word."""
        bits = self.word_bits[offsets >> 3] >> (offsets.astype(np.uint8) & 7)
        return (bits & 1).view(np.bool_)  # type: ignore[no-any-return]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return load_saved_vocabulary(self.folder / TOKENIZER)

    def derived(
        self, name: str, build: Callable[[], Iterable[NDArray[np.int64]]]
    ) -> NDArray[np.int64]:
        """Return an array computed from the store, cached beside it if its folder is writable."""
        path = self.folder / DERIVED / f"{name}-{self.digest[:16]}.bin"
        return cached_array(path, build, writable=os.access(self.folder, os.W_OK))

    def _map(self, name: str, dtype: DTypeLike, length: int) -> NDArray[Any]:
        return map_array(self.folder / name, dtype, length, "run `forerun prepare` again")
