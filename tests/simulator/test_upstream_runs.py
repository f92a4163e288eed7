"""Recorded runs of the real ASTRA-sim and SimAI."""

import json

import pytest

from forerun.commands.simulate import simulate
from forerun.settings.simulation import SimulateSettings


def replay(test_data, tool):
    folder = test_data / "simulator"
    runs = [
        run for run in json.loads((folder / "expected.json").read_text()) if run["tool"] == tool
    ]
    assert runs
    for run in runs:
        files = (
            {"network": folder / run["network"], "system": folder / run["system"]}
            if run["system"]
            else {"busbw": folder / run["network"]}
        )
        values = {"workload": folder / run["workload"], **files, **run["args"]}
        yield run, simulate(SimulateSettings.from_mapping(values))


def test_astra_sim_runs_match_to_the_nanosecond(test_data):
    for run, result in replay(test_data, "astra-sim-1.0"):
        found = {"name": run["name"], **result.to_json()}
        for key in ("total_ns", "compute_ns", "exposed_comm_ns"):
            assert found[key] == run[key], (run["name"], key)


def test_astra_sim_details_match_to_the_nanosecond(test_data):
    for run, result in replay(test_data, "astra-sim-1.0"):
        detail = run["detail"]
        for stage in ("fwd", "ig", "wg"):
            times = [layer.stages[stage] for layer in result.layers]
            waits = sum(each.wait_ns for each in times)
            waits += times[0].overhang_ns if stage == "wg" else 0
            assert waits == detail[f"{stage}_wait_ns"], (run["name"], stage)
            assert sum(each.comm_ns for each in times) == detail[f"{stage}_comm_ns"], run["name"]
        if detail["pass_end_ns"]:
            assert result.slowest.pass_end_ns == detail["pass_end_ns"], run["name"]


def test_simai_runs_match_within_its_rounding_to_microseconds(test_data):
    for run, result in replay(test_data, "simai-analytical"):
        found = result.to_json()
        found |= {f"{name}_ns": ns for name, ns in found["exposed_by_group"].items()}
        found["pp_ns"] = result.pipeline_comm_ns
        headline = {key: run[key] for key in ("total_ns", "compute_ns", "exposed_comm_ns")}
        for key, expected in headline.items():
            assert found[key] == pytest.approx(expected, rel=1e-3), (run["name"], key)
        for key, expected in (headline | run["detail"]).items():
            assert found[key] == pytest.approx(expected, abs=2500), (run["name"], key)
