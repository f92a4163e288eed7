"""The kernels that steps are made of, and the work that each does at any shape.

A profile times each at a few shapes. The counts need only be in proportion for that; they are
taken literally only for a device that is known from its data sheet alone.
"""

from collections.abc import Callable
from typing import NamedTuple


class Work(NamedTuple):
    """What a kernel does in its forward and backward pass together."""

    calls: float
    flops: float = 0.0
    activation_bytes: float = 0.0
    weight_bytes: float = 0.0


class Kernel(NamedTuple):
    work: Callable[..., Work]
    backward_share: float
    is_fp32: bool = False  # The kernel runs in fp32 whatever the run's precision.

    @property
    def dimensions(self) -> int:
        return self.work.__code__.co_argcount


_CACHE_BYTES = 32 << 20


def _linear(rows: float, inputs: float, outputs: float) -> Work:
    parameters = inputs * outputs
    return Work(6, 6 * rows * parameters, 12 * rows * (inputs + outputs), 12 * parameters)


def _mixer(tokens: float, width: float, inner: float) -> Work:
    size = width * (width + 2 * inner)
    return Work(30, 6 * tokens * size, 4 * tokens * (30 * width + 11 * inner), 12 * size)


def _attention(groups: float, queries: float, keys: float, scores: float, width: float) -> Work:
    return Work(12 + 12 * groups, 14 * scores * width, 4 * width * (18 * queries + 22 * keys))


def _attention_with_dropout(
    groups: float, queries: float, keys: float, scores: float, width: float
) -> Work:
    return Work(12 + 36 * groups, 14 * scores * width, 4 * width * (22 * queries + 30 * keys))


def _embeddings(tokens: float, width: float, vocab_size: float) -> Work:
    return Work(20, 0, 100 * tokens * width, 4 * vocab_size * width)


def _vocabulary(rows: float, width: float, vocab_size: float) -> Work:
    return Work(40, 6 * rows * width * vocab_size, 48 * rows * vocab_size, 20 * width * vocab_size)


def _optimizer(calls_per_tensor: int, bytes_per_parameter: int) -> Kernel:
    def work(tensors: float, parameters: float) -> Work:
        return Work(20 + calls_per_tensor * tensors, weight_bytes=bytes_per_parameter * parameters)

    return Kernel(work, 0, is_fp32=True)


def _muon(matrices: float, rows: float, columns: float) -> Work:
    short, size = min(rows, columns), matrices * rows * columns
    return Work(40 + 5 * matrices, 10 * short * (2 * size + matrices * short**2), 160 * size)


def _interaction(rows: float, vectors: float, dim: float) -> Work:
    """Each row is a product of its own, which costs about as much to start as 150 pairs."""
    pairs = rows * vectors**2
    return Work(12, 4 * pairs * dim, 16 * rows * vectors * dim, 24 * (pairs + 150 * rows))


def _pooling(bags: float, lookups: float, dim: float, table_rows: float) -> Work:
    """The FLOPs stand for all the work that is done once for each id."""
    return Work(
        4, bags + lookups, 8 * dim * (bags + lookups), _miss_bytes(lookups, dim, table_rows)
    )


def _row_update(rows: float, dim: float, table_rows: float) -> Work:
    return Work(12, 8 * rows, 44 * rows * dim, _miss_bytes(rows, dim, table_rows))


def _miss_bytes(rows: float, dim: float, table_rows: float) -> float:
    """Estimate the bytes that reading `rows` rows of a table fetches from outside the cache."""
    size = 4 * dim * table_rows
    return rows * (64 + 4 * dim) * size / (size + _CACHE_BYTES)


def _routing(samples: float, tables: float, dim: float) -> Work:
    return Work(20, 4 * samples * tables, 48 * samples * tables * dim)


def _click_batch(samples: float, columns: float, lookups: float) -> Work:
    return Work(60, 100 * samples, 200 * lookups, 8 * samples * columns)


KERNELS = {
    "stream": Kernel(lambda size_bytes: Work(1, 0, size_bytes), 0, is_fp32=True),
    "linear": Kernel(_linear, 2 / 3),
    "mixer": Kernel(_mixer, 2 / 3),
    "dropout": Kernel(lambda values: Work(4, 0, 24 * values), 1 / 3),
    "attention": Kernel(_attention, 0.7),
    "attention_with_dropout": Kernel(_attention_with_dropout, 0.6),
    "embeddings": Kernel(_embeddings, 0.6),
    "vocabulary": Kernel(_vocabulary, 0.05),
    "adamw": _optimizer(1, 40),
    "bert_adam": _optimizer(8, 120),
    "lamb": _optimizer(30, 140),
    "muon": Kernel(_muon, 0),
    "dense": Kernel(_linear, 2 / 3, is_fp32=True),
    "dense_update": Kernel(lambda parameters: Work(8, 0, 20 * parameters), 0, is_fp32=True),
    "interaction": Kernel(_interaction, 0.5, is_fp32=True),
    "pooling": Kernel(_pooling, 0.5, is_fp32=True),
    "row_update": Kernel(_row_update, 0, is_fp32=True),
    "routing": Kernel(_routing, 0.4, is_fp32=True),
    "click_batch": Kernel(_click_batch, 0, is_fp32=True),
}
