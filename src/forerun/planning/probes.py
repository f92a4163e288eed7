"""Each kernel as something to run: forerun's own layers and optimizers, on made-up values."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.rows import ClickRows
from forerun.models.attention import GroupedLayout, Layout, VariableLengthLayout, to_device
from forerun.models.bert.config import BertConfig
from forerun.models.bert.model import BertEmbeddings, BertFeedForward
from forerun.models.dlrm.model import Interaction
from forerun.models.dropout import dropout
from forerun.models.inputs import EncoderInputs
from forerun.models.losses import chunked_cross_entropy
from forerun.planning.bert.job import attention_shape
from forerun.settings.training import OptimizerSettings
from forerun.tasks.dlrm.batches import TableInputs
from forerun.tasks.dlrm.layers import DenseLayer
from forerun.training import hardware
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.sparse import RowAdagrad
from forerun.training.optim.updater import DenseUpdater

_HEAD_SIZE, _DROPOUT_RATE, _LEARNING_RATE = 64, 0.1, 1e-6
_MAX_TABLE_VALUES = 1 << 24

Shape = tuple[float, ...]


class ProbeRun(NamedTuple):
    forward: Callable[[], Any]
    backward: Callable[[Any], object] | None = None
    """The backward pass takes what `forward` returned."""


class Probe(NamedTuple):
    shape: Shape
    make: Callable[[], ProbeRun]


def _powers(first: int, last: int, step: int = 1) -> list[int]:
    return [1 << power for power in range(first, last + 1, step)]


# Real counts are seldom powers of two, at which caches and tiles behave unusually.
_ROWS = [each * 15 // 16 for each in _powers(6, 17)]
_WIDTHS = 128, 192, 256, 384, 512, 768, 1024, 2048
_VOCAB_SIZES = 4000, 8000, 16000, 32000
_DIMS = 8, 16, 32, 64, 128
_TABLE_ROWS = 1 << 12, 1 << 16, 1 << 20


class Probes:
    """`offered` lists many shapes, of which those that suit the device's speed are made."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self._device, self._precision = device, precision
        self._random = np.random.default_rng(0)
        self._table = torch.zeros(_MAX_TABLE_VALUES, device=device)

    def offered(self) -> dict[str, list[Probe]]:
        def grid(make: Callable[..., ProbeRun], *axes: Sequence[int]) -> list[Probe]:
            return [Probe(shape, partial(make, *shape)) for shape in product(*axes)]

        def by_width(
            make: Callable[..., ProbeRun], first: Sequence[int], *times: int
        ) -> list[Probe]:
            shapes = ((a, width, n * width) for a, width, n in product(first, _WIDTHS, times))
            return [Probe(shape, partial(make, *shape)) for shape in shapes]

        optimizers = {"adamw": {}, "bert_adam": {"bias_correction": False}, "lamb": {}}
        tables = [
            (rows, dim, table)
            for rows, dim, table in product(_powers(8, 20), _DIMS, _TABLE_ROWS)
            if table * dim <= _MAX_TABLE_VALUES
        ]
        return {
            "stream": grid(self._stream, [12 * each for each in _powers(8, 26)]),
            "linear": by_width(self._linear, _ROWS, 1, 3),
            "mixer": by_width(self._mixer, _ROWS, 2, 4),
            "dropout": grid(self._dropout, _powers(12, 26)),
            "attention": self._attentions(0.0),
            "attention_with_dropout": self._attentions(_DROPOUT_RATE),
            "embeddings": grid(self._embeddings, _ROWS, _WIDTHS[:4], _VOCAB_SIZES),
            "vocabulary": grid(self._vocabulary, _ROWS[:8], _WIDTHS[:6], (1000, *_VOCAB_SIZES)),
            **{
                name: grid(partial(self._adam, name, flags), (8, 24, 64), _powers(14, 26))
                for name, flags in optimizers.items()
            },
            "muon": by_width(self._muon, (1, 2, 4, 12), 1, 4),
            "dense": grid(self._dense, _powers(6, 15), *[(16, 64, 192, 384, 1024)] * 2),
            "dense_update": grid(self._dense_update, _powers(8, 22)),
            "interaction": grid(self._interaction, _powers(6, 15), (6, 14, 27, 40), _DIMS),
            "pooling": [
                Probe((bags, bags * n, *rest), partial(self._pooling, bags, n, *rest))
                for (bags, *rest), n in product(tables, (1, 4))
            ],
            "row_update": [
                Probe(each, partial(self._row_update, *each))
                for each in tables
                if each[0] < each[2]
            ],
            "routing": grid(self._routing, _powers(6, 15), (5, 13, 26), _DIMS),
            "click_batch": [
                Probe(
                    (rows, columns, rows * count), partial(self._click_batch, rows, columns, count)
                )
                for rows, columns in product(_powers(6, 15), (8, 26))
                for count in (columns // 3, columns)
            ],
        }

    def _values(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(*shape, device=self._device, dtype=dtype).sub_(0.5)

    def _ids(self, count: int, below: int) -> Ints:
        """Draw `[count]` ids of which few are common and most are rare, like tokens and clicks."""
        ranks = (below ** self._random.random(count)).astype(np.int64) - 1
        return ranks * 2654435761 % below

    def _with_backward(self, function: Callable[..., Tensor], *inputs: Tensor) -> ProbeRun:
        parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
        leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        gradients: list[Tensor] = []

        def forward() -> Tensor:
            with hardware.autocast(self._device, self._precision):
                return function(*inputs)

        def backward(result: Tensor) -> None:
            if not gradients:
                gradients.append(torch.rand_like(result))
            torch.autograd.grad(result, parameters + leaves, gradients)

        return ProbeRun(forward, backward)

    def _stream(self, size_bytes: int) -> ProbeRun:
        first, second = self._values(2, size_bytes // 12)
        return ProbeRun(lambda: first.add_(second))

    def _linear(self, rows: int, inputs: int, outputs: int) -> ProbeRun:
        layer = nn.Linear(inputs, outputs, device=self._device)
        return self._with_backward(layer, self._values(rows, inputs))

    def _mixer(self, tokens: int, width: int, inner: int) -> ProbeRun:
        config = BertConfig(vocab_size=1, hidden_size=width, intermediate_size=inner)
        mixer = BertFeedForward(config.with_dropout(0)).to(self._device)
        return self._with_backward(mixer, *(self._values(tokens, width) for _ in range(2)))

    def _dropout(self, values: int) -> ProbeRun:
        return self._with_backward(partial(dropout, rate=_DROPOUT_RATE), self._values(values))

    def _attentions(self, dropout_rate: float) -> list[Probe]:
        dtype = hardware.DTYPES[self._precision]
        packed = VariableLengthLayout.works(self._device, dtype, _HEAD_SIZE)
        probes = []
        for tokens, length, shortest in product(_ROWS[2:], (32, 64, 128, 256, 512), (0.3, 0.8)):
            count = max(1, tokens // length)
            keys = (length * self._random.uniform(shortest, 1, count) ** 0.5).astype(np.int64)
            for width, queries in product(_WIDTHS[:6:2], (keys, keys, keys // 4 + 1)):
                shape = (*attention_shape(queries, keys, padded=not packed), width)
                make = partial(self._attention, queries, keys, width, dropout_rate, packed)
                probes.append(Probe(shape, make))
        return probes

    def _attention(
        self, queries: Ints, keys: Ints, width: int, dropout_rate: float, packed: bool
    ) -> ProbeRun:
        offsets = offsets_of(queries), offsets_of(keys)
        layout: Layout = GroupedLayout(*offsets, int(queries.sum()), self._device)
        if packed:
            starts = [to_device(each.astype(np.int32), self._device) for each in offsets]
            layout = VariableLengthLayout(starts[0], starts[1], int(queries.max()), int(keys.max()))
        heads, dtype = (width // _HEAD_SIZE, _HEAD_SIZE), hardware.DTYPES[self._precision]
        return self._with_backward(
            partial(layout.attend, dropout_rate=dropout_rate),
            self._values(int(queries.sum()), *heads, dtype=dtype),
            self._values(int(keys.sum()), 2, *heads, dtype=dtype),
        )

    def _embeddings(self, tokens: int, width: int, vocab: int) -> ProbeRun:
        with torch.device("meta"):
            module = BertEmbeddings(BertConfig(vocab_size=vocab, hidden_size=width).with_dropout(0))
        module.to_empty(device=self._device)
        for parameter in module.parameters():
            parameter.detach().fill_(0.1)
        ids = [torch.from_numpy(self._ids(tokens, n)).to(self._device) for n in (vocab, 512, 2)]
        unused: Any = None
        inputs = EncoderInputs(ids[0], ids[1], ids[2], unused, unused, unused)
        parameters, gradient = list(module.parameters()), self._values(tokens, width)
        backward = partial(torch.autograd.grad, inputs=parameters, grad_outputs=gradient)
        return ProbeRun(partial(module, inputs), backward)

    def _vocabulary(self, rows: int, width: int, vocab: int) -> ProbeRun:
        labels = torch.from_numpy(self._ids(rows, vocab)).to(self._device)
        states, matrix = self._values(rows, width), self._values(vocab, width).mul_(0.1)
        return self._with_backward(
            chunked_cross_entropy, states, matrix, self._values(vocab), labels
        )

    def _adam(self, name: str, flags: dict[str, Any], tensors: int, parameters: int) -> ProbeRun:
        settings = OptimizerSettings(optimizer="lamb" if name == "lamb" else "adamw", **flags)
        matrices = tensors // 4  # the others are biases and norms
        shapes = [(parameters // matrices // 64, 64)] * matrices + [(64,)] * (tensors - matrices)
        return self._update(shapes, ParameterRole(), settings)

    def _muon(self, matrices: int, rows: int, columns: int) -> ProbeRun:
        shapes = [(rows, columns)] * matrices
        return self._update(shapes, ParameterRole(is_hidden_matrix=True), OptimizerSettings())

    def _update(
        self, shapes: list[Any], role: ParameterRole, settings: OptimizerSettings
    ) -> ProbeRun:
        parameters = nn.ParameterList(self._values(*shape) for shape in shapes)
        gradients = [self._values(*shape).mul_(1e-4) for shape in shapes]
        # A model always has something for Adam, which is timed by itself.
        roles = {nn.Parameter(self._values(1)): ParameterRole()} | dict.fromkeys(parameters, role)
        optimizers = make_optimizers(roles, settings, self._precision)[-1:]
        updater = DenseUpdater(parameters, optimizers, max_grad_norm=settings.max_grad_norm)

        def step() -> None:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            updater.step(_LEARNING_RATE)

        return ProbeRun(step)

    def _dense_layer(self, inputs: int, outputs: int) -> DenseLayer:
        linear = nn.Linear(inputs, outputs, device=self._device)
        on_cpu = self._device.type == "cpu"
        return DenseLayer(linear, torch.optim.Adagrad(linear.parameters(), fused=on_cpu or None))

    def _dense(self, rows: int, inputs: int, outputs: int) -> ProbeRun:
        layer, gradient = self._dense_layer(inputs, outputs), self._values(rows, outputs)

        def backward(_: Tensor) -> None:
            layer.weight_gradient(gradient)
            layer.input_gradient()

        return ProbeRun(partial(layer.forward, self._values(rows, inputs)), backward)

    def _dense_update(self, parameters: int) -> ProbeRun:
        layer = self._dense_layer(parameters // 16, 16)
        layer.gradient.fill_(0.1)
        return ProbeRun(partial(layer.update, _LEARNING_RATE))

    def _interaction(self, rows: int, vectors: int, dim: int) -> ProbeRun:
        module, inputs = Interaction(vectors).to(self._device), self._values(rows, vectors, dim)
        return ProbeRun(partial(module, inputs), partial(module.input_gradient, inputs))

    def _rows_of_table(self, dim: int, rows: int) -> Tensor:
        return self._table[: rows * dim].view(rows, dim)

    def _clicks(self, rows: int, columns: int, per_cell: int, table_rows: int) -> ClickRows:
        return ClickRows(
            labels=np.zeros(rows, np.uint8),
            dense=np.zeros((rows, 13), np.float32),
            counts=np.full((rows, columns), per_cell, np.uint16),
            ids=self._ids(rows * columns * per_cell, table_rows).astype(np.uint32),
        )

    def _pooling(self, bags: int, per_bag: int, dim: int, table_rows: int) -> ProbeRun:
        clicks = self._clicks(bags, 1, per_bag, table_rows)
        members = gather_bags(clicks, np.arange(bags), [Shard(0, 0, table_rows)])
        inputs, table = (
            TableInputs.from_bags(members, self._device),
            self._rows_of_table(dim, table_rows),
        )
        return ProbeRun(partial(inputs.pooling.sums, table), inputs.row_gradients)

    def _row_update(self, rows: int, dim: int, table_rows: int) -> ProbeRun:
        numbers = np.sort(self._random.choice(table_rows, rows, replace=False))
        optimizer = RowAdagrad(self._rows_of_table(dim, table_rows))
        on_device = torch.from_numpy(numbers).to(self._device)
        return ProbeRun(partial(optimizer.step, on_device, self._values(rows, dim), _LEARNING_RATE))

    def _routing(self, samples: int, tables: int, dim: int) -> ProbeRun:
        """Move pooled `[samples, tables, dim]` vectors into place, and their gradients back."""
        pooled, places = self._values(samples, tables, dim), torch.arange(tables).to(self._device)

        def forward() -> Tensor:
            vectors = pooled.new_zeros(samples, 1 + tables, dim)[:, 1:]
            return vectors.index_add_(1, places, pooled.clone())

        return ProbeRun(forward, lambda vectors: vectors.index_select(1, places).clone())

    def _click_batch(self, samples: int, columns: int, local_tables: int) -> ProbeRun:
        rows, table_rows, key = 4 * samples, 1 << 16, make_key(0, Purpose.ORDER)
        made = self._clicks(rows, columns, 1, table_rows)
        clicks: Any = SimpleNamespace(**vars(made), starts=made.starts)  # It mimics a store.
        shards = [Shard(table, 0, table_rows) for table in range(local_tables)]

        def collate() -> None:
            numbers = permute(permute(np.arange(samples), rows, key), rows, key)
            for subset in (shards, []):
                TableInputs.from_bags(gather_bags(clicks, numbers, subset), self._device)
            torch.from_numpy(clicks.dense.take(numbers, axis=0)).to(self._device)

        return ProbeRun(collate)
