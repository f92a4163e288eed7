"""A pre-training step's operations, as DDP or FSDP orders them, and the search over its flags."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from forerun.distributed.owners import assign_owners
from forerun.planning import validation
from forerun.planning.bert.blocks import Graph, block_seconds, compiled_graph
from forerun.planning.bert.job import (
    BertJob,
    MicroBatchShape,
    MuonMatrix,
    SampledBatch,
    TrainFlags,
    mean_shape,
    micro_batch_shapes,
    tensor_bytes,
)
from forerun.planning.device_costs import DeviceCosts, Seconds
from forerun.planning.link_costs import LinkCosts
from forerun.planning.plans import Candidate, Plan
from forerun.planning.profile import Profile
from forerun.planning.program import Program, simulate_step, simulated_plan
from forerun.simulator.workload import Stage

# These count the host's work outside any kernel, in calls.
_STEP_CALLS = 20
_DDP_CALLS_PER_TENSOR, _FSDP_CALLS_PER_TENSOR, _SHARDED_UPDATE_CALLS_PER_TENSOR = 1, 5, 12
_BLOCKING_CALLS = 100  # FSDP adds this to a collective that blocks the host.
_COUNTS_BYTES = 64
_BUCKET_MEGABYTES = 25.0, 1.0, 4.0, 100.0
_RINGS = 1, 2
# These are about twice the largest whose plans were checked.
_MAX_CHECKED_PARAMETERS, _MAX_CHECKED_LENGTH = 35_000_000, 512


def buckets(job: BertJob, megabytes: float) -> list[tuple[int, int]]:
    """List DDP's buckets, each as the block whose gradients complete it and its bytes."""
    found, size = [], 0
    for block, tensors in reversed(list(enumerate(job.tensors()))):
        for parameters in reversed(tensors):
            size += 4 * parameters
            if size >= megabytes * 2**20:
                found.append((block, size))
                size = 0
    return [*found, (0, size)] if size else found


class BertStep:
    """One rank's step. `blocks` holds the times of one of its `count` micro-batches."""

    def __init__(
        self,
        job: BertJob,
        flags: TrainFlags,
        blocks: list[Seconds],
        count: int,
        costs: DeviceCosts,
        graph: Graph,
    ) -> None:
        self._is_one_graph = graph in ("model", "replayed")
        self._job, self._flags, self._blocks, self._micro_batches = job, flags, blocks, count
        self._costs, self._tensors = costs, job.tensors()
        self._bytes = [4 * sum(each) for each in self._tensors]
        self._compression = 2 if flags.gradient_compression == "bf16" else 1
        self._sent_itemsize = 2 if job.precision == "bf16" else 4
        """The bytes in which a weight or an update travels."""
        self._update = len(blocks)

    def write(self, program: Program) -> None:
        sharded = program.ranks > 1 and self._flags.sharding == "fsdp"
        if sharded:
            self._fsdp(program)
        else:
            self._ddp(program)
        self._optimizer_step(program, program.ranks if sharded else 1)
        for _ in ("the counts of tokens", "the loss and the clock"):
            program.background_sum(_COUNTS_BYTES)

    def _ddp(self, program: Program) -> None:
        """Nothing is sent before the last micro-batch, so the others are one run of compute."""
        costs, earlier = self._costs, self._micro_batches - 1
        for index, block in enumerate(self._blocks):
            program.run(index, "fwd", self._micro_batches * block.forward)
            accumulate = costs.stream(3 * self._bytes[index])
            program.run(index, "ig", earlier * (block.backward + accumulate))
        ready = buckets(self._job, self._flags.bucket_megabytes) if program.ranks > 1 else []
        backward = list(enumerate(self._blocks))[::-1]
        if self._is_one_graph:  # It hands its gradients over only at its end.
            for index, block in backward:
                program.run(index, "ig", block.backward)
        for index, block in backward:
            if not self._is_one_graph:
                program.run(index, "ig", block.backward)
            if ready:
                calls = _DDP_CALLS_PER_TENSOR * len(self._tensors[index])
                program.run(index, "wg", costs.stream(2 * self._bytes[index]) + costs.calls(calls))
            for size in (size for completed_by, size in ready if completed_by == index):
                if self._compression > 1:  # The bucket is cast to bf16, and later back.
                    program.run(index, "wg", costs.stream(3 * size))
                program.issue(index, "wg", "all_reduce", size // self._compression)
        for index in dict(ready):
            program.wait(index, "wg")

    def _fsdp(self, program: Program) -> None:
        """The embeddings and the head are one unit, which stays gathered from forward to backward.
        On a GPU a unit's weights are gathered while the one before it runs."""
        costs, head = self._costs, len(self._blocks) - 1
        units = {index: self._bytes[index] for index in range(1, head)}
        units[0] = self._bytes[0] + self._bytes[head]
        prefetch = int(self._job.device == "cuda")
        blocking = 0 if prefetch else costs.calls(_BLOCKING_CALLS)

        def through(order: Sequence[int], gathered: Sequence[int], stage: Stage) -> Iterator[int]:
            waiting = list(gathered)
            for index in order:
                while waiting and abs(waiting[0] - index) <= prefetch:
                    unit = waiting.pop(0)
                    size = units[unit] // 4 * self._sent_itemsize // program.ranks
                    program.issue(unit, stage, "all_gather", size)
                if index in gathered:
                    program.wait(index, stage)
                    program.run(index, stage, costs.stream(2 * units[index]) + blocking)
                calls = _FSDP_CALLS_PER_TENSOR * len(self._tensors[index])
                program.run(index, stage, costs.calls(calls))
                yield index

        for micro_batch in range(self._micro_batches):
            for index in through(range(head + 1), range(head), "fwd"):
                program.run(index, "fwd", self._blocks[index].forward)
            for index in through(range(head, -1, -1), range(head - 1, 0, -1), "ig"):
                program.run(index, "ig", self._blocks[index].backward)
                if index in units and micro_batch:
                    program.run(index, "wg", costs.stream(3 * units[index]))
                if index in units and micro_batch == self._micro_batches - 1:
                    program.run(index, "wg", costs.stream(2 * units[index]) + blocking)
                    program.issue(index, "wg", "reduce_scatter", units[index] // self._compression)
                    if not prefetch:
                        program.wait(index, "wg")
        for index in units:
            program.wait(index, "wg")

    def _optimizer_step(self, program: Program, shards: int) -> None:
        job, costs, update = self._job, self._costs, self._update
        tensors, parameters = sum(map(len, self._tensors)), sum(self._bytes) // 4
        seconds = costs.calls(_STEP_CALLS)
        if shards > 1:
            seconds += costs.calls(_SHARDED_UPDATE_CALLS_PER_TENSOR * tensors)
            program.issue_and_wait(update, "wg", "all_reduce", 4)  # This sums the gradient's norm.
        if matrices := job.muon_matrices():
            self._muon(program, matrices, sharded=shards > 1)
            tensors -= len(matrices)
            parameters -= sum(each.size for each in matrices)
        adam = "adamw" if job.optimizer == "muon" else job.optimizer
        program.run(update, "wg", seconds + costs(adam, tensors, parameters / shards).forward)

    def _muon(self, program: Program, matrices: Sequence[MuonMatrix], *, sharded: bool) -> None:
        """The rank that owns the most sets the pace, and the size of an all-gather's pieces."""
        sizes, update = [each.size for each in matrices], self._update
        shares = assign_owners(sizes, program.ranks, sharded=sharded)
        owned = max(
            shares or [[*range(len(sizes))]], key=lambda share: sum(sizes[i] for i in share)
        )
        if shares and sharded:
            local_bytes = self._sent_itemsize * sum(sizes) // program.ranks
            program.issue_and_wait(update, "wg", "all_to_all", local_bytes)
        for (_, parts, rows, columns), count in Counter(matrices[i] for i in owned).items():
            program.run(update, "wg", self._costs("muon", count * parts, rows, columns).forward)
        if shares:
            owned_bytes = self._sent_itemsize * sum(sizes[index] for index in owned)
            program.issue_and_wait(
                update, "wg", "all_to_all" if sharded else "all_gather", owned_bytes
            )


class RunSample(NamedTuple):
    """A run cut into segments of equal length, with a few sampled batches from each."""

    steps: int
    global_batch_size: int
    segments: Sequence[Sequence[SampledBatch]]
    last: SampledBatch
    """The last batch, by which a curriculum has reached its longest examples."""


class _Segment(NamedTuple):
    micro_batches: int
    shape: MicroBatchShape
    dropping_layers: Sequence[int]


class BertSearch:
    def __init__(
        self, job: BertJob, sample: RunSample, profile: Profile, nodes: int, ranks_per_node: int
    ) -> None:
        self._job, self._sample, self._profile = job, sample, profile
        self._nodes, self._per_node, self._ranks = nodes, ranks_per_node, nodes * ranks_per_node
        self._local_batch_size = -(-sample.global_batch_size // self._ranks)
        batches = [batch for segment in sample.segments for batch in segment]
        self._tokens = fmean(int(batch.lengths.sum()) for batch in batches)
        self._flops = fmean(
            job.config.training_flops(batch.lengths, int(batch.selected.sum()), job.softmax_samples)
            for batch in batches
        )

    def candidates(self, fixed: Mapping[str, Any], room_bytes: int) -> Iterator[Candidate]:
        """`fixed` has the fields of `TrainFlags` that are not searched."""
        local = self._local_batch_size
        sizes = {-(-local // 2**power) for power in range(local.bit_length() + 1)}
        sizes = {fixed["micro_batch_size"]} if "micro_batch_size" in fixed else sizes
        for micro_batch_size in sorted(sizes, reverse=True):
            segments, micro_batches, largest = self._segments(micro_batch_size)
            costs = DeviceCosts(self._profile, self._nodes, self._per_node, self._job.precision)
            blocks: dict[Graph, list[list[Seconds]]] = {}
            for flags in self._choices(micro_batch_size, fixed):
                memory = self._profile.device.resident_bytes
                memory += tensor_bytes(self._job, flags, self._ranks, micro_batches, largest)
                sharded = flags.sharding == "fsdp"
                graph = compiled_graph(
                    self._job, largest.tokens, micro_batches, costs, sharded=sharded
                )
                if graph not in blocks:
                    blocks[graph] = [
                        block_seconds(self._job, *each[1:], costs, graph) for each in segments
                    ]
                steps = [
                    BertStep(self._job, flags, times, each.micro_batches, costs, graph)
                    for times, each in zip(blocks[graph], segments, strict=True)
                ]
                predict = partial(self._plan, flags, steps, memory, costs)
                yield Candidate(memory, room_bytes, predict)

    def _segments(self, micro_batch_size: int) -> tuple[list[_Segment], int, MicroBatchShape]:
        """Return the segments, the most micro-batches in a step, and the largest micro-batch."""
        split = partial(
            micro_batch_shapes,
            ranks=self._ranks,
            micro_batches=-(-self._local_batch_size // micro_batch_size),
            job=self._job,
        )
        segments, all_shapes = [], split(self._sample.last)[1]
        for steps in self._sample.segments:
            counts, shapes = zip(*map(split, steps), strict=True)
            micro_batches = [shape for step in shapes for shape in step]
            all_shapes += micro_batches
            dropping = steps[0].plan.dropping_layers
            segments.append(_Segment(round(fmean(counts)), mean_shape(micro_batches), dropping))
        most = max(each.micro_batches for each in segments)
        return segments, most, max(all_shapes, key=lambda each: each.tokens)

    def _choices(self, micro_batch_size: int, fixed: Mapping[str, Any]) -> Iterator[TrainFlags]:
        """Yield the defaults first, and no two choices that behave alike."""
        if self._ranks == 1:
            yield TrainFlags(micro_batch_size)
            return
        layouts = {tuple(buckets(self._job, each)): each for each in _BUCKET_MEGABYTES[::-1]}
        searched: dict[str, Sequence[Any]] = {
            "sharding": ["none", "fsdp"],
            "gradient_compression": ["none", "bf16"],
            "bucket_megabytes": sorted(layouts.values(), key=_BUCKET_MEGABYTES.index),
            "nrings": _RINGS,
        }
        options = [[fixed[name]] if name in fixed else each for name, each in searched.items()]
        for flags in (TrainFlags(micro_batch_size, *each) for each in product(*options)):
            if flags.sharding == "none" or flags.bucket_megabytes == options[2][0]:
                yield flags

    def _plan(
        self, flags: TrainFlags, steps: Sequence[BertStep], memory: int, costs: DeviceCosts
    ) -> Plan:
        compressed = flags.gradient_compression == "bf16"
        links = LinkCosts(self._profile, self._per_node, rings=flags.nrings, compressed=compressed)
        layers = (f"layer_{index}" for index in range(self._job.config.num_hidden_layers))
        names = ["embeddings", *layers, "head", "update"]
        runs = [partial(simulate_step, names, step.write, self._ranks, links) for step in steps]
        chosen = flags._asdict()
        if self._ranks == 1:
            chosen = {"micro_batch_size": flags.micro_batch_size}
        if flags.sharding == "fsdp":
            del chosen["bucket_megabytes"]
        if self._job.recompute:
            chosen["gradient_checkpointing"] = True
        accuracy = validation.accuracy_of(costs, validation.ON_MEASURED_CPUS, self._untried())
        plan = simulated_plan(runs, costs, chosen, self._sample.steps, memory, accuracy)
        return replace(plan, tokens_per_step=self._tokens, flops_per_step=self._flops)

    def _untried(self) -> list[str]:
        """List what no encoder had whose plan was checked."""
        job, config = self._job, self._job.config
        parameters, length = config.parameter_count, int(self._sample.last.lengths.max())
        found = {
            "gated feed-forward blocks": config.has_gated_feed_forward,
            "rotary positions": config.rotary_window is not None,
            "compiling": job.is_compiled,
            job.precision: job.precision != "fp32",
            "a data-efficiency schedule": len(self._sample.segments) > 1,
            f"{parameters / 1e6:,.0f}M parameters": parameters > _MAX_CHECKED_PARAMETERS,
            f"sequences of {length:,}": length > _MAX_CHECKED_LENGTH,
        }
        return [name for name, is_untried in found.items() if is_untried]
