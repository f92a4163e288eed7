"""A DLRM step on two ranks: overlapped against blocking, and against TorchRec.

    python benchmarks/dlrm_speed.py        (as root, for the shaped link)

All contenders live in the same two processes, one thread each, and take turns. The link is shaped
so that a step's bytes take as long as its computation did on loopback.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from hosts import two_hosts, why_unavailable
from measuring import fastest, judge, machine, print_rates, rates

from forerun import ParallelContext, ParallelStrategy, discover
from forerun.data.batching.keys import Key
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.batches import RowSet
from forerun.data.clicks.build import training_store
from forerun.data.clicks.columns import choose_columns
from forerun.data.clicks.store import ClickStore
from forerun.data.corpus.sources import find_sources
from forerun.settings.dlrm import DlrmSettings
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.dlrm.placement import placed_model
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training.hardware import tune_process
from forerun.training.loop import train_step

# The sizes of the Criteo Kaggle set's 26 columns, up to a million, and MLPerf's MLPs.
TABLE_ROWS = [
    *(1460, 583, 10**6, 10**6, 305, 24, 12517, 633, 3, 93145, 5683, 10**6, 3194),
    *(27, 14992, 10**6, 10, 5652, 2173, 4, 10**6, 18, 15, 286181, 105, 142572),
]
SHAPE = {"embedding_dim": 16, "bottom_mlp": [512, 256], "top_mlp": [1024, 1024, 512, 256]}
ROWS, RATE = 100_000, 0.002
OVERLAPPED, BLOCKING = "forerun, overlapped", "forerun, blocking"


def settings_for(arguments: argparse.Namespace) -> DlrmSettings:
    return DlrmSettings(
        **SHAPE,
        train_files=arguments.folder / "clicks.parquet",
        output_dir=arguments.folder,
        table_rows=TABLE_ROWS,
        table_rate_factor=1,
        interaction=getattr(arguments, "interaction", "dot"),
    )


def convert(settings: DlrmSettings, rows: int = ROWS) -> ClickStore:
    path = Path(settings.train_files[0])
    if not path.exists():
        random = np.random.default_rng(0)
        columns = {"label": random.random(rows) < 0.25}
        columns |= {f"I{n}": random.poisson(20, rows) for n in range(1, 14)}
        columns |= {f"C{n}": random.zipf(1.1, rows) for n in range(1, 27)}
        pq.write_table(pa.table(columns), path)
    sources = find_sources(settings.train_files)
    return training_store(settings.output_dir, sources, choose_columns(path, settings)[0], settings)


def forerun_steps(model: HybridDlrm, rows: RowSet, size: int) -> Callable[[int], None]:
    """Batches are shuffled and read from the store as it goes."""
    task = ClickPrediction(
        model=model, training=rows, evaluation=rows, global_batch_size=size, seed=0
    )
    batches = task.batches(Cursor())
    model.initialize(0)

    def run(steps: int) -> None:
        for _ in range(steps):
            train_step(task, model, next(batches), RATE, Key(0))[0].item()
        model.flush()

    return run


def bytes_sent(model: HybridDlrm, size: int) -> int:
    """By each of two ranks in a step."""
    placement, dim = model.placement, model.config.embedding_dim
    reduced = model.config.dense_parameters + dim * sum(each.rows for each in placement.replicated)
    return 4 * (reduced + size // 2 * dim * sum(map(len, placement.shards)))


def worker(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    tune_process(torch.device("cpu"))
    settings, size, steps = settings_for(arguments), arguments.batch_size, arguments.steps
    rows = RowSet(store := convert(settings), 0, len(store))
    strategy = ParallelStrategy.from_cluster(discover(), arguments.nrings or settings.nrings, 300)
    with ParallelContext(strategy) as context:
        contenders = {}
        for name in (OVERLAPPED, BLOCKING):
            model = placed_model(settings.replace(overlap=name == OVERLAPPED), store, size, context)
            contenders[name] = forerun_steps(model, rows, size)
        if arguments.peer:
            from dlrm_peer import torchrec_steps

            contenders |= torchrec_steps(model, rows, size, RATE)

        def turn(run: Callable[[int], None]) -> int:
            run(steps)
            context.comm.sum([0])
            return steps * size

        for run in contenders.values():
            run(3)
        turns = {name: lambda run=run: turn(run) for name, run in contenders.items()}
        measured = rates(turns, arguments.rounds)
        if context.rank == 0:
            result = {"rates": measured, "bytes": bytes_sent(model, size)}
            (arguments.folder / "result.json").write_text(json.dumps(result))


def on_two_ranks(folder: Path, address: str, hosts: list[tuple[list[str], str]]) -> dict:
    """Each host is a command's prefix and a network interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    job = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": port}
    workers = [
        subprocess.Popen(
            [*prefix, sys.executable, *sys.argv, f"--folder={folder}"],
            env=job | {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": interface},
        )
        for rank, (prefix, interface) in enumerate(hosts)
    ]
    if any([each.wait() for each in workers]):  # noqa: C419
        raise SystemExit("a rank failed")
    return json.loads((folder / "result.json").read_text())


def against_peer(measured: dict[str, list[float]], target: float) -> bool:
    print_rates(measured, "samples/s")
    if len(measured) == 2:
        return True
    peer = fastest(measured, "TorchRec")
    return judge(f"against {peer}", measured[OVERLAPPED], measured[peer], at_least=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=8, help="in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--interaction", choices=["dot", "dcn"], default="dot")
    parser.add_argument("--shaped", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--nrings", type=int)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        return worker(arguments)
    if arguments.shaped and (reason := why_unavailable()):
        raise SystemExit(reason)

    with tempfile.TemporaryDirectory() as name:
        arguments.folder = folder = Path(name)
        convert(settings_for(arguments))
        print(f"{machine()}; {arguments.batch_size} samples a step\nLoopback:", flush=True)
        result = on_two_ranks(folder, "127.0.0.1", [([], "lo")] * 2)
        met = [against_peer(result["rates"], 1.0)]
        if not arguments.shaped:
            raise SystemExit(not all(met))

        seconds = arguments.batch_size / statistics.median(result["rates"][OVERLAPPED])
        megabits = round(8 * result["bytes"] / seconds / 1e6)
        sent = f"{result['bytes'] / 1e6:.1f} MB"
        print(f"{megabits} Mbit/s, where a step's {sent} take {seconds * 1e3:.0f} ms:", flush=True)
        with two_hosts(f"{megabits}mbit") as link:
            hosts = [(host.prefix, host.interface) for host in link.hosts]
            measured = on_two_ranks(folder, link.hosts[0].address, hosts)["rates"]
    met.append(against_peer(measured, 1.2))
    met.append(judge("against blocking", measured[OVERLAPPED], measured[BLOCKING], at_least=1.4))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
