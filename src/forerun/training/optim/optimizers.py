"""Building a run's optimizers, and assigning each parameter to one of them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from forerun.distributed.context import ParallelContext
from forerun.settings.training import OptimizerSettings
from forerun.training.optim.bert_adam import BertAdam
from forerun.training.optim.muon import Muon

_ADAM_BETA1 = 0.9
# At Muon's own learning rate, AdamW would scatter the embeddings of rare tokens.
_EMBEDDING_LR_FACTOR = 0.375


@dataclass(frozen=True)
class ParameterRole:
    """What a task tells the optimizers about one of its model's parameters."""

    is_hidden_matrix: bool = False
    parts: int = 1
    """The number of tensors that the parameter fuses along its first dimension."""
    scale: float = 1.0
    """Its values are this many times the usual size, and Adam treats it as if they were not."""


def make_optimizers(
    parameters: Mapping[nn.Parameter, ParameterRole],
    settings: OptimizerSettings,
    precision: str,
    context: ParallelContext | None = None,
) -> list[Optimizer]:
    """With a `context`, its ranks share Muon's work."""
    for_muon: dict[int, list[nn.Parameter]] = defaultdict(list)
    for_adam: list[nn.Parameter] = []
    for parameter, role in parameters.items():
        takes_muon = settings.optimizer == "muon" and role.is_hidden_matrix
        (for_muon[role.parts] if takes_muon else for_adam).append(parameter)
    optimizers = [_adam({parameter: parameters[parameter] for parameter in for_adam}, settings)]
    if for_muon:
        groups = [{"params": members, "parts": parts} for parts, members in for_muon.items()]
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        muon = Muon(groups, weight_decay=settings.weight_decay, dtype=dtype, context=context)
        optimizers.append(muon)
    return optimizers


def _adam(
    parameters: Mapping[nn.Parameter, ParameterRole], settings: OptimizerSettings
) -> Optimizer:
    """Build AdamW or LAMB. Biases and norms get neither weight decay nor LAMB's trust ratio."""
    is_lamb = settings.optimizer == "lamb"
    matrices: dict[int, list[nn.Parameter]] = defaultdict(list)
    for parameter, role in parameters.items():
        if parameter.ndim > 1 and role.scale == 1:
            matrices[role.parts].append(parameter)
    lr_factor = _EMBEDDING_LR_FACTOR if settings.optimizer == "muon" else 1.0
    options = {"weight_decay": settings.weight_decay, "lamb": is_lamb, "lr_factor": lr_factor}
    groups: list[dict[str, Any]] = [
        {"params": members, "parts": parts, **options} for parts, members in matrices.items()
    ]
    vectors = [each for each, role in parameters.items() if each.ndim <= 1 and role.scale == 1]
    groups.append({"params": vectors, "weight_decay": 0.0})
    betas, eps = (_ADAM_BETA1, settings.adam_beta2), settings.adam_epsilon
    for parameter, role in parameters.items():
        if role.scale != 1:
            decay = settings.weight_decay / role.scale if parameter.ndim > 1 else 0.0
            rescaled = {"lr_factor": role.scale, "eps": eps / role.scale, "weight_decay": decay}
            groups.append({"params": [parameter], **rescaled})
    if settings.bias_correction and not is_lamb and next(iter(parameters)).device.type != "xla":
        return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True)
    return BertAdam(groups, betas=betas, eps=eps, bias_correction=settings.bias_correction)
