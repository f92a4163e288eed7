"""Appending documents to a token store, so that a killed writer can go on where it was."""

import hashlib
import json
import os
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.corpus import store
from forerun.data.corpus.file_kinds import SKIPPED_KINDS, NoCorpusError
from forerun.data.corpus.near_duplicates import NearDuplicateIndex, Signatures
from forerun.data.corpus.records import Notes
from forerun.data.corpus.tokenization import Tokenized
from forerun.data.corpus.vocabulary import UNK, Vocabulary

JOURNAL, _SIGNATURES = "journal.sqlite", "signatures.bin"
_TOTALS = ("documents", "tokens", "duplicates")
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
    signatures: int = 0
    report: dict[str, Any] = field(default_factory=dict)
    """This becomes the current source's entry in the manifest."""
    before_source: dict[str, int] = field(default_factory=dict)
    """These are the totals at the start of the current source."""
    # While a document spans blocks, these describe its parts so far, and the state before it.
    open_digest: str = ""
    open_signature: list[int] = field(default_factory=list)
    before_open: dict[str, Any] | None = None


class StoreWriter:
    """The digests of documents seen, and the state, are committed together to a database on disk.
    On opening, the arrays are cut back to the last committed state."""

    def __init__(
        self,
        folder: Path,
        vocabulary: Vocabulary,
        *,
        keep_duplicates: bool,
        drop_near_duplicates: bool = False,
    ) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        self._keep_duplicates = keep_duplicates and not drop_near_duplicates
        self._drop_near_duplicates = drop_near_duplicates
        self._dtype = store.token_dtype(len(vocabulary))
        self._next_commit_at = time.monotonic() + 1

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._journal = sqlite3.connect(self._folder / JOURNAL)
            stack.callback(self._journal.close)
            self._journal.executescript(
                "CREATE TABLE IF NOT EXISTS seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, json TEXT);"
                "CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, json TEXT);"
                "PRAGMA cache_size = -16384;"
            )
            saved = self._journal.execute("SELECT json FROM state").fetchone()
            self.state = WriterState(**json.loads(saved[0])) if saved else WriterState()
            self._tokens, self._sentences, self._documents = (
                stack.enter_context((self._folder / name).open("ab"))
                for name in (store.TOKENS, store.SENTENCES, store.DOCUMENTS)
            )
            self._truncate()  # also writes the 0 that both offset files begin with
            self._files: list[BinaryIO] = [self._tokens, self._sentences, self._documents]
            if self._drop_near_duplicates:
                signatures = stack.enter_context((self._folder / _SIGNATURES).open("a+b"))
                self._index = NearDuplicateIndex(signatures, self._folder, self.state.signatures)
                self._files.append(signatures)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def begin_source(self, index: int) -> None:
        state = self.state
        if state.report:
            self._save_report()
        state.source, state.blocks, state.report = index, 0, {}
        state.before_source = {name: getattr(state, name) for name in _TOTALS}

    def note(self, format: str, notes: Notes, skipped: NoCorpusError | None = None) -> None:
        """Record how a block of the current source was read."""
        report = self.state.report
        if skipped:
            report.pop("format", None)
            report["skipped"] = skipped.kind
            if skipped.cause != SKIPPED_KINDS[skipped.kind].cause:
                report["cause"] = skipped.cause
            if skipped.line and skipped.kind == "unreadable":
                report["line"] = skipped.line
        else:
            report["format"] = format
        if notes.guessed_encoding:
            report["guessed_encoding"] = notes.guessed_encoding
        if notes.columns:
            report["columns"] = sorted(notes.columns.union(report.get("columns", ())))
        for reason, count in notes.dropped.items():
            self._count_dropped(reason, count)

    def append(self, block: Tokenized) -> None:
        """A block that continues holds part of one document, which a later block's first ends."""
        if block.continues and self.state.before_open is None:
            self.state.before_open, self.state.open_digest = asdict(self.state), ""
            self.state.open_signature = []
        before_open = self.state.before_open
        if before_open is None:
            self._append_whole_documents(block, 0)
            return
        parts = self.state.open_digest + block.digests[0].hex()
        self.state.open_digest = xxhash.xxh3_128_hexdigest(parts.encode())
        if block.signatures is not None:
            so_far = self.state.open_signature or block.signatures[0]
            self.state.open_signature = np.minimum(so_far, block.signatures[0]).tolist()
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
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        saved = json.dumps(asdict(state or self.state))
        self._journal.execute("INSERT OR REPLACE INTO state VALUES (0, ?)", (saved,))
        self._journal.commit()

    def finish(self) -> dict[str, Any]:
        """Write what follows from the tokens, and return the store's statistics."""
        self._save_report()
        self.commit()
        rows = self._journal.execute("SELECT json FROM sources ORDER BY id")
        reports = [json.loads(row[0]) for row in rows]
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
            "formats": dict(Counter(each["format"] for each in reports if "format" in each)),
            "sources": reports,
        }

    def _save_report(self) -> None:
        state = self.state
        totals = {name: getattr(state, name) - state.before_source[name] for name in _TOTALS}
        report = state.report if "skipped" in state.report else state.report | totals
        values = state.source, json.dumps(report, sort_keys=True)
        self._journal.execute("INSERT OR REPLACE INTO sources VALUES (?, ?)", values)

    def _count_dropped(self, reason: str, count: int) -> None:
        if count:
            dropped = self.state.report.setdefault("dropped", {})
            dropped[reason] = dropped.get(reason, 0) + count

    def _append_whole_documents(self, block: Tokenized, first: int) -> None:
        lengths = _document_lengths(block)
        keep = np.zeros(len(lengths), bool)
        for index in (first + np.flatnonzero(lengths[first:])).tolist():
            keep[index] = self._is_new(block.digests[index])
        if block.signatures is not None and keep.any():
            keep[keep] = ~self._are_near_duplicates(block.signatures[keep])
        self._end_documents(self.state.tokens + np.cumsum(lengths[keep]))
        self._write_sentences(block, keep)

    def _close_open_document(self, before: WriterState) -> None:
        state = self.state
        state.before_open = None
        digest, signature = bytes.fromhex(state.open_digest), state.open_signature
        is_new = state.tokens > before.tokens and self._is_new(digest)
        if is_new and not (
            signature and self._are_near_duplicates(np.array([signature], np.uint32))[0]
        ):
            self._end_documents(np.array([state.tokens]))
            return
        # The journal must never count tokens that are gone, nor know a document still to come.
        if is_new:
            self._journal.execute("DELETE FROM seen WHERE digest = ?", (digest,))
        self.commit(before)
        if is_new:
            self._is_new(digest)
        state.tokens, state.sentences = before.tokens, before.sentences
        self._truncate()

    def _are_near_duplicates(self, signatures: Signatures) -> NDArray[np.bool_]:
        found = self._index.add(signatures)
        self.state.signatures = self._index.count
        self._count_dropped("near_duplicates", int(found.sum()))
        return found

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
