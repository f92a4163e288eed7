"""The `forerun` command: it picks a command, runs it, and turns its end into an exit status."""

import io
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress

import forerun
from forerun.cli.arguments import HelpRequested, parse_arguments, pick_variant, usage_error
from forerun.cli.commands import COMMANDS
from forerun.cluster.clock import timing_command
from forerun.cluster.machine import has_launcher, limited_address_space
from forerun.console.messages import escape_unencodable_output, printable, show_messages
from forerun.files.errors import UserError, from_os_error, suggestion
from forerun.launcher.exits import (
    ExitStatus,
    collected_signals,
    is_first_on_node,
    report_to_launcher,
    status_of,
)
from forerun.settings.base import Settings
from forerun.settings.cluster import ClusterSettings

# torchrun and mpirun kill every rank once one has failed, so a silent rank must not exit first.
_SILENT_RANK_DELAY_SECONDS = 2.0
_NEARLY_NO_ADDRESS_SPACE = 512 << 20  # One of torch's libraries alone is nearly that large.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A failure ends in one message, and a status that tells its kind."""
    _open_closed_streams()
    if limited_address_space():  # Arrow's own allocator reserves a gigabyte of it at once.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        escape_unencodable_output()
        with timing_command(), collected_signals(interrupt=True) as signals:
            _dispatch(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
    except BrokenPipeError:
        pass  # The reader has all that it wants.
    except UserError as error:
        return _show_error(error, status_of(error))
    except OSError as error:
        return _show_error(from_os_error(error), ExitStatus.BAD_INPUT)
    except MemoryError:
        return _show_error(
            _out_of_address_space() or UserError("out of memory"), ExitStatus.BAD_INPUT
        )
    except KeyboardInterrupt as stop:
        number = next(iter(signals), signal.SIGINT)
        return _show_error(stop, 128 + getattr(stop, "signal_number", number))
    except Exception as error:
        if shortage := _out_of_address_space(f" ({type(error).__name__}: {error})"):
            return _show_error(shortage, ExitStatus.BAD_INPUT)
        with suppress(OSError):
            traceback.print_exc()
        return ExitStatus.CRASH.value
    finally:
        _drop_unwritable_output()
    return ExitStatus.SUCCESS.value


def _dispatch(arguments: Sequence[str]) -> None:
    match arguments:
        case []:
            raise usage_error(f"a command is needed\n{_overview()}")
        case ["help", name, *_]:
            _dispatch([name, "--help"])
        case ["help" | "-h" | "--help", *_]:
            print(_overview())
        case ["--version", *_]:
            print(f"forerun {forerun.__version__}")
        case ["--complete", *words]:
            from forerun.cli.completion import complete

            for word, meaning in complete(words, COMMANDS).items():
                print(f"{word}\t{meaning}")
        case [name, *flags]:
            _run_command(name, flags)


def _run_command(name: str, flags: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise usage_error(f"unknown command {name!r}{suggestion(name, COMMANDS)}")
    command = COMMANDS[name]
    settings_class = command.settings()
    show_messages()
    try:
        if variants := command.variants():
            settings_class, flags = pick_variant(variants, flags)
        settings, as_json, quiet = parse_arguments(settings_class, flags)
    except HelpRequested:
        from forerun.cli.help import command_help

        usage = f"{name} [{'|'.join(variants)}]" if variants else name
        print(command_help(usage, command.summary, settings_class))
        return
    except UserError as error:
        raise usage_error(error) from None
    logging.getLogger("forerun").setLevel(logging.WARNING if quiet else logging.INFO)
    with redirect_stdout(io.StringIO()) if _another_rank_prints(name, settings) else nullcontext():
        command.run(settings, as_json)


def _another_rank_prints(command: str, settings: Settings) -> bool:
    """srun, mpirun and torchrun merge their processes' output, and the result is wanted once."""
    if not isinstance(settings, ClusterSettings) or command in ("prepare", "plan"):
        return False  # Those two take a job's flags, but are no part of one.
    cluster = forerun.discover(settings)
    return cluster.is_follower or bool(cluster.is_worker and cluster.rank and not has_launcher())


def _overview() -> str:
    commands = "\n".join(f"  {name:12}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: forerun COMMAND [flags]\n\n{commands}\n\n"
        "To start:  forerun train --input_files corpus/ --output_dir runs/mine --max_minutes 10\n"
        "`forerun COMMAND --help` lists a command's flags."
    )


def _show_error(error: UserError | KeyboardInterrupt, status: int) -> int:
    """Print the message unless the launcher or another rank will, and return `status`."""
    message = printable(str(error)) or "Stopped."
    if not report_to_launcher(error, message, status):
        with suppress(OSError, KeyboardInterrupt):
            if getattr(error, "is_repeat", False) or not is_first_on_node(message):
                time.sleep(_SILENT_RANK_DELAY_SECONDS)
            else:
                prefix = "error: " if isinstance(error, UserError) else ""
                sys.stderr.write(f"{prefix}{message}\n")
    return int(status)


def _out_of_address_space(symptom: str = "") -> UserError | None:
    """Under `ulimit -v`, a failed import, thread or allocation raises an error of any type."""
    space = limited_address_space()
    if space and space.free < _NEARLY_NO_ADDRESS_SPACE:
        return UserError(f"out of memory{symptom}: {space}; raise it")
    return None


def _open_closed_streams() -> None:
    """Python has None for a stream that the caller closed, as with `>&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115


def _drop_unwritable_output() -> None:
    """Python would otherwise flush again as it exits, complain, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
