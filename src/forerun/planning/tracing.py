"""The layers that `--trace` records in each task, and the simulator's model of their times."""

from collections.abc import Callable
from typing import Any

from torch import nn

from forerun.models.encoder import Encoder
from forerun.planning.recorder import Recorder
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
        measured = []
        for name in modules:
            _, fwd, ig, wg, *_ = recorder.layer(name)
            update = recorder.layer("update").wg.compute_ns if name == "embeddings" else 0
            # FSDP's two gathers and its reduce-scatter send what one and a half all-reduces do.
            size = wg.size_bytes * 3 // 2 if wg.collective == "reduce_scatter" else wg.size_bytes
            backward = Step(ig.compute_ns, "all_reduce" if size else None, size)
            measured.append(Layer(name, Step(fwd.compute_ns + update), Step(), backward))
        if loop.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = map(_trained_bytes, modules.values())
            measured = list(map(_with_all_reduce, measured, sizes))
        return Model("DATA", measured)

    return as_model


def _record_dlrm(recorder: Recorder, task: ClickPrediction) -> Callable[[], Model]:
    schedule = task.model.schedule
    layers = {
        "tables": schedule.embedding,
        **{f"bottom_{index}": layer for index, layer in enumerate(schedule.bottom)},
        **{f"top_{index}": layer for index, layer in enumerate(schedule.top)},
    }
    for name, layer in layers.items():
        recorder.watch_method(layer, "update", name, "fwd")  # Updates wait for the forward pass.
        recorder.watch_method(layer, "forward", name, "fwd")
        recorder.watch_method(layer, "weight_gradient", name, "wg")
        backward = "send_gradient" if layer is schedule.embedding else "input_gradient"
        recorder.watch_method(layer, backward, name, "ig")
    recorder.watch_method(schedule.embedding, "vectors", "top_0", "fwd")

    def as_model() -> Model:
        tables, *measured = map(recorder.layer, layers)
        if task.model.context.nranks == 1:  # Add what it would send on more ranks.
            sizes = [layer.gradient.nbytes for layer in (*schedule.bottom, *schedule.top)]
            measured = list(map(_with_all_reduce, measured, sizes))
            config = task.model.config
            size = 4 * task.global_batch_size * len(config.table_rows) * config.embedding_dim
            fwd = Step(tables.fwd.compute_ns, "all_to_all", size)
            ig = Step(tables.ig.compute_ns, "all_to_all", size)
            tables = tables._replace(fwd=fwd, ig=ig)
        return Model("HYBRID_DLRM", [tables, *measured], last_bottom_layer=len(schedule.bottom))

    return as_model


def _trained_bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters() if param.requires_grad)


def _with_all_reduce(layer: Layer, size_bytes: int) -> Layer:
    return layer._replace(wg=Step(layer.wg.compute_ns, "all_reduce", size_bytes))
