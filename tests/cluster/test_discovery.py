import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun import ClusterError, DiscoverySettings, discover
from forerun.cluster import machine, network
from forerun.cluster.inputs import endpoint, parse_endpoint


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


JOBS = {
    "torchrun": variables(
        "RANK=3 LOCAL_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2 "
        "MASTER_ADDR=a MASTER_PORT=7000"
    ),
    "openmpi": variables(
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 "
        "OMPI_COMM_WORLD_LOCAL_SIZE=1 MASTER_ADDR=a"
    ),
    "mpich": variables("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"),
    "slurm": variables(
        "SLURM_JOB_ID=5 SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 "
        "SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1 SLURM_LOCALID=0 SLURM_GTIDS=1"
    ),
    "paddlecloud": variables(
        "PADDLE_TRAINERS=a,b POD_IP=b PADDLE_TRAINER_ID=1 TRAINER_PORTS_NUM=2"
    ),
    "kubeflow": variables("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=a"),
    "sagemaker": variables('SM_HOSTS=["b","a"] SM_CURRENT_HOST=a'),
    "kubernetes": variables("JOB_COMPLETION_INDEX=1 NNODES=2 MASTER_ADDR=job-0.job"),
    "env": variables("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=7000"),
}


def test_the_innermost_launcher_wins():
    outer = {}
    for source in reversed(JOBS):
        outer |= JOBS[source]
        assert discover(environ=outer).source == source


@pytest.mark.parametrize(
    ("source", "change", "code"),
    [
        ("torchrun", "LOCAL_RANK=2", "rank_out_of_range"),
        ("torchrun", "RANK=0", "conflict"),
        ("torchrun", "GROUP_RANK=2", "rank_out_of_range"),
        ("torchrun", "MASTER_PORT=0", "bad_port"),
        ("torchrun", "WORLD_SIZE=4.0", "bad_integer"),
        ("openmpi", "OMPI_COMM_WORLD_LOCAL_SIZE=3", "conflict"),
        ("mpich", "PMI_SIZE=", "missing_variable"),
        ("slurm", "SLURM_PROCID=0", "conflict"),
        ("slurm", "SLURM_GTIDS=0,1", "conflict"),
        ("slurm", "SLURM_GTIDS=x", "bad_list"),
        ("slurm", "SLURM_STEP_NUM_TASKS=3", "conflict"),
        ("slurm", "SLURM_STEP_NODELIST=n1,n1", "duplicate_endpoint"),
        ("paddlecloud", "DISTRIBUTED_TRAINER_ENDPOINTS=a:1,b:1,a:2,b:2", "endpoint_host_mismatch"),
        ("paddlecloud", "DISTRIBUTED_TRAINER_ENDPOINTS=a:1,a,b:1,b:2", "bad_list"),
        ("paddlecloud", "PADDLE_PORT=http", "bad_integer"),
        ("paddlecloud", "PADDLE_RANK_IN_NODE=0", "conflict"),
        ("kubeflow", "PET_NPROC_PER_NODE=0", "bad_integer"),
        ("kubeflow", "PET_NNODES=4:2", "conflict"),
        ("kubeflow", "PET_MASTER_ADDR=", "missing_variable"),
        ("sagemaker", "SM_CURRENT_HOST=c", "conflict"),
        ("sagemaker", "SM_HOSTS=[1]", "bad_list"),
        ("kubernetes", "JOB_COMPLETION_INDEX=2", "rank_out_of_range"),
        ("kubernetes", "NNODES=", "missing_variable"),
        ("env", "RANK=", "missing_variable"),
    ],
)
def test_a_bad_variable_is_named(source, change, code):
    with pytest.raises(ClusterError, match=change.partition("=")[0]) as raised:
        discover(environ=JOBS[source] | variables(change))
    assert raised.value.code == code


@pytest.mark.parametrize("source", JOBS)
@given(data=st.data())
def test_any_value_gives_a_sound_cluster_or_an_error(source, data):
    name = data.draw(st.sampled_from(sorted(JOBS[source])))
    value = data.draw(st.text('0129-,:[]"an (x)', max_size=8) | st.integers().map(str))
    try:
        cluster = discover(environ=JOBS[source] | {name: value})
    except ClusterError as error:
        assert any(name in str(error) for name in (*JOBS[source], "MASTER_ADDR"))
        return
    assert all(0 <= rank < cluster.world_size for rank in cluster.global_ranks_on_this_node or ())
    assert cluster.endpoints is None or len(set(cluster.endpoints)) == cluster.world_size
    assert cluster.launcher_rank < cluster.launchers.start


@given(st.ip_addresses().map(str) | st.just("job-0.job"), st.integers(1, 65535))
def test_endpoints_read_back(host, port):
    assert parse_endpoint(endpoint(host, port), "NAME") == (host, port)


@pytest.mark.parametrize(
    ("source", "world_size", "rank"),
    [
        ("slurm", 8, None),
        ("openmpi", 8, None),
        ("kubeflow", 8, None),
        ("mpich", 2, 1),
        ("env", 2, 1),
    ],
)
def test_a_process_that_is_alone_on_its_node_stands_for_every_gpu(source, world_size, rank):
    cluster = discover(environ=JOBS[source], default_processes=4)
    assert (cluster.world_size, cluster.rank) == (world_size, rank)


def test_kubeflows_words_for_the_number_of_processes(monkeypatch):
    def processes(word):
        environ = JOBS["kubeflow"] | {"PET_NPROC_PER_NODE": word}
        return discover(environ=environ, default_processes=3).processes

    monkeypatch.setattr(machine, "visible_gpus", lambda: 5)
    assert [*map(processes, ("auto", "cpu", "gpu", "7"))] == [3, machine.usable_cores(), 5, 7]
    monkeypatch.setattr(machine, "visible_gpus", lambda: 0)
    with pytest.raises(ClusterError, match="no GPU"):
        processes("gpu")


def test_a_node_finds_itself_among_the_ips(monkeypatch):
    monkeypatch.setattr(network, "_interfaces_by_address", lambda: {"192.0.2.7": "eth0"})
    assert discover(DiscoverySettings(ips="192.0.2.1,192.0.2.7"), {}).node_rank == 1
    with pytest.raises(ClusterError, match="NODE_RANK is not set"):
        discover(DiscoverySettings(ips="192.0.2.1,192.0.2.2"), {})


def test_the_route_to_this_machine_is_loopback():
    assert network.interface_towards("127.0.0.1") in ("lo", "lo0")


def test_a_pod_has_each_process_with_its_devices(only, caplog):
    only(JOBS["paddlecloud"])
    _, pod = forerun.get_cloud_cluster("c,d", "gpu", [[0, 1], "2"], 7000)
    trainers = [(each.rank, each.endpoint, each.accelerators) for each in pod.trainers]
    assert (pod.addr, trainers) == ("b", [(2, "b:7000", (0, 1)), (3, "b:7001", ("2",))])
    assert "--ips is ignored" in caplog.text


def test_the_kubernetes_example_describes_its_own_job():
    manifest = Path(__file__).parents[2] / "examples" / "cluster" / "kubernetes.yaml"
    service, job = yaml.safe_load_all(manifest.read_text())
    pod = job["spec"]["template"]["spec"]
    environ = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    cluster = discover(environ=environ | {"JOB_COMPLETION_INDEX": "1"})
    assert cluster.nnodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert cluster.master_host == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]


def test_the_command_does_not_import_torch():
    script = (
        "import sys; from forerun.cli.main import main; "
        "sys.exit(main(['cluster', '--nproc_per_node=2']) or 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert output.split()[:4] == [b"source", b"local", b"processes", b"2"]


def test_a_pod_that_is_taken_for_a_sweep_is_told_so():
    cluster = discover(environ={"JOB_COMPLETION_INDEX": "1", "MASTER_ADDR": "192.0.2.7"})
    assert (cluster.source, "NNODES" in cluster.remark) == ("local", True)


def test_mpi_jobs_that_share_a_slurm_node_take_their_own_ports():
    sizes = {"RANK": "0", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "2"}
    environ = {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()}
    assert discover(environ=environ | {"SLURM_JOB_ID": "777"}).master_port == 20777
