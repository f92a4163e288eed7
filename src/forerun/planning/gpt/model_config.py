"""A decoder's shape, from a Hugging Face `config.json` or the name of a well-known model."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.files.errors import UserError
from forerun.files.hub import ModelFiles
from forerun.files.structured import read_json
from forerun.planning.gpt.model import Experts, LatentAttention

MAX_LAYERS, _LARGEST = 4096, 1 << 24


def _config(kind: str, sizes: tuple[int, ...], **others: Any) -> dict[str, Any]:
    keys = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads "
        "vocab_size max_position_embeddings"
    )
    return {"model_type": kind, **dict(zip(keys.split(), sizes, strict=True)), **others}


_QWEN3_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
# These need no download, which for several of them would take an account.
KNOWN_MODELS = {
    "llama-3-8b": _config("llama", (32, 4096, 14336, 32, 8, 128256, 8192)),
    "llama-3-70b": _config("llama", (80, 8192, 28672, 64, 8, 128256, 8192)),
    "llama-3.1-405b": _config("llama", (126, 16384, 53248, 128, 8, 128256, 131072)),
    "mixtral-8x7b": _config(
        "mixtral",
        (32, 4096, 14336, 32, 8, 32000, 32768),
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
    "qwen3-30b-a3b": _config(
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 151936, 40960),
        moe_intermediate_size=768,
        **_QWEN3_EXPERTS,
    ),
    "qwen3-235b-a22b": _config(
        "qwen3_moe",
        (94, 4096, 12288, 64, 4, 151936, 40960),
        moe_intermediate_size=1536,
        **_QWEN3_EXPERTS,
    ),
    "gpt-oss-120b": _config(
        "gpt_oss",
        (36, 2880, 2880, 64, 8, 201088, 131072),
        head_dim=64,
        num_local_experts=128,
        num_experts_per_tok=4,
        sliding_window=128,
    ),
    "deepseek-v3": _config(
        "deepseek_v3",
        (61, 7168, 18432, 128, 128, 129280, 163840),
        n_routed_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        n_shared_experts=1,
        first_k_dense_replace=3,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    ),
}

# A config does not say whether its MLP is gated or its positions rotary, nor, where transformers'
# default holds, whether its embeddings are tied. Its model type does.
_LIKE_LLAMA = (
    "llama mistral mixtral ministral qwen2 qwen2_moe qwen3 qwen3_moe phi3 phimoe olmo olmo2 olmo3 "
    "olmoe granite granitemoe stablelm deepseek_v2 deepseek_v3 kimi_k2 gpt_oss glm4 glm4_moe"
)
_FAMILIES = {  # gated MLP, rotary positions, tied embeddings
    **dict.fromkeys(_LIKE_LLAMA.split(), (True, True, False)),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "cohere", "smollm3"], (True, True, True)),
    **dict.fromkeys(["gpt_neox", "gptj", "phi", "nemotron"], (False, True, False)),
    **dict.fromkeys(["gpt2", "opt", "mpt", "bloom"], (False, False, True)),
    "starcoder2": (False, True, True),
}
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6}


def read_shape(name: str) -> dict[str, Any]:
    """Return the fields of `Gpt` that the config sets. `length` is the longest that it allows."""
    path = Path(name).expanduser()
    if name.lower() in KNOWN_MODELS and not path.exists():
        return shape_of(KNOWN_MODELS[name.lower()])
    if not path.is_file():
        try:
            path = ModelFiles(name).require("config.json")
        except UserError as error:
            known = f"; --model_config also takes {', '.join(KNOWN_MODELS)}"
            raise UserError(error.cause + known, error.path) from None
    content = read_json(path)
    try:
        return shape_of(content)
    except ValueError as error:
        raise UserError(str(error), path) from None


def shape_of(content: Mapping[str, Any]) -> dict[str, Any]:
    config = _Config(content)
    kind = str(content.get("model_type"))
    if kind not in _FAMILIES:
        raise ValueError(
            f"has the model_type {reprlib.repr(content.get('model_type'))}, and `plan gpt` knows "
            f"the decoders {', '.join(sorted(_FAMILIES))}; give another's shape with --layers "
            "and the like, or plan an encoder with `plan train`"
        )
    gated, rotary, tied = _FAMILIES[kind]
    if not isinstance(tied := content.get("tie_word_embeddings", tied), bool):
        raise ValueError(f"tie_word_embeddings must be true or false, not {reprlib.repr(tied)}")
    layers = config.required("num_hidden_layers", "n_layer", "n_layers", most=MAX_LAYERS)
    width = config.required("hidden_size", "n_embd", "d_model", "n_embed")
    heads = config.required("num_attention_heads", "n_head", "n_heads", most=MAX_LAYERS)
    inner_keys = "intermediate_size", "n_inner", "ffn_dim"
    inner = config.required(*inner_keys) if gated else config.optional(*inner_keys)
    inner = inner or width * (config.optional("expansion_ratio") or 4)
    positions = "max_position_embeddings", "n_positions", "max_seq_len"
    return {
        "layers": layers,
        "hidden_size": width,
        "heads": heads,
        "feedforward_size": inner,
        "vocab_size": config.required("vocab_size"),
        "length": config.optional(*positions) or None,
        "key_value_heads": config.optional("num_key_value_heads") or None,
        "head_size": config.optional("head_dim") or None,
        "gated_mlp": gated,
        "rotary": rotary,
        "tied_embeddings": tied,
        "experts": _experts(config, inner, layers),
        **_latent_attention(config),
        **_window(config, kind, layers),
    }


class _Config:
    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content = content

    def optional(self, *keys: str, most: int = _LARGEST) -> int:
        """Return the first of these keys that is set, or 0."""
        for key in keys:
            if (value := self.content.get(key)) is None:
                continue
            if type(value) is not int or not 0 <= value <= most:
                raise ValueError(
                    f"{key} must be a whole number up to {most:,}, not {reprlib.repr(value)}"
                )
            return value
        return 0

    def required(self, *keys: str, most: int = _LARGEST) -> int:
        if value := self.optional(*keys, most=most):
            return value
        raise ValueError(f"{keys[0]} is missing or 0")


def _experts(config: _Config, inner_size: int, layers: int) -> Experts | None:
    total = config.optional("num_local_experts", "num_experts", "n_routed_experts")
    dense_layers = config.optional("first_k_dense_replace")
    if not total or dense_layers >= layers:
        return None
    is_spaced = config.optional("decoder_sparse_step", "moe_layer_freq") > 1
    if is_spaced or config.content.get("mlp_only_layers"):
        raise ValueError("has dense layers between those with experts, which cannot be planned")
    inner = config.optional("moe_intermediate_size") or inner_size
    shared = config.optional("shared_expert_intermediate_size")
    return Experts(
        total=total,
        per_token=config.required("num_experts_per_tok", "experts_per_token", most=total),
        inner_size=inner,
        shared_inner_size=shared or inner * config.optional("n_shared_experts"),
        dense_layers=dense_layers,
    )


def _latent_attention(config: _Config) -> dict[str, Any]:
    if not (rank := config.optional("kv_lora_rank")):
        return {}
    rotary_size, value_size = config.required("qk_rope_head_dim"), config.required("v_head_dim")
    return {
        "latent": LatentAttention(config.optional("q_lora_rank"), rank, rotary_size, value_size),
        "head_size": config.required("qk_nope_head_dim") + rotary_size,
        "key_value_heads": None,
    }


def _window(config: _Config, kind: str, layers: int) -> dict[str, Any]:
    window = config.optional("sliding_window")
    if not window or not config.content.get("use_sliding_window", not kind.startswith("qwen")):
        return {}
    if isinstance(types := config.content.get("layer_types"), list):
        full = [index for index, each in enumerate(types[:layers]) if each == "full_attention"]
    elif every := config.optional("sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(kind):
        full = list(range(every - 1, layers, every))
    else:
        full = list(range(min(layers, config.optional("max_window_layers"))))
    return {"window": window, "full_attention_layers": tuple(full)}
