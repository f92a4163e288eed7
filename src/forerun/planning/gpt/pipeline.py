"""One step of a GPT in a 1F1B pipeline (arXiv 2104.04473).

`BlockCosts` times each block on one GPU, from its kernels' arithmetic and memory traffic.
`Pipeline.workload` spells the schedule out for the simulator, which takes up to millions of events.
`Pipeline.critical_path` adds up its longest chain instead, so thousands of layouts can be ranked.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.planning.gpt.job import Gpt, GptLayout, warmup
from forerun.planning.hardware import FITTED, Constants
from forerun.planning.link_costs import LinkCosts
from forerun.planning.profile import Rates
from forerun.simulator import Compute, Issue, RankClass, Receive, Send, Wait, Workload
from forerun.simulator.workload import Collective, Group, Kind, Operation, Stage

# The operations that the host starts in a forward pass. A backward pass has as many again.
_LAYER_CALLS, _ATTENTION_CALLS, _EMBEDDING_CALLS, _HEAD_CALLS = 40, 12, 20, 40
_ADAM_BYTES = 28  # Adam reads four numbers and writes three for each parameter.
_SHARPNESS = 4  # This sets how abruptly a pass turns from host-bound to GPU-bound.


class PassCost(NamedTuple):
    """A block's forward or backward pass over one micro-batch."""

    compute_seconds: float
    """This includes any time that the GPU spends waiting for the host."""
    collectives: Sequence[Collective]
    """The tensor-parallel collectives, which nothing overlaps."""
    comm_seconds: float

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.comm_seconds


class BlockCost(NamedTuple):
    forward: PassCost
    backward: PassCost


class BlockCosts:
    def __init__(
        self, model: Gpt, layout: GptLayout, rates: Rates, links: LinkCosts, constants: Constants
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
        parameters = layout.parameters_on(stage, self._model)
        parameters //= layout.data_parallel if layout.shard_optimizer else 1
        return self._stream(_ADAM_BYTES * parameters)

    def _layer(self) -> BlockCost:
        model, layout, tokens = self._model, self._layout, self._tokens
        ranks, width = layout.tensor_parallel, model.hidden_size
        inner = model.inner_size / ranks
        shapes = (width, 3 * width / ranks), (width / ranks, width), (width, inner), (inner, width)
        products = sum(self._matmul(tokens, *shape) for shape in shapes)
        # Two norms and two dropouts with their residuals; then the activation.
        states = self._states / (ranks if layout.sequence_parallel else 1)
        elementwise = self._stream(22 * states + 4 * tokens * inner)
        attention, attention_backward = self._attention()
        forward = products + elementwise + attention
        accumulating = self._stream(6 * model.layer_parameters / ranks)
        backward = 2 * products + 1.5 * elementwise + attention_backward + accumulating

        collectives = self._reduce_states() * 2
        # Split along the sequence, the inputs are gathered again for the weights' gradients.
        gathers = self._reduce_states()[:1] * 2 if layout.sequence_parallel else []
        backward_comm = collectives + gathers
        calls = _LAYER_CALLS
        if layout.recompute == "full":
            backward, calls = backward + forward, 2 * calls
            backward_comm += collectives
        elif layout.recompute == "selective":
            backward, calls = backward + attention, calls + _ATTENTION_CALLS
        return BlockCost(
            self._pass(forward, _LAYER_CALLS, collectives),
            self._pass(backward, calls, backward_comm),
        )

    def _attention(self) -> tuple[float, float]:
        model = self._model
        heads = self._layout.micro_batch_size * model.heads / self._layout.tensor_parallel
        length, size = model.length, model.hidden_size / model.heads
        scores = heads * length**2
        if model.flash_attention:  # It skips the masked half, and keeps scores out of memory.
            forward = 4 * scores * size / self._rates.flops_per_second
            return 0.75 * forward, 1.875 * forward
        products = 2 * heads * self._matmul(length, size, length)
        return products + self._stream(9 * scores), 2 * products + self._stream(11 * scores)

    def _embedding(self) -> BlockCost:
        parameters = self._model.embedding_parameters / self._layout.tensor_parallel
        forward = self._stream(16 * self._states)
        return BlockCost(
            self._pass(forward, _EMBEDDING_CALLS, self._reduce_states()),
            self._pass(forward + self._stream(12 * parameters), _EMBEDDING_CALLS, []),
        )

    def _head(self) -> BlockCost:
        """The head computes the logits, and their cross-entropy in fp32."""
        vocab_size = self._model.vocab_size / self._layout.tensor_parallel
        product = self._matmul(self._tokens, self._model.hidden_size, vocab_size)
        logits = self._tokens * vocab_size
        statistics = self._collective("all_reduce", 4 * self._tokens) * 3
        return BlockCost(
            self._pass(product + self._stream(38 * logits), _HEAD_CALLS, statistics),
            self._pass(2 * product + self._stream(14 * logits), _HEAD_CALLS, self._reduce_states()),
        )

    def _pass(self, seconds: float, calls: float, collectives: Sequence[Collective]) -> PassCost:
        """The host runs ahead of the GPU, so whichever is slower sets the pace. Kernels differ in
        length, so where the two are about level each waits for the other at times."""
        comm_seconds = sum(self._links.cost(each).seconds for each in collectives)
        host = (calls + self._calls_per_collective * len(collectives)) * self._rates.call_seconds
        gpu = self._lag * seconds + comm_seconds
        total = (gpu**_SHARPNESS + host**_SHARPNESS) ** (1 / _SHARPNESS)
        return PassCost(total - comm_seconds, collectives, comm_seconds)

    def _reduce_states(self) -> list[Collective]:
        size = 2 * self._states
        if not self._layout.sequence_parallel:
            return self._collective("all_reduce", size)
        piece = size // self._layout.tensor_parallel
        return self._collective("all_gather", piece) + self._collective("reduce_scatter", size)

    def _collective(self, kind: Kind, size_bytes: int) -> list[Collective]:
        ranks = self._layout.tensor_parallel
        return [Collective(kind, size_bytes, Group("tp", ranks))] if ranks > 1 else []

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
        layout: GptLayout,
        rates: Rates,
        links: LinkCosts,
        constants: Constants = FITTED,
    ) -> None:
        self._model, self._layout, self._links = model, layout, links
        self._blocks = BlockCosts(model, layout, rates, links, constants)
        self._stages, self._micro_batches = layout.pipeline_parallel, layout.micro_batches(model)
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
        compute, tensor, pipeline = (self._micro_batches * each for each in busiest)
        return CriticalPath(
            compute=compute + blocks.update_seconds(0),
            tensor_parallel=tensor,
            pipeline_parallel=pipeline + sum(cost(each).seconds for each in self._embedding_sync()),
            data_parallel=sum(cost(each).seconds for each in self._gradient_sync(0)),
            bubble=others / self._layout.virtual_stages,
        )

    def _load(self, stage: int) -> tuple[float, float, float]:
        """Time a stage's compute, collectives and messages for one micro-batch."""
        blocks, is_first, is_last = self._blocks, stage == 0, stage == self._stages - 1
        counts = self._model.layers // self._stages, is_first, is_last
        kinds = blocks.layer, blocks.embedding, blocks.head
        passes = [(n, cost) for n, block in zip(counts, kinds, strict=True) for cost in block]
        messages = 2 * self._layout.virtual_stages - is_first - is_last
        message = Collective("send", self._message_bytes, Group("pp", 2, self._stride))
        return (
            sum(count * cost.compute_seconds for count, cost in passes),
            sum(count * cost.comm_seconds for count, cost in passes),
            messages and messages * self._links.cost(message).seconds,
        )

    def _gradient_sync(self, stage: int) -> list[Collective]:
        layout, parameters = self._layout, self._layout.parameters_on(stage, self._model)
        group = Group("dp", layout.data_parallel, layout.tensor_parallel)
        if group.size == 1:
            return []
        if not layout.shard_optimizer:
            return [Collective("all_reduce", 4 * parameters, group)]
        gather = Collective("all_gather", 2 * parameters // group.size, group)
        return [Collective("reduce_scatter", 4 * parameters, group), gather]

    def _embedding_sync(self) -> list[Collective]:
        """The first and last stages add up the gradients of their copies of the embeddings."""
        size = 2 * self._model.embedding_parameters // self._layout.tensor_parallel
        group = Group("pp", 2, self._stride * (self._stages - 1))
        return [Collective("all_reduce", size, group)] if self._stages > 1 else []

    @property
    def operations(self) -> int:
        """The approximate number of operations in `workload`."""
        per_layer = sum(1 + 2 * len(each.collectives) for each in self._blocks.layer)
        return self._micro_batches * (self._model.layers * per_layer + 6 * self._chunks)

    def workload(self) -> Workload:
        layers = [f"layer {index}" for index in range(self._model.layers)]
        classes = [
            RankClass(_stage_name(stage), self._stride, list(self._program(stage)))
            for stage in range(self._stages)
        ]
        return Workload(["embedding", *layers, "head", "update"], classes)

    def _program(self, stage: int) -> Iterator[Operation]:
        stages, virtual = self._stages, self._layout.virtual_stages
        count, ahead = self._micro_batches * virtual, warmup(self._model, self._layout, stage)
        for turn in range(count + ahead):
            if turn < count:
                yield from self._chunk(stage + stages * (turn // stages % virtual), "fwd")
            if turn >= ahead:
                which = virtual - 1 - (turn - ahead) // stages % virtual
                yield from self._chunk(stage + stages * which, "ig")
        update = self._model.layers + 2
        for collective in self._gradient_sync(stage):
            yield from (Issue(update, "wg", collective), Wait(update, "wg"))
        for collective in self._embedding_sync() if stage in (0, stages - 1) else []:
            partner = _stage_name(stages - 1 - stage)
            yield from (Issue(0, "wg", collective, partners=(partner,)), Wait(0, "wg"))
        yield Compute(update, "wg", round(1e9 * self._blocks.update_seconds(stage)))

    def _chunk(self, chunk: int, stage: Stage) -> Iterator[Operation]:
        """A message is booked to the layer that sends it, which waits until it has gone."""
        size, step = self._model.layers // self._chunks, 1 if stage == "fwd" else -1
        first, last = 1 + chunk * size, (chunk + 1) * size
        numbers = range(first - (chunk == 0), last + 1 + (chunk == self._chunks - 1))[::step]
        if 0 <= chunk - step < self._chunks:
            yield Receive(numbers[0] - step, stage, _stage_name((chunk - step) % self._stages))
        for number in numbers:
            block = self._block(number)
            yield from _run(number, stage, block.forward if stage == "fwd" else block.backward)
        if 0 <= chunk + step < self._chunks:
            to = _stage_name((chunk + step) % self._stages)
            yield Send(numbers[-1], stage, to, self._message_bytes, self._stride)
            yield Wait(numbers[-1], stage)

    def _block(self, number: int) -> BlockCost:
        if number == 0:
            return self._blocks.embedding
        return self._blocks.layer if number <= self._model.layers else self._blocks.head


def _run(layer: int, stage: Stage, work: PassCost) -> Iterator[Operation]:
    yield Compute(layer, stage, round(1e9 * work.compute_seconds))
    for collective in work.collectives:
        yield from (Issue(layer, stage, collective), Wait(layer, stage))


def _stage_name(stage: int) -> str:
    return f"stage {stage}"
