"""Random layerwise token dropping around someone else's layers, whose code stays as it is."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forerun.data.batching.ragged import offsets_of
from forerun.data.batching.token_dropping import choose_kept, dropping_keys
from forerun.data.curriculum.schedules import dropping_plan
from forerun.files.errors import UserError, suggestion
from forerun.settings.data_efficiency import DROPPING_PATH, RandomLtd
from forerun.settings.deepspeed import read_deepspeed_config

# Arguments that have an entry for each position, and the dimension along which they do.
_BY_POSITION = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}
_MASKS = ("attention_mask", "position_bias", "src_key_padding_mask")


class TokenDropper:
    """Hooks the config's dropping layers, which keep their names and weights.

    Call `prepare` before each forward pass in training. In evaluation nothing is dropped.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any], layers: Iterable[nn.Module]
    ) -> None:
        efficiency, layers = read_deepspeed_config(config).efficiency, list(layers)
        self._config, self._seed = efficiency.token_dropping, efficiency.data_efficiency.seed
        self._positions: dict[int, Tensor] | None = None
        self._shape: tuple[int, ...] = ()
        self._hooks = []
        if not self._config:
            return
        self._config.check_depth(len(layers))
        for index in self._config.random_ltd_layer_id:
            layer = _DroppingLayer(layers[index], self._config)
            self._hooks += [
                layers[index].register_forward_pre_hook(
                    partial(self._enter, index, layer), with_kwargs=True
                ),
                layers[index].register_forward_hook(layer.leave),
            ]

    def prepare(
        self,
        step: int,
        attention_mask: Tensor,
        *,
        length: int | None = None,
        examples: Sequence[int] | None = None,
    ) -> None:
        """Choose the tokens. `step` counts from 1; `attention_mask` is [batch, length], with 0 for
        padding. A sequence of `length` real tokens, by default a full one, keeps the scheduled
        number. `examples` numbers the sequences, so that the choice is the same on any rank."""
        self._positions = {}
        if not self._config:
            return
        is_real = attention_mask.detach().cpu().numpy() != 0
        plan = dropping_plan(self._config, step, length or is_real.shape[1])
        if not plan.drops:
            return
        numbers = np.arange(len(is_real)) if examples is None else np.asarray(examples, np.int64)
        firsts = np.flatnonzero(np.diff(numbers, prepend=numbers[0] - 1))
        keys = dropping_keys(
            self._seed, step, numbers[firsts], np.diff(firsts, append=len(numbers))
        )
        kept = choose_kept(plan, offsets_of(is_real.sum(1)), keys)
        # Sequences that keep fewer are filled up with their own padding, which the mask hides.
        counts = np.diff(kept.offsets)[:, np.newaxis]
        filling = ~is_real & ((~is_real).cumsum(1) <= counts.max() - counts)
        for index, tokens in kept.by_layer.items():
            chosen = filling.copy()
            chosen.flat[np.flatnonzero(is_real)[tokens]] = True
            positions = chosen.nonzero()[1].reshape(len(chosen), -1)
            self._positions[index] = torch.from_numpy(positions.copy()).to(attention_mask.device)
        self._shape = is_real.shape

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(
        self, index: int, layer: "_DroppingLayer", module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[Any, Any] | None:
        layer.pending = None
        if not module.training:
            return None
        if self._positions is None:
            raise UserError("call TokenDropper.prepare before a forward pass in training")
        if index not in self._positions:
            return None
        return layer.enter(self._positions[index], self._shape, args, kwargs)


class _DroppingLayer:
    """Narrows one layer's arguments to the kept positions, and writes its results back."""

    def __init__(self, module: nn.Module, config: RandomLtd) -> None:
        parameters = inspect.signature(module.forward).parameters
        self._names = [
            name for name, each in parameters.items() if each.kind != each.VAR_POSITIONAL
        ]
        self._mask_name, self._is_causal = config.model_mask_name, config.model_type == "decoder"
        self._batch_first = config.hidden_state_order == "batch_seq_dim"
        self.pending: tuple[Tensor, Tensor] | None = None
        if self._mask_name and self._mask_name not in parameters:
            cause = f"{type(module).__name__} has no argument {self._mask_name}"
            raise UserError(
                f"{DROPPING_PATH}.model_mask_name: {cause}{suggestion(self._mask_name, parameters)}"
            )

    def enter(
        self, positions: Tensor, shape: tuple[int, ...], args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        states = args[0] if args else kwargs[self._names[0]]
        found = tuple(states.shape[:2] if self._batch_first else states.shape[1::-1])
        if found != shape:
            raise UserError(
                f"{DROPPING_PATH}.hidden_state_order: a layer gets {found[0]} rows of {found[1]}, "
                f"but the mask given to prepare has {shape[0]} of {shape[1]}"
            )
        positions = positions.to(states.device)
        index = (positions if self._batch_first else positions.T)[..., None].expand(
            -1, -1, states.shape[2]
        )
        self.pending = states, index

        def narrowed(name: str, value: Any) -> Any:
            if value is states:
                return states.gather(int(self._batch_first), index)
            return self._narrowed(name, value, positions, shape)

        named = zip_longest(self._names[: len(args)], args, fillvalue="")
        return (
            tuple(narrowed(name, value) for name, value in named),
            {name: narrowed(name, value) for name, value in kwargs.items()},
        )

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.pending is None:
            return output
        (states, index), self.pending = self.pending, None
        results = output if isinstance(output, Tensor) else output[0]
        states = states.scatter(int(self._batch_first), index, results.to(states))
        return states if isinstance(output, Tensor) else (states, *output[1:])

    def _narrowed(self, name: str, value: Any, positions: Tensor, shape: tuple[int, ...]) -> Any:
        is_mask = name == self._mask_name or name in _MASKS
        if value is None or not (is_mask or name in _BY_POSITION):
            return value
        if isinstance(value, tuple):
            return tuple(self._narrowed(name, each, positions, shape) for each in value)
        if not isinstance(value, Tensor):
            raise UserError(
                f"tokens cannot be dropped from a {name} of type {type(value).__name__}"
            )
        kept = positions.shape[1]
        if not is_mask:
            is_shared = value.ndim == -_BY_POSITION[name]
            if is_shared and name == "cache_position":
                return value[:kept]
            return _take(value[None] if is_shared else value, _BY_POSITION[name], positions)
        if value.ndim == 2 and (value.shape != shape or name in ("src_mask", "attn_mask")):
            if not self._is_causal:
                cause = f"all rows share one {name}, which can be narrowed only if it is causal"
                raise UserError(f"{DROPPING_PATH}.model_type: {cause}")
            return value[:kept, :kept]  # The order is kept, so the mask stays causal.
        if value.ndim > 2 and value.shape[-2] > 1:
            value = _take(value, -2, positions)
        return _take(value, -1, positions)


def _take(values: Tensor, dimension: int, positions: Tensor) -> Tensor:
    """Take each sequence's `positions` along a dimension. `values` may have a batch size of 1."""
    shape = [len(positions), *[1] * (values.ndim - 1)]
    shape[dimension] = positions.shape[1]
    return values.take_along_dim(positions.view(shape), dimension)
