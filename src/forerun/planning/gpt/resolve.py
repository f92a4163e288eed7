"""The model that the flags of `plan gpt` describe, with each default that they leave open."""

import logging
from dataclasses import replace
from typing import Any

from forerun.files.errors import UserError
from forerun.planning import hardware
from forerun.planning.gpt.model import Gpt
from forerun.planning.gpt.model_config import read_shape
from forerun.planning.profile import Device
from forerun.planning.target import Target
from forerun.settings.planning import GptPlanSettings

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_LENGTH = 8192  # Models are pre-trained at about this, and extended afterwards.
_DEFAULT_BATCH_TOKENS = 1 << 22
_FIELDS_OF_FLAGS = {
    "layers": "layers",
    "hidden_size": "hidden_size",
    "attention_heads": "heads",
    "key_value_heads": "key_value_heads",
    "feedforward_size": "feedforward_size",
    "gated_mlp": "gated_mlp",
    "tied_embeddings": "tied_embeddings",
    "vocab_size": "vocab_size",
    "max_seq_length": "length",
    "global_batch_size": "global_batch_size",
}


def resolve_model(settings: GptPlanSettings, target: Target) -> Gpt:
    device = target.profile.device
    flash = _has_flash_attention(settings, device)
    overlaps = settings.overlap_communication
    model = Gpt(
        **_shape(settings, target),
        framework=settings.framework,
        flash_attention=flash,
        fp8=settings.precision == "fp8",
        overlap_communication=(flash or settings.framework != "megatron")
        if overlaps is None
        else overlaps,
    )
    if model.framework == "fsdp" and (reason := _beyond_plain_fsdp(model, settings)):
        logger.info("Planning for --framework megatron_fsdp, since only that FSDP has %s.", reason)
        model = replace(model, framework="megatron_fsdp")
    _check(model, settings, device)
    logger.info("%s", _describe(model))
    return model


def _shape(settings: GptPlanSettings, target: Target) -> dict[str, Any]:
    """A flag that is given wins over the config."""
    shape: dict[str, Any] = {"length": settings.max_seq_length}
    if settings.model_config:
        shape = read_shape(settings.model_config)
        shape["length"] = min(shape["length"] or settings.max_seq_length, _LONGEST_DEFAULT_LENGTH)
    for flag, field in _FIELDS_OF_FLAGS.items():
        if settings.given.get(flag) is not None:
            shape[field] = settings.given[flag]
    shape.setdefault("global_batch_size", _default_batch(shape["length"], settings, target))
    full = shape.get("full_attention_layers", ())
    shape["full_attention_layers"] = tuple(layer for layer in full if layer < shape["layers"])
    return shape


def _default_batch(length: int, settings: GptPlanSettings, target: Target) -> int:
    """Under FSDP every GPU needs a sequence. Model parallelism can take up any power of two."""
    gpus = max(settings.gpus, default=max(target.nodes) * target.ranks_per_node)
    odd_factor = gpus // (gpus & -gpus)
    replicas = settings.data_parallel or (odd_factor if settings.framework == "megatron" else gpus)
    least = replicas * (settings.micro_batch_size or 1)
    times = max(1, _DEFAULT_BATCH_TOKENS // (length * least))
    return least << (times.bit_length() - 1)


def _has_flash_attention(settings: GptPlanSettings, device: Device) -> bool:
    if settings.flash_attention is not None:
        return settings.flash_attention
    if "V100" in device.name:
        return False
    layout = "tensor_parallel", "pipeline_parallel", "micro_batch_size", "recompute"
    is_one_layout = all(getattr(settings, name) for name in layout)
    is_plain = settings.framework == "megatron" and not (
        settings.model_config or settings.context_parallel
    )
    # Such a command has always predicted Megatron-LM as it was when the A100 runs were published.
    if is_one_layout and is_plain and "A100" in device.name:
        logger.info("A fixed layout on A100s is taken to be unfused; see --flash_attention.")
        return False
    return True


def _beyond_plain_fsdp(model: Gpt, settings: GptPlanSettings) -> str | None:
    needs = {
        "experts": model.experts,
        "latent attention": model.latent,
        "tensor parallelism": (settings.tensor_parallel or 1) > 1,
        "context parallelism": (settings.context_parallel or 1) > 1,
        "selective recomputation": settings.recompute == "selective",
        "heads of this size": model.key_size * model.heads != model.hidden_size,
        "a window in some layers": model.full_attention_layers,
    }
    return next((name for name, is_needed in needs.items() if is_needed), None)


def _check(model: Gpt, settings: GptPlanSettings, device: Device) -> None:
    if not model.head_size and model.hidden_size % model.heads:
        raise UserError(f"--attention_heads does not divide --hidden_size {model.hidden_size}")
    if model.heads % model.kv_heads:
        raise UserError(f"--key_value_heads {model.kv_heads} does not divide {model.heads} heads")
    if model.experts and model.experts.dense_layers >= model.layers:
        raise UserError(f"--layers {model.layers} leaves none with experts")
    if (settings.expert_parallel or 1) > 1 and not model.experts:
        raise UserError("--expert_parallel needs a mixture of experts, from --model_config")
    if (settings.context_parallel or 1) > 1 and not model.flash_attention:
        raise UserError("--context_parallel needs --flash_attention")
    if model.fp8 and not hardware.has_fp8(device):
        raise UserError(f"--precision fp8: the {device.name} has no fp8; take h100, h200 or b200")
    if settings.precision == "bf16" and device.precision != "bf16":
        raise UserError(
            f"--precision bf16: the profile of the {device.name} is in {device.precision}"
        )


def _describe(model: Gpt) -> str:
    parts = [f"{model.layers} layers of width {model.hidden_size:,}"]
    if model.experts:
        parts.append(f"{model.experts.per_token} of {model.experts.total} experts a token")
    traits = {
        f"{model.kv_heads} key-value heads": model.kv_heads != model.heads,
        "latent attention": model.latent,
        f"a window of {model.window}": model.window and model.window < model.length,
        "a gated MLP": model.gated_mlp,
        "untied embeddings": not model.tied_embeddings,
    }
    parts += [name for name, has in traits.items() if has]
    return (
        f"{model.parameters / 1e9:,.2f}B parameters: {', '.join(parts)}. A step has "
        f"{model.global_batch_size:,} sequences of {model.length:,} tokens, with "
        f"{'fused' if model.flash_attention else 'unfused'} attention and "
        f"{'overlapped' if model.overlap_communication else 'blocking'} communication."
    )
