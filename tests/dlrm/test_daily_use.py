"""A model's life after its first run: new days with new ids, an edited schema, and serving."""

import csv
import shutil
from datetime import UTC, datetime
from pathlib import Path

import clicks
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from ranks import results
from samples import call, read_lines

import forerun
from forerun import ScoreSettings, UserError
from forerun.data.clicks.cells import hash_of
from forerun.data.clicks.features import Features
from forerun.models.tensor_files import StoredTensors

SMALL = {"device": "cpu", "embedding_dim": 8, "bottom_mlp": 8, "top_mlp": 16}


def write_day(path, day, users, rows=1500):
    """An even user likes everything but the first item. The rows are not in time order."""
    random = np.random.default_rng(day)
    user, item = random.choice(users, rows), random.integers(0, 5, rows)
    columns = {
        "click": 1 * ((user % 2 == 0) & (item > 0)),
        "timestamp": 1_700_000_000 + 86_400 * day + random.permutation(rows) * 50,
        "user_id": user,
        "item": [f"i{each}" for each in item],
        "history": ["^".join(map(str, random.integers(0, 9, n))) for n in item],
        "price": random.random(rows).round(2),
        "image": random.normal(size=(rows, 2)).round(2).tolist(),
    }
    with path.open("w") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def score(model, path):
    return forerun.score(ScoreSettings(model=model, input_files=path))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    first = write_day(folder / "1.csv", 1, np.arange(20))
    second = write_day(folder / "2.csv", 2, np.arange(15, 45))
    summary = call("dlrm", SMALL, train_files=first, output_dir=folder / "run", pooling="mean")
    return first, second, folder / "run", summary


def test_the_latest_rows_are_evaluated_on(days, tmp_path):
    first, _, run, summary = days
    header, *lines = first.read_text().splitlines(True)
    lines.sort(key=lambda line: line.split(",")[1])
    (tmp_path / "latest.csv").write_text("".join([header, *lines[-150:]]))
    scored = score(run, tmp_path / "latest.csv")
    for key in ("auc", "user_auc", "log_loss", "calibration", "unseen_id_share"):
        assert summary[key] == pytest.approx(scored[key], abs=1e-5)
    page = (run / "report.html").read_text()
    assert all(each in page for each in ("AUC per user", "Predicted", "hour of timestamp"))


def test_a_new_day_teaches_its_new_users(days, tmp_path, caplog):
    _, second, run, _ = days
    share = np.mean([int(row["user_id"]) >= 20 for row in rows_of(second)])
    before = score(run, second)
    assert before["unseen_ids"]["user_id"] == share and f"{share:.1%} of user_id" in caplog.text
    summary = call("dlrm", {}, resume_from=run, train_files=second, output_dir=tmp_path / "next")
    assert "user_id grows to 46 rows: 25 new ids" in caplog.text
    assert (summary["new_ids"]["user_id"], summary["unseen_ids"]["user_id"]) == (share, 0)
    assert before["auc"] < 0.8 and summary["auc"] > 0.97

    job = {"resume_from": run, "train_files": second, "output_dir": tmp_path / "full"}
    assert call("dlrm", job, max_table_rows=31)["unseen_ids"]["user_id"] > 0.2
    assert "user_id is full" in caplog.text


def grow(rank, jobs):
    return [call("dlrm", job) for job in jobs]


def test_tables_grow_alike_on_any_ranks_and_keep_their_rows_and_state(days, tmp_path):
    _, second, run, first_summary = days
    job = {"resume_from": run, "train_files": second, "device": "cpu", "print_steps": 1}
    alone = call("dlrm", job, output_dir=tmp_path / "alone")
    job |= {"output_dir": tmp_path / "ranks"}
    stop = {"stop_after_step": first_summary["step"] + 3, "table_memory_gb": 1.3e-6}
    (stopped,), *_ = results(3, grow, [job | stop])
    index = Path(stopped["checkpoint"], "model.safetensors.index.json").read_text()
    assert index.count('"tables.0.weight[') > 1
    shutil.rmtree(tmp_path / "ranks" / "stores")
    resumed = call("dlrm", job)
    lines = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("alone", "ranks"))
    expected, found = ([line["loss"] for line in each] for each in lines)
    assert found == pytest.approx(expected, abs=1e-5)

    gone = np.array([hash_of(str(user)) for user in range(15)], np.uint32)
    kept = []
    for summary in (first_summary, alone, resumed):
        folder = Path(summary["checkpoint"])
        rows = Features.load(folder).indexes[0].rows_of(gone).tolist()
        weight = StoredTensors(folder / "model.safetensors")["tables.0.weight"][rows]
        state = StoredTensors(folder / "optimizer.safetensors")["tables.0.weight/sum"][rows]
        kept.append(torch.cat([weight, state[:, None]], dim=1))
    assert kept[0].all() and all(torch.equal(kept[0], each) for each in kept[1:])


def test_rare_ids_and_dropout_train_the_row_for_unseen_ones(tmp_path):
    lines = [f"{n % 2},u{n % 4}\n" for n in range(600)]
    job = SMALL | {"train_files": tmp_path / "log.csv", "held_out_share": 0, "max_epochs": 3}

    def trained(name, more_lines=(), **flags):
        (tmp_path / "log.csv").write_text("".join(["click,user\n", *lines, *more_lines]))
        summary = call("dlrm", job, output_dir=tmp_path / name, **flags)
        state = StoredTensors(Path(summary["checkpoint"], "optimizer.safetensors"))
        return state["tables.0.weight/sum"].tolist(), forerun.load_dlrm(summary["model"])

    sums, model = trained("rare", [f"1,once{n}\n" for n in range(200)], id_dropout=0)
    assert len(sums) == 5 and model.predict({"user": "new"}) > 0.9
    assert trained("dropout")[0][-1] > 0 and trained("neither", id_dropout=0)[0][-1] == 0


def test_a_model_of_the_first_release_serves_and_grows(tmp_path):
    stored = Path(__file__).parents[1] / "promises" / "stored" / "1"
    run, log = shutil.copytree(stored / "dlrm", tmp_path / "old"), stored / "clicks.csv"
    old = run / "checkpoints" / "step-2"
    assert forerun.load_dlrm(old).predict(rows_of(log)) == pytest.approx(
        score(old, log)["probabilities"], abs=1e-6
    )
    new = clicks.write_small_log(tmp_path / "new.csv", seed=5)
    job = {"resume_from": run, "train_files": new, "eval_files": log, "interaction": "dot"}
    grown = call("dlrm", job, output_dir=tmp_path / "next", num_train_steps=3, learning_rate=1e-9)
    assert Features.load(Path(grown["model"])).table_rows[0] > 80
    expected = score(old, log)["probabilities"]
    assert score(grown["model"], log)["probabilities"] == pytest.approx(expected, abs=1e-6)


def test_an_edited_schema_is_followed_and_never_overwritten(days, tmp_path, caplog):
    first, second, run, _ = days
    text = (run / "schema.yaml").read_text().replace('"price": dense', '"price": ignored')
    (folder := tmp_path / "run").mkdir()
    (schema := folder / "schema.yaml").write_text(text)
    job = SMALL | {"train_files": first, "output_dir": folder, "num_train_steps": 2}
    call("dlrm", job, schema=schema, stop_after_step=1)
    with pytest.raises(UserError, match=r"--schema: .* has other columns"):
        call("dlrm", job, schema=run / "schema.yaml")
    with pytest.raises(UserError, match="--time_column was auto and is now None"):
        call("dlrm", job, time_column=None)
    assert forerun.ClickEncoder(call("dlrm", job)["model"]).columns[:2] == ["image", "user_id"]
    assert schema.read_text() == text
    branch = {"resume_from": run, "train_files": second, "output_dir": tmp_path / "branch"}
    with pytest.raises(UserError, match="other features than the model of --resume_from"):
        call("dlrm", branch, schema=schema)
    (tmp_path / "branch" / "schema.yaml").write_text(text)
    call("dlrm", branch, max_epochs=0.01)
    assert (tmp_path / "branch/schema.yaml").read_text() == text and "been edited" in caplog.text


def test_score_has_metrics_for_the_rows_with_a_label(days, tmp_path, caplog):
    _, second, run, _ = days
    header, *lines = second.read_text().splitlines(True)
    (tmp_path / "gaps.csv").write_text("".join([header, lines[0][1:], *lines[1:]]))
    (tmp_path / "rest.csv").write_text("".join([header, *lines[1:]]))
    gaps, rest = score(run, tmp_path / "gaps.csv"), score(run, tmp_path / "rest.csv")
    assert (gaps["rows"], gaps["labelled_rows"]) == (1500, 1499)
    assert [gaps[key] for key in ("auc", "user_auc", "log_loss")] == pytest.approx(
        [rest[key] for key in ("auc", "user_auc", "log_loss")]
    )
    assert "1 of 1500 rows have no label" in caplog.text


def test_the_loader_gives_the_probabilities_of_score(days):
    _, second, run, _ = days
    model, expected = forerun.load_dlrm(run), score(run, second)["probabilities"]
    rows = rows_of(second)
    assert model.predict(rows) == pytest.approx(expected, abs=1e-6)
    for row, probability in zip(rows[:9], expected, strict=False):
        typed = {
            "timestamp": datetime.fromtimestamp(int(row["timestamp"]), UTC),
            "USER_ID": float(row["user_id"]),
            "item": row["item"],
            "history": list(map(int, row["history"].split("^"))) if row["history"] else None,
            "price": np.float32(row["price"]),
            "image": np.array(row["image"][1:-1].split(","), float),
        }
        assert model.predict(typed) == pytest.approx(probability, abs=1e-6)
    assert model.encode(typed | {"history": ["1^2"]})["ids_2"].shape == (1, 1)
    assert isinstance(model.module, torch.nn.Module) and model.predict([]).shape == (0,)
    with pytest.raises(UserError, match="row 1500: column 'price' holds 'low'"):
        model.predict([*rows[1:], rows[0] | {"price": "low"}])
    with pytest.raises(UserError, match="row 1 has no 'price'; give None"):
        model.predict({"user_id": 1})


@pytest.mark.parametrize("flags", [{}, {"interaction": "dcn", "ignored_columns": "price,image"}])
def test_so_does_onnxruntime(days, tmp_path, flags):
    onnxruntime = pytest.importorskip("onnxruntime")
    first, second, run, _ = days
    if flags:
        call("dlrm", SMALL | flags, train_files=first, output_dir=(run := tmp_path / "run"))
    settings = forerun.ExportSettings(checkpoint=run, dir=tmp_path / "served")
    with pytest.raises(UserError, match=r"is a DLRM, .* give --format onnx"):
        forerun.export(settings)
    served = forerun.export(settings.replace(format="onnx"))
    session = onnxruntime.InferenceSession(served / "model.onnx")
    encode, expected = forerun.ClickEncoder(served), score(run, second)["probabilities"]
    for count in (1, 1500):
        (found,) = session.run(None, encode(rows_of(second)[:count]))
        assert found == pytest.approx(expected[:count], abs=1e-5)


def test_a_vector_alone_is_learnt_from(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(1500, 4))
    table = {"label": vectors[:, 0] + vectors[:, 1] > 0, "v": vectors.tolist()}
    pq.write_table(pa.table(table), log := tmp_path / "log.parquet")
    summary = call("dlrm", {"device": "cpu"}, train_files=log, output_dir=tmp_path / "run")
    assert summary["auc"] > 0.98
    served = forerun.load_dlrm(summary["model"]).predict(pa.table(table).to_pylist())
    assert served == pytest.approx(score(summary["model"], log)["probabilities"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("dense-vector-column/clicks.parquet", {}, 0.98),
        ("integer-codes-dropped/clicks.csv", {"dense_columns": "None"}, 0.87),
    ],
)
def test_the_logs_that_the_first_release_misread(test_data, tmp_path, name, flags, least):
    log = test_data / "faults" / name
    assert call("dlrm", flags, train_files=log, output_dir=tmp_path / "run")["auc"] > least
