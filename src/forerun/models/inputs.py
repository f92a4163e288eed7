"""A batch of examples as tensors, ready for an encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from forerun.data.batching.ragged import Ints, padded
from forerun.data.batching.sequences import Batch
from forerun.data.batching.token_dropping import KeptTokens
from forerun.models.attention import (
    GroupedLayout,
    Layout,
    RowLayout,
    VariableLengthLayout,
    Window,
    to_device,
)
from forerun.models.rotary import RotaryLayout

NO_LABEL = -100


@dataclass(frozen=True)
class Route:
    """The tokens that go through a layer which the others skip."""

    tokens: Tensor
    count: int
    """The rest of `tokens` is padding."""
    layout: Layout


class NegativeSamples(NamedTuple):
    """A `WordSample` on the device."""

    ids: Tensor
    log_weights: Tensor


@dataclass(frozen=True)
class EncoderInputs:
    input_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    layout: Layout
    selected: Tensor
    """The tokens whose final states are wanted. The last layer works on these alone."""
    selected_layout: Layout
    labels: Tensor
    """For each selected token, its true id, or NO_LABEL."""
    pair_rows: Tensor | None = None
    """Which of the selected tokens are each example's [CLS]."""
    pair_labels: Tensor | None = None
    routes: Mapping[int, Route] = field(default_factory=dict, kw_only=True)
    """For each layer that drops tokens."""
    rivals: NegativeSamples | None = field(default=None, kw_only=True)
    """The words that labels compete with, if not the whole vocabulary."""


class _Tokens(NamedTuple):
    offsets: Ints
    positions: Ints
    """Each one's place in its example, whichever others were left out."""


class Collate(Protocol):
    def __call__(self, batch: Batch, kept: KeptTokens | None = None) -> EncoderInputs: ...


def _selection(batch: Batch) -> tuple[Ints, Ints, Ints]:
    """The masked tokens, after [CLS] where there are pairs; their labels; each example's first."""
    firsts = np.searchsorted(batch.masked_positions, batch.offsets)
    if batch.pair_labels is None:
        return batch.masked_positions, batch.masked_labels, firsts
    return (
        np.insert(batch.masked_positions, firsts[:-1], batch.offsets[:-1]),
        np.insert(batch.masked_labels, firsts[:-1], NO_LABEL),
        firsts + np.arange(len(firsts)),
    )


@dataclass(frozen=True)
class Collator:
    """Examples end to end."""

    device: torch.device
    variable_length: bool = False
    sizes_per_doubling: int = 64
    """Counts are padded to a few sizes, so that memory and compiled code are used again."""
    reach: int | None = None
    """For a model with rotary positions, how far its local layers look."""

    def __call__(self, batch: Batch, kept: KeptTokens | None = None) -> EncoderInputs:
        selected, labels, firsts = _selection(batch)
        tokens, queries = self.padded(len(batch.input_ids)), self.padded(len(selected))
        pairs = () if batch.pair_labels is None else (firsts[:-1], batch.pair_labels)
        positions = batch.positions
        everyone = _Tokens(batch.offsets, positions)
        return EncoderInputs(
            self._tensor(batch.input_ids, tokens),
            self._tensor(positions, tokens),
            self._tensor(batch.segment_ids, tokens),
            self._layout(everyone, everyone),
            self._tensor(selected, queries),
            self._layout(_Tokens(firsts, positions[selected]), everyone),
            self._tensor(labels, queries, NO_LABEL),
            *(self._tensor(each, len(batch)) for each in pairs),
            routes=self._routes(kept, positions) if kept else {},
        )

    def _routes(self, kept: KeptTokens, positions: Ints) -> dict[int, Route]:
        count, routes, layout = int(kept.offsets[-1]), {}, None
        for layer, tokens in kept.by_layer.items():
            if layout is None or self.reach is not None:  # without positions, one serves them all
                layout = self._layout(*[_Tokens(kept.offsets, positions[tokens])] * 2)
            routes[layer] = Route(self._tensor(tokens, self.padded(count)), count, layout)
        return routes

    def padded(self, count: int) -> int:
        step = max(8, (1 << count.bit_length()) // (2 * self.sizes_per_doubling))
        return max(1, -(-count // step)) * step

    def _layout(self, queries: _Tokens, keys: _Tokens) -> Layout:
        shape = queries.offsets, keys.offsets, self.padded(len(queries.positions)), self.device
        full = VariableLengthLayout(*shape) if self.variable_length else GroupedLayout(*shape)
        if self.reach is None:
            return full
        window = Window(self.reach, queries.positions, keys.positions)
        local = GroupedLayout(*shape, window) if keys.positions.max() > self.reach else full
        places = (self._tensor(each, self.padded(len(each))) for _, each in (queries, keys))
        return RotaryLayout(full, local, *places)

    def _tensor(self, values: Ints, size: int, padding: int = 0) -> Tensor:
        return to_device(padded(values, np.array([len(values)]), size, padding)[0], self.device)


@dataclass(frozen=True)
class FixedCollator:
    """An example to a row, and always the same shapes, for a device that compiles each shape."""

    device: torch.device
    rows: int
    length: int
    prediction_slots: int
    shard: Callable[[Sequence[Tensor]], None]

    def __call__(self, batch: Batch, kept: KeptTokens | None = None) -> EncoderInputs:
        assert kept is None
        selected, labels, firsts = _selection(batch)
        spare = 0, self.rows - len(batch)
        lengths, counts = np.pad(np.diff(batch.offsets), spare), np.pad(np.diff(firsts), spare)
        width, row_numbers = self.prediction_slots + 1, np.arange(self.rows)
        within = padded(batch.positions[selected], counts, width)
        is_key = np.arange(self.length) < np.maximum(lengths, 1)[:, np.newaxis]
        arrays = [
            is_key[:, np.newaxis, np.newaxis, :],
            *(
                padded(values, lengths, self.length).ravel()
                for values in (batch.input_ids, batch.positions, batch.segment_ids)
            ),
            (within + self.length * row_numbers[:, np.newaxis]).ravel(),
            padded(labels, counts, width, NO_LABEL).ravel(),
        ]
        if batch.pair_labels is not None:
            arrays += [
                width * row_numbers,
                np.pad(batch.pair_labels, spare, constant_values=NO_LABEL),
            ]
        tensors = [to_device(array, self.device) for array in arrays]
        self.shard(tensors)
        key_mask, ids, positions, segments, places, *all_labels = tensors
        layout = RowLayout(key_mask)
        return EncoderInputs(ids, positions, segments, layout, places, layout, *all_labels)
