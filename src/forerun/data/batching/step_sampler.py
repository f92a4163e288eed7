"""Curricula and dynamic batches for a training loop that is not forerun's."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TypeVar, overload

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
Row = Mapping[str, Any]
_MAX_EXAMPLES_COUNTED = 2_000_000  # Packing so many takes about two seconds.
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
    column: str = "input_ids"
    """The key of the token ids, in examples that are dicts."""

    @overload
    def cut(self, tokens: Row) -> list[dict[str, Any]]: ...

    @overload
    def cut(self, tokens: Tokens) -> list[Tokens]: ...

    def cut(self, tokens: Any) -> list[Any]:
        """Truncate an example and reshape it into sequences, as the curriculum says. In a dict,
        each value with an entry for every token is cut alike, and the others are repeated."""
        if not isinstance(tokens, Mapping):
            return [tokens[piece] for piece in self._pieces(range(len(tokens)))]
        size = len(tokens[self.column])
        return [
            {
                key: value[piece] if _length(value) == size else value
                for key, value in tokens.items()
            }
            for piece in self._pieces(_without_padding(tokens, self.column))
        ]

    def _pieces(self, positions: range) -> list[slice]:
        kept = positions[: self.truncated]
        return [slice(start, min(start + self.length, kept.stop)) for start in kept[:: self.length]]


def _length(value: Any) -> int | None:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if is_sequence else None


def _without_padding(row: Row, column: str) -> range:
    """Return the positions of a row's real tokens, wherever its `attention_mask` pads them."""
    if row.get("attention_mask") is None:
        return range(len(row[column]))
    real = np.flatnonzero(np.asarray(row["attention_mask"]))
    return range(real[0], real[-1] + 1) if len(real) else range(0)


def _token_ids(example: Sequence[int] | Row, column: str) -> Ints:
    if not isinstance(example, Mapping):
        return np.asarray(example, np.int64)
    if column not in example:
        keys = ", ".join(map(str, example))
        raise UserError(f"an example has no {column}, only {keys}; tokenize it, or give `column`")
    real = _without_padding(example, column)
    return np.asarray(example[column], np.int64)[real.start : real.stop]


class StepSampler:
    """The sampler yields a `Step` for each optimizer update, until `num_epochs` are done.

    `examples[i]` is an example's token ids without padding, or a dict that has them under `column`,
    as the rows of a `datasets.Dataset` do. `batch_size` stands in for the config's
    `train_batch_size`. Steps do not depend on `world_size`, only each rank's share does.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        examples: Sequence[Sequence[int]] | Sequence[Row],
        *,
        rank: int = 0,
        world_size: int = 1,
        batch_size: int | None = None,
        metric_functions: Mapping[str, Function] | None = None,
        schedule_functions: Mapping[str, Function] | None = None,
        state: Mapping[str, int] | None = None,
        column: str = "input_ids",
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
            sequences = [_token_ids(examples[number], column) for number in numbers.tolist()]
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
        self._micro_batch, self._column = micro_batch or size, column
        self._examples, self._batch_size = len(examples), size

        sampling = efficiency.data_efficiency.data_sampling
        self.num_workers, self.pin_memory = sampling.num_workers, sampling.pin_memory
        if rank == 0:
            settings = deepspeed.settings.items()
            others = [setting.key for name, setting in settings if name not in _USED_SETTINGS]
            others += ["scheduler"] if "deepspeed_scheduler" in deepspeed.schedule else []
            warn_of_unused([*deepspeed.unused, *others])
            self._scheduler.log_summary(self._cursor)

    def __len__(self) -> int:
        """Return the steps that a loop over the sampler takes. As for a `DataLoader`, there is a
        `TypeError` where that is not known."""
        return self._step_count

    def __bool__(self) -> bool:
        """Without this, a test of truth would ask for the length."""
        return True

    def __iter__(self) -> Iterator[Step]:
        for step in self._scheduled_steps():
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
                column=self._column,
            )

    @cached_property
    def _step_count(self) -> int:
        epochs = self._efficiency.data_efficiency.data_sampling.num_epochs
        left = max(0, (epochs - self._cursor.epoch) * self._examples - self._cursor.position)
        if self._efficiency.dynamic_batching is None:
            return -(-left // self._batch_size)
        if left > _MAX_EXAMPLES_COUNTED:
            raise TypeError(
                f"the steps of dynamic batches are counted for up to {_MAX_EXAMPLES_COUNTED:,} "
                f"examples, and num_epochs of {epochs:,} makes {left:,}"
            )
        return sum(1 for _ in self._scheduled_steps())

    def _scheduled_steps(self) -> Iterator[ScheduledStep]:
        epochs = self._efficiency.data_efficiency.data_sampling.num_epochs
        if self._cursor.epoch >= epochs:
            return
        for step in self._scheduler.steps(self._cursor):
            yield step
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
