"""Plans for `forerun dlrm`: its memory, and its step in the order of `HybridSchedule`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.batches import RowSet
from forerun.data.clicks.store import ClickStore
from forerun.distributed.placement import MAX_BYTES_TO_COPY, Placement
from forerun.models.dlrm.model import DlrmConfig
from forerun.planning import validation
from forerun.planning.device_costs import DeviceCosts, Seconds
from forerun.planning.link_costs import LinkCosts
from forerun.planning.overheads import RunCosts, whole_run
from forerun.planning.plans import Candidate, Plan, with_command
from forerun.planning.program import Program, simulate_step, simulated_plan
from forerun.planning.target import Target
from forerun.settings.planning import DlrmPlanSettings
from forerun.simulator.workload import Kind, Priority, Stage
from forerun.tasks.dlrm import memory
from forerun.tasks.dlrm.job import choose
from forerun.tasks.dlrm.logs import ClickLogs
from forerun.tasks.dlrm.placement import config_of, placement_of, table_specs
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

_STEP_CALLS, _CALLS_PER_RANK = 60, 6  # These count the host's work outside any kernel.
_COUNTS_BYTES = 64
_CROSS_PASSES = 2, 4  # forward and backward, beyond the ReLUs that two dense layers would have
_RINGS = 4, 1, 2
# These are about twice the largest whose plans were checked.
_MAX_CHECKED_PARAMETERS, _MAX_CHECKED_BATCH_SIZE = 750_000, 12_000


class DlrmFlags(NamedTuple):
    """The flags that a plan chooses."""

    nrings: int
    overlap: bool


class _TableGroup(NamedTuple):
    """The tables that one look-up serves."""

    bags: float
    lookups: float
    distinct: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class DlrmWorkload:
    config: DlrmConfig
    placement: Placement
    batch_size: int
    distinct: Sequence[float]
    """The number of distinct rows that a batch reads from each table."""
    device: str

    @property
    def ranks(self) -> int:
        return len(self.placement.shards)

    @property
    def local_batch_size(self) -> int:
        return -(-self.batch_size // self.ranks)

    def untried(self) -> list[str]:
        """List what no DLRM had whose plan was checked."""
        parameters = self.config.dense_parameters
        found = {
            f"{parameters:,} dense parameters": parameters > _MAX_CHECKED_PARAMETERS,
            "a cross network": self.config.cross_layers > 0,
            f"batches of {self.batch_size:,}": self.batch_size > _MAX_CHECKED_BATCH_SIZE,
        }
        return [name for name, is_untried in found.items() if is_untried]

    def table_groups(self) -> tuple[_TableGroup, _TableGroup]:
        """Return the busiest rank's sharded tables, and the tables that every rank replicates."""
        placement = self.placement
        sharded = placement.shards[max(range(self.ranks), key=placement.lookups_on)]
        replicated = self._table_group(placement.replicated, self.local_batch_size)
        replicated = replicated._replace(distinct=replicated.rows)
        return self._table_group(sharded, self.batch_size), replicated

    def _table_group(self, shards: Sequence[Shard], samples: int) -> _TableGroup:
        tables = self.placement.tables
        shares = [(shard.table, shard.rows / tables[shard.table].rows) for shard in shards]
        return _TableGroup(
            samples * len(shards),
            samples * sum(tables[table].lookups * share for table, share in shares),
            sum(self.distinct[table] * share for table, share in shares),
            sum(shard.rows for shard in shards),
        )

    def tensor_bytes(self) -> int:
        config, placement = self.config, self.placement
        tables = max(map(placement.bytes_on, range(self.ranks)))
        sharded, replicated = self.table_groups()
        step = memory.step_bytes(
            config,
            self.local_batch_size,
            bags=sharded.bags,
            distinct=sharded.distinct,
            lookups=sharded.lookups + replicated.lookups,
        )
        is_copied = self.device == "cpu" and tables <= MAX_BYTES_TO_COPY
        return tables + step + (tables + memory.checkpoint_bytes(config) if is_copied else 0)


class DlrmStep:
    def __init__(self, job: DlrmWorkload, flags: DlrmFlags, costs: DeviceCosts) -> None:
        self._job, self._flags, self._costs = job, flags, costs

    def write(self, program: Program) -> None:
        job, costs, config = self._job, self._costs, self._job.config
        dim, samples = config.embedding_dim, job.local_batch_size
        first_top = len(config.bottom_widths)
        groups = [_TableGroup._make(max(1, size) for size in group) for group in job.table_groups()]
        pooling = [costs("pooling", bags, lookups, dim, rows) for bags, lookups, _, rows in groups]
        updates = [costs("row_update", group.distinct, dim, group.rows).forward for group in groups]
        routing = costs("routing", samples, max(1, config.vectors - 1), dim)
        interaction = Seconds()
        if not config.cross_layers:
            interaction = costs("interaction", samples, config.vectors, dim)
        dense, parameters = (dict(enumerate(each, 1)) for each in zip(*self._layers(), strict=True))
        exchanged = 4 * dim * job.batch_size * max(map(len, job.placement.shards))
        replicated = 4 * dim * job.table_groups()[1].rows

        def issue(layer: int, stage: Stage, kind: Kind, size_bytes: int) -> None:
            has_separate_ring = kind == "all_to_all" and self._flags.nrings > 1
            priority: Priority = "highest" if has_separate_ring else "FIFO"
            program.issue(layer, stage, kind, size_bytes, priority)
            if not self._flags.overlap:
                program.wait(layer, stage)

        if replicated:
            program.wait(0, "wg")
        program.run(0, "wg", pooling[0].backward + sum(updates))
        program.run(0, "fwd", sum(each.forward for each in pooling) + self._overhead())
        issue(0, "fwd", "all_to_all", exchanged)
        for layer in dense:
            if layer == first_top:
                program.wait(0, "fwd")
                program.run(layer, "fwd", routing.forward + interaction.forward)
            program.wait(layer, "wg")
            program.run(layer, "wg", costs("dense_update", parameters[layer]).forward)
            program.run(layer, "fwd", dense[layer].forward)
        for layer in reversed(dense):
            program.run(layer, "wg", dense[layer].backward / 2)
            issue(layer, "wg", "all_reduce", 4 * parameters[layer])
            program.run(layer, "ig", dense[layer].backward / 2 if layer > 1 else 0)
            if layer == first_top:
                program.run(layer, "ig", interaction.backward + routing.backward)
                issue(0, "ig", "all_to_all", exchanged)
        program.run(0, "wg", pooling[1].backward + costs.stream(3 * replicated + 1))
        if replicated:
            issue(0, "wg", "all_reduce", replicated)
        program.wait(0, "ig")
        program.background_sum(_COUNTS_BYTES)

    def _layers(self) -> Iterator[tuple[Seconds, int]]:
        """Yield the time and the parameters of each dense layer, in the forward order."""
        config, costs, samples = self._job.config, self._costs, self._job.local_batch_size

        def linears(widths: Sequence[int]) -> Iterator[tuple[Seconds, int]]:
            for inputs, outputs in pairwise(widths):
                yield costs("dense", samples, max(1, inputs), outputs), (inputs + 1) * outputs

        yield from linears(config.bottom_widths)
        for _ in range(config.cross_layers):
            # Beside its two products, a layer passes over [samples, width] floats several times.
            passes = (costs.stream(4 * n * samples * config.cross_width) for n in _CROSS_PASSES)
            down, up = linears([config.cross_width, config.cross_rank, config.cross_width])
            yield Seconds.total(down[0], up[0], Seconds(*passes)), config.cross_layer_parameters
        yield from linears(config.top_widths)

    def _overhead(self) -> float:
        """On a CPU, the thread that makes batches takes its time from the step."""
        job, costs = self._job, self._costs
        seconds = costs.calls(_STEP_CALLS + _CALLS_PER_RANK * job.ranks)
        return seconds + self.batch_seconds() if job.device == "cpu" else seconds

    def batch_seconds(self) -> float:
        job, lookups = self._job, sum(each.lookups for each in self._job.table_groups())
        return self._costs("click_batch", job.batch_size, job.config.vectors - 1, lookups).forward


class DlrmCandidates:
    def __init__(self, settings: DlrmPlanSettings, target: Target, scratch: Path) -> None:
        self._settings, self._target = settings, target
        logs = ClickLogs(settings, RunFolder(scratch))
        logs.convert(settings)
        self._store = logs.stores[0]
        features = self._store.features
        self._choices = choose(settings, len(self._store), TrainingState())
        self._evaluated = len(logs.stores[1]) if logs.stores[1:] else self._choices.held_out_rows
        self._config = config_of(settings, features.columns, features.table_rows)
        self._distinct = _distinct_rows(self._store, self._choices.global_batch_size, settings.seed)

    def __call__(self, nodes: int) -> Iterator[Candidate]:
        settings, target, config = self._settings, self._target, self._config
        ranks, size = nodes * target.ranks_per_node, self._choices.global_batch_size
        rank_bytes = (settings.memory_gb or 0) * 1e9
        reserved = memory.reserved_bytes(config, self._store.lookups, size, ranks)
        allowed = int(1e9 * (settings.table_memory_gb or 0)) or memory.room_for_tables(
            rank_bytes or target.profile.memory_per_rank(target.ranks_per_node), reserved
        )
        # Tables that do not fit are placed all the same, to tell how much they would need.
        needed = memory.row_bytes(settings) * -(-sum(config.table_rows) // ranks)
        room, unlimited = max(allowed, needed), settings.replace(table_memory_gb=None)
        job = DlrmWorkload(
            config=config,
            placement=placement_of(unlimited, table_specs(self._store), size, ranks, room),
            batch_size=size,
            distinct=self._distinct,
            device=target.profile.device.kind,
        )
        peak = target.profile.device.resident_bytes + job.tensor_bytes()
        searched = {"nrings": _RINGS, "overlap": (True, False)}
        options = [
            [getattr(settings, name)] if name in settings.given or ranks == 1 else values
            for name, values in searched.items()
        ]
        sizes = peak, target.room_bytes
        if allowed < needed:  # The run would refuse it.
            beside = 0 if settings.table_memory_gb else reserved
            sizes = needed + beside, allowed + beside
        for flags in map(DlrmFlags._make, product(*options)):
            yield Candidate(*sizes, partial(self._plan, job, flags, nodes, room))

    def _plan(self, job: DlrmWorkload, flags: DlrmFlags, nodes: int, room: int) -> Plan:
        limits = self._choices.max_steps, self._settings.stop_after_step
        steps = min(filter(None, limits), default=None)
        profile, per_node = self._target.profile, job.ranks // nodes
        costs = DeviceCosts(profile, nodes, per_node, "fp32")
        links = LinkCosts(profile, per_node, rings=flags.nrings)
        step = DlrmStep(job, flags, costs)
        simulate = partial(
            simulate_step, job.config.layer_names, step.write, job.ranks, links, carries_over=True
        )
        chosen = flags._asdict() if job.ranks > 1 else {}
        peak = profile.device.resident_bytes + job.tensor_bytes()
        nearest = validation.DLRM_ACROSS_NODES if nodes > 1 else validation.ON_MEASURED_CPUS
        accuracy = validation.accuracy_of(costs, nearest, job.untried())
        plan = simulated_plan([simulate], costs, chosen, steps or 1, peak, accuracy)
        # Batches are made in parallel with the step, so the slower of the two sets the pace.
        plan = replace(plan, step_seconds=max(plan.step_seconds, step.batch_seconds()))
        config = job.config
        flops = config.training_flops_per_row * job.batch_size
        plan = replace(plan, tokens_per_step=job.batch_size, flops_per_step=flops)
        table_bytes = memory.row_bytes(self._settings) * sum(config.table_rows)
        state_bytes = table_bytes + memory.checkpoint_bytes(config)
        plan = whole_run(plan, self._settings, steps, RunCosts(self._evaluated, state_bytes), costs)
        if self._settings.optimizer == "sgd":
            plan = replace(plan, extrapolated=[*plan.extrapolated, "SGD, from Adagrad's timings"])
        limit = {"table_memory_gb": room / 1e9} if self._settings.memory_gb else {}
        return with_command(plan, "dlrm", self._settings, device=job.device, **limit)


def _distinct_rows(store: ClickStore, batch_size: int, seed: int) -> list[int]:
    """Count the distinct rows that one batch reads from each table."""
    numbers, _ = next(RowSet(store, 0, len(store)).shuffled(batch_size, seed, Cursor()))
    return [
        len(np.unique(gather_bags(store, numbers, [Shard(table, 0, rows)]).members))
        for table, rows in enumerate(store.features.table_rows)
    ]
