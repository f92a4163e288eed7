"""The time of each block of a GPT on one GPU, from its kernels' arithmetic and memory traffic."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.planning.gpt.job import Gpt, Layout, warm_up
from forerun.planning.hardware import FITTED, Constants
from forerun.planning.link_costs import LinkCosts
from forerun.planning.profile import Rates
from forerun.simulator.workload import (
    Collective,
    Compute,
    Group,
    Issue,
    Kind,
    Operation,
    RankClass,
    Receive,
    Send,
    Stage,
    Wait,
    Workload,
)

# The operations that the host starts in a forward pass. A backward pass has as many again.
_LAYER_CALLS, _ATTENTION_CALLS, _EMBEDDING_CALLS, _HEAD_CALLS = 40, 12, 20, 40
_ADAM_BYTES = 28  # for a weight: it reads four numbers and writes three
_SHARPNESS = 4  # of the change from waiting for the host to waiting for the GPU


class PassCost(NamedTuple):
    """A block's forward or backward pass over one micro-batch."""

    compute_seconds: float
    """With any time that the GPU spends waiting for the host."""
    exchanges: Sequence[Collective]
    """Among the tensor-parallel ranks. Nothing runs beside them."""
    exchange_seconds: float

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.exchange_seconds


class BlockCost(NamedTuple):
    forward: PassCost
    backward: PassCost


class BlockCosts:
    def __init__(
        self, model: Gpt, layout: Layout, rates: Rates, links: LinkCosts, constants: Constants
    ) -> None:
        self._model, self._layout, self._rates, self._links = model, layout, rates, links
        self._calls_per_collective = constants.calls_per_peer * (layout.tensor_parallel - 1)
        # All wait for the slowest node, and the slowest of n lies this far out.
        nodes = math.ceil(layout.gpus / links.ranks_per_node)
        self._lag = 1 + constants.node_spread * math.sqrt(2 * math.log(nodes))
        self._tokens = layout.micro_batch_size * model.length
        self._states = self._tokens * model.hidden_size
        self.embedding, self.layer, self.head = self._embedding(), self._layer(), self._head()

    def update_seconds(self, stage: int) -> float:
        layout = self._layout
        weights = layout.weights_on(stage, self._model)
        weights //= layout.data_parallel if layout.shard_optimizer else 1
        return self._stream(_ADAM_BYTES * weights)

    def _layer(self) -> BlockCost:
        model, layout, tokens = self._model, self._layout, self._tokens
        ranks, width = layout.tensor_parallel, model.hidden_size
        inner = model.inner_size / ranks
        shapes = (width, 3 * width / ranks), (width / ranks, width), (width, inner), (inner, width)
        products = sum(self._matmul(tokens, *shape) for shape in shapes)
        # Two norms and two dropouts with their residuals; then the activation.
        states = self._states / (ranks if layout.sequence_parallel else 1)
        elementwise = self._stream(22 * states + 4 * tokens * inner)
        attention, of_attention = self._attention()
        forward = products + elementwise + attention
        accumulating = self._stream(6 * model.layer_weights / ranks)
        backward = 2 * products + 1.5 * elementwise + of_attention + accumulating

        exchanges = self._sum_of_states() * 2
        # Split along the sequence, the inputs are gathered again for the weights' gradients.
        of_backward = exchanges + self._sum_of_states()[:1] * 2 * layout.sequence_parallel
        calls = _LAYER_CALLS
        if layout.recompute == "full":
            backward, calls, of_backward = backward + forward, 2 * calls, of_backward + exchanges
        elif layout.recompute == "selective":
            backward, calls = backward + attention, calls + _ATTENTION_CALLS
        return BlockCost(
            self._pass(forward, _LAYER_CALLS, exchanges), self._pass(backward, calls, of_backward)
        )

    def _attention(self) -> tuple[float, float]:
        model = self._model
        heads = self._layout.micro_batch_size * model.heads / self._layout.tensor_parallel
        length, size = model.length, model.hidden_size / model.heads
        scores = heads * length**2
        if model.flash_attention:  # which skips the masked half, and keeps scores out of memory
            forward = 4 * scores * size / self._rates.flops_per_second
            return 0.75 * forward, 1.875 * forward
        products = 2 * heads * self._matmul(length, size, length)
        return products + self._stream(9 * scores), 2 * products + self._stream(11 * scores)

    def _embedding(self) -> BlockCost:
        weights = self._model.embedding_weights / self._layout.tensor_parallel
        forward = self._stream(16 * self._states)
        return BlockCost(
            self._pass(forward, _EMBEDDING_CALLS, self._sum_of_states()),
            self._pass(forward + self._stream(12 * weights), _EMBEDDING_CALLS, []),
        )

    def _head(self) -> BlockCost:
        """The logits, and their cross-entropy in 32 bits."""
        words = self._model.vocab_size / self._layout.tensor_parallel
        product = self._matmul(self._tokens, self._model.hidden_size, words)
        logits = self._tokens * words
        statistics = self._exchange("all_reduce", 4 * self._tokens) * 3
        return BlockCost(
            self._pass(product + self._stream(38 * logits), _HEAD_CALLS, statistics),
            self._pass(2 * product + self._stream(14 * logits), _HEAD_CALLS, self._sum_of_states()),
        )

    def _pass(self, seconds: float, calls: float, exchanges: Sequence[Collective]) -> PassCost:
        """The host runs ahead of the GPU, so whichever is slower sets the pace. Kernels differ in
        length, so where the two are about level each waits for the other at times."""
        exchanging = sum(self._links.cost(each).seconds for each in exchanges)
        host = (calls + self._calls_per_collective * len(exchanges)) * self._rates.call_seconds
        gpu = self._lag * seconds + exchanging
        total = (gpu**_SHARPNESS + host**_SHARPNESS) ** (1 / _SHARPNESS)
        return PassCost(total - exchanging, exchanges, exchanging)

    def _sum_of_states(self) -> list[Collective]:
        size = 2 * self._states
        if not self._layout.sequence_parallel:
            return self._exchange("all_reduce", size)
        piece = size // self._layout.tensor_parallel
        return self._exchange("all_gather", piece) + self._exchange("reduce_scatter", size)

    def _exchange(self, kind: Kind, size_bytes: int) -> list[Collective]:
        ranks = self._layout.tensor_parallel
        return [Collective(kind, size_bytes, Group("tp", ranks))] * (ranks > 1)

    def _matmul(self, rows: float, inner: float, columns: float) -> float:
        traffic = self._stream(2 * (rows * inner + inner * columns + rows * columns))
        return max(2 * rows * inner * columns / self._rates.flops_per_second, traffic)

    def _stream(self, size_bytes: float) -> float:
        return size_bytes / self._rates.bytes_per_second


class CriticalPath(NamedTuple):
    """The parts of a step, in seconds, on the stage that has the most to do."""

    compute: float
    tensor_parallel: float
    pipeline_parallel: float
    data_parallel: float
    bubble: float

    @property
    def seconds(self) -> float:
        return sum(self)


class Pipeline:
    """A *chunk* is a run of layers. Each stage has `virtual_stages` of them, dealt in rotation."""

    def __init__(
        self,
        model: Gpt,
        layout: Layout,
        rates: Rates,
        links: LinkCosts,
        constants: Constants = FITTED,
    ) -> None:
        self._model, self._layout, self._links = model, layout, links
        self._blocks = BlockCosts(model, layout, rates, links, constants)
        self._stages, self._turns = layout.pipeline_parallel, layout.micro_batches(model)
        self._chunks = self._stages * layout.virtual_stages
        self._stride = layout.tensor_parallel * layout.data_parallel
        # Each tensor-parallel rank passes on its own piece of the states.
        states = 2 * layout.micro_batch_size * model.length * model.hidden_size
        self._message_bytes = states // layout.tensor_parallel

    def critical_path(self) -> CriticalPath:
        """The busiest stage never waits, once the first micro-batch has reached it and until the
        last has left it. The first stage ends last, and then sums its gradients and updates."""
        stages, blocks, cost = self._stages, self._blocks, self._links.cost
        loads = {stage: self._load(stage) for stage in {0, stages // 2, stages - 1}}
        busiest = max(loads.values(), key=sum)
        ends = sum(sum(loads[stage]) for stage in {0, stages - 1})
        others = ends + max(0, stages - 2) * sum(loads[stages // 2]) - sum(busiest)
        compute, tensor, pipeline = (self._turns * each for each in busiest)
        return CriticalPath(
            compute=compute + blocks.update_seconds(0),
            tensor_parallel=tensor,
            pipeline_parallel=pipeline + sum(cost(each).seconds for each in self._tying()),
            data_parallel=sum(cost(each).seconds for each in self._gradient_sums(0)),
            bubble=others / self._layout.virtual_stages,
        )

    def _load(self, stage: int) -> tuple[float, float, float]:
        """A stage's compute, exchanges and messages for one micro-batch."""
        blocks, is_first, is_last = self._blocks, stage == 0, stage == self._stages - 1
        counts = self._model.layers // self._stages, is_first, is_last
        passes = [
            (count, each)
            for count, block in zip(
                counts, (blocks.layer, blocks.embedding, blocks.head), strict=True
            )
            for each in block
        ]
        messages = 2 * self._layout.virtual_stages - is_first - is_last
        message = Collective("send", self._message_bytes, Group("pp", 2, self._stride))
        return (
            sum(count * each.compute_seconds for count, each in passes),
            sum(count * each.exchange_seconds for count, each in passes),
            messages and messages * self._links.cost(message).seconds,
        )

    def _gradient_sums(self, stage: int) -> list[Collective]:
        layout, weights = self._layout, self._layout.weights_on(stage, self._model)
        group = Group("dp", layout.data_parallel, layout.tensor_parallel)
        if not layout.shard_optimizer:
            return [Collective("all_reduce", 4 * weights, group)] * (group.size > 1)
        return [
            Collective("reduce_scatter", 4 * weights, group),
            Collective("all_gather", 2 * weights // group.size, group),
        ] * (group.size > 1)

    def _tying(self) -> list[Collective]:
        """The first and last stages add up the gradients of their copies of the embeddings."""
        size = 2 * self._model.embedding_weights // self._layout.tensor_parallel
        group = Group("pp", 2, self._stride * (self._stages - 1))
        return [Collective("all_reduce", size, group)] * (self._stages > 1)

    @property
    def operations(self) -> int:
        """About how many `workload` has."""
        per_layer = sum(1 + 2 * len(each.exchanges) for each in self._blocks.layer)
        return self._turns * (self._model.layers * per_layer + 6 * self._chunks)

    def workload(self) -> Workload:
        layers = [f"layer {index}" for index in range(self._model.layers)]
        classes = [
            RankClass(_name(stage), self._stride, list(self._program(stage)))
            for stage in range(self._stages)
        ]
        return Workload(["embedding", *layers, "head", "update"], classes)

    def _program(self, stage: int) -> Iterator[Operation]:
        stages, own = self._stages, self._layout.virtual_stages
        count, ahead = self._turns * own, warm_up(self._model, self._layout, stage)
        for turn in range(count + ahead):
            if turn < count:
                yield from self._chunk(stage + stages * (turn // stages % own), "fwd")
            if turn >= ahead:
                which = own - 1 - (turn - ahead) // stages % own
                yield from self._chunk(stage + stages * which, "ig")
        update = self._model.layers + 2
        for collective in self._gradient_sums(stage):
            yield from (Issue(update, "wg", collective), Wait(update, "wg"))
        for collective in self._tying() * (stage in (0, stages - 1)):
            partner = _name(stages - 1 - stage)
            yield from (Issue(0, "wg", collective, partners=(partner,)), Wait(0, "wg"))
        yield Compute(update, "wg", round(1e9 * self._blocks.update_seconds(stage)))

    def _chunk(self, chunk: int, stage: Stage) -> Iterator[Operation]:
        """A message is booked to the layer that sends it, which waits until it has gone."""
        size, step = self._model.layers // self._chunks, 1 if stage == "fwd" else -1
        first, last = 1 + chunk * size, (chunk + 1) * size
        numbers = range(first - (chunk == 0), last + 1 + (chunk == self._chunks - 1))[::step]
        if 0 <= chunk - step < self._chunks:
            yield Receive(numbers[0] - step, stage, _name((chunk - step) % self._stages))
        for number in numbers:
            block = self._block(number)
            yield from _run(number, stage, block.forward if stage == "fwd" else block.backward)
        if 0 <= chunk + step < self._chunks:
            to = _name((chunk + step) % self._stages)
            yield Send(numbers[-1], stage, to, self._message_bytes, self._stride)
            yield Wait(numbers[-1], stage)

    def _block(self, number: int) -> BlockCost:
        if number == 0:
            return self._blocks.embedding
        return self._blocks.layer if number <= self._model.layers else self._blocks.head


def _run(layer: int, stage: Stage, work: PassCost) -> Iterator[Operation]:
    yield Compute(layer, stage, round(1e9 * work.compute_seconds))
    for collective in work.exchanges:
        yield from (Issue(layer, stage, collective), Wait(layer, stage))


def _name(stage: int) -> str:
    return f"stage {stage}"
