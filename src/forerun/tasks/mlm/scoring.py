"""Scoring a saved model on masked tokens, for `eval` and for `train` without training."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from forerun.data.corpus.prepare import given_vocabulary, requested_vocabulary
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import write_text
from forerun.files.errors import UserError
from forerun.models.pretrained import Pretrained, check_fit
from forerun.settings.base import declarations
from forerun.settings.commands import TrainSettings
from forerun.settings.corpus import ReadingSettings
from forerun.tasks.execution import max_micro_batch_size
from forerun.tasks.mlm.choices import make_execution
from forerun.tasks.mlm.dataset import check_records_fit, load_evaluation, load_training_data
from forerun.tasks.mlm.evaluation import Evaluation, evaluate
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.resume import recorded_data
from forerun.training import hardware
from forerun.training.checkpoint.manager import read_state
from forerun.training.job import RunRequest
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_DEFAULT_LENGTH = 128


def evaluate_run(request: RunRequest[TrainSettings], inputs: Inputs) -> dict[str, Any]:
    """Score the run's newest checkpoint, or else the initial model, for `train --do_eval` alone."""
    settings, run = _with_recorded_reading(request, inputs), request.run
    if checkpoint := request.checkpoint:
        source, step = Pretrained(checkpoint), read_state(checkpoint).step
        vocabulary = source.vocabulary() or given_vocabulary(settings.init_checkpoint, settings)
    elif settings.init_checkpoint:
        source, step = Pretrained(settings.init_checkpoint, settings.bert_config_file), 0
        vocabulary = given_vocabulary(settings.init_checkpoint, settings)
    else:
        cause = "holds no checkpoint to evaluate, and there is no --init_checkpoint"
        raise UserError(cause, run.path)
    logger.info("Recipe %s: evaluating %s, without training.", settings.recipe, source.files.name)
    device, recorded = request.context.device, recorded_data(request)
    metrics = score_model(source, vocabulary, settings, inputs, device, recorded)
    write_results(run, metrics, step, settings.recipe)
    return {**metrics, "step": step}


def write_results(run: RunFolder, metrics: Mapping[str, float], step: int, recipe: str) -> None:
    """Write `eval_results.txt` as the classic scripts do."""
    pairs = "sentence_order" if recipe == "albert" else "next_sentence"
    results = {
        name.replace("next_sentence", pairs): f"{value:.8g}" for name, value in metrics.items()
    }
    results.pop("unigram_loss", None)
    lines = sorted({**results, "global_step": step}.items())
    write_text(run.results_file, "".join(f"{name} = {value}\n" for name, value in lines))


def score_model(
    source: Pretrained,
    vocabulary: Vocabulary | None,
    settings: TrainSettings,
    inputs: Inputs,
    device: torch.device,
    recorded: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    config = source.config
    if "max_seq_length" not in settings.given and settings.recipe == "fast":
        default = min(_DEFAULT_LENGTH, config.max_length)
        settings = settings.replace(max_seq_length=source.trained_length or default)
    settings = inputs.with_record_length(settings)
    check_records_fit(inputs.evaluation, config)
    check_fit(config, vocabulary, settings.max_seq_length, source.config_path)
    model = source.load()

    can_score_pairs = model.pair_head is not None and model.pooler is not None
    with_pairs = can_score_pairs and (settings.has_pairs or bool(inputs.evaluation.record_paths))
    evaluation: Evaluation | None = None
    if inputs.evaluation.paths:
        evaluation = load_evaluation(inputs.evaluation, vocabulary, settings, with_pairs)
    elif inputs.training.paths or settings.data_dir:
        requested = vocabulary or requested_vocabulary(None, settings)
        if not with_pairs:
            settings = settings.replace(sentence_order_prediction=False, random_next_sentence=False)
        evaluation = load_training_data(inputs, requested, settings, recorded).evaluation
    if evaluation is None:
        raise UserError("there is nothing to evaluate on; give --eval_tfrecord_dir or --eval_files")

    precision = hardware.choose_precision(settings.precision, device)
    largest = max_micro_batch_size(config, settings.max_seq_length, device, recompute=True)
    size = min(settings.micro_batch_size or largest, settings.eval_batch_size or largest)
    execution = make_execution(settings, inputs, device, precision=precision, micro_batch_size=size)
    hardware.tune_process(device, deterministic=settings.deterministic)
    execution.place(model)
    return evaluate(model, evaluation, execution)


def _with_recorded_reading(request: RunRequest[TrainSettings], inputs: Inputs) -> TrainSettings:
    """To score a run on the text that it held out, read that text as the run did. Other flags
    would rebuild the run's token store."""
    settings, manifest = request.settings, request.manifest
    text = (inputs.training.mixture or inputs.training).sources
    if not manifest or inputs.evaluation.paths or not text:
        return settings
    if changes := manifest.changed_files({"input_files": inputs.training.digests()}):
        cause = f"was trained on other text ({changes[0]}); give the text to score as --eval_files"
        raise UserError(cause, request.run.path)
    flags = [name for name, flag in declarations(ReadingSettings).items() if flag.resume == "fixed"]
    return settings.replace(
        **{name: manifest.settings[name] for name in flags if name in manifest.settings}
    )
