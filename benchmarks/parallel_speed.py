"""Data-parallel training on two ranks against plain DDP, on loopback and on shaped links.

    sudo python benchmarks/parallel_speed.py CORPUS

Each rank computes on one thread. The contenders take turns step by step in the same two processes,
with the same model, batches, optimizer and bucket size.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from hosts import two_hosts
from measuring import judge, machine
from torch.nn.parallel import DistributedDataParallel

import forerun
from forerun.data.batching.keys import Purpose, make_key
from forerun.reporting.monitor import RunMonitor
from forerun.tasks.mlm.job import PretrainingJob
from forerun.training.checkpoint.manager import are_healthy
from forerun.training.checkpoint.replication import open_run_dir
from forerun.training.checkpoint.writer import CheckpointWriter
from forerun.training.loop import train_step
from forerun.training.optim.optimizers import make_optimizers
from forerun.training.signals import StopRequest
from forerun.training.step_sync import StepSync
from forerun.training.trainer import Trainer

LINKS = {"loopback": None, "1gbit": "1gbit", "200mbit": "200mbit"}
LARGE_MEGABYTES = {"loopback": 100, "1gbit": 16, "200mbit": 8}  # each takes 60 ms or more
RATE, BUCKET_MEGABYTES = 1e-4, 4
JOB = {
    "model_size": "mini",
    "global_batch_size": 8,
    "optimizer": "adamw",
    "compile": False,
    "bucket_megabytes": BUCKET_MEGABYTES,
    "num_train_steps": 10_000,
}


def make_loop(context, folder, name, **changes):
    paths = {"data_dir": folder / "store", "output_dir": folder / name}
    settings = forerun.TrainSettings(**JOB, **paths, **changes)
    trainer = Trainer(PretrainingJob(check_memory=lambda *_: None), settings, RunMonitor(settings))
    comm = context.comm
    comm.on_rank0(lambda: trainer._find_inputs(context, is_download=False))
    with open_run_dir(settings.output_dir, comm) as storage:
        comm.on_rank0(trainer._check_resume)
        config = trainer._broadcast_run_config(comm.on_rank0(trainer._resolve), storage.run, comm)
        return trainer._build_loop(config, storage, context)


def forerun_step(loop):
    """All that a step of the loop sends: the gradients, the counts, the loss and the clock."""
    batches = loop.task.batches(loop.state.cursor)
    agreement = StepSync(loop.context.comm, StopRequest(), 0)
    key = make_key(0, Purpose.DROPOUT)

    def step():
        share, _ = train_step(loop.task, loop.updater, next(batches), RATE, key)
        agreement.after_step(share, 0)

    return step


def plain_step(loop):
    """Its batches are made beforehand, and it exchanges nothing but the gradients."""
    task = loop.task
    model = type(task.model)(task.model.config)
    model.load_state_dict(task.model.state_dict())
    model.embeddings.positions.requires_grad_(False)
    ddp = DistributedDataParallel(
        model, bucket_cap_mb=BUCKET_MEGABYTES, gradient_as_bucket_view=True
    )
    roles = dict(zip(task.model.parameters(), model.parameters(), strict=True))
    roles = {roles[parameter]: role for parameter, role in task.parameter_roles().items()}
    (optimizer,) = make_optimizers(roles, loop.settings, "fp32")
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[-1]["lr"] = RATE
    source = task.batches(loop.state.cursor)
    batches = iter([next(source).micro_batches[0] for _ in range(200)])

    def step():
        batch = next(batches)
        (ddp(batch.inputs)[0] * batch.prediction_weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_of(contenders, rounds):
    """A contender may return a duration of its own, in place of that of its whole call."""
    measured = defaultdict(list)
    for number in range(-2, rounds):
        for name in sorted(contenders, reverse=number % 2):
            dist.barrier()
            started = time.perf_counter()
            seconds = contenders[name]() or time.perf_counter() - started
            measured[name] += [seconds] * (number >= 0)
    if dist.get_rank() == 0:
        for name, values in measured.items():
            print(f"  {name:44}{1000 * statistics.median(values):10.1f} ms")
    return measured


def urgent_on(context, ring, megabytes, pieces):
    large, small = torch.zeros(megabytes << 18), torch.zeros(256)

    def measure():
        for piece in large.chunk(pieces):
            context.all_reduce_by_stream(piece, piece, 0, False)
        started = time.perf_counter()
        context.all_reduce_by_stream(small, small, ring, True)
        seconds = time.perf_counter() - started
        context.wait_comm(0)
        return seconds

    return measure


def saving(loop, step):
    writer = CheckpointWriter(loop.storage, loop.context.new_comm(), keep=2)

    def save():
        loop.state.step += 1
        loop.context.comm.sum([are_healthy(weights := loop.task.state_dict())])
        writer.save(weights, loop.updater.state(), loop.state, loop.task.save_config)

    def pause():
        started = time.perf_counter()
        save()
        seconds = time.perf_counter() - started
        writer.wait()
        return seconds

    def with_a_step():
        started = time.perf_counter()
        save()
        step()
        seconds = time.perf_counter() - started
        writer.wait()
        return seconds

    return {
        "a blocking save": lambda: (save(), writer.wait())[1],
        "the pause of a background save": pause,
        "a step alone": step,
        "a step after a background save starts": with_a_step,
    }


def run_rank(folder, link, rounds):
    strategy = forerun.ParallelStrategy.from_environment(nrings=2)
    torch.set_num_threads(1)
    if strategy.local_rank:
        sys.stdout = None
    one_ring = forerun.ParallelStrategy.from_environment()
    with forerun.ParallelContext(strategy) as rings, forerun.ParallelContext(one_ring) as context:
        loop = make_loop(context, folder, f"{link}-run")
        compressed = make_loop(context, folder, f"{link}-bf16", gradient_compression="bf16")
        steps = {"plain DDP": plain_step(loop), "forerun": forerun_step(loop)}
        times = seconds_of(steps | {"forerun, bf16": forerun_step(compressed)}, rounds)
        met = [judge("step against plain DDP", times["forerun"], times["plain DDP"], at_most=1.03)]
        speed = times["plain DDP"], times["forerun, bf16"]
        target = 1.4 if link == "200mbit" else None  # only there is the link the limit
        met.append(judge("compressed, as fast as plain DDP", *speed, at_least=target))

        for title, pieces in {"four buckets": 4, "one tensor": 1}.items():
            large = LARGE_MEGABYTES[link], pieces
            urgent = {f"behind {title}, on ring {n}": urgent_on(rings, n, *large) for n in (0, 1)}
            same, second = map(seconds_of(urgent, rounds // 2).get, urgent)
            met.append(judge("sooner on a second ring", same, second, at_least=5))

        times = seconds_of(saving(loop, steps["forerun"]), rounds // 2)
        stall = times["the pause of a background save"], times["a blocking save"]
        met.append(judge("pause against a blocking save", *stall, at_most=0.333))
    return all(met) or strategy.local_rank > 0


def start_ranks(folder, link, rounds):
    with two_hosts(LINKS[link]) as pair:
        hosts = pair.hosts if LINKS[link] else [pair.hosts[0]] * 2
        master = hosts[0].address if LINKS[link] else "127.0.0.1"
        job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": master, "MASTER_PORT": "29500"}
        command = [sys.executable, __file__, folder, f"--links={link}", f"--rounds={rounds}"]
        ranks = [
            subprocess.Popen([*host.prefix, *command], env=job | {"RANK": str(rank)})
            for rank, host in enumerate(hosts)
        ]
        return {each.wait() for each in ranks} == {0}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--rounds", type=int, default=20)
    flags = parser.parse_args()
    if "RANK" in os.environ:
        return run_rank(flags.corpus, flags.links[0], flags.rounds)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        forerun.prepare(
            forerun.PrepareSettings(input_files=flags.corpus, data_dir=store, vocab_size=8192)
        )
        print(machine())
        met = []
        for link in flags.links:
            print(f"\n{link}", flush=True)
            met.append(start_ranks(folder, link, flags.rounds))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
