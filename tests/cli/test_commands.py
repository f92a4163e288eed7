import json
import subprocess
import sys

import pytest
from samples import call, contents, run

import forerun
from forerun.cli.commands import COMMANDS
from forerun.cli.main import main


def test_each_command_prints_one_json_value(job, material, tmp_path, capsys):
    def result(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    prepared = result("prepare", "--input_files", job["input_files"], "--data_dir", tmp_path / "d")
    assert (prepared["documents"], prepared["unk_share"]) == (120, 0)
    assert len(result("inspect", tmp_path / "d", "--limit", 3)) == 3
    assert result("train", *(f"--{name}={value}" for name, value in job.items()))["step"] == 12
    assert result("export", job["output_dir"], tmp_path / "m") == {"model": str(tmp_path / "m")}
    scores = result("eval", tmp_path / "m", "--eval_files", material / "eval.txt")
    assert scores.keys() == {"masked_lm_loss", "masked_lm_accuracy"}


def test_inspect_prints_a_line_for_each_document(store, capsys):
    assert main(["inspect", "--text", str(store.folder)]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["input_ids"] for line in lines] == contents(store)
    assert all(each.startswith("the ") and each.endswith(".") for each in lines[0]["sentences"])


def test_bad_input_is_one_line_and_a_failure(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text"\n')
    result = run("train", {"input_files": tmp_path / "a.jsonl", "output_dir": tmp_path / "run"})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path}/a.jsonl:2: broken JSON")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("words", [["trian"], ["train"], ["train", "--bogus"], ["eval", "model"]])
def test_a_wrong_command_line_exits_with_2(words, capsys):
    assert main(words) == 2
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name, capsys):
    assert main([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: forerun {name}")


def test_help_and_prepare_do_not_import_torch(material, tmp_path):
    script = (
        "import sys; from forerun.cli.main import main; main(['train', '--help']); "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    flags = "prepare", "--input_files", material / "train.txt", "--data_dir", tmp_path
    assert (
        subprocess.run([sys.executable, "-c", script, *flags], capture_output=True).returncode == 0
    )


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(forerun, name).__doc__ for name in forerun.__all__)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --qiuet", "did you mean quiet"),
        ("train --config a.toml --config b.toml", "--config is given twice"),
        ("eval model --eval_files ,", "--eval_files is required"),
        ("launch --device_ids 0 dlrm --train_files a --output_dir b --device_ids 1", "differs"),
        ("profile --output p --hardware a100 --max_restarts 1", "--max_restarts is for measuring"),
    ],
)
def test_a_slip_is_named(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_none_is_a_value_where_it_can_be_one():
    shape = {"layers": 2, "hidden_size": 8, "attention_heads": 2, "global_batch_size": 1}
    assert forerun.GptPlanSettings(profile="a100", **shape, recompute="none").recompute == "none"
    logs = {"train_files": "a", "output_dir": "b"}
    found = [forerun.DlrmSettings(**logs, dense_columns=each) for each in ("none", "auto", None)]
    assert [each.dense_columns for each in found] == [(), None, None]


def test_turning_evaluation_off_leaves_training_on():
    settings = forerun.TrainSettings(input_files="a", do_eval=False)
    assert (settings.do_train, settings.do_eval) == (True, False)


def test_every_command_that_trains_tells_of_idle_flags(any_job, caplog):
    name, job = any_job
    call(name, job, throttle_secs=5, stop_after_step=1)
    assert "no effect here: --throttle_secs (they are for --early_stop)" in caplog.text
