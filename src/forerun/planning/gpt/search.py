"""Every layout of a decoder on so many GPUs, as candidates for a plan."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from forerun.files.errors import UserError
from forerun.planning import hardware
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.gpt import validation
from forerun.planning.gpt.commands import Run, command
from forerun.planning.gpt.job import GptLayout, layouts, memory_bytes
from forerun.planning.gpt.model import Gpt
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.link_costs import LinkCosts
from forerun.planning.plans import Candidate, Overheads, Plan, evidence
from forerun.planning.target import Target
from forerun.settings.planning import GptPlanSettings
from forerun.simulator.engine import MAX_TIMELINE_EVENTS, run
from forerun.simulator.results import Span
from forerun.simulator.workload import Collective, Group

_CHECKPOINT_BYTES = 14  # A parameter is saved in 16 and in 32 bits, with Adam's two moments.
_FORWARD_SHARE = 1 / 3  # An evaluation batch takes this share of a training step.
_SLOWEST_VALIDATED_NETWORK = "800Gbit/s"


class GptSearch:
    def __init__(self, model: Gpt, settings: GptPlanSettings, target: Target, gpus: int) -> None:
        self._model, self._settings, self._target, self._gpus = model, settings, target, gpus
        profile, self._device = target.profile, target.profile.device
        self._per_node = min(gpus, profile.ranks_per_node)
        self._nodes = math.ceil(gpus / self._per_node)
        self._links = LinkCosts(profile, self._per_node)
        costs = DeviceCosts(profile, self._nodes, self._per_node, self._device.precision)
        self._rates, self._peak = costs.rates(), hardware.peak_flops(profile)
        self._measured, self._extrapolated = evidence(costs)
        if model.framework == "fsdp" and model.flash_attention:
            self._extrapolated.append(
                "attention, priced as the first FlashAttention kernels, which newer ones outrun"
            )
        if model.experts:
            self._extrapolated.append("an even load on the experts")
        self._slow_network = ["a slower network"] if self._has_slow_network() else []
        self._tokens = model.global_batch_size * model.length
        limits = (
            settings.given.get("num_train_steps"),
            math.ceil((settings.train_tokens or 0) / self._tokens),
        )
        self._steps = min(filter(None, limits), default=1)

    def candidates(self) -> Iterator[Candidate]:
        given = {name: getattr(self._settings, name) for name in GptLayout._fields}
        fixed = {name: value for name, value in given.items() if value is not None}
        for layout in layouts(self._model, self._gpus, self._per_node, fixed):
            memory = self._device.resident_bytes + memory_bytes(self._model, layout, self._per_node)
            yield Candidate(memory, self._target.room_bytes, partial(self._plan, layout, memory))

    def _plan(self, layout: GptLayout, memory: int) -> Plan:
        model, settings = self._model, self._settings
        path = self._pipeline(layout).critical_path()
        unlike = validation.differences(model, layout, self._device.name) + self._slow_network
        plan = Plan(
            nodes=self._nodes,
            ranks=self._gpus,
            flags=self._flags(layout),
            steps=self._steps,
            step_seconds=path.seconds,
            compute_seconds=path.compute,
            exposed_comm_seconds=path.within_blocks + path.pipeline_parallel + path.data_parallel,
            bubble_seconds=path.bubble,
            memory_bytes=memory,
            tokens_per_step=self._tokens,
            flops_per_step=self._tokens * model.flops_per_token,
            peak_flops_per_second=self._peak,
            overheads=self._overheads(path.seconds),
            node_mtbf=settings.node_mtbf,
            accuracy=validation.accuracy(validation.nearest_validation(model, layout), unlike),
            measured=self._measured,
            extrapolated=[*self._extrapolated, *unlike],
            timeline=partial(self._timeline, layout),
        )
        save_steps = plan.checkpoint_interval_steps or settings.save_checkpoints_steps
        checkpoints = math.ceil(self._steps / save_steps) if settings.has_length else 0
        evaluation = settings.eval_steps, settings.max_eval_steps
        job = Run(self._nodes, self._device.precision, self._steps, *evaluation, save_steps)
        return replace(
            plan,
            overheads=plan.overheads._replace(checkpoints=checkpoints),
            command=command(model, layout, job),
        )

    def _flags(self, layout: GptLayout) -> dict[str, Any]:
        flags = layout._asdict()
        if not self._model.experts:
            del flags["expert_parallel"]
        if layout.sharding == "none":
            del flags["sharding"]
        return flags | {"flash_attention": self._model.flash_attention}

    def _overheads(self, step_seconds: float) -> Overheads:
        """Without a run's length, the plan is for a step alone."""
        settings = self._settings
        if not settings.has_length:
            return Overheads()
        evaluations = math.ceil(self._steps / (settings.eval_steps or self._steps))
        writing = settings.storage_gb_per_second * 1e9
        return Overheads(
            startup_seconds=settings.startup_time,
            evaluation_seconds=evaluations
            * settings.max_eval_steps
            * _FORWARD_SHARE
            * step_seconds,
            checkpoint_seconds=_CHECKPOINT_BYTES * self._model.parameters / writing,
        )

    def _has_slow_network(self) -> bool:
        slowest = hardware.network_links(_SLOWEST_VALIDATED_NETWORK)
        validated = LinkCosts(replace(self._target.profile, between=slowest), self._per_node)
        large = Collective("all_reduce", 1 << 30, Group("dp", self._gpus))
        return self._links.cost(large).seconds > 1.5 * validated.cost(large).seconds

    def _pipeline(self, layout: GptLayout) -> Pipeline:
        return Pipeline(self._model, layout, self._rates, self._links)

    def _timeline(self, layout: GptLayout) -> Sequence[Span]:
        pipeline = self._pipeline(layout)
        if 2 * pipeline.operations > MAX_TIMELINE_EVENTS:
            cause = f"a step of the best plan has {pipeline.operations:,} operations"
            raise UserError(f"--timeline: {cause}, too many to draw; lower --global_batch_size")
        return run(pipeline.workload(), self._links, timeline=True).timeline


def gpu_counts(model: Gpt, settings: GptPlanSettings, target: Target) -> list[int]:
    degrees = [settings.data_parallel, settings.tensor_parallel, settings.pipeline_parallel]
    counts = sorted(set(settings.gpus)) or [nodes * target.ranks_per_node for nodes in target.nodes]
    if model.framework != "megatron":
        degrees = [settings.data_parallel, settings.tensor_parallel or 1]
    if all(degrees) and not (settings.gpus or settings.nodes):
        counts = [math.prod(filter(None, [*degrees, settings.context_parallel]))]
    per_node = target.profile.ranks_per_node
    for count in (each for each in counts if _splits_a_node(each, target)):
        raise UserError(f"{count} GPUs are no whole number of nodes, which have {per_node} each")
    if not any(next(gpt_candidates(model, settings, target, gpus), None) for gpus in counts):
        experts = (
            f"; expert parallel must divide the {model.experts.total} experts and a stage's GPUs, "
            "and with experts tensor parallel needs --sequence_parallel"
            if model.experts
            else ""
        )
        raise UserError(
            f"no layout divides evenly over {' or '.join(map(str, counts))} GPUs: they must be "
            "data × tensor × context × pipeline parallel, where tensor divides the heads, twice "
            "context the sequence, pipeline × virtual stages the layers, and data × micro-batch "
            f"the global batch of {model.global_batch_size:,}; virtual stages also need pipeline "
            f"to divide the number of micro-batches{experts}"
        )
    return counts


def gpt_candidates(
    model: Gpt, settings: GptPlanSettings, target: Target, gpus: int
) -> Iterator[Candidate]:
    if _splits_a_node(gpus, target):
        return iter(())
    return GptSearch(model, settings, target, gpus).candidates()


def _splits_a_node(gpus: int, target: Target) -> bool:
    per_node = target.profile.ranks_per_node
    return gpus > per_node and gpus % per_node > 0
