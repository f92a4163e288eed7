"""How a run of an encoder protects itself: it checks the fast paths that forerun chose for it,
and falls back where one fails or memory runs out."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from forerun.data.batching.sampling import Cursor
from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.parallelize import DataParallel
from forerun.distributed.shards import to_local
from forerun.files.errors import UserError
from forerun.tasks.agreement import Collate, compare_with_plain, loss_and_gradients
from forerun.tasks.execution import Execution, encoder_of
from forerun.training import hardware
from forerun.training.fallbacks import Fallbacks, RetryStep
from forerun.training.job import MicroBatch, Task

logger = logging.getLogger(__name__)

_MEMORY = "micro_batch_size"
_FAST_PATHS = {
    "fused_attention": "FlashAttention",
    "compile": "torch.compile",
    "cuda_graphs": "the CUDA graph",
}
_OPTIMIZER_COPIES = 3  # An update needs two slots for each parameter, and room to work in.


class Failure(NamedTuple):
    field: str
    """The field of `Execution` that must give way."""
    cause: str


@dataclass(kw_only=True)
class EncoderTask(Task[MicroBatch]):
    model: nn.Module
    parallel: DataParallel
    comm: HostCommunicator = field(default_factory=HostCommunicator)
    execution: Execution
    fallbacks: Fallbacks | None = None

    @property
    def precision(self) -> str:
        return self.execution.precision

    @abstractmethod
    def first_inputs(self, cursor: Cursor, execution: Execution) -> tuple[Any, Any]:
        """Return the inputs and targets of this rank's next micro-batch, with no collective."""

    def check_fast_paths(self, cursor: Cursor, fallbacks: Fallbacks) -> None:
        """Each rank tries the bare model alone, so that a failure leaves none in a collective."""
        self.fallbacks = fallbacks
        recorded = fallbacks.read().items()
        if kept := {name: value for name, value in recorded if name not in self.execution.given}:
            logger.info("Keeping the fallbacks %s.", ", ".join(f"{k}={v}" for k, v in kept.items()))
            self._change(kept)
        if not self._needs_trial():
            return
        trial = partial(self._trial, self.parallel.full_model(), partial(self.first_inputs, cursor))
        while failed := list(filter(None, self.comm.gather(self.comm.run_and_sync(trial)))):
            if not self._fall_back(failure := Failure(*failed[0])):
                if failure.field != _MEMORY:
                    raise UserError(f"torch.compile {failure.cause}; use --compile false")
                logger.warning("there is too little memory to try the first batch ahead of the run")
                break
        del trial
        self.execution.compile_model(self.model)
        hardware.release_free_memory(self.execution.device)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Several ranks cannot recover here, since the others would wait in a collective."""
        try:
            yield
        except RuntimeError as error:
            is_known = hardware.is_out_of_memory(error) or hardware.is_compile_failure(error)
            if is_known and self.comm.size == 1 and self._fall_back(_failure("compile", error)):
                self.model.zero_grad()
                raise RetryStep from error
            raise

    def _needs_trial(self) -> bool:
        execution, config = self.execution, encoder_of(self.model).config
        chose_to_compile = execution.compile and "compile" not in execution.given
        may_run_out = self.comm.size > 1 and execution.device.type == "cuda"
        return execution.fuses_attention(config) or chose_to_compile or may_run_out

    def _trial(self, model: nn.Module, collate: Collate) -> Failure | None:
        """The paths are added one by one, so that the first to fail is the one to blame."""
        execution, config, path = self.execution, encoder_of(model).config, None
        stages = {}
        if execution.fuses_attention(config):
            stages["fused_attention"] = replace(execution, compile=False)
        if execution.compile:
            stages["cuda_graphs" if execution.replays_graphs(config) else "compile"] = execution
        try:
            for path, stage in stages.items():
                if not (agreement := compare_with_plain(model, stage, collate)).ok:
                    return Failure(path, f"disagrees with the plain path: {agreement}")
            # This pass has the dropout and the memory of a real step.
            size = _OPTIMIZER_COPIES * sum(
                to_local(each).numel() for each in self.model.parameters()
            )
            reserved = torch.empty(size, device=execution.device)
            loss_and_gradients(model, execution, collate)
            del reserved
        except Exception as error:  # A compiler's bugs raise errors of any type.
            if isinstance(error, UserError) or not (path or hardware.is_out_of_memory(error)):
                raise
            return _failure(path or _MEMORY, error)
        return None

    def _fall_back(self, failure: Failure) -> bool:
        """Warn and record, or return False if there is nothing that forerun may change."""
        execution, changes = self.execution, dict[str, Any]()
        if failure.field in execution.given:
            return False
        if failure.field == _MEMORY:
            if (size := min(execution.micro_batch_size, execution.local_batch_size)) == 1:
                return False
            changes[_MEMORY] = lower = (size + 1) // 2
            logger.warning("out of memory, so the micro-batch goes from %d to %d", size, lower)
        elif getattr(execution, failure.field):
            changes[failure.field] = False
            logger.warning("%s %s; going on without it", _FAST_PATHS[failure.field], failure.cause)
        else:
            return False
        if self.fallbacks:
            self.fallbacks.record(changes)
        self._change(changes)
        return True

    def _change(self, changes: Mapping[str, Any]) -> None:
        if self.execution.compile:
            torch.compiler.reset()  # This also frees the memory that CUDA graphs hold.
        self.execution = replace(self.execution, **changes)
        self.execution.compile_model(self.model)


def _failure(path: str, error: Exception) -> Failure:
    first_line = next(iter(str(error).splitlines()), type(error).__name__)
    return Failure(_MEMORY if hardware.is_out_of_memory(error) else path, f"failed ({first_line})")
