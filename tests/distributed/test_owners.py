import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import results
from torch import nn

from forerun import ParallelContext, ParallelStrategy, discover
from forerun.distributed.owners import MatrixOwners, assign_owners
from forerun.distributed.parallelize import parallelize
from forerun.distributed.shards import full_tensor, local_rows, to_local
from forerun.settings.training import ExchangeSettings


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(2, 40))
def test_every_matrix_has_one_owner_and_the_loads_are_even(sizes, nranks):
    shares = assign_owners(sizes, nranks, sharded=True)
    assert sorted(index for share in shares for index in share) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes)
    is_mostly_padding = nranks * max(loads) > 2 * sum(sizes)
    assert assign_owners(sizes, nranks, sharded=False) == (None if is_mostly_padding else shares)


def round_trip(rank):
    """Two matrices on three ranks: the last owns neither, and has no row of the first."""
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 5, bias=False))
    started_as = [each.tolist() for each in model.parameters()]
    with ParallelContext(ParallelStrategy.from_cluster(discover(), 1, 30)) as context:
        parallelize(model, list(model), ExchangeSettings(sharding="fsdp"), context)
        matrices = [each.detach() for each in model.parameters()]
        wholes = list(map(full_tensor, matrices))
        owners = MatrixOwners(matrices, torch.float32, context)
        owned = owners.collect(list(map(to_local, matrices)))
        flipped = owners.distribute([each.flip(0) for each in owned])
        for found, whole, matrix in zip(flipped, wholes, matrices, strict=True):
            assert torch.equal(found, local_rows(whole.flip(0), matrix))
    return started_as, [each.tolist() for each in wholes], owners.owned


def test_sharded_matrices_start_as_rank_0s_and_reach_their_owners_whole():
    started_as, wholes, owned = zip(*results(3, round_trip), strict=True)
    assert wholes == (started_as[0],) * 3 and started_as[1] != started_as[0]
    assert owned == ([1], [0], [])
