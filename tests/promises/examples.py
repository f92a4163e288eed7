"""The stored examples, and what is read from each. Paths are relative to their folder."""

from functools import partial
from pathlib import Path

import samples

import forerun
from forerun.data.corpus.contents import summarize_sources

_RUN = {"global_batch_size": 4, "device": "cpu", "stop_after_step": 2, "print_steps": 1}
_ENCODER = _RUN | {"max_seq_length": 16, "precision": "fp32", "dropout": 0}
_TRAIN = _ENCODER | {"data_dir": "store", "eval_files": "text.txt", "num_train_steps": 4}
_BERT = _TRAIN | {"bert_config_file": "config.json"}
_DLRM = _RUN | {"train_files": "clicks.csv", "eval_files": "clicks.csv", "num_train_steps": 4}
_DLRM |= {"embedding_dim": 2, "bottom_mlp": 2, "top_mlp": 2}
_LABELLED = {"model": "finished", "train_file": "labelled.csv", "eval_file": "labelled.csv"}
JOBS = {
    "finished": ("train", _BERT | {"stop_after_step": None, "max_minutes": 10}),
    "stopped": ("train", _TRAIN | {"bert_config_file": "modern.json", "sampled_words": 8}),
    "sharded": ("train", _BERT | {"nproc_per_node": 2, "sharding": "fsdp"}),
    "classifier": ("finetune", _ENCODER | _LABELLED | {"max_epochs": 1}),
    "dlrm": ("dlrm", _DLRM),
}
# This run is scored on held-out text, so it also pins how that text is chosen.
MIXED = _BERT | {"data_dir": "mixture", "eval_files": ()}
# The second is a branch of the first on another log, so its tables have grown.
_DCN = _RUN | {"embedding_dim": 2, "bottom_mlp": 2, "top_mlp": 2, "interaction": "dcn"}
_DCN |= {"cross_layers": 1, "pooling": "mean", "id_dropout": 0.5}
FIRST_DAY = _DCN | {"train_files": "day-1.csv", "num_train_steps": 2, "output_dir": "day-1"}
SECOND_DAY = _RUN | {"train_files": "day-2.csv", "resume_from": "day-1", "output_dir": "day-2"}
SECOND_DAY |= {"num_train_steps": 6, "stop_after_step": 4}


def _store():
    store = forerun.TokenStore("store")
    return [*store.tokens[:20].tolist(), *store.document_starts.tolist(), len(store.tokens)]


def _sources():
    """Each document's file, as its length, and the counts of what was left out."""
    store = forerun.TokenStore("mixture/inputs/notes")
    summary = summarize_sources(store)
    sizes = [Path(store.source_of(index)).stat().st_size for index in range(len(store))]
    left_out = [summary["skipped"]["lock"], summary["dropped"]["no_text"]]
    return [*sizes, *summary["tokens_by_source"].values(), *left_out]


def _mixed_run():
    summary = samples.call("train", MIXED, output_dir="mixed", stop_after_step=None)
    losses = [line["loss"] for line in samples.read_lines(Path("mixed", "metrics.jsonl"))]
    return [*losses, summary["masked_lm_loss/text"], summary["masked_lm_loss/notes"]]


def _loss(model):
    settings = forerun.EvalSettings(model=model, eval_files="text.txt", precision="fp32")
    return forerun.evaluate(settings)["masked_lm_loss"]


def _gone_on(name):
    """The losses of every step. The last rests on the stored state of the optimizer too."""
    command, flags = JOBS[name]
    summary = samples.call(command, flags, output_dir=name, stop_after_step=None, nproc_per_node=1)
    assert summary["finished"]
    lines = samples.read_lines(Path(name, "metrics.jsonl"))
    return [line["loss"] for line in lines]


def _clicks():
    settings = forerun.ScoreSettings(model="dlrm/checkpoints/step-2", input_files="clicks.csv")
    return forerun.score(settings)["probabilities"][:5].tolist()


def _grown_model():
    settings = forerun.ScoreSettings(model="day-2/checkpoints/step-4", input_files="day-2.csv")
    scored = forerun.score(settings)
    return [*scored["probabilities"][:5].tolist(), scored["auc"], scored["unseen_id_share"]]


def _grown_run():
    summary = samples.call("dlrm", SECOND_DAY, stop_after_step=None)
    losses = [line["loss"] for line in samples.read_lines(Path("day-2", "metrics.jsonl"))]
    return [*losses, summary["log_loss"]]


def _ranks_planned():
    flags = {"profile": "profile.json", "data_dir": "store", "nodes": [1, 2]}
    return sorted({plan.ranks for plan in forerun.plan(forerun.TrainPlanSettings(**flags))})


def _runs_reported():
    return len(forerun.report(forerun.ReportSettings(runs=list(JOBS)))["runs"])


STORE_FINDINGS = {"token store": _store, "sources": _sources, "mixed run": _mixed_run}
CLICK_FINDINGS = {"grown DLRM": _grown_model, "grown DLRM run": _grown_run}


def findings():
    return {
        **STORE_FINDINGS,
        **CLICK_FINDINGS,
        "model": partial(_loss, "finished/model"),
        "checkpoint": partial(_loss, "stopped/checkpoints/step-2"),
        "sharded checkpoint": partial(_loss, "sharded/checkpoints/step-2"),
        "DLRM checkpoint": _clicks,
        "profile": _ranks_planned,
        "report": _runs_reported,
        **{f"{name} run": partial(_gone_on, name) for name in JOBS},
    }
