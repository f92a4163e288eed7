"""An encoder and labelled text to a classifier."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch

from forerun.commands.concluding import conclude
from forerun.commands.joining import on_every_rank
from forerun.commands.watching import Watch
from forerun.console.messages import warnings_muted
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.labelled import LabelledExamples
from forerun.data.batching.sampling import Cursor, FixedSizeSampler
from forerun.data.corpus.prepare import check_same_ids
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary
from forerun.data.labelled import read_labelled
from forerun.distributed.context import ParallelContext
from forerun.distributed.file_sync import copy_entries
from forerun.distributed.parallelize import DDP, SingleDevice
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.models.classifier import Classifier
from forerun.models.pretrained import Pretrained, check_fit
from forerun.models.tensor_files import StoredTensors
from forerun.settings.base import names_in
from forerun.settings.cluster import ClusterSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import DeviceSettings, OptimizerSettings
from forerun.settings.unused_flags import report_for_run
from forerun.tasks.execution import Execution
from forerun.tasks.finetune.sequence import Classification, Dataset
from forerun.tasks.memory import micro_batch_rows
from forerun.training import hardware
from forerun.training import manifest as records
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.checkpoint.replication import RunStorage, log_replication, open_run_dir
from forerun.training.loop import Loop
from forerun.training.optim.lr_scheduler import WARMUP_SHARE, Trapezoid
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.step_budget import Fit, StepBudget
from forerun.training.optim.updater import DenseUpdater
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

_FILES = "train_file", "eval_file"
_FREE = {*_FILES, "model", "vocab_file", *names_in(ClusterSettings, DeviceSettings)}
_OPTIMIZER = OptimizerSettings(optimizer="adamw", adam_beta2=0.999, weight_decay=0.01)


class _Material(NamedTuple):
    model: Classifier
    vocabulary: Vocabulary
    training: Dataset
    evaluation: Dataset


def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Train, evaluate and export a classifier; or go on with the run that is in `output_dir`.
    Every node reads the model and the two files. Returns the content of `summary.json`."""
    work, way = partial(_train, settings), "lower --global_batch_size or --max_seq_length"
    return on_every_rank("finetune", settings, work, for_less_memory=way)


def _train(settings: FinetuneSettings, context: ParallelContext) -> dict[str, Any]:
    comm, folder = context.comm, RunFolder(settings.output_dir)
    report_for_run(settings, settings, context.device.type)
    recorded = comm.broadcast_from_rank0(lambda: _with_recorded_defaults(settings, folder).given)
    settings = settings.replace(**{k: v for k, v in recorded.items() if k not in settings.given})
    material = comm.run_and_sync(lambda: _read(settings))
    assert material
    with open_run_dir(settings.output_dir, comm) as storage, Watch(settings, context) as watch:
        run = storage.run
        record = comm.broadcast_from_rank0(lambda: _record(settings, material, run, context))
        if summary := comm.broadcast_from_rank0(
            lambda: run.is_finished and read_json(run.summary_file)
        ):
            logger.info("This run is finished.")
            return dict(summary)
        log_replication(storage, comm)
        copy_entries(comm, run.path, [run.record_file.name])
        loop = _assemble(settings, record["choices"]["learning_rate"], material, storage, context)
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

    source = Pretrained(settings.model, settings.bert_config_file)
    vocabulary = source.vocabulary(settings.do_lower_case)
    if settings.vocab_file:
        vocabulary = load_vocabulary(settings.vocab_file, settings.do_lower_case)
        check_same_ids(vocabulary, settings.vocab_file, settings.model)
    if vocabulary is None:
        raise UserError("has no vocabulary beside it; give --vocab_file", settings.model)
    config = source.config.with_dropout(settings.dropout)
    check_fit(config, vocabulary, settings.max_seq_length, source.config_path)
    generator = torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
    with warnings_muted():  # heads come and go here, as a matter of course
        encoder = source.load(config, new_heads=generator, all_heads=True)
    if settings.random_weights:
        encoder.initialize(generator)
    how = vocabulary, settings.max_seq_length, settings.seed
    examples = (
        LabelledExamples(each.texts, *how, has_segments=config.has_segments)
        for each in (training, evaluation)
    )
    datasets = map(Dataset, examples, targets)
    return _Material(Classifier(encoder, classes, generator), vocabulary, *datasets)


def _free(settings: FinetuneSettings) -> set[str]:
    return _FREE | records.free_run_settings(settings)


def _with_recorded_defaults(settings: FinetuneSettings, run: RunFolder) -> FinetuneSettings:
    record = records.read_record(run, "finetune")
    if not (record and run.newest_checkpoint()):
        return settings
    free = _free(settings) | {*record["given"]}
    return records.with_recorded_defaults(record, settings, records.plain_values(settings), free)


def _record(
    settings: FinetuneSettings, material: _Material, run: RunFolder, context: ParallelContext
) -> dict[str, Any]:
    """That of the run in the folder, if this command is that run; or else a new one."""
    values = records.plain_values(settings)
    data = {name: {values[name]: file_digest(getattr(settings, name))} for name in _FILES}
    data["model"] = {settings.model: Pretrained(settings.model, settings.bert_config_file).digest}
    data["vocab_file"] = {settings.vocab_file or settings.model: material.vocabulary.digest}
    if record := records.read_record(run, "finetune"):
        changes = records.changed_flags(record, values, settings.given, _free(settings))
        for name in data:
            changes += records.changed_files(name, record["data"][name], data[name])
        if records.goes_on(run, changes):
            return record
    width = material.model.encoder.config.hidden_size
    rate = settings.learning_rate or float(f"{3e-5 * (768 / width) ** 1.25:.1g}")
    record = {"command": "finetune", "settings": values, "given": sorted(settings.given)}
    record |= {"choices": {"learning_rate": rate}, "data": data}
    run.write_record(record | records.circumstances(settings, context))
    return record


def _assemble(
    settings: FinetuneSettings,
    rate: float,
    material: _Material,
    storage: RunStorage,
    context: ParallelContext,
) -> Loop:
    (model, vocabulary, training, evaluation), device = material, context.device
    config, length = model.encoder.config, settings.max_seq_length
    hardware.tune_process(device, deterministic=settings.deterministic)
    precision = hardware.choose_precision(settings.precision, device)
    rows = micro_batch_rows(config, length, device, recompute=False)
    checkpoint = storage.run.newest_checkpoint()
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint)
        stored = StoredTensors(checkpoint / checkpoints.WEIGHTS)
        for name, weight in model.weights().items():
            weight.detach().copy_(stored[name])
    model.to(device).train()
    task = Classification(
        model=model,
        parallel=DDP(model, context, bucket_megabytes=25)
        if context.nranks > 1
        else SingleDevice(model),
        comm=context.comm,
        training=training,
        evaluation=evaluation,
        sampler=FixedSizeSampler(min(settings.global_batch_size, len(training.targets))),
        execution=Execution(device=device, precision=precision, micro_batch_rows=rows),
        describe=partial(model.describe, vocabulary=vocabulary, length=length),
    )
    roles = {each: ParameterRole() for each in model.parameters() if each.requires_grad}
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
    logger.info(
        "%s examples, %s; %s steps of %d, AdamW at %g; %s on %s.",
        f"{len(training.targets):,}",
        f"{len(model.classes)} classes" if model.classes else "a regression",
        *(f"{steps:,}", task.sampler.size, rate, precision, device.type),
    )
    budget = StepBudget([Fit(0, 0.0, steps)])
    schedule = Trapezoid(rate, budget, decay_share=1 - WARMUP_SHARE)
    state = checkpoints.read_state(checkpoint) if checkpoint else TrainingState()
    return Loop(task, updater, schedule, budget, storage, state, settings, context)


def _export(material: _Material, run: RunFolder, length: int, step: int, metrics: object) -> None:
    weights = StoredTensors(run.checkpoint(step) / checkpoints.WEIGHTS)
    material.model.export(run.model, weights, material.vocabulary, length)
