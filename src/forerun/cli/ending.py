"""How every command ends: with one message, shown once, and a status that tells the kind."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from forerun.console.messages import printable
from forerun.files.errors import UserError, from_os_error
from forerun.launcher.exits import ExitStatus, report_to_launcher, status_of
from forerun.launcher.signals import interrupting_signals

# torchrun and mpirun kill every rank once one has failed, so a silent rank must not be the first.
_SECONDS_FOR_ANOTHER_TO_SPEAK = 2.0


def exit_status_of(command: Callable[[], None]) -> int:
    _open_closed_streams()
    try:
        with interrupting_signals() as signals:
            command()
            sys.stdout.flush()
    except BrokenPipeError:
        return ExitStatus.SUCCESS  # the reader has all that it wants
    except UserError as error:
        return _tell(error, status_of(error))
    except OSError as error:
        return _tell(from_os_error(error), ExitStatus.BAD_INPUT)
    except MemoryError:
        return _tell(UserError("out of memory"), ExitStatus.BAD_INPUT)
    except KeyboardInterrupt as stop:
        number = next(iter(signals.received), signal.SIGINT)
        return _tell(stop, 128 + getattr(stop, "signal_number", number))
    except Exception:
        with suppress(OSError):
            traceback.print_exc()
        return ExitStatus.CRASH
    else:
        return ExitStatus.SUCCESS
    finally:
        _drop_unwritable_output()


def _tell(error: UserError | KeyboardInterrupt, status: int) -> int:
    message = printable(str(error)) or "Stopped."
    if report_to_launcher(error, message, status):
        return status
    with suppress(OSError, KeyboardInterrupt):
        if getattr(error, "is_repeat", False):
            time.sleep(_SECONDS_FOR_ANOTHER_TO_SPEAK)
        else:
            sys.stderr.write(f"{'error: ' * isinstance(error, UserError)}{message}\n")
    return status


def _open_closed_streams() -> None:
    """Python has None for a stream that the caller closed, as with `>&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, complain, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
