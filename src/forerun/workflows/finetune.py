"""An encoder and labelled text to a classifier."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch

from forerun.batching.keys import Purpose, make_key
from forerun.batching.labelled import LabelledExamples
from forerun.batching.sampling import ByCount, Cursor
from forerun.console.messages import warnings_muted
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
from forerun.settings.base import names_in
from forerun.settings.cluster import ClusterSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.settings.training import DeviceSettings, OptimizerSettings
from forerun.tasks.classification import Classification, Dataset
from forerun.tasks.execution import Execution
from forerun.training import checkpoints, hardware
from forerun.training.horizon import Fit, Horizon
from forerun.training.keeping import Keeping, kept, tell_of_safety
from forerun.training.learning_rate import WARMUP_SHARE, Trapezoid
from forerun.training.loop import Loop
from forerun.training.optimizers import Role, make_optimizers
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState
from forerun.training.updater import DenseUpdater
from forerun.workflows import records
from forerun.workflows.concluding import conclude
from forerun.workflows.joining import on_every_rank
from forerun.workflows.memory import micro_batch_rows
from forerun.workflows.unused_flags import report_for_run
from forerun.workflows.vocabularies import check_same_ids
from forerun.workflows.watching import Watch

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
    team, folder = context.team, RunFolder(settings.output_dir)
    report_for_run(settings, settings, context.device.type)
    recorded = team.from_first(lambda: _with_recorded_defaults(settings, folder).given)
    settings = settings.replace(**{k: v for k, v in recorded.items() if k not in settings.given})
    material = team.together(lambda: _read(settings))
    assert material
    with kept(settings.output_dir, team) as keeping, Watch(settings, context) as watch:
        run = keeping.run
        record = team.from_first(lambda: _record(settings, material, run, context))
        if summary := team.from_first(lambda: run.is_finished and read_json(run.summary_file)):
            logger.info("This run is finished.")
            return dict(summary)
        tell_of_safety(keeping, team)
        copy_entries(team, run.path, [run.record_file.name])
        loop = _assemble(settings, record["choices"]["learning_rate"], material, keeping, context)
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
    keeping: Keeping,
    context: ParallelContext,
) -> Loop:
    (model, vocabulary, training, evaluation), device = material, context.device
    config, length = model.encoder.config, settings.max_seq_length
    hardware.tune_process(device, deterministic=settings.deterministic)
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
