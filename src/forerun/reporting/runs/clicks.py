"""The tables that only a DLRM's page has: how well it is calibrated, and how many ids are new."""

from collections.abc import Iterator, Sequence

from forerun.reporting.pages.parts import Table
from forerun.reporting.runs.data import RunData

_ID_SHARES = {
    "shared_ids": "On the shared row, in the logs",
    "new_ids": "On rows that this run added",
    "unseen_ids": "Unseen, in the evaluation",
}
_MAX_TABLES = 50


def calibration_tables(runs: Sequence[RunData]) -> Iterator[Table]:
    header = "Probability", "Rows", "Predicted", "Observed"
    for run in filter(lambda run: run.calibration_bins and run.evaluations, runs):
        rows = []
        for each in run.calibration_bins:
            low, high, count, *rates = (
                each.get(key, 0) for key in ("from", "to", "rows", "predicted", "observed")
            )
            span = f"{100 * low:g}% to {100 * high:g}%"
            rows.append([span, f"{count:,}", *(f"{rate:.2%}" for rate in rates)])
        last = run.evaluations[-1]
        note = f"The click rates of the evaluation at step {last['step']:,}."
        if "calibration" in last:
            note += f" In all, the model predicts {last['calibration']:.3f} times the clicks seen."
        yield Table(run.name if len(runs) > 1 else "", header, rows, "<>", note)


def id_tables(runs: Sequence[RunData]) -> Iterator[Table]:
    note = "Shares of each column's ids. Rare and unseen ids share one row of their table."
    for run in runs:
        shares: dict[str, dict[str, float]] = {}
        for key, share in run.summary.items():
            kind, _, column = key.partition(".")
            if kind in _ID_SHARES and share:
                shares.setdefault(column, {})[kind] = share
        kinds = [kind for kind in _ID_SHARES if any(kind in each for each in shares.values())]
        columns = sorted(shares, key=lambda name: -max(shares[name].values()))[:_MAX_TABLES]
        rows = [[name, *(f"{shares[name].get(kind, 0):.1%}" for kind in kinds)] for name in columns]
        if rows:
            header = ["Column", *map(_ID_SHARES.__getitem__, kinds)]
            yield Table(run.name if len(runs) > 1 else "", header, rows, "<>", note)
