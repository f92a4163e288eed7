"""Candidates for `plan train`, from the run's model and a sample of its own batches."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch

from forerun.data.corpus.prepare import with_cached_model
from forerun.files.errors import UserError
from forerun.planning.bert.assumed_data import assumed_data
from forerun.planning.bert.job import BertJob
from forerun.planning.bert.memory_check import bert_job, sample_steps
from forerun.planning.bert.step import BertSearch, RunSample
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.overheads import RunCosts, whole_run
from forerun.planning.plans import Candidate, Plan, with_command, within_time_limit
from forerun.planning.target import Target
from forerun.settings.base import declarations
from forerun.settings.commands import TrainSettings
from forerun.settings.planning import TrainPlanSettings
from forerun.settings.training import ExchangeSettings
from forerun.tasks.mlm import choices
from forerun.tasks.mlm.choices import Scale
from forerun.tasks.mlm.data_efficiency import DataEfficiency
from forerun.tasks.mlm.dataset import load_training_data
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.model_init import StartingPoint
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

_SEGMENTS, _STEPS_IN_A_SEGMENT, _STEPS_IN_A_STEADY_RUN = 8, 4, 16
_SHARE_OF_PEAK = 0.5


class TrainCandidates:
    def __init__(self, asked: TrainPlanSettings, target: Target, scratch: Path) -> None:
        self._asked, self._target, run = asked, target, RunFolder(scratch)
        self._device = torch.device(target.profile.device.kind)
        precision = _precision(asked, target)
        settings: TrainSettings = with_cached_model(asked)
        self._inputs = inputs = Inputs.find(settings, run)
        self._settings = settings = inputs.with_record_length(settings)
        start = StartingPoint.find(settings, None, inputs)
        if settings.names_data:
            self._data = load_training_data(inputs, start.vocabulary, settings)
        else:
            self._data = assumed_data(settings, start)
        scale = Scale.of(
            settings, self._data, self._device, min(target.nodes) * target.ranks_per_node
        )
        self._scale = scale = replace(scale, flops_per_second=_training_flops(target, precision))
        self._config = config = start.final_config(self._data, scale.model_size())
        self._efficiency = DataEfficiency(settings, self._data, config, run.stores)
        words = scale.sampled_words(config)
        self._job = bert_job(settings, config, self._data, self._device, precision, words)
        self._cached_sample = lru_cache(self._sample)

    def __call__(self, nodes: int) -> Iterator[Candidate]:
        settings, target = self._settings, self._target
        ranks = nodes * target.ranks_per_node
        batch_size, micro_batch, counts_examples = choices.batch_sizes(
            self._scale, self._config, self._data, ranks
        )
        asked = {*settings.given, *settings.from_deepspeed}
        fixed = {
            name: getattr(settings, name) for name in asked & {*declarations(ExchangeSettings)}
        }
        fixed |= {"micro_batch_size": micro_batch} if micro_batch else {}
        batch_scheduler = self._efficiency.batch_scheduler(
            batch_size, counts_examples=counts_examples
        )
        limits = choices.step_limits(settings, batch_scheduler, TrainingState())
        steps = min(filter(None, (*limits, settings.stop_after_step)), default=None)

        def search(job: BertJob, length: int) -> list[Candidate]:
            sample = self._cached_sample(batch_size, counts_examples, length)
            found = BertSearch(job, sample, target.profile, nodes, target.ranks_per_node)
            return list(found.candidates(fixed, target.room_bytes))

        length, job = steps or 1, replace(self._job, is_compiled=self._compiles(batch_size, steps))
        if settings.max_minutes and settings.efficiency:
            for _ in range(2):  # How far the schedules get depends on how fast the steps are.
                first = search(job, length)[0].predict()
                length = within_time_limit(first, settings.max_minutes, steps).steps
        found = search(job, length)
        if "gradient_checkpointing" not in asked and not any(each.fits for each in found):
            found = search(replace(job, recompute=True), length)
        for candidate in found:
            yield candidate._replace(
                predict=partial(self._finished, candidate, job, batch_size, steps)
            )

    def _sample(self, batch_size: int, counts_examples: bool, steps: int) -> RunSample:
        """Sample the middles of equal segments of the run. Without schedules, one is enough."""
        batch_scheduler = self._efficiency.batch_scheduler(
            batch_size, counts_examples=counts_examples
        )
        varies = bool(self._settings.efficiency)
        per_segment = _STEPS_IN_A_SEGMENT if varies else _STEPS_IN_A_STEADY_RUN
        count = per_segment * (_SEGMENTS if varies else 1)
        numbers = [1 + steps * (2 * index + 1) // (2 * count) for index in range(count)]
        *batches, last = sample_steps(batch_scheduler, self._data, [*numbers, steps + 1])
        segments = [batches[first : first + per_segment] for first in range(0, count, per_segment)]
        return RunSample(steps, batch_size, segments, last)

    def _compiles(self, batch_size: int, steps: int | None) -> bool:
        """Decide as the run would, which is by how long it is expected to take."""
        settings = self._settings
        if settings.compile is not None:
            return settings.compile
        step_tokens = batch_size * choices.sequence_tokens(settings)
        by_steps = (steps or math.inf) * self._scale.step_seconds(self._config, step_tokens)
        seconds = min(by_steps, 60 * (settings.max_minutes or math.inf))
        return choices.repays_compiling(self._device, self._job.precision, seconds)

    def _finished(
        self, candidate: Candidate, job: BertJob, batch_size: int, steps: int | None
    ) -> Plan:
        settings, target, plan = self._settings, self._target, candidate.predict()
        evaluation = self._data.evaluation if settings.evaluates else None
        rows = evaluation.rows if evaluation else 0
        rows = min(rows, self._scale.evaluation_rows(self._config) or rows)
        run = RunCosts(
            evaluated=rows * settings.max_seq_length,
            state_bytes=12 * self._config.parameter_count,
            is_compiled=job.is_compiled,
        )
        costs = DeviceCosts(target.profile, plan.nodes, target.ranks_per_node, job.precision)
        plan = whole_run(plan, self._asked, steps, run, costs)
        notes = ["the gain from torch.compile, and its time"] if job.is_compiled else []
        if not settings.names_data:
            notes.append(
                f"sequences of the full {settings.max_seq_length:,} tokens and a vocabulary of "
                f"{self._config.vocab_size:,} (add the corpus to the command)"
            )
        plan = replace(plan, extrapolated=[*plan.extrapolated, *notes])
        assumed = {"device": self._device.type, "precision": job.precision}
        chosen = self._chosen_by_scale(batch_size)
        return with_command(plan, "train", self._asked, **assumed, **chosen)

    def _chosen_by_scale(self, batch_size: int) -> dict[str, object]:
        """Pin what followed from the speed or the GPUs, which the run would choose afresh."""
        settings, config = self._settings, self._config
        is_timed = settings.max_minutes and not settings.init_checkpoint
        if not (settings.max_minutes or self._device.type == "cuda"):
            return {}
        chosen: dict[str, object] = {}
        if is_timed and not (settings.bert_config_file or settings.model_size):
            chosen |= {"model_size": config.size, "architecture": config.model_type}
        if not (settings.train_batch_size or settings.batch_size_is_a_product):
            chosen["global_batch_size"] = batch_size
        return chosen


def _training_flops(target: Target, precision: str) -> float:
    """Estimate the FLOP/s of the fewest nodes, from the profile and not from this machine."""
    nodes, per_node = min(target.nodes), target.ranks_per_node
    rates = DeviceCosts(target.profile, nodes, per_node, precision).rates()
    peak = rates.fp32_flops_per_second if precision == "fp32" else rates.flops_per_second
    return nodes * per_node * peak * _SHARE_OF_PEAK


def _precision(settings: TrainPlanSettings, target: Target) -> str:
    device = target.profile.device
    if device.timings and settings.precision not in ("auto", device.precision):
        raise UserError(
            f"was measured in {device.precision}, but --precision is {settings.precision}; "
            f"plan from `forerun profile --precision {settings.precision}`",
            settings.profile,
        )
    return device.precision if settings.precision == "auto" else settings.precision
