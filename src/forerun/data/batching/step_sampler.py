"""Curricula and dynamic batches for a training loop that is not forerun's."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar, cast

import numpy as np

from forerun.console.messages import show_messages
from forerun.data.batching.batch_scheduler import BatchScheduler, ScheduledStep
from forerun.data.batching.curriculum_sampler import packing_sampler
from forerun.data.batching.packing import PackRules
from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.batching.sampling import Cursor
from forerun.data.curriculum.difficulty import Difficulties, DifficultyAnalyzer
from forerun.data.curriculum.schedules import Schedules
from forerun.files.errors import UserError
from forerun.settings.batching import complete_batch_sizes
from forerun.settings.deepspeed import read_deepspeed_config
from forerun.settings.efficiency import check_function_names
from forerun.settings.functions import Function
from forerun.settings.unused_flags import warn_of_unused

Tokens = TypeVar("Tokens", bound=Sequence[Any])
_BATCH_SIZES = ("global_batch_size", "micro_batch_size", "gradient_accumulation_steps")
_USED_SETTINGS = {*_BATCH_SIZES, "max_epochs", "num_workers"}


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer update."""

    number: int
    """Steps are counted from 1."""
    micro_batches: list[list[int]]
    """These are this rank's examples. Every rank has equally many micro-batches; some are empty
    only if the step has fewer examples than all ranks have micro-batches."""
    examples: int
    """This is the number of examples on all ranks together."""
    rate_factor: float
    difficulties: dict[str, int]
    truncated: int
    length: int
    """No sequence is longer than this, once the examples are cut."""
    state: dict[str, int]
    """Save it with a checkpoint, and give it to a new sampler to go on after this step."""

    def cut(self, tokens: Tokens) -> list[Tokens]:
        """Truncate an example and reshape it into sequences, as the curriculum says."""
        end = min(len(tokens), self.truncated)
        starts = range(0, end, self.length)
        return [cast(Tokens, tokens[start : min(start + self.length, end)]) for start in starts]


class StepSampler:
    """The sampler yields a `Step` for each optimizer update, until `num_epochs` are done.

    `examples[i]` is an example's token ids, without padding. `batch_size` stands in for the
    config's `train_batch_size`. Steps do not depend on `world_size`, only each rank's share does.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        examples: Sequence[Sequence[int]],
        *,
        rank: int = 0,
        world_size: int = 1,
        batch_size: int | None = None,
        metric_functions: Mapping[str, Function] | None = None,
        schedule_functions: Mapping[str, Function] | None = None,
        state: Mapping[str, int] | None = None,
    ) -> None:
        show_messages()
        deepspeed = read_deepspeed_config(config)
        if not (len(examples) and 0 <= rank < world_size):
            raise UserError(
                f"cannot give rank {rank} of {world_size} any of {len(examples)} examples"
            )
        values = {name: setting.value for name, setting in deepspeed.settings.items()}
        size, micro_batch, accumulation = (values.get(name) for name in _BATCH_SIZES)
        if batch_size:
            size, accumulation = batch_size, None if micro_batch else accumulation
        size, micro_batch = complete_batch_sizes(size, micro_batch, accumulation, world_size)
        if not size:
            raise UserError("the config has no train_batch_size; give batch_size")

        def tokens_of(numbers: Ints) -> tuple[Ints, Ints]:
            sequences = [np.asarray(examples[number], np.int64) for number in numbers.tolist()]
            return np.concatenate(sequences), offsets_of(np.array([len(ids) for ids in sequences]))

        self._efficiency = efficiency = deepspeed.efficiency
        check_function_names(efficiency, metric_functions, schedule_functions)
        # The user's data set need not be thread-safe.
        analyzer = DifficultyAnalyzer(len(examples), tokens_of, threads=1)
        difficulties = Difficulties(analyzer, metric_functions or {})
        sampler = packing_sampler(efficiency, difficulties, size, PackRules(max_examples=size), 0)
        schedules = Schedules(
            efficiency, schedule_functions or {}, int(analyzer.lengths.max()), shortest=1
        )
        self._scheduler = BatchScheduler(schedules, sampler, 0)
        self._cursor, self._rank, self._world_size = Cursor(**state or {}), rank, world_size
        self._micro_batch = micro_batch or size

        sampling = efficiency.data_efficiency.data_sampling
        self.num_workers, self.pin_memory = sampling.num_workers, sampling.pin_memory
        if rank == 0:
            settings = deepspeed.settings.items()
            others = [setting.key for name, setting in settings if name not in _USED_SETTINGS]
            others += ["scheduler"] if "deepspeed_scheduler" in deepspeed.schedule else []
            warn_of_unused([*deepspeed.unused, *others])
            self._scheduler.log_summary(self._cursor)

    def __iter__(self) -> Iterator[Step]:
        epochs = self._efficiency.data_efficiency.data_sampling.num_epochs
        if self._cursor.epoch >= epochs:
            return
        for step in self._scheduler.steps(self._cursor):
            if self._rank == 0:
                self._scheduler.log_step(step)
            yield Step(
                number=step.plan.step,
                micro_batches=[numbers.tolist() for numbers in self._shard(step)],
                examples=len(step.lengths),
                rate_factor=step.rate_factor,
                difficulties=dict(step.plan.difficulties),
                truncated=step.plan.truncated,
                length=step.plan.length,
                state=asdict(step.cursor),
            )
            if step.cursor.epoch >= epochs:
                return

    def _shard(self, step: ScheduledStep) -> list[Ints]:
        """Deal out packs, or else examples, so that the ranks differ by at most one."""
        is_dynamic = self._efficiency.dynamic_batching is not None
        bounds = step.pack_offsets if is_dynamic else np.arange(len(step.lengths) + 1)
        micro_batches = -(-(len(bounds) - 1) // (self._micro_batch * self._world_size))
        slots = micro_batches * self._world_size
        while len(bounds) <= slots and (sizes := np.diff(bounds)).max() > 1:
            largest = sizes.argmax()  # An epoch's last step has too few packs to go round.
            bounds = np.insert(bounds, largest + 1, bounds[largest] + sizes[largest] // 2)
        per_slot, extra = divmod(len(bounds) - 1, slots)
        ends = np.cumsum(per_slot + (np.arange(slots) < extra))
        return np.split(step.numbers, bounds[ends[:-1]])[self._rank :: self._world_size]
