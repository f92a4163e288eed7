"""The most that a rank's tensors take at once."""

from forerun.models.vocabulary_loss import most_logits
from forerun.planning.bert.job import BertJob, Way
from forerun.planning.bert.shapes import Pass

_SLACK = 1.15  # an allocator's, in gaps between blocks that are still in use


def tensor_bytes(job: BertJob, way: Way, ranks: int, passes: int, shape: Pass) -> int:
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


def _activations(job: BertJob, shape: Pass) -> float:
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
