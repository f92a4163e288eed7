"""Google's names for BERT's variables, turned into those of transformers' BertForPreTraining."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.files.errors import UserError
from forerun.formats.tf_checkpoint.bundle import TFCheckpoint

_WORD_EMBEDDINGS = "bert/embeddings/word_embeddings"
_RENAMED = {
    _WORD_EMBEDDINGS: "bert.embeddings.word_embeddings.weight",
    "bert/embeddings/position_embeddings": "bert.embeddings.position_embeddings.weight",
    "bert/embeddings/token_type_embeddings": "bert.embeddings.token_type_embeddings.weight",
    "cls/predictions/output_bias": "cls.predictions.bias",
    "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
    "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
}
_LAYER_VARIABLE = re.compile(
    r"""
    (   bert/encoder/layer_[0-9]+/
        (attention/self/(query|key|value) | (attention/output|intermediate|output)/dense)
      | (bert/pooler|cls/predictions/transform)/dense
    ) / (kernel|bias)
  | (   bert/encoder/layer_[0-9]+/(attention/)?output
      | bert/embeddings
      | cls/predictions/transform
    ) /LayerNorm/ (gamma|beta)
    """,
    re.VERBOSE,
)
_PARAMETER_NAMES = {"kernel": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
_TRAINING_STATE = re.compile(
    r"global_step|beta[12]_power|.*/(adam_[mv]|(Adam|AdamWeightDecayOptimizer|LAMBOptimizer)(_1)?)"
)
_OTHER_MODELS = {
    "/embedding_hidden_mapping_in/": "is ALBERT's own model, with factorised embeddings",
    "/inner_group_": "is ALBERT's own model, with shared layers",
    "/.ATTRIBUTES/": "is a TensorFlow 2 object checkpoint, with other variable names",
}


@dataclass(frozen=True)
class BertWeights:
    tensors: dict[str, NDArray[np.float32]]  # The decoder is absent, being tied to the embeddings.
    skipped: list[str]  # These are the optimizer's state and the step.
    unknown: list[str]  # A fine-tuned classifier would be among these.


def read_bert_weights(prefix: Path) -> BertWeights:
    checkpoint = TFCheckpoint(prefix)
    _refuse_other_models(checkpoint)
    tensors, skipped, unknown = {}, [], []
    for name in checkpoint.variables:
        if new_name := _transformers_name(name):
            values = checkpoint.read(name)
            values = values.T if name.endswith("/kernel") else values
            tensors[new_name] = np.ascontiguousarray(values, np.float32)
        elif _TRAINING_STATE.fullmatch(name):
            skipped.append(name)
        else:
            unknown.append(name)
    return BertWeights(tensors, skipped, unknown)


def _transformers_name(name: str) -> str | None:
    if not _LAYER_VARIABLE.fullmatch(name):
        return _RENAMED.get(name)
    *modules, parameter = name.replace("/layer_", "/layer/").split("/")
    return ".".join([*modules, _PARAMETER_NAMES[parameter]])


def _refuse_other_models(checkpoint: TFCheckpoint) -> None:
    for mark, what in _OTHER_MODELS.items():
        if any(mark in name for name in checkpoint.variables):
            cause = f"{what}; only TensorFlow 1 checkpoints of BERT can be read"
            raise UserError(cause, checkpoint.prefix)
    if _WORD_EMBEDDINGS not in checkpoint.variables:
        found = ", ".join(list(checkpoint.variables)[:3]) or "none"
        cause = f"is not a BERT checkpoint: it lacks {_WORD_EMBEDDINGS} (first variables: {found})"
        raise UserError(cause, checkpoint.prefix)
