"""TorchRec's DLRM of the same shape, on the same rows, in each of the set-ups that may be fastest.

Its tables have FBGEMM's fused row-wise Adagrad, and its batches are made beforehand.
"""

import logging
import warnings
from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim import RowWiseAdagrad, apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.batches import RowSet, rank_slices
from forerun.models.dlrm.model import DlrmConfig
from forerun.tasks.dlrm.hybrid import HybridDlrm

CPU = torch.device("cpu")
SET_UPS = {
    "TorchRec, its own plan": (None, 25, False),
    "TorchRec, pipelined": (None, 25, True),
    "TorchRec, pipelined, 1 MB buckets": (None, 1, True),
    "TorchRec, the same, table-wise": (["table_wise"], 1, True),
}


def torchrec_steps(
    like: HybridDlrm, rows: RowSet, size: int, rate: float
) -> dict[str, Callable[[int], None]]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    names, store = list(rows.store.features.columns.categorical), rows.store
    ids, batches = store.ids.reshape(len(store), -1), []
    for numbers, _ in islice(rows.shuffled(size, 0, Cursor()), len(rows) // size):
        own = numbers[rank_slices(size, dist.get_world_size())[dist.get_rank()]]
        values = torch.from_numpy(ids[own].T.astype(np.int64).ravel())
        batches.append(
            (torch.from_numpy(store.dense[own]), values, torch.tensor(store.labels[own]))
        )

    def fresh(dense: torch.Tensor, values: torch.Tensor, labels: torch.Tensor) -> Batch:
        lengths = torch.ones(len(values), dtype=torch.int32)
        return Batch(dense, KeyedJaggedTensor(names, values, lengths=lengths), labels)

    return {
        name: _steps(
            like.config, names, (fresh(*each) for each in cycle(batches)), size, rate, *how
        )
        for name, how in SET_UPS.items()
    }


def _steps(config: DlrmConfig, names, batches, size, rate, sharding, bucket_megabytes, pipelined):
    tables = [
        EmbeddingBagConfig(rows, config.embedding_dim, name, feature_names=[name])
        for name, rows in zip(names, config.table_rows, strict=True)
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    widths = config.bottom_widths[1:], config.top_widths[1:]
    cross = (config.cross_layers, config.cross_rank) if config.cross_layers else ()
    kind = DLRM_DCN if cross else DLRM
    model = DLRMTrain(kind(bags, config.dense_features, *widths, *cross, dense_device=CPU))
    dense = sum(each.numel() for each in model.parameters() if not each.is_meta)
    assert dense == config.dense_parameters, "the peer has another shape"
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": rate})
    ranks = dist.get_world_size()
    planner = EmbeddingShardingPlanner(
        Topology(ranks, "cpu"),
        size // ranks,
        constraints=sharding and {name: ParameterConstraints(sharding) for name in names},
    )
    model = DistributedModelParallel(
        model,
        device=CPU,
        plan=planner.collective_plan(model, get_default_sharders(), dist.group.WORLD),
        data_parallel_wrapper=DefaultDataParallelWrapper(bucket_cap_mb=bucket_megabytes),
    )
    unfused = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adagrad(unfused.values(), rate, fused=True)
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU) if pipelined else None

    def run(steps: int) -> None:
        for _ in range(steps):
            if pipeline:
                loss, *_ = pipeline.progress(batches)
            else:
                optimizer.zero_grad()
                loss, _ = model(next(batches))
                loss.backward()
                optimizer.step()
        assert loss.isfinite()

    return run
