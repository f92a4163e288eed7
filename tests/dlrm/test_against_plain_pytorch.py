"""Every way to spread a DLRM gives the losses of one written plainly, with autograd."""

import csv
from itertools import islice
from pathlib import Path

import clicks
import pytest
import torch
from ranks import results
from safetensors.torch import load_file
from samples import read_lines
from sklearn.metrics import roc_auc_score
from torch import nn

import forerun
from forerun.data.batching.sampling import Cursor
from forerun.data.clicks.batches import hold_out
from forerun.data.clicks.cells import hash_of
from forerun.models.dlrm.model import DenseLayers, DlrmConfig, initialize_rows

STEPS, BATCH, HELD_OUT, DIM, SEED = 24, 29, 30, 8, 5
ROWS = {"user_id": 150, "item": 30, "day": 4, "tags": 20}
COMMON = {
    "device": "cpu",
    "seed": SEED,
    "num_train_steps": STEPS,
    "global_batch_size": BATCH,
    "print_steps": 1,
    "eval_steps": 10,
    "embedding_dim": DIM,
    "bottom_mlp": [12],
    "top_mlp": [16, 10],
    "table_rows": list(ROWS.values()),
    "table_rate_factor": 3,
    "ignored_columns": "weight",
}
TIGHT = {"table_memory_gb": 4e-6}  # room for about 120 rows, so user_id is split
WAYS = {
    "overlapped": {},
    "blocking": {"overlap": False},
    "one ring, nothing replicated": {"nrings": 1, "max_replicated_rows": 0},
    "all replicated": {"max_replicated_rows": 1000},
    "split": TIGHT,
    "sgd": {"optimizer": "sgd", **TIGHT},
    "fewer rows than ranks": {"global_batch_size": 2, "optimizer": "sgd", "learning_rate": 0.05},
    "cross network, means and weights": {
        "interaction": "dcn",
        "cross_layers": 2,
        "cross_rank": 3,
        "pooling": "mean",
        "weight_column": "weight",
        "ignored_columns": (),
        **TIGHT,
    },
}


class PlainDlrm(nn.Module):
    def __init__(self, is_dcn):
        """The variant with the cross network also takes means, and weighs its rows."""
        super().__init__()
        self.is_dcn, width, crosses = is_dcn, 5 * DIM, 2 if is_dcn else 0
        self.cross = nn.ModuleList(
            nn.ModuleDict({"down": nn.Linear(width, 3, bias=False), "up": nn.Linear(3, width)})
            for _ in range(crosses)
        )
        self.bottom = nn.ModuleList([nn.Linear(2, 12), nn.Linear(12, DIM)])
        first = nn.Linear(width if is_dcn else DIM + 10, 16)
        self.top = nn.ModuleList([first, nn.Linear(16, 10), nn.Linear(10, 1)])
        self.tables = nn.ModuleList(nn.Embedding(rows, DIM) for rows in ROWS.values())
        start = DenseLayers(DlrmConfig(2, list(ROWS.values()), DIM, [12], [16, 10], crosses, 3))
        start.initialize(SEED)
        self.load_state_dict(start.state_dict(), strict=False)
        for index, table in enumerate(self.tables):
            initialize_rows(table.weight.detach(), SEED, index, 0)

    def forward(self, row):
        numbers = torch.tensor([float(row[name] or 0) for name in ("price", "age")])
        x = self.bottom[1](self.bottom[0](numbers.sign() * numbers.abs().log1p()).relu()).relu()
        vectors = [x]
        for table, (name, rows) in zip(self.tables, ROWS.items(), strict=True):
            ids = [hash_of(value) % rows for value in row[name].split("|")]
            found = table(torch.tensor(ids))
            vectors.append(found.mean(0) if self.is_dcn else found.sum(0))
        if self.is_dcn:
            x = x0 = torch.cat(vectors)
            for layer in self.cross:
                x = x0 * layer["up"](layer["down"](x)) + x
        else:
            dots = [vectors[i] @ vectors[j] for i in range(5) for j in range(i)]
            x = torch.cat([x, torch.stack(dots)])
        return self.top[2](self.top[1](self.top[0](x).relu()).relu())[0]

    def weights(self, rows):
        return torch.tensor([float(row["weight"]) if self.is_dcn else 1.0 for row in rows])

    def loss(self, rows, all_rows):
        labels = torch.tensor([float(row["label"]) for row in rows])
        loss = nn.BCEWithLogitsLoss(self.weights(rows) / self.weights(all_rows).mean())
        return loss(torch.stack([self(row) for row in rows]), labels)


def plain_run(log, rates, optimizer, batch_size, is_dcn):
    rows, model = list(csv.DictReader(log.read_text().splitlines())), PlainDlrm(is_dcn)
    training, held_out = hold_out(rows, HELD_OUT, SEED)
    batches = islice(training.shuffled(batch_size, SEED, Cursor()), STEPS)
    losses, squares = [], dict.fromkeys(model.parameters(), 0)
    for rate, (numbers, _) in zip(rates, batches, strict=True):
        model.zero_grad()
        (loss := model.loss([rows[number] for number in numbers], rows)).backward()
        losses.append(loss.item())
        for name, weight in model.named_parameters():
            step, is_table = weight.grad, name.startswith("tables")
            if optimizer == "adagrad":
                squares[weight] += step.square().mean(1, True) if is_table else step.square()
                step = step / (squares[weight].sqrt() + 1e-8)
            weight.data -= rate * (3 if is_table else 1) * step
    scored = [rows[number] for number in next(held_out.in_order(HELD_OUT))]
    logits, labels = [model(row).item() for row in scored], [int(row["label"]) for row in scored]
    return (
        losses,
        model.state_dict(),
        roc_auc_score(labels, logits, sample_weight=model.weights(scored)),
        model.loss(scored, scored).item(),
    )


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = clicks.write_small_log(tmp_path_factory.mktemp("log") / "clicks.csv")
    lines = enumerate(path.read_text().splitlines())
    path.write_text("".join(f"{line},{n % 5 * 10 if n else 'weight'}\n" for n, line in lines))
    return path


@pytest.fixture(scope="module")
def check(log):
    known = {}

    def check(settings, summary):
        settings = forerun.DlrmSettings(**settings)
        lines = read_lines(settings.output_dir / "metrics.jsonl")
        assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
        rates = tuple(line["learning_rate"] for line in lines)
        key = rates, settings.optimizer, settings.global_batch_size, settings.interaction == "dcn"
        if key not in known:
            known[key] = plain_run(log, *key)
        losses, weights, auc, log_loss = known[key]
        assert [line["loss"] for line in lines] == pytest.approx(losses, abs=1e-5)
        assert (summary["auc"], summary["log_loss"]) == pytest.approx((auc, log_loss), abs=1e-5)
        exported = load_file(Path(summary["model"], "model.safetensors"))
        torch.testing.assert_close(exported, dict(weights), atol=1e-4, rtol=0)
        assert max(losses) - min(losses) > 0.05

    return check


def train_each(rank, jobs):
    return [forerun.dlrm(forerun.DlrmSettings(**job)) for job in jobs]


@pytest.mark.parametrize("nranks", [1, 2, 3])
def test_losses_weights_and_metrics_agree(log, check, tmp_path, nranks):
    jobs = [
        {**COMMON, **way, "train_files": log, "output_dir": tmp_path / str(index)}
        | ({"table_memory_gb": None} if nranks == 1 else {})
        for index, way in enumerate(WAYS.values())
    ]
    for some in (jobs[:3], jobs[3:5], jobs[5:]):
        first, *others = results(nranks, train_each, some)
        assert others == [first] * (nranks - 1)
        for job, summary in zip(some, first, strict=True):
            check(job, summary)
    if nranks > 1:
        index = tmp_path / "4" / "checkpoints" / f"step-{STEPS}" / "model.safetensors.index.json"
        assert index.read_text().count('"tables.0.weight[') == nranks


def test_they_agree_across_resumes_on_other_world_sizes(log, check, tmp_path):
    job = {**COMMON, "train_files": log, "output_dir": tmp_path}
    legs = [
        (2, {"stop_after_step": 7, **TIGHT}),
        (3, {"stop_after_step": 13, "max_replicated_rows": 30, "overlap": False}),
        (2, {"stop_after_step": 18, "max_replicated_rows": 0, **TIGHT}),
        (1, {}),
    ]
    for nranks, leg in legs:
        (summary,), *_ = results(nranks, train_each, [job | leg])
        assert summary["step"] == leg.get("stop_after_step", STEPS)
    check(job, summary)
