"""Every layout of a GPT on so many GPUs, as candidates for a plan."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from forerun.files.errors import UserError
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.gpt.job import Gpt, GptLayout, layouts, memory_bytes
from forerun.planning.gpt.pipeline import Pipeline
from forerun.planning.link_costs import LinkCosts
from forerun.planning.plans import GPT_ON_MANY_NODES, GPT_ON_ONE_NODE, Candidate, Plan, evidence
from forerun.planning.profile import Profile
from forerun.planning.target import Target
from forerun.settings.planning import GptPlanSettings
from forerun.simulator.engine import MAX_TIMELINE_EVENTS, run
from forerun.simulator.results import Span


class GptSearch:
    def __init__(self, model: Gpt, profile: Profile, gpus: int, steps: int) -> None:
        self._model, self._profile, self._gpus, self._steps = model, profile, gpus, steps
        self._per_node = min(gpus, profile.ranks_per_node)
        self._nodes = math.ceil(gpus / self._per_node)
        self._links = LinkCosts(profile, self._per_node)
        costs = DeviceCosts(profile, self._nodes, self._per_node, profile.device.precision)
        self._rates = costs.rates()
        self._measured, self._extrapolated = evidence(costs)
        if "A100" not in profile.device.name:
            self._extrapolated.append("the error's range, which is that of runs on A100s")
        if model.flash_attention:
            self._extrapolated.append("FlashAttention, which none of the published runs used")

    def candidates(self, fixed: Mapping[str, Any], room_bytes: int) -> Iterator[Candidate]:
        for layout in layouts(self._model, self._gpus, self._per_node, fixed):
            memory = self._profile.device.resident_bytes + memory_bytes(self._model, layout)
            yield Candidate(memory, room_bytes, partial(self._plan, layout, memory))

    def _plan(self, layout: GptLayout, memory: int) -> Plan:
        path = self._pipeline(layout).critical_path()
        return Plan(
            nodes=self._nodes,
            ranks=self._gpus,
            flags=layout._asdict(),
            steps=self._steps,
            step_seconds=path.seconds,
            compute_seconds=path.compute,
            exposed_comm_seconds=path.tensor_parallel + path.pipeline_parallel + path.data_parallel,
            bubble_seconds=path.bubble,
            memory_bytes=memory,
            accuracy=GPT_ON_ONE_NODE if self._nodes == 1 else GPT_ON_MANY_NODES,
            measured=self._measured,
            extrapolated=self._extrapolated,
            command=self._command(layout),
            timeline=partial(self._timeline, layout),
        )

    def _pipeline(self, layout: GptLayout) -> Pipeline:
        return Pipeline(self._model, layout, self._rates, self._links)

    def _timeline(self, layout: GptLayout) -> Sequence[Span]:
        pipeline = self._pipeline(layout)
        if 2 * pipeline.operations > MAX_TIMELINE_EVENTS:
            cause = f"a step of the best plan has {pipeline.operations:,} operations"
            raise UserError(f"--timeline: {cause}, too many to draw; lower --global_batch_size")
        return run(pipeline.workload(), self._links, timeline=True).timeline

    def _command(self, layout: GptLayout) -> str:
        """Write Megatron-LM's command line, without the data and the learning rate."""
        model, chunks = self._model, layout.pipeline_parallel * layout.virtual_stages
        flags = {
            "num-layers": model.layers,
            "hidden-size": model.hidden_size,
            "ffn-hidden-size": model.feedforward_size,
            "num-attention-heads": model.heads,
            "seq-length": model.length,
            "max-position-embeddings": model.length,
            "global-batch-size": model.global_batch_size,
            "micro-batch-size": layout.micro_batch_size,
            "train-iters": self._steps,
            "tensor-model-parallel-size": layout.tensor_parallel,
            "pipeline-model-parallel-size": layout.pipeline_parallel,
            "num-layers-per-virtual-pipeline-stage": layout.virtual_stages > 1
            and model.layers // chunks,
            "recompute-granularity": layout.recompute != "none" and layout.recompute,
            "recompute-method": layout.recompute == "full" and "uniform",
            "recompute-num-layers": int(layout.recompute == "full"),
            "sequence-parallel": layout.sequence_parallel,
            "use-distributed-optimizer": layout.shard_optimizer,
            "use-flash-attn": model.flash_attention,
            self._profile.device.precision: self._profile.device.precision != "fp32",
        }
        arguments = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in flags.items()
            if value
        ]
        launcher = ["torchrun", f"--nnodes={self._nodes}", f"--nproc_per_node={self._per_node}"]
        if self._nodes > 1:
            launcher.append('--rdzv_backend=c10d --rdzv_endpoint="$MASTER_ADDR"')
        return " ".join([*launcher, shlex.join(["pretrain_gpt.py", *arguments])])


def gpu_counts(settings: GptPlanSettings, target: Target) -> list[int]:
    degrees = [settings.data_parallel, settings.tensor_parallel, settings.pipeline_parallel]
    counts = sorted(set(settings.gpus)) or [nodes * target.ranks_per_node for nodes in target.nodes]
    if all(degrees) and not (settings.gpus or settings.nodes):
        counts = [math.prod(filter(None, degrees))]
    per_node = target.profile.ranks_per_node
    for count in (each for each in counts if _splits_a_node(each, target)):
        raise UserError(f"{count} GPUs are no whole number of nodes, which have {per_node} each")
    if not any(next(gpt_candidates(settings, target, gpus), None) for gpus in counts):
        raise UserError(
            f"no layout divides evenly over {' or '.join(map(str, counts))} GPUs: they must be "
            "data × tensor × pipeline parallel, where tensor divides the heads, pipeline × virtual "
            "stages the layers, and data × micro-batch the global batch; virtual stages also "
            "need pipeline to divide the number of micro-batches"
        )
    return counts


def gpt_candidates(settings: GptPlanSettings, target: Target, gpus: int) -> Iterator[Candidate]:
    if _splits_a_node(gpus, target):
        return iter(())
    model = Gpt(
        layers=settings.layers,
        hidden_size=settings.hidden_size,
        heads=settings.attention_heads,
        length=settings.max_seq_length,
        global_batch_size=settings.global_batch_size,
        vocab_size=settings.vocab_size,
        feedforward_size=settings.feedforward_size,
        flash_attention=settings.flash_attention,
    )
    fixed = {
        name: value for name in GptLayout._fields if (value := getattr(settings, name)) is not None
    }
    search = GptSearch(model, target.profile, gpus, settings.num_train_steps)
    return search.candidates(fixed, target.room_bytes)


def _splits_a_node(gpus: int, target: Target) -> bool:
    per_node = target.profile.ranks_per_node
    return gpus > per_node and gpus % per_node > 0
