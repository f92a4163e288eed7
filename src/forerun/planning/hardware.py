"""Common GPUs and networks, for those who have no cluster to measure yet.

Peak rates and memory of the SXM parts, without sparsity:
- A100, H100: glennklockwood.com/garden/processors, from NVIDIA's data sheets
- H200, B200 and the measured rates: github.com/stas00/ml-engineering, compute/accelerator/README.md
- V100: maosong.website/p/nvidia-gpu-specs; its bandwidth, PMC10448217, table 3
- NVLink, InfiniBand and the cards in a node: github.com/stas00/ml-engineering, network/README.md
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from forerun.files.errors import UserError, suggestion
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.profile import Device, Links, Point, Profile, Rates
from forerun.simulator.units import parse_bandwidth


class DataSheet(NamedTuple):
    name: str
    precision: Literal["bf16", "fp16"]
    teraflops: float
    fp32_teraflops: float
    memory_gib: float
    memory_gb_per_second: float
    nvlink_gb_per_second: float  # This counts one direction.
    network: str
    measured_teraflops: float | None = None
    """The fastest that any 16-bit matrix multiply has been measured to run."""
    fp8: bool = False
    gpus_per_node: int = 8


GPUS = {
    "v100": DataSheet("V100 16 GB", "fp16", 125, 15.7, 16, 900, 150, "infiniband-edr"),
    "a100-40gb": DataSheet("A100 40 GB", "bf16", 312, 19.5, 40, 1555, 300, "infiniband-hdr", 271.2),
    "a100": DataSheet("A100 80 GB", "bf16", 312, 19.5, 80, 2039, 300, "infiniband-hdr", 271.2),
    "h100": DataSheet(
        "H100 80 GB", "bf16", 989.4, 66.9, 80, 3350, 450, "infiniband-ndr", 794.5, fp8=True
    ),
    "h200": DataSheet(
        "H200 141 GB", "bf16", 989.4, 66.9, 140, 4800, 450, "infiniband-ndr", 794.5, fp8=True
    ),
    "b200": DataSheet(
        "B200 180 GB", "bf16", 2250, 80, 179, 8000, 900, "infiniband-ndr", 1745, fp8=True
    ),
}
NETWORKS = {  # Gbit/s, of all a node's cards together
    "infiniband-edr": 4 * 100,
    "infiniband-hdr": 8 * 200,
    "infiniband-ndr": 8 * 400,
    **{f"ethernet-{rate}g": rate for rate in (1, 10, 25, 100)},
}
ASSUMED_NETWORK = "ethernet-10g"
_MEASURED_SHARE = 0.8  # This share of the peak stands in for a missing measurement.
_CUDA_CONTEXT_BYTES = 1 << 30
# From vTrain's all-reduce times on 2 to 8 A100s: the latency of two ranks, and the share of
# NVLink's rate that large ones reach.
_LATENCY_SECONDS, _NVLINK_SHARE = 35e-6, 0.72

_SLOW_NETWORK_BYTES_PER_SECOND, _TCP_SHARE = 25e9 / 8, 0.94  # Headers take the rest.


class Constants(NamedTuple):
    """The constants that `benchmarks/gpu_times.py --fit` fits to published step times."""

    matmul_share: float = 1.0
    """The share of the best measured FLOP/s that training sustains, on GPUs before the H100."""
    throttled_share: float = 0.818
    """The same on the H100 and later, whose power limit lowers their clock under a long load."""
    memory_share: float = 0.737
    """The share of the peak memory bandwidth that kernels reach."""
    network_share: float = 0.537
    """The share of a node's line rate that collectives reach during training."""
    overlap_cost: float = 0.437
    """The time that compute loses to a collective beside it, as a share of its time on NVLink."""
    call_seconds: float = 25.9e-6
    """The host's time to start a kernel, through PyTorch."""
    node_spread: float = 0.0213
    """How much nodes differ in speed, as a standard deviation."""


FITTED = Constants()


def described(
    gpu: str | DataSheet, constants: Constants = FITTED, network: str | None = None
) -> Profile:
    """Describe a node of these GPUs, with its usual network or another."""
    sheet = GPUS[gpu] if isinstance(gpu, str) else gpu
    measured = sheet.measured_teraflops or _MEASURED_SHARE * sheet.teraflops
    sustained = measured * (constants.throttled_share if sheet.fp8 else constants.matmul_share)
    rates = Rates(
        sustained * 1e12,
        sustained / sheet.teraflops * sheet.fp32_teraflops * 1e12,
        constants.memory_share * sheet.memory_gb_per_second * 1e9,
        constants.call_seconds,
    )
    device = Device(
        kind="cuda",
        name=sheet.name,
        precision=sheet.precision,
        memory_bytes=round(sheet.memory_gib * 2**30),
        resident_bytes=_CUDA_CONTEXT_BYTES,
        rates=rates,
        peak_flops_per_second=sheet.teraflops * 1e12,
        fp8=sheet.fp8,
    )
    return Profile(
        device=device,
        nodes=1,
        ranks_per_node=sheet.gpus_per_node,
        within=_links("NVLink", _NVLINK_SHARE * sheet.nvlink_gb_per_second * 1e9),
        between=network_links(network or sheet.network, constants),
    )


def network_links(name: str, constants: Constants = FITTED) -> Links:
    """`name` is one of `NETWORKS`, or a node's bandwidth with its unit."""
    bytes_per_second = NETWORKS.get(name.lower(), 0) * 1e9 / 8
    with suppress(UserError):
        if not (amount := parse_bandwidth(name)).relative:
            bytes_per_second = amount.value * 1e9
    if not bytes_per_second:
        raise UserError(
            f"--network: expected a bandwidth, such as 100Gbit/s, or one of {', '.join(NETWORKS)}; "
            f"got {name!r}{suggestion(name, NETWORKS)}"
        )
    # A lone Ethernet card is easily kept full, which a fabric shared by many groups is not.
    lone = _TCP_SHARE * min(bytes_per_second, _SLOW_NETWORK_BYTES_PER_SECOND)
    return _links(name, max(lone, constants.network_share * bytes_per_second))


def with_assumed_links(profile: Profile) -> Profile:
    """Fill in the links that the profile lacks with `ASSUMED_NETWORK`."""
    guess = replace(network_links(ASSUMED_NETWORK), source=f"an assumed {ASSUMED_NETWORK}")
    return replace(profile, within=profile.within or guess, between=profile.between or guess)


def gpu_named(name: str) -> str | None:
    """Find the key of `GPUS` that fits a name such as `NVIDIA A100-SXM4-40GB`."""
    words = set(re.split(r"[\W_]+", name.lower()))
    if words & {"pcie", "nvl"} or words >= {"v100", "32gb"}:
        return None  # These variants have other figures than the data sheet's.
    return "a100-40gb" if words >= {"a100", "40gb"} else next(iter(words & GPUS.keys()), None)


def peak_flops(profile: Profile) -> float:
    """Return what MFU is a share of: a rank's data-sheet rate, or else its measured one."""
    device = profile.device
    if device.peak_flops_per_second:
        return device.peak_flops_per_second
    sheet = _sheet_of(device)
    if device.kind != "cuda" or not sheet:
        costs = DeviceCosts(profile, profile.nodes, profile.ranks_per_node, device.precision)
        return costs.rates().flops_per_second
    return 1e12 * (sheet.fp32_teraflops if device.precision == "fp32" else sheet.teraflops)


def has_fp8(device: Device) -> bool:
    sheet = _sheet_of(device)
    return device.fp8 or bool(sheet and sheet.fp8)


def _sheet_of(device: Device) -> DataSheet | None:
    named = (sheet for sheet in GPUS.values() if sheet.name == device.name)
    return next(named, None) or GPUS.get(gpu_named(device.name) or "")


def _links(source: str, bytes_per_second: float) -> Links:
    points = [Point(size, _LATENCY_SECONDS + size / bytes_per_second) for size in (1, 1 << 30)]
    return Links(source=source, measured=False, ranks=2, curves={"all_reduce": points})
