"""Fine-tuning as a job of the trainer. All that depends on the problem is in a `Problem`."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from forerun.console.messages import warnings_muted
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.sampling import Cursor, FixedSizeSampler
from forerun.data.corpus.added_words import extends
from forerun.data.corpus.vocabulary import Vocabulary, vocabulary_of_model
from forerun.distributed.context import ParallelContext
from forerun.distributed.parallelize import parallelize
from forerun.files.atomic import write_json
from forerun.files.checksums import content_digest
from forerun.files.errors import UserError
from forerun.files.hub import checkpoint_folders, pinned
from forerun.models.pretrained import check_fit
from forerun.models.tensor_files import StoredTensors
from forerun.models.tuned import TunedModel
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import OptimizerSettings
from forerun.settings.unused_flags import warn_of_unused_exchange_flags, warn_of_unused_run_flags
from forerun.tasks.execution import Execution, fitting_micro_batch_size
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.choices import choose, choose_epochs, given_or_recorded
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Problem
from forerun.tasks.finetune.problems import read_problem
from forerun.tasks.finetune.task import FinetuneTask
from forerun.tasks.slower_path import announce_slower_path
from forerun.training import hardware
from forerun.training.checkpoint.manager import WEIGHTS
from forerun.training.job import JobSpec, RunConfig, RunRequest
from forerun.training.manifest import Choices, Digests, Manifest, Parent, Resolved, record_paths
from forerun.training.optim.lr_scheduler import WARMUP_SHARE, LRScheduler, Trapezoid
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.step_budget import StepBudget
from forerun.training.optim.updater import DenseUpdater, SparseGradientUpdater, updater_class
from forerun.training.ranks import describe_ranks
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

logger = logging.getLogger(__name__)

_FILE_FLAGS = "train_file", "eval_file"

Config = RunConfig[FinetuneSettings, Resolved]


class Inputs(NamedTuple):
    base: BaseModel
    problem: Problem | None
    """The files of a run under way are read later, with the labels of its checkpoint."""


class FinetuneJob(JobSpec[FinetuneSettings, Inputs | None, Resolved]):
    command, scoring_command = "finetune", "predict"
    out_of_memory_hint = "lower --micro_batch_size or --max_seq_length"
    resolved_type = Resolved

    _problem: Problem  # Rank 0 sets this in `resolve`, and the other ranks in `build`.

    def inherit(self, settings: FinetuneSettings, parent: Parent) -> FinetuneSettings:
        paths = {flag: path for flag in _FILE_FLAGS for path in parent.manifest.digests(flag)}
        return parent.manifest.inherit(settings, paths)

    def find_inputs(self, request: RunRequest[FinetuneSettings]) -> Inputs | None:
        """A branch is read later, since its checkpoint may yet turn out to be damaged."""
        settings = request.settings
        warn_of_unused_run_flags(settings, request.user_settings, request.context.device.type)
        warn_of_unused_exchange_flags(settings, request.user_settings, request.context.nranks)
        if settings.resume_from:
            return None
        request.settings = settings = _at_recorded_commit(settings, request.run)
        base = BaseModel.find(settings, None)
        _check_fit(base, settings.max_seq_length or 0)
        is_under_way = request.run.manifest_file.exists()
        return Inputs(base, None if is_under_way else read_problem(settings, base))

    def fingerprint(self, settings: FinetuneSettings, inputs: Inputs | None) -> dict[str, Digests]:
        paths: dict[str, Path | None] = {flag: getattr(settings, flag) for flag in _FILE_FLAGS}
        digests = {
            flag: {str(path.resolve()): content_digest(path)} if path else {}
            for flag, path in paths.items()
        }
        if inputs:  # A branch never reads the model that its parent began with.
            digests["model"] = {settings.model: inputs.base.source.digest}
            vocabulary = _as_begun(inputs.base.vocabulary, settings)
            digests["vocab_file"] = {settings.vocab_file or settings.model: vocabulary.digest}
        return digests

    def resolve(self, request: RunRequest[FinetuneSettings], inputs: Inputs | None) -> Resolved:
        settings, manifest, parent = request.settings, request.manifest, request.parent
        digests = self.fingerprint(settings, inputs)
        if manifest:
            record_paths(request.run, {flag: digests[flag] for flag in _FILE_FLAGS})
        problem = inputs.problem if inputs else None
        if not problem:
            name = parent.manifest.settings["problem"] if parent else settings.problem
            base = BaseModel.find(settings, request.checkpoint)
            problem = read_problem(settings.replace(problem=name), base)
        length = given_or_recorded(request, "max_seq_length") or problem.default_length()
        _check_fit(problem.base, length)
        announce_slower_path(problem.base.config, settings)
        problem.tokenize(length)
        self._problem, epochs = problem, choose_epochs(request, problem)
        has_new_data = _branch(request, parent.manifest, digests) if parent else False
        if manifest and (manifest.parent or settings.max_minutes):
            choices = Choices(**manifest.choices)
        else:
            # Any other run's length follows from its settings, and older manifests do not hold it.
            choices = choose(request, problem, epochs, has_new_data)
        inferred = {"problem": problem.name, "max_seq_length": length, "max_epochs": epochs}
        inferred["dropout"] = problem.base.config.hidden_dropout_prob
        return Resolved(choices=choices, data=digests, inferred=inferred)

    def build(self, config: Config, context: ParallelContext) -> tuple[FinetuneTask, DenseUpdater]:
        settings = config.settings.replace(**config.resolved.inferred)
        choices, device = config.resolved.choices, context.device
        length = config.resolved.inferred["max_seq_length"]

        def load() -> TunedModel:
            if context.rank > 0:
                with warnings_muted():  # Rank 0 has given them.
                    base = BaseModel.find(settings, config.checkpoint)
                    # Without a checkpoint to tell the problem, it is inferred as on rank 0.
                    asked = settings if config.checkpoint else config.settings
                    self._problem = read_problem(asked, base)
                    self._problem.tokenize(length)
            return _load_model(self._problem, config.checkpoint)

        model = context.comm.run_and_sync(load)
        assert model
        encoder, problem = model.encoder, self._problem
        sequences = choices.global_batch_size * problem.sequences_per_example
        execution = Execution(
            device=device,
            precision=hardware.choose_precision(settings.precision, device),
            micro_batch_size=settings.micro_batch_size
            or fitting_micro_batch_size(encoder.config, settings, context),
            compile=hardware.should_compile(settings.compile, device, pays_off=False),
            # On a CPU, a thread that collates would stall the step's many small operators.
            prefetch=0 if device.type == "cpu" else Execution.prefetch,
        ).for_run(encoder.config, settings, context.nranks, sequences)
        encoder.recompute_activations = settings.gradient_checkpointing
        execution.compile_model(model.train())
        task = FinetuneTask(
            model=model,
            parallel=parallelize(
                model, list(encoder.layers), settings, context, execution.precision
            ),
            comm=context.comm,
            context=context,
            problem=problem,
            sampler=FixedSizeSampler(choices.global_batch_size),
            execution=execution,
            max_seq_length=length,
            target_metric=problem.target_metric,
            starts_trained=model.starts_trained and not settings.random_weights,
            evaluation_batches=problem.evaluation_size / choices.global_batch_size,
        )
        logger.info(
            f"{problem.describe()}; {choices.expected_steps:,} steps of "
            f"{choices.global_batch_size}, AdamW at {choices.learning_rate:g}; "
            f"{execution.precision} on {describe_ranks(context, settings.sharding)}."
        )
        adamw = OptimizerSettings(
            optimizer="adamw", adam_beta2=0.999, weight_decay=settings.weight_decay
        )
        table = encoder.embeddings.words
        scales = dict.fromkeys(model.head_weights().values(), model.output_scale)
        scales[table.weight] = model.table_scale
        roles = {
            each: ParameterRole(scale=scales.get(each, 1.0))
            for each in model.parameters()
            if each.requires_grad
        }
        optimizers = make_optimizers(roles, adamw, execution.precision)
        options: dict[str, Any] = {
            "max_grad_norm": adamw.max_grad_norm,
            "scale_loss": execution.precision == "fp16",
            "parallel": task.parallel,
        }
        if SparseGradientUpdater.suits(context, compiles=execution.compile):
            return task, SparseGradientUpdater(model, optimizers, table, **options)
        return task, updater_class(device)(model, optimizers, **options)

    def lr_scheduler(self, config: Config, task: object, budget: StepBudget) -> LRScheduler:
        choices = config.resolved.choices
        return Trapezoid(
            choices.learning_rate, budget, 1 - WARMUP_SHARE, warmup_from=choices.warmup_from
        )

    def export(
        self, config: Config, task: FinetuneTask, step: int, metrics: Mapping[str, float]
    ) -> None:
        checkpoint, problem = config.run.checkpoint(step), task.problem
        weights = StoredTensors(checkpoint / WEIGHTS)
        task.model.export(config.run.model, weights, problem.base.vocabulary, task.max_seq_length)
        evaluation = task.last_evaluation
        if not evaluation or evaluation.metrics != metrics:  # An earlier checkpoint was the best.
            model = _load_model(problem, checkpoint).to(task.execution.device)
            evaluation = problem.evaluate(Inference(model, task.execution))
        content = {"format_version": FORMAT_VERSION, "problem": problem.name, **evaluation.details}
        write_json(config.run.evaluation_file, content)


def _at_recorded_commit(settings: FinetuneSettings, run: RunFolder) -> FinetuneSettings:
    """A run under way keeps the model that it began with, although the hub's may have moved on."""
    manifest = run.read_manifest() if run.newest_checkpoint() else None
    if not manifest or manifest.get("settings", {}).get("model") != settings.model:
        return settings
    commit = manifest.get("hub_commits", {}).get("model")
    return settings.replace(model=pinned(settings.model, commit))


def _check_fit(base: BaseModel, length: int) -> None:
    check_fit(base.config, base.vocabulary, length, base.source.config_path)


def _load_model(problem: Problem, checkpoint: Path | None) -> TunedModel:
    settings = problem.settings
    generator = torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
    encoder = problem.base.load_encoder(generator)
    if settings.random_weights:
        encoder.initialize(generator)
    model = problem.model(encoder, generator)
    if checkpoint:
        stored = StoredTensors(checkpoint / WEIGHTS)
        for name, weight in model.weights().items():
            weight.detach().copy_(stored[name])
    return model


def _branch(
    request: RunRequest[FinetuneSettings], parent: Manifest, digests: Mapping[str, Digests]
) -> bool:
    """Set the cursor of a branch, and tell whether it trains on other data than its parent."""
    state = request.state
    changes = parent.changed_files({"train_file": digests["train_file"]})
    if changes and "train_file" not in request.user_settings.given:
        cause = "is not the file that the run to go on from was trained on; give --train_file"
        raise UserError(cause, request.settings.train_file)
    if changes:
        state.cursor = Cursor()
    elif parent.settings["seed"] != request.settings.seed and state.cursor.position:
        state.cursor = state.cursor.at_epoch(state.cursor.epoch + 1)
    return bool(changes)


def _as_begun(vocabulary: Vocabulary, settings: FinetuneSettings) -> Vocabulary:
    """A run goes on with its checkpoint's tokenizer, which an earlier release may have built
    otherwise from the same files. One with other entries is left for the resume to refuse."""
    with suppress(UserError):  # A damaged checkpoint is dealt with later.
        checkpoints = checkpoint_folders(settings.output_dir)
        saved = vocabulary_of_model(checkpoints[-1]) if checkpoints else None
        if saved and extends(vocabulary, saved):
            return saved
    return vocabulary
