"""Pieces of DeepSpeed configs, and files as its analyzer writes them."""

import json
import struct

import numpy as np


def metric(low, high, steps=10, *, unit="value", selects=True, multiple=1, **changes):
    return {
        "difficulty_type": unit,
        "clustering_type": "schedule_based" if selects else "single_cluster",
        "min_difficulty": low,
        "max_difficulty": high,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": steps, "difficulty_step": multiple},
    } | changes


def dropping(low, high, steps=10, *, depth=2, layers=(0,), **changes):
    return {
        "enabled": True,
        "total_layer_num": depth,
        "random_ltd_layer_num": len(layers),
        "random_ltd_layer_id": list(layers),
        "random_ltd_schedule": {
            "min_value": low,
            "max_value": high,
            "schedule_type": "fixed_linear",
            "schedule_config": {"require_steps": steps, "seq_per_step": 1},
        },
    } | changes


def block(*, metrics=None, batching=None, ltd=None, seed=1234, **sampling):
    if metrics:
        sampling["curriculum_learning"] = {"enabled": True, "curriculum_metrics": metrics}
    if batching:
        sampling["dynamic_batching"] = {"enabled": True, **batching}
    routing = {"random_ltd": ltd} if ltd else {}
    return {"seed": seed, "data_sampling": sampling, "data_routing": routing}


def config(batch=4, **efficiency):
    return {"train_batch_size": batch, "data_efficiency": block(**efficiency)}


def write(path, content):
    path.write_text(json.dumps(content, indent=2))
    return path


def write_table(name, rows, code=5, dtype="<i8"):
    lengths = np.array([len(row) for row in rows], "<i4")
    offsets = ((lengths.cumsum() - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(rows), 1)
    name.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bytes(8))
    name.with_suffix(".bin").write_bytes(
        np.array([x for row in rows for x in row], dtype).tobytes()
    )
    return str(name)


def write_index(folder, values):
    """The two keys of a metric with these values."""
    distinct = sorted(set(values))
    samples = [[i for i, value in enumerate(values) if value == each] for each in distinct]
    return {
        "index_to_sample_path": write_table(folder / "index_to_sample", samples),
        "index_to_metric_path": write_table(folder / "index_to_metric", [[x] for x in distinct]),
    }
