"""Each time that a run was started, and how that ended: `attempts.json`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.structured import read_versioned_json
from forerun.settings.values import convert
from forerun.training.logs import Figures, numbers_in
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

Ending = Literal["finished", "stopped", "interrupted", "failed"]
_LIMIT_CHARACTERS = 1 << 25


@dataclass(kw_only=True)
class Attempt:
    started_at: str
    step: int
    tokens: int
    seconds: float
    """With `step` and `tokens`, the totals that it started from."""
    ranks: int
    launcher_restarts: int = 0
    """How often this job's launcher had started its workers again."""
    ending: Ending | None = None
    """None while it runs, and for ever if it was killed."""
    cause: str | None = None
    last_step: int | None = None
    """Of one that was killed, the last that it logged."""
    figures: Figures = field(default_factory=dict)
    """At its end: the totals, `phase_seconds.*`, `predicted.*` and `measured.*`."""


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


def write_attempts(run: RunFolder, attempts: Sequence[Attempt]) -> None:
    content = {"format_version": FORMAT_VERSION, "attempts": list(map(asdict, attempts))}
    write_json(run.attempts_file, content)
