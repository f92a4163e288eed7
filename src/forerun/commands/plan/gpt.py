"""From the flags of `plan gpt` to candidates."""

import math
from collections.abc import Iterator

from forerun.commands.plan.target import Target
from forerun.files.errors import UserError
from forerun.planning.gpt.job import Gpt, Layout
from forerun.planning.gpt.search import GptSearch
from forerun.planning.plans import Candidate
from forerun.settings.planning import GptPlanSettings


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
    fixed = {name: each for name in Layout._fields if (each := getattr(settings, name)) is not None}
    search = GptSearch(model, target.profile, gpus, settings.num_train_steps)
    return search.candidates(fixed, target.room_bytes)


def _splits_a_node(gpus: int, target: Target) -> bool:
    per_node = target.profile.ranks_per_node
    return gpus > per_node and gpus % per_node > 0
