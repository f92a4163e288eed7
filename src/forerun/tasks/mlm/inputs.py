"""The files that a run trains and evaluates on: text, token stores or TFRecords, not yet read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from forerun.console.messages import warnings_muted
from forerun.data.corpus.build import source_digests
from forerun.data.corpus.mixture import Mixture
from forerun.data.corpus.prepare import sources_for
from forerun.data.corpus.sources import ExcludedGlobs, Source, expand, without_eval_files
from forerun.data.corpus.store import ENTRIES, MANIFEST, MIXTURE, TokenStore
from forerun.data.corpus.store_finding import input_names
from forerun.distributed.file_sync import broadcast_prepared
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
from forerun.files.remote import localized
from forerun.formats.tfrecord import PretrainingRecords, is_tfrecord
from forerun.settings.commands import TrainSettings
from forerun.training.run_folder import RunFolder

_RECORD_SUFFIXES = (".tfrecord", ".tfrecords", ".tf_record")


@dataclass(frozen=True)
class Input:
    folder: Path
    """Where the text's token store or the TFRecords' index is kept."""
    sources: Sequence[Source] = ()
    record_paths: Sequence[Path] = ()
    is_prepared: bool = False
    """Whether the token store is to be taken as it is, without its text."""
    mixture: Mixture | None = None
    """With weights or prepared stores among the inputs, this takes the place of `sources`."""

    def __bool__(self) -> bool:
        return bool(self.paths) or self.is_prepared

    @classmethod
    def find(
        cls,
        folder: Path,
        patterns: tuple[str, ...],
        record_folder: Path | None = None,
        exclude: Collection[Path] = (),
        globs: ExcludedGlobs | None = None,
        weights: Sequence[float] | None = None,
    ) -> Self:
        if record_folder:
            return cls(folder, record_paths=records_in(record_folder))
        patterns, names = localized(patterns, folder), input_names(patterns)
        if patterns and (mixture := Mixture.find(folder, patterns, weights, names, exclude, globs)):
            firsts = (each.sources[0].path for each in mixture.components if each.sources)
            if records := next(filter(_holds_records, firsts), None):
                cause = "is a TFRecord file, which cannot go with --input_weights or token stores"
                raise UserError(cause, records)
            return cls(folder, mixture=mixture)
        excluded = {path.resolve() for path in exclude}
        with warnings_muted():  # They are given again below.
            found = expand(patterns[0], excluded, globs) if patterns else []
        if found and _holds_records(found[0][0]):
            paths = [path for pattern in patterns for path, _ in expand(pattern, excluded, globs)]
            return cls(folder, record_paths=paths)
        return cls(folder, sources_for(folder, patterns, exclude, globs))

    @property
    def paths(self) -> list[Path]:
        """The files that the user gave, and the folders of a mixture's prepared stores."""
        if self.mixture:
            return self.mixture.paths
        return [*(source.path for source in self.sources), *self.record_paths]

    def keeping(self, kept: Collection[Path]) -> Self:
        return replace(
            self,
            sources=[source for source in self.sources if source.path in kept],
            record_paths=[path for path in self.record_paths if path in kept],
            mixture=self.mixture and self.mixture.keeping(kept),
        )

    @property
    def name(self) -> str:
        """The name under which an error refers to all these files."""
        first, *more = self.paths or [self.folder]
        return f"{first} and {len(more)} more" if more else str(first)

    @cached_property
    def records(self) -> PretrainingRecords:
        return PretrainingRecords(self.record_paths, self.folder)

    def digests(self) -> dict[str, str]:
        """Digest the files, or give the digests of those that a prepared store was made from."""
        if self.mixture:
            return self.mixture.digests()
        if not self.paths:
            return source_digests(self.folder)
        files = self.records.summary.files if self.record_paths else self.sources
        return {str(file.path): file.digest for file in files}


def _holds_records(path: Path) -> bool:
    return path.is_file() and (path.suffix in _RECORD_SUFFIXES or is_tfrecord(path))


def _digest(store_folder: Path) -> str:
    return TokenStore(store_folder).digest


def records_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError("no such folder", folder)
    paths = sorted(path for path in folder.glob("[!.]*.tfrecord") if path.is_file())
    if not paths:
        raise UserError("holds no *.tfrecord files", folder)
    return paths


class Inputs(NamedTuple):
    training: Input
    evaluation: Input

    @staticmethod
    def folders(data_dir: Path | None, run: RunFolder) -> tuple[Path, Path]:
        return data_dir or run.stores / "train", run.stores / "eval"

    @classmethod
    def find(cls, settings: TrainSettings, run: RunFolder) -> Self:
        outputs = [run.manifest_file, run.stores, run.results_file, run.logs, *run.results]
        folder, eval_folder = cls.folders(settings.data_dir, run)
        evaluation = Input.find(
            eval_folder, settings.eval_files, settings.eval_tfrecord_dir, outputs
        )
        if evaluation.paths and not settings.do_train:
            return cls(Input(folder), evaluation)
        globs, weights = ExcludedGlobs(settings.exclude), settings.input_weights
        training = Input.find(
            folder, settings.text_files, settings.train_tfrecord_dir, outputs, globs, weights
        )
        globs.report()
        if settings.data_dir and not training:
            mixture = Mixture.read(folder, weights)
            training = Input(folder, is_prepared=not mixture, mixture=mixture)
        if training.record_paths and settings.input_file and not evaluation.paths:
            return cls(training, training)  # Google's script does the same.
        kept = without_eval_files(training.paths, evaluation.paths)
        return cls(training.keeping(kept), evaluation)

    def to_json(self) -> list[Any]:
        """Give each input's TFRecords or its mixture. An empty list stands for a token store."""

        def describe(source: Input) -> Any:
            return source.mixture.to_json() if source.mixture else [*map(str, source.record_paths)]

        return [describe(source) if source else None for source in self]

    @classmethod
    def from_json(cls, content: list[Any], settings: TrainSettings, run: RunFolder) -> Self:
        """TFRecords are the user's own files, and every node reads them where they are."""

        def restore(folder: Path, sent: Any) -> Input:
            if isinstance(sent, dict):
                return Input(folder, mixture=Mixture.from_json(folder, sent))
            return Input(folder, record_paths=list(map(Path, sent or ())), is_prepared=sent == [])

        training, evaluation = map(restore, cls.folders(settings.data_dir, run), content)
        has_same_records = training.record_paths == evaluation.record_paths != []
        return cls(training, training if has_same_records else evaluation)

    def with_stores_from_rank0(self, run: RunFolder, comm: HostCommunicator) -> "Inputs":
        """Copy the token stores of rank 0 to the nodes that lack them."""
        inputs = []
        for source, fallback in zip(self, self.folders(None, run), strict=True):
            if source.mixture:
                source = replace(source, mixture=_broadcast(source.mixture, fallback, comm))
            elif source and not source.record_paths:
                folder = broadcast_prepared(
                    comm, source.folder, fallback, ENTRIES, MANIFEST, _digest
                )
                source = replace(source, folder=folder)
            inputs.append(source)
        return Inputs(*inputs)

    def with_record_length(self, settings: TrainSettings) -> TrainSettings:
        """Take `max_seq_length` from the TFRecords, whose sequences have a fixed length."""
        main = self.training if settings.do_train else self.evaluation
        if not main.record_paths:
            return settings
        return settings.replace(max_seq_length=main.records.summary.layout.sequence_length)


def _broadcast(mixture: Mixture, fallback: Path, comm: HostCommunicator) -> Mixture:
    """A node that lacks one of the user's own stores keeps its copy in the run, at `fallback`."""

    def place(store: Path, spare: Path) -> Path:
        is_usable = store.is_relative_to(mixture.folder) or (store / MANIFEST).exists()
        folder = store if is_usable else fallback / spare
        return broadcast_prepared(comm, folder, fallback / spare, ENTRIES, MANIFEST, _digest)

    copied = mixture.relocated(place)
    # A branch can then start from this node's copy of the run.
    is_unlisted = mixture.folder == fallback and not (fallback / MIXTURE).exists()
    comm.run_and_sync(copied.save, here=is_unlisted)
    return copied
