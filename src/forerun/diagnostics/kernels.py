"""The fast paths of a step, each beside the same arithmetic written plainly in fp32."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.data.batching.ragged import ranges
from forerun.diagnostics import synthetic
from forerun.distributed.context import ParallelContext
from forerun.distributed.placement import TableSpec, place
from forerun.models import losses
from forerun.models.dlrm.model import DenseLayers, DlrmConfig, initialize_rows, table_name
from forerun.models.heads import PretrainingModel, collate_masked
from forerun.models.registry import config_class, empty_model
from forerun.models.rotary import RotaryLayout
from forerun.settings.training import OptimizerSettings
from forerun.tasks.agreement import compare_with_plain
from forerun.tasks.dlrm.batches import collate
from forerun.tasks.dlrm.hybrid import HybridDlrm
from forerun.tasks.execution import Execution
from forerun.training import hardware
from forerun.training.optim import muon
from forerun.training.optim.optimizers import ParameterRole, make_optimizers
from forerun.training.optim.sparse import ADAGRAD_EPSILON
from forerun.training.optim.updater import DenseUpdater, DeviceUpdater, Outcome

# These bound the error of a tensor, relative to its norm. A fault gives an error near 1.
TOLERANCES = {"fp32": 1e-3, "tf32": 0.1, "fp16": 1e-2, "bf16": 5e-2}
# Some sequences are shorter than ModernBERT's window, and some several times as long.
LENGTHS = np.array([300, 3, 129, 64, 17, 256, 70, 185])
_VOCAB_SIZE = 1000


class Comparison(NamedTuple):
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # An error that is NaN fails too.


def largest_error(found: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Return the largest distance within a pair, relative to the norm of the expected tensor."""
    errors = [
        a.detach().cpu().float().dist(b.detach()) / b.detach().norm().clamp(min=1e-30)
        for a, b in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


def attention(execution: Execution, *, windowed: bool) -> Comparison:
    """Compare the execution's layout with a softmax over all tokens under a dense mask."""
    model, batch = _model("modernbert"), synthetic.masked_batch(LENGTHS, _VOCAB_SIZE)
    layout = execution.collator(model, training=False)(batch, batch.masked_positions).layout
    assert isinstance(layout, RotaryLayout) and model.config.rotary_window
    sequence = torch.from_numpy(np.repeat(np.arange(len(LENGTHS)), LENGTHS))
    position = torch.from_numpy(ranges(0, LENGTHS))
    allowed = sequence[:, None] == sequence
    if windowed:
        allowed &= (position[:, None] - position).abs() <= model.config.rotary_window

    shape = len(sequence), model.config.num_attention_heads, model.config.head_size
    inputs = [torch.randn(shape), torch.randn(shape[0], 2, *shape[1:])]
    queries, keys_values = (each.requires_grad_() for each in inputs)
    scores = torch.einsum("qhd,khd->hqk", queries, keys_values[:, 0]) / shape[2] ** 0.5
    shares = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", shares, keys_values[:, 1])

    moved = _moved(inputs, execution.device, hardware.DTYPES[execution.precision])
    found = (layout.local if windowed else layout).attend(moved[0], moved[1], 0.0)
    return _compare_with_gradients(found, moved, expected, inputs, execution.precision)


def attention_dropout(execution: Execution) -> Comparison:
    """The draws cannot be repeated plainly. But the result is linear in the values, so if both
    passes drop the same, `result * upstream` and `values * gradient` have one sum over tokens."""
    model, batch = _model("bert"), synthetic.masked_batch(LENGTHS, _VOCAB_SIZE)
    layout = execution.collator(model, training=False)(batch, batch.masked_positions).layout
    shape = int(LENGTHS.sum()), model.config.num_attention_heads, model.config.head_size
    inputs = [torch.randn(shape), torch.randn(shape[0], 2, *shape[1:]), torch.randn(shape)]
    dtype, tolerance = hardware.DTYPES[execution.precision], TOLERANCES[execution.precision]
    queries, keys_values, upstream = _moved(inputs, execution.device, dtype)
    result = layout.attend(queries, keys_values, 0.5)
    if torch.allclose(result, layout.attend(queries, keys_values, 0.0), atol=tolerance):
        raise ArithmeticError("nothing was dropped")
    (gradient,) = torch.autograd.grad(result, keys_values, upstream)
    found = (keys_values.float() * gradient)[:, 1].sum(0)
    expected = (result.float() * upstream).sum(0).cpu()
    return Comparison(largest_error([found], [expected]), tolerance)


def cross_entropy(execution: Execution) -> Comparison:
    """Compare the loss that never holds all the logits with torch's own."""
    inputs = [torch.randn(200, 64), torch.randn(9000, 64) / 8, torch.randn(9000)]
    labels = torch.randint(9000, (200,)).masked_fill(torch.rand(200) < 0.1, losses.NO_LABEL)
    logits = F.linear(*(each.requires_grad_() for each in inputs))
    expected = F.cross_entropy(logits, labels, ignore_index=losses.NO_LABEL, reduction="sum")
    states, weight, bias = moved = _moved(inputs, execution.device, torch.float32)
    with execution.autocast():
        found = losses.chunked_cross_entropy(states, weight, bias, labels.to(execution.device))
    return _compare_with_gradients(found, moved, expected, inputs, execution.precision)


def encoder_step(execution: Execution, architecture: str) -> Comparison:
    """Make the comparison with which a run guards its own fast paths."""
    model, batch = _model(architecture), synthetic.masked_batch(LENGTHS, _VOCAB_SIZE)
    model.initialize(torch.Generator().manual_seed(0))
    agreement = compare_with_plain(
        model.train(),
        execution,
        lambda each: collate_masked(each.collator(model, training=True), batch),
    )
    return Comparison(max(agreement.loss_error, agreement.gradient_error), agreement.tolerance)


def optimizer(name: str, precision: str, context: ParallelContext) -> Comparison:
    """Compare how far two steps of a run's optimizer move some matrices. The ranks share Muon's."""
    settings, lr = OptimizerSettings.from_mapping({"optimizer": name}), 0.01
    starts = [torch.randn(shape) for shape in ((64, 96), (64, 96), (128, 48), (32, 80), (48, 64))]
    parameters = [nn.Parameter(each.to(context.device, copy=True)) for each in starts]
    roles = dict.fromkeys(parameters, ParameterRole(is_hidden_matrix=True))
    roles[nn.Parameter(parameters[0].new_zeros(1))] = ParameterRole()  # A model has a bias too.
    fast = make_optimizers(roles, settings, precision, context)[-1]
    for group in fast.param_groups:
        group["lr"] = lr
    gradients = [torch.randn(2, *each.shape) for each in starts]
    for step in range(2):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient[step].to(context.device, copy=True)
        fast.step()

    plain, expected = _plain_muon if name == "muon" else _plain_adamw, []
    for start, steps in zip(starts, gradients, strict=True):
        weight = start
        for update in plain(steps, fast.param_groups[0]):
            weight = weight * (1 - lr * settings.weight_decay) - lr * update
        expected.append(weight - start)
    found = [each.detach().cpu() - start for each, start in zip(parameters, starts, strict=True)]
    is_narrow = (name, precision) == ("muon", "bf16")  # Five iterations compound the rounding.
    tolerance = 2 * TOLERANCES["bf16"] if is_narrow else TOLERANCES["fp32"]
    return Comparison(largest_error(found, expected), tolerance)


def updates_on_device(name: str, device: torch.device) -> Comparison:
    """Compare the device's clipping, loss scale and skipping with the host's, over three steps of
    which the second has a gradient that is not finite."""
    settings = OptimizerSettings.from_mapping({"optimizer": name})
    start, batches = nn.Linear(48, 64), torch.randn(3, 128, 48)
    batches[1, 0, 0] = torch.nan

    def moves(kind: type[DenseUpdater], device: torch.device) -> tuple[list[Tensor], list[Outcome]]:
        model, outcomes = deepcopy(start).to(device), []
        roles = {each: ParameterRole(each.ndim == 2) for each in model.parameters()}
        optimizers = make_optimizers(roles, settings, "fp32")
        updater = kind(model, optimizers, max_grad_norm=1.0, scale_loss=True)
        for batch in batches:
            updater.backward(model(batch.to(device)).square().sum())
            outcome = updater.step(0.01)
            outcomes.append(outcome() if callable(outcome) else outcome)
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return [after.cpu() - before for after, before in pairs], outcomes

    found, outcomes = moves(DeviceUpdater, device)
    expected, expected_outcomes = moves(DenseUpdater, torch.device("cpu"))
    if outcomes != expected_outcomes:
        raise ArithmeticError(f"the steps ended as {', '.join(each.name for each in outcomes)}")
    return Comparison(largest_error(found, expected), TOLERANCES["fp32"])


def _plain_muon(gradients: Tensor, group: dict[str, Any]) -> Iterable[Tensor]:
    """Newton and Schulz's iteration is a polynomial of the singular values, so apply it there."""
    momentum, (a, b, c) = torch.zeros_like(gradients[0]), muon.NEWTON_SCHULZ
    for gradient in gradients:
        momentum = gradient.lerp(momentum, group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"])
        left, values, right = torch.linalg.svd(direction / direction.norm(), full_matrices=False)
        for _ in range(muon.ITERATIONS):
            values = a * values + b * values**3 + c * values**5
        yield muon.ADAMW_UPDATE_RMS * max(gradient.shape) ** 0.5 * (left * values) @ right


def _plain_adamw(gradients: Tensor, group: dict[str, Any]) -> Iterable[Tensor]:
    mean = square = torch.zeros_like(gradients[0])
    beta1, beta2 = group["betas"]
    for step, gradient in enumerate(gradients, 1):
        mean, square = gradient.lerp(mean, beta1), gradient.square().lerp(square, beta2)
        yield mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])


def dlrm(device: torch.device, *, tf32: bool, cross_layers: int = 0) -> Comparison:
    """Compare one rank's hand-written backward pass and row-wise Adagrad with autograd."""
    config, lr = DlrmConfig(4, [300] * 3, 16, [32], [64, 32], cross_layers, 8), 0.01
    rows: Any = synthetic.click_rows(1024, config.dense_features, 3, 300)
    labels = torch.from_numpy(rows.labels).float()
    specs = [TableSpec(str(index), size, 1) for index, size in enumerate(config.table_rows)]
    placement = place(specs, 1, row_bytes=1, rank_bytes=1 << 30, replicate_up_to=0)
    with ParallelContext(device=device) as alone:
        options: dict[str, Any] = {"optimizer": "adagrad", "table_rate_factor": 1, "overlap": True}
        model = HybridDlrm(config, placement, alone, tf32=tf32, **options)
        model.initialize(seed=0)
        batch = collate(rows, np.arange(len(rows)), placement, alone)
        model.backward(F.binary_cross_entropy_with_logits(model.logits(batch), batch.labels))
        model.step(lr)
        model.flush()

    dense, tables = DenseLayers(config), [torch.empty(size, 16) for size in config.table_rows]
    dense.initialize(seed=0)
    cells = np.repeat(np.arange(rows.counts.size), rows.counts.ravel())
    lookups = torch.zeros(rows.counts.size, 300)  # [samples * tables, table rows]
    at = torch.from_numpy(cells), torch.from_numpy(rows.ids.astype(np.int64))
    lookups.index_put_(at, torch.ones(()), accumulate=True)
    for index, table in enumerate(tables):
        initialize_rows(table, 0, index, 0)
    stacked = torch.stack(tables).requires_grad_()
    pooled = torch.einsum("str,trd->std", lookups.view(len(rows), len(tables), -1), stacked)
    F.binary_cross_entropy_with_logits(
        dense(torch.from_numpy(rows.dense), pooled), labels
    ).backward()
    assert stacked.grad is not None
    steps = -lr * stacked.grad / (stacked.grad.square().mean(2, True).sqrt() + ADAGRAD_EPSILON)

    weights: dict[str, Any] = model.weights()
    found = [weights[table_name(i)].tensor.cpu() - table for i, table in enumerate(tables)]
    found += [layer.gradient for layer in (*model.schedule.bottom, *model.schedule.top)]
    gradients = [
        torch.cat([each.grad.flatten() for each in layer.parameters() if each.grad is not None])
        for layer in (*dense.bottom, *dense.cross, *dense.top)
    ]
    error = largest_error(found, [*steps, *gradients])
    return Comparison(error, TOLERANCES["tf32" if tf32 else "fp32"])


def collectives(context: ParallelContext) -> Comparison:
    """Every rank draws all the ranks' inputs, and so knows each collective's result."""
    rank, nranks, device = context.rank, context.nranks, context.device
    inputs = torch.randint(100, (nranks, nranks, 1 << 12)).float()  # [sender, receiver, values]
    expected = [inputs.sum(0), inputs[-1], inputs.flatten(0, 1), inputs.sum(0)[rank : rank + 1]]
    expected.append(inputs[:, rank])
    errors = []
    for inline in (True, False):
        mine, found = (
            inputs[rank].to(device),
            [torch.zeros_like(x, device=device) for x in expected],
        )
        found[1].copy_(mine)
        context.wait_compute()
        context.all_reduce_by_stream(mine, found[0], 0, inline)
        context.broadcast(found[1], nranks - 1, 0, inline)
        context.all_gather(mine, found[2], 0, inline)
        context.reduce_scatter(mine, found[3], 0, inline)
        context.all_to_all(list(mine), list(found[4]), 0, inline)
        context.wait_comm()
        errors.append(largest_error(found, expected))
    return Comparison(float(np.max(errors)), 0.0)


def _model(architecture: str) -> PretrainingModel:
    """A ModernBERT's first layer is global and the others local. Heads have their usual size."""
    config = config_class(architecture).of_size("mini", _VOCAB_SIZE).with_dropout(0.0)
    return empty_model(replace(config, num_hidden_layers=3))


def _moved(tensors: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [each.detach().to(device, dtype, copy=True).requires_grad_() for each in tensors]


def _compare_with_gradients(
    found: Tensor,
    found_inputs: Sequence[Tensor],
    expected: Tensor,
    expected_inputs: Sequence[Tensor],
    precision: str,
) -> Comparison:
    upstream = torch.rand_like(expected) + 0.5
    error = largest_error(
        [found, *torch.autograd.grad(found, found_inputs, upstream.to(found))],
        [expected, *torch.autograd.grad(expected, expected_inputs, upstream)],
    )
    return Comparison(error, TOLERANCES[precision])
