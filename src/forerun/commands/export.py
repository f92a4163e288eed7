"""`forerun export` writes a checkpoint as a Hugging Face folder."""

from pathlib import Path

from forerun.console.messages import show_messages
from forerun.data.corpus.prepare import given_vocabulary
from forerun.files.atomic import check_outputs
from forerun.files.errors import UserError
from forerun.models.pretrained import Pretrained, check_fit, export_model
from forerun.settings.commands import ExportSettings

_MODEL_FILES = (
    "model.safetensors",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
)


def export(settings: ExportSettings) -> Path:
    """Write a model that transformers loads. Other files in the folder are left alone."""
    show_messages()
    folder = settings.dir
    if folder.exists() and not folder.is_dir():
        raise UserError("is a file, where a folder is needed", folder)
    if (folder / "state.json").exists():
        cause = "is a checkpoint, which an export would spoil; choose another folder"
        raise UserError(cause, folder)
    check_outputs([folder / name for name in _MODEL_FILES], overwrite=settings.overwrite)

    source = Pretrained(settings.checkpoint, settings.bert_config_file)
    model, vocabulary = source.load(), given_vocabulary(settings.checkpoint, settings)
    check_fit(model.config, vocabulary, 1, source.config_path)
    export_model(folder, model, vocabulary, source.trained_length, replaces=_MODEL_FILES)
    return folder
