"""A preview of the schedules, for a terminal."""

from forerun.data.curriculum.preview import Preview
from forerun.reporting.tables import table

_COLUMNS = {
    "random_ltd": ("kept tokens", ",d"),
    "batch_size": ("examples", ",d"),
    "batch_tokens": ("tokens", ",d"),
    "learning_rate": ("learning rate", ".2e"),
    "rate_share": ("rate / peak", ".3f"),
    "compute_saved": ("compute saved", ".1%"),
}


def describe(preview: Preview) -> str:
    values = preview.columns()
    if "learning_rate" in values:
        del values["rate_share"]
    columns = [
        ("step", ",d", values["step"]),
        *((name, ",d", each) for name, each in values["curriculum"].items()),
        *((*heading, values[key]) for key, heading in _COLUMNS.items() if key in values),
    ]
    cells = [[title, *(format(value, form) for value in each)] for title, form, each in columns]
    lines = [table(list(zip(*cells, strict=True)), ">" * len(cells)), ""]
    lines.append(f"Compute saved over {preview.total_steps:,} steps: {preview.compute_saved:.1%}.")
    if preview.assumptions:
        lines.append(f"Assumed: {' '.join(preview.assumptions)}")
    return "\n".join(lines)
