"""Readers for the tables of published step times that `gpu_times.py` compares plans with."""

import csv
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.planning.gpt.job import GptLayout
from forerun.planning.gpt.model import Gpt
from forerun.planning.gpt.model_config import read_shape

_FUSED = {"flash_attention": True, "overlap_communication": True}
_BRIDGE_MODELS = {
    "LLAMA3_8B": "llama-3-8b",
    "LLAMA3_70B": "llama-3-70b",
    "LLAMA3.1_405B": "llama-3.1-405b",
    "DeepSeekV3": "deepseek-v3",
    "GPT OSS 120B": "gpt-oss-120b",
    "Qwen3_30B_a3B": "qwen3-30b-a3b",
    "Qwen3_235B_a22B": "qwen3-235b-a22b",
}


class Row(NamedTuple):
    model: Gpt
    layout: GptLayout
    gpu: str
    network: str
    seconds: float
    unstated: tuple[str, ...] = ()
    """The fields of the layout that the table does not give. The best plan supplies them."""
    may_be_fitted: bool = True

    @property
    def is_fitted(self) -> bool:
        """A third is picked by a hash, so that repeats of a configuration stay together."""
        model = self.model
        key = model.layers, model.hidden_size, model.global_batch_size, *self.layout[:4]
        return self.may_be_fitted and zlib.crc32(repr(key).encode()) % 3 == 0


def _records(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def vtrain_rows(path: Path, gpu: str) -> Iterator[Row]:
    for row in _records(path):
        model = Gpt(
            layers=int(row["# layers"]),
            hidden_size=int(row["hidden size"]),
            heads=int(row["attention heads"]),
            length=int(row["sequence length"]),
            global_batch_size=int(row["global batch"]),
        )
        degrees = (int(row[f"{kind} parallelism"]) for kind in ("data", "tensor", "pipeline"))
        layout = GptLayout(*degrees, int(row["micro batch"]))
        yield Row(model, layout, gpu, "800Gbit/s", float(row["iteration time (ms)"]) / 1000)


def calculon_rows(folder: Path) -> Iterator[Row]:
    for row in _records(folder / "iteration_times.csv"):
        shape = json.loads((folder / f"models/{row['model']}.json").read_text())
        how = json.loads((folder / f"runs/{row['model']}_{row['mode']}.json").read_text())
        model = Gpt(
            layers=shape["num_blocks"],
            hidden_size=shape["hidden"],
            heads=shape["attn_heads"],
            length=shape["seq_size"],
            global_batch_size=how["batch_size"],
        )
        layout = GptLayout(
            *(how[key] for key in ("data_par", "tensor_par", "pipeline_par")),
            micro_batch_size=how["microbatch_size"],
            virtual_stages=how["pipeline_interleaving"],
            recompute="full" if row["mode"] == "full" else "selective",
            sequence_parallel=row["mode"] == "seqsel",
        )
        seconds = float(row["iteration_seconds"])
        yield Row(model, layout, "a100", "infiniband-hdr", seconds, may_be_fitted=False)


def mosaicml_rows(path: Path) -> Iterator[Row]:
    """The H100s' network is not stated, so it is taken to be their usual one."""
    for row in _records(path):
        model = Gpt(
            layers=int(row["layers"]),
            hidden_size=int(row["hidden_size"]),
            heads=int(row["attention_heads"]),
            length=int(row["seq_length"]),
            global_batch_size=int(row["global_batch_size"]),
            vocab_size=int(row["vocab_size"]),
            framework="fsdp",
            fp8="fp8" in row["precision"],
            **_FUSED,
        )
        layout = GptLayout(
            *(int(row["gpus"]), 1, 1, int(row["micro_batch_size"])),
            recompute="full" if row["activation_checkpointing"] == "True" else "none",
            shard_optimizer=True,
            sharding="full" if row["sharding"] == "FULL_SHARD" else "grad_op",
        )
        gpu = row["gpu"].removesuffix("_80gb").replace("_", "-")
        network = "infiniband-ndr" if gpu == "h100" else "1600Gbit/s"
        seconds = model.global_batch_size * model.length / float(row["tokens_per_second"])
        yield Row(model, layout, gpu, network, seconds)


def megatron_rows(path: Path, *, counts_masked_scores: bool = True) -> Iterator[Row]:
    """The table gives TFLOP/s, and does not say whether those count masked attention scores."""
    for row in _records(path):
        model = Gpt(
            layers=int(row["layers"]),
            hidden_size=int(row["hidden"]),
            heads=int(row["heads"]),
            length=4096,
            global_batch_size=int(row["batch"]),
            vocab_size=131_072,
            **_FUSED,
        )
        gpus, tensor, stages = int(row["gpus"]), int(row["tp"]), int(row["pp"])
        layout = GptLayout(
            gpus // (tensor * stages), tensor, stages, 1, 1, "none", tensor > 1, True
        )
        masked = 6 * model.layers * model.length * model.hidden_size if counts_masked_scores else 0
        flops = (model.flops_per_token + masked) * model.length * model.global_batch_size
        seconds = flops / (gpus * float(row["tflops_per_gpu"]) * 1e12)
        unstated = "micro_batch_size", "virtual_stages", "recompute"
        yield Row(model, layout, "h100", "infiniband-ndr", seconds, unstated, may_be_fitted=False)


def bridge_rows(path: Path, left_out: Counter[str]) -> Iterator[Row]:
    """Read every H100 and B200 row. Where a cell has a second figure in brackets, for another
    fp8 recipe, the first is taken. `left_out` counts the rows that no plan describes."""
    for cells in _bridge_cells(path):
        if cells["System"] not in ("DGX-H100", "DGX-B200"):
            continue
        name = cells["Model"].partition(" (")[0]
        if name not in _BRIDGE_MODELS or "LoRA" in cells["Task"]:
            left_out["LoRA" if "LoRA" in cells["Task"] else name] += 1
            continue
        yield _bridge_row(_BRIDGE_MODELS[name], cells)


def _bridge_cells(path: Path) -> Iterator[dict[str, str]]:
    headings: dict[str, str] = {}
    titles: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if found := re.match(r"#### (Model|System): (.*)", line):
            headings[found[1]] = found[2].strip()
        elif line.startswith("### "):
            headings = {"Task": line}
        elif "#-GPUs" in cells:
            titles = cells
        elif line.startswith("|") and "--" not in line:
            yield headings | dict(zip(titles, cells, strict=True))


def _bridge_row(name: str, cells: Mapping[str, str]) -> Row:
    def number(title: str) -> int:
        found = re.match(r"\d+", cells.get(title, ""))
        return int(found[0]) if found else 0

    shape: dict[str, Any] = read_shape(name) | {"length": number("Sequence Length")}
    # The oldest tables have no such column. Their rates are above what 16 bits can reach.
    model = Gpt(
        **shape,
        global_batch_size=number("GBS"),
        fp8="FP8" in cells.get("Precision", "FP8"),
        **_FUSED,
    )
    gpus, tensor, stages, context = map(number, ("#-GPUs", "TP", "PP", "CP"))
    layout = GptLayout(
        *(gpus // (tensor * stages * context), tensor, stages, number("MBS"), number("VP") or 1),
        sequence_parallel=tensor > 1,
        shard_optimizer=True,
        context_parallel=context,
        expert_parallel=number("EP") or 1,
    )
    if number("FSDP"):
        model, layout = replace(model, framework="megatron_fsdp"), layout._replace(sharding="full")
    seconds = model.global_batch_size * model.length / (gpus * number("Tokens / sec / GPU"))
    gpu = cells["System"].removeprefix("DGX-").lower()
    return Row(model, layout, gpu, "infiniband-ndr", seconds, ("recompute",))
