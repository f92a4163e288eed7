"""BERT's modules on packed tokens. They compute what transformers' models compute."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from forerun.models.attention import Layout
from forerun.models.bert.config import BertConfig, RobertaConfig, XlmRobertaConfig
from forerun.models.config import EncoderConfig
from forerun.models.dropout import dropout
from forerun.models.encoder import ACTIVATIONS, TokenEmbeddings, project_for_attention
from forerun.models.heads import ClassificationHead, MaskedLMHead, PretrainingModel
from forerun.models.initialization import EMBEDDING_NORM, neighbour_offsets
from forerun.models.inputs import EncoderInputs
from forerun.models.names import WeightNames

_POSITION_DIMENSIONS = 32
_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 0.15, 3.0
_NEIGHBOUR_SCORE = 6.6  # A head's score for its neighbour starts this far above the average.


class BertEmbeddings(TokenEmbeddings):
    segments: nn.Embedding | None

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.first_position = config.first_position
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.segments = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout_rate = config.hidden_dropout_prob

    def forward(self, inputs: EncoderInputs) -> Tensor:
        states = self.words(inputs.input_ids)
        if self.segments is not None:
            states = states + self.segments(inputs.segment_ids)
        states = self.norm(states + self.positions(inputs.position_ids + self.first_position))
        return dropout(states, self.dropout_rate if self.training else 0.0)


class BertFeedForward(nn.Module):
    """Attention's output projection and the MLP, each with its residual and norm. It treats each
    token alone, so it compiles to code that does not depend on the sequences' lengths."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.attention_output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.expand = nn.Linear(width, config.intermediate_size)
        self.contract = nn.Linear(config.intermediate_size, width)
        self.output_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.dropout_rates = config.hidden_dropout_prob, config.hidden_dropout_prob

    def forward(self, states: Tensor, context: Tensor) -> Tensor:
        attention_rate, mlp_rate = self.dropout_rates if self.training else (0.0, 0.0)
        states = dropout(self.attention_output(context), attention_rate, residual=states)
        states = self.attention_norm(states)
        update = self.contract(self.activation(self.expand(states)))
        result: Tensor = self.output_norm(dropout(update, mlp_rate, residual=states))
        return result


class BertLayer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.mixer = BertFeedForward(config)
        self.heads = config.num_attention_heads
        self.dropout_rate = config.attention_probs_dropout_prob

    def forward(self, states: Tensor, layout: Layout, selected: Tensor | None = None) -> Tensor:
        weight, bias = self.qkv.weight, self.qkv.bias
        queries, keys_values = project_for_attention(weight, bias, states, self.heads, selected)
        context = layout.attend(queries, keys_values, self.dropout_rate if self.training else 0.0)
        states = states if selected is None else states.index_select(0, selected)
        result: Tensor = self.mixer(states, context.flatten(1))
        return result


class Bert(PretrainingModel):
    config_class: ClassVar[type[EncoderConfig]] = BertConfig
    optional_heads: ClassVar[tuple[str, ...]] = ("pooler", "pair_head")
    names = WeightNames(
        class_prefix="Bert",
        prefix="bert",
        modules={
            "embeddings.words": ".embeddings.word_embeddings",
            "embeddings.positions": ".embeddings.position_embeddings",
            "embeddings.segments": ".embeddings.token_type_embeddings",
            "embeddings.norm": ".embeddings.LayerNorm",
            "head.dense": "cls.predictions.transform.dense",
            "head.norm": "cls.predictions.transform.LayerNorm",
            "head": "cls.predictions",
            "pooler": ".pooler.dense",
            "pair_head": "cls.seq_relationship",
            "classifier": "classifier",
        },
        layers=".encoder.layer",
        layer_modules={
            "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
            "mixer.attention_output": ("attention.output.dense",),
            "mixer.attention_norm": ("attention.output.LayerNorm",),
            "mixer.expand": ("intermediate.dense",),
            "mixer.contract": ("output.dense",),
            "mixer.output_norm": ("output.LayerNorm",),
        },
    )
    head_activation: str | None = None
    embeddings: BertEmbeddings

    def __init__(
        self, config: EncoderConfig, *, pooler: bool = False, pair_head: bool = False
    ) -> None:
        super().__init__(config)
        self.embeddings = BertEmbeddings(config)
        self.layers = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.Identity()  # Each layer ends with a norm.
        activation = self.head_activation or config.hidden_act
        self.head = MaskedLMHead(config, activation, dense_bias=True, norm_bias=True)
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size) if pooler else None
        self.pair_head = ClassificationHead(config.hidden_size, 2) if pair_head else None

    def pool(self, inputs: EncoderInputs) -> Tensor:
        assert self.pooler is not None
        return torch.tanh(self.pooler(self.encode(inputs)))

    def freeze_positions(self) -> None:
        self.embeddings.positions.requires_grad_(False)

    def aim_at_neighbours(self, generator: torch.Generator) -> int:
        """Some hidden dimensions hold only sinusoids of the position. Keys copy them, and queries
        copy them rotated by the head's offset."""
        config, embeddings = self.config, self.embeddings
        pairs = min(_POSITION_DIMENSIONS, config.head_size, config.hidden_size // 2) // 2
        if not pairs:
            return 0
        frequencies = torch.linspace(_LOWEST_FREQUENCY, _HIGHEST_FREQUENCY, pairs)
        # Evenly spaced frequencies would all come back into phase some positions further on.
        spacing = (_HIGHEST_FREQUENCY - _LOWEST_FREQUENCY) / pairs
        frequencies += spacing * (torch.rand(pairs, generator=generator) - 0.5) * 0.8

        reserved = 2 * pairs
        angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
        waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
        embeddings.positions.weight.zero_()[:, :reserved] = waves * EMBEDDING_NORM / pairs**0.5
        embeddings.words.weight[:, :reserved] = 0
        if embeddings.segments:
            embeddings.segments.weight.zero_()

        # After the LayerNorm, the position's half of the state has a squared norm of width / 2.
        gain = (_NEIGHBOUR_SCORE * config.head_size**0.5 / (config.hidden_size / 2)) ** 0.5
        layer: Any
        for index, layer in enumerate(self.layers):
            queries, keys, _ = layer.qkv.weight.view(3, -1, config.head_size, config.hidden_size)
            for query, key, offset in zip(queries, keys, neighbour_offsets(index), strict=False):
                key[:reserved].zero_()[:, :reserved] = gain * torch.eye(reserved)
                query[:reserved].zero_()[:, :reserved] = gain * _rotation(frequencies * offset)
        return reserved


class Roberta(Bert):
    config_class = RobertaConfig
    head_activation = "gelu"
    names = Bert.names._replace(
        class_prefix="Roberta",
        prefix="roberta",
        modules={
            **Bert.names.modules,
            "head.dense": "lm_head.dense",
            "head.norm": "lm_head.layer_norm",
            "head": "lm_head",
            "classifier": "classifier.out_proj",
        },
        classifier_modules={"pooler": "classifier.dense"},
    )


class XlmRoberta(Roberta):
    config_class = XlmRobertaConfig
    names = Roberta.names._replace(class_prefix="XLMRoberta")


def _rotation(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    blocks = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
    rotation: Tensor = torch.block_diag(*blocks)
    return rotation
