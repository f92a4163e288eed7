"""From the flags of `dlrm` to candidates."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from forerun.commands.plan.command import with_command, within_time_limit
from forerun.commands.plan.target import Target
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.bags import Shard, bags_of
from forerun.data.clicks.batches import RowSet
from forerun.data.clicks.store import ClickStore
from forerun.planning.dlrm import DlrmJob, Way, predict
from forerun.planning.plans import Candidate, Plan
from forerun.settings.planning import DlrmPlanSettings
from forerun.tasks.dlrm.build import config_of, placement_of
from forerun.tasks.dlrm.choices import choose
from forerun.tasks.dlrm.job import Request
from forerun.tasks.dlrm.memory import row_bytes
from forerun.training.state import TrainingState

_RINGS = 4, 1, 2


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
        for way in map(Way._make, product(*options)):
            yield Candidate(*sizes, partial(self._plan, job, way, nodes, room))

    def _plan(self, job: DlrmJob, way: Way, nodes: int, room: int) -> Plan:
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
