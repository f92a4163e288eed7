"""Attention within each of many sequences that lie end to end.

A layout says which queries and keys belong together. It is made once for a batch, ahead of the
step, and serves every layer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from forerun.data.batching.ragged import ranges
from forerun.models.dropout import dropout, drops_cheaply
from forerun.models.short_attention import GroupedAttention, HeadGroup

Ints = NDArray[np.int64]
_GROUPS = 8
_SHORTEST_BLOCK = 64
# cuDNN, which torch prefers on Hopper, plans for up to a second whenever it meets a new shape.
_DENSE_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HEAD_SIZE_MULTIPLE = 8
_ABSENT_KEY_SCORE = -30_000.0  # This fits in fp16, and its share of a softmax is exactly 0.


class Layout(Protocol):
    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        """Map [queries, heads, size] and [tokens, 2, heads, size] to [queries, heads, size].
        Both inputs may end in padding, whose results mean nothing."""


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class _LengthGroup:
    sequences: int
    queries: int
    keys: int
    key_mask: Tensor | None  # [sequences, 1, 1 or queries, keys], true where attention may go

    def by_head(self, heads: int) -> HeadGroup:
        bias = np.zeros(1, np.float32)
        if self.key_mask is not None:
            bias = np.where(self.key_mask.numpy()[:, 0], bias, -np.inf).repeat(heads, axis=0)
        return HeadGroup(self.sequences * heads, self.queries, self.keys, torch.from_numpy(bias))


class _HeadRows(NamedTuple):
    """A layout's indices for tensors with a row for each head of each token."""

    queries: Tensor
    keys_values: Tensor
    results: Tensor
    groups: list[HeadGroup]


class _Runs(NamedTuple):
    starts: Ints
    counts: Ints


class Window(NamedTuple):
    """A query attends to keys at most `radius` positions away. Padding has no positions here."""

    radius: int
    query_positions: Ints
    key_positions: Ints


class GroupedLayout:
    """Attention on any device. Sequences of about the same length are padded and attend as one
    dense batch, so the work follows the sum of the squared lengths. With a window, blocks of a
    sequence take the place of sequences, and the work follows the length."""

    def __init__(
        self,
        query_offsets: Ints,
        key_offsets: Ints,
        padded_queries: int,
        device: torch.device,
        window: Window | None = None,
    ) -> None:
        query_runs = _Runs(query_offsets[:-1], np.diff(query_offsets))
        key_runs = _Runs(key_offsets[:-1], np.diff(key_offsets))
        if window and len(window.query_positions):
            query_runs, key_runs = _blocks(query_runs, key_runs, window)
        else:
            window = None
        classes = length_classes(key_runs.counts)
        self._groups: list[_LengthGroup] = []
        query_indices, key_indices = [], []
        results = np.zeros(padded_queries, np.int64)
        slots = 0
        for length_class in np.unique(classes):
            members = np.flatnonzero(classes == length_class)
            queries, real_queries = _rows(query_runs.starts[members], query_runs.counts[members])
            keys, real_keys = _rows(key_runs.starts[members], key_runs.counts[members])
            allowed = real_keys[:, None, :]
            if window:
                query_at, key_at = window.query_positions[queries], window.key_positions[keys]
                is_near = np.abs(query_at[:, :, None] - key_at[:, None, :]) <= window.radius
                allowed = allowed & (is_near | ~real_queries[:, :, None])
            mask = None if allowed.all() else to_device(allowed[:, None], device)
            self._groups.append(_LengthGroup(len(members), queries.shape[1], keys.shape[1], mask))
            results[queries[real_queries]] = slots + np.flatnonzero(real_queries)
            slots += queries.size
            query_indices.append(queries.ravel())
            key_indices.append(keys.ravel())
        self._query_indices = to_device(np.concatenate(query_indices), device)
        self._key_indices = to_device(np.concatenate(key_indices), device)
        self._results = to_device(results, device)
        self._head_rows: _HeadRows | None = None

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        if drops_cheaply(queries, dropout_rate) and queries.dtype == torch.float32:
            return self._attend_by_head(queries, keys_values, dropout_rate)
        groups = self._groups
        by_query = queries.index_select(0, self._query_indices)
        by_key = keys_values.index_select(0, self._key_indices)
        contexts = []
        for group, q, kv in zip(
            groups,
            by_query.split([group.sequences * group.queries for group in groups]),
            by_key.split([group.sequences * group.keys for group in groups]),
            strict=True,
        ):
            q = q.unflatten(0, (group.sequences, group.queries)).transpose(1, 2)
            k, v = (x.transpose(1, 2) for x in kv.unflatten(0, (group.sequences, -1)).unbind(2))
            context = _dense_attention(q, k, v, group.key_mask, dropout_rate)
            contexts.append(context.transpose(1, 2).flatten(0, 1))
        joined = contexts[0] if len(contexts) == 1 else torch.cat(contexts)
        return joined.index_select(0, self._results)

    def _attend_by_head(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        _, heads, size = queries.shape
        rows = self._head_rows = self._head_rows or self._rows_by_head(heads)
        q = queries.reshape(-1, size).index_select(0, rows.queries)
        k, v = keys_values.reshape(-1, size).index_select(0, rows.keys_values).chunk(2)
        attention: Any = GroupedAttention
        context: Tensor = attention.apply(q, k, v, rows.groups, dropout_rate)
        return context.index_select(0, rows.results).view(-1, heads, size)

    def _rows_by_head(self, heads: int) -> _HeadRows:
        def by_head(tokens: Ints, lengths: Ints) -> tuple[Ints, Ints]:
            """Return each row's token and head, for sequences of these padded lengths."""
            starts, repeated = lengths.cumsum() - lengths, lengths.repeat(heads)
            owners = np.tile(np.arange(heads), len(lengths)).repeat(repeated)
            return tokens[ranges(starts.repeat(heads), repeated)], owners

        counts = [group.sequences for group in self._groups]
        query_lengths = np.repeat([group.queries for group in self._groups], counts)
        key_lengths = np.repeat([group.keys for group in self._groups], counts)
        slots, query_heads = by_head(np.arange(len(self._query_indices)), query_lengths)
        keys, key_heads = by_head(self._key_indices.numpy(), key_lengths)
        keys = 2 * heads * keys + key_heads
        places = np.empty((len(self._query_indices), heads), np.int64)
        places[slots, query_heads] = np.arange(len(slots))
        return _HeadRows(
            torch.from_numpy(heads * self._query_indices.numpy()[slots] + query_heads),
            torch.from_numpy(np.concatenate([keys, keys + heads])),
            torch.from_numpy(places[self._results.numpy()].ravel()),
            [group.by_head(heads) for group in self._groups],
        )


def block_size(radius: int) -> int:
    """Under a window, the queries of so many positions attend together."""
    return max(2 * radius, _SHORTEST_BLOCK)


def _blocks(query_runs: _Runs, key_runs: _Runs, window: Window) -> tuple[_Runs, _Runs]:
    """Return the queries of each block of positions, and the keys within their window."""
    size = block_size(window.radius)
    # Sequences are set so far apart on one line that no window spans two.
    gap = (int(window.key_positions.max()) // size + 2) * size
    queries, keys = (
        np.repeat(np.arange(len(runs.counts)) * gap, runs.counts) + positions
        for runs, positions in (
            (query_runs, window.query_positions),
            (key_runs, window.key_positions),
        )
    )
    _, starts, counts = np.unique(queries // size, return_index=True, return_counts=True)
    firsts = np.searchsorted(keys, queries[starts] - window.radius)
    lasts = np.searchsorted(keys, queries[starts + counts - 1] + window.radius, "right")
    return _Runs(starts, counts), _Runs(firsts, lasts - firsts)


def length_classes(lengths: Ints) -> Ints:
    """Sequences of one class attend together."""
    classes: Ints = (lengths * _GROUPS - 1) // lengths.max()
    return classes


def _rows(starts: Ints, lengths: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the runs' indices as [runs, longest], padded with 0, and which of them are real."""
    columns = np.arange(max(1, lengths.max()))
    real = columns < lengths[:, None]
    return (starts[:, None] + columns) * real, real


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    if q.device.type == "cuda":
        with sdpa_kernel(_DENSE_CUDA_KERNELS):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=rate)
    if not rate:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=rate)
    # Only CUDA's fused kernels have dropout, and this is faster than torch's own fallback.
    # Made contiguous before it is transposed, k is copied by rows and not value by value.
    scores = (q.contiguous() * q.shape[-1] ** -0.5) @ k.contiguous().transpose(2, 3)
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
    return dropout(scores.softmax(-1), rate) @ v


@dataclass(frozen=True)
class VariableLengthLayout:
    """FlashAttention's variable-length kernel, which needs no mask.

    The offsets are int32 [sequences + 1]. The kernel leaves a row outside them uninitialized, in
    the result and in the gradients, so they must cover the padding too. A sequence may be empty.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    max_queries: int
    max_keys: int
    """No sequence is longer. The bounds only size the kernel's grid, so they need not be tight."""
    radius: int | None = None
    """The sliding window. It counts rows, so the queries must be the same tokens as the keys."""

    @staticmethod
    def works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
        return (
            device.type == "cuda"
            and dtype != torch.float32
            and head_size % _HEAD_SIZE_MULTIPLE == 0
            and head_size <= 128
            and torch.cuda.get_device_capability(device) >= (8, 0)
            and torch.backends.cuda.is_flash_attention_available()
        )

    def attend(
        self, queries: Tensor, keys_values: Tensor, dropout_rate: float, scale: float | None = None
    ) -> Tensor:
        keys, values = keys_values.unbind(1)
        # `varlen_attn` wraps this operator, but does not pass a dropout rate on to it.
        context: Tensor = torch.ops.aten._flash_attention_forward(
            queries,
            keys,
            values,
            self.query_offsets,
            self.key_offsets,
            self.max_queries,
            self.max_keys,
            dropout_p=dropout_rate,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            window_size_left=self.radius,
            window_size_right=self.radius,
        )[0]
        return context


@dataclass(frozen=True)
class ScatteredLayout:
    """A sliding window for a subset of the tokens: the last layer's selected queries, or those that
    token dropping keeps. The kernel's window counts rows, so the subset is put back in its places
    among all the tokens, and the results of the other places are discarded."""

    window: VariableLengthLayout
    places: Tensor
    """[subset] the index of each member among all the tokens."""
    members: Tensor
    """[tokens] the member at each place, or any member where there is none."""
    is_absent: Tensor | None = None
    """[tokens] true where there is no member, if the keys are the subset too."""

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        size, queries = queries.shape[-1], queries.index_select(0, self.members)
        if self.is_absent is not None:
            # The kernel takes no mask, so an added dimension gives absent keys a very low score.
            added = 0, _HEAD_SIZE_MULTIPLE
            queries = F.pad(queries, added, value=1.0)
            keys_values = F.pad(keys_values.index_select(0, self.members), added)
            keys_values[:, 0, :, size] = self.is_absent[:, None] * _ABSENT_KEY_SCORE
        context = self.window.attend(queries, keys_values, dropout_rate, scale=size**-0.5)
        return context[..., :size].index_select(0, self.places)


class PaddedLayout:
    """Sequences that are already padded to one length."""

    def __init__(self, key_mask: Tensor) -> None:
        self._key_mask = key_mask  # [sequences, 1, 1, keys], true for real keys

    def attend(self, queries: Tensor, keys_values: Tensor, dropout_rate: float) -> Tensor:
        rows = len(self._key_mask), -1
        q, k, v = (x.unflatten(0, rows).transpose(1, 2) for x in (queries, *keys_values.unbind(1)))
        return _dense_attention(q, k, v, self._key_mask, dropout_rate).transpose(1, 2).flatten(0, 1)
