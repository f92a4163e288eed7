"""A DLRM on disk: `config.json`, the features' description and the weights in safetensors."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from forerun.data.clicks.features import Features
from forerun.files.atomic import staged_files, write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_json, read_versioned_json
from forerun.models.dlrm.model import DenseLayers, DlrmConfig, table_name
from forerun.models.tensor_files import StoredTensors, serialized, verify_weights

FORMAT_VERSION = 2
CONFIG, WEIGHTS, MODEL_TYPE = "config.json", "model.safetensors", "dlrm"


def write_description(folder: Path, config: DlrmConfig, features: Features) -> None:
    content = {"format_version": FORMAT_VERSION, "model_type": MODEL_TYPE, **asdict(config)}
    write_json(folder / CONFIG, content)
    features.save(folder)


class SavedDlrm:
    """An exported model or a checkpoint."""

    def __init__(self, folder: Path) -> None:
        path = folder / CONFIG
        if not path.is_file() or read_json(path).get("model_type") != MODEL_TYPE:
            raise UserError("holds no DLRM; `forerun dlrm` trains one", folder)
        content = read_versioned_json(path, FORMAT_VERSION)
        del content["format_version"], content["model_type"]
        self.features, self.weights = Features.load(folder), StoredTensors(folder / WEIGHTS)
        try:
            self.config = DlrmConfig(**content)
            with torch.device("meta"):
                self._layers = DenseLayers(self.config)
        except (TypeError, RuntimeError) as error:
            raise UserError(f"is damaged ({error})", path) from None
        self._shapes = {name: tuple(each.shape) for name, each in self._layers.named_parameters()}
        for table, rows in enumerate(self.features.table_rows):
            self._shapes[table_name(table)] = rows, self.config.embedding_dim
        self._folder = folder

    def load(self) -> tuple[DenseLayers, list[Tensor]]:
        """An exported model's tables are memory-mapped, so only the rows that are used are read."""
        verify_weights(self._folder)
        weights = {name: self.weights[name] for name in self._shapes if name in self.weights}
        for name, shape in self._shapes.items():
            if name not in weights or weights[name].shape != shape:
                raise UserError(f"has no {name} of the shape that {CONFIG} gives", self._folder)
        self._layers.load_state_dict(weights, strict=False, assign=True)
        tables = [weights[table_name(table)] for table in range(len(self.features.indexes))]
        return self._layers.eval(), tables

    def export(self, folder: Path) -> None:
        """Write one file with whole tables, without ever holding a table in memory."""

        def parts(name: str) -> Iterator[Tensor]:
            return (part for _, part in self.weights.parts(name, 0, self._shapes[name][0]))

        like = {name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()}
        with staged_files(folder) as staging:
            write_description(staging, self.config, self.features)
            with (staging / WEIGHTS).open("wb") as file:
                file.writelines(serialized(like, parts))
