"""Train a small BERT on the English that is already on this machine, and fill in some masks.

The text is the documentation in the docstrings of Python and of the installed packages.
"""

import argparse
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import forerun

PROMPTS = [
    "This function returns the number [MASK] elements in the list.",
    "If the file does not [MASK], an error is raised.",
    "The input must [MASK] a positive integer.",
    "Return True if the object is empty, and [MASK] otherwise.",
    "See the documentation for more [MASK].",
]
SHORTEST_DOCUMENT = 200
TRIPLE_QUOTED = re.compile(r'"""(.*?)"""', re.DOTALL)
PLAIN_WORD = re.compile(r"[A-Za-z][a-z']*[,.;:]?")


def prose_in(source: str) -> Iterator[str]:
    """The paragraphs of docstrings that are sentences, and not code or tables."""
    for docstring in TRIPLE_QUOTED.findall(source):
        for paragraph in re.split(r"\n\s*\n", docstring):
            words = paragraph.replace("`", "").split()
            plain = sum(bool(PLAIN_WORD.fullmatch(word)) for word in words)
            if len(words) >= 6 and plain >= 0.85 * len(words) and words[-1].endswith("."):
                yield " ".join(words)


def gather(corpus: Path) -> None:
    """A document for each module, without the paragraphs that packages repeat everywhere."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    seen: set[str] = set()
    lines = []
    for path in sorted({path for root in roots for path in root.rglob("*.py")}):
        fresh = [
            p for p in dict.fromkeys(prose_in(path.read_text("utf-8", "replace"))) if p not in seen
        ]
        seen.update(fresh)
        if len(text := "\n".join(fresh)) >= SHORTEST_DOCUMENT:
            lines.append(json.dumps({"text": text}) + "\n")
    corpus.parent.mkdir(parents=True, exist_ok=True)
    partial = corpus.with_suffix(".partial")
    partial.write_text("".join(lines))
    partial.replace(corpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/demo"))
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args()

    corpus = arguments.folder / "docstrings.jsonl"
    if not corpus.exists():
        print("Gathering English from the docstrings of Python and its packages.", flush=True)
        gather(corpus)
    settings = forerun.TrainSettings(
        input_files=corpus,
        output_dir=arguments.folder / "run",
        vocab_size=4096,
        max_minutes=arguments.minutes,
    )
    summary = forerun.train(settings)
    print(
        f"\nLoss on held-out text: {summary['masked_lm_loss']:.2f}, against "
        f"{summary['unigram_loss']:.2f} for guessing by frequency.\n"
    )

    import transformers

    transformers.logging.disable_progress_bar()
    fill_mask = transformers.pipeline("fill-mask", summary["model"], top_k=3)
    for prompt in PROMPTS:
        guesses = (f"{each['token_str']} {each['score']:.0%}" for each in fill_mask(prompt))
        print(f"{prompt}\n    {', '.join(guesses)}")
    print(f"\nThe model is in {summary['model']}")


if __name__ == "__main__":
    try:
        main()
    except (forerun.UserError, KeyboardInterrupt) as error:
        raise SystemExit(str(error)) from None
