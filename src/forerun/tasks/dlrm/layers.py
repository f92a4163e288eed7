"""A DLRM's layers in the simulator's stages: forward, weight gradient and input gradient.

Autograd computes a layer's two gradients in one call, which leaves no place to start an exchange
between them. So these derivatives are written out, and the tests compare them with autograd's.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import EmbeddingExchange, FusedTables, table_numbers
from forerun.distributed.placement import Placement
from forerun.distributed.rings import Handle
from forerun.models.dlrm.model import Interaction, LowRankCross
from forerun.tasks.dlrm.batches import ClickBatch
from forerun.training.optim.sparse import RowOptimizer


class ReplicatedLayer:
    """A layer that every rank has. Its gradients share a buffer, so one all-reduce carries all."""

    def __init__(self, module: nn.Module, optimizer: Optimizer) -> None:
        parameters = list(module.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self.optimizer, self.gradient = optimizer, parameters[0].new_zeros(sum(sizes))
        self._gradients = list(map(Tensor.view_as, self.gradient.split(sizes), parameters))
        for parameter, gradient in zip(parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def update(self, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()


class DenseLayer(ReplicatedLayer):
    """A linear map and its ReLU. The first layer of the top MLP begins with the dot products."""

    def __init__(
        self,
        linear: nn.Linear,
        optimizer: Optimizer,
        *,
        relu: bool = True,
        interaction: Interaction | None = None,
    ) -> None:
        super().__init__(linear, optimizer)
        self._weight, self._bias = linear.weight.detach(), linear.bias.detach()
        self._grad_weight, self._grad_bias = self._gradients
        self._relu, self._interaction = relu, interaction

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `[samples, in]`, or the interaction's `[samples, vectors, dim]`, to the outputs."""
        self._vectors = inputs
        self._inputs = self._interaction(inputs) if self._interaction else inputs
        outputs = torch.addmm(self._bias, self._inputs, self._weight.T)
        self._outputs = outputs.relu_() if self._relu else outputs
        return self._outputs

    def weight_gradient(self, grad_output: Tensor) -> None:
        if self._relu:
            grad_output = torch.ops.aten.threshold_backward(grad_output, self._outputs, 0)
        self._grad_output = grad_output
        torch.mm(grad_output.T, self._inputs, out=self._grad_weight)
        torch.sum(grad_output, dim=0, out=self._grad_bias)

    def input_gradient(self) -> Tensor:
        gradient = self._grad_output @ self._weight
        if self._interaction:
            return self._interaction.input_gradient(self._vectors, gradient)
        return gradient


class CrossInput:
    """The `[samples, width]` input of a cross network. Every layer multiplies by it, and so adds
    to its gradient."""

    values: Tensor
    gradient: Tensor | None = None


class CrossLayer(ReplicatedLayer):
    """The output is `first * up(down(inputs)) + inputs`, where `first` is the network's input."""

    def __init__(
        self, cross: LowRankCross, optimizer: Optimizer, first: CrossInput, *, is_first: bool
    ) -> None:
        super().__init__(cross, optimizer)
        self._down, self._up, self._bias = (each.detach() for each in cross.parameters())
        self._grad_down, self._grad_up, self._grad_bias = self._gradients
        self._first, self._is_first = first, is_first

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `[samples, width]`, in the first layer `[samples, vectors, dim]`, to the former."""
        self._shape, self._inputs = inputs.shape, inputs.flatten(1)
        if self._is_first:
            self._first.values, self._first.gradient = self._inputs, None
        self._low = self._inputs @ self._down.T  # [samples, rank]
        self._gate = torch.addmm(self._bias, self._low, self._up.T)
        return torch.addcmul(self._inputs, self._first.values, self._gate)

    def weight_gradient(self, grad_output: Tensor) -> None:
        self._grad_output, grad_gate = grad_output, grad_output * self._first.values
        self._grad_low = grad_gate @ self._up
        torch.mm(grad_gate.T, self._low, out=self._grad_up)
        torch.sum(grad_gate, dim=0, out=self._grad_bias)
        torch.mm(self._grad_low.T, self._inputs, out=self._grad_down)

    def input_gradient(self) -> Tensor:
        """The gate and the output's gradient have served by now, so their memory is used again."""
        first = self._first
        if first.gradient is None:
            first.gradient = self._gate.mul_(self._grad_output)
        else:
            first.gradient.addcmul_(self._gate, self._grad_output)
        gradient = self._grad_output.addmm_(self._grad_low, self._down)
        return gradient.add_(first.gradient).view(self._shape) if self._is_first else gradient


class EmbeddingLayer:
    """The embedding tables. The all-to-all brings back the shards' gradient. That of the replicated
    tables need not wait for it, and is all-reduced like a dense layer's."""

    def __init__(
        self,
        placement: Placement,
        dim: int,
        make_optimizer: Callable[[Tensor], RowOptimizer],
        context: ParallelContext,
        ring: int,
    ) -> None:
        self.sharded = FusedTables(placement.shards[context.rank], dim, context.device)
        self.replicated = FusedTables(placement.replicated, dim, context.device)
        self.optimizers = {
            stack: make_optimizer(stack.weight) for stack in (self.sharded, self.replicated)
        }
        self.gradient = torch.zeros_like(self.replicated.weight)
        self._exchange = EmbeddingExchange(placement, context, ring)
        self._tables = len(placement.tables)
        self._replicated_tables = table_numbers(placement.replicated, context.device)
        self._replicated_rows = torch.arange(len(self.gradient), device=context.device)

    def forward(self, batch: ClickBatch) -> None:
        self._batch = batch
        self._pooled_shards = self.sharded.pool(batch.sharded.pooling, batch.size)
        self._pooled_replicas = self.replicated.pool(batch.replicated.pooling, len(batch.dense))

    def send_pooled(self) -> Handle:
        return self._exchange.send_pooled(self._pooled_shards)

    def vectors(self, bottom: Tensor) -> Tensor:
        """Stack `bottom` and the received vectors into `[local samples, 1 + tables, dim]`."""
        vectors = bottom.new_zeros(len(bottom), 1 + self._tables, bottom.shape[1])
        vectors[:, 0] = bottom
        pooled = vectors[:, 1:]
        pooled.index_copy_(1, self._replicated_tables, self._pooled_replicas)
        self._exchange.add_received(pooled)
        self.scale(pooled)
        return vectors

    def scale(self, pooled: Tensor) -> None:
        """Turn sums into means, in `[local samples, tables, dim]` or in its gradient. Only the
        receiver can do that, since a table that is split by rows arrives in parts."""
        if self._batch.scales is not None:
            pooled.mul_(self._batch.scales)

    def send_gradient(self, grad_pooled: Tensor) -> Handle:
        handle, self._shard_gradient = self._exchange.send_gradient(grad_pooled)
        return handle

    def weight_gradient(self, grad_pooled: Tensor) -> None:
        """Compute the replicated tables' gradient from `[local samples, tables, dim]`."""
        grad_bags = grad_pooled.index_select(1, self._replicated_tables).flatten(0, 1)
        self.gradient.zero_().index_copy_(0, *self._batch.replicated.row_gradients(grad_bags))

    def update(self, learning_rate: float) -> None:
        rows, gradient = self._batch.sharded.row_gradients(self._shard_gradient.flatten(0, 1))
        self.optimizers[self.sharded].step(rows, gradient, learning_rate)
        self.optimizers[self.replicated].step(self._replicated_rows, self.gradient, learning_rate)
