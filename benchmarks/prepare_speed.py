"""`forerun prepare` against `datasets.map` with a fast tokenizer, and on ten times the corpus.

forerun is timed as a whole process. For the peer only the `map` call is timed: not its imports,
nor reading the text into Arrow. The first round finds the peer's fastest settings, and the others
run only those.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import judge, machine, peak_private_memory, print_rates


def run_forerun(corpus, vocab_file, watch=subprocess.check_call):
    """Return the seconds, and what `watch` found. Watching the memory takes processor time, so the
    race with the peer does without."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "--input_files", corpus, "--vocab_file", vocab_file, "--data_dir", folder
        started = time.perf_counter()
        found = watch([sys.executable, "-m", "forerun", "prepare", "--quiet", *flags])
        return time.perf_counter() - started, found


def run_peer(corpus, vocab_file, unit, processes):
    command = [sys.executable, __file__, corpus, vocab_file, "--peer", unit, str(processes)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def peer(corpus, vocab_file, unit, processes):
    import datasets
    import transformers

    if vocab_file.endswith(".txt"):
        entries = Path(vocab_file).read_text().rstrip("\n").split("\n")
        tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(entries)})
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(vocab_file)
    only_ids = dict.fromkeys(
        ("add_special_tokens", "return_attention_mask", "return_token_type_ids"), False
    )
    with tempfile.TemporaryDirectory() as cache:
        text = datasets.Dataset.from_text(corpus, sample_by=unit, cache_dir=cache)
        started = time.perf_counter()
        text.map(
            lambda rows: tokenizer(rows["text"], **only_ids),
            batched=True,
            batch_size=1000 if unit == "line" else 32,
            num_proc=int(processes) or None,  # with none, the tokenizer's own threads
            remove_columns=["text"],
        )
        print(time.perf_counter() - started)


def compare_with_peer(corpus, vocab_file, rounds):
    kilobytes = Path(corpus).stat().st_size / 1000
    peers = {
        f"datasets by {unit}, num_proc {processes}": (unit, processes)
        for unit in ("line", "paragraph")
        for processes in (0, os.cpu_count())
    }
    measured = {name: [] for name in ("forerun", *peers)}
    for _ in range(rounds):
        measured["forerun"].append(kilobytes / run_forerun(corpus, vocab_file)[0])
        for name, settings in peers.items():
            measured[name].append(kilobytes / run_peer(corpus, vocab_file, *settings))
        best = max(peers, key=lambda name: measured[name][0])
        peers = {best: peers[best]}
    print_rates(measured, "kB/s")
    target = 5 if vocab_file.endswith(".txt") else 2
    return judge("times datasets.map", measured["forerun"], measured[best], at_least=target)


def compare_with_tenfold(corpus, vocab_file, rounds):
    documents = Path(corpus).read_text().strip().split("\n\n")
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as larger:
        for copy in range(10):  # marked, so that they are no duplicates
            larger.writelines(f"Copy {copy}.\n{document}\n\n" for document in documents)
        larger.flush()
        runs = [
            [run_forerun(path, vocab_file, peak_private_memory) for path in (corpus, larger.name)]
            for _ in range(rounds)
        ]
    (seconds, peaks), (large_seconds, large_peaks) = (
        zip(*side, strict=True) for side in zip(*runs, strict=True)
    )
    print(f"  peak private memory: {max(peaks) / 1e6:.0f} MB, then {max(large_peaks) / 1e6:.0f} MB")
    met = judge("ten times the corpus, time", large_seconds, seconds, at_most=11)
    return judge("ten times the corpus, memory", large_peaks, peaks, at_most=1.3) and met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a sentence per line, with blank lines between documents")
    parser.add_argument("vocab_file", help="BERT's vocab.txt, or a model's folder")
    parser.add_argument("--only", choices=["tenfold", "peer"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    inputs = arguments.corpus, arguments.vocab_file
    if arguments.peer:
        return peer(*inputs, *arguments.peer)
    print(machine())
    comparisons = {"tenfold": compare_with_tenfold, "peer": compare_with_peer}
    chosen = [arguments.only] if arguments.only else comparisons
    results = [comparisons[name](*inputs, arguments.rounds) for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
