"""From the corpus flags to a vocabulary and a token store, for `prepare` and `train` alike."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from forerun.data.corpus import store as store_files
from forerun.data.corpus.build import TrainedVocabulary, build_store, known_digests
from forerun.data.corpus.sources import Source, find_sources
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.summary import describe, summarize, warn_of_misfit
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary, vocabulary_of_model
from forerun.files.errors import UserError
from forerun.files.hub import TOKENIZER_FILES, ModelFiles
from forerun.settings.commands import BertSettings
from forerun.settings.corpus import CorpusSettings, ReadingSettings

logger = logging.getLogger(__name__)

AnySettings = TypeVar("AnySettings", bound=BertSettings)


def given_vocabulary(settings: CorpusSettings) -> Vocabulary | None:
    lower_case, model = settings.do_lower_case, settings.init_checkpoint
    if settings.vocab_file is None:
        return vocabulary_of_model(model, lower_case) if model else None
    vocabulary = load_vocabulary(settings.vocab_file, lower_case)
    if model:
        check_same_ids(vocabulary, settings.vocab_file, model)
    return vocabulary


def vocabulary_to_train(settings: CorpusSettings, size: int | None = None) -> TrainedVocabulary:
    return TrainedVocabulary(settings.vocab_size or size, settings.do_lower_case is not False)


def check_same_ids(vocabulary: Vocabulary, name: str | Path, model: str) -> None:
    """People rename a model's unused entries, so a few differences are no mistake."""
    if ModelFiles(model).find(*TOKENIZER_FILES) and (found := vocabulary_of_model(model)):
        own = found.tokens
        differing = sum(a != b for a, b in zip(vocabulary.tokens, own, strict=False))
        if differing > min(len(own), len(vocabulary)) / 10:
            cause = f"is not the vocabulary of {model}: {differing:,} ids stand for other tokens"
            raise UserError(cause, name)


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
