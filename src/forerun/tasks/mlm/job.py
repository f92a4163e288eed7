"""Pre-training as a job of the trainer: from raw text or TFRecords to an exported encoder."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import xxhash

from forerun.cluster.machine import usable_cores
from forerun.data.batching.batch_scheduler import BatchScheduler
from forerun.data.batching.examples import EVALUATION_MASKS
from forerun.data.batching.negative_samples import NegativeSampler
from forerun.data.corpus.prepare import with_cached_model
from forerun.data.corpus.store import MANIFEST
from forerun.data.corpus.vocabulary import load_saved_vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.data.curriculum.schedules import warn_of_left_out
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.parallelize import parallelize
from forerun.files.atomic import atomic_folder, write_json
from forerun.files.errors import UserError
from forerun.formats.tf_checkpoint import find_checkpoint
from forerun.models.heads import PretrainingModel
from forerun.models.pretrained import Pretrained, export_model
from forerun.models.registry import config_from_dict, empty_model
from forerun.models.sentence_head import SentenceHead
from forerun.settings.commands import TrainSettings
from forerun.settings.unused_flags import warn_of_unused_in_train
from forerun.tasks.execution import check_model_fits
from forerun.tasks.mlm import resume
from forerun.tasks.mlm.choices import (
    PretrainingChoices,
    Scale,
    choose,
    make_execution,
    resumed_choices,
    sequence_tokens,
    update_flops,
)
from forerun.tasks.mlm.data_efficiency import RANKINGS, DataEfficiency
from forerun.tasks.mlm.dataset import (
    TrainingData,
    check_records_fit,
    load_training_data,
    log_shares,
)
from forerun.tasks.mlm.evaluation import Evaluation
from forerun.tasks.mlm.fill_mask import fill_masks
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.model_init import StartingPoint
from forerun.tasks.mlm.scoring import evaluate_run, write_results
from forerun.tasks.mlm.task import MaskedLM
from forerun.training.attempt_log import best_effort
from forerun.training.job import JobSpec, RunConfig, RunRequest
from forerun.training.manifest import Resolved, record_paths
from forerun.training.optim.deepspeed_schedulers import OneCycle
from forerun.training.optim.lr_scheduler import LRScheduler, make_lr_scheduler
from forerun.training.optim.optimizers import make_optimizers
from forerun.training.optim.step_budget import StepBudget
from forerun.training.optim.updater import SparseGradientUpdater, Updater, updater_class
from forerun.training.ranks import describe_ranks
from forerun.training.run_folder import FORMAT_VERSION, RunFolder
from forerun.training.xla import XlaUpdater

logger = logging.getLogger(__name__)

_VOCABULARY = "vocabulary"  # The other ranks get it through this folder of the run's stores.
_PREPARED_BYTES_PER_CORE_SECOND = 1.25e6


@dataclass(frozen=True, kw_only=True)
class ResolvedPretraining(Resolved):
    choices: PretrainingChoices
    inputs: list[Any]
    """The result of `Inputs.to_json`."""
    rankings: dict[str, str]
    has_vocabulary: bool
    heads: dict[str, bool]
    frozen_parameters: list[str]
    sentence_head: dict[str, Any] | None


class Loaded(NamedTuple):
    """What a rank has in memory before it builds its task."""

    inputs: Inputs
    data: TrainingData
    efficiency: DataEfficiency
    model: PretrainingModel

    def batch_scheduler(self, choices: PretrainingChoices) -> BatchScheduler:
        size, counts_examples = choices.global_batch_size, choices.counts_examples
        return self.efficiency.batch_scheduler(size, counts_examples=counts_examples)


Config = RunConfig[TrainSettings, ResolvedPretraining]


@dataclass
class PretrainingJob(JobSpec[TrainSettings, Inputs, ResolvedPretraining]):
    command, scoring_command = "train", "eval"
    out_of_memory_hint = "lower --micro_batch_size or use --gradient_checkpointing"
    resolved_type = ResolvedPretraining
    inherit = staticmethod(resume.inherit)
    fingerprint = staticmethod(resume.fingerprint)
    changed_inputs = staticmethod(resume.changed_inputs)

    check_memory: Callable[[Config, Loaded, ParallelContext], None]
    """The planner's estimate, which is passed in because `planning` lies above this package."""
    _loaded: Loaded = field(init=False)
    """Rank 0 sets this in `resolve`, and the other ranks in `build`."""

    def find_inputs(self, request: RunRequest[TrainSettings]) -> Inputs:
        if not request.parent:
            request.settings = _with_initial_model(request.settings, request.run)
        inputs = Inputs.find(request.settings, request.run)
        warn_of_unused_in_train(
            request.settings,
            request.user_settings,
            from_records=bool(inputs.training.record_paths),
            device=request.context.device.type,
            ranks=request.context.nranks,
        )
        return inputs

    def adapt_settings(self, request: RunRequest[TrainSettings], inputs: Inputs) -> TrainSettings:
        return inputs.with_record_length(
            resume.with_schedule_as_begun(request.settings, request.run)
        )

    def evaluate_only(
        self, request: RunRequest[TrainSettings], inputs: Inputs
    ) -> dict[str, Any] | None:
        return None if request.settings.do_train else evaluate_run(request, inputs)

    def preparing_seconds(self, request: RunRequest[TrainSettings], inputs: Inputs) -> float:
        new = (each for each in inputs if not (each.folder / MANIFEST).exists())
        size = sum(source.size for each in new for source in each.sources)
        cores = request.settings.prepare_workers or usable_cores()
        return size / _PREPARED_BYTES_PER_CORE_SECOND / cores

    def evaluation_digest(self, request: RunRequest[TrainSettings], inputs: Inputs) -> str:
        settings = request.settings
        files = list(inputs.evaluation.digests().values()) if inputs.evaluation.paths else []
        values = files, settings.do_eval, settings.eval_batch_size, settings.max_eval_steps
        return xxhash.xxh3_64_hexdigest(repr(values).encode())

    def resolve(self, request: RunRequest[TrainSettings], inputs: Inputs) -> ResolvedPretraining:
        settings, context, state = request.settings, request.context, request.state
        start = StartingPoint.find(settings, request.checkpoint, inputs)
        if start.config:  # A model that is too large is refused before the corpus is tokenized.
            check_model_fits(start.config, settings, context)
        data = load_training_data(inputs, start.vocabulary, settings, resume.recorded_data(request))
        scale = Scale.of(settings, data, context.device, context.nranks)
        model_config = start.final_config(data, scale.model_size())
        check_model_fits(model_config, settings, context)
        for source in inputs:
            check_records_fit(source, model_config)
        efficiency = DataEfficiency(settings, data, model_config, request.run.stores)

        identity = data.identity | {"difficulties": efficiency.identity()}
        if parent := request.parent:
            state.cursor = resume.branch_cursor(
                state.cursor, state.step, parent, settings, identity
            )
        if request.manifest:
            store = inputs.training.folder
            request.refuse_or_start_anew(resume.changed_examples(request.manifest, identity, store))
        if request.manifest:  # The check above drops the manifest of a run that starts anew.
            choices = resumed_choices(request.manifest, settings, context)
        else:
            choices = choose(scale, model_config, data, efficiency, request)

        model = start.model(model_config, data)
        self._loaded = Loaded(inputs, data, efficiency, model)
        scheduler = self._loaded.batch_scheduler(choices)
        scheduler.log_summary(state.cursor)
        steps = (choices.last_step or choices.expected_steps) - choices.first_step
        sequences = steps * choices.global_batch_size
        log_shares(data, settings, sequences, counts_examples=choices.counts_examples)
        efficiency.warn_of_lengths()
        if choices.deadline_seconds is None:  # Otherwise the last step is known only at the end.
            efficiency.warn_of_ending(scheduler, choices.expected_steps)
        if data.vocabulary and context.nranks > 1:
            with atomic_folder(request.run.stores / _VOCABULARY) as staging:
                data.vocabulary.save(staging)

        inferred = {"model_size": model_config.size, "architecture": model_config.model_type}
        files, paths = self.fingerprint(settings, inputs), resume.resolved_paths(settings, inputs)
        if request.manifest:
            record_paths(request.run, {"paths": paths})
        return ResolvedPretraining(
            choices=choices,
            data={**identity, "files": files, "paths": paths, **resume.recorded_inputs(data)},
            model=asdict(model_config),
            inferred={} if settings.init_checkpoint or settings.bert_config_file else inferred,
            inputs=inputs.to_json(),
            rankings=efficiency.sources,
            has_vocabulary=data.vocabulary is not None,
            heads=model.heads,
            sentence_head=model.sentence_head.to_json() if model.sentence_head else None,
            frozen_parameters=[
                name for name, each in model.named_parameters() if not each.requires_grad
            ],
        )

    def build(self, config: Config, context: ParallelContext) -> tuple[MaskedLM, Updater]:
        settings, choices = config.settings, config.resolved.choices
        if context.nranks > 1:
            self._load_on_other_ranks(config, context)
        self.check_memory(config, self._loaded, context)
        inputs, data, _, model = self._loaded
        _log_recipe(settings, choices, model, context)

        execution = make_execution(
            settings,
            inputs,
            context.device,
            precision=choices.precision,
            micro_batch_size=min(choices.micro_batch_size, choices.global_batch_size),
            compile=choices.compile,
        ).for_run(model.config, settings, context.nranks, choices.global_batch_size)
        model.recompute_activations = settings.gradient_checkpointing
        execution.compile_model(model.train())
        negative_sampler = None
        if choices.sampled_words:
            negative_sampler = NegativeSampler(
                data.token_counts, model.config.vocab_size, choices.sampled_words, settings.seed
            )
        evaluation = _fitted(data.evaluation, choices) if settings.evaluates else None
        task = MaskedLM(
            model=model,
            parallel=parallelize(model, list(model.layers), settings, context, choices.precision),
            comm=context.comm,
            vocabulary=data.vocabulary,
            examples=data.examples,
            batch_scheduler=self._loaded.batch_scheduler(choices),
            seed=settings.seed,
            negative_sampler=negative_sampler,
            matching_weight=choices.matching_loss_weight,
            evaluation=evaluation,
            token_counts=data.token_counts,
            max_seq_length=settings.max_seq_length,
            global_batch_size=choices.global_batch_size,
            execution=execution,
            evaluation_batches=_evaluation_batches(settings, choices, model, evaluation),
            starts_trained=bool(settings.init_checkpoint) and settings.recipe == "fast",
            loss_read_interval=settings.iterations_per_loop if settings.use_tpu else 1,
        )
        optimizers = make_optimizers(task.parameter_roles(), settings, choices.precision, context)
        block = settings.scheduler_block if settings.lr_schedule == "deepspeed" else None
        if block and block.params.get("cycle_momentum"):
            OneCycle(block.params).drive(optimizers, lambda: config.state.step)
        if block and (total := block.params.get("total_num_steps")):
            _warn_of_other_length(total, choices)
        max_norm = settings.max_grad_norm
        if settings.use_tpu:
            interval = task.loss_read_interval
            return task, XlaUpdater(
                model, optimizers, max_grad_norm=max_norm, read_interval=interval
            )
        options: dict[str, Any] = {
            "max_grad_norm": max_norm,
            "scale_loss": choices.precision == "fp16",
            "parallel": task.parallel,
        }
        # The full softmax gives every row of the token embeddings a gradient.
        if negative_sampler and SparseGradientUpdater.suits(context, compiles=execution.compile):
            return task, SparseGradientUpdater(model, optimizers, model.embeddings.words, **options)
        return task, updater_class(context.device)(model, optimizers, **options)

    def _load_on_other_ranks(self, config: Config, context: ParallelContext) -> None:
        """Only rank 0's node needs the text and the initial model. The other ranks open copies of
        its token stores, and make a model whose weights `parallelize` will broadcast."""
        settings, resolved, run, comm = config.settings, config.resolved, config.run, context.comm
        copy_entries(comm, run.stores, [_VOCABULARY, RANKINGS])
        is_rank0 = comm.rank == 0
        inputs = (
            self._loaded.inputs if is_rank0 else Inputs.from_json(resolved.inputs, settings, run)
        )
        inputs = inputs.with_stores_from_rank0(run, comm)

        def load() -> None:
            assert resolved.model
            vocabulary = (
                load_saved_vocabulary(run.stores / _VOCABULARY) if resolved.has_vocabulary else None
            )
            requested = vocabulary or TrainedVocabulary()
            data = load_training_data(inputs, requested, settings, resolved.data)
            if any(resolved.data[key] != value for key, value in data.identity.items()):
                cause = "holds other examples here than on rank 0's node"
                raise UserError(cause, inputs.training.name)
            model_config = config_from_dict(resolved.model)
            model = empty_model(model_config, **resolved.heads)
            model.sentence_head = SentenceHead.from_json(resolved.sentence_head)
            for name in resolved.frozen_parameters:
                model.get_parameter(name).requires_grad_(False)
            efficiency = DataEfficiency(settings, data, model_config, run.stores, resolved.rankings)
            self._loaded = Loaded(inputs, data, efficiency, model)

        comm.run_and_sync(load, here=not is_rank0)

    def lr_scheduler(self, config: Config, task: MaskedLM, budget: StepBudget) -> LRScheduler:
        choices, forecast = config.resolved.choices, task.batch_scheduler.forecast()
        return make_lr_scheduler(
            config.settings, choices.learning_rate, budget, forecast, choices.warmup_from
        )

    def summarize(self, config: Config, task: MaskedLM, *, finished: bool) -> dict[str, Any]:
        run, step, cursor = config.run, config.state.step, config.state.cursor
        if finished and config.resolved.choices.deadline_seconds is not None:
            self._loaded.efficiency.warn_of_ending(task.batch_scheduler, step)
        if not finished and run.writes and run.checkpoint(step).exists():
            _write_filled_masks(run, step, task)
        summary = {}
        if task.evaluation and task.evaluation.stride > 1:
            summary["evaluated_sequences"] = task.evaluation.rows
        if not (batching := config.settings.efficiency.dynamic_batching):
            return summary | resume.recorded_inputs(self._loaded.data)
        drawn = "the examples that this run has drawn"
        warn_of_left_out(batching, cursor.too_long, cursor.in_small_packs, drawn)
        return summary | {"left_out_examples": cursor.too_long + cursor.in_small_packs}

    def export(
        self, config: Config, task: MaskedLM, step: int, metrics: Mapping[str, float]
    ) -> None:
        settings, run = config.settings, config.run
        if metrics.get("masked_lm_loss", 0) > 2 * metrics.get("unigram_loss", math.inf):
            logger.warning(
                "the model is far worse than guessing by frequency; lower --learning_rate"
            )
        model = Pretrained(run.checkpoint(step)).load()
        # Rescaling was measured only with the matching start, which no older run has.
        if config.resolved.choices.matching_start:
            model.rescale_for_finetuning()
        export_model(run.model, model, task.vocabulary, task.max_seq_length)
        _write_filled_masks(run, step, task, model)
        if metrics and settings.do_eval:
            write_results(run, metrics, step, settings.recipe)


def _with_initial_model(settings: TrainSettings, run: RunFolder) -> TrainSettings:
    """As in the classic scripts, a TF1 checkpoint in the output folder wins over the flags."""
    prefix = find_checkpoint(run.path) if run.path.is_dir() else None
    if prefix is None:
        return with_cached_model(settings)
    if not run.newest_checkpoint():
        logger.warning("starting from the weights in %s, at step 0 with a fresh optimizer", prefix)
    return settings.replace(init_checkpoint=str(prefix), model_size=None, teacher=None)


def _fitted(evaluation: Evaluation | None, choices: PretrainingChoices) -> Evaluation | None:
    most = choices.max_evaluation_rows
    if not (evaluation and most and evaluation.rows > most):
        return evaluation
    thinned = evaluation.thinned(math.ceil(evaluation.rows / most))
    logger.warning(
        f"to keep to --max_minutes, an evaluation scores {thinned.rows:,} of its "
        f"{evaluation.rows:,} sequences, evenly spread; `forerun eval` scores all of a text"
    )
    return thinned


def _evaluation_batches(
    settings: TrainSettings,
    choices: PretrainingChoices,
    model: PretrainingModel,
    evaluation: Evaluation | None,
) -> float:
    """Compare by FLOPs, since evaluation predicts the whole vocabulary and training may not."""
    if not evaluation:
        return 0.0
    length, flops = settings.max_seq_length, model.config.training_flops_per_token
    scored = evaluation.rows * length * flops(length, EVALUATION_MASKS.masked_lm_prob)
    step_tokens = choices.global_batch_size * sequence_tokens(settings)
    step = step_tokens * flops(length, settings.masked_lm_prob, choices.sampled_words)
    return scored / (step + update_flops(settings, model.config))


def _warn_of_other_length(total: int, choices: PretrainingChoices) -> None:
    if choices.deadline_seconds is not None or total != choices.expected_steps:
        logger.warning(
            f"the scheduler's decay ends at step {total:,}, but the run has about "
            f'{choices.expected_steps:,}; a total_num_steps of "auto" fits the one to the other'
        )


def _log_recipe(
    settings: TrainSettings,
    choices: PretrainingChoices,
    model: PretrainingModel,
    context: ParallelContext,
) -> None:
    config, parameters = model.config, sum(each.numel() for each in model.parameters())
    origin = f" from {settings.init_checkpoint}" if settings.init_checkpoint else ""
    unit = "examples of up to" if choices.counts_examples else "sequences of"
    unit = "packs of up to" if settings.efficiency.dynamic_batching else unit
    kind = f"{'an' if config.model_type[0] in 'aeiou' else 'a'} {config.model_type}"
    logger.info(
        f"Recipe {settings.recipe}: {kind} of {config.num_hidden_layers} layers of "
        f"width {config.hidden_size}, {parameters:,} parameters{origin}; {settings.optimizer} at "
        f"{choices.learning_rate:g}; {choices.global_batch_size} {unit} "
        f"{sequence_tokens(settings)} tokens a step; {choices.precision} on "
        f"{describe_ranks(context, settings.sharding)}{', compiled' if choices.compile else ''}."
    )
    if settings.sampled_words and not choices.sampled_words:
        logger.warning("--sampled_words has no effect: there are only %d", config.vocab_size)


def _write_filled_masks(
    run: RunFolder, step: int, task: MaskedLM, model: PretrainingModel | None = None
) -> None:
    """Write what the checkpoint of `step` predicts for a few masks, for the report to show."""
    if task.evaluation and task.vocabulary:
        with best_effort(run.guesses_file):
            model = (model or Pretrained(run.checkpoint(step)).load()).to(task.execution.device)
            passages = fill_masks(model, task.evaluation.masked, task.vocabulary, task.execution)
            content = {"format_version": FORMAT_VERSION, "step": step, "passages": passages}
            write_json(run.guesses_file, content)
