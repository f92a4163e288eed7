"""Finding out how one of transformers' encoders is put together.

Nearly every encoder has the same two heads under other names. So forerun runs transformers' module
for the encoder alone, and puts its own heads on it. Here a one-layer model of the family is built
and run, to find those names and to check that the heads compute what forerun's do.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.files.extras import import_extra
from forerun.models.encoder import ACTIVATIONS
from forerun.models.names import WeightNames

BODY = "body"
"""The name of transformers' module in forerun's."""
_PROBE_LENGTH = 8
_TOLERANCE = 1e-5


class UnusualEncoder(Exception):
    """The argument completes a sentence about the family, as in "is no encoder"."""


@dataclass(frozen=True)
class Anatomy:
    names: WeightNames
    embedding_size: int
    head_activation: str
    pooler_activation: str
    first_position: int
    unused_parameters: frozenset[str]
    """Those of the body that a text alone never reaches."""
    can_recompute: bool
    sees_padding: bool
    """Whether a text's states depend on how far it is padded, as under a convolution."""


def transformers_config(content: dict[str, Any]) -> Any:
    """Only classes that ship with transformers are built, so a model's own code is never run."""
    model_type = content["model_type"]
    library = import_extra("transformers", "transformers", f"a model of type {model_type!r}")
    if model_type not in library.CONFIG_MAPPING:
        raise UnusualEncoder("is unknown to transformers; forerun never runs a model's own code")
    kind = library.CONFIG_MAPPING[model_type]
    config = kind.from_dict(dict(content))
    is_masked_lm = kind in library.MODEL_FOR_MASKED_LM_MAPPING
    if not is_masked_lm or getattr(config, "is_encoder_decoder", False):
        raise UnusualEncoder("is no BERT-style encoder")
    return config


def build(auto_class: str, content: dict[str, Any]) -> Any:
    """Build one of transformers' models, and leave the global random state as it was."""
    config = transformers_config(content)
    factory = getattr(import_extra("transformers", "transformers", "this model"), auto_class)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return factory.from_config(config, trust_remote_code=False, dtype=torch.float32)


@cache
@torch.enable_grad()
def anatomy_of(config_json: str) -> Anatomy:
    content = json.loads(config_json)
    with torch.device("meta"):
        whole = build("AutoModel", content)
    small = _one_layer(whole.config)
    masked_lm = build("AutoModelForMaskedLM", small).eval()
    classifier = build("AutoModelForSequenceClassification", small).eval()
    body, ids = masked_lm.base_model, torch.arange(-_PROBE_LENGTH, 0)[None] + small["vocab_size"]
    states = body(input_ids=ids)[0]
    states.sum().backward()

    with torch.no_grad():
        head, head_activation = _masked_lm_head(masked_lm, ids, states)
        pooler, output, pooler_activation = _classification_head(classifier, ids)
        mask = F.pad(torch.ones_like(ids), (0, _PROBE_LENGTH))
        padded_ids = F.pad(ids, (0, _PROBE_LENGTH), value=small.get("pad_token_id") or 0)
        padded = body(input_ids=padded_ids, attention_mask=mask)[0][:, :_PROBE_LENGTH]

    prefix = masked_lm.base_model_prefix
    owners = {name.rpartition(".")[0] for name in whole.state_dict()}
    modules = {f"{BODY}.{name}": f".{name}" for name in owners} | head
    pooler = pooler.removeprefix(prefix)
    modules["pooler"] = modules.get(f"{BODY}.pooler.dense", pooler)
    modules["classifier"] = output
    table = body.get_input_embeddings()
    modules["embeddings.words"] = next(f".{n}" for n, each in body.named_modules() if each is table)
    positions = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    padding_row = getattr(positions, "padding_idx", None)
    return Anatomy(
        names=WeightNames(
            class_prefix=type(classifier).__name__.removesuffix("ForSequenceClassification"),
            prefix=prefix,
            modules=modules,
            layers=".encoder",
            layer_modules={},
            classifier_modules={} if modules["pooler"] == pooler else {"pooler": pooler},
        ),
        embedding_size=table.weight.shape[1],
        head_activation=head_activation,
        pooler_activation=pooler_activation,
        first_position=0 if padding_row is None else padding_row + 1,
        unused_parameters=frozenset(n for n, each in body.named_parameters() if each.grad is None),
        can_recompute=whole.supports_gradient_checkpointing,
        sees_padding=not _agree(padded, states),
    )


def _one_layer(config: Any) -> dict[str, Any]:
    """The vocabulary is made small, but of a size that no other dimension has."""
    content: dict[str, Any] = config.to_dict()
    layers = config.num_hidden_layers
    for key, value in content.items():
        if isinstance(value, list) and len(value) == layers:
            content[key] = value[:1]
    sizes = [content.get(key) or 0 for key in ("hidden_size", "embedding_size", "pad_token_id")]
    unused = {"id2label", "label2id", "bos_token_id", "eos_token_id", "sep_token_id"}
    return {key: value for key, value in content.items() if key not in unused} | {
        "num_hidden_layers": 1,
        "vocab_size": max(sizes) + _PROBE_LENGTH + 1,
        # At the usual scale, activation functions are too nearly linear to be told apart.
        "initializer_range": config.hidden_size**-0.5,
    }


def _masked_lm_head(model: Any, ids: Tensor, states: Tensor) -> tuple[dict[str, str], str]:
    """Return the names of `MaskedLMHead`'s modules, and its activation."""
    table = model.get_input_embeddings().weight
    inside = f"{model.base_model_prefix}."
    modules = {name: each for name, each in model.named_modules() if not name.startswith(inside)}
    norms = [name for name, each in modules.items() if isinstance(each, nn.LayerNorm)]
    denses = [
        name
        for name, each in modules.items()
        if isinstance(each, nn.Linear) and each.weight is not table and each.bias is not None
    ]
    biases = [name for name, each in model.named_parameters() if each.shape == table.shape[:1]]
    if len(norms) == len(denses) == len(biases) == 1:
        dense, norm, expected = modules[denses[0]], modules[norms[0]], model(input_ids=ids).logits
        names = {"head.dense": denses[0], "head.norm": norms[0]}
        names["head"] = biases[0].removesuffix(".bias").removesuffix(".decoder")
        for activation, function in ACTIVATIONS.items():
            if _agree(F.linear(norm(function(dense(states))), table), expected):
                return names, activation
    raise UnusualEncoder("predicts masked tokens with another kind of head than BERT's")


def _classification_head(model: Any, ids: Tensor) -> tuple[str, str, str]:
    """Return the names of the last two dense layers, and the activation between them."""
    with _dense_layers_run(model) as called:
        expected = model(input_ids=ids).logits
    pooler, output = called[-2:]
    pooled = model.get_submodule(pooler)
    first = model.base_model(input_ids=ids)[0][:, 0]
    if pooled.weight.shape == (first.shape[1],) * 2:
        for activation, function in ACTIVATIONS.items():
            if _agree(model.get_submodule(output)(function(pooled(first))), expected):
                return pooler, output, activation
    raise UnusualEncoder("classifies with another kind of head than BERT's")


@contextmanager
def _dense_layers_run(model: nn.Module) -> Iterator[list[str]]:
    called: list[str] = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    ]
    yield called
    for hook in hooks:
        hook.remove()


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
