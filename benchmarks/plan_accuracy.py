"""Predicted step time and memory against real runs, on loopback and on shaped links.

    sudo python benchmarks/plan_accuracy.py CORPUS CLICK_LOG FOLDER [--parts loopback,1gbit,...]

For each part it measures a profile, predicts every configuration, and only then runs the commands
that the plans give: in turn in processes that stay, for their time, and in processes of their own
for their memory. Results gather in FOLDER, so that the parts can be run one at a time.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from hosts import two_hosts
from measuring import machine

import forerun
from forerun.cli.arguments import parse_arguments, pick_variant
from forerun.cli.commands import COMMANDS
from forerun.planning.profile import read_profile

BYTES_PER_SECOND = {"1gbit": 1e9 / 8, "200mbit": 200e6 / 8}
PARTS = "loopback", "1gbit", "200mbit", "pick"
SECONDS_OF_STEPS, MIN_STEPS = 2.0, 6
TARGETS = {"mean": 0.05, "worst": 0.12, "memory": 0.15, "pick": 0.05}

PLAIN = "--sharding none --gradient_compression none --nrings 1 --bucket_megabytes 25"
BERT, DLRM = f"--data_dir {{store}} --max_eval_steps 1 {PLAIN}", "--train_files {log} --nrings 4"
ALONE = "--nproc_per_node 1"
WIDE = "--embedding_dim 32 --bottom_mlp 256,128 --top_mlp 512,256 --overlap true"
NARROW = "--embedding_dim 16 --bottom_mlp 128 --top_mlp 192,96 --overlap true"


def bert(size, rows, micro_batch, more=""):
    batch = f"--global_batch_size {rows} --micro_batch_size {micro_batch}"
    return f"{BERT} --model_size {size} {batch} {more}"


def dlrm(shape, rows, more=""):
    return f"{DLRM} {shape} --global_batch_size {rows} {more}"


CONFIGURATIONS = {
    "loopback": [
        bert("tiny", 24, 24, ALONE),
        bert("mini", 12, 4, f"{ALONE} --optimizer adamw --max_seq_length 192"),
        bert("small", 6, 6, f"{ALONE} --optimizer adamw --dropout 0.1"),
        dlrm(NARROW, 3000, ALONE),
        dlrm(WIDE, 1500, f"{ALONE} --table_rows 50000"),
        bert("tiny", 40, 10, "--max_seq_length 96"),
        bert("mini", 20, 10, "--optimizer adamw --gradient_checkpointing"),
        bert("mini", 12, 6, "--optimizer adamw --sharding fsdp"),
        dlrm(NARROW, 6000),
        dlrm(WIDE, 3000),
    ],
    "1gbit": [
        bert("tiny", 24, 12),
        bert("tiny", 12, 3, "--max_seq_length 256 --optimizer adamw --dropout 0.1"),
        bert("mini", 12, 6, "--optimizer adamw --bucket_megabytes 2 --nrings 2"),
        bert("mini", 20, 10, "--gradient_compression bf16 --masked_lm_prob 0.15"),
        dlrm(NARROW, 3000),
        dlrm(WIDE, 1500, "--overlap false"),
        dlrm(WIDE, 6000, "--table_rows 50000"),
    ],
    "200mbit": [
        bert("tiny", 24, 12, "--optimizer lamb"),
        bert("tiny", 48, 12, "--gradient_compression bf16 --sentence_order_prediction"),
        bert("tiny", 12, 6, "--optimizer adamw --sharding fsdp"),
        bert("mini", 12, 6, "--gradient_compression bf16 --bucket_megabytes 2"),
        dlrm(NARROW, 1500),
        dlrm(NARROW, 6000, "--nrings 1"),
        dlrm(WIDE, 750),
    ],
}
# Every plan that is offered for this job is run, at 1 Gbit.
PICK = (
    "--data_dir {store} --max_eval_steps 1 --model_size tiny --optimizer adamw --nodes 1,2 "
    "--global_batch_size 4 --max_seq_length 384 --nrings 1"
)


class Bench:
    """The ranks are started as a launcher starts them, with one thread each if there are two."""

    def __init__(self, part, link, folder, paths):
        self._folder, self._paths, self._is_shaped = folder, paths, part != "loopback"
        self._hosts = link.hosts if self._is_shaped else [link.hosts[0]] * 2
        self.profile = folder / f"profile-{part}.json"

    def execute(self, commands, ranks):
        """Their results. The same processes run them all."""
        (listed := self._folder / "commands.json").write_text(json.dumps(commands))
        job = {
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 1 if self._is_shaped else 2,
            "GROUP_WORLD_SIZE": 2 if self._is_shaped else 1,
            "MASTER_ADDR": self._hosts[0].address if self._is_shaped else "127.0.0.1",
            "OMP_NUM_THREADS": 1,
        }
        processes = []
        for rank, host in enumerate(self._hosts[:ranks]):
            node = rank * self._is_shaped
            place = job | {"RANK": rank, "LOCAL_RANK": rank - node, "GROUP_RANK": node}
            variables = {name: str(each) for name, each in place.items() if ranks > 1}
            command = [*host.prefix, sys.executable, Path(__file__).with_name("in_turn.py"), listed]
            processes.append(
                subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
            )
        outputs = [each.communicate()[0] for each in processes]
        if any(each.returncode for each in processes):
            raise SystemExit(f"failed: {listed}")
        return list(map(json.loads, outputs[0].splitlines()))

    def measure_profile(self):
        self.execute([["profile", f"--output={self.profile}", "--overwrite"]], 2)

    def plans(self, flags):
        words = [word.format(**self._paths) for word in flags.split()]
        kind, words = pick_variant(
            COMMANDS["plan"].variants(),
            [*words, f"--profile={self.profile}", "--num_train_steps=100"],
        )
        return forerun.plan(parse_arguments(kind, words).settings)

    def run(self, plans, rounds=1):
        """For each plan, what was measured in each round."""
        measured = [[] for _ in plans]
        for ranks in {plan.ranks for plan in plans}:
            own = [index for index, plan in enumerate(plans) if plan.ranks == ranks] * rounds
            with tempfile.TemporaryDirectory(dir=self._folder) as runs:
                commands = [_words(plans[at], f"{runs}/{turn}") for turn, at in enumerate(own)]
                for index, summary in zip(own, self.execute(commands, ranks), strict=True):
                    measured[index].append(summary["measured"])
        return measured

    def bandwidth(self, part):
        """The line's rate; on loopback, that of the largest all-reduce that was timed."""
        if part in BYTES_PER_SECOND:
            return BYTES_PER_SECOND[part]
        size, seconds, _ = read_profile(self.profile).within.curves["all_reduce"][-1]
        return size / seconds


def _words(plan, folder):
    words = shlex.split(plan.command)
    steps = max(MIN_STEPS, round(SECONDS_OF_STEPS / plan.step_seconds))
    own = f"--num_train_steps={steps}", f"--output_dir={folder}"
    return [*words[words.index("forerun") + 1 :], *own]


def compare(bench, part, configurations, rounds, memory_every):
    plans = [bench.plans(flags)[0] for flags in configurations]
    timed = bench.run(plans, rounds)
    peaks = [
        None if (index + 1) % memory_every else bench.run([plan])[0][0]["memory_bytes"]
        for index, plan in enumerate(plans)
    ]
    return [
        {
            "flags": flags.replace(BERT, "train").replace(DLRM, "dlrm"),
            "ranks": plan.ranks,
            "predicted": plan.step_seconds,
            "naive": plan.compute_seconds + plan.sent_bytes / bench.bandwidth(part),
            "seconds": [each["step_seconds"] for each in runs],
            "predicted_bytes": plan.memory_bytes,
            "bytes": peak,
        }
        for flags, plan, runs, peak in zip(configurations, plans, timed, peaks, strict=True)
    ]


def try_them_all(bench, rounds):
    """Once each; then the pick and the three fastest afresh, so that luck does not decide."""
    plans = bench.plans(PICK)
    seconds = [[each["step_seconds"] for each in own] for own in bench.run(plans)]
    finalists = sorted({0, *sorted(range(len(plans)), key=seconds.__getitem__)[:3]})
    for index, own in zip(
        finalists, bench.run([plans[at] for at in finalists], rounds), strict=True
    ):
        seconds[index] = [each["step_seconds"] for each in own]
    return [
        {
            "flags": {"nodes": plan.nodes, **plan.flags},
            "predicted": plan.step_seconds,
            "seconds": own,
        }
        for plan, own in zip(plans, seconds, strict=True)
    ]


def verdict(title, found, target):
    met = found <= TARGETS[target]
    print(f"{title}: {found:.1%}; at most {TARGETS[target]:.0%}: {'met' if met else 'MISSED'}")
    return met


def report_accuracy(results):
    errors, naive, spreads, memory = [], [], [], []
    print("link      ranks  predicted  measured   error  spread   naive  memory")
    for part, rows in results.items():
        for row in rows:
            measured = statistics.mean(row["seconds"])
            errors.append(row["predicted"] / measured - 1)
            naive.append(row["naive"] / measured - 1)
            spreads.append((max(row["seconds"]) - min(row["seconds"])) / measured)
            memory += [row["predicted_bytes"] / row["bytes"] - 1] if row["bytes"] else []
            held = f"{memory[-1]:+.1%}" if row["bytes"] else ""
            print(
                f"{part:10}{row['ranks']:5}{1000 * row['predicted']:8.1f} ms{1000 * measured:7.1f} "
                f"ms{errors[-1]:+8.1%}{spreads[-1]:8.1%}{naive[-1]:+8.1%}{held:>8}  "
                f"{row['flags']}"
            )
    errors, naive, memory = (sorted(map(abs, each)) for each in (errors, naive, memory))
    for title, values in (("between runs", spreads), ("the naive estimate", naive)):
        print(f"{title}: {statistics.mean(values):.1%} on average, {max(values):.1%} at worst")
    print(f"nine in ten of {len(errors)} are within {errors[len(errors) * 9 // 10]:.1%}")
    return [
        verdict("step time, on average", statistics.mean(errors), "mean"),
        verdict("step time, at worst", errors[-1], "worst"),
        verdict(
            f"memory ({statistics.mean(memory):.1%} on average), at worst", memory[-1], "memory"
        ),
    ]


def report_pick(rows):
    measured = [statistics.mean(row["seconds"]) for row in rows]
    for row, seconds in zip(rows, measured, strict=True):
        print(f"{1000 * row['predicted']:8.1f} ms{1000 * seconds:7.1f} ms  {row['flags']}")
    best = min(each for row, each in zip(rows, measured, strict=True) if len(row["seconds"]) > 1)
    return verdict(f"the pick, behind the best of {len(rows)}", measured[0] / best - 1, "pick")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("corpus", "log", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--parts", type=lambda text: list(filter(None, text.split(","))), default=PARTS
    )
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 100))
    parser.add_argument("--memory_every", type=int, default=1, choices=range(1, 8))
    arguments = parser.parse_args()
    print(machine())
    folder = arguments.folder.resolve()
    paths = {"store": folder / "store", "log": arguments.log.resolve()}
    text = {"input_files": arguments.corpus, "vocab_size": 8192}
    forerun.prepare(forerun.PrepareSettings(**text, data_dir=paths["store"]))
    for part in arguments.parts:
        rate = "1gbit" if part == "pick" else part
        with two_hosts(rate if rate in BYTES_PER_SECOND else None) as link:
            bench = Bench(rate, link, folder, paths)
            if part != "pick" or not bench.profile.exists():
                bench.measure_profile()
            rows = (
                try_them_all(bench, arguments.rounds)
                if part == "pick"
                else compare(
                    bench, part, CONFIGURATIONS[part], arguments.rounds, arguments.memory_every
                )
            )
        (folder / f"{part}.json").write_text(json.dumps(rows))
    files = {part: folder / f"{part}.json" for part in PARTS}
    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    met = [report_pick(results.pop("pick"))] if "pick" in results else []
    return 0 if all(met + (report_accuracy(results) if results else [])) else 1


if __name__ == "__main__":
    sys.exit(main())
