"""The README.md of an exported encoder: how to load it, and its data, settings and scores."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from forerun._version import __version__
from forerun.files.structured import read_json
from forerun.models.config import EncoderConfig
from forerun.reporting.runs.data import RunData, read_runs
from forerun.tasks.finetune.choices import usual_learning_rate
from forerun.training.logs import Figures
from forerun.training.run_folder import RunFolder

CARD = "README.md"
_SIGNATURE = "<!-- Written by forerun export. -->"
_PIPELINES = {
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "Model": "sentence-similarity",
}
_DATA_FLAGS = {
    "input_files": "training",
    "train_file": "training",
    "eval_files": "evaluation",
    "eval_file": "evaluation",
}
_SETTINGS = (
    "problem",
    "recipe",
    "max_seq_length",
    "global_batch_size",
    "optimizer",
    "learning_rate",
    "weight_decay",
    "dropout",
    "masked_lm_prob",
    "max_epochs",
    "max_minutes",
    "random_weights",
    "seed",
    "device",
    "ranks",
)
_MAX_ROWS = 20


def is_own_card(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(1 << 12)


def model_card(
    name: str,
    architecture: str,
    config: EncoderConfig,
    model: Path | None,
    onnx_weights: str | None,
) -> str:
    """`model` is the folder that was exported. `onnx_weights` is "fp32" or "int8", for ONNX.
    Files are given by name alone, since a card is meant to be published."""
    run = _run_of(model) if model else None
    library = "sentence-transformers" if architecture == "Model" else "transformers"
    metadata: dict[str, Any] = {
        "library_name": "onnx" if onnx_weights else library,
        "pipeline_tag": _PIPELINES[architecture],
        "tags": ["forerun"],
    }
    origin = ""
    if run and run.base:
        if _is_on_hub(run.base, run):
            metadata["base_model"] = run.base
        origin = f", from {_model_name(run.base, run)}"
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n{_SIGNATURE}",
        f"# {_code(name)}",
        f"An encoder for {_PIPELINES[architecture]}{origin}, exported by forerun {__version__}.",
        f"```python\n{_usage(architecture, is_onnx=bool(onnx_weights))}\n```",
    ]
    if run and (teacher := run.settings.get("teacher")):
        parts.append(
            f"Its token embeddings started from those of {_model_name(teacher, run)}, whose "
            "licence may apply to it."
        )
    if architecture == "ForMaskedLM" and not onnx_weights:
        parts.append(
            f"To fine-tune it, start from a learning rate of {usual_learning_rate(config):g}, as "
            "`forerun finetune` does. transformers' default suits a model of BERT-base's size."
        )
    if run and model:
        parts += [*_scores(run, model, onnx_weights), *_data(run), *_settings(run)]
    else:
        parts.append("It did not come from a run's folder, so its data and scores are not known.")
    return "\n\n".join(parts) + "\n"


def _run_of(model: Path) -> RunData | None:
    folder = Path(os.path.abspath(model))  # noqa: PTH100
    run = folder.parent if folder.name == "model" else folder.parent.parent
    is_in_run = folder.name == "model" or folder.parent.name == "checkpoints"
    return read_runs([run])[0] if is_in_run and RunFolder(run).manifest_file.is_file() else None


def _is_on_hub(name: str, run: RunData) -> bool:
    """A relative path may look like a name on the hub, and is then found near the run."""
    nearby = (folder / name for folder in (Path(), *run.folder.parents))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not any(map(Path.exists, nearby))


def _model_name(name: str, run: RunData) -> str:
    return _code(name if _is_on_hub(name.partition("@")[0], run) else Path(name).name)


def _usage(architecture: str, *, is_onnx: bool) -> str:
    if is_onnx:
        return (
            "import onnxruntime\nfrom transformers import AutoTokenizer\n\n"
            'tokenizer = AutoTokenizer.from_pretrained(".")\n'
            'inputs = tokenizer(["A text."], padding=True, truncation=True, return_tensors="np")\n'
            'outputs = onnxruntime.InferenceSession("model.onnx").run(None, dict(inputs))'
        )
    if architecture == "Model":
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            'vectors = SentenceTransformer(".").encode(["Some text."])'
        )
    return (
        f"from transformers import AutoModel{architecture}, AutoTokenizer\n\n"
        'tokenizer = AutoTokenizer.from_pretrained(".")\n'
        f'model = AutoModel{architecture}.from_pretrained(".")'
    )


def _scores(run: RunData, model: Path, onnx_weights: str | None) -> Iterator[str]:
    scores: Figures = run.scores
    if (state := model / "state.json").is_file():  # A checkpoint has the scores of its own step.
        step = read_json(state).get("step")
        scores = next((each for each in run.evaluations if each["step"] == step), {})
    names = [name for name in scores if name != "step"]
    yield "## Scores"
    if not names:
        yield "These weights were not evaluated."
        return
    columns = {"This model": scores} | ({"Before training": run.before} if run.before else {})
    rows = (
        [_code(name), *(f"{each[name]:.4f}" if name in each else "" for each in columns.values())]
        for name in names
    )
    yield _table(["Metric", *columns], rows)
    if onnx_weights == "int8":
        yield "The scores are those of the fp32 weights. This file has them rounded to int8."


def _data(run: RunData) -> Iterator[str]:
    recorded = (RunFolder(run.folder).read_manifest() or {}).get("data", {})
    files = recorded.get("files", recorded)
    rows = [
        [_code(Path(path).name), use, _code(digest[:16])]
        for flag, use in _DATA_FLAGS.items()
        for path, digest in list(files.get(flag, {}).items())[:_MAX_ROWS]
    ]
    unlisted = sum(len(files.get(flag, {})) for flag in _DATA_FLAGS) - len(rows)
    yield "## Data"
    yield _table(["File", "Used for", "Digest"], rows) if rows else "The text came prepared."
    totals = run.totals
    notes = [f"{unlisted:,} more files are not listed."] if unlisted else []
    notes.append(f"The run took {totals['step']:,} steps, on {totals['tokens']:,} tokens.")
    if run.scores and not any(use == "evaluation" for _, use, _ in rows):
        notes.append("It was evaluated on a part of its data that it held out.")
    yield " ".join(notes)


def _settings(run: RunData) -> Iterator[str]:
    values = ((name, run.settings.get(name)) for name in _SETTINGS)
    rows = [[_code(name), _code(json.dumps(v).strip('"'))] for name, v in values if v is not None]
    yield "## Settings"
    yield _table(["Setting", "Value"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(text: str) -> str:
    """Keep a user's text from becoming markup."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return "`" + printable.replace("`", "'").replace("|", "\\|") + "`"
