"""What a kind of training must give the `Trainer`. Each folder of `tasks/` implements a `JobSpec`,
which builds the `Task` that the loop trains."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from forerun.data.batching.sampling import Cursor
from forerun.distributed.context import ParallelContext
from forerun.distributed.shards import RowShard
from forerun.files.errors import UserError, reporting_os_errors
from forerun.training.fallbacks import Fallbacks
from forerun.training.manifest import Digests, Manifest, Parent, Resolved, SettingsT
from forerun.training.optim.lr_scheduler import LRScheduler
from forerun.training.optim.step_budget import StepBudget
from forerun.training.optim.updater import Updater
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

MicroBatch = TypeVar("MicroBatch")
InputsT = TypeVar("InputsT")
ResolvedT = TypeVar("ResolvedT", bound=Resolved)


@dataclass
class RunRequest(Generic[SettingsT]):
    """Rank 0's view of a command. The trainer fills it in as it learns what the folder holds."""

    user_settings: SettingsT
    """The settings as the user gave them."""
    settings: SettingsT
    """The same, with what was inherited or recorded."""
    run: RunFolder
    context: ParallelContext
    parent: Parent | None
    """The run of `--resume_from`, of which this is a branch, until this has its own checkpoint."""
    manifest: Manifest | None = None
    """This is the manifest of the run to resume, or None for a new run."""
    checkpoint: Path | None = None
    state: TrainingState = field(default_factory=TrainingState)
    is_download: bool = False
    """Whether the run in the folder has just come from `--upload_to`."""

    def refuse_or_start_anew(self, changes: Sequence[str]) -> None:
        """Refuse to resume with any changes. A run that has saved nothing starts anew instead."""
        if changes and self.is_download:
            cause = f"holds a run that this command would change: {'; '.join(changes)}"
            advice = "Restore that, or choose another --upload_to"
            raise UserError(f"{cause}. {advice}", self.settings.upload_to)
        if changes and (self.run.newest_checkpoint() or self.run.model.exists()):
            raise UserError(
                f"holds a run that this command would change: {'; '.join(changes)}. Restore that, "
                f"or choose a new --output_dir with --resume_from {self.run.path}",
                self.run.path,
            )
        if changes:
            self.manifest = None

    @contextmanager
    def naming_inherited_flags(self) -> Iterator[None]:
        """Where a file is missing that the user never named, say which flag it was inherited as."""
        try:
            with reporting_os_errors():
                yield
        except UserError as error:
            if not (self.user_settings.resume_from and error.path):
                raise
            missing, inherited = Path(error.path), self.settings.given
            for flag in inherited.keys() - self.user_settings.given.keys():
                values = (
                    inherited[flag] if isinstance(inherited[flag], tuple) else [inherited[flag]]
                )
                for path in (Path(each) for each in values if isinstance(each, str | Path)):
                    if path in (missing, missing.parent) and not path.exists():
                        cause = f"is gone, and the run in --resume_from had it as --{flag}"
                        raise UserError(
                            f"{cause}; give --{flag} with its new place", path
                        ) from None
            raise


@dataclass(frozen=True)
class RunConfig(Generic[SettingsT, ResolvedT]):
    """What rank 0 has resolved, as every rank gets it. The paths are valid on this rank's node."""

    settings: SettingsT
    resolved: ResolvedT
    run: RunFolder
    state: TrainingState
    checkpoint: Path | None
    restores_optimizer: bool
    evaluation_digest: str | None


@dataclass(frozen=True)
class StepBatch(Generic[MicroBatch]):
    micro_batches: Sequence[MicroBatch]
    """This rank's share of the step. Every rank has the same number of micro-batches."""
    tokens: int
    """This counts the step's tokens on all ranks, without padding."""
    cursor: Cursor
    """Where in the data the next step starts."""
    lr_factor: float = 1.0
    log_fields: Mapping[str, Any] = field(default_factory=dict)
    """Further keys for the step's line of `metrics.jsonl`."""
    flops: float = 0.0
    """The step's model FLOPs on all ranks, forward and backward. Without them there is no MFU."""


@dataclass(kw_only=True)
class Task(ABC, Generic[MicroBatch]):
    """A model bound to its data, its loss and its metrics. The loop knows nothing else of it."""

    target_metric: str
    """The metric that early stopping maximizes."""
    unit: str = "tokens"
    """What `StepBatch.tokens` counts."""
    evaluation_batches: float = 0.0
    """The size of an evaluation in global batches, so that a time limit can leave room for it."""
    starts_trained: bool = False
    """Whether the model has a score before the first step, which the run is then compared with."""
    saves_in_background: bool = True
    """Whether the host has room for a copy of what a checkpoint holds."""
    loss_read_interval: int = 1
    """Reading a loss stalls a TPU, so there it is read only every so many steps."""

    @property
    def evaluation_cost(self) -> float:
        """An evaluation's time in steps. A batch takes about 0.3 of what training on it does."""
        return 0.3 * self.evaluation_batches

    @property
    @abstractmethod
    def precision(self) -> str:
        """The precision of the matrix multiplies, whose peak the MFU is a share of."""

    @abstractmethod
    def batches(self, cursor: Cursor) -> Generator[StepBatch[MicroBatch], None, None]:
        """Yield batches without end. They depend on the cursor, and not on the world size."""

    @abstractmethod
    def loss(self, micro_batch: MicroBatch, seed: int) -> Tensor:
        """Return a scalar such that the sum over all micro-batches of all ranks is the step's mean
        loss. `seed` is for dropout."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Return the same metrics on every rank, or none if there is nothing to evaluate on."""

    @abstractmethod
    def state_dict(self) -> Mapping[str, Tensor | RowShard]:
        """Return the weights that this rank holds. A plain tensor is the same on every rank."""

    @abstractmethod
    def save_config(self, folder: Path) -> None:
        """Write the config and tokenizer that make a checkpoint usable as a model."""

    def are_comparable(self, before: Mapping[str, float], after: Mapping[str, float]) -> bool:
        """Tell whether two evaluations were on the same data, if a resumed run may change that."""
        return True

    def check_fast_paths(self, cursor: Cursor, fallbacks: Fallbacks) -> None:
        """Try the batch at `cursor` ahead of the first step, and fall back alike on every rank."""

    def recovering(self) -> AbstractContextManager[object]:
        """Wrap a step's passes. After an error that a fallback cures, raise `RetryStep`."""
        return nullcontext()


class JobSpec(ABC, Generic[SettingsT, InputsT, ResolvedT]):
    """A kind of training run. The trainer calls the methods in the order in which they stand here:
    up to `resolve` on rank 0 alone, and from `build` on every rank."""

    command: ClassVar[str]
    scoring_command: ClassVar[str]
    """The command that evaluates an exported model."""
    out_of_memory_hint: ClassVar[str]
    resolved_type: type[ResolvedT]

    @abstractmethod
    def inherit(self, settings: SettingsT, parent: Parent) -> SettingsT:
        """Fill in the settings of a run with `--resume_from`, through `Manifest.inherit`."""

    @abstractmethod
    def find_inputs(self, request: RunRequest[SettingsT]) -> InputsT:
        """Find the user's files. The run's folder is not locked yet, so this writes nothing.
        It may replace `request.settings`, to name a model that it has found or downloaded."""

    def adapt_settings(self, request: RunRequest[SettingsT], inputs: InputsT) -> SettingsT:
        """Return the settings with any values that the files dictate."""
        return request.settings

    def evaluate_only(
        self, request: RunRequest[SettingsT], inputs: InputsT
    ) -> dict[str, Any] | None:
        """Return the command's result if it asks for no training."""
        return None

    @abstractmethod
    def fingerprint(self, settings: SettingsT, inputs: InputsT) -> dict[str, Digests]:
        """Digest the files of each flag that has `resume="content"`."""

    def changed_inputs(self, manifest: Manifest, settings: SettingsT, inputs: InputsT) -> list[str]:
        """Describe the differences in those files that forbid a resume."""
        return manifest.changed_files(self.fingerprint(settings, inputs))

    def preparing_seconds(self, request: RunRequest[SettingsT], inputs: InputsT) -> float:
        """Guess how long the files will take to prepare, for a warning ahead of that."""
        return 0.0

    def prepare(self, request: RunRequest[SettingsT], inputs: InputsT) -> None:
        """Do any conversion of the files that even a finished run needs."""

    def evaluation_digest(self, request: RunRequest[SettingsT], inputs: InputsT) -> str | None:
        """Hash the eval files and flags. If this changes, a finished run is evaluated again."""
        return None

    @abstractmethod
    def resolve(self, request: RunRequest[SettingsT], inputs: InputsT) -> ResolvedT:
        """Prepare the data, and make the automatic choices or take them from `request.manifest`.
        If `request.parent` had other data, move `request.state.cursor` to the start of an epoch."""

    @abstractmethod
    def build(
        self, config: RunConfig[SettingsT, ResolvedT], context: ParallelContext
    ) -> tuple[Task[Any], Updater]:
        """Make the model, from `config.checkpoint` if there is one, and parallelize it."""

    @abstractmethod
    def lr_scheduler(
        self, config: RunConfig[SettingsT, ResolvedT], task: Any, budget: StepBudget
    ) -> LRScheduler:
        """Return the learning rate as a function of the step."""

    def summarize(
        self, config: RunConfig[SettingsT, ResolvedT], task: Any, *, finished: bool
    ) -> dict[str, Any]:
        """Return further keys for the summary of a run that has finished or stopped."""
        return {}

    @abstractmethod
    def export(
        self,
        config: RunConfig[SettingsT, ResolvedT],
        task: Any,
        step: int,
        metrics: Mapping[str, float],
    ) -> None:
        """Write the checkpoint of `step` as `config.run.model`, on the ranks that write the run."""
