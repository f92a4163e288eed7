"""Collators, which turn a packed batch into an encoder's inputs for any task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.data.batching.ragged import Ints, padded
from forerun.data.batching.sequences import PackedBatch
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models import attention
from forerun.models.attention import (
    GroupedLayout,
    Layout,
    ScatteredLayout,
    VariableLengthLayout,
    to_device,
)
from forerun.models.rotary import DistinctTokens, FusedRotaryLayout, RotaryLayout

_TOKEN_BUCKETS, _SELECTED_BUCKETS = 8, 32


@dataclass(frozen=True)
class Route:
    """Under token dropping `tokens` go through a layer, and the first `count` take its results."""

    tokens: Tensor
    count: int
    layout: Layout


@dataclass(frozen=True)
class EncoderInputs:
    """The ids are [tokens]: the sequences end to end, and then padding."""

    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    layout: Layout
    selected: Tensor
    """The indices of the tokens whose final states are wanted. The last layer computes no other."""
    selected_layout: Layout
    routes: Mapping[int, Route] = field(default_factory=dict)
    """The route through each layer that drops tokens."""


class _Tokens(NamedTuple):
    offsets: Ints
    positions: Ints
    """Each token's position in its sequence, whichever others were left out."""


class Collator(ABC):
    @abstractmethod
    def __call__(
        self, batch: PackedBatch, selected: Ints, kept: KeptTokens | None = None
    ) -> EncoderInputs:
        """`selected` holds ascending indices into the batch's tokens."""

    @abstractmethod
    def state_rows(self, batch: PackedBatch, selected: Ints) -> Ints:
        """Return the row of the encoder's output that each selected token gets."""

    @abstractmethod
    def tensor(self, values: NDArray[Any]) -> Tensor: ...

    def per_sequence(self, values: NDArray[Any], padding: Any) -> Tensor:
        """Move one value for each sequence to the device, padded if the sequences are."""
        return self.tensor(values)


@dataclass(frozen=True)
class PackedCollator(Collator):
    """The plain layout, which works on any device and in any precision."""

    device: torch.device
    sizes_per_doubling: int = 64
    """Counts are padded to a few sizes, so that memory and compiled code are used again."""
    rotary_window: int | None = None

    def __call__(
        self, batch: PackedBatch, selected: Ints, kept: KeptTokens | None = None
    ) -> EncoderInputs:
        positions = batch.positions
        tokens = _Tokens(batch.offsets, positions)
        queries = _Tokens(np.searchsorted(selected, batch.offsets), positions[selected])
        input_ids = self._padded_tensor(batch.input_ids)
        return EncoderInputs(
            input_ids=input_ids,
            position_ids=self._padded_tensor(positions),
            segment_ids=self._padded_tensor(batch.segment_ids),
            layout=self._layout(tokens, tokens, self._distinct(input_ids)),
            selected=self._padded_tensor(selected),
            selected_layout=self._layout(queries, tokens),
            routes=self._routes(kept, positions) if kept else {},
        )

    def state_rows(self, batch: PackedBatch, selected: Ints) -> Ints:
        return np.arange(len(selected))

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return to_device(values, self.device)

    def padded(self, count: int) -> int:
        return _round_up(count, max(8, (1 << count.bit_length()) // (2 * self.sizes_per_doubling)))

    def _routes(self, kept: KeptTokens, positions: Ints) -> dict[int, Route]:
        routes, layout = {}, None
        for layer, indices in kept.by_layer.items():
            # A layout that holds no positions serves every layer.
            if layout is None or self.rotary_window is not None:
                tokens = _Tokens(kept.offsets, positions[indices])
                layout = self._layout(tokens, tokens)
            routes[layer] = Route(self._padded_tensor(indices), len(indices), layout)
        return routes

    def _distinct(self, input_ids: Tensor) -> DistinctTokens | None:
        """Only on a CPU do the multiplies cost more than the gathering that saves them."""
        if self.rotary_window is None or not input_ids.is_cpu:
            return None
        _, firsts, owners = np.unique(input_ids.numpy(), return_index=True, return_inverse=True)
        return DistinctTokens(self._padded_tensor(firsts), self.tensor(owners))

    def _layout(
        self, queries: _Tokens, keys: _Tokens, distinct: DistinctTokens | None = None
    ) -> Layout:
        shape = queries.offsets, keys.offsets, self.padded(len(queries.positions)), self.device
        full = GroupedLayout(*shape)
        if self.rotary_window is None:
            return full
        window = attention.Window(self.rotary_window, queries.positions, keys.positions)
        local = GroupedLayout(*shape, window) if keys.positions.max() > window.radius else full
        positions = self._padded_tensor(queries.positions), self._padded_tensor(keys.positions)
        return RotaryLayout(full, local, *positions, distinct)

    def _padded_tensor(self, values: Ints) -> Tensor:
        return self.tensor(padded(values, np.array([len(values)]), self.padded(len(values)))[0])


@dataclass(frozen=True)
class Buckets:
    """The few sizes to which a compiled step's inputs are padded. They depend on the micro-batch
    alone and never on earlier ones, so that a resumed run pads as an unbroken one does."""

    capacity: int
    """The tokens of a full micro-batch."""
    length: int
    """The tokens of a full sequence."""

    def tokens(self, count: int) -> int:
        return _round_up(count, self._step)

    def sequences(self, count: int) -> int:
        """An empty sequence costs next to nothing, so there is room for twice the usual number."""
        slots = 2 * -(-self.capacity // self.length)
        return slots << ((count - 1) // slots).bit_length()

    def selected(self, count: int, tokens: int, sequences: int) -> int:
        """The other two counts are padded ones, and this one moves in step with them."""
        return sequences if count <= sequences else _round_up(count, _selected_step(tokens))

    def padding_sequences(self, tokens: int, sequences: int) -> int:
        """Return how many more sequences are sure to hold the padding."""
        return -(-max(self._step, _selected_step(tokens), sequences) // self.length)

    @property
    def _step(self) -> int:
        return _round_up(-(-self.capacity // _TOKEN_BUCKETS), 16)


def _selected_step(tokens: int) -> int:
    return _round_up(tokens // _SELECTED_BUCKETS, 8)


def _round_up(count: int, step: int) -> int:
    return max(1, -(-count // step)) * step


@dataclass(frozen=True)
class VariableLengthCollator(PackedCollator):
    """The layout of FlashAttention. Padding forms sequences of its own after the real ones."""

    buckets: Buckets | None = None
    """With these, the inputs have one of a few shapes, and hold no other number that varies."""

    def __call__(
        self, batch: PackedBatch, selected: Ints, kept: KeptTokens | None = None
    ) -> EncoderInputs:
        # A route's padding is written to the last token, which must then be padding itself.
        tokens = self.padded(len(batch.input_ids) + bool(kept))
        queries = super().padded(len(selected))
        if self.buckets:
            sequences = self.buckets.sequences(len(batch))
            queries = self.buckets.selected(len(selected), tokens, sequences)
        ids = [self._filled(each, tokens) for each in (batch.input_ids, batch.segment_ids)]
        positions, places = self._filled(batch.positions, tokens), self._filled(selected, queries)
        full = self._kernel(batch.offsets, tokens, batch.offsets, tokens, tokens)
        query_offsets = np.searchsorted(selected, batch.offsets)
        for_selected = self._kernel(query_offsets, queries, batch.offsets, tokens, tokens)

        def of_subset(kernel: Layout, subset: Ints, places: Tensor, *, has_keys: bool) -> Layout:
            if self.rotary_window is None:
                return kernel
            local = kernel
            if window := self._window(full):
                is_member = np.zeros(tokens, np.bool_)
                is_member[subset] = True
                members = self.tensor((is_member.cumsum() - 1).clip(min=0))
                is_absent = self.tensor(~is_member) if has_keys else None
                local = ScatteredLayout(window, places, members, is_absent)
            own = positions.index_select(0, places)
            return FusedRotaryLayout(kernel, local, own, own if has_keys else positions)

        layout: Layout = full
        if self.rotary_window is not None:
            layout = FusedRotaryLayout(full, self._window(full) or full, positions, positions)
        routes = {}
        if kept:
            size = self.padded(int(kept.offsets[-1]))
            kernel = self._kernel(kept.offsets, size, kept.offsets, size, tokens)
            for layer, indices in kept.by_layer.items():
                route = self._filled(indices, size, tokens - 1)
                routes[layer] = Route(route, size, of_subset(kernel, indices, route, has_keys=True))
        selected_layout = of_subset(for_selected, selected, places, has_keys=False)
        return EncoderInputs(ids[0], positions, ids[1], layout, places, selected_layout, routes)

    def padded(self, count: int) -> int:
        return self.buckets.tokens(count) if self.buckets else super().padded(count)

    def per_sequence(self, values: NDArray[Any], padding: float) -> Tensor:
        size = self.buckets.sequences(len(values)) if self.buckets else len(values)
        return self._filled(values, size, padding)

    def _kernel(
        self, query_offsets: Ints, queries: int, key_offsets: Ints, keys: int, tokens: int
    ) -> VariableLengthLayout:
        """The three counts are the padded ones of the queries, the keys and the whole batch."""
        sides, real = ((query_offsets, queries), (key_offsets, keys)), len(key_offsets) - 1
        longest = int(np.diff(key_offsets).max())
        if self.buckets:
            longest, slots = max(longest, self.buckets.length), self.buckets.sequences(real)
            added = slots - real + self.buckets.padding_sequences(tokens, slots)
        else:
            added = max(-(-(total - offsets[-1]) // longest) for offsets, total in sides)
        ends = longest * np.arange(1, added + 1)
        both = [np.append(each, (each[-1] + ends).clip(max=total)) for each, total in sides]
        bounds = [longest if self.buckets else int(np.diff(each).max()) for each in both]
        on_device = [self.tensor(each.astype(np.int32)) for each in both]
        return VariableLengthLayout(on_device[0], on_device[1], bounds[0], bounds[1])

    def _window(self, full: VariableLengthLayout) -> VariableLengthLayout | None:
        """Return None if the window spans every sequence."""
        radius = self.rotary_window
        return (
            None if radius is None or full.max_keys <= radius + 1 else replace(full, radius=radius)
        )

    def _filled(self, values: NDArray[Any], size: int, padding: float = 0) -> Tensor:
        result = np.full(size, padding, values.dtype)
        result[: len(values)] = values
        return self.tensor(result)


@dataclass(frozen=True)
class FixedCollator(Collator):
    """Pads every batch to [sequences, length], for a device that compiles each shape."""

    device: torch.device
    sequences: int
    length: int
    prediction_slots: int
    shard: Callable[[Sequence[Tensor]], None]

    def __call__(
        self, batch: PackedBatch, selected: Ints, kept: KeptTokens | None = None
    ) -> EncoderInputs:
        assert kept is None
        lengths = np.pad(np.diff(batch.offsets), (0, self.sequences - len(batch)))
        is_key = np.arange(self.length) < np.maximum(lengths, 1)[:, np.newaxis]
        layout = attention.PaddedLayout(self.tensor(is_key[:, np.newaxis, np.newaxis, :]))
        ids = [
            self.tensor(padded(values, lengths, self.length).ravel())
            for values in (batch.input_ids, batch.positions, batch.segment_ids)
        ]
        indices = np.repeat(self.length * np.arange(self.sequences), self.prediction_slots + 1)
        indices[self.state_rows(batch, selected)] += batch.positions[selected]
        return EncoderInputs(ids[0], ids[1], ids[2], layout, self.tensor(indices), layout)

    def state_rows(self, batch: PackedBatch, selected: Ints) -> Ints:
        """Each sequence has a slot for its [CLS] and `prediction_slots` more."""
        counts = np.diff(np.searchsorted(selected, batch.offsets))
        return np.flatnonzero(np.arange(self.prediction_slots + 1) < counts[:, np.newaxis])

    def tensor(self, values: NDArray[Any]) -> Tensor:
        tensor = to_device(values, self.device)
        self.shard([tensor])
        return tensor

    def per_sequence(self, values: NDArray[Any], padding: Any) -> Tensor:
        return self.tensor(padded(values, np.array([len(values)]), self.sequences, padding)[0])
