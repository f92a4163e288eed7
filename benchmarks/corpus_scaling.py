"""How the time and memory of `prepare` grow with ten times the corpus: in one file, in one file
with `--drop_near_duplicates`, and in a folder of small files."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import judge, machine
from near_duplicates import prepare

FOLDER_CHARACTERS, FILE_CHARACTERS = 8_000_000, 4000


def marked(text, copy):
    """Each copy has other marks among its words, so that it is no near-duplicate."""
    return text.replace("e ", f"e{copy} ")


def write_file(path, text, copies):
    with path.open("w") as file:
        file.writelines(marked(text, copy) for copy in range(copies))
    return path


def write_folder(path, text, copies):
    for copy in range(copies):
        (folder := path / str(copy)).mkdir(parents=True)
        for start in range(0, min(len(text), FOLDER_CHARACTERS), FILE_CHARACTERS):
            (folder / f"{start}.md").write_text(marked(text[start : start + FILE_CHARACTERS], copy))
    return path


CASES = {
    "file": (write_file, ()),
    "near_duplicates": (write_file, ("--drop_near_duplicates",)),
    "folder": (write_folder, ()),
}


def tenfold(case, text, vocab_file, rounds):
    write, flags = CASES[case]
    with tempfile.TemporaryDirectory() as scratch:
        paths = [write(Path(scratch, f"{copies}.txt"), text, copies) for copies in (1, 10)]
        runs = [[prepare([path], vocab_file, *flags)[:2] for path in paths] for _ in range(rounds)]
    (seconds, peaks), (large_seconds, large_peaks) = (
        zip(*side, strict=True) for side in zip(*runs, strict=True)
    )
    print(f"  {case}: {min(seconds):.1f} s, then {min(large_seconds):.1f} s")
    print(f"  peak private memory: {max(peaks) / 1e6:.0f} MB, then {max(large_peaks) / 1e6:.0f} MB")
    met = judge(f"{case}, time", large_seconds, seconds, at_most=11)
    return judge(f"{case}, memory", large_peaks, peaks, at_most=1.3) and met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a sentence per line, with blank lines between documents")
    parser.add_argument("vocab_file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    text = Path(arguments.corpus).read_text().strip() + "\n\n"
    print(machine())
    met = [tenfold(case, text, arguments.vocab_file, arguments.rounds) for case in arguments.only]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
