"""Previewing a config's schedules, with no model, data or index file."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.console.messages import show_messages
from forerun.data.curriculum.schedules import (
    Schedules,
    learning_rate_factor,
    log_learning_rate_factors,
)
from forerun.data.curriculum.step_plan import (
    Forecast,
    StepPlan,
    TokenCounts,
    sampled_steps,
    special_tokens,
)
from forerun.files.atomic import check_outputs
from forerun.reporting.schedule_preview import Preview
from forerun.settings.batching import complete_batch_sizes
from forerun.settings.blocks import with_defaults
from forerun.settings.data_efficiency import DataEfficiencyBlock, EfficiencyConfig
from forerun.settings.schedule import ScheduleSettings
from forerun.settings.unused_flags import warn_of_unused_in_schedule
from forerun.training.optim.lr_scheduler import make_lr_scheduler
from forerun.training.optim.step_budget import Fit, StepBudget

_PARTS_SHOWN, _PARTS_DRAWN = 10, 600
_DEFAULT_STEPS, _DEFAULT_BATCH_SIZE = 1000, 32


def schedule(settings: ScheduleSettings) -> Preview:
    """Preview difficulties, kept tokens, batch sizes, learning rates and the compute saved."""
    show_messages()
    warn_of_unused_in_schedule(settings)
    check_outputs([settings.plot], overwrite=settings.overwrite)
    run = _DryRun(settings)
    preview = run.preview(settings.steps or run.evenly_spaced(_PARTS_SHOWN))
    if batching := settings.efficiency.dynamic_batching:
        sizes = preview.columns()["batch_size"]
        log_learning_rate_factors(batching, min(sizes), max(sizes), run.size)
    if settings.plot:
        from forerun.reporting.schedule_plot import write_schedule_plot

        write_schedule_plot(settings.plot, run.preview(run.evenly_spaced(_PARTS_DRAWN)))
    return preview


class _DryRun:
    """All examples have one length. What no setting gives is assumed, and reported."""

    def __init__(self, settings: ScheduleSettings) -> None:
        self._settings, efficiency = settings, settings.efficiency
        self._batching = efficiency.dynamic_batching
        self._specials = special_tokens(settings.has_pairs)
        self._longest = settings.max_seq_length
        if "max_seq_length" not in settings.given:
            ends = [high for _, high in efficiency.length_ranges().values() if high > 0]
            self._longest = max(ends, default=self._longest)
        fitting = min(self._longest, self._batching.max_tokens if self._batching else self._longest)
        self._example_length = min(settings.example_length or fitting, self._longest)

        size = settings.global_batch_size or settings.train_batch_size
        if settings.batch_size_is_a_product:
            micro_batch, steps = settings.micro_batch_size, settings.gradient_accumulation_steps
            size, _ = complete_batch_sizes(None, micro_batch, steps, settings.ranks)
        self.size = size or _DEFAULT_BATCH_SIZE
        self._total = settings.num_train_steps or max(_last_change(efficiency), *settings.steps, 1)
        assumed = {
            "max_seq_length": (self._longest, "max_seq_length" in settings.given),
            "example_length": (self._example_length, settings.example_length),
            "global_batch_size": (self.size, size),
            "num_train_steps": (self._total, settings.num_train_steps),
        }
        self._assumptions = [
            f"--{name} {value}" for name, (value, is_set) in assumed.items() if not is_set
        ]

        self._schedules = Schedules(efficiency, settings.load_schedule_functions(), self._longest)
        self._forecast = Forecast(self._work(self._schedules.at(step)) for step in sampled_steps())
        budget = StepBudget([Fit(0, 0.0, self._total)])
        # A DeepSpeed scheduler may start from a rate that is no share of the peak.
        self._peak = (settings.lr_schedule == "deepspeed" and settings.learning_rate) or 1.0
        self._lr_scheduler = make_lr_scheduler(settings, self._peak, budget, self._forecast)

    def evenly_spaced(self, parts: int) -> list[int]:
        inner = (self._total * part // parts for part in range(1, parts))
        return sorted({1, *filter(None, inner), self._total})

    def preview(self, steps: Iterable[int]) -> Preview:
        saved = self._forecast.total(self._total).compute_saved
        config = with_defaults(DataEfficiencyBlock, self._settings.efficiency.data_efficiency)
        rows = list(map(self._row, steps))
        return Preview(rows, self._total, round(saved, 6), self._assumptions, config)

    def _row(self, step: int) -> dict[str, Any]:
        plan = self._schedules.at(step)
        work, layer_tokens = self._work(plan), round(self._forecast.total(step).layer_tokens)
        row = {"step": step, **plan.metrics(work)}
        if self._settings.efficiency.token_dropping:
            row["layer_tokens"] = layer_tokens
        factor = learning_rate_factor(self._batching, int(work.examples), self.size)
        if self._batching:
            row["rate_factor"] = factor
        row["rate_share"] = self._lr_scheduler(step - 1, layer_tokens) / self._peak * factor
        if peak := self._settings.learning_rate:
            row["learning_rate"] = peak * row["rate_share"]
        return row

    def _work(self, plan: StepPlan) -> TokenCounts:
        # Training would refuse a length with no room for text, but its schedule can be shown.
        specials = self._specials if plan.length > self._specials else 0
        plan = replace(plan, length=max(plan.length, 1), truncated=max(plan.truncated, 1))
        by_length = self._settings.efficiency.selecting_metrics.get("seqlen")
        is_bounded = by_length and by_length.difficulty_type == "value"
        longest = max(plan.difficulties["seqlen"], 1) if is_bounded else self._example_length
        lengths = np.array([min(self._example_length, longest)])
        example = plan.work(lengths, specials)
        if batching := self._batching:
            packed = int(plan.packed_lengths(lengths, specials, batching.max_tokens)[0])
            per_pack = batching.max_tokens // packed
            per_pack = min(per_pack, batching.max_batch_size or per_pack)
            return example.times(self.size * per_pack)
        if self._settings.train_batch_size:
            return example.times(self.size)
        return example.times(self.size * self._longest // int(lengths[0]))


def _last_change(efficiency: EfficiencyConfig) -> int:
    ends = []
    for config in efficiency.schedules.values():
        keys = config.schedule_config
        if config.schedule_type == "fixed_discrete":
            ends += [step + 1 for step in keys.max_step or ()]
        elif keys.total_curriculum_step:
            ends.append(keys.total_curriculum_step)
    if efficiency.token_dropping:
        ends.append(efficiency.token_dropping.random_ltd_schedule.schedule_config.require_steps + 1)
    return max(ends, default=_DEFAULT_STEPS)
