"""Fine-tuning as a job of the trainer: from an encoder and labelled text to a classifier."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from forerun.console.messages import warnings_muted
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.labelled import LabelledExamples
from forerun.data.batching.sampling import Cursor, FixedSizeSampler
from forerun.data.corpus.prepare import given_vocabulary
from forerun.data.labelled import read_labelled
from forerun.distributed.context import ParallelContext
from forerun.distributed.parallelize import parallelize
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.models.classifier import Classifier
from forerun.models.pretrained import CONFIG, Pretrained, check_fit
from forerun.models.tensor_files import StoredTensors
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import OptimizerSettings
from forerun.settings.unused_flags import warn_of_unused_exchange_flags, warn_of_unused_run_flags
from forerun.tasks.execution import Execution, fitting_micro_batch_size
from forerun.tasks.finetune.sequence import Classification, Dataset
from forerun.training import hardware
from forerun.training.checkpoint.manager import WEIGHTS
from forerun.training.job import JobSpec, RunConfig, RunRequest
from forerun.training.manifest import Choices, Digests, Manifest, Parent, Resolved
from forerun.training.optim.lr_scheduler import WARMUP_SHARE, LRScheduler, Trapezoid
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.step_budget import StepBudget, choose_budget
from forerun.training.optim.updater import DenseUpdater, updater_class
from forerun.training.ranks import describe_ranks
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_FILE_FLAGS = "train_file", "eval_file"

Config = RunConfig[FinetuneSettings, Resolved]


class LabelledInputs:
    """The labelled files and the model to start from, read and checked against each other."""

    def __init__(self, settings: FinetuneSettings, parent_checkpoint: Path | None) -> None:
        """A branch takes its model, vocabulary and classes from `parent_checkpoint`."""
        self.settings = settings
        training = read_labelled(settings.train_file, settings)
        evaluation = read_labelled(settings.eval_file, settings)
        if len(training.texts[0]) != len(evaluation.texts[0]):
            raise UserError(
                "one of it and the training file has pairs, and one not", evaluation.path
            )
        if parent_checkpoint:
            self.classes = _saved_classes(parent_checkpoint)
            self.source = Pretrained(parent_checkpoint)
            vocabulary = self.source.vocabulary()
        else:
            self.classes = training.classes(settings.problem)
            self.source = Pretrained(settings.model, settings.bert_config_file)
            vocabulary = given_vocabulary(settings.model, settings)
        if vocabulary is None:
            raise UserError("has no vocabulary beside it; give --vocab_file", settings.model)
        self.vocabulary, self.config = vocabulary, self.source.config.with_dropout(settings.dropout)
        check_fit(self.config, vocabulary, settings.max_seq_length, self.source.config_path)
        self._files = training, evaluation
        self._targets = [torch.tensor(file.targets(self.classes)) for file in self._files]

    def tokenize(self, settings: FinetuneSettings) -> list[Dataset]:
        """Return the training set and the evaluation set."""
        return [
            Dataset(
                LabelledExamples(
                    file.texts,
                    self.vocabulary,
                    settings.max_seq_length,
                    settings.seed,
                    has_segments=self.config.has_segments,
                ),
                targets.long() if self.classes else targets.float(),
            )
            for file, targets in zip(self._files, self._targets, strict=True)
        ]


class FinetuneJob(JobSpec[FinetuneSettings, LabelledInputs | None, Resolved]):
    command, scoring_command = "finetune", "eval"
    out_of_memory_hint = "lower --micro_batch_size or --max_seq_length"
    resolved_type = Resolved

    # Rank 0 sets these in `resolve`, and the other ranks in `build`.
    _inputs: LabelledInputs
    _datasets: list[Dataset]

    def inherit(self, settings: FinetuneSettings, parent: Parent) -> FinetuneSettings:
        paths = {flag: next(iter(parent.manifest.digests(flag))) for flag in _FILE_FLAGS}
        return parent.manifest.inherit(settings, paths)

    def find_inputs(self, request: RunRequest[FinetuneSettings]) -> LabelledInputs | None:
        """A branch is read later, since its checkpoint may yet turn out to be damaged."""
        settings = request.settings
        warn_of_unused_run_flags(settings, request.user_settings, request.context.device.type)
        warn_of_unused_exchange_flags(settings, request.user_settings, request.context.nranks)
        return None if settings.resume_from else LabelledInputs(settings, None)

    def fingerprint(
        self, settings: FinetuneSettings, inputs: LabelledInputs | None
    ) -> dict[str, Digests]:
        paths: dict[str, Path] = {flag: getattr(settings, flag) for flag in _FILE_FLAGS}
        digests = {flag: {str(path.resolve()): file_digest(path)} for flag, path in paths.items()}
        if inputs:  # A branch never reads the model that its parent began with.
            digests["model"] = {settings.model: inputs.source.digest}
            digests["vocab_file"] = {
                settings.vocab_file or settings.model: inputs.vocabulary.digest
            }
        return digests

    def resolve(
        self, request: RunRequest[FinetuneSettings], inputs: LabelledInputs | None
    ) -> Resolved:
        settings, manifest, parent = request.settings, request.manifest, request.parent
        digests = self.fingerprint(settings, inputs)
        if not inputs or inputs.settings != settings:  # The run may have recorded other defaults.
            inputs = LabelledInputs(settings, request.checkpoint if settings.resume_from else None)
        self._inputs, self._datasets = inputs, inputs.tokenize(settings)
        has_new_data = _branch(request, parent.manifest, digests) if parent else False
        if manifest and (manifest.parent or settings.max_minutes):
            choices = Choices(**manifest.choices)
        else:
            # Any other run's length follows from its settings, and older manifests do not hold it.
            choices = self._choose(request, has_new_data)
            if manifest:
                choices = replace(choices, learning_rate=manifest.choices["learning_rate"])
        return Resolved(choices=choices, data=digests)

    def _choose(self, request: RunRequest[FinetuneSettings], has_new_data: bool) -> Choices:
        settings, context, config = request.settings, request.context, self._inputs.config
        examples = self._datasets[0].examples
        start = request.state if request.parent else TrainingState()
        batch_size = min(settings.global_batch_size, examples.count(0))
        steps = FixedSizeSampler(batch_size).steps_until(
            examples, start.cursor, settings.max_epochs
        )
        length = round(examples.lengths(0, np.arange(examples.count(0))).mean())
        step_flops = batch_size * length * config.training_flops_per_token(length, 0)
        flops_per_second = context.nranks * hardware.rough_flops_per_second(context.device)
        max_minutes = settings.max_minutes
        if max_minutes and has_new_data:  # On new data, minutes count anew as epochs do.
            max_minutes += start.seconds / 60
        warmup_from = request.parent.warmup_from(start.step) if request.parent else 0
        max_steps, step_seconds = start.step + steps, step_flops / flops_per_second
        budget = choose_budget(start.step, start.seconds, max_steps, max_minutes, step_seconds)
        if has_new_data or warmup_from:
            # The schedule starts over, or the branch would get only the tail of the decay.
            first = start.step if has_new_data else warmup_from
            budget = replace(budget, first_step=first, first_progress=0.0, warmup_from=first)
        # BERT-base is usually fine-tuned at 3e-5, and narrower models need much more.
        learning_rate = float(f"{3e-5 * (768 / config.hidden_size) ** 1.25:.1g}")
        return Choices(
            global_batch_size=batch_size,
            learning_rate=settings.learning_rate or learning_rate,
            **asdict(budget),
        )

    def build(
        self, config: Config, context: ParallelContext
    ) -> tuple[Classification, DenseUpdater]:
        settings, choices, device = config.settings, config.resolved.choices, context.device

        def load() -> Classifier:
            if context.rank > 0:
                self._inputs = LabelledInputs(
                    settings, config.checkpoint if settings.resume_from else None
                )
                self._datasets = self._inputs.tokenize(settings)
            return _load_classifier(self._inputs, settings, config.checkpoint)

        model = context.comm.run_and_sync(load)
        assert model
        encoder, (training, evaluation) = model.encoder, self._datasets
        execution = Execution(
            device=device,
            precision=hardware.choose_precision(settings.precision, device),
            micro_batch_size=settings.micro_batch_size
            or fitting_micro_batch_size(encoder.config, settings, context),
            compile=hardware.should_compile(settings.compile, device, pays_off=False),
        ).for_run(encoder.config, settings, context.nranks, choices.global_batch_size)
        encoder.recompute_activations = settings.gradient_checkpointing
        execution.compile_model(model.train())
        task = Classification(
            model=model,
            parallel=parallelize(
                model, list(encoder.layers), settings, context, execution.precision
            ),
            comm=context.comm,
            training=training,
            evaluation=evaluation,
            sampler=FixedSizeSampler(choices.global_batch_size),
            execution=execution,
            vocabulary=self._inputs.vocabulary,
            max_seq_length=settings.max_seq_length,
            target_metric="accuracy" if model.classes else "pearson",
            evaluation_batches=len(evaluation.targets) / choices.global_batch_size,
        )
        problem = f"{len(model.classes)} classes" if model.classes else "a regression"
        logger.info(
            f"{len(training.targets):,} examples, {problem}; {choices.expected_steps:,} steps of "
            f"{choices.global_batch_size}, AdamW at {choices.learning_rate:g}; "
            f"{execution.precision} on {describe_ranks(context, settings.sharding)}."
        )
        adamw = OptimizerSettings(
            optimizer="adamw", adam_beta2=0.999, weight_decay=settings.weight_decay
        )
        roles = {each: ParameterRole() for each in model.parameters() if each.requires_grad}
        return task, updater_class(device)(
            model,
            make_optimizers(roles, adamw, execution.precision),
            max_grad_norm=adamw.max_grad_norm,
            scale_loss=execution.precision == "fp16",
            parallel=task.parallel,
        )

    def lr_scheduler(self, config: Config, task: object, budget: StepBudget) -> LRScheduler:
        choices = config.resolved.choices
        return Trapezoid(
            choices.learning_rate, budget, 1 - WARMUP_SHARE, warmup_from=choices.warmup_from
        )

    def export(
        self, config: Config, task: Classification, step: int, metrics: Mapping[str, float]
    ) -> None:
        weights = StoredTensors(config.run.checkpoint(step) / WEIGHTS)
        task.model.export(config.run.model, weights, task.vocabulary, task.max_seq_length)


def _load_classifier(
    inputs: LabelledInputs, settings: FinetuneSettings, checkpoint: Path | None
) -> Classifier:
    generator = torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
    with warnings_muted():  # It is normal here that some heads are dropped and others are new.
        encoder = inputs.source.load(inputs.config, new_heads=generator, all_heads=True)
    if settings.random_weights:
        encoder.initialize(generator)
    model = Classifier(encoder, inputs.classes, generator)
    if checkpoint:
        stored = StoredTensors(checkpoint / WEIGHTS)
        for name, weight in model.weights().items():
            weight.detach().copy_(stored[name])
    return model


def _saved_classes(checkpoint: Path) -> list[str] | None:
    config = read_json(checkpoint / CONFIG, limit=1 << 24)
    return None if config["problem_type"] == "regression" else list(config["id2label"].values())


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
