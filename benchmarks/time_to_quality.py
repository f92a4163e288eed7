"""The loss that a small encoder reaches in a given time, against transformers' Trainer and against
Google's released model of that size.

All have that model's vocabulary, and `forerun eval`'s masks and code score them. forerun's time is
that of its whole process, from raw text to the last evaluation, with its kernels compiled afresh.
Short runs of it come before, between and after the two long ones. Results are kept in the folder,
so an interrupted benchmark goes on.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from measuring import machine
from runs import lines_of, run
from safetensors import safe_open

import forerun

PUBLIC = "google/bert_uncased_L-2_H-128_A-2"
WITHIN_NATS, SOONER = 0.4, 20
MARGIN_SECONDS = 5  # A run may end a little after --max_minutes.
PEER_ROWS, PEER_RATES = 16, (5e-4, 1e-3, 2e-3, 4e-3)


def tune_peer(arguments):
    """Each rate for as many tokens as the peer gets through. forerun stands in for it, with the
    peer's model, masks and optimizer but a sampled softmax, which takes a tenth of the time."""
    steps = round(arguments.tune_peer / PEER_ROWS / 128)
    for rate in PEER_RATES:
        flags = (
            f"--model_size tiny --optimizer adamw --learning_rate {rate} --weight_decay 0.01 "
            "--neighbour_start false --context_start false --unigram_bias false --eval_steps 0 "
            f"--masked_lm_prob 0.15 --global_batch_size {PEER_ROWS} --num_train_steps {steps}"
        )
        command = ["train", "--input_files", arguments.corpus, "--vocab_file", PUBLIC]
        summary = run(command + flags.split(), arguments.folder / f"rate-{rate}")
        print(f"at {rate}: {summary['masked_lm_loss']:.3f} on held-out training text", flush=True)


def own_run(arguments, seconds, seed):
    folder = arguments.folder / f"forerun-{seconds:.0f}s-{seed}"
    command = ["train", "--input_files", arguments.corpus, "--eval_files", arguments.held_out]
    minutes = (seconds - MARGIN_SECONDS) / 60
    command += ["--vocab_file", PUBLIC, "--max_minutes", minutes, "--seed", seed]
    command += ["--model_size", "tiny", "--architecture", "modernbert"]
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], cache)
        return run(command, folder, **caches) | {"folder": folder}


def own_curve(summary):
    steps = {
        line["step"]: line["seconds"] for line in lines_of(summary["folder"] / "metrics.jsonl")
    }
    uncounted = summary["wall_seconds"] - steps[summary["step"]]
    evaluations = lines_of(summary["folder"] / "evaluations.jsonl")
    return [(steps[line["step"]] + uncounted, line["masked_lm_loss"]) for line in evaluations]


def peer_snapshots(arguments):
    folder = arguments.folder / f"trainer-{arguments.minutes:g}min-{arguments.peer_rate:g}"
    if not (listed := folder / "snapshots.json").exists():
        script = Path(__file__).with_name("trainer_peer.py")
        flags = f"--minutes {arguments.minutes} --rate {arguments.peer_rate} --rows {PEER_ROWS}"
        command = [sys.executable, script, arguments.corpus, PUBLIC, folder, *flags.split()]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return [each | {"model": folder / each["model"]} for each in json.loads(listed.read_text())]


def loss_of(model, arguments):
    kept = model.with_suffix(".loss") if model != PUBLIC else arguments.folder / "public.loss"
    if not kept.exists():
        settings = forerun.EvalSettings(model=str(model), eval_files=arguments.held_out)
        kept.write_text(str(forerun.evaluate(settings)["masked_lm_loss"]))
    return float(kept.read_text())


def weights_in(model):
    with safe_open(Path(model, "model.safetensors"), "np") as file:
        return sum(file.get_tensor(name).size for name in file.keys())  # noqa: SIM118


def plot(path, own, shorts, peer, levels):
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for points, style, colour, label in (
        (peer, "o-", "#d9730d", "transformers' Trainer"),
        (own, "o-", "#2563eb", "forerun, one long run"),
        (shorts, "D", "#2563eb", "forerun, finished short runs"),
    ):
        seconds, losses = zip(*points, strict=True)
        axes.plot([each / 60 for each in seconds], losses, style, c=colour, ms=4, label=label)
    for name, loss in levels.items():
        axes.axhline(loss, c="grey", ls="--", lw=1)
        axes.annotate(name, (0, loss), (4, 3), textcoords="offset points", color="dimgrey")
    axes.set(xlabel="minutes", ylabel="loss on held-out text (nats)", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=130)


def compare(arguments):
    seconds, own = 60 * arguments.minutes, partial(own_run, arguments)
    shorts = [own(seconds / SOONER, seed=1)]
    snapshots = peer_snapshots(arguments)
    shorts.append(own(seconds / SOONER, seed=2))
    long = own(seconds, seed=1)
    shorts.append(own(seconds / SOONER, seed=3))

    peer = [(each["seconds"], loss_of(each["model"], arguments)) for each in snapshots]
    public, unigram = loss_of(PUBLIC, arguments), long["unigram_loss"]
    ends = [(each["wall_seconds"], each["masked_lm_loss"]) for each in shorts]
    levels = {"guessing by frequency": unigram, "Google's released model": public}
    plot(arguments.folder / "time-to-quality.png", own_curve(long), ends, peer, levels)

    print(f"guessing by frequency: {unigram:.3f}; {PUBLIC}: {public:.3f}")
    print(f"Trainer: {peer[-1][1]:.3f} in {peer[-1][0]:.0f} s, {snapshots[-1]['tokens']:,} tokens")
    for each in (long, *shorts):
        figures = "{masked_lm_loss:.3f} in {wall_seconds:.0f} s, {tokens:,} tokens".format(**each)
        print(f"forerun: {figures}")
    weights = weights_in(long["model"]), weights_in(snapshots[-1]["model"])
    short_seconds, short_loss = map(statistics.median, zip(*ends, strict=True))
    verdicts = {
        "no more weights ({:,} against {:,})".format(*weights): weights[0] <= weights[1],
        f"within {WITHIN_NATS} nat of the released model": long["wall_seconds"] <= seconds
        and long["masked_lm_loss"] <= public + WITHIN_NATS,
        f"Trainer's loss {SOONER} times sooner": short_seconds <= peer[-1][0] / SOONER
        and short_loss <= peer[-1][1],
    }
    for claim, is_met in verdicts.items():
        print(f"{claim}: {'met' if is_met else 'MISSED'}")
    return all(verdicts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("held_out")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--peer_rate", type=float, default=2e-3)
    parser.add_argument("--tune_peer", type=float, metavar="TOKENS", help="only try its rates")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(machine())
    return tune_peer(arguments) if arguments.tune_peer else int(not compare(arguments))


if __name__ == "__main__":
    sys.exit(main())
