"""`forerun doctor`, which checks the device's fast paths against plain arithmetic."""

import logging
import math
import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from forerun._version import __version__
from forerun.commands.train import start_workers
from forerun.console.messages import show_messages
from forerun.diagnostics import kernels
from forerun.diagnostics.kernels import Comparison
from forerun.diagnostics.runs import TrainingRuns, training_runs
from forerun.distributed.context import ParallelContext
from forerun.files.errors import PeerFailure
from forerun.models.registry import config_class
from forerun.settings.doctor import DoctorSettings
from forerun.tasks.execution import Execution
from forerun.training import hardware
from forerun.training.ranks import join_ranks

logger = logging.getLogger(__name__)

Check = Callable[[], Comparison]


def doctor(settings: DoctorSettings) -> dict[str, Any]:
    """Run every check, and time a short run. A check that fails or raises is reported with `ok`
    false, and so is the whole. docs/doctor.md lists the keys."""
    show_messages()
    # A worker that failed would be taken for a crash, and its result would be lost.
    if result := start_workers("doctor", settings.replace(strict=False)):
        return result
    with join_ranks(settings, "free the device's memory") as context:
        device = context.device
        precision = hardware.choose_precision(settings.precision, device)
        compiles = hardware.should_compile(settings.compile, device, pays_off=True)
        hardware.tune_process(device)
        speed: dict[str, Any] = {"tokens_per_second": None, "mfu": None}
        with training_runs(precision, context) as runs:

            def timed_run() -> None:
                speed.update(runs.speed())

            chosen = _checks(settings, precision, compiles, runs, context) | {"training": timed_run}
            checks = [_outcome(name, check, context) for name, check in chosen.items()]
        obstacle = hardware.why_not_compile(device) or "--compile is false"
        return {
            "ok": all(check["ok"] for check in checks),
            "device": device.type,
            "device_name": hardware.device_name(device),
            "precision": precision,
            "ranks": context.nranks,
            "threads": torch.get_num_threads(),
            "versions": _versions(device),
            "checks": checks,
            "skipped": {} if compiles else {"compiled step": obstacle},
            **speed,
        }


def _checks(
    settings: DoctorSettings,
    precision: str,
    compiles: bool,
    runs: TrainingRuns,
    context: ParallelContext,
) -> dict[str, Check]:
    """List the checks, without any whose fast path would be the plain one on this device."""
    device, has_peers = context.device, context.nranks > 1
    execution = Execution(
        device=device, precision=precision, micro_batch_size=4, length=int(kernels.LENGTHS.max())
    )
    compiled = replace(execution, compile=True, cuda_graphs=device.type == "cuda")
    checks: dict[str, Check] = {}
    if has_peers:
        checks["collectives"] = partial(kernels.collectives, context)
    checks["attention"] = partial(kernels.attention, execution, windowed=False)
    checks["sliding-window attention"] = partial(kernels.attention, execution, windowed=True)
    checks["attention dropout"] = partial(kernels.attention_dropout, execution)
    checks["cross-entropy"] = partial(kernels.cross_entropy, execution)
    if execution.fuses_attention(config_class("bert").of_size("mini", 1)):
        checks["fused BERT step"] = partial(kernels.encoder_step, execution, "bert")
        checks["fused ModernBERT step"] = partial(kernels.encoder_step, execution, "modernbert")
    if compiles:
        checks["compiled step"] = partial(kernels.encoder_step, compiled, "modernbert")
    checks["Muon"] = partial(kernels.optimizer, "muon", precision, context)
    checks["AdamW"] = partial(kernels.optimizer, "adamw", precision, context)
    if hardware.reads_late(device):
        checks["skipped Muon step"] = partial(kernels.updates_on_device, "muon", device)
        checks["skipped LAMB step"] = partial(kernels.updates_on_device, "lamb", device)
    tf32 = settings.precision == "auto" and hardware.has_tf32(device)
    checks["DLRM"] = partial(kernels.dlrm, device, tf32=tf32)
    checks["DCNv2"] = partial(kernels.dlrm, device, tf32=tf32, cross_layers=2)
    checks["save and resume"] = runs.resume
    if has_peers:
        checks["FSDP"] = runs.fsdp
    return checks


def _outcome(
    name: str, check: Callable[[], Comparison | None], context: ParallelContext
) -> dict[str, Any]:
    """Run a check on every rank, and return the outcome of the first rank on which it fails."""
    logger.info("Checking: %s", name)
    outcome: dict[str, Any] = {"name": name, "ok": True, "detail": "ran to its end"}
    torch.default_generator.manual_seed(0)
    try:
        found = check()
    except PeerFailure:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        outcome |= {"ok": False, "detail": f"{type(error).__name__}: {first_line}"}
    else:
        if found:
            detail = f"off by {found.error:.2g}, where {found.tolerance:.2g} is allowed"
            numbers = {k: v if math.isfinite(v) else None for k, v in found._asdict().items()}
            outcome |= {"ok": found.ok, "detail": detail, **numbers}
    if context.nranks > 1 and not outcome["ok"]:
        outcome["detail"] += f", on rank {context.rank}"
    return dict(min(context.comm.gather(outcome), key=lambda each: each["ok"]))


def _versions(device: torch.device) -> dict[str, str]:
    versions = {"forerun": __version__, "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "system": platform.platform()}
    return versions | ({"cuda": str(torch.version.cuda)} if device.type == "cuda" else {})
