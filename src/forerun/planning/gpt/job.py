"""The ways to lay a model out on GPUs, and the memory that each takes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import Any, Literal, NamedTuple

from forerun.planning.gpt.model import Gpt
from forerun.simulator.workload import Group

Recompute = Literal["none", "selective", "full"]
Sharding = Literal["none", "full", "hybrid", "grad_op"]

_LARGEST_MICRO_BATCH, _MAX_VIRTUAL_STAGES = 32, 8
_LEAST_TOKENS_PER_CONTEXT_RANK = 4096  # The search splits sequences no finer than this.
_LEAST_SLOTS_FILLED = 0.95  # Of the places for layers, in an uneven pipeline that is searched.


class GptLayout(NamedTuple):
    """Ranks count through tensor, context, data and then pipeline parallelism, as in Megatron-LM.

    Experts are not split: the ranks of a stage form groups of `expert_parallel` neighbours, and
    each group holds every expert once.
    """

    data_parallel: int
    tensor_parallel: int
    pipeline_parallel: int
    micro_batch_size: int
    virtual_stages: int = 1
    recompute: Recompute = "full"
    sequence_parallel: bool = False
    shard_optimizer: bool = False
    context_parallel: int = 1
    expert_parallel: int = 1
    sharding: Sharding = "none"

    @property
    def stage_gpus(self) -> int:
        return self.data_parallel * self.tensor_parallel * self.context_parallel

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pipeline_parallel

    @property
    def chunks(self) -> int:
        return self.pipeline_parallel * self.virtual_stages

    def micro_batches(self, model: Gpt) -> int:
        return model.global_batch_size // (self.data_parallel * self.micro_batch_size)

    def overlaps_experts(self, model: Gpt) -> bool:
        """Tell whether one micro-batch's all-to-alls run beside another's compute. Megatron-LM
        can do that in its interleaved schedule."""
        is_possible = self.virtual_stages > 1 and self.recompute != "full"
        return model.overlap_communication and self.expert_parallel > 1 and is_possible

    def tokens(self, model: Gpt) -> int:
        """Count the tokens of a micro-batch on one rank."""
        return self.micro_batch_size * model.length // self.context_parallel


class Weights(NamedTuple):
    """Parameters that one rank computes with, and the ranks that have the same ones."""

    parameters: int
    replicas: Group

    def shards(self, layout: GptLayout, gpus_per_node: int) -> Group:
        """Return the ranks among which FSDP splits them: all replicas, or those on one node."""
        if layout.sharding != "hybrid":
            return self.replicas
        on_node = max(1, gpus_per_node // self.replicas.stride)
        return self.replicas._replace(size=min(self.replicas.size, on_node))


class StageBlocks(NamedTuple):
    """How many blocks of each kind a pipeline stage has."""

    embedding: int
    dense: int
    sparse: int
    head: int


def block_weights(model: Gpt, layout: GptLayout) -> list[list[Weights]]:
    """List the weights of each kind of block, in the order of `StageBlocks`."""
    tensor, expert = layout.tensor_parallel, layout.expert_parallel
    replicas = Group("dp", layout.stage_gpus // tensor, tensor)
    embedding = [Weights(model.embedding_parameters // tensor, replicas)]
    dense = [Weights(model.layer_parameters(sparse=False) // tensor, replicas)]
    sparse = [
        Weights(model.layer_parameters(sparse=True) // tensor, replicas),
        Weights(
            model.expert_parameters // expert, Group("dp", layout.stage_gpus // expert, expert)
        ),
    ]
    # The last of several stages has its own copy of tied embeddings.
    is_shared = model.tied_embeddings and layout.pipeline_parallel == 1
    return [embedding, dense, sparse, [] if is_shared else embedding]


@lru_cache(maxsize=1024)
def chunk_layers(layers: int, chunks: int) -> Sequence[range]:
    """Split the layers into runs. If they do not divide evenly, the embedding and the head each
    count as a layer, and the last chunks are the shorter ones."""
    sizes = [layers // chunks] * chunks
    if layers % chunks:
        least, extra = divmod(layers + 2, chunks)
        sizes = [least + (chunk < extra) for chunk in range(chunks)]
        sizes[0] -= 1
        sizes[-1] -= 1
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


@lru_cache(maxsize=1024)
def _stage_blocks(layers: int, dense_layers: int, stages: int, chunks: int) -> list[StageBlocks]:
    blocks = []
    for stage in range(stages):
        own = [layer for run in chunk_layers(layers, chunks)[stage::stages] for layer in run]
        dense = sum(layer < dense_layers for layer in own)
        blocks.append(StageBlocks(stage == 0, dense, len(own) - dense, stage == stages - 1))
    return blocks


def stage_blocks(model: Gpt, layout: GptLayout) -> list[StageBlocks]:
    return _stage_blocks(model.layers, model.dense_layers, layout.pipeline_parallel, layout.chunks)


def layouts(
    model: Gpt, gpus: int, gpus_per_node: int, fixed: Mapping[str, Any]
) -> Iterator[GptLayout]:
    """Yield the layouts that divide evenly, plainest first. `fixed` fields are not searched."""
    searched = _search_space(model, gpus, gpus_per_node)
    options = {name: [fixed[name]] if name in fixed else each for name, each in searched.items()}
    degrees = [options.pop(f"{kind}_parallel") for kind in ("tensor", "pipeline", "context")]
    for tensor, pipeline, context in product(*degrees):
        data, rest = divmod(gpus, tensor * pipeline * context)
        if rest or fixed.get("data_parallel", data) != data:
            continue
        for others in product(*options.values()):
            chosen = dict(zip(options, others, strict=True))
            layout = GptLayout(data, tensor, pipeline, context_parallel=context, **chosen)
            if _divides(model, layout) and _is_worth_trying(model, layout, gpus_per_node, fixed):
                yield layout


def _search_space(model: Gpt, gpus: int, gpus_per_node: int) -> dict[str, list[Any]]:
    powers = [1 << power for power in range(gpus.bit_length())]
    longest_split = model.length // _LEAST_TOKENS_PER_CONTEXT_RANK if model.flash_attention else 1
    space: dict[str, list[Any]] = {
        "tensor_parallel": [
            each for each in _divisors(model.heads, gpus_per_node) if gpus_per_node % each == 0
        ],
        "pipeline_parallel": sorted({*_divisors(model.layers, gpus), *powers}),
        "context_parallel": [each for each in powers if each <= max(1, longest_split)],
        "expert_parallel": _divisors(model.experts.total, gpus) if model.experts else [1],
        "micro_batch_size": _divisors(model.global_batch_size, _LARGEST_MICRO_BATCH),
        "virtual_stages": list(range(1, _MAX_VIRTUAL_STAGES + 1)),
        "recompute": ["none", "full", "selective"],
        "sequence_parallel": [False, True],
        "shard_optimizer": [False, True],
    }
    if model.experts:  # Replicating the experts' optimizer state is never of use.
        space["shard_optimizer"] = [True]
    elif model.flash_attention:  # There are no scores to compute again.
        space["recompute"].remove("selective")
    if model.framework != "megatron":
        space |= {"pipeline_parallel": [1], "virtual_stages": [1], "shard_optimizer": [True]}
        space["sharding"] = ["full", "hybrid", "grad_op"]
    if model.framework == "fsdp":
        space |= {"tensor_parallel": [1], "context_parallel": [1], "expert_parallel": [1]}
    return space


def _divides(model: Gpt, layout: GptLayout) -> bool:
    stages, tensor, context = (
        layout.pipeline_parallel,
        layout.tensor_parallel,
        layout.context_parallel,
    )
    return not (
        model.global_batch_size % (layout.data_parallel * layout.micro_batch_size)
        or (layout.virtual_stages > 1 and (stages == 1 or layout.micro_batches(model) % stages))
        or model.heads % tensor
        or (model.kv_heads % tensor and tensor % model.kv_heads)
        or layout.chunks > model.layers + 2
        or (context > 1 and model.length % (2 * context))
        or (layout.sequence_parallel and model.length % (tensor * context))
        or layout.stage_gpus % layout.expert_parallel
        or (model.experts and model.experts.total % layout.expert_parallel)
        or (model.experts and tensor > 1 and not layout.sequence_parallel)
    )


def _is_worth_trying(
    model: Gpt, layout: GptLayout, gpus_per_node: int, fixed: Mapping[str, Any]
) -> bool:
    """Rule out the searched options that would change nothing, or leave stages far from level."""
    replicas = layout.stage_gpus // layout.tensor_parallel
    may_replicate = model.framework == "megatron" and not model.experts
    slots = model.layers + 2
    is_level = model.layers % layout.chunks == 0 or (
        layout.chunks <= model.layers
        and slots / (slots + -slots % layout.chunks) >= _LEAST_SLOTS_FILLED
    )
    idle = {
        "sequence_parallel": layout.sequence_parallel and layout.tensor_parallel == 1,
        "shard_optimizer": layout.shard_optimizer and replicas == 1 and may_replicate,
        "sharding": layout.sharding == "hybrid" and layout.gpus <= gpus_per_node,
        "virtual_stages": layout.virtual_stages > 1 and not is_level,
        "pipeline_parallel": layout.virtual_stages == 1 and not is_level,
    }
    return not any(is_idle and name not in fixed for name, is_idle in idle.items())


def memory_bytes(model: Gpt, layout: GptLayout, gpus_per_node: int = 8) -> int:
    """Estimate the fullest stage's memory. Activations follow arXiv 2205.05198, section 4."""
    tokens, tensor = layout.tokens(model), layout.tensor_parallel
    split = tensor if layout.sequence_parallel else 1
    scores = 0 if model.flash_attention else 5 * model.heads * model.length * tokens / tensor
    layer = tokens * _activation_bytes(model, tensor, split)
    selected = layer - tokens * _cheap_activation_bytes(model, tensor, split)
    kept = {
        "none": layer + scores,
        "selective": selected,
        "full": 2 * tokens * model.hidden_size / split,
    }
    recomputed = layer + scores - kept[layout.recompute]
    # A fused loss keeps the logits and their gradient in 16 bits.
    logits = (4 if model.flash_attention else 6) * tokens * model.vocab_size / tensor
    weights = block_weights(model, layout)
    states = [sum(_state_bytes(each, layout, gpus_per_node) for each in own) for own in weights]
    gathered = 0
    if layout.sharding != "none":  # The embeddings, a layer, the next one and a layer's gradients.
        embedding, dense, sparse, head = (sum(each.parameters for each in own) for own in weights)
        gathered = 2 * (embedding + head + 3 * max(dense, sparse))
    stages = stage_blocks(model, layout)

    def on(stage: int) -> float:
        blocks, virtual = stages[stage], layout.virtual_stages
        in_flight = min(warmup(model, layout, stage) + 1, virtual * layout.micro_batches(model))
        activations = in_flight * (blocks.dense + blocks.sparse) / virtual * kept[layout.recompute]
        transient = max(recomputed, logits if blocks.head else 0)
        held = sum(count * size for count, size in zip(blocks, states, strict=True))
        return held + gathered + activations + transient

    # Of stages with the same blocks, the earliest has the most micro-batches in flight.
    return round(max(on(stages.index(blocks)) for blocks in set(stages)))


def _activation_bytes(model: Gpt, tensor: int, split: int) -> float:
    """Count what a layer keeps of one token for the backward pass, apart from attention scores."""
    width, experts = model.hidden_size, model.experts
    per_input = 1 if model.fp8 else 2  # A linear layer keeps its input as it multiplied it.
    per_inner = per_input + (4 if model.gated_mlp else 2)
    attention = 2 * (model.heads * (model.key_size + model.value_size) + model.key_value_width)
    mlp = per_inner * model.shared_inner_size(sparse=bool(experts))
    if experts:
        mlp += experts.per_token * (per_input * width + per_inner * experts.inner_size)
    dropout_masks = 0 if model.flash_attention else 2 * width
    return ((4 + 2 * per_input) * width + dropout_masks) / split + (attention + mlp) / tensor


def _cheap_activation_bytes(model: Gpt, tensor: int, split: int) -> float:
    """Count what selective recomputation drops from a mixture of experts, besides any scores:
    the outputs of the norms, of the experts' activation, and of latent attention's projections."""
    if not (experts := model.experts):
        return 0
    per_input = 1 if model.fp8 else 2
    projected = 2 * (model.heads * model.key_size + model.key_value_width) if model.latent else 0
    activated = per_input * experts.per_token * experts.inner_size
    return 2 * per_input * model.hidden_size / split + (projected + activated) / tensor


def _state_bytes(weights: Weights, layout: GptLayout, gpus_per_node: int) -> float:
    """Count the weights, gradients and Adam's state."""
    if layout.sharding == "none":
        # 16-bit weights and 32-bit gradients; 32-bit weights and Adam's two moments.
        replicas = weights.replicas.size if layout.shard_optimizer else 1
        return weights.parameters * (6 + 12 / replicas)
    unsharded = 2 if layout.sharding == "grad_op" else 0
    return weights.parameters * (unsharded + 16 / weights.shards(layout, gpus_per_node).size)


def warmup(model: Gpt, layout: GptLayout, stage: int) -> int:
    """Count the forward passes that a stage makes before it alternates with backward ones."""
    stages, chunks = layout.pipeline_parallel, layout.virtual_stages
    later = stages - 1 - stage
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    return min(ahead, chunks * layout.micro_batches(model))


def _divisors(number: int, most: int) -> list[Any]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]
