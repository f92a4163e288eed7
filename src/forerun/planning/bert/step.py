"""The operations of one step, in the order in which DDP or FSDP runs them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from forerun.planning.bert.job import (
    AttentionShape,
    BertJob,
    MicroBatchShape,
    SampledBatch,
    TrainFlags,
    mean_shape,
    micro_batch_shapes,
    tensor_bytes,
)
from forerun.planning.device_costs import DeviceCosts, Seconds
from forerun.planning.link_costs import LinkCosts
from forerun.planning.plans import Candidate, Plan, accuracy_on, evidence
from forerun.planning.profile import Profile
from forerun.planning.program import Program, StepTime, simulate_step
from forerun.simulator.results import Span
from forerun.simulator.workload import Stage

# The host's work that is in no kernel, in calls.
_STEP_CALLS, _PASS_CALLS, _LAYER_CALLS, _RECOMPUTE_CALLS = 20, 80, 10, 40
_DDP_CALLS_PER_TENSOR, _FSDP_CALLS_PER_TENSOR, _SHARDED_UPDATE_CALLS_PER_TENSOR = 1, 5, 12
_BLOCKING_CALLS = 100  # what FSDP adds to a collective that the host sits through
_COUNTS_BYTES = 64
_BUCKET_MEGABYTES = 25.0, 1.0, 4.0, 100.0
_RINGS = 1, 2


def layer_names(job: BertJob) -> list[str]:
    layers = (f"layer_{index}" for index in range(job.config.num_hidden_layers))
    return ["embeddings", *layers, "head", "update"]


def buckets(job: BertJob, megabytes: float) -> list[tuple[int, int]]:
    """For each of DDP's buckets, the block whose gradients complete it, and its bytes."""
    found, size = [], 0
    for block, tensors in reversed(list(enumerate(job.tensors()))):
        for weights in reversed(tensors):
            if (size := size + 4 * weights) >= megabytes * 2**20:
                found.append((block, size))
                size = 0
    return found + [(0, size)] * bool(size)


def block_seconds(
    job: BertJob, shape: MicroBatchShape, dropping_layers: Sequence[int], costs: DeviceCosts
) -> list[Seconds]:
    """One pass through the embeddings, each layer and the head."""
    config = job.config
    width, words, depth = config.hidden_size, config.vocab_size, config.num_hidden_layers

    def dropout(tokens: float) -> Seconds:
        return costs("dropout", tokens * width) if config.hidden_dropout_prob else Seconds()

    def layer(tokens: float, queries: float, attention: AttentionShape, moved: float) -> Seconds:
        projections = [costs("linear", tokens, width, 3 * width)]
        if queries != tokens:
            sizes = (tokens, width, 2 * width), (queries, width, width)
            projections = [costs("linear", *each) for each in sizes]
        kernel = "attention_with_dropout" if config.attention_probs_dropout_prob else "attention"
        # Going back, the three projections' gradients are joined, and the residual's is added.
        copying = costs.stream(4 * width * (9 * tokens + moved))
        total = Seconds.total(
            *projections,
            costs(kernel, *attention, width),
            costs("mixer", queries, width, config.intermediate_size),
            *[dropout(queries)] * 2,
            Seconds(costs.calls(_LAYER_CALLS) + costs.stream(4 * width * moved + 1), copying),
        )
        if not job.recompute:
            return total
        overhead = costs.calls(_RECOMPUTE_CALLS)
        return Seconds(total.forward + overhead, total.both + overhead)

    layers = []
    for index in range(depth):
        if index in dropping_layers and shape.kept < shape.tokens:
            moved = 2 * shape.tokens + 4 * shape.kept
            layers.append(layer(shape.kept, shape.kept, shape.kept_attention, moved))
        elif index == depth - 1:
            layers.append(layer(shape.tokens, shape.selected, shape.selected_attention, 0))
        else:
            layers.append(layer(shape.tokens, shape.tokens, shape.attention, 0))
    tying = Seconds(costs.calls(_PASS_CALLS), costs.stream(12 * job.predicted_words * width))
    activating = costs.stream(40 * shape.selected * width)
    return [
        Seconds.total(
            costs("embeddings", shape.tokens, width, words), dropout(shape.tokens), tying
        ),
        *layers,
        Seconds.total(
            costs("linear", shape.selected, width, width),
            Seconds(activating, activating),
            costs("vocabulary", shape.selected, width, job.predicted_words),
        ),
    ]


class BertStep:
    """`blocks` are the times of one pass, of which a rank makes `passes`."""

    def __init__(
        self,
        job: BertJob,
        way: TrainFlags,
        blocks: Sequence[Seconds],
        passes: int,
        costs: DeviceCosts,
    ) -> None:
        self._job, self._way, self._blocks, self._passes = job, way, blocks, passes
        self._costs, self._tensors = costs, job.tensors()
        self._bytes = [4 * sum(each) for each in self._tensors]
        self._shrinking = 2 if way.gradient_compression == "bf16" else 1
        self._update = len(blocks)

    def write(self, do: Program) -> None:
        sharded = do.ranks > 1 and self._way.sharding == "fsdp"
        if sharded:
            self._sharded(do)
        else:
            self._replicated(do)
        self._apply(do, do.ranks if sharded else 1)
        for _ in ("the counts of tokens", "the loss and the clock"):
            do.beside(_COUNTS_BYTES)

    def _replicated(self, do: Program) -> None:
        """Nothing is sent before the last pass, so the others are one stretch of compute."""
        costs, earlier = self._costs, self._passes - 1
        for index, block in enumerate(self._blocks):
            do.run(index, "fwd", self._passes * block.forward)
            do.run(index, "ig", earlier * (block.backward + costs.stream(3 * self._bytes[index])))
        ready = buckets(self._job, self._way.bucket_megabytes) if do.ranks > 1 else []
        for index, block in self._downward():
            do.run(index, "ig", block.backward)
            if ready:
                calls = _DDP_CALLS_PER_TENSOR * len(self._tensors[index])
                do.run(index, "wg", costs.stream(2 * self._bytes[index]) + costs.calls(calls))
            for size in (size for completed_by, size in ready if completed_by == index):
                if self._shrinking > 1:  # to bf16, and later back
                    do.run(index, "wg", costs.stream(3 * size))
                do.issue(index, "wg", "all_reduce", size // self._shrinking)
        for index in dict(ready):
            do.wait(index, "wg")

    def _sharded(self, do: Program) -> None:
        """The embeddings and the head are one unit, which stays whole between the two passes.
        On a GPU a unit's weights are gathered while the one before it runs."""
        costs, head = self._costs, len(self._blocks) - 1
        units = {index: self._bytes[index] for index in range(1, head)}
        units[0] = self._bytes[0] + self._bytes[head]
        ahead = int(self._job.device == "cuda")
        blocking = costs.calls(_BLOCKING_CALLS) * (not ahead)

        def through(order: Sequence[int], gathered: Sequence[int], stage: Stage) -> Iterator[int]:
            waiting = list(gathered)
            for index in order:
                while waiting and abs(waiting[0] - index) <= ahead:
                    do.issue(waiting[0], stage, "all_gather", units[waiting.pop(0)] // do.ranks)
                if index in gathered:
                    do.wait(index, stage)
                    do.run(index, stage, costs.stream(2 * units[index]) + blocking)
                do.run(
                    index, stage, costs.calls(_FSDP_CALLS_PER_TENSOR * len(self._tensors[index]))
                )
                yield index

        for turn in range(self._passes):
            for index in through(range(head + 1), range(head), "fwd"):
                do.run(index, "fwd", self._blocks[index].forward)
            for index in through(range(head, -1, -1), range(head - 1, 0, -1), "ig"):
                do.run(index, "ig", self._blocks[index].backward)
                if index in units and turn:
                    do.run(index, "wg", costs.stream(3 * units[index]))
                if index in units and turn == self._passes - 1:
                    do.run(index, "wg", costs.stream(2 * units[index]) + blocking)
                    do.issue(index, "wg", "reduce_scatter", units[index] // self._shrinking)
                    if not ahead:
                        do.wait(index, "wg")
        for index in units:
            do.wait(index, "wg")

    def _apply(self, do: Program, shards: int) -> None:
        job, costs, update = self._job, self._costs, self._update
        tensors, weights = sum(map(len, self._tensors)), sum(self._bytes) // 4
        seconds = costs.calls(_STEP_CALLS)
        if shards > 1:
            seconds += costs.calls(_SHARDED_UPDATE_CALLS_PER_TENSOR * tensors)
            do.exchange(update, "wg", "all_reduce", 4)  # the gradient's norm
        for position, (count, rows, columns) in enumerate(job.muon_stacks()):
            seconds += costs("muon", count, rows, columns).forward
            parameters = count // 3 if position == 0 else count  # queries, keys and values are one
            tensors, weights = tensors - parameters, weights - count * rows * columns
            for _ in range(parameters * (shards > 1)):  # every rank needs the whole matrix
                size = 4 * count * rows * columns // parameters
                do.exchange(update, "wg", "all_gather", size // shards)
        adam = "adamw" if job.optimizer == "muon" else job.optimizer
        do.run(update, "wg", seconds + costs(adam, tensors, weights / shards).forward)

    def _downward(self) -> list[tuple[int, Seconds]]:
        return list(enumerate(self._blocks))[::-1]


class RunSample(NamedTuple):
    """A run, as stretches of equal length and some steps of each."""

    steps: int
    rows: int
    stretches: Sequence[Sequence[SampledBatch]]
    last: SampledBatch
    """By which a curriculum has its longest examples."""


class _Stretch(NamedTuple):
    passes: int
    shape: MicroBatchShape
    dropping_layers: Sequence[int]


class BertSearch:
    def __init__(
        self, job: BertJob, course: RunSample, profile: Profile, nodes: int, ranks_per_node: int
    ) -> None:
        self._job, self._course, self._profile = job, course, profile
        self._nodes, self._per_node, self._ranks = nodes, ranks_per_node, nodes * ranks_per_node
        self._rows = -(-course.rows // self._ranks)

    def candidates(self, fixed: Mapping[str, Any], room_bytes: int) -> Iterator[Candidate]:
        """`fixed` has the fields of `Way` that are not searched."""
        sizes = {-(-self._rows // 2**power) for power in range(self._rows.bit_length() + 1)}
        sizes = {fixed["micro_batch_size"]} if "micro_batch_size" in fixed else sizes
        for rows in sorted(sizes, reverse=True):
            stretches, passes, largest = self._stretches(rows)
            costs = DeviceCosts(self._profile, self._nodes, self._per_node, self._job.precision)
            blocks = [block_seconds(self._job, *each[1:], costs) for each in stretches]
            for way in self._ways(rows, fixed):
                memory = self._profile.device.resident_bytes
                memory += tensor_bytes(self._job, way, self._ranks, passes, largest)
                steps = [
                    BertStep(self._job, way, times, each.passes, costs)
                    for times, each in zip(blocks, stretches, strict=True)
                ]
                yield Candidate(memory, room_bytes, partial(self._plan, way, steps, memory, costs))

    def _stretches(self, micro_batch_rows: int) -> tuple[list[_Stretch], int, MicroBatchShape]:
        """Also the most passes that a step has, and the largest pass."""
        split = partial(
            micro_batch_shapes,
            ranks=self._ranks,
            passes=-(-self._rows // micro_batch_rows),
            padded=self._job.pads_attention,
        )
        stretches, everything = [], split(self._course.last)[1]
        for steps in self._course.stretches:
            counts, shapes = zip(*map(split, steps), strict=True)
            everything += (passes := [each for step in shapes for each in step])
            dropping = steps[0].plan.dropping_layers
            stretches.append(_Stretch(round(fmean(counts)), mean_shape(passes), dropping))
        most = max(each.passes for each in stretches)
        return stretches, most, max(everything, key=lambda each: each.tokens)

    def _ways(self, rows: int, fixed: Mapping[str, Any]) -> Iterator[TrainFlags]:
        """The defaults first, and no two that do the same."""
        if self._ranks == 1:
            yield TrainFlags(rows)
            return
        layouts = {tuple(buckets(self._job, each)): each for each in _BUCKET_MEGABYTES[::-1]}
        searched: dict[str, Sequence[Any]] = {
            "sharding": ["none", "fsdp"],
            "gradient_compression": ["none", "bf16"],
            "bucket_megabytes": sorted(layouts.values(), key=_BUCKET_MEGABYTES.index),
            "nrings": _RINGS,
        }
        options = [[fixed[name]] if name in fixed else each for name, each in searched.items()]
        for way in (TrainFlags(rows, *each) for each in product(*options)):
            if way.sharding == "none" or way.bucket_megabytes == options[2][0]:
                yield way

    def _plan(
        self, way: TrainFlags, steps: Sequence[BertStep], memory: int, costs: DeviceCosts
    ) -> Plan:
        times = [self._simulate(way, each) for each in steps]
        seconds, compute, sent = map(fmean, zip(*times, strict=True))
        flags = way._asdict() if self._ranks > 1 else {"micro_batch_size": way.micro_batch_size}
        if way.sharding == "fsdp":
            del flags["bucket_megabytes"]
        if self._job.recompute:
            flags["gradient_checkpointing"] = True
        measured, extrapolated = evidence(self._profile, costs, self._nodes, self._per_node)

        def timeline() -> list[Span]:
            self._simulate(way, steps[-1], spans := list[Span]())
            return spans

        return Plan(
            nodes=self._nodes,
            ranks=self._ranks,
            flags=flags,
            steps=self._course.steps,
            step_seconds=seconds,
            compute_seconds=compute,
            exposed_comm_seconds=max(0.0, seconds - compute),
            sent_bytes=sent,
            memory_bytes=memory,
            accuracy=accuracy_on(self._profile),
            measured=measured,
            extrapolated=extrapolated,
            timeline=timeline,
        )

    def _simulate(
        self, way: TrainFlags, step: BertStep, timeline: list[Span] | None = None
    ) -> StepTime:
        compressed = way.gradient_compression == "bf16"
        links = LinkCosts(self._profile, self._per_node, rings=way.nrings, compressed=compressed)
        names = layer_names(self._job)
        return simulate_step(names, step.write, self._ranks, links, timeline=timeline)
