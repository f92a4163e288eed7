"""Cases that were run through DeepSpeed itself, and the configs that it publishes."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest
from ds_configs import write

from forerun import StepSampler
from forerun.cli.main import main
from forerun.data.curriculum.schedules import learning_rate_factor
from forerun.settings.blocks import leaves
from forerun.settings.deepspeed import read_deepspeed_config

FOLDER = Path(os.environ.get("FORERUN_TEST_DATA", ""), "data-efficiency")
CASES = json.loads((FOLDER / "golden.json").read_text()) if FOLDER.is_absolute() else []


def cases(*kinds):
    chosen = [pytest.param(case, id=case["name"]) for case in CASES if case["kind"] in kinds]
    skipped = pytest.param(None, marks=pytest.mark.skip("needs real data: set FORERUN_TEST_DATA"))
    return pytest.mark.parametrize("case", chosen or [skipped])


@pytest.fixture
def preview(tmp_path, capsys):
    def run(case):
        steps = ",".join(map(str, case["input"].get("steps", [1])))
        path = write(tmp_path / "ds.json", case["config"])
        status = main(["schedule", f"--deepspeed_config={path}", f"--steps={steps}", "--json"])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


@cases("curriculum", "random_ltd")
def test_schedules(case, preview):
    assert preview(case)[case["kind"]] == case["expected"][case["kind"]]


@cases("error")
def test_errors(case, preview):
    message = preview(case)
    assert all(each in message for each in ["ds.json", *case["expected"]["mentions"]])


@cases("defaults")
def test_defaults(case, preview):
    found = dict(leaves(preview(case)["data_efficiency"]))
    assert found.items() >= dict(leaves(case["expected"])).items()


@cases("enabled")
def test_switches(case):
    efficiency = read_deepspeed_config(case["config"]).efficiency
    found = efficiency.metrics, efficiency.dynamic_batching, efficiency.token_dropping
    expected = [case["expected"][key] for key in ("curriculum", "dynamic_batching", "random_ltd")]
    assert list(map(bool, found)) == expected


@cases("dynamic_batching")
def test_packs(case):
    case["config"]["data_efficiency"]["data_sampling"]["num_epochs"] = 1
    steps = list(StepSampler(case["config"], [[0] * each for each in case["input"]["lengths"]]))
    assert [step.micro_batches[0] for step in steps] == case["expected"]["packs"]
    end = steps[-1].state
    assert end["too_long"] + end["in_small_packs"] == len(case["expected"]["left_out"])


@cases("lr_scaling")
def test_rates(case):
    batching = read_deepspeed_config(case["config"]).efficiency.dynamic_batching
    rates = [
        case["input"]["learning_rate"]
        * learning_rate_factor(batching, n, case["config"]["train_batch_size"])
        for n in case["input"]["examples_per_step"]
    ]
    assert rates == pytest.approx(case["expected"]["learning_rates"], rel=1e-9)


@cases("pool")
def test_pools(case, monkeypatch):
    monkeypatch.chdir(FOLDER)
    sampler = StepSampler(case["config"], [[0]] * 230, batch_size=460)  # twice round, or more
    step = next(islice(sampler, case["input"]["step"] - 1, None))
    assert sorted(set(step.micro_batches[0])) == case["expected"]["examples"]


def test_every_published_config_previews(test_data, capsys):
    paths = list((test_data / "data-efficiency" / "configs").glob("*.json"))
    for path in paths:
        assert main(["schedule", "--deepspeed_config", str(path)]) == 0
    assert capsys.readouterr().out.count("Compute saved over") == len(paths) > 0
