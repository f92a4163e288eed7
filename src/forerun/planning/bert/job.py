"""What is trained, and how it is spread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from forerun.data.batching.ragged import Ints
from forerun.data.curriculum.step_plan import StepPlan
from forerun.models.attention import length_classes
from forerun.models.config import BertConfig
from forerun.models.vocabulary_loss import most_logits

_PASSES_SAMPLED = 4
_SLACK = 1.15  # an allocator's, in gaps between blocks that are still in use


class TrainFlags(NamedTuple):
    """The flags that a plan chooses."""

    micro_batch_size: int
    sharding: Literal["none", "fsdp"] = "none"
    gradient_compression: Literal["none", "bf16"] = "none"
    bucket_megabytes: float = 25.0
    nrings: int = 1


@dataclass(frozen=True, kw_only=True)
class BertJob:
    config: BertConfig
    device: str
    precision: str
    optimizer: Literal["muon", "adamw", "bert_adam", "lamb"]
    recompute: bool
    trains_positions: bool
    has_pairs: bool
    sampled_words: int = 0

    @property
    def predicted_words(self) -> int:
        return self.sampled_words or self.config.vocab_size

    @property
    def pads_attention(self) -> bool:
        dropout = self.config.attention_probs_dropout_prob
        return self.device != "cuda" or self.precision == "fp32" or dropout > 0

    def tensors(self) -> list[list[int]]:
        """The trained parameters' sizes, as declared: the embeddings, each layer, the head."""
        config = self.config
        width, inner = config.hidden_size, config.intermediate_size
        norm = [width, width]

        def linear(inputs: int, outputs: int) -> list[int]:
            return [inputs * outputs, outputs]

        positions = [config.max_position_embeddings * width] * self.trains_positions
        embeddings = [config.vocab_size * width, *positions, config.type_vocab_size * width, *norm]
        attention = linear(width, 3 * width) + linear(width, width) + norm
        layer = attention + linear(width, inner) + linear(inner, width) + norm
        head = [config.vocab_size, *linear(width, width), *norm]
        head += (linear(width, width) + linear(width, 2)) * self.has_pairs
        return [embeddings, *[layer] * config.num_hidden_layers, head]

    def muon_stacks(self) -> list[tuple[int, int, int]]:
        """How many matrices of which shape Muon makes orthogonal at once."""
        config = self.config
        layers, width = config.num_hidden_layers, config.hidden_size
        wide = layers, width, config.intermediate_size
        stacks = [(3 * layers, width, width), (layers + 1, width, width), wide, wide]
        return stacks * (self.optimizer == "muon")


class AttentionShape(NamedTuple):
    """With padding."""

    groups: float
    queries: float
    keys: float
    scores: float


class SampledBatch(NamedTuple):
    """A global batch, once the curriculum has cut it."""

    lengths: Ints
    selected: Ints
    """For each example, the tokens whose final states are wanted."""
    plan: StepPlan


class MicroBatchShape(NamedTuple):
    tokens: float
    attention: AttentionShape
    kept: float
    """The tokens that go through a dropping layer."""
    kept_attention: AttentionShape
    selected: float
    selected_attention: AttentionShape


def attention_shape(queries: Ints, keys: Ints, *, padded: bool) -> AttentionShape:
    if not padded:
        return AttentionShape(
            1, max(1, int(queries.sum())), int(keys.sum()), max(1, int(queries @ keys))
        )
    classes = length_classes(keys)
    groups = [
        (int(members.sum()), max(1, int(queries[members].max())), int(keys[members].max()))
        for members in classes == np.unique(classes)[:, None]
    ]
    return AttentionShape(
        len(groups),
        sum(count * longest for count, longest, _ in groups),
        sum(count * longest for count, _, longest in groups),
        sum(count * a * b for count, a, b in groups),
    )


def micro_batch_shapes(
    step: SampledBatch, ranks: int, passes: int, *, padded: bool
) -> tuple[int, list[MicroBatchShape]]:
    """How many passes the busiest rank makes, and a few of them."""
    own = max(
        _split(np.arange(len(step.lengths)), step, ranks), key=lambda each: step.lengths[each].sum()
    )
    parts = _split(own, step, passes)
    shapes = []
    for part in parts[:_PASSES_SAMPLED]:
        lengths, selected = step.lengths[part], step.selected[part]
        kept = step.plan.kept_counts(lengths)
        shapes.append(
            MicroBatchShape(
                int(lengths.sum()),
                attention_shape(lengths, lengths, padded=padded),
                int(kept.sum()),
                attention_shape(kept, kept, padded=padded),
                max(1, int(selected.sum())),
                attention_shape(selected, lengths, padded=padded),
            )
        )
    # The sampled passes stand for all, so they are brought to the mean size.
    scale = step.lengths[own].sum() / len(parts) / np.mean([each.tokens for each in shapes])
    return len(parts), [_scaled(each, float(scale)) for each in shapes]


def mean_shape(passes: Sequence[MicroBatchShape]) -> MicroBatchShape:
    columns = (np.mean(column, axis=0).tolist() for column in zip(*passes, strict=True))
    return MicroBatchShape._make(
        AttentionShape(*each) if isinstance(each, list) else each for each in columns
    )


def _scaled(shape: MicroBatchShape, scale: float) -> MicroBatchShape:
    return MicroBatchShape._make(
        AttentionShape(each.groups, *(scale * size for size in each[1:]))
        if isinstance(each, AttentionShape)
        else scale * each
        for each in shape
    )


def _split(examples: Ints, step: SampledBatch, parts: int) -> list[Ints]:
    """Runs of about as many tokens each. An example goes where its middle lies."""
    lengths = step.lengths[examples]
    owners = (2 * np.cumsum(lengths) - lengths) * parts // (2 * lengths.sum())
    return np.split(examples, np.flatnonzero(np.diff(owners)) + 1)


def tensor_bytes(
    job: BertJob, way: TrainFlags, ranks: int, passes: int, shape: MicroBatchShape
) -> int:
    config, blocks = job.config, [4 * sum(each) for each in job.tensors()]
    weights, words = sum(blocks), 4 * config.vocab_size * config.hidden_size
    shards = ranks if way.sharding == "fsdp" else 1
    stacks = [4 * count * rows * columns for count, rows, columns in job.muon_stacks()]
    state = (3 * weights - sum(stacks)) / shards  # with two moments, or Muon's one

    # Gradients appear as activations go, unless an earlier pass or DDP's buckets hold them.
    held: float = weights * (passes > 1 or (ranks > 1 and shards == 1))
    held += weights / 2 * (ranks > 1 and way.gradient_compression == "bf16")
    gathered = (blocks[0] + blocks[-1] + 2 * blocks[1]) * 2 * (shards > 1)
    low_precision = weights / 2 * (job.precision != "fp32")
    logits = 4 * min(shape.selected * job.predicted_words, most_logits(job.device))
    forward = held + gathered + low_precision + _activations(job, shape) + logits + words
    gradients = max(held, weights / shards)
    backward = gradients + gathered + 2 * words
    is_fused = job.optimizer in ("adamw", "muon")
    temporaries = 5 * max(stacks, default=0) if is_fused else 2 * weights / shards
    # A checkpoint is copied to the host, and a sharded model is gathered to be evaluated.
    closing = held + state * shards / ranks * (job.device == "cpu") + weights * (shards > 1)
    return round(state + _SLACK * max(forward, backward, gradients + temporaries, closing))


def _activations(job: BertJob, shape: MicroBatchShape) -> float:
    """What the layers keep for the backward pass, and what one needs while it runs."""
    config, value = job.config, 4 if job.precision == "fp32" else 2
    width, inner = config.hidden_size, config.intermediate_size

    def layer(tokens: float, queries: float, scores: float) -> float:
        kept = tokens * width * 3 * value + queries * (width * (8 + 4 * value) + 2 * inner * value)
        kept += 2 * value * queries * width * bool(config.hidden_dropout_prob)
        if config.attention_probs_dropout_prob and job.device != "cuda":
            kept += value * (3 * scores * config.num_attention_heads + 2 * tokens * width)
        return kept

    whole = layer(shape.attention.keys, shape.tokens, shape.attention.scores)
    last = layer(shape.attention.keys, shape.selected, shape.selected_attention.scores)
    inputs, layers = 4 * shape.tokens * width, config.num_hidden_layers
    passing = value * shape.tokens * (inner + 4 * width)
    saved = layers * inputs + whole if job.recompute else (layers - 1) * whole + last
    return 2 * inputs + passing + saved
