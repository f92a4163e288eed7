"""BERT (arXiv 1810.04805) on flat tokens, and so RoBERTa and XLM-R, which differ in details.
It computes what transformers' models compute."""

from torch import Tensor, nn

from forerun.models.attention import Layout
from forerun.models.config import BertConfig
from forerun.models.dropout import dropout
from forerun.models.encoder import (
    ACTIVATIONS,
    Encoder,
    PredictionHead,
    WordEmbeddings,
    project_for_attention,
)
from forerun.models.inputs import EncoderInputs


class Embeddings(WordEmbeddings):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.first_position = config.first_position
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout_rate = config.hidden_dropout_prob

    def forward(self, inputs: EncoderInputs) -> Tensor:
        states = self.words(inputs.input_ids) + self.segments(inputs.segment_ids)
        states = self.norm(states + self.positions(inputs.position_ids + self.first_position))
        return dropout(states, self.dropout_rate * self.training)


class TokenMixer(nn.Module):
    """All that follows attention in a layer. It treats each token alone, so it compiles to code
    that does not depend on the examples' lengths."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.attention_output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.expand = nn.Linear(width, config.intermediate_size)
        self.contract = nn.Linear(config.intermediate_size, width)
        self.output_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.dropout_rate = config.hidden_dropout_prob

    def forward(self, states: Tensor, context: Tensor) -> Tensor:
        rate = self.dropout_rate * self.training
        states = self.attention_norm(dropout(self.attention_output(context), rate, onto=states))
        update = self.contract(self.activation(self.expand(states)))
        result: Tensor = self.output_norm(dropout(update, rate, onto=states))
        return result


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.mixer = TokenMixer(config)
        self.heads = config.num_attention_heads
        self.dropout_rate = config.attention_probs_dropout_prob

    def forward(self, states: Tensor, layout: Layout, selected: Tensor | None = None) -> Tensor:
        """With `selected`, all tokens give keys and values, but only those get a result."""
        projected = project_for_attention(
            self.qkv.weight, self.qkv.bias, states, self.heads, selected
        )
        context = layout.attend(*projected, self.dropout_rate * self.training)
        states = states if selected is None else states.index_select(0, selected)
        result: Tensor = self.mixer(states, context.flatten(1))
        return result


class Bert(Encoder):
    embeddings: Embeddings

    def __init__(
        self, config: BertConfig, *, pooler: bool = False, pair_head: bool = False
    ) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.Identity()  # each layer ends with one
        activation = config.hidden_act if config.model_type == "bert" else "gelu"
        self.head = PredictionHead(config, activation, dense=True, norm=True)
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size) if pooler else None
        self.pair_head = nn.Linear(config.hidden_size, 2) if pair_head else None
