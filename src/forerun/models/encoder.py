"""What every encoder shares: the forward pass from packed tokens to hidden states."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forerun.models.config import EncoderConfig
from forerun.models.inputs import EncoderInputs, Route

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "linear": torch.positive,
}


class TokenEmbeddings(nn.Module):
    """A subclass turns the inputs into the first layer's [tokens, hidden] states."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)


def project_for_attention(
    weight: Tensor, bias: Tensor | None, states: Tensor, heads: int, selected: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return [queries, heads, head size] for the `selected` tokens, by default all, and
    every token's key and value as [tokens, 2, heads, head size]."""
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
    """A family declares these modules in the order in which they run.

    A layer takes [tokens, hidden] states, a layout and, if only some tokens need a result, their
    indices. Its `qkv` is the fused projection, and its `mixer` holds all that follows attention.
    """

    embeddings: TokenEmbeddings
    layers: nn.ModuleList
    final_norm: nn.Module

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute_activations = False

    @torch.no_grad()
    def initialize(self, generator: torch.Generator) -> None:
        """Draw matrices as BERT does, from a normal truncated at two standard deviations."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                std = self.initial_std(name)
                nn.init.trunc_normal_(parameter, 0, std, -2 * std, 2 * std, generator)
            else:
                parameter.fill_(name.endswith("norm.weight"))

    def initial_std(self, name: str) -> float:
        return self.config.initializer_range

    def aim_at_neighbours(self, generator: torch.Generator) -> int:
        """Point the first attention heads at `initialization.neighbour_offsets`, and return how
        many leading hidden dimensions that reserves for positions."""
        raise NotImplementedError

    def aim_at_copies(self, generator: torch.Generator) -> None:
        """Point the second layer's last heads at other copies of a token, where the config says
        `can_start_matching`."""
        raise NotImplementedError

    def rescale_for_finetuning(self) -> None:
        """Move scale from matrices into the norms before them, where the family's layers allow it.
        Every output stays the same."""

    def freeze_positions(self) -> None:
        """Keep the position embeddings, if there are any, from being trained."""

    def encode(self, inputs: EncoderInputs) -> Tensor:
        """Return the final hidden states of the selected tokens, [selected, hidden]."""
        return self.encode_with_early(inputs)[0]

    def encode_with_early(self, inputs: EncoderInputs) -> tuple[Tensor, list[Tensor]]:
        """Also return all tokens' states after each of the first two layers, if more follow."""
        states: Tensor = self.embeddings(inputs)
        early = []
        for index, layer in enumerate(self.layers):
            if route := inputs.routes.get(index):
                states = self._run_on_route(layer, states, route)
            elif layer is self.layers[-1]:
                states = self._run(layer, states, inputs.selected_layout, inputs.selected)
                break
            else:
                states = self._run(layer, states, inputs.layout)
            if index < 2:
                early.append(states)
        else:
            states = states.index_select(0, inputs.selected)
        return self.final_norm(states), early

    def encode_all(self, inputs: EncoderInputs) -> Tensor:
        """Return the final hidden states of all tokens and the padding, [tokens, hidden]."""
        tokens = torch.arange(len(inputs.input_ids), device=inputs.input_ids.device)
        return self.encode(replace(inputs, selected=tokens, selected_layout=inputs.layout))

    def _run_on_route(self, layer: nn.Module, states: Tensor, route: Route) -> Tensor:
        results = self._run(layer, states.index_select(0, route.tokens), route.layout)
        return states.index_copy(0, route.tokens[: route.count], results[: route.count].to(states))

    def _run(self, layer: nn.Module, *arguments: Any) -> Tensor:
        result: Tensor
        if self.recompute_activations and torch.is_grad_enabled():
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
        torch.mps.set_rng_state(before)  # The next micro-batch is seeded afresh.
        yield

    return {"context_fn": lambda: (nullcontext(), replay())}
