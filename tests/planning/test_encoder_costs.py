"""What the planner makes of gates, windows, compiling, a missing corpus and a drifting machine."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import cpu_profile, links, printed_by_nccl_tests

import forerun
from forerun import TrainPlanSettings, UserError
from forerun.distributed.host_collectives import HostCommunicator
from forerun.models.modernbert.config import ModernBertConfig
from forerun.models.modernbert.model import ModernBert
from forerun.planning import hardware, profiler
from forerun.planning.bert.job import windowed_shape
from forerun.planning.nccl_tests import parse_tests
from forerun.planning.profile import from_json, to_json, write_profile

ONE_PLAN = {"micro_batch_size": 4, "sharding": "none", "gradient_compression": "none"}
ONE_PLAN |= {"nrings": 1, "bucket_megabytes": 25, "global_batch_size": 64}


def plan(profile="h100", **flags):
    flags = {"train_tokens": "1B", "model_size": "modernbert-base", **ONE_PLAN, **flags}
    return forerun.plan(TrainPlanSettings(profile=profile, **flags))[0]


@pytest.mark.parametrize("bias", [False, True])
def test_a_gated_layers_parameters_are_those_of_the_model(bias):
    config = ModernBertConfig.of_size("tiny", 100)
    config = replace(config, norm_bias=bias, mlp_bias=bias, attention_bias=not bias)
    for index, layer in enumerate(ModernBert(config).layers):
        assert config.layer_tensors(index) == [each.numel() for each in layer.parameters()]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=5), st.integers(1, 100), st.booleans())
def test_a_window_covers_the_band_and_grows_with_the_length_alone(lengths, radius, padded):
    band = sum((abs(np.subtract.outer(*[np.arange(n)] * 2)) <= radius).sum() for n in lengths)
    array = np.array(lengths)
    shape = windowed_shape(array, array, array, radius, padded=padded)
    assert band <= shape.scores <= shape.queries * (max(2 * radius, 64) + 2 * radius)


def test_local_layers_and_compiling_shorten_a_step(tmp_path):
    def seconds(period, compile):
        content = {"model_type": "modernbert", "vocab_size": 1000, "num_hidden_layers": 6}
        path = tmp_path / "config.json"
        path.write_text(json.dumps(content | {"global_attn_every_n_layers": period}))
        flags = {"bert_config_file": path, "max_seq_length": 8192, "compile": compile}
        return plan(model_size=None, **flags).compute_seconds

    local = seconds(3, compile=False)
    assert seconds(3, compile=True) < local
    # Three whole layers get a window, and so does the last, whose queries are only the masks.
    rate = hardware.described("h100").device.rates.flops_per_second
    attention = 14 * 8 * 8192**2 * 768 / rate
    assert 2.7 < (seconds(1, compile=False) - local) / attention < 3.4


def test_a_number_of_tokens_needs_no_corpus(tmp_path):
    best = plan(max_seq_length=512, timeline=tmp_path / "step.et")
    assert best.tokens_per_step == 64 * 512 and best.steps == -(-(10**9) // (64 * 512))
    assert 0 < best.mfu < 1 and best.overheads.checkpoints == -(-best.steps // 1000)
    assert min(best.overheads) > 0 and "add the corpus" in best.extrapolated[-1]
    assert "--train_tokens" in shlex.split(best.command)
    settings = forerun.SimulateSettings(workload=tmp_path / "step", bandwidth="300GB/s")
    assert forerun.simulate(settings).compute_ns == pytest.approx(1e9 * best.compute_seconds, 1e-3)
    with pytest.raises(UserError, match="--max_epochs depends on the corpus"):
        plan(max_epochs=2)
    with pytest.raises(UserError, match="give --input_files"):
        plan(train_tokens=None)


@pytest.mark.parametrize(
    ("speeds", "kept", "drift"),
    [([1, 1.05], 2, 0.05), ([2, 1, 1], 2, 0), ([1, 2, 1], 3, 1)],
)
def test_a_drifting_machine_is_timed_again(monkeypatch, caplog, speeds, kept, drift):
    left = list(speeds)

    class Timer:
        def __init__(self, *_):
            pass

        def round(self):
            return [(left.pop(0), 0.0)]

        def timings(self, threads, rounds_by_rank):
            return profiler.Timings(len(rounds_by_rank[0]), {})

    class Context:
        device, comm, nranks = profiler.torch.device("cpu"), HostCommunicator(), 1

    monkeypatch.setattr(profiler, "KernelTimer", Timer)
    rounds = profiler._KernelRounds(Context, "fp32", 1e-12)
    rounds.run_half("first")
    rounds.run_half("second")
    rounds.repeat_if_drifting()
    (timings,) = rounds.timings()
    assert (left, timings.threads, timings.drift) == ([], kept, pytest.approx(drift))
    assert ("wider range" in caplog.text) == (drift == 1)


def test_drift_widens_the_range_and_older_profiles_have_none(tmp_path):
    content = to_json(cpu_profile(between=links(1e9)))
    shares = []
    for drift in (None, 0.5):
        for timings in content["device"]["timings"]:
            timings.pop("drift", None)
            timings |= {"drift": drift} if drift else {}
        write_profile(path := tmp_path / "profile.json", from_json(content))
        shares.append(plan(path, model_size="tiny").accuracy.share)
    assert shares[1] == pytest.approx(np.hypot(shares[0], 0.25))


@pytest.mark.parametrize(
    ("flags", "unlike"),
    [
        ({}, None),
        ({"architecture": "modernbert"}, "gated feed-forward blocks, rotary positions"),
        ({"compile": True}, "compiling"),
        ({"model_size": "base"}, "111M parameters"),
        ({"nodes": 8}, "8 ranks"),
        ({"nodes": 2, "network": "ethernet-1g"}, "links that were not measured"),
    ],
)
def test_a_job_unlike_the_checked_runs_says_so_and_gets_a_wider_range(tmp_path, flags, unlike):
    write_profile(path := tmp_path / "profile.json", cpu_profile(between=links(1e9)))
    flags = {"model_size": "tiny", "architecture": "bert", "nproc_per_node": 1, **flags}
    share, source = plan(path, **flags).accuracy
    assert share == pytest.approx(np.hypot(0.17, 0.25) if unlike else 0.17)
    assert source.partition("unlike them, with ")[2] == (unlike or "")


def test_a_failure_rate_sets_the_commands_checkpoint_interval():
    best = plan(model_size="tiny", train_tokens="100B", node_mtbf="1000h")
    assert best.checkpoint_interval_seconds > 600  # By default the clock would save sooner.
    assert "unlike them" in best.accuracy.source
    interval = best.checkpoint_interval_steps
    assert f"--save_checkpoints_steps {interval} " in best.command
    assert best.overheads.checkpoints == -(-best.steps // interval)
    assert best.total_seconds < best.expected_seconds < 1.02 * best.total_seconds
    fixed = plan(model_size="tiny", node_mtbf="10h", save_checkpoints_steps=7)
    assert "--save_checkpoints_steps 7 " in fixed.command


def without_rank_lines(ranks, logged=""):
    lines = printed_by_nccl_tests([(1 << 20, 60.0), (1 << 30, 9000.0)], ranks).splitlines()
    return "".join(f"{line.replace('Connected', logged)}\n" for line in lines if "Rank" not in line)


@pytest.mark.parametrize(
    ("ranks", "logged", "nodes"),
    [(4, "", 1), (16, "", 2), (4, "nRanks 4 nNodes 4", 4), (64, "nRanks 64 nNodes 8", 8)],
)
def test_a_log_without_rank_lines_says_what_was_assumed(tmp_path, caplog, ranks, logged, nodes):
    (log := tmp_path / "log.txt").write_text(without_rank_lines(ranks, logged))
    flags = {"nccl_tests": [log], "hardware": "a100", "output": tmp_path / "p.json"}
    found = forerun.profile(forerun.ProfileSettings(**flags))
    assert found["nodes"] == nodes
    assert found["between" if nodes > 1 else "within"]["source"] == "nccl-tests"
    assert ("has no `Rank` lines" in caplog.text) == (not logged)


def test_each_table_of_a_log_has_the_nodes_that_were_logged_before_it(tmp_path):
    text = without_rank_lines(8, "nRanks 8 nNodes 1") + without_rank_lines(8, "nRanks 8 nNodes 4")
    text = "\n".join(line for line in text.splitlines() if "_perf" not in line)
    assert [test.nodes for test in parse_tests(text, tmp_path / "all_reduce.log")] == [1, 4]
