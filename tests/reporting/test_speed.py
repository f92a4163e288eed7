"""Every run reports its speed and its MFU."""

import json

import numpy as np
import pytest
import torch
from samples import call
from torch.utils.flop_counter import FlopCounterMode

from forerun.cli.main import main
from forerun.models.modernbert.config import ModernBertConfig
from forerun.planning import peak
from forerun.training import hardware, loop, metrics


def test_the_summary_the_console_and_the_report_agree(any_job, capsys):
    name, job = any_job
    summary, unit = call(name, job), "rows" if name == "dlrm" else "tokens"
    assert summary[f"{unit}_per_second"] > summary[unit] / summary["seconds"] / 2
    assert 0 < summary["mfu"] < 1 and summary["peak_source"] == "a timed fp32 matrix multiply"
    assert summary["peak_source"] in (job["output_dir"] / "report.html").read_text()
    assert main([name, *(f"--{flag}={value}" for flag, value in job.items())]) == 0
    line = f"Speed: {summary[f'{unit}_per_second']:,.0f} {unit}/s; MFU {summary['mfu']:.1%} of "
    assert line in capsys.readouterr().out


def test_a_peak_that_the_run_has_beaten_gives_no_mfu(job, monkeypatch):
    monkeypatch.setattr(peak, "_matmul_flops_per_second", lambda *_: 1.0)
    summary = call("train", job)
    assert summary["tokens_per_second"] > 0 and summary["mfu"] is None


def test_a_step_claims_the_flops_that_torch_counts(job, tmp_path, monkeypatch):
    """Attention has dropout here, and so is made of multiplies that the counter sees."""
    shape = {"hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 256}
    config = json.loads(job["bert_config_file"].read_text()) | shape
    (tmp_path / "config.json").write_text(json.dumps(config))
    ratios, train_step = [], loop.train_step

    def counted(task, updater, batch, *rest):
        with FlopCounterMode(display=False) as counter:
            result = train_step(task, updater, batch, *rest)
        ratios.append(batch.flops / counter.get_total_flops())
        return result

    monkeypatch.setattr(loop, "train_step", counted)
    job |= {"bert_config_file": tmp_path / "config.json", "optimizer": "adamw"}
    summary = call("train", job, num_train_steps=1)
    assert ratios == [pytest.approx(1, abs=0.05)] and summary["mfu"] > 0


def test_local_layers_count_only_their_window():
    config = ModernBertConfig(vocab_size=9, local_attention=8, local_layers=(False, True, True))
    lengths = np.array([3, 5, 6, 40])
    distances = [abs(a - b) for length in lengths for a in range(length) for b in range(length)]
    scores = (len(distances) + 2 * sum(each <= 4 for each in distances)) / 3
    assert config.mean_keys(lengths) == pytest.approx(scores / lengths.sum())


def test_the_speed_leaves_out_the_first_steps_and_evaluations(monkeypatch):
    clock = iter([0, 50, 51, 52, 900, 901])
    monkeypatch.setattr(metrics.time, "perf_counter", lambda: next(clock))
    times = metrics.StepTimes(None)
    for step, tokens in enumerate([1, 1, 10, 20, 1, 30]):
        if step == 4:
            times.skip_next()
        times.after_step(tokens, 7 * tokens)
    assert times.mean() == (1, 20, 140)


def test_a_known_gpu_has_its_data_sheets_peak_and_a_tpu_has_none(monkeypatch):
    monkeypatch.setattr(hardware, "device_name", lambda device: "NVIDIA H100 80GB HBM3")
    found = peak.device_peak(torch.device("cuda"), "bf16")
    assert found.flops_per_second == pytest.approx(989e12, rel=0.01) and "H100" in found.source
    assert peak.device_peak(torch.device("xla"), "bf16") is None
