"""A trained DLRM for a program that serves it: a plain module, and a function of raw values."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from forerun.data.clicks.encoder import ClickEncoder, RawRow, model_folder
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.dlrm.model import DenseLayers

_ROWS_AT_ONCE = 1024


class Dlrm(nn.Module):
    """The whole model on one device, written only with operators that ONNX has."""

    def __init__(
        self, layers: DenseLayers, tables: Sequence[Tensor], mean_pooled: Sequence[bool]
    ) -> None:
        super().__init__()
        self.layers, self._mean_pooled = layers, list(mean_pooled)
        self.tables = nn.ModuleList(nn.Embedding.from_pretrained(each, False) for each in tables)

    def forward(self, dense: Tensor, *ids: Tensor) -> Tensor:
        """Map `[rows, dense features]`, and for each table its `[rows, values]` ids padded with
        -1, to `[rows]` probabilities."""
        pooled = [dense.new_zeros(dense.shape[0], 0, self.layers.config.embedding_dim)]
        for table, cells, is_mean in zip(self.tables, ids, self._mean_pooled, strict=True):
            shares = (cells >= 0).to(dense.dtype)  # [rows, values]
            if is_mean:
                shares = functional.normalize(shares, p=1, dim=1)
            pooled.append((table(cells.clamp(min=0)) * shares[:, :, None]).sum(1, keepdim=True))
        logits: Tensor = self.layers(dense, torch.cat(pooled[1:] or pooled, dim=1))
        return logits.sigmoid()


class LoadedDlrm:
    """`module` takes what `encode` gives, and `predict` is the two together."""

    def __init__(self, module: Dlrm, encode: ClickEncoder) -> None:
        self.module, self.encode = module, encode

    @overload
    def predict(self, rows: RawRow) -> float: ...

    @overload
    def predict(self, rows: Sequence[RawRow]) -> NDArray[np.float32]: ...

    @torch.inference_mode()
    def predict(self, rows: RawRow | Sequence[RawRow]) -> Any:
        """Give the click probability of a row, or an array of them for a list of rows. A row maps
        the names of the log's columns to values such as the log holds."""
        if isinstance(rows, Mapping):
            return float(self.predict([rows])[0])
        device, parts = next(self.module.parameters()).device, [np.empty(0, np.float32)]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            arrays = self.encode(rows[first : first + _ROWS_AT_ONCE], first_row=first + 1)
            inputs = (torch.from_numpy(each).to(device) for each in arrays.values())
            parts.append(self.module(*inputs).cpu().numpy())
        return np.concatenate(parts)


def load_dlrm(model: str | os.PathLike[str]) -> LoadedDlrm:
    """Load a run of `forerun dlrm`, one of its checkpoints or its model, on the CPU."""
    saved = SavedDlrm(model_folder(model))
    module = Dlrm(*saved.load(), saved.features.columns.mean_pooled)
    return LoadedDlrm(module.eval(), ClickEncoder(saved.features))
