"""Messages go through the `forerun` logger; this shows them on standard error."""

import codecs
import io
import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape the control characters in a user's text, which a terminal would obey."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def escape_unencodable_output() -> None:
    """Where standard output's encoding lacks a character, write it as JSON escapes it. That reads
    as well as any other escape, and keeps the lines of `inspect` valid."""

    def escape(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        return json.dumps(error.object[error.start : error.end])[1:-1], error.end

    codecs.register_error("json-escape", escape)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="json-escape")


def last_message_at() -> float:
    return _StderrHandler.last_at


class _StderrHandler(logging.Handler):
    last_at = 0.0
    mutes_warnings = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.mutes_warnings and record.levelno == logging.WARNING:
            return
        _StderrHandler.last_at = time.monotonic()
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, since a live progress bar swaps sys.stderr for its own.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:
            logging.getLogger("forerun").removeHandler(self)  # a lost terminal must not end a run


@contextmanager
def warnings_muted() -> Iterator[None]:
    before, _StderrHandler.mutes_warnings = _StderrHandler.mutes_warnings, True
    try:
        yield
    finally:
        _StderrHandler.mutes_warnings = before


def show_messages() -> None:
    """Print forerun's messages, unless the program has set up logging for itself."""
    logger = logging.getLogger("forerun")
    if not logger.hasHandlers():
        logger.addHandler(_StderrHandler())
        logger.propagate = False  # or a library that sets up logging later would repeat them
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
