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
    hardware: Literal["v100", "a100", "a100-40gb", "h100", "h200", "b200"] | None = setting(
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
        REQUIRED,
        "a file from `forerun profile`; a hardware file; or v100, a100, a100-40gb, h100, h200 "
        "or b200",
        common=True,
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

    model_config: str | None = setting(
        None,
        "a Hugging Face config.json, its folder or its name on the hub; or a name such as "
        "llama-3-8b or mixtral-8x7b. The flags below change it",
        common=True,
    )
    layers: int | None = setting(None, "transformer layers", at_least=1, at_most=4096)
    hidden_size: int | None = setting(None, "the layers' width", **_COUNT)
    attention_heads: int | None = setting(
        None, "attention heads in a layer", at_least=1, at_most=4096
    )
    key_value_heads: int | None = setting(
        None, "fewer than the heads for grouped-query attention", at_least=1, at_most=4096
    )
    feedforward_size: int | None = setting(None, "by default four times the width", **_COUNT)
    gated_mlp: bool = setting(False, "the MLP has a gate, as in SwiGLU")
    tied_embeddings: bool = setting(True, "the head shares the embeddings' weights")
    vocab_size: int = setting(50_257, "the vocabulary's size", **_COUNT)
    max_seq_length: int = setting(
        2048, "the tokens in a sequence; with --model_config, its own up to 8,192", **_COUNT
    )
    global_batch_size: int | None = setting(
        None, "the sequences in a step; with --model_config, by default about 4M tokens", **_COUNT
    )

    def validate(self) -> None:
        super().validate()
        for name in ("layers", "hidden_size", "attention_heads", "global_batch_size"):
            if not (getattr(self, name) or self.model_config):
                raise UserError(f"--{name} is required, unless --model_config gives the model")
        # A config may give its heads a size of their own, so there the planner checks this.
        if not self.model_config and (self.hidden_size or 0) % (self.attention_heads or 1):
            raise UserError(f"--attention_heads does not divide --hidden_size {self.hidden_size}")


@dataclass(frozen=True, kw_only=True)
class GptRunSettings(Settings):
    """Its run."""

    framework: Literal["megatron", "fsdp", "megatron_fsdp"] = setting(
        "megatron",
        "Megatron-LM; PyTorch's FSDP with eager kernels, as in LLM Foundry; or Megatron-LM's FSDP",
        common=True,
    )
    precision: Literal["bf16", "fp8"] | None = setting(
        None, "that of the layers' matrix multiplies; by default the profile's"
    )
    flash_attention: bool | None = setting(
        None,
        "attention is fused, and keeps no scores in memory. It is, except on V100s and for one "
        "fixed layout of a shape on A100s",
    )
    overlap_communication: bool | None = setting(
        None, "collectives run beside compute; by default they do if attention is fused"
    )
    num_train_steps: int = setting(1, "the run's length", at_least=1, at_most=10**12)
    train_tokens: int | None = setting(
        None,
        "the run's length in tokens, such as 100B or 15T",
        common=True,
        abbreviated=True,
        at_least=1,
        at_most=10**18,
    )
    eval_steps: int = setting(1000, "steps between evaluations; 0 for only the last", at_least=0)
    max_eval_steps: int = setting(10, "the global batches in an evaluation", **_COUNT)
    save_checkpoints_steps: int = setting(1000, "steps between checkpoints", at_least=1)
    storage_gb_per_second: float = setting(
        20.0, "how fast all nodes together write a checkpoint", at_least=1e-6, at_most=1e6
    )
    startup_time: Duration = setting(
        Duration(180), "from the launch to the first step, such as 5m", at_least=0
    )

    @property
    def has_length(self) -> bool:
        return bool(self.train_tokens) or "num_train_steps" in self.given


@dataclass(frozen=True, kw_only=True)
class GptLayoutSettings(Settings):
    """Its layout: what is not given is searched."""

    gpus: tuple[int, ...] = setting((), "the numbers of GPUs to try, in place of --nodes", **_COUNT)
    data_parallel: int | None = setting(None, "data-parallel replicas of the model", **_COUNT)
    tensor_parallel: int | None = setting(None, "GPUs that share each layer", **_COUNT)
    context_parallel: int | None = setting(None, "GPUs that share each sequence", **_COUNT)
    expert_parallel: int | None = setting(None, "GPUs that share a layer's experts", **_COUNT)
    pipeline_parallel: int | None = setting(None, "stages that share the layers", **_COUNT)
    virtual_stages: int | None = setting(None, "chunks of layers on each stage", **_COUNT)
    micro_batch_size: int | None = setting(None, "sequences in a micro-batch", **_COUNT)
    recompute: Literal["none", "selective", "full"] | None = setting(
        None, "what the backward pass computes again: nothing, attention or the whole layer"
    )
    sequence_parallel: bool | None = setting(None, "split norms and dropout along the sequence")
    shard_optimizer: bool | None = setting(None, "split Adam's state among the replicas")
    sharding: Literal["full", "hybrid", "grad_op"] | None = setting(
        None,
        "what FSDP splits: everything among all GPUs; everything within each node; or all but "
        "the weights, which are gathered once for both passes",
    )


@dataclass(frozen=True, kw_only=True)
class GptPlanSettings(PlanSettings, GptShapeSettings, GptRunSettings, GptLayoutSettings):
    """Settings of `plan gpt`."""

    def validate(self) -> None:
        super().validate()
        if self.gpus and self.nodes:
            raise UserError("--gpus and --nodes both set the cluster's size; give one")
        if len(self.gpus) > 64:
            raise UserError(f"--gpus lists {len(self.gpus)} sizes, and the limit is 64")
        self._check_framework()
        needs_length = {"node_mtbf", "startup_time", "storage_gb_per_second"} & self.given.keys()
        if needs_length and not self.has_length:
            raise UserError(f"--{min(needs_length)} needs --train_tokens or --num_train_steps")
        if self.node_mtbf and "save_checkpoints_steps" in self.given:
            raise UserError("--node_mtbf chooses --save_checkpoints_steps; give one of them")

    def _check_framework(self) -> None:
        if self.framework == "megatron":
            if self.sharding:
                raise UserError("--sharding is for --framework fsdp or megatron_fsdp")
            return
        refused = {
            "--pipeline_parallel": (self.pipeline_parallel or 1) > 1,
            "--virtual_stages": (self.virtual_stages or 1) > 1,
            "--shard_optimizer false": self.shard_optimizer is False,
            "--overlap_communication false": self.overlap_communication is False,
        }
        for flag in (flag for flag, is_given in refused.items() if is_given):
            raise UserError(
                f"{flag} is for --framework megatron: FSDP has one stage, shards the optimizer "
                "and prefetches"
            )
