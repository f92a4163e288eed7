"""A live bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from forerun.console.messages import last_message_at

logger = logging.getLogger(__name__)

ShowProgress = Callable[[float, str], None]
"""The callback takes the fraction that is done, from 0 to 1, and a short status."""

_SECONDS_BETWEEN_LINES = 30.0  # of silence
_SECONDS_TO_ESTIMATE = 1.0
_LISTENER: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def progress(title: str) -> Iterator[ShowProgress]:
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        with _live_bar(title) as show:
            yield _estimating(show)
    else:
        yield _estimating(_plain_lines(title))


@contextmanager
def estimates_to(listener: Callable[[float], None]) -> Iterator[None]:
    """Within the block, work that shows its progress tells `listener` the seconds it has left."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def _estimating(show: ShowProgress) -> ShowProgress:
    if not (listener := _LISTENER.get()):
        return show
    first: tuple[float, float] | None = None  # Work that is resumed does not begin at 0.

    def show_and_estimate(done: float, status: str) -> None:
        nonlocal first
        first = first or (time.monotonic(), done)
        seconds, gained = time.monotonic() - first[0], done - first[1]
        if seconds >= _SECONDS_TO_ESTIMATE and gained > 0:
            listener((1 - done) * seconds / gained)
        show(done, status)

    return show_and_estimate


@contextmanager
def _live_bar(title: str) -> Iterator[ShowProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Column

    bar = Progress(
        TextColumn(title),
        BarColumn(bar_width=None, table_column=Column(ratio=1)),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
        expand=True,
        console=Console(stderr=True, soft_wrap=False),
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    )
    task = bar.add_task("", total=1.0)
    with bar:
        yield lambda done, status: bar.update(task, completed=done, description=status)


def _plain_lines(title: str) -> ShowProgress:
    last_line_at = time.monotonic()

    def show(done: float, status: str) -> None:
        nonlocal last_line_at
        if time.monotonic() - max(last_line_at, last_message_at()) >= _SECONDS_BETWEEN_LINES:
            last_line_at = time.monotonic()
            logger.info("%s %3.0f%%  %s", title, 100 * done, status)

    return show
