"""A pre-training job as the planner sees it: its parameters, micro-batch shapes and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from forerun.data.batching.ragged import Ints, ranges
from forerun.data.curriculum.step_plan import StepPlan
from forerun.models.attention import block_size, length_classes
from forerun.models.config import EncoderConfig
from forerun.models.losses import most_logits

_MICRO_BATCHES_SAMPLED = 4
_ALLOCATOR_SLACK = 1.15  # The allocator leaves gaps between the blocks that are in use.


class TrainFlags(NamedTuple):
    """The flags that a plan chooses."""

    micro_batch_size: int
    sharding: Literal["none", "fsdp"] = "none"
    gradient_compression: Literal["none", "bf16"] = "none"
    bucket_megabytes: float = 25.0
    nrings: int = 1


class MuonMatrix(NamedTuple):
    """A parameter that fuses `parts` matrices. Those of one `stack` are orthogonalized at once."""

    stack: int
    parts: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.parts * self.rows * self.columns


@dataclass(frozen=True, kw_only=True)
class BertJob:
    config: EncoderConfig
    device: str
    precision: str
    optimizer: Literal["muon", "adamw", "bert_adam", "lamb"]
    recompute: bool
    trains_positions: bool
    has_pairs: bool
    softmax_samples: int = 0  # This is 0 without a sampled softmax.
    is_compiled: bool = False

    @property
    def softmax_size(self) -> int:
        return self.softmax_samples or self.config.vocab_size

    @property
    def pads_attention(self) -> bool:
        """Whether sequences are padded in groups, as they are without FlashAttention."""
        return self.device != "cuda" or self.precision == "fp32"

    @property
    def feed_forward_width(self) -> int:
        """The outputs of the feed-forward block's first multiply, with any gates."""
        return self.config.intermediate_size * (1 + self.config.has_gated_feed_forward)

    def tensors(self) -> list[list[int]]:
        """The trained parameters' sizes, as declared: the embeddings, each layer, the head."""
        config = self.config
        width = config.hidden_size
        norm = [width, width]

        def linear(inputs: int, outputs: int) -> list[int]:
            return [inputs * outputs, outputs]

        positions = [config.max_position_embeddings * width] if self.trains_positions else []
        segments = [config.type_vocab_size * width] if config.has_segments else []
        embeddings = [config.vocab_size * width, *positions, *segments, *norm]
        head = [config.vocab_size, *linear(width, width), *norm]
        head += linear(width, width) + linear(width, 2) if self.has_pairs else []
        return [embeddings, *map(config.layer_tensors, range(config.num_hidden_layers)), head]

    def muon_stacks(self) -> list[tuple[int, int, int]]:
        """List the (count, rows, columns) of the matrices that Muon orthogonalizes at once."""
        config = self.config
        layers, width = config.num_hidden_layers, config.hidden_size
        up, down = (
            (layers, width, self.feed_forward_width),
            (layers, width, config.intermediate_size),
        )
        stacks = [(3 * layers, width, width), (layers + 1, width, width), up, down]
        return stacks if self.optimizer == "muon" else []

    def muon_matrices(self) -> list[MuonMatrix]:
        found = []
        for stack, (count, rows, columns) in enumerate(self.muon_stacks()):
            parts = 1 if stack else 3  # Q, K and V are one parameter.
            found += [MuonMatrix(stack, parts, rows, columns)] * (count // parts)
        return found


class AttentionShape(NamedTuple):
    """The totals of an attention call, padding included."""

    groups: float
    queries: float
    keys: float
    scores: float


class SampledBatch(NamedTuple):
    """A global batch, once the curriculum has cut it."""

    lengths: Ints
    selected: Ints
    """The number of tokens in each example whose final hidden states are needed."""
    plan: StepPlan


class MicroBatchShape(NamedTuple):
    tokens: float
    attention: AttentionShape
    kept: float
    """The tokens that a token-dropping layer keeps."""
    kept_attention: AttentionShape
    selected: float
    selected_attention: AttentionShape
    local_attention: AttentionShape
    """This and the next two are the same three attentions in a layer that has a window."""
    local_kept_attention: AttentionShape
    local_selected_attention: AttentionShape


def attention_shape(queries: Ints, keys: Ints, *, padded: bool) -> AttentionShape:
    if not padded:
        scores = max(1, int(queries @ keys))
        return AttentionShape(1, max(1, int(queries.sum())), int(keys.sum()), scores)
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


def windowed_shape(
    queries: Ints, keys: Ints, lengths: Ints, radius: int, *, padded: bool
) -> AttentionShape:
    """Each block of positions attends to the keys within `radius` of it. The queries and the keys
    are spread evenly over their sequence."""
    size = block_size(radius)
    blocks = -(-lengths // size)
    starts, length = size * ranges(0, blocks), np.repeat(lengths, blocks)
    ends = np.minimum(starts + size, length)
    near = np.minimum(ends + radius, length) - np.maximum(starts - radius, 0)
    if not padded:  # The fused kernel runs over every position, and copies no keys.
        tokens = int(lengths.sum())
        return AttentionShape(1, tokens, tokens, int((ends - starts) @ near))
    own_queries = -(-(ends - starts) * np.repeat(queries, blocks) // length)
    return attention_shape(own_queries, -(-near * np.repeat(keys, blocks) // length), padded=True)


def micro_batch_shapes(
    step: SampledBatch, ranks: int, micro_batches: int, job: BertJob
) -> tuple[int, list[MicroBatchShape]]:
    """Return how many micro-batches the busiest rank has, and the shapes of a few of them."""
    by_rank = _split(np.arange(len(step.lengths)), step, ranks)
    local = max(by_rank, key=lambda examples: step.lengths[examples].sum())
    parts = _split(local, step, micro_batches)
    shapes, padded, radius = [], job.pads_attention, job.config.rotary_window
    for part in parts[:_MICRO_BATCHES_SAMPLED]:
        lengths, selected = step.lengths[part], step.selected[part]
        kept = step.plan.kept_counts(lengths)
        sides = (lengths, lengths), (kept, kept), (selected, lengths)
        full = windowed = [attention_shape(*each, padded=padded) for each in sides]
        if radius is not None and lengths.max() > radius + 1:
            windowed = [
                windowed_shape(queries, keys, lengths, radius, padded=padded)
                for queries, keys in sides
            ]
        shapes.append(
            MicroBatchShape(
                int(lengths.sum()),
                full[0],
                int(kept.sum()),
                full[1],
                max(1, int(selected.sum())),
                full[2],
                *windowed,
            )
        )
    # The sampled micro-batches stand for all, so they are brought to the mean size.
    scale = step.lengths[local].sum() / len(parts) / np.mean([each.tokens for each in shapes])
    return len(parts), [_scaled(each, float(scale)) for each in shapes]


def mean_shape(shapes: Sequence[MicroBatchShape]) -> MicroBatchShape:
    columns = (np.mean(column, axis=0).tolist() for column in zip(*shapes, strict=True))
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
    """Split the examples into runs of about equal tokens. Each goes where its middle lies."""
    lengths = step.lengths[examples]
    owners = (2 * np.cumsum(lengths) - lengths) * parts // (2 * lengths.sum())
    return np.split(examples, np.flatnonzero(np.diff(owners)) + 1)


def tensor_bytes(
    job: BertJob, flags: TrainFlags, ranks: int, micro_batches: int, shape: MicroBatchShape
) -> int:
    """Estimate the peak memory of one rank's tensors, with `shape` as its largest micro-batch."""
    config, blocks = job.config, [4 * sum(sizes) for sizes in job.tensors()]
    model_bytes, embedding_bytes = sum(blocks), 4 * config.vocab_size * config.hidden_size
    shards = ranks if flags.sharding == "fsdp" else 1
    stacks = [4 * count * rows * columns for count, rows, columns in job.muon_stacks()]
    state = (3 * model_bytes - sum(stacks)) / shards  # Adam keeps two moments, and Muon one.

    # Gradients appear as activations go, unless an earlier micro-batch or DDP's buckets hold them.
    held: float = model_bytes if micro_batches > 1 or (ranks > 1 and shards == 1) else 0
    held += model_bytes / 2 if ranks > 1 and flags.gradient_compression == "bf16" else 0
    gathered = (blocks[0] + blocks[-1] + 2 * blocks[1]) * 2 if shards > 1 else 0
    low_precision = 0 if job.precision == "fp32" else model_bytes / 2
    logits = 4 * min(shape.selected * job.softmax_size, most_logits(job.device))
    forward = held + gathered + low_precision + _activations(job, shape) + logits + embedding_bytes
    gradients = max(held, model_bytes / shards)
    backward = gradients + gathered + 2 * embedding_bytes
    is_fused = job.optimizer in ("adamw", "muon")
    temporaries = 5 * max(stacks, default=0) if is_fused else 2 * model_bytes / shards
    # A checkpoint is copied to the host, and a sharded model is gathered to be evaluated.
    host_copy = state * shards / ranks if job.device == "cpu" else 0
    saving = held + host_copy + (model_bytes if shards > 1 else 0)
    return round(state + _ALLOCATOR_SLACK * max(forward, backward, gradients + temporaries, saving))


def _activations(job: BertJob, shape: MicroBatchShape) -> float:
    """Count the bytes kept for the backward pass, and those that one layer needs while it runs."""
    config, itemsize = job.config, 4 if job.precision == "fp32" else 2
    width, inner = config.hidden_size, job.feed_forward_width

    def layer(tokens: float, queries: float, scores: float) -> float:
        per_query = width * (8 + 4 * itemsize) + 2 * inner * itemsize
        kept = tokens * width * 3 * itemsize + queries * per_query
        kept += 2 * itemsize * queries * width if config.hidden_dropout_prob else 0
        if config.attention_probs_dropout_prob and job.device != "cuda":
            kept += itemsize * (3 * scores * config.num_attention_heads + 2 * tokens * width)
        return kept

    whole = layer(shape.attention.keys, shape.tokens, shape.attention.scores)
    last = layer(shape.attention.keys, shape.selected, shape.selected_attention.scores)
    inputs, layers = 4 * shape.tokens * width, config.num_hidden_layers
    local = layer(shape.local_attention.keys, shape.tokens, shape.local_attention.scores)
    earlier = sum(local if config.is_local(index) else whole for index in range(layers - 1))
    transient = itemsize * shape.tokens * (inner + 4 * width)
    saved = layers * inputs + whole if job.recompute else earlier + last
    return 2 * inputs + transient + saved
