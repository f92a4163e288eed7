"""Appending documents to a token store, so that a killed writer can go on where it was."""

import hashlib
import json
import os
import sqlite3
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.corpus import store
from forerun.data.corpus.tokenization import Tokenized
from forerun.data.corpus.vocabulary import UNK, Vocabulary

JOURNAL = "journal.sqlite"
_SCAN_TOKENS = 1 << 19  # a multiple of 8, so that word bits fill whole bytes


@dataclass
class WriterState:
    source: int = 0
    blocks: int = 0
    """The sources before this one are written, and this many of its blocks."""
    tokens: int = 0
    sentences: int = 0
    documents: int = 0
    duplicates: int = 0
    formats: dict[str, int] = field(default_factory=dict)
    # While a document spans blocks: the digest of its parts so far, and the state before it.
    open_digest: str = ""
    before_open: dict[str, Any] | None = None


class StoreWriter:
    """The digests of documents seen, and the state, are committed together to a database on disk.
    On opening, the arrays are cut back to the last committed state."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, *, keep_duplicates: bool) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        self._keep_duplicates = keep_duplicates
        self._dtype = store.token_dtype(len(vocabulary))
        self._next_commit_at = time.monotonic() + 1

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._journal = sqlite3.connect(self._folder / JOURNAL)
            stack.callback(self._journal.close)
            self._journal.executescript(
                "CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, json TEXT);"
                "PRAGMA cache_size = -16384;"
            )
            saved = self._journal.execute("SELECT json FROM state").fetchone()
            self.state = WriterState(**json.loads(saved[0])) if saved else WriterState()
            self._tokens, self._sentences, self._documents = (
                stack.enter_context((self._folder / name).open("ab"))
                for name in (store.TOKENS, store.SENTENCES, store.DOCUMENTS)
            )
            self._truncate()  # also writes the 0 that both offset files begin with
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def append(self, block: Tokenized) -> None:
        """A block that continues holds part of one document, which a later block's first ends."""
        if block.continues and self.state.before_open is None:
            self.state.before_open, self.state.open_digest = asdict(self.state), ""
        before_open = self.state.before_open
        if before_open is None:
            self._append_whole_documents(block, 0)
            return
        parts = self.state.open_digest + block.digests[0].hex()
        self.state.open_digest = xxhash.xxh3_128_hexdigest(parts.encode())
        self._write_sentences(block, np.arange(len(block.digests)) == 0)
        if not block.continues:
            self._close_open_document(WriterState(**before_open))
            self._append_whole_documents(block, 1)

    def commit_if_due(self) -> None:
        started = time.monotonic()
        if started >= self._next_commit_at:
            self.commit()
            self._next_commit_at = started + max(1, 20 * (time.monotonic() - started))

    def commit(self, state: WriterState | None = None) -> None:
        for file in (self._tokens, self._sentences, self._documents):
            file.flush()
            os.fsync(file.fileno())
        saved = json.dumps(asdict(state or self.state))
        self._journal.execute("INSERT OR REPLACE INTO state VALUES (0, ?)", (saved,))
        self._journal.commit()

    def finish(self) -> dict[str, Any]:
        """Write what follows from the tokens, and return the store's statistics."""
        self.commit()
        digest = xxhash.xxh3_128(self._vocabulary.digest.encode())
        counts = np.zeros(len(self._vocabulary), "<i8")
        starts_word, ends_word = self._vocabulary.boundaries
        ends = np.zeros(1, bool)
        with (
            (self._folder / store.TOKENS).open("rb") as source,
            (self._folder / store.WORDS).open("wb") as words,
        ):
            while data := source.read(_SCAN_TOKENS * self._dtype.itemsize):
                digest.update(data)
                tokens = np.frombuffer(data, self._dtype).astype(np.intp)
                counts += np.bincount(tokens, minlength=len(counts))
                ends = np.append(ends[-1], ends_word[tokens])
                starts = starts_word[tokens] | ends[:-1]
                words.write(np.packbits(starts, bitorder="little").tobytes())
        (self._folder / store.COUNTS).write_bytes(counts.tobytes())
        for name in (store.SENTENCES, store.DOCUMENTS):
            with (self._folder / name).open("rb") as offsets:
                hashlib.file_digest(offsets, lambda: digest)
        return {
            "digest": digest.hexdigest(),
            "documents": self.state.documents,
            "sentences": self.state.sentences,
            "tokens": self.state.tokens,
            "duplicates": self.state.duplicates,
            "unknown_tokens": int(counts[self._vocabulary.id_of(UNK)]),
            "vocab_size": len(counts),
            "formats": self.state.formats,
        }

    def _append_whole_documents(self, block: Tokenized, first: int) -> None:
        lengths = _document_lengths(block)
        keep = np.zeros(len(lengths), bool)
        for index in (first + np.flatnonzero(lengths[first:])).tolist():
            keep[index] = self._is_new(block.digests[index])
        self._end_documents(self.state.tokens + np.cumsum(lengths[keep]))
        self._write_sentences(block, keep)

    def _close_open_document(self, before: WriterState) -> None:
        state = self.state
        state.before_open = None
        if state.tokens > before.tokens and self._is_new(bytes.fromhex(state.open_digest)):
            self._end_documents(np.array([state.tokens]))
        else:
            self.commit(before)  # the journal must never count tokens that are gone
            state.tokens, state.sentences = before.tokens, before.sentences
            self._truncate()

    def _is_new(self, digest: bytes) -> bool:
        if self._keep_duplicates:
            return True
        added = self._journal.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount
        self.state.duplicates += not added
        return bool(added)

    def _write_sentences(self, block: Tokenized, documents: NDArray[np.bool_]) -> None:
        lengths = block.sentence_lengths
        keep = np.repeat(documents, block.sentences_per_document) & (lengths > 0)
        tokens = block.tokens if keep.all() else block.tokens[np.repeat(keep, lengths)]
        ends = self.state.tokens + np.cumsum(lengths[keep])
        self._tokens.write(tokens.astype(self._dtype).tobytes())
        self._sentences.write(ends.astype("<i8").tobytes())
        self.state.tokens += len(tokens)
        self.state.sentences += len(ends)

    def _end_documents(self, ends: NDArray[np.int64]) -> None:
        self._documents.write(ends.astype("<i8").tobytes())
        self.state.documents += len(ends)

    def _truncate(self) -> None:
        self._tokens.truncate(self.state.tokens * self._dtype.itemsize)
        self._sentences.truncate((self.state.sentences + 1) * 8)
        self._documents.truncate((self.state.documents + 1) * 8)


def _document_lengths(block: Tokenized) -> NDArray[np.int64]:
    sentence_starts = np.concatenate([[0], np.cumsum(block.sentence_lengths)])
    first_sentences = np.concatenate([[0], np.cumsum(block.sentences_per_document)])
    return np.asarray(np.diff(sentence_starts[first_sentences]), np.int64)
