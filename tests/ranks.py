"""Running a test's function on several real ranks. They are forked, and so start at once."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import traceback
from contextlib import ExitStack
from multiprocessing import connection

import cloudpickle

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["ranks", "forerun.commands.train", "torch._dynamo", "torch.distributed.fsdp"]
)
_SECONDS = 60


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def outcomes(nranks, function, *arguments, only=None, raising=False):
    """What `function(rank, *arguments)` returned or raised on each rank, as under torchrun.
    Only the ranks in `only` are waited for, and the rest are killed afterwards."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    work, port = cloudpickle.dumps((function, arguments)), free_port()
    pipes = [_FORKS.Pipe(duplex=False) for _ in range(nranks)]
    processes = [
        _FORKS.Process(target=_run, args=(rank, nranks, port, work, writer))
        for rank, (_, writer) in enumerate(pipes)
    ]
    for process, (_, writer) in zip(processes, pipes, strict=True):
        process.start()
        writer.close()
    try:
        return _receive([pipes[rank][0] for rank in only or range(nranks)], raising)
    finally:
        for process in processes:
            process.kill()
            process.join()


def results(nranks, function, *arguments):
    return outcomes(nranks, function, *arguments, raising=True)


def results_in_turn(nranks, *functions):
    """The `results` of each function. The same processes run them all, and so warm up only once."""
    cloudpickle.register_pickle_by_value(sys.modules[functions[0].__module__])
    with ExitStack() as servers:  # They are open together, so that the ports differ.
        bound = [servers.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in functions]
        ports = [server.getsockname()[1] for server in bound]

    def run(rank):
        found = []
        for function, port in zip(functions, ports, strict=True):
            os.environ["MASTER_PORT"] = str(port)
            found.append(function(rank))
        return found

    return list(zip(*results(nranks, run), strict=True))


def _receive(pipes, raising):
    found = {}
    while waiting := [pipe for pipe in pipes if pipe not in found]:
        ready = connection.wait(waiting, _SECONDS)
        assert ready, "a rank hangs"
        found[ready[0]] = outcome = cloudpickle.loads(ready[0].recv_bytes())
        if raising and isinstance(outcome, BaseException):
            raise outcome
    return [found[pipe] for pipe in pipes]


def _run(rank, nranks, port, work, pipe):
    import torch

    faulthandler.dump_traceback_later(_SECONDS - 1, file=sys.__stderr__)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(nranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    function, arguments = cloudpickle.loads(work)
    try:
        outcome = function(rank, *arguments)
    except BaseException as error:
        error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    pipe.send_bytes(cloudpickle.dumps(outcome))
