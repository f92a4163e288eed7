"""Plain `forerun train` under srun, sbatch and mpirun, on two hosts."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import steps_logged, wait_until
from slurm import two_node_slurm

BATCH_SCRIPT = Path(__file__).parents[2] / "examples" / "cluster" / "train.sbatch"


@pytest.fixture
def slurm(link):
    with two_node_slurm(link) as slurm:
        yield slurm


def test_srun_with_unequal_nodes(slurm, flags, check_run, tmp_path):
    train = "forerun", "train", *flags, f"--output_dir={tmp_path}", "--json"
    result = slurm.run("srun", "--nodes=2", "--ntasks=3", "--distribution=cyclic", *train)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == 60
    assert len(list(tmp_path.rglob("workerlog.*"))) == 3
    check_run(tmp_path)

    ask = "from forerun.cluster.clock import job_seconds_left; print(job_seconds_left())"
    result = slurm.run("srun", "--time=1-02:00:00", sys.executable, "-c", ask, check=True)
    assert float(result.stdout) == pytest.approx(26 * 3600, abs=120)


def test_the_batch_script_saves_at_the_warning_and_goes_on(slurm, flags, check_run, tmp_path):
    run, output = tmp_path / "run", tmp_path / "output"
    submit = "sbatch", "--parsable", f"--output={output}", BATCH_SCRIPT
    job = slurm.run(*submit, *flags, f"--output_dir={run}", check=True).stdout.strip()

    def state():
        return slurm.run("squeue", "-h", "--states=all", "-j", job, "-o", "%T").stdout.strip()

    wait_until(lambda: steps_logged(run) >= 3)
    slurm.run("scancel", "--signal=USR1", job, check=True)
    wait_until(lambda: state() == "PENDING")
    assert output.read_text().count("Stopped and saved at step") == 1
    wait_until(lambda: state() == "COMPLETED")
    check_run(run)


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_mpirun(mpi, link, flags, check_run, tmp_path):
    first, second = link.hosts
    # In ssh's place: runs a command on the second host, under a name of its own.
    (shell := tmp_path / "remote-shell").write_text(
        f'#!/bin/sh\nshift\nexec {shlex.join(second.prefix)} unshare --uts sh -c "hostname two; $*"'
    )
    shell.chmod(0o755)
    hosts = f"{first.address},{second.address}"
    options = {
        "openmpi": [
            *("--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", shell),
            *("--host", hosts, "-x", f"MASTER_ADDR={first.address}"),
        ],
        "mpich": [
            *("-launcher", "rsh", "-launcher-exec", shell, "-iface", first.interface),
            *("-hosts", hosts, "-genv", "MASTER_ADDR", first.address),
        ],
    }[mpi]
    train = "forerun", "train", *flags, f"--output_dir={tmp_path / 'run'}", "--json"
    result = subprocess.run(
        [*first.prefix, f"mpirun.{mpi}", *options, "-n", "2", *train],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["step"] == 60
    assert (tmp_path / "run" / "logs" / "node1" / "workerlog.0").exists()
    check_run(tmp_path / "run")
