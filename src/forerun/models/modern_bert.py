"""ModernBERT (arXiv 2412.13663) on flat tokens. It computes what transformers' computes."""

import torch.nn.functional as F
from torch import Tensor, nn

from forerun.models.config import BertConfig, ModernBertConfig
from forerun.models.dropout import dropout
from forerun.models.encoder import (
    ACTIVATIONS,
    Encoder,
    PredictionHead,
    WordEmbeddings,
    project_for_attention,
)
from forerun.models.inputs import EncoderInputs
from forerun.models.rotary import RotaryLayout, paired


def _norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=config.norm_bias)


class Embeddings(WordEmbeddings):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.norm = _norm(config)
        self.dropout_rate = config.embedding_dropout

    def forward(self, inputs: EncoderInputs) -> Tensor:
        return dropout(self.norm(self.words(inputs.input_ids)), self.dropout_rate * self.training)


class GatedMixer(nn.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_output = nn.Linear(width, width, config.attention_bias)
        self.norm = _norm(config)
        self.expand = nn.Linear(width, 2 * inner, config.mlp_bias)
        self.contract = nn.Linear(inner, width, config.mlp_bias)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.dropout_rates = config.attention_probs_dropout_prob, config.hidden_dropout_prob

    def forward(self, states: Tensor, context: Tensor) -> Tensor:
        attention_rate, inner_rate = (rate * self.training for rate in self.dropout_rates)
        states = dropout(self.attention_output(context), attention_rate, onto=states)
        # Two multiplies, because the activation is twice as slow on half of each row of one.
        weight, bias, normal = self.expand.weight, self.expand.bias, self.norm(states)
        halves = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        values, gates = (F.linear(normal, *half) for half in halves)
        result: Tensor = states + self.contract(
            dropout(self.activation(values) * gates, inner_rate)
        )
        return result


class Layer(nn.Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        super().__init__()
        self.norm = _norm(config) if index else nn.Identity()  # the embeddings end with one
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, config.attention_bias)
        self.mixer = GatedMixer(config)
        self.heads = config.num_attention_heads
        self.dropout_rate = config.attention_probs_dropout_prob
        self.is_local = config.local_layers[index]
        self.theta = config.local_rope_theta if self.is_local else config.global_rope_theta

    def forward(
        self, states: Tensor, layout: RotaryLayout, selected: Tensor | None = None
    ) -> Tensor:
        weight = paired(self.qkv.weight, self.heads)
        bias = None if self.qkv.bias is None else paired(self.qkv.bias, self.heads)
        projected = project_for_attention(weight, bias, self.norm(states), self.heads, selected)
        attention = layout.local if self.is_local else layout
        context = attention.attend(
            *layout.rotate(*projected, self.theta), self.dropout_rate * self.training
        )
        states = states if selected is None else states.index_select(0, selected)
        result: Tensor = self.mixer(states, context.flatten(1))
        return result


class ModernBert(Encoder):
    def __init__(
        self, config: BertConfig, *, pooler: bool = False, pair_head: bool = False
    ) -> None:
        assert isinstance(config, ModernBertConfig) and not (pooler or pair_head)
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config, n) for n in range(config.num_hidden_layers))
        self.final_norm = _norm(config)
        self.head = PredictionHead(
            config,
            config.classifier_activation,
            dense=config.classifier_bias,
            norm=config.norm_bias,
        )
        self.pooler = self.pair_head = None
