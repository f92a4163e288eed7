"""From the device flags to a device, and to how a model runs on it."""

from collections.abc import Sequence

import torch

from forerun.files.errors import UserError
from forerun.settings.commands import TrainSettings
from forerun.settings.training import DeviceSettings
from forerun.tasks.execution import Execution, XlaExecution
from forerun.tasks.mlm.dataset import prediction_slots
from forerun.tasks.mlm.inputs import Inputs
from forerun.training import hardware, xla


def open_device(settings: DeviceSettings, local_rank: int | None = None) -> torch.device:
    """`local_rank` is None in a world of one."""
    if not (isinstance(settings, TrainSettings) and settings.use_tpu):
        return hardware.choose_device(
            settings.device, _ids(settings, local_rank is not None), local_rank
        )
    if settings.precision == "fp16":
        raise UserError("--precision fp16 is not for a TPU; use bf16")
    if local_rank is not None:
        raise UserError("--use_tpu drives all the cores from one process, but several were started")
    return xla.open_device(settings)


def gpus_for_workers(settings: DeviceSettings) -> Sequence[int]:
    ids = _ids(settings, several=(settings.given.get("nproc_per_node") or 1) > 1)
    return () if settings.given.get("use_tpu") else hardware.gpus_to_use(settings.device, ids)


def _ids(settings: DeviceSettings, several: bool) -> tuple[int, ...] | None:
    """The classic recipes' default of GPU 0 cannot be meant for several ranks."""
    return None if several and "device_ids" not in settings.given else settings.device_ids


def gpus_asked_for(settings: TrainSettings, device: torch.device) -> int:
    if device.type != "cuda" or "device_ids" not in settings.given:
        return 1
    return len(settings.device_ids or range(torch.cuda.device_count()))


def make_execution(
    settings: TrainSettings,
    inputs: Inputs,
    device: torch.device,
    *,
    precision: str,
    rows: int,
    compile: bool = False,
) -> Execution:
    hardware.tune_process(device, deterministic=settings.deterministic)
    if not settings.use_tpu:
        return Execution(
            device=device,
            precision=precision,
            micro_batch_rows=rows,
            compile=compile,
            prefetch=settings.prefetch,
        )
    evaluation = inputs.evaluation
    evaluated = evaluation.records.summary.layout.sequence_length if evaluation.record_paths else 0
    return XlaExecution(
        device=device,
        precision=precision,
        micro_batch_rows=rows,
        prefetch=0,  # the host already runs ahead of the device
        cores=settings.num_tpu_cores,
        length=max(settings.max_seq_length, evaluated),
        prediction_slots=prediction_slots(inputs, settings),
    )
