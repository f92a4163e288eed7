"""`forerun export` writes a model as a Hugging Face folder or as ONNX."""

import logging
import re
import shutil
from pathlib import Path

from forerun.commands.predict import load_tuned
from forerun.console.messages import show_messages
from forerun.data.clicks.encoder import model_folder
from forerun.data.clicks.features import FEATURES
from forerun.data.corpus.prepare import given_vocabulary
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.atomic import check_outputs, staged_files
from forerun.files.errors import UserError
from forerun.files.hub import SENTENCE_FILES, ModelFiles
from forerun.files.structured import read_json
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.dlrm.onnx_export import DLRM_FILES, export_dlrm
from forerun.models.embedder import Embedder
from forerun.models.heads import PretrainingModel
from forerun.models.onnx_files import ONNX_FILES, require_onnx
from forerun.models.pretrained import WEIGHTS, Pretrained, check_fit, export_model
from forerun.models.tuned import TunedModel
from forerun.reporting.model_card import CARD, is_own_card, model_card
from forerun.settings.commands import ExportSettings
from forerun.settings.finetune import PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.trained_head import TrainedHead
from forerun.tasks.onnx_export import export_onnx

logger = logging.getLogger(__name__)

_DESCRIPTION = "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"


def export(settings: ExportSettings) -> Path:
    """Write a model that transformers or onnxruntime loads, with a model card. Other files in the
    folder are left alone."""
    show_messages()
    folder = settings.dir
    if folder.exists() and not folder.is_dir():
        raise UserError("is a file, where a folder is needed", folder)
    if (folder / "state.json").exists():
        cause = "is a checkpoint, which an export would spoil; choose another folder"
        raise UserError(cause, folder)
    if settings.format == "onnx":
        require_onnx()
    source = Path(settings.checkpoint).expanduser()
    if source.is_dir() and ModelFiles(source).find(FEATURES):
        _export_dlrm(settings, SavedDlrm(model_folder(source)))
    else:
        _export_encoder(settings)
    return folder


def _export_dlrm(settings: ExportSettings, saved: SavedDlrm) -> None:
    if settings.format != "onnx":
        cause = "is a DLRM, which transformers has no class for; give --format onnx"
        raise UserError(cause, settings.checkpoint)
    for flag in ("bert_config_file", "vocab_file", "do_lower_case"):
        if flag in settings.given:
            raise UserError(f"--{flag} is for an encoder, and this is a DLRM", settings.checkpoint)
    check_outputs([settings.dir / name for name in DLRM_FILES], overwrite=settings.overwrite)
    with staged_files(settings.dir, DLRM_FILES) as staging:
        export_dlrm(staging, saved, int8=settings.int8)


def _export_encoder(settings: ExportSettings) -> None:
    folder, is_onnx = settings.dir, settings.format == "onnx"
    names = (*ONNX_FILES, *_DESCRIPTION) if is_onnx else (WEIGHTS, *_DESCRIPTION)
    check_outputs([folder / name for name in names], overwrite=settings.overwrite)
    source = Pretrained(settings.checkpoint, settings.bert_config_file)
    if source.sentence_head and not is_onnx:
        source.sentence_head.require_supported(settings.checkpoint)
        check_outputs([folder / name for name in SENTENCE_FILES], overwrite=settings.overwrite)
    vocabulary = given_vocabulary(settings.checkpoint, settings)
    model = _load(source, vocabulary, settings)
    check_fit(source.config, vocabulary, 1, source.config_path)

    with staged_files(folder, names) as staging:
        if not is_onnx:
            _write_for_transformers(staging, model, vocabulary, source)
        elif vocabulary:
            _write_for_transformers(traced := staging / "traced", model, vocabulary, source)
            export_onnx(staging, traced, model, vocabulary, int8=settings.int8)
            for path in (traced / name for name in _DESCRIPTION):
                if path.exists():
                    path.rename(staging / path.name)
            shutil.rmtree(traced)
        else:
            cause = "has no vocabulary to check the ONNX file with; give --vocab_file"
            raise UserError(cause, settings.checkpoint)
        if (folder / CARD).exists() and not is_own_card(folder / CARD):
            logger.warning("%s is not forerun's, so no model card is written", folder / CARD)
            return
        architecture = model.architecture if isinstance(model, TunedModel) else "ForMaskedLM"
        weights = ("int8" if settings.int8 else "fp32") if is_onnx else None
        name = folder.resolve().name
        card = model_card(name, architecture, source.config, source.files.folder, weights)
        (staging / CARD).write_bytes(card.encode())


def _load(
    source: Pretrained, vocabulary: Vocabulary | None, settings: ExportSettings
) -> PretrainingModel | TunedModel:
    """An embedding model that `train` has continued keeps its masked-LM head, but not in ONNX."""
    description = read_json(source.config_path, limit=1 << 24)
    is_pretrained = re.search("MaskedLM|PreTraining", str(description.get("architectures")))
    embeds = source.sentence_head and (settings.format == "onnx" or not is_pretrained)
    if not (embeds or TrainedHead.find(source, description)):
        return source.load()
    if not vocabulary:
        raise UserError("has no vocabulary beside it; give --vocab_file", settings.checkpoint)
    base = BaseModel(source, source.config, vocabulary, is_checkpoint=False)
    model, _ = load_tuned(base, PredictSettings(model=settings.checkpoint))
    notes = description.get("forerun", {})
    model.notes = {key: value for key, value in notes.items() if key != "sentence_head"}
    return model


def _write_for_transformers(
    folder: Path,
    model: PretrainingModel | TunedModel,
    vocabulary: Vocabulary | None,
    source: Pretrained,
) -> None:
    if isinstance(model, TunedModel):
        assert vocabulary
        length = source.trained_length or source.config.max_length
        if isinstance(model, Embedder):
            length = model.head.max_seq_length or length
        model.export(folder, model.weights(), vocabulary, length)
    else:
        export_model(folder, model, vocabulary, source.trained_length)
