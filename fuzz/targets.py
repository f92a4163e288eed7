"""What is fuzzed: each target takes bytes, and may do nothing but return or raise `UserError`."""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from formats import plain
from readers import READERS
from simulator import traces

from forerun.cluster.slurm_lists import expand_nodes, expand_tasks
from forerun.files.errors import UserError
from forerun.formats.indexed_rows import read_indexed_rows
from forerun.formats.tf_checkpoint import TFCheckpoint
from forerun.formats.tf_checkpoint.table import read_table
from forerun.formats.tfrecord import read_examples
from forerun.formats.tfrecord.dataset import check
from forerun.simulator import Dimension, Network, NetworkCosts
from forerun.simulator.chakra.engine import run_trace
from forerun.simulator.chakra.reader import read_trace
from forerun.simulator.units import parse_bandwidth, parse_latency

_WEIGHTS = struct.pack("<6f", *range(6))


class Target(NamedTuple):
    run: Callable[[bytes, Path], object]
    """The path is that of a scratch file."""
    seed: bytes


def _from_file(read: Callable[[Path], object], data: bytes, path: Path) -> None:
    path.write_bytes(data)
    read(path)


def _from_text(parse: Callable[[str], object], data: bytes, _: Path) -> None:
    parse(data.decode(errors="replace"))


def _slurm_list(text: str) -> None:
    for expand in (expand_nodes, expand_tasks):
        with suppress(ValueError):  # their way of refusing
            expand(text)


def _record(payload: bytes, path: Path) -> None:
    """Framed here, since no mutation would get past a checksum."""
    path.write_bytes(plain.record(payload) * 2)
    with suppress(UserError):
        list(read_examples(path))
    check([path], lambda _: None)


def _checkpoint(block: bytes, prefix: Path) -> None:
    """Likewise."""
    Path(f"{prefix}.index").write_bytes(plain.table([block]))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(_WEIGHTS)
    checkpoint = TFCheckpoint(prefix)
    for name in checkpoint.variables:
        checkpoint.read(name)


def _indexed_rows(index: bytes, prefix: Path) -> None:
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(bytes(3))
    read_indexed_rows(str(prefix))


def _chakra(data: bytes, prefix: Path) -> None:
    """The bytes are rank 0's file, and the run is fuzzed along with the reader."""
    Path(f"{prefix}.0.et").write_bytes(data)
    Path(f"{prefix}.1.et").write_bytes(traces.trace(*_SHARED_NODES, traces.receive(4, 0, 64, [3])))
    run_trace(read_trace(prefix), NetworkCosts(Network([Dimension("Ring", 2, 1.0)])))


_SHARED_NODES = (
    traces.node(0, 1, inputs="""['[{"pg_name": "1", "ranks": [0, 1]}]']"""),
    traces.compute(1, 20, control=[0], num_ops=5, tensor_size=8),
    traces.collective(2, 4096, [1], pg_name="1"),
    traces.collective(3, 512, [2], kind=traces.ALL_GATHER, involved_dim=[True]),
)
_TOKENS = {"input_ids": [2, 300, 4, 3], "input_mask": [1] * 4, "segment_ids": [0] * 4}
_MASKS = {"masked_lm_positions": [2], "masked_lm_ids": [9], "masked_lm_weights": [1.0]}
_EXAMPLE = plain.example(_TOKENS | _MASKS | {"next_sentence_labels": [1]})
_LABELLED = {"attention_mask": [1] * 4, "token_type_ids": [0] * 4, "labels": [-100, -100, 9, -100]}
_SHAPE = b"".join(plain.field(2, plain.field(1, size)) for size in (2, 3))
_VARIABLE = plain.field(1, 1) + plain.field(2, _SHAPE) + plain.field(5, len(_WEIGHTS))
_BLOCK = plain.block(
    [(b"", plain.field(1, 1)), (b"bert/w", _VARIABLE + b"\x35" + plain.checksum(_WEIGHTS))]
)

TARGETS = {
    **{
        name: Target(partial(_from_file, reader.read), reader.clean.encode())
        for name, reader in READERS.items()
    },
    "node_list": Target(partial(_from_text, _slurm_list), b"gpu[08-10,3]r[1-2],a7"),
    "task_list": Target(partial(_from_text, _slurm_list), b"2(x3),1"),
    "bandwidth": Target(partial(_from_text, parse_bandwidth), b"2.5e1 GiB/s"),
    "latency": Target(partial(_from_text, parse_latency), b"0.5us"),
    "tfrecord": Target(
        partial(_from_file, lambda p: list(read_examples(p))), plain.record(_EXAMPLE)
    ),
    "example": Target(_record, _EXAMPLE),
    "torch_example": Target(_record, plain.example({"input_ids": [2, 300, 4, 3], **_LABELLED})),
    "model.index": Target(partial(_from_file, read_table), plain.table([_BLOCK], snappy=True)),
    "chakra": Target(_chakra, traces.trace(*_SHARED_NODES, traces.send(4, 1, 64, [3]))),
    "tf_block": Target(_checkpoint, _BLOCK),
    "analyzer_rows": Target(
        _indexed_rows, struct.pack("<9sQBQQ2i2q", b"MMIDIDX", 1, 1, 2, 0, 1, 2, 0, 1)
    ),
}
