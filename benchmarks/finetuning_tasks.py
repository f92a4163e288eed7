"""Public tasks to fine-tune on, as files of one data folder."""

from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    train: str
    test: str
    metric: str
    tiny_score: float | None = None
    """What transformers gets from the tiny BERT in three epochs, at the better of 3e-4 and 1e-3."""
    problem: str = "classification"
    """`finetune` infers this, and transformers must be told."""


def _in(folder: str, train: str, test: str) -> tuple[str, str]:
    return f"{folder}/{train}", f"{folder}/{test}"


_TREC = _in("tasks/trec", "train_5500.label", "TREC_10.label")
_STSB = _in("tasks/stsb", "stsb-en-train.csv", "stsb-en-test.csv")
_WNUT = _in("tasks/wnut17", "wnut17train.conll", "emerging.dev.conll")
_EWT = _in("tasks/ud-ewt", "en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu")
_GOEMOTIONS = _in("tasks/goemotions", "train.tsv", "dev.tsv")
TASKS = {
    "trec": Task(*_TREC, "accuracy", 0.918),
    "trec-fine": Task(*_TREC, "accuracy"),
    "sst2": Task(*_in("corpus/sst2", "train.tsv", "dev.tsv"), "accuracy"),
    "snli": Task(*_in("tasks/snli-cad", "train.tsv", "test.tsv"), "accuracy"),
    "stsb": Task(*_STSB, "spearman", 0.743, "regression"),
    "goemotions": Task(*_GOEMOTIONS, "micro_f1", problem="multilabel"),
    "ncbi": Task(*_in("tasks/ncbi-disease", "train.tsv", "test.tsv"), "f1", 0.704, "tagging"),
    "wnut": Task(*_WNUT, "f1", 0.429, "tagging"),
    "pos": Task(*_EWT, "accuracy", problem="tagging"),
    "qa": Task(
        "tasks/squadshifts/new_wiki_v1.0.json", "tasks/xquad/xquad.en.json", "f1", problem="qa"
    ),
    # This trains on the documents alone, since the folder has no queries to train on.
    "cranfield": Task("tasks/cranfield", "tasks/cranfield", "ndcg_at_10", problem="embedding"),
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
