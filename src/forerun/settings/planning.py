"""The settings of `forerun profile` and `forerun plan`."""

import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, names_in, setting
from forerun.settings.cluster import MAX_PROCESSES, ClusterSettings
from forerun.settings.commands import TrainSettings
from forerun.settings.dlrm import DlrmSettings
from forerun.settings.training import DeviceSettings

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_COUNT = {"at_least": 1, "at_most": 1 << 24}
_NETWORK = "the links between nodes: a name such as infiniband-hdr, or a node's 100Gbit/s"


class Duration(float):
    """A time in seconds, which text may also give as `90m`, `1.5h`, `2d` or `1:30:00`."""

    @classmethod
    def from_value(cls, value: object) -> Self:
        text = str(value).strip().lower()
        if found := re.fullmatch(r"(\d{1,9}):([0-5]\d):([0-5]\d)", text):
            return cls(3600 * int(found[1]) + 60 * int(found[2]) + int(found[3]))
        found = re.fullmatch(r"(\d{1,12}\.?\d*(?:e[-+]?\d\d?)?|\.\d+) ?([a-z]*)", text)
        if not found or found[2] not in _SECONDS_IN:
            expected = "expected seconds, or a time such as 90m, 1.5h, 2d or 1:30:00"
            raise ValueError(f"{expected}, got {reprlib.repr(value)}")
        return cls(float(found[1]) * _SECONDS_IN[found[2]])


@dataclass(frozen=True, kw_only=True)
class ProfileSettings(DeviceSettings, ClusterSettings):
    """The profile."""

    output: Path = setting(REQUIRED, "the profile's file", common=True)
    overwrite: bool = setting(False, "replace it if it exists")
    seconds: float = setting(50.0, "about how long to measure", above=0, at_most=3600)
    hardware: Literal["v100", "a100", "a100-40gb", "h100"] | None = setting(
        None, "measure nothing, and describe nodes with eight of these GPUs"
    )
    network: str | None = setting(None, _NETWORK)
    nccl_tests: tuple[Path, ...] = setting(
        (), "measure nothing, and take the links from this output of nccl-tests"
    )

    @property
    def measures(self) -> bool:
        return not (self.hardware or self.nccl_tests)

    def validate(self) -> None:
        super().validate()
        idle = {"seconds", *names_in(DeviceSettings, ClusterSettings)} & {*self.given}
        if idle and not self.measures:
            cause = "is for measuring, and --hardware and --nccl_tests measure nothing"
            raise UserError(f"--{min(idle)} {cause}")


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """The plan."""

    profile: str = setting(
        REQUIRED, "a file from `forerun profile`; or v100, a100, a100-40gb or h100", common=True
    )
    nodes: tuple[int, ...] = setting(
        (),
        "the numbers of nodes to try; by default the profile's",
        common=True,
        at_least=1,
        at_most=MAX_PROCESSES,
    )
    network: str | None = setting(None, f"in place of the profile's, {_NETWORK}")
    memory_gb: float | None = setting(
        None,
        "what a rank may take, in 10⁹ bytes; by default nearly all that it has",
        above=0,
        at_most=1e9,
    )
    price: float | None = setting(None, "what one node costs for an hour", above=0, at_most=1e12)
    deadline: Duration | None = setting(
        None, "take the fewest node-hours that finish within this: 90m, 8h, 2d, or seconds", above=0
    )
    budget: float | None = setting(None, "leave out what costs more, at --price", above=0)
    node_mtbf: Duration | None = setting(
        None,
        "the mean time between failures of one node, such as 180d: gives the best checkpoint "
        "interval and the expected time",
        at_least=1,
    )
    timeline: Path | None = setting(
        None, "write the best plan's step here, as a Chrome trace, or as Chakra's for a .et"
    )
    report: Path | None = setting(None, "write a page here, with the ranking and that step")
    overwrite: bool = setting(False, "replace those files if they exist")

    def validate(self) -> None:
        super().validate()
        if self.budget and not self.price:
            raise UserError("--budget needs --price, what one node costs for an hour")
        if len(self.nodes) > 64:
            raise UserError(f"--nodes lists {len(self.nodes)} sizes, and the limit is 64")


def _refuse_resuming(settings: TrainSettings | DlrmSettings) -> None:
    if settings.resume_from:
        raise UserError("--resume_from: a plan is for a new run; give that run's own flags")


@dataclass(frozen=True, kw_only=True)
class TrainPlanSettings(PlanSettings, TrainSettings):
    """Flags for the printed command."""

    output_dir: Path = setting(Path("runs/planned"), "the run's folder; a plan writes nothing")

    @property
    def needs_data(self) -> bool:
        return False

    def validate(self) -> None:
        super().validate()
        _refuse_resuming(self)
        if self.use_tpu or not self.do_train:
            raise UserError("a plan is for training on CPUs or GPUs; drop --use_tpu and --do_eval")
        if not (self.names_data or self.train_tokens):
            raise UserError(
                "give --input_files or a prepared --data_dir, or plan without a corpus "
                "by --train_tokens, such as 100B"
            )


@dataclass(frozen=True, kw_only=True)
class DlrmPlanSettings(PlanSettings, DlrmSettings):
    """Flags for the printed command."""

    output_dir: Path = setting(Path("runs/planned"), "the run's folder; a plan writes nothing")

    def validate(self) -> None:
        super().validate()
        _refuse_resuming(self)


@dataclass(frozen=True, kw_only=True)
class GptShapeSettings(Settings):
    """A GPT-style model."""

    layers: int = setting(REQUIRED, "transformer layers", at_least=1, at_most=4096)
    hidden_size: int = setting(REQUIRED, "the layers' width", **_COUNT)
    attention_heads: int = setting(REQUIRED, "attention heads in a layer", at_least=1, at_most=4096)
    feedforward_size: int | None = setting(None, "by default four times the width", **_COUNT)
    vocab_size: int = setting(50_257, "the vocabulary's size", **_COUNT)
    max_seq_length: int = setting(2048, "the tokens in a sequence", **_COUNT)
    global_batch_size: int = setting(REQUIRED, "the sequences in a step", **_COUNT)
    num_train_steps: int = setting(1, "the run's length", at_least=1, at_most=10**12)
    flash_attention: bool = setting(False, "attention keeps no scores in memory")

    def validate(self) -> None:
        super().validate()
        if self.hidden_size % self.attention_heads:
            raise UserError(f"--attention_heads does not divide --hidden_size {self.hidden_size}")


@dataclass(frozen=True, kw_only=True)
class GptLayoutSettings(Settings):
    """Its layout: what is not given is searched."""

    gpus: tuple[int, ...] = setting((), "the numbers of GPUs to try, in place of --nodes", **_COUNT)
    data_parallel: int | None = setting(None, "data-parallel replicas of the model", **_COUNT)
    tensor_parallel: int | None = setting(None, "GPUs that share each layer", **_COUNT)
    pipeline_parallel: int | None = setting(None, "stages that share the layers", **_COUNT)
    virtual_stages: int | None = setting(None, "chunks of layers on each stage", **_COUNT)
    micro_batch_size: int | None = setting(None, "sequences in a micro-batch", **_COUNT)
    recompute: Literal["none", "selective", "full"] | None = setting(
        None, "what the backward pass computes again: nothing, attention or the whole layer"
    )
    sequence_parallel: bool | None = setting(None, "split norms and dropout along the sequence")
    shard_optimizer: bool | None = setting(None, "split Adam's state among the replicas")


@dataclass(frozen=True, kw_only=True)
class GptPlanSettings(PlanSettings, GptShapeSettings, GptLayoutSettings):
    """Settings of `plan gpt`."""

    def validate(self) -> None:
        super().validate()
        if self.gpus and self.nodes:
            raise UserError("--gpus and --nodes both set the cluster's size; give one")
        if len(self.gpus) > 64:
            raise UserError(f"--gpus lists {len(self.gpus)} sizes, and the limit is 64")
