"""The work that a run will have done by each step, without taking every step."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from forerun.data.curriculum.plan import Work

_STEPS_COUNTED = 1000
_SAMPLES_PER_RUN_SO_FAR = 100


def sampled_steps(last: int | None = None) -> Iterator[int]:
    """Each of the first thousand, and then ever fewer: each is a hundredth past the one before."""
    step = 0
    while last is None or step < last:
        step += 1 if step < _STEPS_COUNTED else step // _SAMPLES_PER_RUN_SO_FAR
        yield min(step, last or step)


class Forecast:
    """From the work of each of `sampled_steps`, which is read only as far as it is asked about."""

    def __init__(self, samples: Iterable[Work]) -> None:
        self._samples = zip(sampled_steps(), samples, strict=False)
        self._steps, self._totals = [0], [Work(0, 0, 0, 0, 0)]
        self._last_sample = self._totals[0]

    def total(self, steps: int) -> Work:
        while self._steps[-1] < max(steps, 1):
            self._extend()
        after = max(bisect_left(self._steps, steps), 1)
        first, last = self._steps[after - 1 : after + 1]
        share = (steps - first) / (last - first)
        pairs = zip(*self._totals[after - 1 : after + 1], strict=True)
        return Work(*(a + (b - a) * share for a, b in pairs))

    def _extend(self) -> None:
        step, sample = next(self._samples)
        skipped = step - self._steps[-1] - 1
        columns = zip(self._totals[-1], self._last_sample, sample, strict=True)
        self._totals.append(Work(*(total + b + skipped * (a + b) / 2 for total, a, b in columns)))
        self._steps.append(step)
        self._last_sample = sample
