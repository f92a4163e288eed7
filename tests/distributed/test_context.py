import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from ranks import outcomes, results

from forerun import ParallelContext, ParallelStrategy, PeerFailure, UserError
from forerun.distributed.store import host_store


def joined(nrings=1, timeout=60, device="cpu"):
    return ParallelContext(ParallelStrategy.from_environment(nrings, timeout), device)


def sparse_rows(rank, device):
    """Rank 1 has none, and the others repeat one."""
    rows = [[4, 1, 1], [], [1, 0]][rank]
    values = torch.arange(2.0 * len(rows)).view(-1, 2) + rank
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, (5, 2), check_invariants=True).to(device)


def every_collective(context, ring, inline):
    rank, ranks, device = context.rank, range(context.nranks), context.device

    def done(collective, *arguments, **options):
        context.wait_compute(ring)
        collective(*arguments, ring_id=ring, use_calc_stream=inline, **options)
        if not inline:
            context.wait_comm(ring)

    def own(rank, rows=context.nranks):
        return torch.arange(4.0 * rows, device=device).view(rows, 4) * (rank + 1)

    src, dst, total = own(rank), torch.empty(0, device=device), sum(map(own, ranks))
    done(context.all_reduce_by_stream, src, dst)
    assert dst.equal(total)
    assert src.equal(own(rank))
    for op, expected in {"mean": total / len(ranks), "max": own(ranks[-1]), "min": own(0)}.items():
        done(context.all_reduce_by_stream, src, dst, op=op)
        assert dst.equal(expected)
    done(context.all_gather, src, dst)
    assert dst.equal(torch.cat([*map(own, ranks)]))
    done(context.reduce_scatter, src, dst)
    assert dst.equal(total[rank : rank + 1])
    done(context.all_reduce_by_stream, *[src.T] * 2)
    assert src.equal(total)
    done(context.broadcast, src := own(rank), ranks[-1])
    assert src.equal(own(ranks[-1]))

    received = [torch.empty(4, rank + peer, device=device).T for peer in ranks]
    done(context.all_to_all, [own(rank, rows=rank + peer) for peer in ranks], received)
    assert torch.cat(received).equal(torch.cat([own(peer, rows=rank + peer) for peer in ranks]))

    src = sparse_rows(rank, device)
    for dst in (torch.zeros(1, device=device).to_sparse(), src):
        done(context.all_reduce_by_stream, src, dst)
        assert dst.to_dense().equal(sum(sparse_rows(each, device).to_dense() for each in ranks))
        assert dst._indices().tolist() == [[4, 1, 1, 1, 0][: 5 if len(ranks) == 3 else 3]]
    src = sparse_rows(rank, device)
    mean = dst.to_dense() / len(ranks)
    done(context.all_reduce_by_stream, src, src, op="mean")
    assert src.to_dense().allclose(mean)


def in_line_and_beside(rank, nranks, kind):
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    with joined(nrings=2, device=device) as context:
        assert (context.rank, context.nranks, context.nrings) == (rank, nranks, 2)
        assert context.get_device_context(1).device == device
        every_collective(context, 0, inline=True)
        every_collective(context, 1, inline=False)
    assert not dist.is_initialized()


@pytest.mark.parametrize("nranks", [1, 2, 3])
def test_every_collective_in_line_and_beside(nranks):
    results(nranks, in_line_and_beside, nranks, "cpu")


def test_a_barrier_waits_for_every_rank_and_for_what_is_under_way(tmp_path):
    def run(rank):
        with joined(nrings=2) as context:
            mean = torch.tensor([float(rank)])
            context.all_reduce_by_stream(mean, mean, 1, use_calc_stream=False, op="mean")
            time.sleep(0.3 * rank)
            (tmp_path / str(rank)).touch()
            context.barrier()
            return len(list(tmp_path.iterdir())), mean.item()

    assert results(2, run) == [(2, 0.5)] * 2


@pytest.mark.parametrize(("op", "cause"), [("avg", "op must be one of"), ("mean", "floating")])
def test_a_reduction_that_cannot_be_done_is_refused(op, cause):
    with ParallelContext() as context, pytest.raises(ValueError, match=cause):
        context.all_reduce_by_stream(*[torch.tensor([1])] * 2, op=op)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_every_collective_on_nccl():
    results(2, in_line_and_beside, 2, "cuda")


def overtaking(rank):
    with joined(nrings=2) as context:
        large, small = torch.ones(1 << 20), torch.ones(1)
        time.sleep(0.3 * rank)
        context.all_reduce_by_stream(large, large, 0, False)
        context.all_reduce_by_stream(large, large, 0, False)  # it must see the first one's sums
        context.all_reduce_by_stream(small, small, 1, False).wait()
        context.wait_comm(0)
        return small.item(), large.unique().tolist()


def test_a_ring_keeps_its_order_and_wait_comm_waits_for_all_of_it():
    assert results(2, overtaking) == [(2, [4])] * 2


def from_endpoints(rank):
    port = int(os.environ.pop("MASTER_PORT"))
    strategy = ParallelStrategy()
    strategy.nranks, strategy.local_rank = 2, rank
    strategy.trainer_endpoints = [f"127.0.0.1:{port + each}" for each in range(2)]
    strategy.current_endpoint = strategy.trainer_endpoints[rank]
    context = ParallelContext(strategy, "cpu")
    context.init()
    value = torch.tensor([rank + 1])
    context.all_reduce_by_stream(value, value, 0, True)
    sockets = psutil.Process().net_connections()
    context.close()
    return value.item(), {each.laddr.ip for each in sockets if each.status == "LISTEN"}


def test_paddles_fields_are_enough_and_one_machine_listens_on_loopback_only():
    assert results(2, from_endpoints) == [(3, {"127.0.0.1"})] * 2


def inside_a_users_world(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(os.environ["STORE"], 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    value = torch.ones(1)
    for _ in range(2):
        with joined(nrings=2) as context:
            context.all_reduce_by_stream(value, value, 1)
    dist.all_reduce(value)
    return value.item()


def test_a_world_that_is_already_set_up_is_used_and_left_standing(tmp_path):
    def run(rank):
        os.environ["STORE"] = str(tmp_path / "store")
        return inside_a_users_world(rank)

    assert results(2, run) == [8, 8]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nranks": 2, "local_rank": 2}, "local_rank must be from 0 to 1"),
        ({"nrings": 0}, "must be at least 1"),
        ({"nranks": 2, "trainer_endpoints": ["a:1"]}, "1 trainer_endpoints for 2 ranks"),
        ({"trainer_endpoints": ["a:1"], "current_endpoint": "b:1"}, "that of rank 0 is a:1"),
        ({"nranks": 2, "trainer_endpoints": ["a", "b"]}, "expected host:port, got 'a'"),
        ({"nranks": 2}, "nowhere to meet"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ParallelContext(ParallelStrategy(**fields)).init()


def test_calls_that_cannot_work_are_refused():
    context, value = ParallelContext(ParallelStrategy(nrings=2)), torch.ones(2)
    with pytest.raises(RuntimeError, match="init"):
        context.wait_comm(0)
    with context:
        for ring in (-1, 2):
            with pytest.raises(ValueError, match="ring_id must be from 0 to 1"):
                context.all_reduce_by_stream(value, value, ring)
        with pytest.raises(ValueError, match="sparse_coo"):
            context.all_reduce_by_stream(value.to_sparse(), value)


def test_ranks_that_disagree_on_the_rings_are_told():
    for outcome in outcomes(2, lambda rank: joined(nrings=1 + rank).init()):
        assert isinstance(outcome, UserError)
        assert "disagree on nrings" in str(outcome)


def with_a_fault(rank, culprit, fault):
    if rank == culprit and fault == "absent":
        time.sleep(60)
    with joined(timeout=2) as context:
        value = torch.ones(1)
        context.all_reduce_by_stream(value, value)
        if rank == culprit:
            time.sleep(60 if fault == "hangs" else 0.1)
            os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
        context.all_reduce_by_stream(value, value, use_calc_stream=False)
        context.wait_comm()


@pytest.mark.parametrize(
    ("culprit", "fault", "message"),
    [
        (2, "absent", "rank 2 did not arrive within 2 s"),
        (0, "absent", "rank 0 did not arrive within 2 s"),
        (1, "dies", "rank 1 died or froze"),
        (0, "dies", "rank 0, or the launcher on its node, died"),
        (2, "freezes", "rank 2 died or froze"),
        (1, "hangs", "rank 1 kept the others waiting for 2 s"),
    ],
)
def test_the_rank_at_fault_is_named_on_every_other(culprit, fault, message):
    others = [rank for rank in range(3) if rank != culprit]
    for outcome in outcomes(3, with_a_fault, culprit, fault, only=others):
        assert isinstance(outcome, PeerFailure)
        assert message in str(outcome)


def slow_leader(rank, fails):
    def work():
        time.sleep(0 if fails else 4)
        if fails:
            raise UserError("is bad", "corpus.txt", 7)
        return {"done": True}

    with joined(timeout=1.5) as context:
        return context.comm.broadcast_from_rank0(work)


def test_the_others_wait_for_rank_0_past_the_timeout_and_share_its_error():
    assert results(2, slow_leader, False) == [{"done": True}] * 2
    assert list(map(str, outcomes(2, slow_leader, True))) == ["corpus.txt:7: is bad"] * 2


def test_the_manuals_script_runs():
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text()
    script = page.partition("```python\n")[2].partition("```")[0]

    def run(rank):
        printed = []
        exec(script, {"print": lambda *values: printed.extend(map(float, values))})
        return printed

    assert results(2, run) == [[0, 1], [1, 1]]


def test_a_rank_that_reaches_the_store_of_the_job_before_comes_again():
    def join(rank):
        if rank == 0:
            earlier = host_store("127.0.0.1", int(os.environ["MASTER_PORT"]))
            earlier.wait(["forerun/greeting/1"])
            del earlier
        with joined() as context:
            return context.comm.sum([1])

    assert results(2, join) == [[2], [2]]


@pytest.mark.parametrize("nranks", [1, 2])
def test_only_a_steps_collectives_among_several_ranks_are_timed_as_exchange(nranks):
    def run(rank):
        with joined() as context:
            tensor, timer = torch.ones(2), context.timer

            def books_exchange(phase, collective):
                with timer.running(seconds := {}), timer.during(phase):
                    collective()
                return "exchange" in seconds

            def start():
                return context.all_reduce_by_stream(tensor, tensor, use_calc_stream=False)

            return [
                books_exchange("forward", start),
                books_exchange("update", start().wait),
                books_exchange("evaluation", lambda: start().wait()),
                books_exchange("backward", lambda: context.broadcast(tensor)),
            ]

    assert results(nranks, run) == [[nranks > 1, nranks > 1, False, False]] * nranks
