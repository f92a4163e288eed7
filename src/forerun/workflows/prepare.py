"""Text to a token store."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from forerun.console.messages import show_messages
from forerun.corpus import store as store_files
from forerun.corpus.build import TrainedVocabulary, build_store, known_digests
from forerun.corpus.sources import Source, find_sources
from forerun.corpus.store import TokenStore
from forerun.corpus.summary import describe, summarize, warn_of_misfit
from forerun.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.files.hub import ModelFiles
from forerun.settings.commands import BertSettings, PrepareSettings
from forerun.settings.corpus import ReadingSettings
from forerun.workflows.unused_flags import report_for_prepare
from forerun.workflows.vocabularies import given_vocabulary, vocabulary_to_train

logger = logging.getLogger(__name__)


AnySettings = TypeVar("AnySettings", bound=BertSettings)


def prepare(settings: PrepareSettings) -> dict[str, Any]:
    """Tokenize a corpus into `data_dir`, unless that is done, and say what the store holds.
    Write its examples as TFRecords too, if the settings say where."""
    show_messages()
    report_for_prepare(settings)
    _refuse_to_overwrite_other_files(settings.record_paths)
    settings = with_cached_model(settings)
    with ExitStack() as stack:
        folder = settings.data_dir or _scratch_folder(stack, settings.record_paths[0].parent)
        sources = sources_for(folder, settings.text_files, settings.record_paths)
        vocabulary = given_vocabulary(settings)
        if settings.init_checkpoint and not vocabulary:
            raise UserError(
                "has no vocabulary beside it; give --vocab_file", settings.init_checkpoint
            )
        store, reused = prepare_store(
            folder, sources, vocabulary or vocabulary_to_train(settings), settings
        )
        summary = {**summarize(store), "reused": reused, "recipe": settings.recipe}
        if settings.record_paths:
            from forerun.workflows.writing_records import write_records  # which waits for numba

            summary |= write_records(store, settings)
    return summary if settings.data_dir else summary | {"data_dir": None}


def _refuse_to_overwrite_other_files(paths: Sequence[Path]) -> None:
    """A slip between `--input_file` and `--output_file` must not cost the corpus."""
    for path in paths:
        if path.is_file() and path.stat().st_size:
            from forerun.formats.tfrecord import is_tfrecord

            if not is_tfrecord(path):
                raise UserError("exists and is not a TFRecord file, so it is not replaced", path)


def _scratch_folder(stack: ExitStack, near: Path) -> Path:
    """On the disk that must hold the TFRecords anyway: the system's may be small, or memory."""
    existing = next(folder for folder in (near, *near.absolute().parents) if folder.is_dir())
    scratch = tempfile.TemporaryDirectory(
        prefix=".forerun-", dir=existing, ignore_cleanup_errors=True
    )
    return Path(stack.enter_context(scratch))


def with_cached_model(settings: AnySettings) -> AnySettings:
    if not (settings.cache_dir and settings.init_checkpoint):
        return settings
    files = ModelFiles(settings.init_checkpoint, settings.cache_dir)
    return settings if files.folder else settings.replace(init_checkpoint=str(files.download()))


def sources_for(
    folder: Path, patterns: tuple[str, ...], exclude: Collection[Path] = ()
) -> list[Source]:
    """The files for the store in `folder`, which may itself lie among them."""
    own_files = [folder / name for name in (*store_files.ENTRIES, store_files.BUILDING)]
    return find_sources(
        patterns, exclude=[*own_files, *exclude], known_digests=known_digests(folder)
    )


def prepare_store(
    folder: Path,
    sources: Sequence[Source],
    vocabulary: Vocabulary | TrainedVocabulary,
    settings: ReadingSettings,
) -> tuple[TokenStore, bool]:
    store, reused = build_store(folder, sources, vocabulary, settings)
    if reused:
        logger.info("%s is up to date.", folder)
    warn_of_misfit(store)
    return store, reused


def log_contents(title: str, store: TokenStore) -> None:
    logger.info("%s: %s", title, describe(summarize(store)))
