"""An encoder and labelled text to a classifier."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch

from forerun.batching.keys import Purpose, make_key
from forerun.batching.labelled import LabelledExamples
from forerun.batching.packing import ByCount, Cursor
from forerun.console.messages import show_messages, warnings_muted
from forerun.corpus.labelled import read_labelled
from forerun.corpus.vocabulary import Vocabulary, load_vocabulary
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.models.classifier import Classifier
from forerun.models.initialization import initialize
from forerun.models.pretrained import Pretrained, check_fit
from forerun.models.tensor_files import StoredTensors
from forerun.parallel.context import ParallelContext
from forerun.parallel.data_parallel import Alone, Replicated
from forerun.parallel.disks import copy_entries
from forerun.settings.base import declarations
from forerun.settings.cluster import ClusterSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import DeviceSettings, OptimizerSettings
from forerun.tasks.classification import Classification, Dataset
from forerun.tasks.execution import Execution
from forerun.training import checkpoints, hardware
from forerun.training.horizon import Fit, Horizon
from forerun.training.keeping import Keeping, kept
from forerun.training.learning_rate import WARMUP_SHARE, Trapezoid
from forerun.training.loop import Loop
from forerun.training.optimizers import Role, make_optimizers
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState
from forerun.training.updater import DenseUpdater
from forerun.workflows import records
from forerun.workflows.choices import micro_batch_rows
from forerun.workflows.concluding import conclude
from forerun.workflows.joining import joined
from forerun.workflows.launch import in_workers
from forerun.workflows.watching import Watch

logger = logging.getLogger(__name__)

_FILES = "train_file", "eval_file"
_FREE = {*_FILES, *declarations(ClusterSettings), *declarations(DeviceSettings)}
_OPTIMIZER = OptimizerSettings(optimizer="adamw", adam_beta2=0.999, weight_decay=0.01)


class _Material(NamedTuple):
    model: Classifier
    vocabulary: Vocabulary
    training: Dataset
    evaluation: Dataset


def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Train, evaluate and export a classifier; or go on with the run that is in `output_dir`.
    Every node reads the model and the two files. Returns the content of `summary.json`."""
    show_messages()
    gpus = hardware.gpus_to_use(settings.device, settings.device_ids)
    if summary := in_workers("finetune", settings, len(gpus) or 1, gpus):
        return summary
    open_device = partial(hardware.choose_device, settings.device, settings.device_ids)
    with (
        joined(settings, open_device, nrings=1) as context,
        torch.random.fork_rng(devices=[]),
        hardware.failures_explained("lower --global_batch_size or --max_seq_length"),
    ):
        team = context.team
        material = team.together(lambda: _read(settings))
        assert material
        with kept(settings.output_dir, team) as keeping, Watch(settings, context) as watch:
            run = keeping.run
            if summary := team.from_first(lambda: _check_or_record(settings, run, context)):
                logger.info("This run is finished.")
                return dict(summary)
            copy_entries(team, run.path, [run.record_file.name])
            loop = _assemble(settings, material, keeping, context)
            export = partial(_export, material, run, settings.max_seq_length)
            metrics = watch.train(loop)
            return conclude(loop, metrics, export, **watch.findings)


def _read(settings: FinetuneSettings) -> _Material:
    training, evaluation = (read_labelled(getattr(settings, name), settings) for name in _FILES)
    if len(training.texts[0]) != len(evaluation.texts[0]):
        raise UserError("one of it and the training file has pairs, and one not", evaluation.path)
    classes = training.classes(settings.problem)
    kind = torch.int64 if classes else torch.float32
    targets = [torch.tensor(each.targets(classes), dtype=kind) for each in (training, evaluation)]

    source = Pretrained(settings.model)
    vocabulary = (
        load_vocabulary(settings.vocab_file) if settings.vocab_file else source.vocabulary()
    )
    if vocabulary is None:
        raise UserError("has no vocabulary beside it; give --vocab_file", settings.model)
    config = source.config.with_dropout(settings.dropout)
    check_fit(config, vocabulary, settings.max_seq_length, source.config_path)
    generator = torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
    with warnings_muted():  # heads come and go here, as a matter of course
        encoder = source.load(config, new_heads=generator, for_pairs=config.reach is None)
    if settings.random_weights:
        initialize(encoder, generator)
    how = vocabulary, settings.max_seq_length, settings.seed
    examples = (
        LabelledExamples(each.texts, *how, has_segments=config.has_segments)
        for each in (training, evaluation)
    )
    datasets = map(Dataset, examples, targets)
    return _Material(Classifier(encoder, classes, generator), vocabulary, *datasets)


def _check_or_record(
    settings: FinetuneSettings, run: RunFolder, context: ParallelContext
) -> dict[str, Any] | None:
    """The summary, if the folder holds this very run and it is finished."""
    values = records.plain_values(settings)
    data = {name: {values[name]: file_digest(getattr(settings, name))} for name in _FILES}
    if record := records.read_record(run, "finetune"):
        free = _FREE | records.free_run_settings(settings)
        changes = records.changed_flags(record, values, values, free)
        for name in _FILES:
            changes += records.changed_files(name, record["data"][name], data[name])
        if records.goes_on(run, changes):
            is_finished = run.summary_file.exists() and run.model.exists()
            return read_json(run.summary_file) if is_finished else None
    about = {"command": "finetune", "settings": values, "given": sorted(settings.given)}
    run.write_record(about | {"data": data} | records.circumstances(settings, context))
    return None


def _assemble(
    settings: FinetuneSettings, material: _Material, keeping: Keeping, context: ParallelContext
) -> Loop:
    (model, vocabulary, training, evaluation), device = material, context.device
    config, length = model.encoder.config, settings.max_seq_length
    hardware.tune_process(device)
    precision = hardware.choose_precision(settings.precision, device)
    rows = micro_batch_rows(config, length, device, recompute=False)
    checkpoint = keeping.run.newest_checkpoint()
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint)
        stored = StoredTensors(checkpoint / checkpoints.WEIGHTS)
        for name, weight in model.weights().items():
            weight.detach().copy_(stored[name])
    model.to(device).train()
    task = Classification(
        model=model,
        parallel=Replicated(model, context, bucket_megabytes=25)
        if context.nranks > 1
        else Alone(model),
        team=context.team,
        training=training,
        evaluation=evaluation,
        sampler=ByCount(min(settings.global_batch_size, len(training.targets))),
        execution=Execution(device=device, precision=precision, micro_batch_rows=rows),
        describe=partial(model.describe, vocabulary=vocabulary, length=length),
    )
    roles = {each: Role() for each in model.parameters() if each.requires_grad}
    updater = DenseUpdater(
        model,
        make_optimizers(roles, _OPTIMIZER, precision),
        max_grad_norm=_OPTIMIZER.max_grad_norm,
        scale_loss=precision == "fp16",
        parallel=task.parallel,
    )
    if checkpoint:
        checkpoints.restore_optimizer(checkpoint, updater)
    steps = task.sampler.steps_until(training.examples, Cursor(), settings.max_epochs)
    rate = settings.learning_rate or float(f"{3e-5 * (768 / config.hidden_size) ** 1.25:.1g}")
    logger.info(
        "%s examples, %s; %s steps of %d, AdamW at %g; %s on %s.",
        f"{len(training.targets):,}",
        f"{len(model.classes)} classes" if model.classes else "a regression",
        *(f"{steps:,}", task.sampler.size, rate, precision, device.type),
    )
    horizon = Horizon([Fit(0, 0.0, steps)])
    schedule = Trapezoid(rate, horizon, decay_share=1 - WARMUP_SHARE)
    state = checkpoints.read_state(checkpoint) if checkpoint else TrainingState()
    return Loop(task, updater, schedule, horizon, keeping, state, settings, context)


def _export(material: _Material, run: RunFolder, length: int, step: int, metrics: object) -> None:
    weights = StoredTensors(run.checkpoint(step) / checkpoints.WEIGHTS)
    material.model.export(run.model, weights, material.vocabulary, length)
