"""A model as ASTRA-sim's and SimAI's workload files describe it: a policy and a table of layers."""

import math
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.workload import STAGES, Collective, Group, Kind, Stage

Policy = Literal[
    "DATA",
    "MODEL",
    "HYBRID_DLRM",
    "HYBRID_DLRM_ENHANCED",
    "HYBRID_DATA_MODEL",
    "HYBRID_MODEL_DATA",
    "HYBRID_CUSTOMIZED",
    "HYBRID_TRANSFORMER",
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD",
    "DISTRIBUTED_INFERENCE",
    "MICRO",
]
DLRM_POLICIES = ("HYBRID_DLRM", "HYBRID_DLRM_ENHANCED")
TRANSFORMER_POLICIES = ("HYBRID_TRANSFORMER", "HYBRID_TRANSFORMER_FWD_IN_BCKWD")


class Step(NamedTuple):
    """One stage of a layer: its compute, and the collective that follows."""

    compute_ns: int = 0
    collective: Kind | None = None
    size_bytes: int = 0
    experts: Literal["ep", "dp_ep"] | None = None  # This group replaces the policy's.


class Layer(NamedTuple):
    name: str
    fwd: Step = Step()
    ig: Step = Step()
    wg: Step = Step()
    update_delay_ns: int = 0
    policy: Policy | None = None  # Only HYBRID_CUSTOMIZED gives each layer a policy.

    def step(self, stage: Stage) -> Step:
        return self.fwd if stage == "fwd" else self.ig if stage == "ig" else self.wg


class Parallelism(NamedTuple):
    """What SimAI's header adds. The layers are those of one pipeline stage."""

    expert_parallel: int = 1
    pipeline_stages: int = 1
    virtual_stages: int = 1
    micro_batches: int = 1
    pipeline_bytes: int = 0
    gpus: int | None = None


class Model(NamedTuple):
    policy: Policy
    layers: Sequence[Layer]
    last_bottom_layer: int = 0  # Only a DLRM has a bottom MLP.
    model_parallel: int = 1  # This is the size of a transformer's tensor-parallel group.
    checkpoints: tuple[int, ...] = ()  # These layers' inputs are kept.
    recompute_before: tuple[int, ...] = ()  # These layers' backward steps start a recomputation.
    simai: Parallelism | None = None

    def scaled(self, compute: float = 1.0, comm: float = 1.0) -> "Model":
        """Multiply every compute time and size, rounding down."""
        if compute == comm == 1:
            return self
        # Upstream holds the factors in single precision. One byte can mean one more chunk.
        compute, comm = struct.unpack("ff", struct.pack("ff", compute, comm))

        def scale(step: Step) -> Step:
            return step._replace(
                compute_ns=int(step.compute_ns * compute), size_bytes=int(step.size_bytes * comm)
            )

        scaled = {
            layer: layer._replace(fwd=scale(layer.fwd), ig=scale(layer.ig), wg=scale(layer.wg))
            for layer in set(self.layers)
        }
        simai = self.simai and self.simai._replace(
            pipeline_bytes=int(self.simai.pipeline_bytes * comm)
        )
        return self._replace(layers=[scaled[layer] for layer in self.layers], simai=simai)

    def check(self) -> None:
        """Refuse a header that does not fit the layers."""
        count = len(self.layers)
        if not count:
            raise UserError("a model needs at least one layer")
        if self.model_parallel < 1:
            raise UserError("the model-parallel group must have at least one rank")
        if self.policy in DLRM_POLICIES and not 0 <= self.last_bottom_layer < count - 1:
            raise UserError(
                f"the last bottom layer is {self.last_bottom_layer}, which leaves no top layer "
                f"among layers 0 to {count - 1}"
            )
        for index in (*self.checkpoints, *self.recompute_before):
            if not 0 <= index < count:
                raise UserError(f"the checkpoints name layer {index}; the last is {count - 1}")
        first = min(self.recompute_before, default=None)
        if first is not None and min(self.checkpoints, default=first) >= first:
            raise UserError(f"layer {first} starts a recomputation, but has no checkpoint below it")


class Groups:
    """The process groups of `model` on a cluster with `units` ranks along each dimension."""

    def __init__(self, model: Model, units: Sequence[int]) -> None:
        self._model = model
        self._first_dimension = units[0]
        stages = model.simai.pipeline_stages if model.simai else 1
        replica = model.model_parallel * stages
        cluster = math.prod(units)
        if cluster < replica or (cluster % replica and not model.simai):
            raise UserError(
                f"one copy of the model takes {replica:,} ranks, which does not go into "
                f"the cluster's {cluster:,}"
            )
        self.replicas = cluster // replica
        self.unused_ranks = cluster % replica
        self._ranks = self.replicas * model.model_parallel  # This counts one pipeline stage.

    def collective(self, layer: Layer, stage: Stage, *, first: bool = False) -> Collective | None:
        """Return what `layer` issues after `stage`. A DLRM's `first` layer is the embedding."""
        step = layer.step(stage)
        if step.collective is None:
            return None
        policy = layer.policy or self._model.policy
        if step.experts:
            group = self._expert_group(step.experts)
        elif first and policy in DLRM_POLICIES and stage != "wg":
            group = Group("all", self._ranks)
        else:
            tensor, data = self._tensor_and_data(policy)
            group = data if stage == "wg" else tensor
        return Collective(step.collective, step.size_bytes, group)

    def _tensor_and_data(self, policy: Policy) -> tuple[Group, Group]:
        """Every policy cuts the ranks in two: neighbours, and the ranks that far apart."""
        ranks = self._ranks
        if policy == "HYBRID_MODEL_DATA":
            adjacent = min(self._first_dimension, ranks)
            return Group("tp", ranks // adjacent, adjacent), Group("dp", adjacent)
        if policy == "HYBRID_DATA_MODEL":
            adjacent = min(self._first_dimension, ranks)
        elif policy in TRANSFORMER_POLICIES:
            adjacent = self._model.model_parallel
        elif policy in ("MODEL", "DISTRIBUTED_INFERENCE"):
            adjacent = ranks
        else:
            adjacent = 1
        return Group("tp", adjacent), Group("dp", ranks // adjacent, adjacent)

    def _expert_group(self, name: str) -> Group:
        tensor = self._model.model_parallel
        experts = self._model.simai.expert_parallel if self._model.simai else 1
        if name == "ep":
            return Group("ep", experts, tensor)
        if self.replicas < experts:
            raise UserError(
                f"ep is {experts}, but the cluster holds only {self.replicas} data-parallel "
                "copies of the model; use more GPUs"
            )
        return Group("dp_ep", self.replicas // experts, tensor * experts)


def workload_text(model: Model) -> str:
    """Write an ASTRA-sim 1.0 workload file, for a policy that has no options or a DLRM's."""
    option = f" {model.last_bottom_layer}" if model.policy in DLRM_POLICIES else ""
    lines = [model.policy + option, str(len(model.layers))]
    for layer in model.layers:
        cells = [layer.name, "-1"]
        for step in map(layer.step, STAGES):
            collective = (step.collective or "none").replace("_", "").upper()
            cells += [str(step.compute_ns), collective, str(step.size_bytes)]
        cells.append(str(layer.update_delay_ns or 1))  # ASTRA-sim crashes on a delay of 0.
        lines.append("\t".join(cells))
    return "\n".join(lines) + "\n"
