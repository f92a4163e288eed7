"""`forerun prepare` tokenizes text into a token store, and can write it as TFRecords."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from forerun.console.messages import show_messages
from forerun.data.corpus.contents import summarize_sources
from forerun.data.corpus.mixture import Mixture
from forerun.data.corpus.prepare import (
    given_vocabulary,
    prepare_store,
    requested_vocabulary,
    sources_for,
    summarize,
    with_cached_model,
)
from forerun.data.corpus.sources import ExcludedGlobs
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.store_finding import input_names
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.files.errors import UserError
from forerun.files.remote import localized
from forerun.settings.commands import PrepareSettings
from forerun.settings.unused_flags import warn_of_unused_in_prepare


def prepare(settings: PrepareSettings) -> dict[str, Any]:
    """Tokenize a corpus into `data_dir`, unless that is done, and say what the store holds.
    Write its examples as TFRecords too, if the settings say where."""
    show_messages()
    warn_of_unused_in_prepare(settings)
    _refuse_to_overwrite_other_files(settings.record_paths)
    settings = with_cached_model(settings)
    with ExitStack() as stack:
        folder = settings.data_dir or _scratch_folder(stack, settings.record_paths[0].parent)
        globs, outputs = ExcludedGlobs(settings.exclude), settings.record_paths
        patterns, names = localized(settings.text_files, folder), input_names(settings.text_files)
        mixture = Mixture.find(folder, patterns, settings.input_weights, names, outputs, globs)
        if mixture and outputs:
            cause = "is a token store, but TFRecords are written from text"
            raise UserError(cause, mixture.paths[-1])
        sources = [] if mixture else sources_for(folder, patterns, outputs, globs)
        globs.report()
        model = settings.teacher if settings.takes_teachers_vocabulary else settings.init_checkpoint
        vocabulary = given_vocabulary(model, settings)
        if model and not vocabulary:
            raise UserError("has no vocabulary beside it; give --vocab_file", model)
        requested = requested_vocabulary(vocabulary, settings)
        if mixture:
            return _prepare_mixture(mixture, requested, settings)
        store, reused = prepare_store(folder, sources, requested, settings)
        summary = {**summarize(store), "reused": reused, "recipe": settings.recipe}
        if settings.record_paths:
            from forerun.data.batching.tfrecords import write_records  # numba is slow to import.

            summary |= write_records(store, settings)
    return summary if settings.data_dir else summary | {"data_dir": None}


def _prepare_mixture(
    mixture: Mixture, requested: Vocabulary | TrainedVocabulary, settings: PrepareSettings
) -> dict[str, Any]:
    groups, reused = mixture.prepare(requested, settings, "Corpus")

    def totals(stores: Sequence[TokenStore]) -> dict[str, Any]:
        counted = "documents", "sentences", "tokens", "duplicates", "unknown_tokens"
        sums = {key: sum(store.manifest[key] for store in stores) for key in counted}
        unknown = sums.pop("unknown_tokens")
        return sums | {"unk_share": unknown / sums["tokens"], "stores": len(stores)}

    return {
        "data_dir": str(mixture.folder),
        **totals([store for stores in groups for store in stores]),
        **summarize_sources(*(store for stores in groups for store in stores)),
        "vocab_size": len(groups[0][0].vocabulary),
        "inputs": [
            {"name": each.name, "weight": each.weight, **totals(stores)}
            for each, stores in zip(mixture.components, groups, strict=True)
        ],
        "reused": reused,
        "recipe": settings.recipe,
    }


def _refuse_to_overwrite_other_files(paths: Sequence[Path]) -> None:
    """A slip between `--input_file` and `--output_file` must not cost the corpus."""
    for path in paths:
        if path.is_file() and path.stat().st_size:
            from forerun.formats.tfrecord import is_tfrecord

            if not is_tfrecord(path):
                raise UserError("exists and is not a TFRecord file, so it is not replaced", path)


def _scratch_folder(stack: ExitStack, near: Path) -> Path:
    """Make a temporary folder on the TFRecords' disk, as the system's may be small or in memory."""
    existing = next(folder for folder in (near, *near.absolute().parents) if folder.is_dir())
    scratch = tempfile.TemporaryDirectory(
        prefix=".forerun-", dir=existing, ignore_cleanup_errors=True
    )
    return Path(stack.enter_context(scratch))
