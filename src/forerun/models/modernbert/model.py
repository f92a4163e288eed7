"""ModernBERT's modules on packed tokens. They compute what transformers' models compute."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.models.dropout import dropout
from forerun.models.encoder import ACTIVATIONS, TokenEmbeddings, project_for_attention
from forerun.models.heads import MaskedLMHead, PretrainingModel
from forerun.models.initialization import neighbour_offsets
from forerun.models.inputs import EncoderInputs
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.names import WeightNames
from forerun.models.rotary import DistinctTokens, RotaryLayout, frequencies

_NEIGHBOUR_LEAD = 2.0  # A head's score for its neighbour starts this far above the next token's.
_MATCHING_HEADS, _MATCH_SCORE = 2, 10.0
_SLOW_ROTATION = 0.03  # In radians for each position, this leaves a sentence's matches intact.
_FINETUNING_RMS = 0.025  # This is at width 128. A wider model needs less of a head start.


def _norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=config.norm_bias)


class ModernBertEmbeddings(TokenEmbeddings):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.norm = _norm(config)
        self.dropout_rate = config.embedding_dropout

    def forward(self, inputs: EncoderInputs) -> Tensor:
        states = self.norm(self.words(inputs.input_ids))
        return dropout(states, self.dropout_rate if self.training else 0.0)


class GatedFeedForward(nn.Module):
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
        attention_rate, inner_rate = self.dropout_rates if self.training else (0.0, 0.0)
        states = dropout(self.attention_output(context), attention_rate, residual=states)
        # Two multiplies, because the activation is twice as slow on half of each row of one.
        weight, bias, normal = self.expand.weight, self.expand.bias, self.norm(states)
        halves = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        values, gates = (F.linear(normal, *half) for half in halves)
        gated = dropout(self.activation(values) * gates, inner_rate)
        result: Tensor = states + self.contract(gated)
        return result


class ModernBertLayer(nn.Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        super().__init__()
        self.norm = _norm(config) if index else nn.Identity()  # The embeddings end with a norm.
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, config.attention_bias)
        self.mixer = GatedFeedForward(config)
        self.heads = config.num_attention_heads
        self.dropout_rate = config.attention_probs_dropout_prob
        self.reads_tokens = not (index or config.embedding_dropout)
        self.is_local = config.local_layers[index]
        self.theta = config.local_rope_theta if self.is_local else config.global_rope_theta

    def forward(
        self, states: Tensor, layout: RotaryLayout, selected: Tensor | None = None
    ) -> Tensor:
        weight = layout.arrange(self.qkv.weight, self.heads)
        bias = None if self.qkv.bias is None else layout.arrange(self.qkv.bias, self.heads)
        if distinct := self._distinct_tokens(layout):
            firsts, owners = distinct
            shared = project_for_attention(weight, bias, states.index_select(0, firsts), self.heads)
            queries, keys_values = (each.index_select(0, owners) for each in shared)
        else:
            normal = self.norm(states)
            queries, keys_values = project_for_attention(weight, bias, normal, self.heads, selected)
        attention = layout.local if self.is_local else layout
        queries, keys_values = layout.rotate(queries, keys_values, self.theta)
        rate = self.dropout_rate if self.training else 0.0
        context = attention.attend(queries, keys_values, rate)
        states = states if selected is None else states.index_select(0, selected)
        result: Tensor = self.mixer(states, context.flatten(1))
        return result

    def _distinct_tokens(self, layout: RotaryLayout) -> DistinctTokens | None:
        """Their varying number would have a layer compiled anew, and in 16 bits the gradients of
        a thousand masks would be summed too coarsely."""
        is_plain = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        return layout.distinct if self.reads_tokens and is_plain else None


class ModernBert(PretrainingModel):
    config_class = ModernBertConfig
    names = WeightNames(
        class_prefix="ModernBert",
        prefix="model",
        modules={
            "embeddings.words": ".embeddings.tok_embeddings",
            "embeddings.norm": ".embeddings.norm",
            "final_norm": ".final_norm",
            "head.dense": "head.dense",
            "head.norm": "head.norm",
            "head": "decoder",
            "classifier": "classifier",
        },
        layers=".layers",
        layer_modules={
            "norm": ("attn_norm",),
            "qkv": ("attn.Wqkv",),
            "mixer.attention_output": ("attn.Wo",),
            "mixer.norm": ("mlp_norm",),
            "mixer.expand": ("mlp.Wi",),
            "mixer.contract": ("mlp.Wo",),
        },
        answer_module="classifier",
    )
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.embeddings = ModernBertEmbeddings(config)
        layers = (ModernBertLayer(config, index) for index in range(config.num_hidden_layers))
        self.layers = nn.ModuleList(layers)
        self.final_norm = _norm(config)
        activation = config.classifier_activation
        self.head = MaskedLMHead(config, activation, config.classifier_bias, config.norm_bias)
        self.pooler = self.pair_head = None

    def pool(self, inputs: EncoderInputs) -> Tensor:
        """The first state of a sequence, or the mean of all, goes through the masked-LM head's
        dense layer."""
        is_first = self.config.classifier_pooling == "cls"
        pooled: Tensor = self.head(self.encode(inputs) if is_first else self._mean_state(inputs))
        return pooled

    def _mean_state(self, inputs: EncoderInputs) -> Tensor:
        positions, states = inputs.position_ids, self.encode_all(inputs)
        # Padding has position 0 too, and so falls into the rows past the last sequence.
        rows = torch.arange(1, len(inputs.selected) + 1, device=positions.device)
        members = (positions == 0).cumsum(0) == rows[:, None]
        shares = members / members.sum(1, keepdim=True).clamp(min=1)
        return shares.to(states) @ states

    def initial_std(self, name: str) -> float:
        """What is added to the residual stream starts smaller, since nothing normalises the sum."""
        is_added = name.endswith(("attention_output.weight", "contract.weight"))
        return self.config.initializer_range / ((2 * len(self.layers)) ** 0.5 if is_added else 1)

    @torch.no_grad()
    def rescale_for_finetuning(self) -> None:
        """Adam moves a weight by about the learning rate, whatever its size. Pre-training leaves a
        narrow model's matrices so large that the usual rates hardly change them. All factors are
        powers of two, so each layer's output stays the same to the last bit."""
        target = _FINETUNING_RMS * (self.config.hidden_size / 128) ** 0.5

        def shrink(norm: nn.LayerNorm, matrix: Tensor) -> int:
            rms = max(matrix.square().mean().sqrt().item(), target)
            doublings = round(math.log2(rms / target)) if math.isfinite(rms) else 0
            for each in norm.parameters():
                each.mul_(2**doublings)
            matrix.div_(2**doublings)
            return doublings

        def share(doublings: int, first: nn.Linear, rows: slice, second: nn.Linear) -> None:
            """Only a linear map lies between these rows and `second`, so they split the factor."""
            passed_on = 2 ** (doublings // 2)
            first.weight[rows] *= passed_on / 2**doublings
            if first.bias is not None:
                first.bias[rows] *= passed_on
            second.weight.div_(passed_on)

        inner, queries_keys = self.config.intermediate_size, 2 * self.config.hidden_size
        layer: Any
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer
            if index:  # The first layer's attention has no norm of its own.
                doublings = shrink(layer.norm, layer.qkv.weight[:queries_keys])
                share(doublings, layer.qkv, slice(queries_keys, None), mixer.attention_output)
            doublings = shrink(mixer.norm, mixer.expand.weight[:inner])
            share(doublings, mixer.expand, slice(inner, None), mixer.contract)

    def aim_at_neighbours(self, generator: torch.Generator) -> int:
        """The fastest-rotating dimensions of a head hold only biases, and the queries' biases are
        rotated ahead by the head's offset."""
        size, width = self.config.head_size, self.config.hidden_size
        layer: Any
        for index, layer in enumerate(self.layers):
            rates = frequencies(layer.theta, size)[: size // 8 or 1]
            gain = (_NEIGHBOUR_LEAD * size**0.5 / (1 - rates.cos()).sum()) ** 0.5
            shape = 3, -1, 2, size // 2
            weights, biases = layer.qkv.weight.view(*shape, width), layer.qkv.bias.view(shape)
            for head, offset in zip(range(layer.heads), neighbour_offsets(index), strict=False):
                weights[:2, head, :, : len(rates)] = 0
                angles = torch.stack([rates * offset, torch.zeros_like(rates)])
                waves = torch.stack([angles.cos(), angles.sin()], 1)
                biases[:2, head, :, : len(rates)] = gain * waves
        return 0

    @torch.no_grad()
    def aim_at_copies(self, generator: torch.Generator) -> None:
        """In the slowly rotating dimensions, a query and a key are the same projection of the
        token. The fast ones hold opposite biases, which cancel a token's match with itself.
        The first layer's last head is set free, to learn which side of a pair a token is on."""
        size, width = self.config.head_size, self.config.hidden_size
        layers: Any = self.layers
        first, layer = layers[0], layers[1]
        free = first.qkv.weight.view(3, -1, size, width)[:2, -1]
        free.copy_(torch.randn(free.shape, generator=generator) * self.config.initializer_range)
        first.qkv.bias.view(3, -1, size)[:2, -1] = 0

        fast = min(int((frequencies(layer.theta, size) > _SLOW_ROTATION).sum()), size // 4)
        slow, shape = size // 2 - fast, (3, -1, 2, size // 2)
        # Both are [query or key, head, half, pair, ...].
        weights = layer.qkv.weight.view(*shape, width)[:2, -_MATCHING_HEADS:].zero_()
        biases = layer.qkv.bias.view(shape)[:2, -_MATCHING_HEADS:].zero_()
        projection = torch.empty(_MATCHING_HEADS, 2, slow, width)
        nn.init.orthogonal_(projection.view(-1, width), generator=generator)
        score = _MATCH_SCORE * size**0.5  # Attention divides it by this root.
        weights[:, :, :, fast:] = projection * (score / (2 * slow)) ** 0.5
        biases[:, :, 0, :fast] = torch.tensor([1, -1])[:, None, None] * (score / fast) ** 0.5
