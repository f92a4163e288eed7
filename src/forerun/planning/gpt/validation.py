"""The published runs that plans were compared with, and the range that they give a job.

`benchmarks/gpu_times.py` prints each share, and a test holds these figures to its rows.
"""

from typing import NamedTuple

from forerun.planning.gpt.job import GptLayout
from forerun.planning.gpt.model import Gpt
from forerun.planning.plans import Accuracy

_MARGIN = 2  # A job within this factor of the validated sizes counts as like them.
_UNLIKE_SHARE = 0.25  # Nothing measures this. It is wider than any dense model needed.


class Validation(NamedTuple):
    runs: str
    share: float
    """Nine in ten of the runs were predicted this closely, or better."""
    devices: tuple[str, ...]
    gpus: tuple[int, int]
    billions: tuple[float, float]
    """The least and the most parameters."""
    lengths: tuple[int, int]
    features: tuple[str, ...] = ()


UNFUSED_ON_ONE_NODE = Validation(
    "722 published Megatron-LM runs on one node of A100s",
    share=0.17,
    devices=("A100",),
    gpus=(2, 8),
    billions=(0.2, 22),
    lengths=(1024, 2048),
)
UNFUSED_ON_MANY_NODES = Validation(
    "61 published Megatron-LM runs on 64 to 512 A100s",
    share=0.17,
    devices=("A100",),
    gpus=(64, 512),
    billions=(3.6, 1008),
    lengths=(2048, 2048),
)
FSDP = Validation(
    "108 published FSDP runs on 8 to 512 A100s and H100s",
    share=0.11,
    devices=("A100", "H100"),
    gpus=(8, 512),
    billions=(0.12, 65),
    lengths=(512, 65536),
    features=("overlapped communication", "fused attention", "fp8"),
)
FUSED = Validation(
    "27 published Megatron runs of dense models on 8 to 6,144 H100s and B200s",
    share=0.19,
    devices=("H100", "B200"),
    gpus=(8, 6144),
    billions=(1.5, 460),
    lengths=(4096, 8192),
    features=(*FSDP.features, "a gated MLP", "context parallelism"),
)
EXPERTS = Validation(
    "40 published Megatron runs of mixtures of experts on 8 to 1,024 H100s and B200s",
    share=0.38,
    devices=("H100", "B200"),
    gpus=(8, 1024),
    billions=(30, 671),
    lengths=(4096, 4096),
    features=(*FSDP.features, "a gated MLP", "a sliding window"),
)


def nearest_validation(model: Gpt, layout: GptLayout) -> Validation:
    if model.experts:
        return EXPERTS
    if model.framework == "fsdp":
        return FSDP
    if model.flash_attention:
        return FUSED
    return UNFUSED_ON_ONE_NODE if layout.gpus <= 8 else UNFUSED_ON_MANY_NODES


def features(model: Gpt, layout: GptLayout) -> list[str]:
    used = {
        "fused attention": model.flash_attention,
        "overlapped communication": model.overlap_communication,
        "fp8": model.fp8,
        "a gated MLP": model.gated_mlp,
        "a sliding window": model.window and model.window < model.length,
        "context parallelism": layout.context_parallel > 1,
        "hybrid sharding": layout.sharding == "hybrid",
        "FSDP across nodes in Megatron-LM": model.framework == "megatron_fsdp" and layout.gpus > 8,
    }
    return [name for name, is_used in used.items() if is_used]


def differences(model: Gpt, layout: GptLayout, device: str) -> list[str]:
    """List what the job has that none of the nearest validation's runs had."""
    nearest = nearest_validation(model, layout)
    sizes = {
        f"{layout.gpus:,} GPUs": (layout.gpus, nearest.gpus),
        f"{model.parameters / 1e9:.3g}B parameters": (model.parameters / 1e9, nearest.billions),
        f"sequences of {model.length:,}": (model.length, nearest.lengths),
    }
    found = [] if any(name in device for name in nearest.devices) else [f"the {device}"]
    for name, (size, (least, most)) in sizes.items():
        if not least / _MARGIN <= size <= most * _MARGIN:
            found.append(name)
    return found + [name for name in features(model, layout) if name not in nearest.features]


def accuracy(nearest: Validation, unlike: list[str]) -> Accuracy:
    known = Accuracy(nearest.share, f"nine in ten of {nearest.runs}")
    if not unlike:
        return known
    return known.widened(_UNLIKE_SHARE, f"this job is unlike them, with {', '.join(unlike)}")
