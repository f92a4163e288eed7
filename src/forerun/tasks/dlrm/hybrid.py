"""One rank's part of a DLRM: the dense layers, some rows of the tables, and their optimizers.

This is also the loop's updater: `step` stores the learning rate, and the next forward pass updates.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from forerun.data.clicks.features import TableIndex
from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import FusedTables
from forerun.distributed.placement import Placement
from forerun.distributed.shards import RowShard
from forerun.models.dlrm.model import DenseLayers, DlrmConfig, initialize_rows, table_name
from forerun.models.tensor_files import StoredTensors
from forerun.tasks.dlrm.batches import ClickBatch
from forerun.tasks.dlrm.layers import CrossInput, CrossLayer, DenseLayer, EmbeddingLayer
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

        def optimizer_of(module: nn.Module) -> Optimizer:
            self._optimizers.append(_dense_optimizer(optimizer, module, context.device))
            return self._optimizers[-1]

        def layer(linear: nn.Linear) -> DenseLayer:
            interaction = dense.interaction if linear is dense.top[0] and not dense.cross else None
            relu = linear is not dense.top[-1]
            return DenseLayer(linear, optimizer_of(linear), relu=relu, interaction=interaction)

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
        first = CrossInput()
        cross = [
            CrossLayer(each, optimizer_of(each), first, is_first=not index)  # type: ignore[arg-type]
            for index, each in enumerate(dense.cross)
        ]
        self.schedule = HybridSchedule(
            self._tables, bottom, [*cross, *top], context, overlap=overlap, tf32=tf32
        )
        self._stored_rows: dict[str, int] = {}
        """The rows that each table has in the checkpoint, which are fewer if it has grown."""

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

    def load_weights(self, weights: StoredTensors, tables: Sequence[TableIndex], seed: int) -> None:
        """Load a checkpoint that has these `tables`. A row that was added since starts near the
        shared one, which has stood for its id so far."""
        self._stored_rows = {table_name(table): index.rows for table, index in enumerate(tables)}
        self._load_into(self.weights(), weights)
        for stack in self._tables.optimizers:
            for (table, first, end), rows in stack.by_shard(stack.weight):
                start, shared = max(first, tables[table].rows), tables[table].shared_row
                if start < end and shared is not None:
                    initialize_rows(added := rows[start - first :], seed, table, start)
                    added += weights.rows(table_name(table), shared, shared + 1).to(added.device)

    def load_state(self, state: StoredTensors) -> None:
        self._load_into(self.state(), state)

    def _load_into(self, local: Mapping[str, LocalTensor], stored: StoredTensors) -> None:
        """Copy stored tensors in. A table is read in parts, and only this rank's rows."""
        for name, target in local.items():
            tensor, start = (
                (target, 0) if isinstance(target, Tensor) else (target.tensor, target.first)
            )
            if stored_rows := self._stored_rows.get(name.partition("/")[0]):
                end = min(start + len(tensor), stored_rows)
                for first, part in stored.parts(name, start, end) if start < end else ():
                    tensor[first - start :][: len(part)] = part
            else:
                tensor.copy_(stored.rows(name, 0, len(tensor)) if tensor.ndim else stored[name])

    def _by_table(self, stack: FusedTables, stacked: Tensor) -> Iterator[tuple[str, LocalTensor]]:
        for (table, first, _), rows in stack.by_shard(stacked):
            part = RowShard(rows, first, self.config.table_rows[table])
            yield table_name(table), rows if stack is self._tables.replicated else part


def _dense_optimizer(name: str, module: nn.Module, device: torch.device) -> Optimizer:
    if name == "sgd":
        return torch.optim.SGD(module.parameters())
    on_cpu = device.type == "cpu"
    return torch.optim.Adagrad(module.parameters(), eps=ADAGRAD_EPSILON, fused=on_cpu or None)
