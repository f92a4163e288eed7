import pytest

import forerun
from forerun.files.errors import UserError


def total_ns(workload, **flags):
    return forerun.simulate(forerun.SimulateSettings(workload=workload, **flags)).total_ns


def test_every_shipped_file_runs_but_the_one_that_miscounts(test_data):
    files = sorted((test_data / "simulator/aicb").glob("*.txt"))
    assert len(files) == 11
    for path in files:
        for cluster in {"busbw": test_data / "simulator/simai/busbw.yaml"}, {"bandwidth": "25GB/s"}:
            if path.name.startswith("L65B-M1"):
                with pytest.raises(UserError, match=":2: says 839 layers, but 33 follow"):
                    total_ns(path, ranks=64, **cluster)
            else:
                assert total_ns(path, ranks=64, **cluster) > 0


@pytest.mark.parametrize(
    ("collective", "on_the_bus", "on_a_network"),
    [
        ("BROADCAST", 4000, 10 + 3 * (1010 + 1000)),
        ("REDUCE", 8000, 10 + 3 * (1010 + 1000)),
        ("ALLREDUCE", 6000, 10 + 6 * (1010 + 1000)),
    ],
)
def test_an_older_header_prices_each_collective(
    tmp_path, caplog, collective, on_the_bus, on_a_network
):
    workload, table = tmp_path / "workload.txt", tmp_path / "busbw.yaml"
    workload.write_text(f"MICRO\n1\nx -1 0 NONE 0 0 NONE 0 0 {collective} 4000 0")
    gib = 1e9 / 2**30
    table.write_text(f"title\nDP:\nallreduce: null\nallgather: {gib}\nreducescatter: {gib / 2}")
    assert total_ns(workload, ranks=4, busbw=table) == pytest.approx(on_the_bus, abs=1)
    assert ("DP allgather's is used" in caplog.text) == (collective == "ALLREDUCE")
    assert total_ns(workload, ranks=4, bandwidth="1GB/s") == on_a_network
