"""What `--trace` watches in each task, and the simulator's model that it makes of that."""

from collections.abc import Callable
from typing import Any

from torch import nn

from forerun.models.encoder import Encoder
from forerun.planning.recording import Recorder
from forerun.simulator.model import Layer, Model, Step
from forerun.tasks.dlrm.task import ClickPrediction
from forerun.training.loop import Loop


def record_steps(recorder: Recorder, loop: Loop) -> Callable[[], Model]:
    """Attach the recorder to the task. Return a function that makes the simulator's model of the
    steps, once they have been taken."""
    task: Any = loop.task
    if isinstance(task, ClickPrediction):
        recorder.watch_steps(task, loop.updater, "tables")
        return _record_dlrm(recorder, task)
    recorder.watch_steps(task, loop.updater, "embeddings")
    encoder = next(module for module in task.model.modules() if isinstance(module, Encoder))
    layers = {f"layer_{index}": layer for index, layer in enumerate(encoder.layers)}
    modules = {"embeddings": encoder.embeddings, **layers}
    if task.model is encoder:  # The small head of a fine-tuning task is booked to the last layer.
        modules["head"] = encoder.get_submodule("head")
    for name, module in modules.items():
        recorder.watch_module(module, name)
    recorder.watch_method(loop.updater, "backward", [*modules][-1], "ig")
    recorder.watch_backward(loop.updater)

    def as_model() -> Model:
        """In ASTRA-sim's schedule a layer sends after `wg` and then runs `ig`, so the whole
        backward pass is booked as `wg`. The update waits for the last gradient, as layer 0 does."""
        rows = []
        for name in modules:
            _, fwd, ig, wg, *_ = recorder.layer(name)
            update = recorder.layer("update").wg.compute_ns if name == "embeddings" else 0
            # FSDP's two gathers and its reduce-scatter send what one and a half all-reduces do.
            size = wg.size_bytes * 3 // 2 if wg.collective == "reduce_scatter" else wg.size_bytes
            backward = Step(ig.compute_ns, "all_reduce" if size else None, size)
            rows.append(Layer(name, Step(fwd.compute_ns + update), Step(), backward))
        if loop.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = map(_trained_bytes, modules.values())
            rows = [_with_all_reduce(row, size) for row, size in zip(rows, sizes, strict=True)]
        return Model("DATA", rows)

    return as_model


def _record_dlrm(recorder: Recorder, task: ClickPrediction) -> Callable[[], Model]:
    schedule = task.model.schedule
    layers = {
        "tables": schedule.embedding,
        **{f"bottom_{index}": each for index, each in enumerate(schedule.bottom)},
        **{f"top_{index}": each for index, each in enumerate(schedule.top)},
    }
    for name, layer in layers.items():
        recorder.watch_method(layer, "update", name, "fwd")  # It is put off until then.
        recorder.watch_method(layer, "forward", name, "fwd")
        recorder.watch_method(layer, "weight_gradient", name, "wg")
        backward = "send_gradient" if layer is schedule.embedding else "input_gradient"
        recorder.watch_method(layer, backward, name, "ig")
    recorder.watch_method(schedule.embedding, "vectors", "top_0", "fwd")

    def as_model() -> Model:
        tables, *rows = map(recorder.layer, layers)
        if task.model.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = [each.gradient.nbytes for each in (*schedule.bottom, *schedule.top)]
            rows = [_with_all_reduce(row, size) for row, size in zip(rows, sizes, strict=True)]
            config = task.model.config
            size = 4 * task.global_batch_size * len(config.table_rows) * config.embedding_dim
            fwd, ig = (
                Step(each.compute_ns, "all_to_all", size) for each in (tables.fwd, tables.ig)
            )
            tables = tables._replace(fwd=fwd, ig=ig)
        return Model("HYBRID_DLRM", [tables, *rows], last_bottom_layer=len(schedule.bottom))

    return as_model


def _trained_bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters() if each.requires_grad)


def _with_all_reduce(layer: Layer, size_bytes: int) -> Layer:
    return layer._replace(wg=Step(layer.wg.compute_ns, "all_reduce", size_bytes))
