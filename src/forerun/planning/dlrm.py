"""The step of `forerun dlrm` as a workload, and its memory. The order is `HybridSchedule`'s."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.bags import Shard, bags_of
from forerun.data.clicks.batches import RowSet
from forerun.data.clicks.store import ClickStore
from forerun.distributed.placement import MAX_BYTES_TO_COPY, Placement
from forerun.models.dlrm import DlrmConfig
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.link_costs import LinkCosts
from forerun.planning.plans import (
    Candidate,
    Plan,
    accuracy_on,
    evidence,
    with_command,
    within_time_limit,
)
from forerun.planning.profile import Profile
from forerun.planning.program import Program, simulate_step
from forerun.planning.target import Target
from forerun.settings.planning import DlrmPlanSettings
from forerun.simulator.results import Span
from forerun.simulator.workload import Kind, Priority, Stage
from forerun.tasks.dlrm.build import config_of, placement_of
from forerun.tasks.dlrm.choices import choose
from forerun.tasks.dlrm.job import Request
from forerun.tasks.dlrm.memory import row_bytes
from forerun.training.state import TrainingState

_STEP_CALLS, _CALLS_PER_RANK = 60, 6  # the host's work that is in no kernel
_COUNTS_BYTES = 64
_SLACK = 1.3  # an allocator's, on what a step makes and drops
_BATCHES_AHEAD = 3
_RINGS = 4, 1, 2


class DlrmFlags(NamedTuple):
    """The flags that a plan chooses."""

    nrings: int
    overlap: bool


class _Stack(NamedTuple):
    """The tables that one look-up serves."""

    bags: float
    lookups: float
    distinct: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class DlrmJob:
    config: DlrmConfig
    placement: Placement
    batch_size: int
    distinct: Sequence[float]
    """For each table, the rows that a batch reads."""
    device: str

    @property
    def ranks(self) -> int:
        return len(self.placement.shards)

    @property
    def own_samples(self) -> int:
        return -(-self.batch_size // self.ranks)

    def linears(self) -> list[tuple[int, int]]:
        return [*pairwise(self.config.bottom_widths), *pairwise(self.config.top_widths)]

    def layer_names(self) -> list[str]:
        counts = {"bottom": len(self.config.bottom_mlp), "top": len(self.config.top_mlp)}
        return ["tables", *(f"{mlp}_{n}" for mlp, last in counts.items() for n in range(last + 1))]

    def stacks(self) -> tuple[_Stack, _Stack]:
        """The busiest rank's own tables, and those that every rank has."""
        placement = self.placement
        own = placement.shards[max(range(self.ranks), key=placement.lookups_on)]
        replicated = self._stack(placement.replicated, self.own_samples)
        return self._stack(own, self.batch_size), replicated._replace(distinct=replicated.rows)

    def _stack(self, shards: Sequence[Shard], samples: int) -> _Stack:
        tables = self.placement.tables
        shares = [(each.table, each.rows / tables[each.table].rows) for each in shards]
        return _Stack(
            samples * len(shards),
            samples * sum(tables[table].lookups * share for table, share in shares),
            sum(self.distinct[table] * share for table, share in shares),
            sum(each.rows for each in shards),
        )

    def tensor_bytes(self) -> int:
        config, placement = self.config, self.placement
        tables = max(map(placement.bytes_on, range(self.ranks)))
        own, replicated = self.stacks()
        widths = sum(config.bottom_widths) + sum(config.top_widths)
        per_sample = 2 * widths + config.vectors * (2 * config.vectors + 4 * config.embedding_dim)
        floats = self.own_samples * per_sample + 3 * config.embedding_dim * (
            own.bags + own.distinct
        )
        ids = 32 * _BATCHES_AHEAD * (own.lookups + replicated.lookups)
        is_copied = self.device == "cpu" and tables <= MAX_BYTES_TO_COPY
        checkpoint = (tables + 8 * config.dense_weights) * is_copied
        return round(tables + 12 * config.dense_weights + checkpoint + _SLACK * (4 * floats + ids))


class DlrmStep:
    def __init__(self, job: DlrmJob, way: DlrmFlags, costs: DeviceCosts) -> None:
        self._job, self._way, self._costs = job, way, costs

    def write(self, do: Program) -> None:
        job, costs, config = self._job, self._costs, self._job.config
        dim, rows, first_top = config.embedding_dim, job.own_samples, len(config.bottom_widths)
        stacks = [_Stack._make(max(1, each) for each in stack) for stack in job.stacks()]
        pooling = [costs("pooling", each.bags, each.lookups, dim, each.rows) for each in stacks]
        updates = [costs("row_update", each.distinct, dim, each.rows).forward for each in stacks]
        routing = costs("routing", rows, config.vectors - 1, dim)
        interaction = costs("interaction", rows, config.vectors, dim)
        linears = dict(enumerate(job.linears(), 1))
        dense = {layer: costs("dense", rows, max(1, a), b) for layer, (a, b) in linears.items()}
        weights = {layer: (a + 1) * b for layer, (a, b) in linears.items()}
        exchanged = 4 * dim * job.batch_size * max(map(len, job.placement.shards))
        replicated = 4 * dim * job.stacks()[1].rows

        def issue(layer: int, stage: Stage, kind: Kind, size_bytes: int) -> None:
            has_own_ring = kind == "all_to_all" and self._way.nrings > 1
            priority: Priority = "highest" if has_own_ring else "FIFO"
            do.issue(layer, stage, kind, size_bytes, priority)
            if not self._way.overlap:
                do.wait(layer, stage)

        if replicated:
            do.wait(0, "wg")
        do.run(0, "wg", pooling[0].backward + sum(updates))
        do.run(0, "fwd", sum(each.forward for each in pooling) + self._overhead())
        issue(0, "fwd", "all_to_all", exchanged)
        for layer in linears:
            if layer == first_top:
                do.wait(0, "fwd")
                do.run(layer, "fwd", routing.forward + interaction.forward)
            do.wait(layer, "wg")
            do.run(layer, "wg", costs("dense_update", weights[layer]).forward)
            do.run(layer, "fwd", dense[layer].forward)
        for layer in reversed(linears):
            do.run(layer, "wg", dense[layer].backward / 2)
            issue(layer, "wg", "all_reduce", 4 * weights[layer])
            do.run(layer, "ig", dense[layer].backward / 2 * (layer > 1))
            if layer == first_top:
                do.run(layer, "ig", interaction.backward + routing.backward)
                issue(0, "ig", "all_to_all", exchanged)
        do.run(0, "wg", pooling[1].backward + costs.stream(3 * replicated + 1))
        if replicated:
            issue(0, "wg", "all_reduce", replicated)
        do.wait(0, "ig")
        do.beside(_COUNTS_BYTES)

    def _overhead(self) -> float:
        """On a CPU, the thread that makes batches takes its time from the step."""
        job, costs = self._job, self._costs
        seconds = costs.calls(_STEP_CALLS + _CALLS_PER_RANK * job.ranks)
        return seconds + self.batch_seconds() * (job.device == "cpu")

    def batch_seconds(self) -> float:
        job, lookups = self._job, sum(each.lookups for each in self._job.stacks())
        return self._costs("click_batch", job.batch_size, job.config.vectors - 1, lookups).forward


def predict(job: DlrmJob, way: DlrmFlags, profile: Profile, nodes: int, steps: int) -> Plan:
    per_node = job.ranks // nodes
    costs, links = (
        DeviceCosts(profile, nodes, per_node, "fp32"),
        LinkCosts(profile, per_node, rings=way.nrings),
    )
    step = DlrmStep(job, way, costs)
    simulate = partial(
        simulate_step, job.layer_names(), step.write, job.ranks, links, carries_over=True
    )
    seconds, compute, sent = simulate()
    measured, extrapolated = evidence(profile, costs, nodes, per_node)

    def timeline() -> list[Span]:
        simulate(timeline=(spans := list[Span]()))
        return spans

    return Plan(
        nodes=nodes,
        ranks=job.ranks,
        flags=way._asdict() if job.ranks > 1 else {},
        steps=steps,
        step_seconds=max(seconds, step.batch_seconds()),
        compute_seconds=compute,
        exposed_comm_seconds=max(0.0, seconds - compute),
        sent_bytes=sent,
        memory_bytes=profile.device.resident_bytes + job.tensor_bytes(),
        accuracy=accuracy_on(profile),
        measured=measured,
        extrapolated=extrapolated,
        timeline=timeline,
    )


class DlrmCandidates:
    def __init__(self, settings: DlrmPlanSettings, target: Target, scratch: Path) -> None:
        self._settings, self._target = settings, target
        self._store = Request(settings.replace(output_dir=scratch)).convert()[0]
        self._choices = choose(settings, len(self._store), TrainingState())
        self._config = config_of(settings, self._store)
        self._distinct = _distinct_rows(self._store, self._choices.global_batch_size, settings.seed)

    def __call__(self, nodes: int) -> Iterator[Candidate]:
        settings, target, config = self._settings, self._target, self._config
        ranks, size = nodes * target.ranks_per_node, self._choices.global_batch_size
        # Tables that do not fit are placed all the same, to tell how much they would need.
        least = row_bytes(settings) * (sum(config.table_rows) // ranks + 1)
        allowed = int(1e9 * (settings.table_memory_gb or 0))
        room = max(allowed or target.room_bytes * 3 // 4, least)
        roomy = settings.replace(table_memory_gb=None)
        job = DlrmJob(
            config=config,
            placement=placement_of(roomy, self._store, config, size, ranks, room),
            batch_size=size,
            distinct=self._distinct,
            device=target.profile.device.kind,
        )
        memory = target.profile.device.resident_bytes + job.tensor_bytes()
        searched = {"nrings": _RINGS, "overlap": (True, False)}
        options = [
            [getattr(settings, name)] if name in settings.given or ranks == 1 else values
            for name, values in searched.items()
        ]
        sizes = (least, allowed) if 0 < allowed < least else (memory, target.room_bytes)
        for way in map(DlrmFlags._make, product(*options)):
            yield Candidate(*sizes, partial(self._plan, job, way, nodes, room))

    def _plan(self, job: DlrmJob, way: DlrmFlags, nodes: int, room: int) -> Plan:
        limits = self._choices.max_steps, self._settings.stop_after_step
        steps = min(filter(None, limits), default=None)
        plan = predict(job, way, self._target.profile, nodes, steps or 1)
        plan = within_time_limit(plan, self._settings.max_minutes, steps)
        if self._settings.optimizer == "sgd":
            plan = replace(plan, extrapolated=[*plan.extrapolated, "SGD, from Adagrad's timings"])
        limit = {"table_memory_gb": room / 1e9} if self._settings.memory_gb else {}
        return with_command(plan, "dlrm", self._settings, device=job.device, **limit)


def _distinct_rows(store: ClickStore, batch_size: int, seed: int) -> list[int]:
    """For each table, in one batch."""
    numbers, _ = next(RowSet(store, 0, len(store)).shuffled(batch_size, seed, Cursor()))
    return [
        len(np.unique(bags_of(store, numbers, [Shard(table, 0, rows)]).members))
        for table, rows in enumerate(store.features.table_rows)
    ]
