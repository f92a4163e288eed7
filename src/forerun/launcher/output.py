"""Carrying a worker's output to its log and, for the first worker, to the user."""

import codecs
import os
import re
import selectors
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

_KEPT_CHARACTERS = 1 << 16
_LAST_LINES = 40
_HOLD_SECONDS = 5.0
_READS_AFTER_THE_END = 64
_TRACEBACK = re.compile(r"^.*Traceback \(most recent call last\)", re.MULTILINE)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_HIDE_CURSOR, _SHOW_CURSOR, _ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\r\x1b[2K"


class Relay:
    """One stream. The worker writes to `inlet`, which is a terminal if `echo` is one.

    A traceback is held back for a moment: it is often the result of another worker's failure,
    which must be shown first.
    """

    def __init__(self, log: TextIO, echo: TextIO | None) -> None:
        self._log, self._echo = log, echo
        self._terminal = echo.fileno() if echo and echo.isatty() else None
        self._outlet, self.inlet = os.pipe() if self._terminal is None else os.openpty()
        if self._terminal is not None:
            tty.setraw(self.inlet)
            self._follow_window()
        self._line = self._unshown = ""
        self._held_until: float | None = None
        self._hides_cursor = self._has_ended = False
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def finish(self, *, succeeded: bool) -> str:
        """Once the worker has ended. Returns the last lines that the user has not seen."""
        self._has_ended = True
        self._thread.join()
        if self._hides_cursor:
            self._show(_ERASE_LINE + _SHOW_CURSOR)
        if succeeded:
            self._release()
        return "\n".join(_plain(self._unshown).splitlines()[-_LAST_LINES:])

    def _carry(self) -> None:
        with suppress(OSError):  # how a terminal says that it has no writer left
            for text in codecs.iterdecode(self._chunks(), "utf-8", "replace"):
                self._record(text)
                self._pass_on(text)
        self._record("\n" if _plain(self._line) else "")
        os.close(self._outlet)

    def _chunks(self) -> Iterator[bytes]:
        """Up to the worker's end, and not the stream's: a daemon it left may keep that open."""
        reads_left = _READS_AFTER_THE_END
        with selectors.DefaultSelector() as selector:
            selector.register(self._outlet, selectors.EVENT_READ)
            while reads_left:
                if self._held_until and time.monotonic() > self._held_until:
                    self._release()
                had_ended = self._has_ended
                is_ready = selector.select(timeout=0.2)
                if chunk := os.read(self._outlet, 1 << 16) if is_ready else b"":
                    reads_left -= had_ended
                    yield chunk
                elif is_ready or had_ended:
                    return

    def _record(self, text: str) -> None:
        """Whole lines, without the frames of a progress bar that were drawn over."""
        lines, newline, rest = (self._line + text).rpartition("\n")
        self._line = rest[rest.rfind("\r", 0, -1) + 1 :]
        if len(self._line) > _KEPT_CHARACTERS:
            lines, newline, self._line = lines + newline + self._line, "", ""
        with suppress(OSError, ValueError):  # a full disk is for the worker to report
            self._log.write(_plain(lines + newline))
            self._log.flush()

    def _pass_on(self, text: str) -> None:
        if self._echo and not self._held_until:
            found = _TRACEBACK.search(text)
            shown = found.start() if found else len(text)
            self._show(text[:shown])
            text = text[shown:]
            self._held_until = time.monotonic() + _HOLD_SECONDS if found else None
        self._unshown += text
        if len(self._unshown) > _KEPT_CHARACTERS:
            self._release()
            self._unshown = self._unshown[-_KEPT_CHARACTERS:]

    def _release(self) -> None:
        if self._held_until:
            self._show(self._unshown)
            self._unshown, self._held_until = "", None

    def _show(self, text: str) -> None:
        assert self._echo
        if _HIDE_CURSOR in text or _SHOW_CURSOR in text:
            self._hides_cursor = text.rfind(_HIDE_CURSOR) > text.rfind(_SHOW_CURSOR)
        with suppress(OSError, ValueError):  # a lost terminal must not end a run
            self._echo.write(text)
            self._echo.flush()
        self._follow_window()

    def _follow_window(self) -> None:
        if self._terminal is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(self._terminal))


def _plain(text: str) -> str:
    lines = _ESCAPE.sub("", text).split("\n")
    return "\n".join(line.removesuffix("\r").rpartition("\r")[2] for line in lines)
