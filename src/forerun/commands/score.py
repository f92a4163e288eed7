"""`forerun score` gives a trained DLRM's click probabilities for new logs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.console.messages import show_messages
from forerun.console.progress import progress
from forerun.data.clicks.bags import Shard, gather_bags
from forerun.data.clicks.cells import UNLABELLED
from forerun.data.clicks.encoder import model_folder
from forerun.data.clicks.rows import ClickRows, read_logs
from forerun.data.clicks.unseen import UnseenIds
from forerun.data.corpus.sources import expand
from forerun.distributed.context import ParallelContext
from forerun.distributed.embeddings import DeviceBags
from forerun.files.atomic import atomic_file, check_outputs
from forerun.models.dlrm.files import SavedDlrm
from forerun.models.dlrm.model import DenseLayers
from forerun.settings.dlrm import ScoreSettings
from forerun.tasks.dlrm.metrics import evaluate_clicks

logger = logging.getLogger(__name__)

_BATCH_SIZE, _LINES_PER_WRITE = 4096, 1 << 16


def score(settings: ScoreSettings) -> dict[str, Any]:
    """Return the number of `rows`, and their `probabilities` unless those are streamed to a file.
    If some rows have a label, the result also has the metrics of those `labelled_rows`."""
    show_messages()
    paths = [path for pattern in settings.input_files for path, _ in expand(pattern)]
    check_outputs([settings.output], overwrite=settings.overwrite, inputs=paths)
    saved = SavedDlrm(model_folder(settings.model))
    (layers, tables), features = saved.load(), saved.features

    probabilities, count, unseen = [], 0, UnseenIds(features)
    labelled: list[dict[str, NDArray[Any]]] = []  # An exact AUC needs every logit.
    with ExitStack() as stack, progress("Scoring") as show:
        file = settings.output and stack.enter_context(atomic_file(settings.output))
        for hashed, done in read_logs(paths, features.columns, needs_labels=False):
            rows = features.with_table_rows(hashed)
            logits = _logits(layers, tables, features.columns.mean_pooled, rows)
            if file:
                parts = as_csv(logits.sigmoid().numpy(), header=not count)
                file.writelines(part.encode() for part in parts)
            else:
                probabilities.append(logits.sigmoid().numpy())
            if rows.labels is not None:
                labelled.append(_labelled_part(rows, logits))
            unseen.add(rows, np.arange(len(rows)))
            count += len(rows)
            show(done, "")

    unseen.log("in these rows")
    result = {"rows": count, **_metrics(labelled, count), **unseen.summary()}
    return result | ({"probabilities": np.concatenate(probabilities)} if probabilities else {})


def _labelled_part(rows: ClickRows, logits: Tensor) -> dict[str, NDArray[Any]]:
    arrays: dict[str, Any] = {"logits": logits.numpy(), "labels": rows.labels}
    arrays |= {"weights": rows.weights, "users": rows.users}
    has_label = rows.labels != UNLABELLED
    return {name: array[has_label] for name, array in arrays.items() if array is not None}


def _metrics(parts: Sequence[dict[str, NDArray[Any]]], rows: int) -> dict[str, Any]:
    if not parts:
        return {}
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    logits, labels = (torch.from_numpy(arrays.pop(name)) for name in ("logits", "labels"))
    if len(labels) < rows:
        message = "%d of %d rows have no label; the metrics are those of the other %d"
        logger.warning(message, rows - len(labels), rows, len(labels))
    with ParallelContext() as context:
        metrics, bins = evaluate_clicks(logits, labels, context, **arrays)
    return {"labelled_rows": len(labels), **metrics, "calibration_bins": bins}


def as_csv(probabilities: NDArray[np.float32], *, header: bool = True) -> Iterator[str]:
    if header:
        yield "probability\n"
    for first in range(0, len(probabilities), _LINES_PER_WRITE):
        yield "".join(map("{:.7g}\n".format, probabilities[first:][:_LINES_PER_WRITE].tolist()))


@torch.no_grad()
def _logits(
    layers: DenseLayers, tables: Sequence[Tensor], mean_pooled: Sequence[bool], rows: ClickRows
) -> Tensor:
    logits = []
    for indices in np.array_split(np.arange(len(rows)), -(-len(rows) // _BATCH_SIZE)):
        pooled = torch.empty(len(indices), len(tables), layers.config.embedding_dim)
        for index, table in enumerate(tables):
            bags = gather_bags(rows, indices, [Shard(index, 0, len(table))])
            pooled[:, index] = DeviceBags.from_bags(bags, table.device).sums(table)
            if mean_pooled[index]:
                pooled[:, index] /= torch.from_numpy(np.diff(bags.offsets))[:, None]
        logits.append(layers(torch.from_numpy(rows.dense[indices]), pooled))
    return torch.cat(logits)
