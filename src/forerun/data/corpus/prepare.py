"""From the corpus flags to a vocabulary and a token store, for `prepare` and `train` alike."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from forerun.data.corpus import store as store_files
from forerun.data.corpus.added_words import add_words, read_words
from forerun.data.corpus.blocks import FORMAT_NAMES
from forerun.data.corpus.build import build_store, known_digests
from forerun.data.corpus.contents import describe_sources, summarize_sources, warn_of_sources
from forerun.data.corpus.other_tokenizers import SENTENCEPIECE_SUFFIX
from forerun.data.corpus.sources import ExcludedGlobs, Source, find_sources
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.vocabulary import (
    UNK,
    Vocabulary,
    has_capitals,
    load_vocabulary,
    vocabulary_of_model,
)
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.files.errors import UserError
from forerun.files.hub import TOKENIZER_FILES, ModelFiles
from forerun.settings.commands import BertSettings, ExportSettings
from forerun.settings.corpus import CorpusSettings, ReadingSettings
from forerun.settings.finetune import FinetuneSettings

logger = logging.getLogger(__name__)

AnySettings = TypeVar("AnySettings", bound=BertSettings)


def given_vocabulary(
    model: str | None, settings: CorpusSettings | FinetuneSettings | ExportSettings
) -> Vocabulary | None:
    """Load `--vocab_file`, which must agree with the model's own vocabulary, or else that one."""
    vocab_file, lower_case = settings.vocab_file, settings.do_lower_case
    if isinstance(settings, BertSettings):  # ALBERT's scripts are given a list of the pieces too.
        vocab_file = settings.spm_model_file or vocab_file
    strip_accents = settings.strip_accents if isinstance(settings, CorpusSettings) else None
    if vocab_file is None:
        return vocabulary_of_model(model, lower_case, strip_accents) if model else None
    vocabulary = load_vocabulary(vocab_file, lower_case, strip_accents)
    # People rename a model's unused entries, so a few differences are no mistake.
    if model and (own_file := ModelFiles(model).find(*TOKENIZER_FILES)):
        is_sentencepiece = own_file.suffix == SENTENCEPIECE_SUFFIX
        own = load_vocabulary(model if is_sentencepiece else own_file)
        differing = sum(a != b for a, b in zip(vocabulary.tokens, own.tokens, strict=False))
        if differing > min(len(own), len(vocabulary)) / 10:
            cause = f"is not the vocabulary of {model}: {differing:,} ids stand for other tokens"
            raise UserError(cause, vocab_file)
    return vocabulary


def requested_vocabulary(
    given: Vocabulary | None, settings: BertSettings, size: int | None = None
) -> Vocabulary | TrainedVocabulary:
    """Return the given vocabulary with `--add_tokens`, or else the settings of one to train."""
    if settings.useful_words:
        return TrainedVocabulary(base=given, useful_words=settings.useful_words)
    words = read_words(Path(settings.add_tokens).expanduser()) if settings.add_tokens else ()
    if given:
        return add_words(given, words) if words else given
    kind, strip_accents = settings.tokenizer_type, settings.strip_accents
    if settings.recipe != "fast" or settings.do_whole_word_mask_cn:
        kind = kind or "wordpiece"
    if settings.recipe != "fast" and kind == "wordpiece" and strip_accents is None:
        strip_accents = settings.do_lower_case is not False  # Google's tokenizer does both or none.
    return TrainedVocabulary(
        size=settings.vocab_size or size,
        lower_case=settings.do_lower_case,
        strip_accents=strip_accents,
        tokenizer_type=kind,
        words=words,
    )


def with_cached_model(settings: AnySettings) -> AnySettings:
    for flag in ("init_checkpoint", "teacher") if settings.cache_dir else ():
        name = getattr(settings, flag)
        if name and not (files := ModelFiles(name, settings.cache_dir)).folder:
            settings = settings.replace(**{flag: str(files.download())})
    return settings


def sources_for(
    folder: Path,
    patterns: tuple[str, ...],
    exclude: Collection[Path] = (),
    globs: ExcludedGlobs | None = None,
) -> list[Source]:
    """Find the files for the store in `folder`, which may itself lie among them."""
    own_files = [folder / name for name in (*store_files.ENTRIES, store_files.BUILDING)]
    return find_sources(
        patterns, exclude=[*own_files, *exclude], known_digests=known_digests(folder), globs=globs
    )


def prepare_store(
    folder: Path,
    sources: Sequence[Source],
    vocabulary: Vocabulary | TrainedVocabulary,
    settings: ReadingSettings,
) -> tuple[TokenStore, bool]:
    store, reused = build_store(folder, sources, vocabulary, settings)
    if (folder / store_files.MIXTURE).exists():
        (folder / store_files.MIXTURE).unlink()  # It would hide the store that replaces it.
    if reused:
        logger.info("%s is up to date.", folder)
    warn_of_sources(store)
    check_vocabulary_fit(store)
    return store, reused


def require_vocabulary(
    store: TokenStore, requested: Vocabulary | TrainedVocabulary, settings: CorpusSettings
) -> None:
    """Refuse a prepared store whose vocabulary is not the one that the settings ask for."""
    stored = store.vocabulary
    if not _vocabulary_fits(stored, requested, settings):
        cause = (
            "was prepared with another vocabulary or letter case than this run's; "
            "repeat its vocabulary flags, or give its text as --input_files to prepare it again"
        )
        raise UserError(cause, store.folder)
    if len(stored) < (settings.vocab_size or 0):  # A small corpus may fill fewer entries.
        message = "--vocab_size %d has no effect: %s was prepared with %d entries"
        logger.warning(message, settings.vocab_size, store.folder, len(stored))


def _vocabulary_fits(
    stored: Vocabulary, requested: Vocabulary | TrainedVocabulary, settings: CorpusSettings
) -> bool:
    """Tell whether a prepared store's vocabulary is one that the flags ask for. What a recipe only
    implies for a new vocabulary does not bind a store that exists."""
    if isinstance(requested, Vocabulary):
        return (stored.tokens, stored.casing) == (requested.tokens, requested.casing)
    flags = replace(
        requested, strip_accents=settings.strip_accents, tokenizer_type=settings.tokenizer_type
    )
    is_small_enough = len(stored) <= (settings.vocab_size or len(stored)) + 2 * len(flags.words)
    return is_small_enough and flags.allows(stored)


def log_contents(title: str, store: TokenStore) -> None:
    logger.info("%s: %s", title, describe(summarize(store)))


_WORRYING_UNKNOWN_SHARE = 0.01


def summarize(store: TokenStore) -> dict[str, Any]:
    manifest = store.manifest
    return {
        "data_dir": str(store.folder),
        **{key: manifest[key] for key in ("documents", "sentences", "tokens", "duplicates")},
        "unk_share": manifest["unknown_tokens"] / manifest["tokens"],
        "vocab_size": manifest["vocab_size"],
        "do_lower_case": store.vocabulary.lower_case,
        "strip_accents": store.vocabulary.strips_accents,
        "tokenizer_type": type(store.vocabulary.tokenizer.model).__name__.lower(),
        "formats": manifest["formats"],
        **summarize_sources(store),
    }


def describe(summary: dict[str, Any]) -> str:
    formats = ", ".join(
        f"{count:,} {'file' if count == 1 else 'files'} of {FORMAT_NAMES[kind]}"
        for kind, count in summary["formats"].items()
    )
    case = "lower-cased" if summary["do_lower_case"] else "cased"
    entries = "word pieces" if summary["tokenizer_type"] == "wordpiece" else "subwords"
    totals = (
        f"{summary['documents']:,} documents and {summary['tokens']:,} tokens from {formats}; "
        f"{summary['duplicates']:,} duplicates dropped; {summary['unk_share']:.3%} {UNK} "
        f"with {summary['vocab_size']:,} {case} {entries}."
    )
    return "\n".join([totals, *describe_sources(summary)])


def check_vocabulary_fit(store: TokenStore) -> None:
    vocabulary = store.vocabulary
    share = store.manifest["unknown_tokens"] / store.manifest["tokens"]
    if share > _WORRYING_UNKNOWN_SHARE:
        message = "%.1f%% of the tokens in %s are %s: the vocabulary does not fit this text"
        logger.warning(message, 100 * share, store.folder, UNK)
    if vocabulary.scheme == "bytes":  # Its entries spell a space and many other bytes as capitals.
        return
    cased = has_capitals(vocabulary.tokens)
    if vocabulary.lower_case and cased:
        logger.warning(
            "the vocabulary is cased, but the text is lower-cased, so its entries with capitals "
            "go unused; set --do_lower_case false"
        )
    elif not vocabulary.lower_case and not cased and store.manifest["unknown_tokens"]:
        logger.warning(
            "the vocabulary is all in lower case, but the text is not lower-cased, so words with "
            "capitals become [UNK]; set --do_lower_case true"
        )
