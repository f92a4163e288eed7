import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from ranks import results
from safetensors.torch import load_file
from samples import SMALL_BERT, TOKENS, read_lines, same_weights, write_vocabulary

import forerun
from forerun.tasks.finetune.metrics import scores
from forerun.tasks.finetune.task import FinetuneTask

WORDS = [token for token in TOKENS if token.isalpha()][:6]


def finetune(settings, **changes):
    return forerun.finetune(forerun.FinetuneSettings(**settings | changes))


def make_job(
    folder, vocab_file, kind="bert", label=lambda count: "some" if count else "none", **changes
):
    """The label tells how often the second text has the first word."""
    rng = np.random.default_rng(0)
    for name, size in (("train", 200), ("eval", 41)):
        pairs = [
            [rng.choice(WORDS, rng.integers(1, 6)).tolist() for _ in "ab"] for _ in range(size)
        ]
        rows = [
            {
                "premise": " ".join(a),
                "hypothesis": " ".join(b),
                "label": label((a + b).count(WORDS[0])),
            }
            for a, b in pairs
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    shape = {key: value for key, value in SMALL_BERT.items() if key != "model_type"} | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape, **ids, pad_token_id=0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder / "encoder")
    return {
        "model": folder / "encoder",
        "vocab_file": vocab_file,
        "train_file": folder / "train.jsonl",
        "eval_file": folder / "eval.jsonl",
        "output_dir": folder / "run",
        "device": "cpu",
        "precision": "fp32",
        "max_seq_length": 16,
        "global_batch_size": 20,
    }


@pytest.mark.parametrize(
    ("kind", "segments"), [("bert", 2), ("bert", 1), ("roberta", 2), ("modernbert", 2)]
)
def test_it_learns_and_transformers_pipeline_gives_the_same_answers(
    tmp_path, vocab_file, kind, segments
):
    job = make_job(tmp_path, vocab_file, kind, type_vocab_size=segments)
    summary = finetune(job, max_epochs=10, learning_rate=3e-3)
    assert summary["accuracy"] > 0.9 > summary["majority_accuracy"]
    _, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        summary["model"], output_loading_info=True
    )
    assert not any(report.values())
    rows = [json.loads(line) for line in job["eval_file"].read_text().splitlines()]
    classify = transformers.pipeline("text-classification", summary["model"], top_k=None)
    answers = classify([{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows])
    chances = [
        next(each["score"] for each in answer if each["label"] == row["label"])
        for row, answer in zip(rows, answers, strict=True)
    ]
    assert -np.log(chances).mean() == pytest.approx(summary["loss"], abs=1e-4)


def test_a_regression_resumes_exactly_and_is_the_same_on_two_ranks(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file, label=lambda count: count / 2)
    unbroken = finetune(job, output_dir=tmp_path / "unbroken")
    assert not finetune(job, stop_after_step=7)["finished"]
    with pytest.raises(forerun.UserError, match="--seed was 123"):
        finetune(job, seed=1)
    assert finetune(job)["pearson"] == unbroken["pearson"] == finetune(job)["pearson"]
    assert same_weights(tmp_path / "run", tmp_path / "unbroken")

    alone = finetune(job, dropout=0, output_dir=tmp_path / "alone")
    for each in results(2, lambda rank: finetune(job, dropout=0, output_dir=tmp_path / "two")):
        assert each["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    other = finetune(job, dropout=0, output_dir=tmp_path / "random", random_weights=True)
    assert other["loss"] != alone["loss"]


def test_the_metrics_are_glues():
    outputs = torch.tensor([[0.0, 1], [0, 1], [1, 0], [0, 1], [1, 0]])
    found = scores(outputs, torch.tensor([1, 1, 1, 0, 0]))
    expected = {"accuracy": 0.6, "f1": 2 / 3, "matthews": 1 / 6, "majority_accuracy": 0.6}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    found = scores(torch.tensor([[1.0], [2], [2], [9]]), torch.tensor([1.0, 2, 3, 4]))
    assert found == pytest.approx({"pearson": 0.83812, "spearman": 0.94868, "loss": 6.5}, abs=1e-5)


def test_the_model_and_its_vocabulary_are_known_by_their_content(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file) | {"max_epochs": 0.2}
    first = finetune(job)
    assert finetune(job, model=shutil.copytree(job["model"], tmp_path / "moved")) == first
    make_job(tmp_path, vocab_file, initializer_range=0.1)
    with pytest.raises(forerun.UserError, match=r"encoder has changed.*choose a new --output_dir"):
        finetune(job)
    shutil.copy(vocab_file, job["model"])
    other = write_vocabulary(tmp_path / "other.txt", TOKENS[:5] + TOKENS[:4:-1])
    with pytest.raises(forerun.UserError, match="is not the vocabulary of"):
        finetune(job, vocab_file=other)


def test_a_run_keeps_the_defaults_that_it_began_with(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file)
    finetune(job, stop_after_step=2)
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    record["settings"]["max_epochs"] = 0.5
    path.write_text(json.dumps(record))
    assert finetune(job)["step"] == 5


def losses(run):
    return [line["loss"] for line in read_lines(run / "metrics.jsonl")]


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_how_a_step_is_computed_leaves_its_loss_alone(tmp_path, vocab_file, kind):
    job = make_job(tmp_path, vocab_file, kind)
    job |= {"dropout": 0, "max_epochs": 1, "print_steps": 1, "learning_rate": 1e-3}
    plain = finetune(job)
    lean = {"micro_batch_size": 3, "gradient_checkpointing": True}
    finetune(job, output_dir=tmp_path / "lean", **lean)
    sharded = job | lean | {"output_dir": tmp_path / "sharded", "sharding": "fsdp"}
    results(2, lambda rank: finetune(sharded, stop_after_step=4))
    for summary in results(3, lambda rank: finetune(sharded)):
        assert summary["loss"] == pytest.approx(plain["loss"], abs=1e-4)
    for name in ("lean", "sharded"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "run"), abs=1e-4)
    _, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "sharded/model", output_loading_info=True
    )
    assert not any(report.values())


def test_the_flags_for_memory_and_speed_reach_the_model(tmp_path, vocab_file, monkeypatch):
    seen, compiled, loss = [], [], FinetuneTask.loss

    def spy(task, micro_batch, seed):
        seen.append((len(micro_batch.targets.labels), task.model.encoder.recompute_activations))
        return loss(task, micro_batch, seed)

    monkeypatch.setattr(FinetuneTask, "loss", spy)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled.append(module))
    monkeypatch.setattr("forerun.training.hardware.why_not_compile", lambda device: None)
    flags = {"micro_batch_size": 5, "gradient_checkpointing": True, "compile": True}
    finetune(make_job(tmp_path, vocab_file), stop_after_step=1, **flags)
    sizes, recomputed = zip(*seen, strict=True)
    assert (len(sizes), sum(sizes), set(recomputed)) == (4, 20, {True})
    assert len(compiled) == SMALL_BERT["num_hidden_layers"]


def test_weight_decay_shrinks_the_matrices(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file) | {"max_epochs": 1, "learning_rate": 1e-3}
    norms = []
    for decay in (0, 50):
        model = finetune(job, weight_decay=decay, output_dir=tmp_path / str(decay))["model"]
        norms.append(load_file(f"{model}/model.safetensors")["classifier.weight"].norm())
    assert norms[1] < 0.9 * norms[0]


@pytest.mark.usefixtures("instant_start")
def test_a_time_limit_ends_the_run_with_the_learning_rate_decayed(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file) | {"print_steps": 1, "learning_rate": 1e-3}
    summary = finetune(job, max_epochs=1e5, max_minutes=0.03)
    rates = [line["learning_rate"] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    assert summary["finished"] and summary["step"] < 1e5 and rates[-1] < max(rates) / 2
    assert finetune(job, max_epochs=1, max_minutes=60, output_dir=tmp_path / "short")["step"] == 10


def test_resume_from_needs_nothing_else_and_can_extend_or_change_the_data(tmp_path, vocab_file):
    job = make_job(tmp_path, vocab_file) | {"learning_rate": 3e-3, "save_checkpoints_steps": 5}
    finetune(job, output_dir=tmp_path / "unbroken")
    finetune(job, stop_after_step=7)
    shutil.rmtree(job["model"])
    branch = {"resume_from": tmp_path / "run", "device": "cpu", "precision": "fp32"}
    finetune(branch, output_dir=tmp_path / "branch", stop_after_step=12)
    (tmp_path / "branch/checkpoints/step-12/config.json").write_text("{")
    finetune(branch, output_dir=tmp_path / "branch")
    assert same_weights(tmp_path / "branch", tmp_path / "unbroken")

    branch |= {"resume_from": tmp_path / "branch", "print_steps": 1}
    with pytest.raises(forerun.UserError, match="the run is at its end"):
        finetune(branch, output_dir=tmp_path / "longer")
    assert finetune(branch, output_dir=tmp_path / "longer", max_epochs=7)["step"] == 70
    rates = [line["learning_rate"] for line in read_lines(tmp_path / "longer/metrics.jsonl")]
    assert rates[0] < rates[1] > rates[-1] and max(rates) == pytest.approx(3e-3, rel=0.1)

    rows = [row for row in job["train_file"].read_text().splitlines() if '"some"' in row]
    (tmp_path / "new.jsonl").write_text("\n".join(rows[:40]))
    summary = finetune(branch, output_dir=tmp_path / "new", train_file=tmp_path / "new.jsonl")
    config = json.loads((tmp_path / "new/model/config.json").read_text())
    assert (summary["step"], config["label2id"]) == (36, {"none": 0, "some": 1})
    rates = [line["learning_rate"] for line in read_lines(tmp_path / "new/metrics.jsonl")]
    assert max(rates) == pytest.approx(3e-3, rel=0.1)
    shutil.copy(tmp_path / "new.jsonl", job["train_file"])
    with pytest.raises(forerun.UserError, match="is not the file that the run to go on from"):
        finetune(branch, output_dir=tmp_path / "changed", max_epochs=7)
    with pytest.raises(forerun.UserError, match="--problem cannot change with --resume_from"):
        finetune(branch, output_dir=tmp_path / "other", problem="regression")
