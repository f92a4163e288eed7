import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import forerun
from forerun.cli.main import main

ROOT = Path(__file__).parents[2]
ASTRA = "dlrm.txt --network network.json --system system.txt"
SIMAI = "moe.txt --busbw busbw.yaml"


@pytest.fixture(autouse=True)
def among_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/simulator", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def simulate(capsys):
    def simulate(arguments):
        assert main(["simulate", *shlex.split(arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return simulate


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_flags_alone_describe_a_cluster(simulate):
    Path("one.txt").write_text("MICRO\n1\nx -1 0 NONE 0 0 NONE 0 0 ALLREDUCE 4000 0")
    result = simulate("one.txt --ranks 4 --bandwidth 8Gbit/s --latency 2us")
    assert result["total_ns"] == 10 + 6 * (2000 + 1000 + 10)


@pytest.mark.parametrize(
    ("base", "flag", "slower"),
    [
        (ASTRA, "--ranks 512", True),
        (ASTRA, "--ranks 4", False),
        (ASTRA, "--units_count 8,2", False),
        (ASTRA, "--bandwidth 1x,0.5x", True),
        (ASTRA, "--latency 20us", True),
        (ASTRA, "--scheduling_policy FIFO --bandwidth 0.1x", True),
        (ASTRA, "--chunks 64", True),
        (ASTRA, "--num_queues_per_dim 3", False),
        (ASTRA, "--comm_scale 2", True),
        (ASTRA, "--compute_scale 0.5", False),
        (SIMAI, "--gpus 1024", True),
        (SIMAI, "--num_passes 2", True),
        (SIMAI, "--bandwidth 2x", False),
        (SIMAI, "--bandwidth 1GB/s", True),
        (SIMAI, "--latency 5us", True),
        (SIMAI, "--pp_overlap 0", True),
        (SIMAI, "--dp_overlap 0.5", False),
        (SIMAI, "--events", False),
    ],
)
def test_every_flag_moves_the_total_the_right_way(simulate, base, flag, slower):
    change = simulate(f"{base} {flag}")["total_ns"] - simulate(base)["total_ns"]
    assert change > 0 if slower else change < 0


def test_simai_s_dlrm_runs_the_dlrm_schedule(simulate):
    expected = simulate(ASTRA)
    edit("dlrm.txt", "HYBRID_DLRM 3", "HYBRID_DLRM DLRM_LAST_BOTTOM_LAYER: 3 all_gpus: 64")
    assert simulate(ASTRA) == expected

    embedding = simulate("dlrm.txt --busbw busbw.yaml")["layers"][0]["fwd"]
    assert embedding["comm_ns"] == int(6815744 / 2**30 / 22 * 1e9 * 63 / 64) + 2000
    assert embedding["exposed_comm_ns"] == embedding["comm_ns"] - (12000 + 45000 + 15000) - 3


def test_the_astra_sim_csv(simulate):
    edit("dlrm.txt", "top_3", "=SUM(1,2)")
    result = simulate(f"{ASTRA} --csv out.csv")
    first, *_, last = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert float(first["workload finished at"]) == result["total_ns"] / 1000
    assert float(first["total exposed comm"]) == result["exposed_comm_ns"] / 1000
    assert (last["fwd compute"], last["total comp"]) == ("150.000000", "")
    assert '\n"\'=SUM(1,2)",dlrm,' in Path("out.csv").read_text()


def test_the_simai_csv(simulate):
    result = simulate(f"{SIMAI} --csv out.csv")
    titles, totals, header, gradients, *_ = csv.reader(Path("out.csv").read_text().splitlines())
    assert (titles[-1], int(totals[-1])) == (" Total time", round(result["total_ns"] / 1000))
    assert gradients[header.index("wg total comm") + 2] == "40.00"


def test_the_trace_has_the_whole_run_and_no_overlap_on_a_thread(simulate):
    result = simulate(f"{ASTRA} --num_passes 2 --num_queues_per_dim 2 --trace t.json")
    threads, compute_ns = defaultdict(list), 0
    for event in json.loads(Path("t.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            start, ns = round(event["ts"] * 1000), round(event["dur"] * 1000)
            threads[event["tid"]].append((start, start + ns))
            compute_ns += ns if event["cat"] == "compute" else 0
    assert compute_ns == result["compute_ns"]
    assert max(bars[-1][1] for bars in threads.values()) == result["total_ns"]
    assert all(a[1] <= b[0] for bars in threads.values() for a, b in pairwise(bars))


def test_a_sweep_is_its_single_runs(simulate):
    Path("dlrm.txt").rename("$\\frac$.txt")
    base = ASTRA.replace("dlrm.txt", "'$\\frac$.txt'")
    points = simulate(f"{base} --sweep ranks=16,256 policy=LIFO,FIFO --plot p.svg --csv s.csv")
    assert len(points) == 4 == len(Path("s.csv").read_text().splitlines()) - 1
    for point in points:
        alone = f"{base} --ranks {point['ranks']} --scheduling_policy {point['scheduling_policy']}"
        assert point["total_ns"] == simulate(alone)["total_ns"]
    assert "scheduling policy FIFO" in Path("p.svg").read_text()


def test_a_swept_factor_multiplies_the_flag_s_value(simulate):
    (point,) = simulate("dlrm.txt --ranks 8 --bandwidth 8Gbit/s --sweep bandwidth=0.5x")
    assert point["total_ns"] == simulate("dlrm.txt --ranks 8 --bandwidth 4Gbit/s")["total_ns"]


def test_a_cluster_that_does_not_fit_the_experts_is_warned_of(simulate, caplog):
    simulate(f"{SIMAI} --gpus 96")
    assert "12 copies of the model are no multiple of ep 8" in caplog.text


def test_a_layer_s_name_cannot_drive_the_terminal(capsys):
    edit("dlrm.txt", "embedding", "\x1b[31m[red]")
    assert main(["simulate", *ASTRA.split()]) == 0
    assert "\\x1b[31m[red]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("policy", "warning"),
    [
        ("HYBRID_DATA_MODEL", "the dp group's all-reduce spans one rank"),
        ("DATA", "DATA never issues 1 of the file's collectives, such as the fwd of layer 0"),
        ("MICRO", "nothing in this run communicates"),
    ],
)
def test_communication_is_never_free_in_silence(simulate, caplog, policy, warning):
    edit("dlrm.txt", "HYBRID_DLRM 3", policy)
    simulate("dlrm.txt --ranks 8 --bandwidth 1GB/s")
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt --ranks 2 --bandwidth 1GB/s", "missing.txt: no such file"),
        ("dlrm.txt", "--network, or with --ranks and --bandwidth"),
        ("dlrm.txt --ranks 8 --bandwidth 25", "--bandwidth: expected a bandwidth with its unit"),
        ("dlrm.txt --ranks 8 --bandwidth 2x", "a factor needs a file's value"),
        ("dlrm.txt --ranks 8 --bandwidth 1GB/s --system system.txt", "system.txt:9: all-to-all"),
        ("dlrm.txt --busbw busbw.yaml", "dlrm.txt: is ASTRA-sim's"),
        ("moe.txt", "moe.txt: is SimAI's; give --busbw"),
        ("moe.txt --network network.json", "has pipeline stages"),
        (f"{ASTRA} --ranks 12", "does not fill inner dimensions of 8 evenly"),
        (f"{ASTRA} --units_count 4,4,4", "network.json: has 2 dimension"),
        (f"{ASTRA} --dp_overlap 0.5", "--dp_overlap is for SimAI's files"),
        (f"{SIMAI} --scheduling_policy FIFO", "add --events"),
        (f"{SIMAI} --events --tp_overlap 0.5", "the schedule decides"),
        (f"{SIMAI} --gpus 4", "takes 8 ranks"),
        (f"{ASTRA} --sweep rank=1,2", "did you mean ranks"),
        (f"{ASTRA} --sweep ranks=8,12", "(at ranks=12)"),
        (f"{ASTRA} --plot p.png", "add --sweep"),
        (f"{ASTRA} --csv moe.txt", "moe.txt: exists"),
        (f"{ASTRA} --csv system.txt --overwrite", "already an input"),
    ],
)
def test_a_mistake_gets_one_message(capsys, arguments, message):
    assert main(["simulate", *arguments.split(), "--json"]) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_the_manual_s_commands_run_and_print_what_it_shows(capsys):
    manual = (ROOT / "docs/simulator.md").read_text().replace("examples/simulator/", "")
    shown = re.findall(r"(?ms)^\$ forerun (.*?[^\\])\n(.*?)^(?=```|\$ )", manual)
    assert len(shown) >= 4
    for command, output in shown:
        assert main(shlex.split(command.replace("\\\n", ""))) == 0
        assert capsys.readouterr().out.startswith(output), command


def test_the_manual_s_python_prints_what_it_shows(capsys):
    manual = (ROOT / "docs/simulator-python.md").read_text().replace("examples/simulator/", "")
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", manual))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code)


def test_no_heavy_library_is_loaded():
    script = (
        "import sys; from forerun.cli.main import main; main(sys.argv[1:]);"
        "sys.exit(len({'torch', 'numpy', 'matplotlib', 'rich', 'yaml'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "simulate", *ASTRA.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:11]) == (0, "HYBRID_DLRM")


@pytest.mark.parametrize(
    ("name", "value"), [("ranks", "8"), ("chunks", "2"), ("bandwidth", "5GB/s"), ("latency", "1us")]
)
def test_a_sweep_does_not_override_a_flag(name, value):
    values = {"workload": "unread.txt", name: value, "sweep": f"{name}={value}"}
    with pytest.raises(forerun.UserError, match=f"--{name} and --sweep {name}= both set it"):
        forerun.sweep(forerun.SimulateSettings(**values))
