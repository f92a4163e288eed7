"""Fitting a run's curriculum, dynamic batches and token dropping to its data and model."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.curriculum_sampler import (
    CurriculumSampler,
    PlainSampler,
    ScheduledSampler,
    packing_sampler,
)
from forerun.data.batching.examples import TextExamples
from forerun.data.batching.mixing import JoinedExamples
from forerun.data.batching.packing import PackRules
from forerun.data.batching.ragged import Ints
from forerun.data.batching.sampling import Cursor, FixedSizeSampler, TokenBudgetSampler
from forerun.data.curriculum.difficulty import (
    BUILT_IN,
    Build,
    Difficulties,
    DifficultyAnalyzer,
    Ranking,
)
from forerun.data.curriculum.schedules import Schedules
from forerun.data.curriculum.step_plan import special_tokens
from forerun.files.arrays import cached_array
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.base import declarations
from forerun.settings.batching import ExampleSettings
from forerun.settings.commands import TrainSettings
from forerun.settings.data_efficiency import RESHAPE
from forerun.tasks.mlm.dataset import TrainingData

logger = logging.getLogger(__name__)

RANKINGS = "rankings"  # This is a folder among a run's stores.
_FORMAT_VERSION = 1
_STEPS_COMPARED = 100_000


class DataEfficiency:
    """This builds a run's batch scheduler, which gives ordinary batches if no technique is on.
    `sources` are the rankings' fingerprints, where rank 0 has already found them."""

    def __init__(
        self,
        settings: TrainSettings,
        data: TrainingData,
        config: EncoderConfig,
        stores: Path,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self._settings, self._data, self._folder = settings, data, stores / RANKINGS
        self._efficiency = efficiency = settings.efficiency
        self._specials = special_tokens(data.has_pairs)
        _check(settings, config)
        self._schedules = Schedules(
            efficiency,
            settings.load_schedule_functions(),
            settings.max_seq_length,
            shortest=2 * self._specials - 1,  # Each segment needs a token.
            layers=config.num_hidden_layers,
        )
        examples = data.examples
        if efficiency.selects_examples and isinstance(examples, TextExamples | JoinedExamples):
            examples.fix_cuts()
        analyzer = DifficultyAnalyzer(
            examples.count(0),
            examples.unmasked,
            len(data.vocabulary) if data.vocabulary else config.vocab_size,
            partial(examples.lengths, 0) if data.store else None,
        )
        functions = {}
        if settings.metric_functions and not sources:
            functions = settings.metric_functions.load()
        self._difficulties = Difficulties(
            analyzer, functions, self._cached_ranking, dict(sources or {})
        )
        for name, metric in efficiency.selecting_metrics.items():
            self._difficulties.ranking(name, metric)

    @property
    def sources(self) -> dict[str, str]:
        return self._difficulties.sources

    def identity(self) -> dict[str, str]:
        """Fingerprint the files and user functions that the metrics and schedules depend on."""
        custom = self._schedules.custom_values(self._settings.num_train_steps or _STEPS_COMPARED)
        digests = {f"the schedule of {name}": _digest(values) for name, values in custom.items()}
        return {f"the metric {name}": source for name, source in self.sources.items()} | digests

    def batch_scheduler(self, size: int, *, counts_examples: bool) -> BatchScheduler:
        """A step has `size` dynamic packs, `size` examples, or the tokens of `size` sequences."""
        tokens = size * self._settings.max_seq_length
        sampler: ScheduledSampler
        if self._efficiency.selects_examples:
            rules = PackRules(max_examples=size) if counts_examples else PackRules(tokens)
            sampler = packing_sampler(
                self._efficiency, self._difficulties, size, rules, self._specials
            )
        else:
            # Records tell their true lengths only when read, which a plain run need not do.
            is_exact = self._data.store or not self._efficiency
            lengths = None if is_exact else self._difficulties.by_length()
            batches = FixedSizeSampler(size) if counts_examples else TokenBudgetSampler(tokens)
            sampler = PlainSampler(self._data.examples, batches, lengths)
        return BatchScheduler(self._schedules, sampler, self._specials)

    def warn_of_lengths(self) -> None:
        """Warn of schedules that were written for another sequence length."""
        efficiency, length = self._efficiency, self._settings.max_seq_length
        for path, (low, high) in efficiency.length_ranges().items():
            if high != length:
                effect = ", so it has no effect" if low >= length else ""
                logger.warning(
                    f"{path} goes from {low} to {high}, but --max_seq_length is {length}{effect}"
                )

    def warn_of_ending(self, batch_scheduler: BatchScheduler, last_step: int) -> None:
        """Warn of schedules that were written for a longer or shorter run."""
        efficiency, length = self._efficiency, self._settings.max_seq_length
        last, sampler = self._schedules.at(last_step), batch_scheduler.sampler
        if isinstance(sampler, CurriculumSampler) and sampler.pool(last).max_size < sampler.count:
            logger.warning(
                f"the last step, {last_step}, admits at most {sampler.pool(last).max_size:,} "
                f"of the {sampler.count:,} examples"
            )
        batching = efficiency.dynamic_batching if efficiency.schedules else None
        if batching and next(sampler.sample(Cursor(), [last])).after.too_long:
            logger.warning(
                f"by the last step, {last_step}, examples are left out for having more than "
                f"max_tokens, {batching.max_tokens}"
            )
        if last.length < length or last.drops:
            logger.warning(
                "the last step, %d, still cuts examples or drops tokens, as evaluation does not",
                last_step,
            )
        if not (config := efficiency.layer_token_schedule):
            return
        actual = batch_scheduler.forecast().total(last_step).layer_tokens
        total = config.total_layer_tokens
        if total and actual > 1.05 * total:
            logger.warning(
                f"the learning rate is 0 after total_layer_tokens, {total:.3g}, "
                f"but this run has {actual:.3g}"
            )
        elif (unreached := max(total or 0, config.warmup_layer_tokens or 0)) > 1.05 * actual:
            logger.warning(
                f"the learning-rate schedule runs to {unreached:.3g} layer tokens, "
                f"but this run has only {actual:.3g}"
            )

    def _cached_ranking(self, source: str, build: Build) -> Ranking:
        """Built-in metrics are kept with the token store. A function or a file may change while
        the store does not, so those are kept with the run."""
        settings, store = self._settings, self._data.store
        cuts = {name: getattr(settings, name) for name in declarations(ExampleSettings)}
        seed = settings.seed if self._data.has_pairs else None
        examples = _digest((self._data.identity, settings.max_seq_length, cuts, seed))
        name = f"ranking{_FORMAT_VERSION}-{source}-{examples}"

        def parts() -> Iterator[Ints]:
            ranking = build()
            yield from (ranking.order, ranking.ranks, ranking.values)

        is_one_store = isinstance(self._data.examples, TextExamples)
        if store and is_one_store and source in BUILT_IN.values():
            return Ranking(*np.split(store.derived(name, parts), 3))
        return Ranking(*np.split(cached_array(self._folder / f"{name}.bin", parts), 3))


def _check(settings: TrainSettings, config: EncoderConfig) -> None:
    efficiency = settings.efficiency
    if efficiency.token_dropping:
        efficiency.token_dropping.check_depth(config.num_hidden_layers)
    varies = (
        efficiency.token_dropping or efficiency.dynamic_batching or RESHAPE in efficiency.metrics
    )
    if settings.use_tpu and varies:
        raise UserError(
            "--use_tpu needs the same shapes in every step, which token dropping, dynamic "
            f"batching and {RESHAPE} do not give"
        )


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
