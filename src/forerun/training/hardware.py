"""Choosing the device, the precision and compilation, and tuning the process for them."""

import ctypes
import gc
import importlib.util
import logging
import os
import platform
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import torch

from forerun.cluster.machine import limited_address_space
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES["tf32"] = torch.float32  # Only the multiplies round, under `tf32_matmuls`.
LAUNCH_SECONDS = 26e-6
"""About the time that the host takes to launch a CUDA kernel through PyTorch."""
_SMALLEST_TPU_CORE_BYTES = 8 << 30
_ENVIRONMENT_BYTES = 64  # This is more than a fenv_t takes.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_LEAST_ADDRESS_SPACE, _AMPLE_ADDRESS_SPACE = 128 << 20, 4 << 30


def choose_device(
    name: str, ids: tuple[int, ...] | None = None, local_rank: int | None = None
) -> torch.device:
    """Resolve `--device`. In a job of several ranks, `local_rank` is the index on this node."""
    if name == "mps" and local_rank is not None:
        raise UserError("--device mps cannot be shared by several processes; use cpu")
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and local_rank is None,
        "cpu": True,
    }
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present[name]:
        cause = f"torch {torch.__version__} finds no such device here; try auto"
        raise UserError(f"--device {name}: {cause}")
    if name != "cuda":
        return torch.device(name)
    gpus = torch.cuda.device_count()
    if ids and max(ids) >= gpus:
        raise UserError(f"--device_ids: there is no GPU {max(ids)} among {gpus}")
    if ids or local_rank is not None:
        torch.cuda.set_device(_gpu_of_rank(ids or range(gpus), local_rank or 0))
    return torch.device(name, torch.cuda.current_device())


def _gpu_of_rank(ids: Sequence[int], local_rank: int) -> int:
    if torch.cuda.device_count() == 1 and "SLURM_STEP_GPUS" in os.environ:
        return ids[0]  # Slurm may show each task only its own GPU.
    if local_rank >= len(ids):
        cause = f"this node runs more processes than its {len(ids)} GPUs"
        raise UserError(f"{cause}; lower --nproc_per_node, or use --device cpu")
    return ids[local_rank]


def gpus_to_use(name: str, ids: Sequence[int] | None) -> Sequence[int]:
    present = range(torch.cuda.device_count() if name in ("auto", "cuda") else 0)
    return ids if ids and present else present


def choose_precision(name: str, device: torch.device) -> str:
    """Emulated bf16 is far slower than fp32, so `auto` asks for the real instructions."""
    if name != "auto":
        return name
    if device.type == "xla":
        return "bf16" if os.environ.get("PJRT_DEVICE") == "TPU" else "fp32"
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and _cpu_has_bf16() else "fp32"


def _cpu_has_bf16() -> bool:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def tf32_matmuls(*, enabled: bool) -> Iterator[None]:
    """Let CUDA's tensor cores multiply fp32 matrices with 10 bits of mantissa. If not `enabled`,
    torch's setting is left alone."""
    if not enabled:
        yield
        return
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def memory_bytes(device: torch.device) -> int:
    """Return the total and not the free memory, so that a command always chooses the same."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "xla":
        return _SMALLEST_TPU_CORE_BYTES
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    space = limited_address_space()
    return int(min(total, space.limit) if space else total)


def check_address_space() -> None:
    """Arrow, OpenMP and the loader abort the process where an allocation fails, so whatever is to
    be said of `ulimit -v` must be said beforehand."""
    if not (space := limited_address_space()):
        return
    if space.free < _LEAST_ADDRESS_SPACE:
        raise UserError(f"{space} once the libraries are loaded, too little to train; raise it")
    if space.free < _AMPLE_ADDRESS_SPACE:
        logger.warning("%s; if the command aborts or hangs, raise it", space)
    if platform.libc_ver()[0] == "glibc":  # Each thread would reserve 64 MB that it never uses.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def rough_flops_per_second(device: torch.device) -> float:
    """Guess the training speed within a factor of three. A timing would make the choices vary."""
    if device.type == "cuda" and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(device)
        return float(gpu.multi_processor_count * (2e12 if gpu.major >= 9 else 7e11))
    if device.type == "cpu":
        return (8e10 if _cpu_has_bf16() else 4e10) * torch.get_num_threads()
    return 3e12 if device.type == "mps" else 1e14


def why_not_compile(device: torch.device) -> str | None:
    if device.type == "xla":
        return "XLA compiles every step by itself"
    if device.type == "mps":
        return "torch.compile is still a prototype on MPS"
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "cl"))):
        return "it needs a C++ compiler, and none was found"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "it needs Python's C headers, which are not installed"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "it needs Triton, which is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    return None


def should_compile(requested: bool | None, device: torch.device, *, pays_off: bool) -> bool:
    """Obey `--compile`. If it is unset, compile where that is possible and pays off."""
    obstacle = why_not_compile(device)
    if requested and obstacle:
        raise UserError(f"--compile cannot be used: {obstacle}")
    return (pays_off and not obstacle) if requested is None else requested


def is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error) or "allocate memory" in str(error)


def is_compile_failure(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._inductor", "torch._dynamo"))


@contextmanager
def failures_explained(out_of_memory_hint: str) -> Iterator[None]:
    """Turn running out of memory and a failed compilation into errors that name a flag."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            cause = f"out of memory; {out_of_memory_hint}"
        elif is_compile_failure(error):
            cause = f"torch.compile failed ({str(error).splitlines()[0]}); use --compile false"
        else:
            raise
        raise UserError(cause) from error


def tune_process(device: torch.device, *, deterministic: bool = False) -> None:
    if device.type == "cuda" and deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the kernel as they are freed, and every step then pays
        # to have them mapped and zeroed again. That halves the speed of a large multiply.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def reads_late(device: torch.device) -> bool:
    """Whether the host queues a step ahead of the device, and so reads its results a step late."""
    return device.type == "cuda"


def read_later(scalar: torch.Tensor) -> Callable[[], float]:
    """Start a copy to the host, and return a function that waits for that copy alone. `item` would
    also wait for all that is queued after it, and leave the GPU with nothing to do."""
    if not scalar.is_cuda:
        return scalar.item
    on_host = scalar.to("cpu", non_blocking=True)  # torch pins the memory of such a copy.
    copied = torch.cuda.current_stream(scalar.device).record_event()

    def read() -> float:
        copied.synchronize()
        return on_host.item()

    return read


def now(device: torch.device) -> float:
    """Wait for the device's compute stream, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def release_free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes(device: torch.device) -> int:
    """Return the memory that the process holds on the device, apart from tensors."""
    if device.type != "cuda":
        return int(psutil.Process().memory_info().rss)
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def peak_bytes(device: torch.device) -> int:
    """Return the most memory that the process has held on the device."""
    if device.type == "cuda":
        return resident_bytes(device) + torch.cuda.max_memory_reserved(device)
    with suppress(OSError):  # On Linux, getrusage starts from the parent's peak.
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS reports bytes.


@contextmanager
def flushed_to_zero() -> Iterator[None]:
    """Flush denormal floats, those below 1e-38, to zero. Sharp attention and dead units make them,
    and Intel's processors take a hundred times as long over each, which can slow a whole step."""
    was_on = sys.float_info.min / 2 == 0
    _set_flush_denormal(True)
    try:
        yield
    finally:
        _set_flush_denormal(was_on)


def _set_flush_denormal(flush: bool) -> None:
    """torch sets the flag only on the calling thread, so copy it to the OpenMP threads."""
    torch.set_flush_denormal(flush)
    if sys.platform == "linux" and hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        process.fegetenv(environment)
        process.GOMP_parallel(process.fesetenv, environment, torch.get_num_threads(), 0)
