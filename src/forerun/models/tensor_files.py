"""Reading and writing named tensors."""

import errno
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.files.checksums import CHECKSUMS, verify
from forerun.files.errors import UserError
from forerun.files.hub import shards
from forerun.files.structured import read_json

_INDEX, _INDEX_LIMIT = ".index.json", 1 << 30
_ELEMENTS_AT_ONCE = 1 << 19
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_KEY_OF_ROWS = re.compile(r"(.+)\[(\d{1,18}):(\d{1,18})\]")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """The write is not atomic, so `path` belongs in a folder that is being staged."""
    ready = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(ready, path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = errno.ENOSPC if "No space left" in str(error) else errno.EIO
        raise OSError(code, str(error), os.fspath(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner


def serialized(
    like: Mapping[str, Tensor], parts: Callable[[str], Iterable[Tensor]] | None = None
) -> Iterator[bytes]:
    """Yield a safetensors file in pieces; the library's own writer needs it all in memory.
    With `parts`, which gives a tensor's rows in order, `like` may be on the meta device."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in like.items():
        start, end, dtype = end, end + tensor.nbytes, _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name, tensor in like.items():
        for part in parts(name) if parts else tensor.split(_rows_at_once(tensor.shape)):
            if part.numel():
                yield part.cpu().flatten().view(torch.uint8).numpy().tobytes()


def _rows_at_once(shape: Sequence[int]) -> int:
    return max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(shape[1:])))


def key_of_rows(name: str, rows: slice) -> str:
    return f"{name}[{rows.start}:{rows.stop}]"


def write_index(path: Path, parts: Mapping[str, Sequence[str]]) -> None:
    """Write, in place of `path`, transformers' index of the files that hold its keys."""
    weight_map = {key: file for file, keys in parts.items() for key in keys}
    content = json.dumps({"weight_map": weight_map}, indent=1)
    path.with_name(path.name + _INDEX).write_text(content + "\n")


class StoredTensors(Mapping[str, Tensor]):
    """A safetensors file, or the parts that its index lists. Only what is asked for is read."""

    def __init__(self, path: Path) -> None:
        index = path.with_name(path.name.removesuffix(_INDEX) + _INDEX)
        if index.is_file() and (index == path or not path.exists()):
            weight_map = read_json(index, limit=_INDEX_LIMIT).get("weight_map", {}).items()
            files = {key: path.with_name(Path(name).name) for key, name in weight_map}
        else:
            with _opened(path) as file:
                files = dict.fromkeys(file.keys(), path)
        self._path = path
        self._shards: dict[str, list[_StoredShard]] = {}
        for key, shard_path in files.items():
            found = _KEY_OF_ROWS.fullmatch(key)
            name, rows = (found[1], range(int(found[2]), int(found[3]))) if found else (key, None)
            self._shards.setdefault(name, []).append(_StoredShard(shard_path, key, rows))

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __getitem__(self, name: str) -> Tensor:
        shards = self._shards[name]
        if ends := [shard.rows.stop for shard in shards if shard.rows]:
            return self.rows(name, 0, max(ends))
        with _opened(shards[0].path) as file:
            tensor: Tensor = file.get_tensor(shards[0].key)
        return tensor

    def rows(self, name: str, first: int, last: int) -> Tensor:
        """Read a range of rows, however the ranks that wrote the tensor had sharded it."""
        parts = []
        for path, key, rows in sorted(self._shards.get(name, ()), key=_StoredShard.first):
            start, stop = (rows.start, rows.stop) if rows else (0, last)
            if start < last and first < stop:
                with _opened(path) as file:
                    parts.append(
                        file.get_slice(key)[max(first - start, 0) : min(last, stop) - start]
                    )
        if sum(map(len, parts)) != last - first or not parts:
            raise UserError(f"is damaged: it lacks rows {first} to {last} of {name}", self._path)
        return torch.cat(parts)

    def parts(self, name: str, first: int, last: int) -> Iterator[tuple[int, Tensor]]:
        """Yield a range of rows a few at a time, each part with the index of its first row."""
        size = _rows_at_once(self.rows(name, first, first + 1).shape)
        for start in range(first, last, size):
            yield start, self.rows(name, start, min(start + size, last))


class _StoredShard(NamedTuple):
    path: Path
    key: str
    rows: range | None

    def first(self) -> int:
        return self.rows.start if self.rows else 0


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"is missing or damaged ({error})", path) from None


def verify_weights(folder: Path) -> None:
    """Verify a checkpoint's weights against its checksums. An exported model has none."""
    if (folder / CHECKSUMS).exists():
        verify(folder, prefix="model.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.name.endswith(f".bin{_INDEX}"):
        return _read_pytorch_archive(path) if path.suffix == ".bin" else dict(StoredTensors(path))
    tensors: dict[str, Tensor] = {}
    for shard in map(path.with_name, shards(path)):
        tensors |= _read_pytorch_archive(shard)
    return tensors


def _read_pytorch_archive(path: Path) -> dict[str, Tensor]:
    """`weights_only` builds tensors and plain containers, and refuses to call anything else."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {name: value for name, value in content.items() if isinstance(value, Tensor)}
    except Exception:
        cause = "is damaged, or holds more than tensors, which forerun will not run"
        raise UserError(cause, path) from None
