"""Collators, which turn a packed batch into an encoder's inputs for any task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.data.batching.ragged import Ints, padded
from forerun.data.batching.sequences import PackedBatch
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models import attention
from forerun.models.attention import GroupedLayout, Layout, VariableLengthLayout, to_device
from forerun.models.rotary import RotaryLayout


@dataclass(frozen=True)
class Route:
    """Under token dropping, the first `count` of `tokens` go through a layer; the rest pad."""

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

    def per_sequence(self, values: Ints, padding: int) -> Tensor:
        """Move one value for each sequence to the device, padded if the sequences are."""
        return self.tensor(values)


@dataclass(frozen=True)
class PackedCollator(Collator):
    device: torch.device
    variable_length: bool = False
    sizes_per_doubling: int = 64
    """Counts are padded to a few sizes, so that memory and compiled code are used again."""
    rotary_window: int | None = None

    def __call__(
        self, batch: PackedBatch, selected: Ints, kept: KeptTokens | None = None
    ) -> EncoderInputs:
        positions = batch.positions
        tokens = _Tokens(batch.offsets, positions)
        queries = _Tokens(np.searchsorted(selected, batch.offsets), positions[selected])
        return EncoderInputs(
            input_ids=self._padded_tensor(batch.input_ids),
            position_ids=self._padded_tensor(positions),
            segment_ids=self._padded_tensor(batch.segment_ids),
            layout=self._layout(tokens, tokens),
            selected=self._padded_tensor(selected),
            selected_layout=self._layout(queries, tokens),
            routes=self._routes(kept, positions) if kept else {},
        )

    def state_rows(self, batch: PackedBatch, selected: Ints) -> Ints:
        return np.arange(len(selected))

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return to_device(values, self.device)

    def padded(self, count: int) -> int:
        step = max(8, (1 << count.bit_length()) // (2 * self.sizes_per_doubling))
        return max(1, -(-count // step)) * step

    def _routes(self, kept: KeptTokens, positions: Ints) -> dict[int, Route]:
        routes, layout = {}, None
        for layer, indices in kept.by_layer.items():
            # A layout that holds no positions serves every layer.
            if layout is None or self.rotary_window is not None:
                tokens = _Tokens(kept.offsets, positions[indices])
                layout = self._layout(tokens, tokens)
            routes[layer] = Route(self._padded_tensor(indices), len(indices), layout)
        return routes

    def _layout(self, queries: _Tokens, keys: _Tokens) -> Layout:
        shape = queries.offsets, keys.offsets, self.padded(len(queries.positions)), self.device
        full = VariableLengthLayout(*shape) if self.variable_length else GroupedLayout(*shape)
        if self.rotary_window is None:
            return full
        window = attention.Window(self.rotary_window, queries.positions, keys.positions)
        local = GroupedLayout(*shape, window) if keys.positions.max() > window.radius else full
        positions = self._padded_tensor(queries.positions), self._padded_tensor(keys.positions)
        return RotaryLayout(full, local, *positions)

    def _padded_tensor(self, values: Ints) -> Tensor:
        return self.tensor(padded(values, np.array([len(values)]), self.padded(len(values)))[0])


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

    def per_sequence(self, values: Ints, padding: int) -> Tensor:
        return self.tensor(padded(values, np.array([len(values)]), self.sequences, padding)[0])
