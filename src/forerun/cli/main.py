"""The `forerun` command.

Each command is a module with `SETTINGS`, its settings class, and `run(settings, as_json)`; one
that takes several sets of flags lists their classes as `VARIANTS`. Only the chosen command is
imported, so those that need no torch start at once.
"""

import importlib
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial

from forerun import __version__
from forerun.cli.arguments import HelpWanted, parse_arguments, pick_variant
from forerun.cli.ending import exit_status_of
from forerun.cluster.machine import has_launcher
from forerun.console.messages import show_messages
from forerun.files.errors import UserError, suggestion
from forerun.launcher.exits import ExitReason, ExitStatus
from forerun.settings.base import Settings
from forerun.settings.cluster import ClusterSettings

COMMANDS = {
    "train": "Prepare text, train a BERT on it, evaluate and export it. Run again, it resumes.",
    "prepare": "Tokenize text into a token store, or write it as TFRecords.",
    "inspect": "Print a token store or TFRecord file, a JSON line for each document or example.",
    "eval": "Score a model's masked-word predictions on text.",
    "export": "Write a forerun or TF1 checkpoint as a Hugging Face model folder.",
    "schedule": "Preview a DeepSpeed config's curricula, token dropping, batch sizes and rates.",
    "finetune": "Train a model to classify or score sentences or pairs, and report its accuracy.",
    "dlrm": "Train a DLRM on click logs, its tables spread over the ranks. Run again, it resumes.",
    "score": "Give a trained DLRM's click probability for each row of a log.",
    "report": "Write one page on one run or several: losses, speed, guesses, what differs.",
    "cluster": "Show the nodes and ranks that the environment describes, connecting to nothing.",
    "launch": "Run a forerun command or any script on every rank, and restart it if one dies.",
    "profile": "Measure this machine or cluster, or describe another, for `plan`.",
    "plan": "Predict the time and memory of `train`, `dlrm` or a GPT; rank the ways to run it.",
    "simulate": "Simulate an ASTRA-sim or SimAI workload on a network.",
    "completion": "Print a script that makes the Tab key complete commands, flags and choices.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    return int(exit_status_of(partial(_run, sys.argv[1:] if arguments is None else arguments)))


def _run(arguments: Sequence[str]) -> None:
    match arguments:
        case []:
            raise wrong_usage(UserError(f"a command is needed\n{_overview()}"))
        case ["help", name, *_]:
            _run([name, "--help"])
        case ["help" | "-h" | "--help", *_]:
            print(_overview())
        case ["--version", *_]:
            print(f"forerun {__version__}")
        case ["--complete", *words]:
            from forerun.cli.completion import complete

            sys.stdout.writelines(f"{word}\t{line}\n" for word, line in complete(words).items())
        case [name, *flags]:
            _run_command(name, flags)


def _run_command(name: str, flags: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise wrong_usage(UserError(f"unknown command {name!r}{suggestion(name, COMMANDS)}"))
    command = importlib.import_module(f"forerun.cli.{name}")
    show_messages()
    kind = command.SETTINGS
    try:
        if variants := getattr(command, "VARIANTS", None):
            kind, flags = pick_variant(variants, flags)
        settings, as_json, quiet = parse_arguments(kind, flags)
    except HelpWanted:
        from forerun.cli.help import command_help

        usage = f"{name} [{'|'.join(variants)}]" if variants else name
        print(command_help(usage, COMMANDS[name], kind))
        return
    except UserError as error:
        raise wrong_usage(error) from None
    logging.getLogger("forerun").setLevel(logging.WARNING if quiet else logging.INFO)
    with redirect_stdout(io.StringIO()) if _another_prints_it(name, settings) else nullcontext():
        command.run(settings, as_json)


def wrong_usage(error: UserError) -> BaseException:
    """Every rank of a job has the same command line, so one of them speaks for the rest."""
    from forerun.cluster.discovery import discover

    is_repeat = False
    with suppress(UserError):
        cluster = discover()
        is_repeat = cluster.is_follower or bool(cluster.is_worker and cluster.local_rank)
    return ExitReason("user_error", str(error), ExitStatus.WRONG_USAGE).as_exception(
        is_repeat=is_repeat
    )


def _another_prints_it(command: str, settings: Settings) -> bool:
    """srun, mpirun and torchrun merge their processes' output, and the result is wanted once."""
    if not isinstance(settings, ClusterSettings) or command in ("prepare", "plan"):
        return False  # those two take a job's flags, but are no part of one
    from forerun.cluster.discovery import discover

    cluster = discover(settings)
    return cluster.is_follower or bool(cluster.is_worker and cluster.rank and not has_launcher())


def _overview() -> str:
    commands = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: forerun COMMAND [flags]\n\n{commands}\n\n"
        "To start:  forerun train --input_files corpus/ --output_dir runs/mine --max_minutes 10\n"
        "`forerun COMMAND --help` lists a command's flags."
    )
