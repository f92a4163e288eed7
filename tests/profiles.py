"""Made-up profiles, whose every time can be worked out by hand."""

import numpy as np

from forerun.planning.kernels import KERNELS
from forerun.planning.link_costs import wire_bytes
from forerun.planning.profile import Device, KernelSample, Links, Point, Profile, Timings

PRICES = np.array([5e-6, 1 / 50e9, 1 / 10e9, 1 / 5e9])  # of a call, a flop and two kinds of byte


def true_seconds(name, shape):
    return float(PRICES @ KERNELS[name].work(*shape))


def timings(threads=1):
    random, kernels = np.random.default_rng(0), {}
    for name, kernel in KERNELS.items():
        shapes = (2 ** random.integers(1, 12, (12, kernel.dimensions))).tolist()
        seconds = [true_seconds(name, shape) / threads for shape in shapes]
        kernels[name] = [
            KernelSample(tuple(shape), each / 4, 3 * each / 4) if kernel.backward_share
            else KernelSample(tuple(shape), each, 0.0)
            for shape, each in zip(shapes, seconds, strict=True)
        ]  # fmt: skip
    return Timings(threads, kernels)


def links(bytes_per_second, latency=1e-4, ranks=2, stolen=0.0, slowdown=1.0):
    def point(kind, size):
        seconds = latency + wire_bytes(kind, size, ranks) / bytes_per_second
        return Point(size, seconds, stolen * seconds)

    kinds = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
    curves = {kind: [point(kind, 1 << power) for power in (10, 16, 22)] for kind in kinds}
    return Links(source="made up", measured=True, ranks=ranks, curves=curves, slowdown=slowdown)


def cpu_profile(nodes=2, ranks_per_node=1, name="a made-up processor", **places):
    device = Device(
        kind="cpu",
        name=name,
        precision="fp32",
        memory_bytes=8 << 30,
        resident_bytes=100 << 20,
        timings=[timings(1), timings(2)],
    )
    return Profile(device=device, nodes=nodes, ranks_per_node=ranks_per_node, **places)


def printed_by_nccl_tests(rows, ranks=4, hosts=1, program="all_reduce", redop="sum", root="-1"):
    """As nccl-tests prints it. Releases differ in whether they name the program, and in columns."""
    factor = (ranks - 1) / ranks * (2 if program == "all_reduce" or program is None else 1)
    lines = [f"# Collective test starting: {program}_perf"] * bool(program) + ["# Using devices"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {900 + rank} on node-{rank * hosts // ranks} device "
        f"{rank % 8} [0x{rank:02x}] NVIDIA A100-SXM4-40GB"
        for rank in range(ranks)
    ]
    lines += [
        f"#  size  count  type  redop  {'root' * bool(root)}" + "  time  algbw  busbw #wrong" * 2,
        "#   (B)  (elements)   (us)  (GB/s)  (GB/s)   (us)  (GB/s)  (GB/s)",
        "node-0:900:900 [0] NCCL INFO Connected all rings",
    ]
    for size, us in rows:
        rates = f"{size / us / 1e3:.2f}  {factor * size / us / 1e3:.2f}"
        lines.append(
            f" {size} {size // 4} float {redop} {root}  {us} {rates} 0  {2 * us} {rates} N/A"
        )
    return "\n".join([*lines, "# Avg bus bandwidth    : 1.0", ""])
