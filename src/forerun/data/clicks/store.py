"""The click store: converted logs as memory-mapped arrays. docs/formats.md has the layout."""

from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from forerun.data.clicks.features import Features
from forerun.files.arrays import map_array
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json

FORMAT_VERSION = 2
MANIFEST = "clicks.json"
LABELS, DENSE, COUNTS = "labels.bin", "dense.bin", "counts.bin"
IDS, STARTS = "ids.bin", "starts.bin"
OPTIONAL = {"times": "<f8", "weights": "<f4", "users": "<u4"}
"""Each has a value for every row, in NAME.bin, if the schema has such a column."""


class ClickStore:
    """The store maps the arrays of `ClickRows`. Row `i` has `ids[starts[i] : starts[i + 1]]`,
    which are rows of their columns' tables."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = read_versioned_json(folder / MANIFEST, FORMAT_VERSION)
        try:
            rows, dense, ids = manifest["rows"], manifest["dense_columns"], manifest["ids"]
            self.digest: str = manifest["digest"]
            self.clicks: int = manifest["clicks"]
            self.lookups: list[float] = [count / rows for count in ids]
            """These are the mean numbers of ids in a row, one for each table."""
        except (KeyError, TypeError) as error:
            raise UserError(f"is damaged (at {error})", folder / MANIFEST) from None
        self.labels = self._map(LABELS, "u1", rows)
        self.dense = self._map(DENSE, "<f4", rows * dense).reshape(rows, dense)
        self.counts = self._map(COUNTS, "<u2", rows * len(ids)).reshape(rows, len(ids))
        self.ids = self._map(IDS, "<u4", sum(ids))
        self.starts = self._map(STARTS, "<i8", rows + 1)
        self.times, self.weights, self.users = (
            self._map(f"{name}.bin", dtype, rows) if name in manifest.get("arrays", ()) else None
            for name, dtype in OPTIONAL.items()
        )

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def features(self) -> Features:
        return Features.load(self.folder)

    @property
    def has_time_order(self) -> bool:
        """Tell whether some rows are later than others."""
        return bool(self.manifest.get("has_time_order"))

    @property
    def mean_weight(self) -> float:
        return float(self.manifest.get("total_weight", len(self))) / len(self)

    def _map(self, name: str, dtype: str, length: int) -> NDArray[Any]:
        remedy = "delete its folder, and the logs are converted again"
        return map_array(self.folder / name, dtype, length, remedy)
