"""Public tasks to fine-tune on, as files of one data folder."""

from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    train: str
    test: str
    metric: str
    tiny_score: float | None = None
    """What transformers gets from the tiny BERT in three epochs, at the better of 3e-4 and 1e-3."""


TASKS = {
    "trec": Task("tasks/trec/train_5500.label", "tasks/trec/TREC_10.label", "accuracy", 0.918),
    "trec-fine": Task("tasks/trec/train_5500.label", "tasks/trec/TREC_10.label", "accuracy"),
    "sst2": Task("corpus/sst2/train.tsv", "corpus/sst2/dev.tsv", "accuracy"),
    "snli": Task("tasks/snli-cad/train.tsv", "tasks/snli-cad/test.tsv", "accuracy"),
    "stsb": Task("tasks/stsb/stsb-en-train.csv", "tasks/stsb/stsb-en-test.csv", "spearman", 0.743),
    "goemotions": Task("tasks/goemotions/train.tsv", "tasks/goemotions/dev.tsv", "micro_f1"),
    "ncbi": Task("tasks/ncbi-disease/train.tsv", "tasks/ncbi-disease/test.tsv", "f1", 0.704),
    "wnut": Task("tasks/wnut17/wnut17train.conll", "tasks/wnut17/emerging.dev.conll", "f1", 0.429),
    "pos": Task(
        "tasks/ud-ewt/en_ewt-ud-dev.conllu", "tasks/ud-ewt/en_ewt-ud-test.conllu", "accuracy"
    ),
    "qa": Task("tasks/squadshifts/new_wiki_v1.0.json", "tasks/xquad/xquad.en.json", "f1"),
    # This trains on the documents alone, since the folder has no queries to train on.
    "cranfield": Task("tasks/cranfield", "tasks/cranfield", "ndcg_at_10"),
}


def files_of(name: str, data: Path, scratch: Path) -> dict[str, Path]:
    """Return `train_file` and `eval_file`. Only TREC's are rewritten, as a table in `scratch`."""
    task = TASKS[name]
    files = {"train_file": data / task.train, "eval_file": data / task.test}
    if not name.startswith("trec"):
        return files
    scratch.mkdir(parents=True, exist_ok=True)
    for flag, path in files.items():
        rows = ["label\ttext"]
        for line in path.read_text("latin-1").splitlines():
            label, text = line.split(" ", 1)
            rows.append(f"{label if name == 'trec-fine' else label.split(':')[0]}\t{text}")
        files[flag] = scratch / f"{name}-{flag}.tsv"
        files[flag].write_text("\n".join(rows) + "\n", "utf-8")
    return files
