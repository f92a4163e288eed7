"""Fuzz forerun's parsers with atheris: `python fuzz/run.py [TARGET…] [-libFuzzer=option…]`.

An input's first byte picks its target, so one run serves them all and spends its time where it
finds new paths. The corpus grows in build/fuzz from run to run. Each kind of failure is saved
there as a finding, and the run goes on; `make fuzz` fails if there was any.
"""

import logging
import sys
import traceback
from pathlib import Path

import atheris
from mutation import mutate

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

COMPILED_BY_NUMBA = [f"forerun.batching.{name}" for name in ("keys", "ragged", "stop_words")]

with atheris.instrument_imports(include=["forerun"], exclude=COMPILED_BY_NUMBA):
    from targets import TARGETS

    from forerun.files.errors import UserError

OUTPUT = ROOT / "build" / "fuzz"
DEFAULTS = ["-max_total_time=1800", "-timeout=30", "-rss_limit_mb=2048", "-max_len=32768"]


def main() -> None:
    options = [word for word in sys.argv[1:] if word.startswith("-")]
    names = [word for word in sys.argv[1:] if word not in options]
    corpus = OUTPUT / ("-".join(names) or "all")
    corpus.mkdir(parents=True, exist_ok=True)
    names = names or list(TARGETS)
    logging.disable(logging.WARNING)
    (scratch := OUTPUT / f"scratch-{corpus.name}").mkdir(exist_ok=True)
    for index, name in enumerate(names):
        TARGETS[name].run(TARGETS[name].seed, scratch / name)  # a seed must be a sound file
        (corpus / f"seed-{name}").write_bytes(bytes([index]) + TARGETS[name].seed)

    def run_one(data: bytes) -> None:
        name = names[data[0] % len(names) if data else 0]
        try:
            TARGETS[name].run(data[1:], scratch / name)
        except UserError:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            finding = OUTPUT / f"finding-{name}-{Path(place.filename).stem}-{place.lineno}"
            if not finding.exists():
                finding.write_bytes(data[1:])
                print(f"{finding}:\n{traceback.format_exc()}", file=sys.stderr)

    arguments = [*DEFAULTS, f"-artifact_prefix={OUTPUT}/finding-", *options, str(corpus)]
    atheris.Setup([sys.argv[0], *arguments], run_one, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
