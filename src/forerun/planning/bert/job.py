"""What is trained, and how it is spread."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from forerun.models.config import BertConfig


class Way(NamedTuple):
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
