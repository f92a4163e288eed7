"""The hybrid-parallel step: what is computed, sent and awaited, and in which order.

The order is that of `forerun.simulator.schedules.dlrm`, whose layer 0 is the embedding.
The layers of a cross network are the first of the top ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.distributed.context import ParallelContext
from forerun.distributed.rings import Handle
from forerun.tasks.dlrm.batches import ClickBatch
from forerun.tasks.dlrm.layers import CrossLayer, DenseLayer, EmbeddingLayer
from forerun.training.hardware import tf32_matmuls

EXCHANGE_RING = 0

TopLayer = CrossLayer | DenseLayer
Layer = TopLayer | EmbeddingLayer


class HybridSchedule:
    """Without `overlap`, each collective is awaited as soon as it has been issued."""

    def __init__(
        self,
        embedding: EmbeddingLayer,
        bottom: Sequence[DenseLayer],
        top: Sequence[TopLayer],
        context: ParallelContext,
        *,
        overlap: bool,
        tf32: bool = False,
    ) -> None:
        self.tf32 = tf32
        self.embedding, self.bottom, self.top = embedding, bottom, top
        self._context, self._overlap = context, overlap
        self.layers: list[Layer] = [embedding, *bottom, *top]
        # A ring serves in the order of issue, but the layer issued last is the one needed first.
        rings = range(context.nrings)[1:] or [EXCHANGE_RING]
        self._ring_of = {layer: rings[n % len(rings)] for n, layer in enumerate(self.layers)}
        self._reductions: dict[Layer, Handle | None] = {}
        """The layers whose update is still to come."""
        self.learning_rate = 0.0

    @torch.no_grad()
    def forward(self, batch: ClickBatch) -> Tensor:
        """Return the `[local samples]` logits."""
        self._apply_update(self.embedding)
        self.embedding.forward(batch)
        exchange = self._wait_unless_overlapped(self.embedding.send_pooled())
        with tf32_matmuls(enabled=self.tf32):
            hidden = self._forward_layers(self.bottom, batch.dense)
            exchange.wait()
            return self._forward_layers(self.top, self.embedding.vectors(hidden))[:, 0]

    @torch.no_grad()
    def backward(self, grad_logits: Tensor) -> None:
        with tf32_matmuls(enabled=self.tf32):
            self._backward(grad_logits[:, None])

    def _backward(self, gradient: Tensor) -> None:
        for layer in reversed(self.top):
            self._reduce(layer, gradient)
            gradient = layer.input_gradient()
        gradient, grad_pooled = gradient[:, 0], gradient[:, 1:]
        self.embedding.scale(grad_pooled)
        exchange = self._wait_unless_overlapped(self.embedding.send_gradient(grad_pooled))
        for layer in reversed(self.bottom):
            self._reduce(layer, gradient)
            if layer is not self.bottom[0]:  # The first layer's input is data.
                gradient = layer.input_gradient()
        self._reduce(self.embedding, grad_pooled)
        exchange.wait()

    @torch.no_grad()
    def flush(self) -> None:
        for layer in self.layers:
            self._apply_update(layer)

    def _forward_layers(self, layers: Sequence[TopLayer], hidden: Tensor) -> Tensor:
        for layer in layers:
            self._apply_update(layer)
            hidden = layer.forward(hidden)
        return hidden

    def _reduce(self, layer: Layer, grad_output: Tensor) -> None:
        """Compute the layer's weight gradient, and start to sum it over the ranks."""
        layer.weight_gradient(grad_output)
        self._reductions[layer] = None
        if layer.gradient.numel():
            context, ring = self._context, self._ring_of[layer]
            context.wait_compute(ring)
            handle = context.all_reduce_by_stream(layer.gradient, layer.gradient, ring, False)
            self._reductions[layer] = self._wait_unless_overlapped(handle)

    def _apply_update(self, layer: Layer) -> None:
        """Apply the previous step's update, which is put off until the layer is next needed."""
        if layer in self._reductions:
            if handle := self._reductions.pop(layer):
                handle.wait()
            layer.update(self.learning_rate)

    def _wait_unless_overlapped(self, handle: Handle) -> Handle:
        if not self._overlap:
            handle.wait()
        return handle
