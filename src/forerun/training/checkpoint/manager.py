"""Checkpoints: safetensors and JSON, complete or absent, and checked before they are used."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.distributed.shards import RowShard
from forerun.files.checksums import Damaged, verify
from forerun.files.errors import UserError
from forerun.files.hub import checkpoint_folders
from forerun.files.structured import read_versioned_json
from forerun.models.tensor_files import StoredTensors
from forerun.training.optim.updater import Updater
from forerun.training.state import TrainingState

FORMAT_VERSION = 1
STATE, WEIGHTS, OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
_LARGEST_HEALTHY_WEIGHT = 1e6


class CheckpointScan(NamedTuple):
    newest_intact: Path | None
    damaged: dict[Path, Damaged]
    """The damaged checkpoints that are newer than it, the newest first."""


def scan_checkpoints(run: Path) -> CheckpointScan:
    damaged = {}
    for checkpoint in reversed(checkpoint_folders(run)):
        try:
            verify(checkpoint)
        except Damaged as error:
            damaged[checkpoint] = error
        else:
            return CheckpointScan(checkpoint, damaged)
    return CheckpointScan(None, damaged)


def require_intact(checkpoint: Path) -> None:
    try:
        verify(checkpoint)
    except Damaged as error:
        hint = "restore it, or name another of the run's checkpoints in its place"
        raise UserError(f"{error.cause}; {hint}", error.path) from None


def read_state(checkpoint: Path) -> TrainingState:
    require_intact(checkpoint)
    content = read_versioned_json(checkpoint / STATE, FORMAT_VERSION)
    del content["format_version"]
    try:
        return TrainingState.from_json(content)
    except (KeyError, TypeError) as error:
        raise UserError(f"is damaged ({error})", checkpoint / STATE) from None


def restore_optimizer(checkpoint: Path, updater: Updater) -> None:
    updater.load_state(StoredTensors(checkpoint / OPTIMIZER))


def are_healthy(weights: Mapping[str, Tensor | RowShard]) -> bool:
    """Weights that have blown up must never push a good checkpoint out. NaN fails this too."""
    tensors = [each.tensor if isinstance(each, RowShard) else each for each in weights.values()]
    bounds = [bound for each in tensors if each.numel() for bound in each.detach().aminmax()]
    return bool((torch.stack(bounds).abs() < _LARGEST_HEALTHY_WEIGHT).all())
