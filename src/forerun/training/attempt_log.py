"""Each time that a run was started, and how that ended: `attempts.json`."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json
from forerun.settings.values import convert
from forerun.training.logs import Figures, last_step, numbers_in
from forerun.training.run_folder import FORMAT_VERSION, RunFolder
from forerun.training.state import TrainingState

logger = logging.getLogger(__name__)

AttemptStatus = Literal["finished", "stopped", "interrupted", "failed"]
_LIMIT_CHARACTERS = 1 << 25


@dataclass(kw_only=True)
class Attempt:
    started_at: str
    step: int
    tokens: int
    seconds: float
    """This, `step` and `tokens` are the totals that the attempt started from."""
    ranks: int
    launcher_restarts: int = 0
    """How often this job's launcher had started its workers again."""
    ending: AttemptStatus | None = None
    """This is None while the attempt runs, and stays so if it is killed."""
    cause: str | None = None
    last_step: int | None = None
    """If the attempt was killed, this is the last step that it logged."""
    figures: Figures = field(default_factory=dict)
    """The totals at its end, with `phase_seconds.*`, `predicted.*` and `measured.*`."""


def read_attempts(run: RunFolder) -> list[Attempt]:
    path = run.attempts_file
    if not path.is_file():
        return []
    content = read_versioned_json(path, FORMAT_VERSION, limit=_LIMIT_CHARACTERS)
    plain = [each for each in fields(Attempt) if each.name != "figures"]
    try:
        return [
            Attempt(
                **{each.name: convert(stored[each.name], each.type) for each in plain},
                figures=numbers_in(stored["figures"]),
            )
            for stored in content["attempts"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"is damaged ({type(error).__name__}: {error}); delete it", path) from None


class AttemptLog:
    """Adds this attempt to the file. It must be made before the logs are rewound, since they tell
    how far a killed attempt came."""

    def __init__(self, run: RunFolder, state: TrainingState, ranks: int) -> None:
        self._run, self._state = run, state
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._current = Attempt(
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            step=state.step,
            tokens=state.tokens,
            seconds=round(state.seconds, 3),
            ranks=ranks,
            launcher_restarts=int(restarts) if restarts.isdecimal() else 0,
        )
        self._earlier: list[Attempt] = []
        with best_effort(run.attempts_file):
            self._earlier = read_attempts(run) if run.writes else []
            if self._earlier and self._earlier[-1].ending is None:
                self._earlier[-1].last_step = max(last_step(run.metrics_file), state.step)
            self._write()

    def close(self, status: AttemptStatus, cause: str | None, monitored: Mapping[str, Any]) -> None:
        state, current = self._state, self._current
        current.ending, current.cause, current.last_step = status, cause, state.step
        totals = {"tokens": state.tokens, "seconds": state.seconds}
        current.figures = numbers_in({**totals, "phase_seconds": state.phase_seconds, **monitored})
        with best_effort(self._run.attempts_file):
            self._write()

    def _write(self) -> None:
        if self._run.writes:
            attempts = [asdict(attempt) for attempt in (*self._earlier, self._current)]
            write_json(
                self._run.attempts_file, {"format_version": FORMAT_VERSION, "attempts": attempts}
            )


@contextmanager
def best_effort(path: Path) -> Iterator[None]:
    """Turn a failure to write this file into a warning, since it is not worth losing a run for."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        logger.warning("%s was not written, which does the run no harm: %s", path.name, cause)
