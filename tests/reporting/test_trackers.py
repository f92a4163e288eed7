"""`--report_to`, with the real clients offline. What they stored is read back."""

import json
import os
import struct
import sys

import psutil
import pytest
from ranks import results
from samples import read_lines, train

import forerun
from forerun.reporting.trackers import tracking
from forerun.training.run_folder import RunFolder


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",  # these three: it asks nothing about the machine
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **{f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tracking, "SECONDS_TO_FINISH", 300)


def in_tensorboard(folder, key):
    from tensorboardX.proto.event_pb2 import Event

    found = []
    for path in sorted((folder / "trackers" / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found += [
                (event.step, each.simple_value) for each in event.summary.value if each.tag == key
            ]
    return found


def wandb_records(folder):
    """Its files are LevelDB logs. These are shorter than one block, so no record is split."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("trackers/wandb/offline-run-*/*.wandb")):
        data = path.read_bytes()[7:]
        while data:
            size, kind = struct.unpack_from("<HB", data, 4)
            assert kind == 1
            yield Record.FromString(data[7 : 7 + size])
            data = data[7 + size :]


def in_wandb(folder, key):
    rows = [
        {
            each.key or each.nested_key[0]: json.loads(each.value_json)
            for each in record.history.item
        }
        for record in wandb_records(folder)
    ]
    return [(row["step"], row[key]) for row in rows if key in row]


def test_a_resumed_run_goes_on_in_the_same_run_of_each_tracker(job):
    from mlflow import MlflowClient

    folder, job = job["output_dir"], job | {"eval_steps": 4, "save_checkpoints_steps": 3}
    train(job, stop_after_step=3)
    job |= {"report_to": "tensorboard,wandb,mlflow"}
    train(job, stop_after_step=9)
    RunFolder(folder).checkpoint(9).rename(folder / "lost")  # as if killed before saving
    summary = train(job)

    mlflow = MlflowClient()
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("forerun").experiment_id])
    assert (run.info.status, run.data.params["num_train_steps"]) == ("FINISHED", "12")
    runs = [record.run for record in wandb_records(folder) if record.HasField("run")]
    assert len(runs) > 1 and len({each.run_id for each in runs}) == 1
    assert {each.key: each.value_json for each in runs[0].config.update}["seed"] == "123"

    def in_mlflow(_, key):
        history = mlflow.get_metric_history(run.info.run_id, key)
        return sorted((each.step, each.value) for each in history)

    for key, lines in (
        ("train/loss", read_lines(folder / "metrics.jsonl")),
        ("eval/masked_lm_loss", read_lines(folder / "evaluations.jsonl")),
        ("summary/masked_lm_accuracy", [summary]),
    ):
        expected = [(line["step"], pytest.approx(line[key.split("/")[1]])) for line in lines]
        for stored in (in_tensorboard, in_wandb, in_mlflow):
            assert stored(folder, key) == expected, (stored, key)


def test_one_of_two_ranks_logs(job):
    job |= {"report_to": "tensorboard", "num_train_steps": 6}
    results(2, lambda _: (setattr(tracking, "SECONDS_TO_FINISH", 50), train(job)))
    assert len(list(job["output_dir"].glob("trackers/tensorboard/*"))) == 1
    assert [step for step, _ in in_tensorboard(job["output_dir"], "train/loss")] == [3, 6]


def test_a_missing_extra_names_its_install_command(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(forerun.UserError, match=r"pip install '\.\[wandb\]'"):
        train(job, report_to="wandb")
    assert not (job["output_dir"] / "stores").exists()


@pytest.fixture
def broken_client(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "tensorboardX.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return install


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('no\\nserver')", "OSError: no server"),
        ("import os; os._exit(7)", "exit status 7"),
    ],
)
def test_a_client_that_fails_costs_a_warning(job, broken_client, caplog, source, cause):
    broken_client(source)
    assert train(job, report_to="tensorboard")["finished"]
    assert f"tensorboard failed, which does the run no harm: {cause}" in caplog.text


def test_a_client_that_hangs_is_left_behind(job, broken_client, caplog, monkeypatch):
    broken_client("import time; time.sleep(1000)")
    monkeypatch.setattr(tracking, "SECONDS_TO_FINISH", 0.1)
    before = set(psutil.Process().children())
    assert train(job, report_to="tensorboard")["finished"]
    assert "tensorboard has not taken everything yet" in caplog.text
    (left,) = set(psutil.Process().children()) - before
    left.kill()
    left.wait()
