"""The files that a run trains and evaluates on: text or TFRecords, found but not yet read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from forerun.console.messages import warnings_muted
from forerun.data.corpus.build import source_digests
from forerun.data.corpus.prepare import sources_for
from forerun.data.corpus.sources import ExcludedGlobs, Source, expand, without_eval_files
from forerun.data.corpus.store import ENTRIES, MANIFEST, TokenStore
from forerun.distributed.file_sync import broadcast_prepared
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.errors import UserError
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
    ) -> Self:
        if record_folder:
            return cls(folder, record_paths=records_in(record_folder))
        excluded = {path.resolve() for path in exclude}
        with warnings_muted():  # They are given again below.
            found = expand(patterns[0], excluded, globs) if patterns else []
        first = found[0][0] if found else None
        if first and first.is_file() and (first.suffix in _RECORD_SUFFIXES or is_tfrecord(first)):
            paths = [path for pattern in patterns for path, _ in expand(pattern, excluded, globs)]
            return cls(folder, record_paths=paths)
        return cls(folder, sources_for(folder, patterns, exclude, globs))

    @property
    def paths(self) -> list[Path]:
        return [*(source.path for source in self.sources), *self.record_paths]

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
        if not self.paths:
            return source_digests(self.folder)
        files = self.records.summary.files if self.record_paths else self.sources
        return {str(file.path): file.digest for file in files}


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
        globs = ExcludedGlobs(settings.exclude)
        training = Input.find(
            folder, settings.text_files, settings.train_tfrecord_dir, outputs, globs
        )
        globs.report()
        if training.record_paths and settings.input_file and not evaluation.paths:
            return cls(training, training)  # Google's script does the same.
        kept = without_eval_files(training.paths, evaluation.paths)
        training = replace(
            training,
            sources=[source for source in training.sources if source.path in kept],
            record_paths=[path for path in training.record_paths if path in kept],
        )
        is_prepared = bool(settings.data_dir) and not training.paths
        return cls(replace(training, is_prepared=is_prepared), evaluation)

    def to_json(self) -> list[list[str] | None]:
        """Give the TFRecords of each input. An empty list stands for a token store."""
        return [list(map(str, source.record_paths)) if source else None for source in self]

    @classmethod
    def from_json(
        cls, content: list[list[str] | None], settings: TrainSettings, run: RunFolder
    ) -> Self:
        """TFRecords are the user's own files, and every node reads them where they are."""
        training, evaluation = (
            Input(folder, record_paths=list(map(Path, paths or ())), is_prepared=paths == [])
            for folder, paths in zip(cls.folders(settings.data_dir, run), content, strict=True)
        )
        return cls(training, training if training.paths == evaluation.paths != [] else evaluation)

    def with_stores_from_rank0(self, run: RunFolder, comm: HostCommunicator) -> "Inputs":
        """Copy the token stores of rank 0 to the nodes that lack them."""
        inputs = []
        for source, fallback in zip(self, self.folders(None, run), strict=True):
            if source and not source.record_paths:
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
