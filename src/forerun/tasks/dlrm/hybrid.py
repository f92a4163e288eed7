"""One rank's part of a DLRM: the dense layers, some rows of the tables, and their optimizers.

This is also the loop's updater: `step` stores the learning rate, and the next forward pass updates.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import FusedTables
from forerun.distributed.placement import Placement
from forerun.distributed.shards import RowShard
from forerun.models.dlrm.model import DenseLayers, DlrmConfig, initialize_rows, table_name
from forerun.models.tensor_files import StoredTensors
from forerun.tasks.dlrm.batches import ClickBatch
from forerun.tasks.dlrm.layers import DenseLayer, EmbeddingLayer
from forerun.tasks.dlrm.schedule import EXCHANGE_RING, HybridSchedule
from forerun.training.optim.sparse import ADAGRAD_EPSILON, RowAdagrad, RowSgd
from forerun.training.optim.updater import Outcome

LocalTensor = Tensor | RowShard


class HybridDlrm:
    def __init__(
        self,
        config: DlrmConfig,
        placement: Placement,
        context: ParallelContext,
        *,
        optimizer: str,
        table_rate_factor: float,
        overlap: bool,
        tf32: bool = False,
    ) -> None:
        self.config, self.placement, self.context = config, placement, context
        self._dense = dense = DenseLayers(config).to(context.device)
        self._optimizers: list[Optimizer] = []

        def layer(linear: nn.Linear) -> DenseLayer:
            self._optimizers.append(_dense_optimizer(optimizer, linear))
            interaction = dense.interaction if linear is dense.top[0] else None
            relu = linear is not dense.top[-1]
            return DenseLayer(linear, self._optimizers[-1], relu=relu, interaction=interaction)

        row_optimizer = RowAdagrad if optimizer == "adagrad" else RowSgd
        self._tables = EmbeddingLayer(
            placement,
            config.embedding_dim,
            partial(row_optimizer, lr_factor=table_rate_factor),
            context,
            EXCHANGE_RING,
        )
        bottom = [layer(linear) for linear in dense.bottom]  # type: ignore[arg-type]
        top = [layer(linear) for linear in dense.top]  # type: ignore[arg-type]
        self.schedule = HybridSchedule(
            self._tables, bottom, top, context, overlap=overlap, tf32=tf32
        )

    def logits(self, batch: ClickBatch) -> Tensor:
        """Return `[local samples]` logits. Autograd stops there, and the schedule takes over."""
        self._logits = self.schedule.forward(batch).requires_grad_()
        return self._logits

    def accumulating(self, no_sync: bool) -> AbstractContextManager[object]:
        assert not no_sync, "a DLRM's step is a single micro-batch"
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.schedule.backward(*torch.autograd.grad(loss, self._logits))

    def step(self, learning_rate: float) -> Outcome:
        self.schedule.learning_rate = learning_rate
        return Outcome.APPLIED

    def flush(self) -> None:
        self.schedule.flush()

    def weights(self) -> dict[str, LocalTensor]:
        local: dict[str, LocalTensor] = dict(self._dense.state_dict())
        for stack in self._tables.optimizers:
            local.update(self._by_table(stack, stack.weight))
        return local

    def state(self) -> dict[str, LocalTensor]:
        names: dict[Tensor, str] = {param: name for name, param in self._dense.named_parameters()}
        local: dict[str, LocalTensor] = {
            f"{names[parameter]}/{slot}": value
            for optimizer in self._optimizers
            for parameter, slots in optimizer.state.items()
            for slot, value in slots.items()
        }
        for stack, optimizer in self._tables.optimizers.items():
            for slot, stacked in optimizer.state.items():
                local |= {f"{name}/{slot}": rows for name, rows in self._by_table(stack, stacked)}
        return local

    def initialize(self, seed: int) -> None:
        self._dense.initialize(seed)
        for stack in self._tables.optimizers:
            for shard, rows in stack.by_shard(stack.weight):
                initialize_rows(rows, seed, shard.table, shard.first)

    def load_weights(self, weights: StoredTensors) -> None:
        _load_into(self.weights(), weights)

    def load_state(self, state: StoredTensors) -> None:
        _load_into(self.state(), state)

    def _by_table(self, stack: FusedTables, stacked: Tensor) -> Iterator[tuple[str, LocalTensor]]:
        for (table, first, _), rows in stack.by_shard(stacked):
            part = RowShard(rows, first, self.config.table_rows[table])
            yield table_name(table), rows if stack is self._tables.replicated else part


def _dense_optimizer(name: str, linear: nn.Linear) -> Optimizer:
    if name == "sgd":
        return torch.optim.SGD(linear.parameters())
    on_cpu = linear.weight.device.type == "cpu"
    return torch.optim.Adagrad(linear.parameters(), eps=ADAGRAD_EPSILON, fused=on_cpu or None)


def _load_into(local: Mapping[str, LocalTensor], stored: StoredTensors) -> None:
    """Copy stored tensors in. A sharded table is read in parts, and only this rank's rows."""
    for name, target in local.items():
        if isinstance(target, RowShard):
            for first, part in stored.parts(name, target.first, target.span.stop):
                target.tensor[first - target.first :][: len(part)] = part
        else:
            target.copy_(stored.rows(name, 0, len(target)) if target.ndim else stored[name])
