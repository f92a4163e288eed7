import json
import sys

from forerun.settings.commands import InspectSettings

SETTINGS = InspectSettings


def _bytes_as_text(value: bytes) -> str:
    return value.decode(errors="backslashreplace")


def run(settings: InspectSettings, as_json: bool) -> None:
    """A JSON line for each record, or with `--json` one array of them."""
    from forerun.commands.inspect import inspect

    lines = (
        json.dumps(record, ensure_ascii=False, default=_bytes_as_text)
        for record in inspect(settings)
    )
    if not as_json:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        return
    sys.stdout.write("[" + next(lines, ""))
    sys.stdout.writelines(f",\n{line}" for line in lines)
    sys.stdout.write("]\n")
