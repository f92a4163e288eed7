"""A decoder's shape and the software that trains it, with its parameters and FLOPs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Framework = Literal["megatron", "fsdp", "megatron_fsdp"]
Matrix = tuple[float, float]
"""A weight's inputs and outputs, on one rank."""


class Experts(NamedTuple):
    """A mixture of experts, which replaces the MLP in all but the first `dense_layers`."""

    total: int
    per_token: int
    inner_size: int
    shared_inner_size: int = 0
    """The width of the experts that every token takes, together."""
    dense_layers: int = 0


class LatentAttention(NamedTuple):
    """DeepSeek's attention, whose queries, keys and values pass through narrow projections."""

    query_rank: int  # With 0, queries are projected directly.
    key_value_rank: int
    rotary_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class Gpt:
    layers: int
    hidden_size: int
    heads: int
    length: int  # The sequence length, in tokens.
    global_batch_size: int
    vocab_size: int = 50_257
    feedforward_size: int | None = None
    key_value_heads: int | None = None
    head_size: int | None = None
    gated_mlp: bool = False
    tied_embeddings: bool = True
    rotary: bool = False
    window: int | None = None
    full_attention_layers: tuple[int, ...] = ()
    """The layers that see the whole sequence, in spite of the `window`."""
    latent: LatentAttention | None = None
    experts: Experts | None = None

    framework: Framework = "megatron"
    flash_attention: bool = False
    fp8: bool = False
    overlap_communication: bool = False

    @property
    def inner_size(self) -> int:
        return self.feedforward_size or 4 * self.hidden_size

    @property
    def kv_heads(self) -> int:
        return self.key_value_heads or self.heads

    @property
    def key_size(self) -> int:
        return self.head_size or self.hidden_size // self.heads

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.key_size

    @property
    def key_value_width(self) -> int:
        """The width of a token's keys and values together."""
        return self.kv_heads * (self.key_size + self.value_size)

    @property
    def dense_layers(self) -> int:
        return self.experts.dense_layers if self.experts else self.layers

    def attention_matrices(self, ranks: int = 1) -> list[Matrix]:
        width, heads = self.hidden_size, self.heads / ranks
        output = heads * self.value_size, width
        if not self.latent:
            return [(width, heads * self.key_size + self.key_value_width / ranks), output]
        query_rank, rank, rotary_size, value_size = self.latent
        return [
            (width, (query_rank + rank + rotary_size) / ranks),
            (query_rank or width, heads * self.key_size),
            (rank, heads * (self.key_size - rotary_size + value_size)),
            output,
        ]

    def mlp_matrices(self, inner_size: float) -> list[Matrix]:
        up = 2 * inner_size if self.gated_mlp else inner_size
        return [(self.hidden_size, up), (inner_size, self.hidden_size)] if inner_size else []

    def shared_inner_size(self, *, sparse: bool) -> int:
        """The width of the MLP that every token of a layer takes."""
        return self.experts.shared_inner_size if sparse and self.experts else self.inner_size

    def layer_parameters(self, *, sparse: bool) -> int:
        """Count a layer's matrices, apart from the routed experts'."""
        return self._layer_parameters[sparse]

    @cached_property
    def _layer_parameters(self) -> tuple[int, int]:
        attention = _size(self.attention_matrices())
        router = self.hidden_size * self.experts.total if self.experts else 0
        dense, shared = (
            _size(self.mlp_matrices(self.shared_inner_size(sparse=each))) for each in (False, True)
        )
        return attention + dense, attention + shared + router

    @cached_property
    def expert_parameters(self) -> int:
        """Count the routed experts of one layer."""
        experts = self.experts
        return experts.total * _size(self.mlp_matrices(experts.inner_size)) if experts else 0

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @cached_property
    def parameters(self) -> int:
        """Norms, biases and learned positions are too few to count."""
        embeddings = self.embedding_parameters * (1 if self.tied_embeddings else 2)
        return embeddings + round(self._in_layers(1))

    @cached_property
    def keys_per_query(self) -> float:
        """The mean over positions and layers, under the causal mask and the window."""
        window = min(self.window or self.length, self.length)
        full_share = len(self.full_attention_layers) / self.layers
        windowed = window * (1 - window / (2 * self.length))
        return full_share * self.length / 2 + (1 - full_share) * windowed

    @cached_property
    def flops_per_token(self) -> float:
        """The model FLOPs of both passes. Masked attention scores are not counted."""
        active = self.experts.per_token / self.experts.total if self.experts else 0
        attention = self.keys_per_query * self.heads * (self.key_size + self.value_size)
        return 6 * (self._in_layers(active) + self.embedding_parameters + self.layers * attention)

    def _in_layers(self, share_of_experts: float) -> float:
        dense, sparse = self._layer_parameters
        sparse_layer = sparse + share_of_experts * self.expert_parameters
        return self.dense_layers * dense + (self.layers - self.dense_layers) * sparse_layer


def _size(matrices: list[Matrix]) -> int:
    return round(sum(inputs * outputs for inputs, outputs in matrices))
