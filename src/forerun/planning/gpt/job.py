"""A model's shape, the ways to lay it out on GPUs, and the memory that each takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

Recompute = Literal["none", "selective", "full"]

_LARGEST_MICRO_BATCH, _MAX_VIRTUAL_STAGES = 32, 8


@dataclass(frozen=True, kw_only=True)
class Gpt:
    layers: int
    hidden_size: int
    heads: int
    length: int  # The sequence length, in tokens.
    global_batch_size: int
    vocab_size: int = 50_257
    feedforward_size: int | None = None
    flash_attention: bool = False

    @property
    def inner_size(self) -> int:
        return self.feedforward_size or 4 * self.hidden_size

    @property
    def layer_parameters(self) -> int:
        return self.hidden_size * (4 * self.hidden_size + 2 * self.inner_size)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size


class GptLayout(NamedTuple):
    """Ranks count through a tensor-parallel group first, and through the stages last."""

    data_parallel: int
    tensor_parallel: int
    pipeline_parallel: int
    micro_batch_size: int
    virtual_stages: int = 1
    recompute: Recompute = "full"
    sequence_parallel: bool = False
    shard_optimizer: bool = False

    @property
    def gpus(self) -> int:
        return self.data_parallel * self.tensor_parallel * self.pipeline_parallel

    def micro_batches(self, model: Gpt) -> int:
        return model.global_batch_size // (self.data_parallel * self.micro_batch_size)

    def parameters_on(self, stage: int, model: Gpt) -> int:
        """The last stage has its own copy of the embeddings, to predict with."""
        embeddings = model.embedding_parameters if stage in (0, self.pipeline_parallel - 1) else 0
        layers = model.layers // self.pipeline_parallel
        return (layers * model.layer_parameters + embeddings) // self.tensor_parallel


def layouts(
    model: Gpt, gpus: int, gpus_per_node: int, fixed: Mapping[str, Any]
) -> Iterator[GptLayout]:
    """Yield the layouts that divide evenly, plainest first. `fixed` fields are not searched."""
    searched = {
        "tensor_parallel": [
            each for each in _divisors(model.heads, gpus_per_node) if gpus_per_node % each == 0
        ],
        "pipeline_parallel": _divisors(model.layers, gpus),
        "micro_batch_size": _divisors(model.global_batch_size, _LARGEST_MICRO_BATCH),
        "virtual_stages": _divisors(model.layers, _MAX_VIRTUAL_STAGES),
        "recompute": ["none", "full"] if model.flash_attention else ["none", "full", "selective"],
        "sequence_parallel": [False, True],
        "shard_optimizer": [False, True],
    }
    options = [[fixed[name]] if name in fixed else each for name, each in searched.items()]
    for tensor, pipeline in product(*options[:2]):
        data, rest = divmod(gpus, tensor * pipeline)
        if rest or fixed.get("data_parallel", data) != data:
            continue
        for others in product(*options[2:]):
            layout = GptLayout(data, tensor, pipeline, *others)
            if _divides(model, layout) and not _has_idle_option(layout, fixed):
                yield layout


def memory_bytes(model: Gpt, layout: GptLayout) -> int:
    """Estimate the fullest stage's memory. Activations follow arXiv 2205.05198, section 4."""
    data, tensor, stages, batch, chunks, recompute, sequence_parallel, shard_optimizer = layout
    tokens, width = batch * model.length, model.hidden_size
    split = tensor if sequence_parallel else 1
    scores = 0 if model.flash_attention else 5 * model.heads * model.length * tokens / tensor
    layer = tokens * (10 * width / split + (8 * width + 4 * model.inner_size) / tensor)
    kept = {"none": layer + scores, "selective": layer, "full": 2 * tokens * width / split}
    recomputed = layer + scores - kept[recompute]
    logits = 6 * tokens * model.vocab_size / tensor
    # 16-bit weights and 32-bit gradients; 32-bit weights and Adam's two moments.
    per_parameter = 6 + 12 / (data if shard_optimizer else 1)

    def on(stage: int) -> float:
        in_flight = min(warmup(model, layout, stage) + 1, chunks * layout.micro_batches(model))
        activations = in_flight * model.layers // (stages * chunks) * kept[recompute]
        transient = max(recomputed, logits if stage == stages - 1 else 0)
        return per_parameter * layout.parameters_on(stage, model) + activations + transient

    return round(max(on(0), on(stages - 1)))


def warmup(model: Gpt, layout: GptLayout, stage: int) -> int:
    """Count the forward passes that a stage makes before it alternates with backward ones."""
    stages, chunks = layout.pipeline_parallel, layout.virtual_stages
    later = stages - 1 - stage
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    return min(ahead, chunks * layout.micro_batches(model))


def _divides(model: Gpt, layout: GptLayout) -> bool:
    stages, chunks = layout.pipeline_parallel, layout.virtual_stages
    return not (
        model.heads % layout.tensor_parallel
        or model.layers % (stages * chunks)
        or model.global_batch_size % (layout.data_parallel * layout.micro_batch_size)
        or (chunks > 1 and (stages == 1 or layout.micro_batches(model) % stages))
    )


def _has_idle_option(layout: GptLayout, fixed: Mapping[str, Any]) -> bool:
    groups = {"sequence_parallel": layout.tensor_parallel, "shard_optimizer": layout.data_parallel}
    return any(getattr(layout, name) and groups[name] == 1 for name in groups.keys() - fixed.keys())


def _divisors(number: int, most: int) -> list[Any]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]
