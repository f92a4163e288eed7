"""Each launcher is a thread here, with the variables of its own node. They meet on loopback."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread

import pytest
from processes import free_port, wait_until

from forerun.cluster import reservation
from forerun.cluster.discovery import discover
from forerun.files.errors import UserError
from forerun.launcher import agent, coordinator
from forerun.launcher.rendezvous import Rendezvous
from forerun.launcher.worker import OutputStreams
from forerun.settings.cluster import ClusterSettings


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def node(port, monkeypatch):
    """Starts a launcher of `worker.py`, and gives the future of its result."""
    monkeypatch.setattr(agent, "_GRACE_SECONDS", 0.5)

    def run(environ, **flags):
        settings = ClusterSettings(**{"started_port": port, "peer_timeout_seconds": 20} | flags)
        job = agent.LaunchJob(
            command=[sys.executable, "worker.py"],
            cluster=discover(settings, environ),
            settings=settings,
            log_dir=Path("log"),
            devices=(),
            echo=OutputStreams(),
        )
        return pool.submit(agent.run_job, job)

    with ThreadPoolExecutor(max_workers=4) as pool:
        yield run


def pod(index, nnodes=2):
    return {"JOB_COMPLETION_INDEX": str(index), "NNODES": str(nnodes), "MASTER_ADDR": "127.0.0.1"}


def seen(name, variables):
    environment = json.loads(Path(name).read_text())
    return [int(environment[variable]) for variable in variables.split()]


def test_a_death_restarts_every_node_with_the_same_ranks(script, node):
    script("""
        if attempt == 0:
            os.kill(os.getpid(), signal.SIGKILL) if rank == 3 else time.sleep(60)
        mark("environment", json.dumps(dict(os.environ)))
    """)
    results = [node(pod(index), nproc_per_node=2) for index in (1, 0)]
    assert [each.result().restarts for each in results] == [1, 1]
    assert [each.result().assignment.first_rank for each in results] == [2, 0]
    assert seen("environment.2", "GROUP_RANK LOCAL_RANK WORLD_SIZE") == [1, 0, 4]
    assert "rank 3 was killed" in Path("log/node1/workerlog.1").read_text()


def test_tasks_dealt_round_robin_get_ranks_node_by_node(script, node):
    script("mark('environment', json.dumps(dict(os.environ)))")
    step = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_TASKS_PER_NODE": "2,1",
        "MASTER_ADDR": "127.0.0.1",
    }
    names = "SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID", "SLURM_GTIDS"
    tasks = ("0", "0", "0", "0,2"), ("1", "1", "0", "1"), ("2", "0", "1", "0,2")
    results = [node(step | dict(zip(names, task, strict=True))) for task in tasks]
    assert [each.result().assignment.first_rank for each in results] == [0, 2, 1]
    assert seen("environment.1", "GROUP_RANK LOCAL_RANK LOCAL_WORLD_SIZE") == [0, 1, 2]


def test_a_users_error_on_one_node_ends_all(script, node):
    script("sys.exit(2 if rank else 1)")
    for result in [node(pod(0)), node(pod(1))]:
        with pytest.raises(UserError, match="rank 1 exited with status 2"):
            result.result()
    assert Path("log/workerlog.0").read_text().count("starts") == 1


def test_a_signal_on_one_node_lets_all_save(script, node, start, port):
    script("""
        signal.signal(signal.SIGUSR1, lambda number, _: (mark("saved"), sys.exit(128 + number)))
        mark("ready")
        time.sleep(60)
    """)
    first = node(pod(0))
    second = start(f"--started_port={port}", "worker.py", env=os.environ | pod(1))
    wait_until(lambda: Path("ready.0").exists() and Path("ready.1").exists())
    second.send_signal(signal.SIGUSR1)
    assert second.wait() == 128 + first.exception().signal_number == 128 + signal.SIGUSR1
    assert len(list(Path().glob("saved.*"))) == 2


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_can_be_replaced(lost, script, node, start, port, caplog):
    script("mark('ready'); Path('replaced').exists() or time.sleep(60)")
    survivor = node(pod(1 - lost))
    victim = start(f"--started_port={port}", "worker.py", env=os.environ | pod(lost))
    wait_until(lambda: Path("ready.0").exists() and Path("ready.1").exists())
    victim.kill()
    wait_until(lambda: f"the launcher of rank {lost}" in caplog.text)
    Path("replaced").touch()
    assert node(pod(lost)).result().run_id == survivor.result().run_id


def test_a_folder_stays_reserved_while_the_first_node_is_replaced(script, node, start, port):
    script("""
        from forerun.cluster import reservation
        job = os.environ["TORCHELASTIC_RUN_ID"]
        mark(f"started{job}")
        if rank == 0:
            await_mark(f"started{job}.1")
            reservation.claim(Path("."))
            mark(f"claimed{job}")
        await_mark(f"claimed{job}.0")
        reservation.ask_launcher_to_reserve(Path("."))
        time.sleep(0.5)
        mark("ready")
        Path("replaced").exists() or time.sleep(60)
    """)
    survivor = node(pod(1), max_restarts=1)
    victim = start(f"--started_port={port}", "worker.py", env=os.environ | pod(0))
    wait_until(lambda: Path("ready.0").exists() and Path("ready.1").exists())
    victim.kill()
    victim.wait()
    with pytest.raises(UserError, match="another run is using this folder"):
        reservation.claim(Path())
    Path("replaced").touch()
    assert node(pod(0)).result().restarts == survivor.result().restarts == 0
    reservation.claim(Path())


def test_a_frozen_first_launcher_is_given_up(script, node, start, port, caplog):
    script("mark('ready'); time.sleep(60)")
    first = start(f"--started_port={port}", "worker.py", env=os.environ | pod(0))
    wait_until(lambda: any(each.status == "LISTEN" for each in first.net_connections()))
    second = node(pod(1), peer_timeout_seconds=2)
    wait_until(Path("ready.1").exists)
    first.suspend()
    assert isinstance(second.exception(30), UserError)
    assert "the launcher of rank 0, on 127.0.0.1, is gone or silent" in caplog.text


def test_an_absent_node_is_named_on_all_that_came(script, node):
    script("")
    flags = {"nproc_per_node": 2, "peer_timeout_seconds": 1}
    for result in [node(pod(index, nnodes=3), **flags) for index in (0, 2)]:
        with pytest.raises(UserError, match="ranks 2, 3 did not arrive within 1 s"):
            result.result()
    with pytest.raises(UserError, match=r"rank 0 did not arrive within 0\.2 s"):
        node(pod(1), peer_timeout_seconds=0.2).result()


def test_strangers_are_turned_away_and_the_job_goes_on(script, node, port):
    script("mark('ready'); await_mark('go')")
    results = [node(pod(0)), node(pod(1))]
    wait_until(lambda: Path("ready.1").exists())
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert probe.recv(1) == b""
    for environ, cause in (
        (pod(0), f"cannot listen on port {port}"),
        (pod(1), "already has a node or task 1"),
        (pod(2, nnodes=3), "has 2 nodes or tasks, not 3"),
    ):
        with pytest.raises(UserError, match=cause):
            node(environ).result()
    Path("go").touch()
    assert [each.result().restarts for each in results] == [0, 0]


def test_an_elastic_job_grows_and_shrinks(script, node, start, port, monkeypatch):
    monkeypatch.setattr(coordinator, "_LAST_CALL_SECONDS", 0)
    script("""
        size = os.environ["WORLD_SIZE"]
        signal.signal(signal.SIGTERM, lambda *_: (mark(f"saved{size}"), sys.exit(143)))
        mark(f"ready{size}")
        Path("saved2.0").exists() or time.sleep(60)
    """)
    elastic = {"PET_NNODES": "1:2", "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}"}
    first = node(elastic, max_restarts=0)
    wait_until(Path("ready1.0").exists)
    second = start("worker.py", env=os.environ | elastic)
    wait_until(lambda: Path("ready2.0").exists() and Path("ready2.1").exists())
    second.terminate()
    assert (second.wait(), first.result().assignment.world_size) == (128 + signal.SIGTERM, 1)
    assert {path.name for path in Path().glob("saved*")} == {"saved1.0", "saved2.0", "saved2.1"}


def test_a_node_gives_up_on_a_port_that_something_else_holds(node, port):
    def hang_up_on_all(listener):
        with suppress(OSError):
            while True:
                listener.accept()[0].close()

    with socket.create_server(("127.0.0.1", port)) as listener:
        Thread(target=hang_up_on_all, args=[listener], daemon=True).start()
        with pytest.raises(UserError, match="is not this job's launcher"):
            node(pod(1), peer_timeout_seconds=0.5).result(30)


def test_a_node_of_another_release_or_slurm_step_is_refused(node, script, monkeypatch):
    script("")
    monkeypatch.setattr(Rendezvous, "_job_id", lambda self: f"step {self._cluster.node_rank}")
    first, second = (node(pod(index), peer_timeout_seconds=2) for index in range(2))
    assert "is step 0, and this is step 1" in str(second.exception(30))
    assert "did not arrive" in str(first.exception(30))
