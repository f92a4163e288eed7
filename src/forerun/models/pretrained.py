"""Models on disk or on the hub: reading them, and writing them for transformers."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from forerun.data.corpus.vocabulary import Vocabulary, vocabulary_of_model
from forerun.files.atomic import staged_files
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.files.hub import WEIGHT_FILES, ModelFiles, shards
from forerun.files.structured import line_of_key, read_json
from forerun.files.text import read_text
from forerun.formats.tf_checkpoint import find_checkpoint, read_bert_weights
from forerun.models.config import EncoderConfig
from forerun.models.heads import PretrainingModel
from forerun.models.registry import model_class, read_model_config
from forerun.models.sentence_head import SentenceHead
from forerun.models.tensor_files import StoredTensors, read_tensors, verify_weights, write_tensors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_REDUNDANT = ("decoder.weight", "embeddings.position_ids")
_HEADS = ("head.", "pooler.", "pair_head.")
_TUNED_HEADS = ("classifier.", "qa_outputs.")


class Pretrained:
    """A Hugging Face folder or name, a forerun checkpoint or run, or a TF1 checkpoint."""

    def __init__(self, name: str | os.PathLike[str], config_file: Path | None = None) -> None:
        self.files = ModelFiles(name)
        path = Path(name).expanduser()
        is_other_kind = not self.files.folder or (path.is_dir() and self.files.find(*WEIGHT_FILES))
        self._tf_prefix = None if is_other_kind else find_checkpoint(path)
        names = ("bert_config.json", CONFIG) if self._tf_prefix else (CONFIG, "bert_config.json")
        if self._tf_prefix and not (config_file or self.files.find(*names)):
            raise UserError("has no bert_config.json beside it; give --bert_config_file", name)
        self.config_path = config_file or self.files.require(*names)
        self.config = read_model_config(self.config_path, for_tensorflow=bool(self._tf_prefix))

    def vocabulary(self, lower_case: bool | None = None) -> Vocabulary | None:
        return vocabulary_of_model(self.files.name, lower_case)

    @property
    def digest(self) -> str:
        """A hash of the weight files. A TF1 index holds its weights' checksums."""
        if self._tf_prefix:
            return file_digest(self._tf_prefix.with_name(f"{self._tf_prefix.name}.index"))
        path = self.files.weights()
        return "-".join(file_digest(path.with_name(name)) for name in [path.name, *shards(path)])

    @property
    def trained_length(self) -> int | None:
        """The length of the sequences that forerun trained the model on, if it did."""
        length = read_json(self.config_path, limit=1 << 24).get("forerun", {}).get("max_seq_length")
        return length if isinstance(length, int) else None

    def head_tensors(self) -> dict[str, Tensor]:
        """Return what a fine-tuned model has above its encoder, under the names of its file."""
        if self._tf_prefix:
            return {}
        path = self.files.weights()
        verify_weights(path.parent)
        stored = read_tensors(path) if path.suffix == ".bin" else StoredTensors(path)
        return {name: stored[name] for name in stored if name.startswith(_TUNED_HEADS)}

    @cached_property
    def sentence_head(self) -> SentenceHead | None:
        head = SentenceHead.find(self.files, read_json(self.config_path, limit=1 << 24))
        longest = self.config.max_length
        return head and replace(head, max_seq_length=min(head.max_seq_length or longest, longest))

    def load(
        self,
        config: EncoderConfig | None = None,
        *,
        new_heads: torch.Generator | None = None,
        all_heads: bool = False,
    ) -> PretrainingModel:
        """Load the model with the optional heads that its file has, or with `all_heads` of its
        family. A head that the file lacks is an error, or is drawn from `new_heads`."""
        path, tensors = self._read()
        family = model_class(self.config.model_type)
        names = family.names_for(self.config)
        heads = {
            head: all_heads or names.of(f"{head}.weight")[0] in tensors
            for head in family.optional_heads
        }
        model = family.empty(config or self.config, **heads)
        weights, missing = self._take_weights(model, tensors, path)
        if missing:
            listed = _some(part for name in missing for part in names.of(name))
            if not all(name.startswith(_HEADS) for name in missing):
                raise UserError(f"lacks weights that its config calls for: {listed}", path)
            if new_heads is None:
                cause = f"has no head to predict masked tokens with (it lacks {listed})"
                raise UserError(cause, path)
            logger.warning("%s lacks these weights, which start at random: %s", path, listed)
            model.initialize(new_heads)
        model.load_state_dict(weights, strict=False)
        model.sentence_head = self.sentence_head
        redundant = (*_REDUNDANT, *names.of("head.weight"))
        if unused := [name for name in tensors if not name.endswith(redundant)]:
            logger.warning("%s: not used: %s", path, _some(unused))
        if self._tf_prefix:
            loaded = [part for name in weights for part in names.of(name)]
            modules = {re.sub(r"\.\d+\.", ".*.", name).rpartition(".")[0] for name in loaded}
            logger.info("Loaded %d tensors from %s: %s.", len(loaded), path, _some(modules, 30))
        return model

    def token_embeddings(self) -> Tensor:
        """Return [vocabulary, embedding size] in fp32, without building the model."""
        path, tensors = self._read()
        names = model_class(self.config.model_type).names_for(self.config)
        (name,) = names.of("embeddings.words.weight")
        if name not in tensors or tensors[name].shape[:-1] != (self.config.vocab_size,):
            cause = f"lacks {name} with the {self.config.vocab_size:,} rows of {self.config_path}"
            raise UserError(cause, path)
        _check_finite(tensors[name], name, path)
        return tensors[name].float()

    def _read(self) -> tuple[Path, dict[str, Tensor]]:
        """Return the file of the weights, and its tensors under transformers' present names."""
        path = self._tf_prefix or self.files.weights()
        verify_weights(path.parent)
        tensors = _read_tensorflow(path) if self._tf_prefix else read_tensors(path)
        names = model_class(self.config.model_type).names_for(self.config)
        if names.are_foreruns(tensors):
            tensors = names.to_transformers(tensors)
        return path, {names.normalize(name): tensor for name, tensor in tensors.items()}

    def _take_weights(
        self, model: PretrainingModel, tensors: dict[str, Tensor], path: Path
    ) -> tuple[dict[str, Tensor], list[str]]:
        weights, missing = {}, []
        for name, parameter in model.named_parameters():
            parts = model.names.of(name)
            if not all(part in tensors for part in parts):
                missing.append(name)
                continue
            shape = [len(parameter) // len(parts), *parameter.shape[1:]]
            for part in parts:
                if list(tensors[part].shape) != shape:
                    found = list(tensors[part].shape)
                    cause = f"{part} has shape {found}, but {self.config_path} makes it {shape}"
                    raise UserError(cause, path)
                _check_finite(tensors[part], part, path)
            weights[name] = torch.cat([tensors.pop(part) for part in parts])
        return weights, missing


def _check_finite(tensor: Tensor, name: str, path: Path) -> None:
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds NaN or infinity", path)


def _read_tensorflow(prefix: Path) -> dict[str, Tensor]:
    found = read_bert_weights(prefix)
    if found.skipped:
        kinds = {re.sub(r".*/", "…/", name) for name in found.skipped}
        logger.info("Skipped %d tensors of training state: %s.", len(found.skipped), _some(kinds))
    if found.unknown:
        logger.warning("%s: not used: %s", prefix, _some(found.unknown))
    return {name: torch.tensor(values) for name, values in found.tensors.items()}


def _some(names: Iterable[str], most: int = 8) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")


def check_fit(
    config: EncoderConfig, vocabulary: Vocabulary | None, length: int, source: Path | None
) -> None:
    if vocabulary is not None and len(vocabulary) > config.vocab_size:
        cause = (
            f"vocab_size is {config.vocab_size}, but the vocabulary is larger: "
            f"it has {len(vocabulary)} entries"
        )
        raise _config_error(cause, source, "vocab_size")
    if length > config.max_length:
        cause = (
            f"max_position_embeddings is {config.max_position_embeddings}, "
            f"so --max_seq_length cannot be {length}, only up to {config.max_length}"
        )
        raise _config_error(cause, source, "max_position_embeddings")


def _config_error(cause: str, path: Path | None, key: str) -> UserError:
    line = line_of_key(read_text(path, limit=1 << 24), key) if path else None
    return UserError(cause, path, line)


def write_description(
    folder: Path,
    model: PretrainingModel,
    vocabulary: Vocabulary | None,
    trained_length: int | None,
    tokenizer_length: int | None = None,
) -> None:
    """Write all of a model but its weights into a folder that is being staged."""
    config = model.config
    ids = config.special_token_ids(vocabulary)
    purpose = "ForPreTraining" if model.pair_head else "ForMaskedLM"
    own: dict[str, object] = {"format_version": FORMAT_VERSION, "max_seq_length": trained_length}
    if model.sentence_head:
        own["sentence_head"] = model.sentence_head.to_json()
    content: Mapping[str, object] = {
        "architectures": [model.names.class_prefix + purpose],
        **config.to_transformers(),
        **{f"{name}_token_id": index for name, index in ids.items()},
        "forerun": own,
    }
    (folder / CONFIG).write_text(json.dumps(content, indent=2) + "\n")
    if vocabulary:
        vocabulary.save(
            folder, tokenizer_length or config.max_length, has_segments=config.has_segments
        )


def export_model(
    folder: Path,
    model: PretrainingModel,
    vocabulary: Vocabulary | None,
    trained_length: int | None,
    replaces: Iterable[str] = (),
) -> None:
    """Write a model for transformers. Whatever else is in the folder stays, but for `replaces`."""
    if vocabulary is None:
        logger.warning("no vocabulary is known, so the model has no tokenizer; give --vocab_file")
    with staged_files(folder, replaces) as staging:
        write_description(staging, model, vocabulary, trained_length)
        write_tensors(staging / WEIGHTS, model.names.to_transformers(model.state_dict()))
        if model.sentence_head:
            model.sentence_head.write(staging, model.config.hidden_size)
