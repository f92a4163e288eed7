"""What every encoder shares: its pass over flat tokens, and its losses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forerun.models.config import BertConfig
from forerun.models.inputs import NO_LABEL, EncoderInputs, Route
from forerun.models.sampled_loss import sampled_loss
from forerun.models.vocabulary_loss import vocabulary_loss

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "linear": torch.positive,
}


class WordEmbeddings(nn.Module):
    """A subclass turns the inputs into the first layer's states."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)


class PredictionHead(nn.Module):
    """Its projection to the vocabulary is the word embeddings."""

    def __init__(self, config: BertConfig, activation: str, *, dense: bool, norm: bool) -> None:
        """`dense` and `norm` say which of them have a bias."""
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, dense)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps, bias=norm)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.activation = ACTIVATIONS[activation]

    def forward(self, states: Tensor) -> Tensor:
        result: Tensor = self.norm(self.activation(self.dense(states)))
        return result


def project_for_attention(
    weight: Tensor, bias: Tensor | None, states: Tensor, heads: int, selected: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Queries, for the `selected` tokens alone if given; and every token's key and value."""
    sizes = [states.shape[1], 2 * states.shape[1]]
    if selected is None:
        queries, keys_values = F.linear(states, weight, bias).split(sizes, dim=1)
    else:
        weights = weight.split(sizes)
        biases = (None, None) if bias is None else bias.split(sizes)
        keys_values = F.linear(states, weights[1], biases[1])
        queries = F.linear(states.index_select(0, selected), weights[0], biases[0])
    return queries.unflatten(1, (heads, -1)), keys_values.unflatten(1, (2, heads, -1))


class Encoder(nn.Module):
    """A subclass declares these parts in the order in which they run. A layer takes the states,
    a layout and, if only some tokens need a result, which; and it keeps in `mixer` all that treats
    each token alone. The pooler and the pair head exist for pairs, or where a checkpoint has them.
    """

    embeddings: WordEmbeddings
    layers: nn.ModuleList
    final_norm: nn.Module
    head: PredictionHead
    pooler: nn.Linear | None
    pair_head: nn.Linear | None

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute_activations = False

    @classmethod
    def unset(cls, config: BertConfig, **heads: bool) -> Self:
        """With memory for its weights, but no time spent on values that will be overwritten."""
        with torch.device("meta"):
            model = cls(config, **heads)
        return model.to_empty(device="cpu")

    @property
    def heads(self) -> dict[str, bool]:
        return {"pooler": self.pooler is not None, "pair_head": self.pair_head is not None}

    def forward(self, inputs: EncoderInputs) -> tuple[Tensor, Tensor | float]:
        """The cross-entropies of the masked tokens and of the pairs, each summed."""
        states = self.encode(inputs)
        guesses = self.head(states), self.embeddings.words.weight, self.head.bias, inputs.labels
        words = (
            sampled_loss(*guesses, inputs.rivals) if inputs.rivals else vocabulary_loss(*guesses)
        )
        if inputs.pair_labels is None:
            return words, 0.0
        logits = self.pair_logits(states[inputs.pair_rows]).float()
        return words, F.cross_entropy(
            logits, inputs.pair_labels, ignore_index=NO_LABEL, reduction="sum"
        )

    def encode(self, inputs: EncoderInputs) -> Tensor:
        """The final states of the selected tokens."""
        states: Tensor = self.embeddings(inputs)
        for index, layer in enumerate(self.layers):
            if route := inputs.routes.get(index):
                states = self._run_on_route(layer, states, route)
            elif layer is self.layers[-1]:
                states = self._run(layer, states, inputs.selected_layout, inputs.selected)
                break
            else:
                states = self._run(layer, states, inputs.layout)
        else:
            states = states.index_select(0, inputs.selected)
        result: Tensor = self.final_norm(states)
        return result

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(self.head(states), self.embeddings.words.weight, self.head.bias)

    def pair_logits(self, cls_states: Tensor) -> Tensor:
        assert self.pooler and self.pair_head
        logits: Tensor = self.pair_head(self.pooler(cls_states).tanh())
        return logits

    def _run_on_route(self, layer: nn.Module, states: Tensor, route: Route) -> Tensor:
        results = self._run(layer, states.index_select(0, route.tokens), route.layout)
        return states.index_copy(0, route.tokens[: route.count], results[: route.count].to(states))

    def _run(self, layer: nn.Module, *arguments: Any) -> Tensor:
        result: Tensor
        if self.recompute_activations and self.training:
            result = checkpoint(
                layer, *arguments, use_reentrant=False, **_mps_dropout(arguments[0])
            )
        else:
            result = layer(*arguments)
        return result


def _mps_dropout(states: Tensor) -> dict[str, Any]:
    """torch replays dropout's draws when it recomputes a layer, but not those of MPS."""
    if not states.is_mps:
        return {}
    before = torch.mps.get_rng_state()

    @contextmanager
    def replay() -> Iterator[None]:
        torch.mps.set_rng_state(before)  # the next micro-batch is seeded afresh
        yield

    return {"context_fn": lambda: (nullcontext(), replay())}
