"""Two hosts that know of each other only through PaddleCloud's variables."""

import json
import os
import subprocess
from pathlib import Path

import psutil
from processes import steps_logged, wait_until, workers_of

START = Path(__file__).parents[2] / "examples" / "cluster" / "paddlecloud.sh"


def start_node(link, index, *flags):
    host = link.hosts[index]
    variables = {
        "PADDLE_TRAINERS": ",".join(each.address for each in link.hosts),
        "POD_IP": host.address,
        "PADDLE_TRAINER_ID": str(index),
        "TRAINER_PORTS_NUM": "1",
    }
    return psutil.Popen(
        [*host.prefix, "sh", START, *flags],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_hosts_without_a_shared_folder_train_and_outlive_a_worker(link, flags, check_run, tmp_path):
    runs = tmp_path / "first", tmp_path / "second"
    nodes = [start_node(link, n, *flags, f"--output_dir={runs[n]}", "--json") for n in (0, 1)]
    wait_until(lambda: steps_logged(runs[0]) >= 20)
    (worker,) = workers_of(nodes[1])
    worker.kill()

    for node in nodes:
        output, errors = node.communicate(timeout=300)
        assert node.returncode == 0, errors
        assert json.loads(output)["step"] == 60
        assert "rank 1 was killed by SIGKILL" in errors
    check_run(runs[0])
    assert not any(host.process_ids() for host in link.hosts)


def test_a_users_error_on_one_host_ends_both(link, flags, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "metrics.jsonl").write_text("someone's own")
    nodes = [start_node(link, n, *flags, f"--output_dir={tmp_path / str(n)}") for n in (0, 1)]
    for node in nodes:
        errors = node.communicate(timeout=300)[1]
        assert (node.returncode, errors.count("is in the way")) == (1, 1), errors
        assert "Traceback" not in errors
        assert "restart" not in errors
