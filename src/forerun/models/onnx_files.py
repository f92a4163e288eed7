"""Writing any module as ONNX, and checking in onnxruntime that the file computes what it should."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from forerun.files.errors import UserError
from forerun.files.extras import import_extra

logger = logging.getLogger(__name__)

ONNX_FILE = "model.onnx"
ONNX_FILES = ONNX_FILE, f"{ONNX_FILE}.data"
"""A model of over 2 GB has its weights in the second."""
OPSET = 18
# These are limits of the error's norm, as a share of the outputs' norm.
_FP32_LIMIT, _INT8_WARNING, _INT8_LIMIT = 1e-3, 0.1, 0.5
_LOUD_LIBRARIES = ("", "torch.onnx", "torch.export", "torch._dynamo", "onnxscript", "onnx_ir")


class Sample(NamedTuple):
    """A batch and what the original makes of it, each by its name in the ONNX file."""

    inputs: Mapping[str, Tensor]
    """These are in the order of the module's arguments."""
    outputs: Mapping[str, Tensor]
    """These are in the order of its results. NaN marks padding, which is not compared."""


def require_onnx() -> None:
    """Name a missing extra before any time is spent."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "--format onnx")


def write_onnx(
    folder: Path,
    module: nn.Module,
    samples: Sequence[Sample],
    axes: Mapping[str, Mapping[int, str]],
    *,
    int8: bool = False,
) -> float:
    """Write `ONNX_FILE` into a folder that is being staged, and return its largest relative error.

    `axes` names each input's dimensions that may vary. The first sample is traced, and needs at
    least 2 along each of those. The others should have other sizes, so that a size which the trace
    has fixed comes to light.
    """
    require_onnx()
    path = folder / ONNX_FILE
    with _libraries_muted():
        _trace(module.eval(), samples[0], axes).save(path)
    error = _largest_error(path, samples)
    if not error <= _FP32_LIMIT:
        cause = f"in onnxruntime the model's outputs are off by {error:.2%}, so nothing is written"
        raise UserError(cause)
    if int8:
        with _libraries_muted():
            _quantize(path)
        if not (error := _largest_error(path, samples)) <= _INT8_LIMIT:
            raise UserError(f"in int8 the model's outputs are off by {error:.0%}; leave out --int8")
        if error > _INT8_WARNING:
            logger.warning("in int8 the outputs are off by %.0f%%; score it first", 100 * error)
    logger.info("In onnxruntime its outputs differ from the original's by %.2g%%.", 100 * error)
    return error


def _trace(module: nn.Module, sample: Sample, axes: Mapping[str, Mapping[int, str]]) -> Any:
    try:
        return torch.onnx.export(
            _Positional(module).eval(),
            (list(sample.inputs.values()),),
            input_names=list(sample.inputs),
            output_names=list(sample.outputs),
            dynamic_shapes=([dict(axes.get(name, {})) for name in sample.inputs],),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"torch cannot write this model as ONNX ({reason})") from error


class _Positional(nn.Module):
    """`dynamic_shapes` must mirror the signature, so every module is given the same one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.module(*inputs)


def _quantize(path: Path) -> None:
    """Store the matrices in int8. Activations are quantized as they come, which needs no data."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, weights = onnx.load(path), path.with_name(ONNX_FILES[1])
    del model.graph.value_info[:]  # The quantizer transposes matrices, and these would disagree.
    weights.unlink(missing_ok=True)
    # Without VNNI, x86 sums products in 16 bits, which weights of the full range would overflow.
    quantize_dynamic(model, path, per_channel=True, reduce_range=True)


def _largest_error(path: Path, samples: Sequence[Sample]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    errors = []
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for inputs, outputs in samples:
            results = session.run(list(outputs), {k: v.numpy() for k, v in inputs.items()})
            actual = np.concatenate([each.ravel() for each in results])
            expected = np.concatenate([each.numpy().ravel() for each in outputs.values()])
            is_real = ~np.isnan(expected)
            scale = max(float(np.linalg.norm(expected[is_real])), 1e-6)
            errors.append(np.linalg.norm((actual - expected)[is_real]) / scale)
    except Exception as error:  # onnxruntime's errors have no common class.
        raise UserError(f"onnxruntime cannot run the model ({error})") from error
    return float(np.max(errors))


@contextmanager
def _libraries_muted() -> Iterator[None]:
    """The exporter and the quantizer give advice that is meant for their own developers."""
    loggers = [logging.getLogger(name) for name in _LOUD_LIBRARIES]
    levels, handlers = [each.level for each in loggers], list(logging.root.handlers)
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
        logging.root.handlers = handlers  # The quantizer's first message installs one.
