"""A DLRM as ONNX, with the files that turn raw values into its inputs."""

from pathlib import Path

import torch
from torch import Tensor

from forerun.data.clicks.features import CATEGORIES, FEATURES
from forerun.models.dlrm.files import CONFIG, SavedDlrm, write_description
from forerun.models.dlrm.model import DlrmConfig
from forerun.models.dlrm.serving import Dlrm
from forerun.models.onnx_files import ONNX_FILES, Sample, write_onnx

DLRM_FILES = *ONNX_FILES, CONFIG, FEATURES, CATEGORIES
_SHAPES = (5, 3), (1, 1), (200, 7)  # The rows and the values in a cell; the first is traced.


def export_dlrm(folder: Path, saved: SavedDlrm, *, int8: bool) -> None:
    """`folder` is being staged."""
    module = Dlrm(*saved.load(), saved.features.columns.mean_pooled).eval()
    generator, samples = torch.Generator().manual_seed(0), []
    for rows, values in _SHAPES:
        inputs = _random_inputs(saved.config, rows, values, generator)
        with torch.no_grad():
            samples.append(Sample(inputs, {"probability": module(*inputs.values())}))
    axes = {name: {0: "rows", 1: f"values_of_{name}"} for name in inputs} | {"dense": {0: "rows"}}
    write_onnx(folder, module, samples, axes, int8=int8)
    write_description(folder, saved.config, saved.features)


def _random_inputs(
    config: DlrmConfig, rows: int, values: int, generator: torch.Generator
) -> dict[str, Tensor]:
    inputs = {"dense": torch.rand(rows, config.dense_features, generator=generator)}
    for table, size in enumerate(config.table_rows):
        ids = torch.randint(size, (rows, values), generator=generator)
        lengths = torch.randint(1, values + 1, (rows, 1), generator=generator)
        inputs[f"ids_{table}"] = ids.masked_fill(torch.arange(values) >= lengths, -1)
    return inputs
