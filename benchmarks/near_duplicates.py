"""What `--drop_near_duplicates` finds and costs.

Copies are planted by replacing, deleting and inserting words. Their similarity is the exact Jaccard
index of the lower-cased five-word shingles, computed here from Python sets.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from measuring import judge, machine, peak_private_memory

RANGES = ((0.95, 1.0), (0.9, 0.95), (0.85, 0.9), (0.75, 0.85), (0.6, 0.75), (0.3, 0.6))


def shingles(words):
    lowered = [word.lower() for word in words]
    return set(zip(*(lowered[start:] for start in range(5)), strict=False))


def copy_within(words, low, high, rng):
    """Edit the words until their similarity falls to a random point of the range, or give None."""
    original, copy, target = shingles(words), list(words), rng.uniform(low, high)
    while True:
        for _ in range(max(len(words) // 400, 1)):
            place = rng.randrange(len(copy))
            removed, added = rng.choice([(1, 1), (1, 0), (0, 1)])
            copy[place : place + removed] = rng.sample(words, added)
        edited = shingles(copy)
        if (similarity := len(original & edited) / len(original | edited)) < target:
            return copy if similarity >= low else None


def prepare(files, vocab_file, *flags):
    """Return the seconds, the peak private memory and the store's manifest."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "forerun", "prepare", "--quiet", "--data_dir", folder]
        command += ["--vocab_file", vocab_file, "--input_files", *map(str, files), *flags]
        started = time.perf_counter()
        peak = peak_private_memory(command)
        seconds = time.perf_counter() - started
        return seconds, peak, json.loads(Path(folder, "store.json").read_text())


def recall(documents, vocab_file, folder):
    """Each range of similarity has a file of copies, and each passage is copied at most once."""
    rng, words = random.Random(0), " ".join(documents).split()
    passages, start = [], 0
    while len(passages) < 4200 and start + 1000 < len(words):
        passages.append(words[start : (start := start + rng.randint(100, 1000))])
    groups = [passages]
    for index, (low, high) in enumerate(RANGES):
        copies = (copy_within(each, low, high, rng) for each in passages[index :: len(RANGES)])
        groups.append(list(filter(None, copies)))
    files = [folder / f"{index}.jsonl" for index in range(len(groups))]
    for path, group in zip(files, groups, strict=True):
        path.write_text("".join(json.dumps({"text": " ".join(each)}) + "\n" for each in group))
    reports = prepare(files, vocab_file, "--drop_near_duplicates")[2]["sources"]
    shares = [1 - each["documents"] / len(g) for each, g in zip(reports, groups, strict=True)]
    names = ["the originals", *(f"copies at {low} to {high}" for low, high in RANGES)]
    for name, group, share in zip(names, groups, shares, strict=True):
        print(f"  {name}: {share:.1%} of {len(group):,} dropped")
    return min(shares[1:4]) >= 0.95


def cost(name, path, vocab_file, rounds):
    flags = (), ("--drop_near_duplicates",)
    runs = [[prepare([path], vocab_file, *each)[0] for each in flags] for _ in range(rounds)]
    without, dropping = zip(*runs, strict=True)
    print(f"  {name}: {min(without):.1f} s without, {min(dropping):.1f} s with")
    return judge(f"time with the flag, {name}", dropping, without, at_most=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a sentence per line, with blank lines between documents")
    parser.add_argument("vocab_file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["recall", "cost"])
    arguments = parser.parse_args()
    vocab_file, rounds = arguments.vocab_file, arguments.rounds
    documents = Path(arguments.corpus).read_text().strip().split("\n\n")
    print(machine())
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.only in (None, "recall"):
            results.append(recall(documents, vocab_file, folder))
        if arguments.only in (None, "cost"):
            (lines := folder / "lines.txt").write_text("\n".join(documents))
            results.append(cost("long documents", arguments.corpus, vocab_file, rounds))
            results.append(cost("a sentence per document", lines, vocab_file, rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
