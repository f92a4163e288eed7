"""Building a token store once: an unchanged corpus is reused, an interrupted build goes on."""

import json
import logging
import os
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from forerun.console.messages import warnings_muted
from forerun.console.progress import progress
from forerun.data.corpus import store
from forerun.data.corpus.blocks import TextBlock, read_blocks
from forerun.data.corpus.file_kinds import SKIPPED_KINDS, NoCorpusError
from forerun.data.corpus.merged_words import MergedWords
from forerun.data.corpus.records import Notes
from forerun.data.corpus.sources import Source
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.store_writer import JOURNAL, StoreWriter
from forerun.data.corpus.tokenization import tokenize_blocks
from forerun.data.corpus.vocabulary import Vocabulary, load_saved_vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary, train_vocabulary
from forerun.files.atomic import atomic_folder, remove_folder, sync, write_json, write_text
from forerun.files.errors import UserError, from_os_error, is_disk_full
from forerun.files.lock import exclusive
from forerun.files.structured import read_versioned_json
from forerun.settings.corpus import ReadingSettings

logger = logging.getLogger(__name__)

_FINGERPRINT = "fingerprint"
_TABLES_PER_TEXT = 4  # in bytes; a repository may well hold some data beside its code


def known_digests(folder: Path) -> dict[str, str]:
    """Return the digests, by stamp, of the files that the store in `folder` was made from."""
    return {each["stamp"]: each["digest"] for each in _manifest(folder).get("sources", ())}


def source_digests(folder: Path) -> dict[str, str]:
    """Return the digests, by path, of the files that the store in `folder` was made from."""
    return {each["path"]: each["digest"] for each in _manifest(folder).get("sources", ())}


def build_store(
    folder: Path,
    sources: Sequence[Source],
    vocabulary: Vocabulary | TrainedVocabulary,
    settings: ReadingSettings,
) -> tuple[TokenStore, bool]:
    """Return the store of these sources, and whether it was there already."""
    fingerprint = fingerprint_of(sources, vocabulary.identity, settings)
    if existing := _store_of_format_1(folder, sources, vocabulary, settings):
        return existing, True
    if existing := _intact_store(folder, fingerprint):
        return existing, True
    _refuse_foreign_files(folder)
    building = folder / store.BUILDING
    try:
        with exclusive(folder, "command", name=store.LOCK, waits=True):
            if existing := _intact_store(folder, fingerprint):
                return existing, True
            used = None
            with _removed_if_the_disk_fills(building):
                _begin(building, fingerprint)
                if not (building / store.MANIFEST).exists():
                    used = _write(building, sources, vocabulary, settings, fingerprint)
            _publish(building, folder)
            built = TokenStore(folder)
            if used and used.has_template:
                built.vocabulary = used  # Loading a large one again would take a second.
            return built, False
    except OSError as error:
        raise from_os_error(error, error.filename or folder) from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Stopped. The same command goes on preparing.") from None
    except sqlite3.OperationalError as error:
        raise UserError(f"{error}; mend that and run the same command again", folder) from error


@contextmanager
def _removed_if_the_disk_fills(building: Path) -> Iterator[None]:
    """After any other failure the work is kept to go on from, but here its space is needed."""
    try:
        yield
    except (OSError, UserError, sqlite3.OperationalError) as error:
        if is_disk_full(error) or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
            shutil.rmtree(building, ignore_errors=True)  # Even a rename may need a free block.
        raise


def _store_of_format_1(
    folder: Path,
    sources: Sequence[Source],
    wanted: Vocabulary | TrainedVocabulary,
    settings: ReadingSettings,
) -> TokenStore | None:
    """Return the store that the first release made for this very request. Today's rules may give
    other tokens, but the runs that were trained on the store need the ones that it has."""
    if _manifest(folder).get("format_version") != 1:
        return None
    with suppress(UserError):  # A damaged store is prepared again.
        existing = TokenStore(folder)
        stored = existing.vocabulary
        identity: object = stored.digest
        if isinstance(wanted, Vocabulary):
            is_same = (wanted.tokens, wanted.casing) == (stored.tokens, stored.casing)
            is_outdated = stored.scheme != "wordpiece"
        else:
            identity = {"size": wanted.size, "lower_case": wanted.lower_case is not False}
            is_same = not wanted.base and wanted.allows(stored)
            is_outdated = stored.strips_accents and not wanted.strip_accents
        if (
            is_same
            and fingerprint_of(sources, identity, settings) in existing.manifest["fingerprints"]
        ):
            if is_outdated:
                logger.warning(
                    "%s stays as an earlier release prepared it, for the runs that use it. That "
                    "release dropped line breaks, and marks when it lower-cased; a store in "
                    "another folder keeps them",
                    folder,
                )
            return existing
    return None


def fingerprint_of(sources: Sequence[Source], identity: object, settings: ReadingSettings) -> str:
    """`identity` is that of the vocabulary, or of the request to train one."""
    inputs: list[object] = [
        [(source.digest, source.suffix) for source in sources],
        identity,
        [settings.input_format, settings.text_column, settings.encoding],
        [settings.replace_bad_bytes, settings.keep_duplicates],
    ]
    if settings.drop_near_duplicates:  # Without it, the fingerprint is that of earlier releases.
        inputs.append("drop_near_duplicates")
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs).encode())


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / store.MANIFEST
    return read_versioned_json(path, store.FORMAT_VERSION) if path.is_file() else {}


def _intact_store(folder: Path, fingerprint: str) -> TokenStore | None:
    manifest = _manifest(folder)
    if fingerprint not in manifest.get("fingerprints", ()):
        if manifest:
            logger.info("The corpus or its settings have changed since %s was prepared.", folder)
        return None
    try:
        return TokenStore(folder)
    except UserError as error:
        logger.warning("%s is damaged, so the corpus is prepared again", error.path)
        return None


def _refuse_foreign_files(folder: Path) -> None:
    if (folder / store.MANIFEST).exists() or (folder / store.BUILDING / store.MANIFEST).exists():
        return
    for path in (folder / name for name in store.ENTRIES):
        if os.path.lexists(path):
            raise UserError("is in the way of the token store; choose another folder", path)


def _begin(building: Path, fingerprint: str) -> None:
    """What another release has begun is begun again, since it read files in other ways. What it
    has finished only remains to be moved in."""
    mark, wanted = building / _FINGERPRINT, f"{fingerprint} {store.FORMAT_VERSION}"
    accepted = (wanted, fingerprint) if (building / store.MANIFEST).exists() else (wanted,)
    if not mark.is_file() or mark.read_text() not in accepted:
        remove_folder(building)
        write_text(mark, wanted)


def _write(
    building: Path,
    sources: Sequence[Source],
    wanted: Vocabulary | TrainedVocabulary,
    settings: ReadingSettings,
    fingerprint: str,
) -> Vocabulary:
    """Write the store, and return the vocabulary that it was written with."""
    if (building / store.TOKENIZER).is_dir():
        vocabulary = load_saved_vocabulary(building / store.TOKENIZER)
    else:
        vocabulary = (
            wanted if isinstance(wanted, Vocabulary) else train_on(sources, wanted, settings)
        )
        with atomic_folder(building / store.TOKENIZER) as staging:
            vocabulary.save(staging)
    with StoreWriter(
        building,
        vocabulary,
        keep_duplicates=settings.keep_duplicates,
        drop_near_duplicates=settings.drop_near_duplicates,
    ) as writer:
        _append_sources(writer, sources, vocabulary, settings)
        statistics = writer.finish()
    reports = statistics.pop("sources")
    _require_text(sources, reports)
    for name in (store.WORDS, store.COUNTS):
        sync(building / name)
    manifest = {
        "format_version": store.FORMAT_VERSION,
        **statistics,
        # Asking for a vocabulary to be trained, or for the one that was, finds the same store.
        "fingerprints": sorted(
            {fingerprint, fingerprint_of(sources, vocabulary.identity, settings)}
        ),
        "sources": [
            {"path": source.path, "stamp": source.stamp, "digest": source.digest, **report}
            for source, report in zip(sources, reports, strict=True)
        ],
    }
    write_json(building / store.MANIFEST, manifest)
    return vocabulary


def _require_text(sources: Sequence[Source], reports: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a corpus with no text, and one whose bulk is tables with no known text column. The
    second would otherwise be reduced to the README that lies beside its shards."""
    pairs = list(zip(sources, reports, strict=True))
    read = sum(source.size for source, report in pairs if "skipped" not in report)
    tables = [(source, report) for source, report in pairs if report.get("skipped") == "table"]
    if sum(source.size for source, _ in tables) > _TABLES_PER_TEXT * read:
        source, report = max(tables, key=lambda pair: pair[0].size)
        raise UserError(report["cause"], source.path)
    if not any(report.get("tokens", 1) for report in reports if "skipped" not in report):
        source, report = max(pairs, key=lambda pair: pair[0].size)
        if kind := report.get("skipped"):
            cause = report.get("cause") or SKIPPED_KINDS[kind].cause
            raise UserError(
                f"{cause}; no other file holds text either", source.path, report.get("line")
            )
        raise UserError("the corpus holds no text", source.path)


def train_on(
    sources: Sequence[Source], wanted: TrainedVocabulary, settings: ReadingSettings
) -> Vocabulary:
    def blocks() -> Iterator[TextBlock]:
        reports: list[dict[str, Any]] = [{} for _ in sources]
        with progress("Sampling") as show, warnings_muted():  # tokenizing gives them again
            for position, block in _read(sources, settings):
                show(position.fraction, block.path.name)
                if error := block.skipped:
                    reports[position.source] = {"skipped": error.kind, "cause": error.cause}
                elif block.texts:
                    yield block
        _require_text(sources, reports)
        task = "Choosing words to add from" if wanted.base else "Training a vocabulary on"
        logger.info("%s a sample of the corpus.", task)

    return train_vocabulary(blocks(), settings.text_column, wanted)


@dataclass(frozen=True)
class _ReadPosition:
    """This records how far reading has come, just after a block."""

    source: int
    blocks: int
    fraction: float
    format: str
    notes: Notes
    skipped: NoCorpusError | None


def _read(
    sources: Sequence[Source], settings: ReadingSettings, first_source: int = 0, skip: int = 0
) -> Iterator[tuple[_ReadPosition, TextBlock]]:
    total = sum(source.size for source in sources) or 1
    done = sum(source.size for source in sources[:first_source])
    for index, source in enumerate(sources[first_source:], first_source):
        for count, block in islice(enumerate(read_blocks(source, settings), 1), skip, None):
            source.refuse_or_start_anew()
            fraction = (done + block.bytes_read) / total
            position = _ReadPosition(
                index, count, fraction, block.format, block.notes, block.skipped
            )
            yield position, block
        source.refuse_or_start_anew()
        done, skip = done + source.size, 0


def _append_sources(
    writer: StoreWriter,
    sources: Sequence[Source],
    vocabulary: Vocabulary,
    settings: ReadingSettings,
) -> None:
    state = writer.state
    if state.tokens:
        path = sources[state.source].path
        logger.info("Going on from %s tokens, in %s.", f"{state.tokens:,}", path)
    positions: deque[_ReadPosition] = deque()  # of the blocks that the workers have

    def blocks() -> Iterator[TextBlock]:
        for position, block in _read(sources, settings, state.source, state.blocks):
            positions.append(position)
            yield block

    column, workers = settings.text_column, settings.prepare_workers
    merged_words = MergedWords(vocabulary)
    with progress("Tokenizing") as show:
        for tokenized in tokenize_blocks(
            blocks(), vocabulary, column, workers, with_signatures=settings.drop_near_duplicates
        ):
            position = positions.popleft()
            if position.blocks == 1:
                writer.begin_source(position.source)
            writer.append(tokenized)
            merged_words.count(tokenized.excerpt)
            writer.note(position.format, tokenized.notes)
            writer.note(position.format, position.notes, position.skipped)
            state.blocks = position.blocks
            writer.commit_if_due()
            show(position.fraction, f"{state.documents:,} documents, {state.tokens:,} tokens")
    merged_words.warn_if_many()


def _publish(building: Path, folder: Path) -> None:
    """The manifest goes first and comes last, so old and new files are never read together.
    Until it has come, calling this again finishes the move."""
    (building / JOURNAL).unlink(missing_ok=True)
    (folder / store.MANIFEST).unlink(missing_ok=True)
    remove_folder(folder / store.DERIVED)
    for name in store.ENTRIES:
        if (building / name).is_dir():
            remove_folder(folder / name)
        if (building / name).exists():
            (building / name).replace(folder / name)
    sync(folder)
    remove_folder(building)
