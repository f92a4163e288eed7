"""Writing checkpoints in the background, each rank its share.

Training stops only to copy the share to host memory. Replicated tensors are divided among the ranks
of each disk that has a replica of the run. A shard is written by its owner to its own disk, and
sent to the first rank of any other.
"""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from torch import Tensor

from forerun.distributed.host_collectives import HostCommunicator
from forerun.distributed.shards import RowShard
from forerun.files.atomic import atomic_folder, remove_folder, sync
from forerun.files.checksums import file_digest, write_checksums
from forerun.files.errors import reporting_os_errors
from forerun.files.hub import checkpoint_folders
from forerun.models.tensor_files import key_of_rows, serialized, write_index, write_tensors
from forerun.training.checkpoint.manager import FORMAT_VERSION, OPTIMIZER, STATE, WEIGHTS
from forerun.training.checkpoint.replication import RunStorage
from forerun.training.state import TrainingState

StateDict = Mapping[str, Tensor | RowShard]


class _Share(NamedTuple):
    """Host copies of the tensors that this rank writes to one of a checkpoint's files."""

    replicated: dict[str, Tensor]
    shards: dict[str, Tensor]


class CheckpointWriter:
    """One checkpoint is under way at a time. Leaving the context waits for it."""

    def __init__(
        self, storage: RunStorage, comm: HostCommunicator, keep: int, *, in_background: bool = True
    ) -> None:
        """`comm` must be one that no other thread uses. Without `in_background` nothing is copied,
        and `save` returns once all is written."""
        self._in_background = in_background
        self._run, self._groups, self._comm, self._keep = storage.run, storage.groups, comm, keep
        self._group = next((each for each in self._groups if comm.rank in each), ())
        self._has_lock = storage.has_lock
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif self._pending and isinstance(error, Exception):
            self._pending.exception()  # Let it finish, but report the first failure.

    def save(
        self,
        weights: StateDict,
        optimizer: StateDict,
        state: TrainingState,
        save_config: Callable[[Path], None],
    ) -> None:
        self.wait()
        shares = {WEIGHTS: self._copy_share(weights), OPTIMIZER: self._copy_share(optimizer)}
        content = {"format_version": FORMAT_VERSION, **asdict(state)}
        pending: Future[None] = Future()
        self._pending = pending

        def write() -> None:
            try:
                self._write(shares, content, save_config)
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        threading.Thread(target=write, name="checkpoint", daemon=True).start()
        if not self._in_background:
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_any_failure(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _copy_share(self, state_dict: StateDict) -> _Share:
        common = {name: each for name, each in state_dict.items() if isinstance(each, Tensor)}
        replicated = _assign_to_ranks(common, self._group).get(self._comm.rank, [])
        shards = {
            key_of_rows(name, each.span): each.tensor
            for name, each in state_dict.items()
            if isinstance(each, RowShard) and len(each.tensor)
        }
        return _Share(
            {
                name: common[name].detach().to("cpu", copy=self._in_background)
                for name in replicated
            },
            {
                key: tensor.detach().to("cpu", copy=self._in_background)
                for key, tensor in shards.items()
            },
        )

    def _write(
        self,
        shares: Mapping[str, _Share],
        state: Mapping[str, int],
        save_config: Callable[[Path], None],
    ) -> None:
        comm, writes = self._comm, self._run.writes
        target = self._run.checkpoint(state["step"])
        with ExitStack() as publishing:
            own = comm.run_and_sync(
                lambda: publishing.enter_context(atomic_folder(target)), here=writes
            )
            names = comm.gather(own and own.name)
            staging = target.with_name(names[self._group[0]]) if self._group else None
            digests: dict[str, str] = {}
            for file, share in shares.items():
                digests |= self._write_file(staging and staging / file, share, target)

            def publish() -> None:
                if own:
                    with publishing.pop_all():  # Its exit publishes the folder.
                        save_config(own)
                        (own / STATE).write_text(json.dumps(state, indent=2) + "\n")
                        write_checksums(own, digests)

            comm.run_and_sync(publish)
        if self._has_lock:  # Every replica of the new checkpoint is complete by now.
            for old in checkpoint_folders(self._run.path)[
                : -self._keep
            ]:  # With 0, the slice is empty.
                if old.name != f"step-{state['best_step']}":
                    remove_folder(old)

    def _write_file(self, path: Path | None, share: _Share, target: Path) -> dict[str, str]:
        """Write `path` itself if one rank has it all, and otherwise parts and an index. Return the
        digests of what this disk's ranks wrote, so that none of them has to read it all."""
        comm = self._comm
        keys = comm.gather([list(share.replicated), list(share.shards)])
        in_one_file = len(self._group) == 1 and not any(shards for _, shards in keys)

        def write_own() -> tuple[str, str] | None:
            if not (path and (in_one_file or share.replicated or share.shards)):
                return None
            own = path if in_one_file else _part(path, comm.rank)
            with reporting_os_errors(target):
                write_tensors(own, share.replicated | share.shards)
                sync(own)
                return own.name, file_digest(own)

        written = comm.gather(comm.run_and_sync(write_own))
        for group in self._groups:
            for sender, (_, shards) in enumerate(keys):
                if shards and sender not in group and comm.rank == sender:
                    for chunk in chain(serialized(share.shards), [b""]):
                        comm.send(chunk, group[0])
                elif shards and sender not in group and path and comm.rank == group[0]:
                    with _part(path, sender).open("wb") as file:
                        while received := comm.receive(sender):
                            file.write(received)
        if path and self._run.writes and not in_one_file:
            parts = {
                _part(path, rank).name: shards + replicated if rank in self._group else shards
                for rank, (replicated, shards) in enumerate(keys)
            }
            write_index(path, parts)
        return dict(written[rank] for rank in self._group if written[rank])


def _part(path: Path, rank: int) -> Path:
    return path.with_suffix(f".rank-{rank}{path.suffix}")


def _assign_to_ranks(tensors: Mapping[str, Tensor], ranks: Sequence[int]) -> dict[int, list[str]]:
    """Give each tensor, the largest first, to the rank that has the fewest bytes so far."""
    assigned: dict[int, list[str]] = {rank: [] for rank in ranks}
    loads = dict.fromkeys(ranks, 0)
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)) if ranks else ():
        rank = min(loads, key=loads.__getitem__)
        assigned[rank].append(name)
        loads[rank] += tensors[name].nbytes
    return assigned
