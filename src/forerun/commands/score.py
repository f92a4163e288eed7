"""`forerun score` gives a trained DLRM's click probabilities for new logs."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.console.messages import show_messages
from forerun.console.progress import progress
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.rows import ClickRows, read_logs
from forerun.data.corpus.sources import expand
from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import DeviceBags
from forerun.files.atomic import atomic_file, check_outputs
from forerun.files.hub import ModelFiles
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.dlrm.model import DenseLayers
from forerun.settings.dlrm import ScoreSettings
from forerun.tasks.dlrm.task import click_metrics

_BATCH_SIZE, _LINES_PER_WRITE = 4096, 1 << 16


def score(settings: ScoreSettings) -> dict[str, Any]:
    """Return the number of `rows`, and their `probabilities` unless those are streamed to a file.
    If every row has a label, the result also has `auc` and `log_loss`."""
    show_messages()
    paths = [path for pattern in settings.input_files for path, _ in expand(pattern)]
    check_outputs([settings.output], overwrite=settings.overwrite, inputs=paths)
    folder = ModelFiles(settings.model.absolute()).folder
    assert folder
    saved = SavedDlrm(folder)
    layers, tables = saved.load()

    probabilities, count = [], 0
    labelled: list[tuple[Tensor, Tensor]] | None = []  # An exact AUC needs every logit.
    with ExitStack() as stack, progress("Scoring") as show:
        file = settings.output and stack.enter_context(atomic_file(settings.output))
        for rows, done in read_logs(paths, saved.features.columns, needs_labels=False):
            logits = torch.cat(_logits(layers, tables, saved.features.with_table_rows(rows)))
            if file:
                parts = as_csv(logits.sigmoid().numpy(), header=not count)
                file.writelines(part.encode() for part in parts)
            else:
                probabilities.append(logits.sigmoid().numpy())
            if labelled is None or rows.labels is None:
                labelled = None
            else:
                labelled.append((logits, torch.from_numpy(rows.labels)))
            count += len(rows)
            show(done, "")

    result: dict[str, Any] = {"rows": count}
    if labelled:
        logits, labels = map(torch.cat, zip(*labelled, strict=True))
        with ParallelContext() as context:
            result |= click_metrics(logits, labels, context)
    return result | ({"probabilities": np.concatenate(probabilities)} if probabilities else {})


def as_csv(probabilities: NDArray[np.float32], *, header: bool = True) -> Iterator[str]:
    if header:
        yield "probability\n"
    for first in range(0, len(probabilities), _LINES_PER_WRITE):
        yield "".join(map("{:.7g}\n".format, probabilities[first:][:_LINES_PER_WRITE].tolist()))


@torch.no_grad()
def _logits(layers: DenseLayers, tables: list[Tensor], rows: ClickRows) -> list[Tensor]:
    logits = []
    for indices in np.array_split(np.arange(len(rows)), -(-len(rows) // _BATCH_SIZE)):
        pooled = []
        for index, table in enumerate(tables):
            bags = gather_bags(rows, indices, [Shard(index, 0, len(table))])
            pooled.append(DeviceBags.from_bags(bags, table.device).sums(table))  # [samples, dim]
        logits.append(layers(torch.from_numpy(rows.dense[indices]), torch.stack(pooled, dim=1)))
    return logits
