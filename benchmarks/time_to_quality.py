"""How long forerun and transformers' Trainer need to reach the same loss.

Both train the same shape of ModernBERT, with one vocabulary of 8,192 entries, on one core, and
`forerun eval`'s masks and code score them. Trainer gets the whole time at each of several learning
rates, and its best run counts. forerun gets shares of that time, for its whole process from raw
text to the last evaluation. Results are kept in the folder, so an interrupted benchmark goes on.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path

from matplotlib.figure import Figure
from measuring import machine
from runs import on_free_cores, pinned, side_by_side

import forerun

VOCAB_SIZE, PEER_ROWS = 8192, 16
SHARES = 1 / 16, 1 / 8, 1 / 4


def own_runs(arguments, shares):
    """Return the summaries of several seeds for each share of the time."""
    command = ["train", "--input_files", arguments.corpus, "--eval_files", arguments.held_out]
    command += ["--vocab_size", VOCAB_SIZE, "--eval_steps", 0, "--model_size", "modernbert-tiny"]
    runs = []
    for minutes in (share * arguments.minutes for share in shares):
        # With a seed for each core, the machine is as busy as it is under Trainer's runs.
        seeds = range(1, len(os.sched_getaffinity(0)) + 1)
        flags = {seed: ["--max_minutes", minutes, "--seed", seed] for seed in seeds}
        commands = {f"forerun-{60 * minutes:.0f}s-{s}": command + flags[s] for s in seeds}
        runs.append(list(side_by_side(commands, arguments.folder).values()))
    return runs


def peer_curve(arguments, like, rate, core):
    """Return the snapshots of one run, with the shape and vocabulary of the model `like`."""
    folder = arguments.folder / f"trainer-{arguments.minutes:g}min-{rate:g}"
    if not (listed := folder / "snapshots.json").exists():
        script = Path(__file__).with_name("trainer_peer.py")
        flags = f"--minutes {arguments.minutes} --rate {rate} --rows {PEER_ROWS}"
        words = [sys.executable, script, arguments.corpus, like, folder, *flags.split()]
        words, variables = pinned(words, core)
        subprocess.run(words, check=True, stdout=sys.stderr, env=os.environ | variables)
    return [each | {"model": folder / each["model"]} for each in json.loads(listed.read_text())]


def loss_of(model, arguments):
    if not (kept := model.with_suffix(".loss")).exists():
        settings = forerun.EvalSettings(model=str(model), eval_files=arguments.held_out)
        kept.write_text(str(forerun.evaluate(settings)["masked_lm_loss"]))
    return float(kept.read_text())


def plot(path, own, peer, unigram):
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for points, style, colour, label in (
        (peer, "o-", "#d9730d", "transformers' Trainer, during its best run"),
        (own, "D", "#2563eb", "forerun, whole runs"),
    ):
        seconds, losses = zip(*points, strict=True)
        axes.plot([each / 60 for each in seconds], losses, style, c=colour, ms=5, label=label)
    for name, loss in (("guessing by frequency", unigram), ("where Trainer ends", peer[-1][1])):
        axes.axhline(loss, c="grey", ls="--", lw=1)
        axes.annotate(name, (0.4, loss), (0, 3), ("axes fraction", "data"), "offset points")
    axes.set(xlabel="minutes on one core", ylabel="loss on held-out text (nats)", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=130)


def compare(arguments):
    # Some of forerun's runs come before Trainer's and some after, since the machine drifts.
    own = own_runs(arguments, arguments.shares[::2])
    rates, like = arguments.peer_rates, own[0][0]["model"]
    curves = on_free_cores(lambda rate, core: peer_curve(arguments, like, rate, core), rates)
    own += own_runs(arguments, arguments.shares[1::2])

    ends = [loss_of(curve[-1]["model"], arguments) for curve in curves]
    for rate, curve, loss in zip(rates, curves, ends, strict=True):
        print(f"Trainer at {rate:g}: {loss:.3f}, {curve[-1]['tokens']:,} tokens")
    if ends.index(min(ends)) in (0, len(ends) - 1):
        print("Trainer's best learning rate is the first or the last, so try more --peer_rates")
    own.sort(key=lambda seeds: seeds[0]["wall_seconds"])
    for each in chain(*own):
        figures = "{masked_lm_loss:.3f} in {wall_seconds:.0f} s, {tokens:,} tokens".format(**each)
        print(f"forerun: {figures}")
    print(f"guessing by frequency: {(unigram := own[0][0]['unigram_loss']):.3f}")

    best = curves[ends.index(min(ends))]
    peer = [(each["seconds"], loss_of(each["model"], arguments)) for each in best]
    points = [[(each["wall_seconds"], each["masked_lm_loss"]) for each in seeds] for seeds in own]
    plot(arguments.folder / "time-to-quality.png", chain(*points), peer, unigram)
    worst = (map(max, zip(*seeds, strict=True)) for seeds in points)
    enough = next((seconds for seconds, loss in worst if loss <= min(ends)), None)
    if enough is None:
        print("no run of forerun reached Trainer's loss: MISSED")
        return False
    print(f"Trainer's loss in {enough:.0f} s, {peer[-1][0] / enough:.1f} times sooner")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("held_out")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--peer_rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3, 8e-3])
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(machine())
    return int(not compare(arguments))


if __name__ == "__main__":
    sys.exit(main())
