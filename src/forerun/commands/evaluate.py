"""Scoring a model without training it."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from forerun.commands.devices import make_execution, open_device
from forerun.console.messages import show_messages
from forerun.data.corpus.prepare import given_vocabulary, vocabulary_to_train
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import write_text
from forerun.files.errors import UserError
from forerun.models.pretrained import Pretrained, check_fit
from forerun.settings.base import declarations
from forerun.settings.commands import EvalSettings, TrainSettings
from forerun.tasks.memory import micro_batch_rows
from forerun.tasks.mlm import evaluation as scoring
from forerun.tasks.mlm.dataset import check_records_fit, load_evaluation, load_training_data
from forerun.tasks.mlm.inputs import Inputs
from forerun.training import hardware
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_USUAL_LENGTH = 128


def evaluate(settings: EvalSettings) -> dict[str, float]:
    """`masked_lm_loss` and `masked_lm_accuracy`, on the masks that training is scored on."""
    show_messages()
    shared = {k: v for k, v in settings.given.items() if k in declarations(TrainSettings)}
    with tempfile.TemporaryDirectory(prefix="forerun-", ignore_cleanup_errors=True) as folder:
        run = RunFolder(Path(folder))
        job = TrainSettings(
            **{name: value for name, value in shared.items() if value is not None},
            recipe="fast",
            init_checkpoint=settings.model,
            output_dir=run.path,
            do_train=False,
        )
        inputs = Inputs.find(job, run)
        source = Pretrained(settings.model, settings.bert_config_file)
        with hardware.failures_explained("lower --max_seq_length, or use --device cpu"):
            metrics = _score(source, given_vocabulary(job), job, inputs, open_device(job))
    del metrics["loss"]
    return metrics


def evaluate_run(
    settings: TrainSettings,
    run: RunFolder,
    inputs: Inputs,
    device: torch.device,
    inherited: Path | None,
) -> dict[str, Any]:
    """`train --do_eval` alone: score the newest checkpoint, or else the initial one."""
    if checkpoint := run.newest_checkpoint() or inherited:
        source, step = Pretrained(checkpoint), checkpoints.read_state(checkpoint).step
        vocabulary = source.vocabulary() or given_vocabulary(settings)
    elif settings.init_checkpoint:
        source, step = Pretrained(settings.init_checkpoint, settings.bert_config_file), 0
        vocabulary = given_vocabulary(settings)
    else:
        raise UserError(
            "holds no checkpoint to evaluate, and there is no --init_checkpoint", run.path
        )
    logger.info("Recipe %s: evaluating %s, without training.", settings.recipe, source.files.name)
    metrics = _score(source, vocabulary, settings, inputs, device)
    write_results(run, metrics, step, settings.recipe)
    return {**metrics, "step": step}


def write_results(run: RunFolder, metrics: Mapping[str, float], step: int, recipe: str) -> None:
    """`eval_results.txt`, as the classic scripts write it."""
    pairs = "sentence_order" if recipe == "albert" else "next_sentence"
    results = {
        name.replace("next_sentence", pairs): f"{value:.8g}" for name, value in metrics.items()
    }
    results.pop("unigram_loss", None)
    lines = sorted({**results, "global_step": step}.items())
    write_text(run.results_file, "".join(f"{name} = {value}\n" for name, value in lines))


def _score(
    source: Pretrained,
    vocabulary: Vocabulary | None,
    settings: TrainSettings,
    inputs: Inputs,
    device: torch.device,
) -> dict[str, float]:
    config = source.config
    if "max_seq_length" not in settings.given and settings.recipe == "fast":
        usual = min(_USUAL_LENGTH, config.max_length)
        settings = settings.replace(max_seq_length=source.trained_length or usual)
    settings = inputs.with_record_length(settings)
    check_records_fit(inputs.evaluation, config)
    check_fit(config, vocabulary, settings.max_seq_length, source.config_path)
    model = source.load()

    can_score_pairs = model.pair_head is not None and model.pooler is not None
    with_pairs = can_score_pairs and (settings.has_pairs or bool(inputs.evaluation.record_paths))
    evaluation: scoring.Evaluation | None = None
    if inputs.evaluation.paths:
        evaluation = load_evaluation(inputs.evaluation, vocabulary, settings, with_pairs)
    elif inputs.training.paths or settings.data_dir:
        wanted = vocabulary or vocabulary_to_train(settings)
        if not with_pairs:
            settings = settings.replace(sentence_order_prediction=False, random_next_sentence=False)
        evaluation = load_training_data(inputs, wanted, settings).evaluation
    if evaluation is None:
        raise UserError("there is nothing to evaluate on; give --eval_tfrecord_dir or --eval_files")

    precision = hardware.choose_precision(settings.precision, device)
    rows = micro_batch_rows(config, settings.max_seq_length, device, recompute=True)
    rows = min(settings.micro_batch_size or rows, settings.eval_batch_size or rows)
    execution = make_execution(settings, inputs, device, precision=precision, rows=rows)
    execution.place(model)
    return scoring.evaluate(model, evaluation, execution)
