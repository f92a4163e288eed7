"""One step of a decoder in a 1F1B pipeline (arXiv 2104.04473). FSDP is a pipeline of one stage.

`Pipeline.workload` spells the schedule out for the simulator, which takes up to millions of events.
`Pipeline.critical_path` adds up its longest chain instead, so thousands of layouts can be ranked.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from forerun.planning.gpt.blocks import BlockCosts, PassCost, collective, transfer
from forerun.planning.gpt.job import (
    GptLayout,
    StageBlocks,
    Weights,
    chunk_layers,
    stage_blocks,
    warmup,
)
from forerun.planning.gpt.model import Gpt
from forerun.planning.hardware import FITTED, Constants
from forerun.planning.link_costs import LinkCosts
from forerun.planning.profile import Rates
from forerun.simulator import Compute, Idle, Issue, RankClass, Receive, Send, Wait, Workload
from forerun.simulator.workload import Collective, Group, Operation, Stage


class CriticalPath(NamedTuple):
    """The parts of a step, in seconds, on the stage that has the most to do."""

    compute: float
    within_blocks: float
    """The exposed part of tensor, context and expert parallelism, and of FSDP's collectives."""
    pipeline_parallel: float
    data_parallel: float
    bubble: float

    @property
    def seconds(self) -> float:
        return sum(self)


class Sync(NamedTuple):
    """What the replicas of a block exchange once in a step."""

    gradients: list[Collective]
    weights: list[Collective]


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
        self._model, self._layout, self._links, self._constants = model, layout, links, constants
        self._blocks = BlockCosts(model, layout, rates, links, constants)
        self._syncs = [self._sync(weights) for weights in self._blocks.weights]
        self._stages, self._micro_batches = layout.pipeline_parallel, layout.micro_batches(model)
        self._stage_blocks = stage_blocks(model, layout)
        # Each tensor-parallel rank passes on its own piece of the states.
        size = 2 * layout.tokens(model) * model.hidden_size // layout.tensor_parallel
        self._message = Collective("send", size, Group("pp", 2, layout.stage_gpus))
        # Only the interleaved schedule has other work to do while a message is under way.
        self._hides_messages = model.overlap_communication and layout.virtual_stages > 1

    def critical_path(self) -> CriticalPath:
        """The busiest stage never waits, once the first micro-batch has reached it and until the
        last has left it. The first stage ends last, and then sums its gradients and updates."""
        counts = Counter(self._stage_blocks)
        loads = {blocks: self._load(blocks) for blocks in counts}
        busiest = max(loads.values(), key=sum)
        others = sum(counts[blocks] * sum(load) for blocks, load in loads.items()) - sum(busiest)
        compute, within_blocks, messages = (self._micro_batches * each for each in busiest)
        return CriticalPath(
            compute=compute + self._update_seconds(0),
            within_blocks=within_blocks,
            pipeline_parallel=messages + self._seconds(self._embedding_sync()),
            data_parallel=self._exposed_sync(),
            bubble=self._bubble(others, is_first_busiest=busiest == loads[self._stage_blocks[0]]),
        )

    def _bubble(self, others_seconds: float, *, is_first_busiest: bool) -> float:
        """The busiest stage waits for one chunk of each other stage, forward and backward. The
        first chunk holds the whole embedding, and there is no work yet to hide a message behind."""
        embedding = 0 if is_first_busiest else sum(each.seconds for each in self._blocks.costs[0])
        seconds = embedding + (others_seconds - embedding) / self._layout.virtual_stages
        if self._hides_messages:
            hops = [(2 * (self._stages - 1), self._message)]
            sent = transfer(hops, self._links, self._constants)
            seconds += sent.seconds - sent.contention_seconds
        return seconds

    def _load(self, blocks: StageBlocks) -> tuple[float, float, float]:
        """Time a stage's compute, collectives and messages for one micro-batch."""
        pairs = zip(blocks, self._blocks.costs, strict=True)
        passes = [(count, cost) for count, block in pairs for cost in block]
        compute = sum(count * cost.compute_seconds for count, cost in passes)
        messages = 2 * self._layout.virtual_stages - blocks.embedding - blocks.head
        sent = [(messages, self._message)] if messages else []
        window = compute if self._hides_messages else 0
        return (
            compute,
            sum(count * cost.comm_seconds for count, cost in passes),
            transfer(sent, self._links, self._constants).exposed_seconds(window),
        )

    def _sync(self, weights: Sequence[Weights]) -> Sync:
        layout, sync = self._layout, Sync([], [])
        for each in weights:
            parameters, replicas = each
            if layout.sharding != "none":  # Under hybrid sharding, the nodes sum their shards.
                shards = each.shards(layout, self._links.ranks_per_node).size
                nodes = Group("dp", replicas.size // shards, replicas.stride * shards)
                sync.gradients.extend(collective("all_reduce", 2 * parameters / shards, nodes))
            elif layout.shard_optimizer:
                sync.gradients.extend(collective("reduce_scatter", 4 * parameters, replicas))
                sync.weights.extend(collective("all_gather", 2 * parameters, replicas))
            else:
                sync.gradients.extend(collective("all_reduce", 4 * parameters, replicas))
        return sync

    def _whole_sync(self, stage: int) -> list[Collective]:
        """Without overlap, a stage's gradients go in one buffer for each group of replicas."""
        totals: Counter[Group] = Counter()
        for count, weights in zip(self._stage_blocks[stage], self._blocks.weights, strict=True):
            for parameters, replicas in weights if count else ():
                totals[replicas] += count * parameters
        sync = self._sync([Weights(parameters, group) for group, parameters in totals.items()])
        return sync.gradients + sync.weights

    def _exposed_sync(self) -> float:
        """With overlap, a block's gradients leave after its last backward pass, and its weights
        are awaited before its first forward pass. The embedding's have nothing to hide behind."""
        if not self._model.overlap_communication:
            return self._seconds(self._whole_sync(0))
        blocks, virtual = self._stage_blocks[0], self._layout.virtual_stages
        # An interleaved stage runs a chunk for several micro-batches before it takes the next.
        repeats = (1 + (virtual - 1) * self._stages) / virtual
        exposed = 0.0
        for collectives, passes in (
            ([sync.weights for sync in self._syncs], [each.forward for each in self._blocks.costs]),
            (
                [sync.gradients for sync in self._syncs],
                [each.backward for each in self._blocks.costs],
            ),
        ):
            pairs = zip(blocks[1:], collectives[1:], strict=True)
            counted = ((count, each) for count, own in pairs for each in own)
            window = repeats * sum(map(mul, blocks[1:], (each.seconds for each in passes[1:])))
            exposed += self._seconds(collectives[0])
            exposed += transfer(counted, self._links, self._constants).exposed_seconds(window)
        return exposed

    def _embedding_sync(self) -> list[Collective]:
        """The first and last stages add up the gradients of their copies of tied embeddings."""
        if self._stages == 1 or not self._model.tied_embeddings:
            return []
        size = 2 * self._model.embedding_parameters // self._layout.tensor_parallel
        ends = Group("pp", 2, self._layout.stage_gpus * (self._stages - 1))
        return [Collective("all_reduce", size, ends)]

    def _update_seconds(self, stage: int) -> float:
        pairs = zip(self._stage_blocks[stage], self._blocks.weights, strict=True)
        return sum(
            count * self._blocks.update_seconds(each) for count, own in pairs for each in own
        )

    def _seconds(self, collectives: Sequence[Collective]) -> float:
        return sum(self._links.cost(each).seconds for each in collectives)

    @property
    def operations(self) -> int:
        """The approximate number of operations in `workload`."""
        passes = self._blocks.costs[2]
        per_layer = sum(1 + 2 * (len(each.collectives) + len(each.overlapped)) for each in passes)
        return self._micro_batches * (self._model.layers * per_layer + 6 * self._layout.chunks)

    def workload(self) -> Workload:
        layers = [f"layer {index}" for index in range(self._model.layers)]
        classes = [
            RankClass(_stage_name(stage), self._layout.stage_gpus, list(self._program(stage)))
            for stage in range(self._stages)
        ]
        return Workload(["embedding", *layers, "head", "update"], classes)

    def _program(self, stage: int) -> Iterator[Operation]:
        stages, update = self._stages, self._model.layers + 2
        own = [
            number
            for chunk in range(stage, self._layout.chunks, stages)
            for number in self._numbers(chunk)
        ]
        if self._model.overlap_communication:
            for number in own:
                yield from (
                    Issue(number, "wg", each) for each in self._syncs[self._kind(number)].weights
                )
        done: Counter[tuple[int, Stage]] = Counter()
        for chunk, direction in self._schedule(stage):
            yield from self._chunk(chunk, direction, done[chunk, direction])
            done[chunk, direction] += 1
        if self._model.overlap_communication:
            yield from (
                Wait(number, "wg") for number in own if self._syncs[self._kind(number)].gradients
            )
        else:
            for each in self._whole_sync(stage):
                yield from (Issue(update, "wg", each), Wait(update, "wg"))
        for each in self._embedding_sync() if stage in (0, stages - 1) else []:
            partner = _stage_name(stages - 1 - stage)
            yield from (Issue(0, "wg", each, partners=(partner,)), Wait(0, "wg"))
        yield Compute(update, "wg", round(1e9 * self._update_seconds(stage)))

    def _schedule(self, stage: int) -> Iterator[tuple[int, Stage]]:
        stages, virtual = self._stages, self._layout.virtual_stages
        count, ahead = self._micro_batches * virtual, warmup(self._model, self._layout, stage)
        for turn in range(count + ahead):
            if turn < count:
                yield stage + stages * (turn // stages % virtual), "fwd"
            if turn >= ahead:
                yield stage + stages * (virtual - 1 - (turn - ahead) // stages % virtual), "ig"

    def _chunk(self, chunk: int, stage: Stage, micro_batch: int) -> Iterator[Operation]:
        """A message is booked to the layer that sends it."""
        chunks, step = self._layout.chunks, 1 if stage == "fwd" else -1
        numbers = self._numbers(chunk)[::step]
        if 0 <= chunk - step < chunks:
            yield Receive(numbers[0] - step, stage, _stage_name((chunk - step) % self._stages))
        for number in numbers:
            yield from self._block(number, stage, micro_batch)
        if 0 <= chunk + step < chunks:
            to = _stage_name((chunk + step) % self._stages)
            yield Send(numbers[-1], stage, to, self._message.size_bytes, self._layout.stage_gpus)
            yield (
                self._contention([self._message])
                if self._hides_messages
                else Wait(numbers[-1], stage)
            )

    def _block(self, number: int, stage: Stage, micro_batch: int) -> Iterator[Operation]:
        costs, sync = self._blocks.costs[self._kind(number)], self._syncs[self._kind(number)]
        overlaps = self._model.overlap_communication
        if overlaps and stage == "fwd" and micro_batch == 0 and sync.weights:
            yield from (Wait(number, "wg"), self._contention(sync.weights if number else []))
        yield from _run(number, stage, costs.forward if stage == "fwd" else costs.backward)
        if overlaps and stage == "ig" and micro_batch == self._micro_batches - 1:
            yield from (Issue(number, "wg", each) for each in sync.gradients)
            yield self._contention(sync.gradients if number else [])

    def _contention(self, collectives: Sequence[Collective]) -> Idle:
        """Charge compute for the collectives that run beside it."""
        beside = transfer(((1, each) for each in collectives), self._links, self._constants)
        return Idle(round(1e9 * beside.contention_seconds))

    def _numbers(self, chunk: int) -> range:
        """Number a chunk's blocks: the embedding is 0, and the head follows the last layer."""
        layers = chunk_layers(self._model.layers, self._layout.chunks)[chunk]
        is_last = chunk == self._layout.chunks - 1
        return range(layers.start + (chunk > 0), layers.stop + 1 + is_last)

    def _kind(self, number: int) -> int:
        """Return a block's place in `StageBlocks`."""
        return (number > 0) + (number > self._model.dense_layers) + (number > self._model.layers)


def _run(layer: int, stage: Stage, work: PassCost) -> Iterator[Operation]:
    yield from (Issue(layer, stage, each) for each in work.overlapped)
    yield Compute(layer, stage, round(1e9 * work.compute_seconds))
    if work.overlapped:
        yield from (Idle(round(1e9 * work.stall_seconds)), Wait(layer, stage))
    for each in work.collectives:
        yield from (Issue(layer, stage, each), Wait(layer, stage))


def _stage_name(stage: int) -> str:
    return f"stage {stage}"
