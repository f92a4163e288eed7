"""`forerun predict` applies a fine-tuned model to new texts."""

import csv
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, overload

import torch

from forerun.console.messages import show_messages
from forerun.console.progress import progress
from forerun.data.corpus.sources import expand
from forerun.data.labelled.beir import is_beir
from forerun.data.tabular import is_number, spreadsheet_cell
from forerun.files.atomic import atomic_file, check_outputs
from forerun.files.errors import UserError
from forerun.models.pretrained import check_fit
from forerun.models.tuned import LinearHeadModel, TunedModel
from forerun.settings.finetune import PredictSettings
from forerun.tasks.execution import Execution, max_micro_batch_size
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.embedding_pipeline import EmbeddingPipeline
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.pipeline import Pipeline, Record
from forerun.tasks.finetune.problems import PIPELINES
from forerun.training import hardware

logger = logging.getLogger(__name__)

Model = str | os.PathLike[str]
_LONGEST_DEFAULT = 8192
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def load_tuned(base: BaseModel, settings: PredictSettings) -> tuple[TunedModel, int]:
    """Return the model with its trained head, and the sequence length that it is run at."""
    pooling, config = None if base.head else base.source.sentence_head, base.config
    if not (base.head or pooling):
        cause = "has no head that classifies, tags, answers or embeds"
        raise UserError(f"{cause}; train one with `forerun finetune`", settings.model)
    if pooling:
        pooling.require_supported(settings.model)
    own_length = base.source.trained_length or min(config.max_length, _LONGEST_DEFAULT)
    length = settings.max_seq_length or (pooling and pooling.max_seq_length) or own_length
    check_fit(config, base.vocabulary, length, base.source.config_path)
    generator = torch.Generator()
    tuned = _new_pipeline(base, length, settings).new_model(base.load_encoder(generator), generator)
    if base.head and isinstance(tuned, LinearHeadModel):
        base.head.load_into(tuned, base.head.whole())
    return tuned.eval(), length


def _new_pipeline(base: BaseModel, length: int, settings: PredictSettings) -> Pipeline[Any]:
    if not base.head:
        assert base.source.sentence_head
        return EmbeddingPipeline(base, length, base.source.sentence_head)
    return PIPELINES[base.head.architecture].of_head(base.head, base, length, settings)


class Predictor:
    """A model that is loaded once, and then called with lists of texts. `flags` are those of
    `PredictSettings`."""

    def __init__(self, model: Model | PredictSettings, **flags: Any) -> None:
        show_messages()
        given = model.given if isinstance(model, PredictSettings) else {"model": model}
        self._settings = settings = PredictSettings.from_mapping({**given, **flags})
        self._base = base = BaseModel.trained(settings.model)
        tuned, self._length = load_tuned(base, settings)
        device = hardware.choose_device(settings.device, settings.device_ids)
        execution = Execution(
            device=device,
            precision=hardware.choose_precision(settings.precision, device),
            micro_batch_size=settings.batch_size
            or max_micro_batch_size(base.config, self._length, device, recompute=True),
            length=self._length,
        )
        self.inference = Inference(tuned.to(device), execution)

    def __call__(self, texts: Iterable[Any]) -> list[Record]:
        """Return a record for each input, which is a text, a pair of texts, a list of words to
        tag, or a question and its context."""
        if isinstance(texts, str):
            raise UserError("give a list of texts, also if there is only one")
        pipeline = self.new_pipeline()
        records = list(pipeline.stream(map(pipeline.item_of, texts), self.inference))
        _warn_of_cuts(pipeline)
        return records

    def new_pipeline(self) -> Pipeline[Any]:
        return _new_pipeline(self._base, self._length, self._settings)


@overload
def predict(settings: PredictSettings) -> dict[str, Any]: ...
@overload
def predict(settings: Model | PredictSettings, texts: Iterable[Any]) -> list[Record]: ...
def predict(
    settings: Model | PredictSettings, texts: Iterable[Any] | None = None
) -> dict[str, Any] | list[Record]:
    """Given `texts`, return their records; `settings` may then be just the model. Otherwise read
    the `input_files`, and return the number of `examples`, the metrics of the `labelled` ones, and
    the `predictions` unless those are streamed to the `output` file."""
    if texts is not None:
        return Predictor(settings)(texts)
    if not isinstance(settings, PredictSettings):
        raise UserError("give a list of texts beside the model, or else PredictSettings")
    result: dict[str, Any] = {}
    records = predictions(settings, result)
    if not settings.output:
        return {"predictions": list(records)} | result
    with atomic_file(settings.output) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        write_records(records, text, _DELIMITERS.get(settings.output.suffix.lower()))
        text.detach()
    return result | {"output": str(settings.output)}


def predictions(settings: PredictSettings, result: dict[str, Any]) -> Iterator[Record]:
    """Check the files and load the model now, and return a stream of the records. Once that has
    ended, `result` holds the counts and the metrics."""
    if not settings.input_files:
        raise UserError("--input_files is required: the files with the texts")
    paths = [path for pattern in settings.input_files for path in _inputs(pattern)]
    check_outputs([settings.output], overwrite=settings.overwrite, inputs=paths)
    return _stream(Predictor(settings), paths, settings, result)


def _inputs(pattern: str) -> list[Path]:
    """A folder in BEIR's layout is one input, whose queries are searched for."""
    return [Path(pattern)] if is_beir(Path(pattern)) else [path for path, _ in expand(pattern)]


def _stream(
    predictor: Predictor, paths: list[Path], settings: PredictSettings, result: dict[str, Any]
) -> Iterator[Record]:
    pipeline, count = predictor.new_pipeline(), 0
    with progress("Predicting") as show:
        for index, path in enumerate(paths):
            if path.is_dir() and not isinstance(pipeline, EmbeddingPipeline):
                raise UserError("is in BEIR's layout, which is for an embedding model", path)
            for record in pipeline.stream(pipeline.read(path, settings), predictor.inference):
                yield {"file": str(path)} | record if paths[1:] else record
                count += 1
                show(index / len(paths), f"{count:,} examples")
    if not count:
        raise UserError("holds no examples", paths[0] if paths else settings.input_files[0])
    _warn_of_cuts(pipeline)
    result |= {"problem": pipeline.name, "examples": count, "labelled": pipeline.labelled}
    result["truncated"] = pipeline.cut
    if pipeline.labelled:
        result |= pipeline.evaluation().metrics
    if 0 < pipeline.labelled < count:
        logger.warning(f"the metrics are of the {pipeline.labelled:,} of {count:,} with labels")


def _warn_of_cuts(pipeline: Pipeline[Any]) -> None:
    if pipeline.cut:
        message = "%d examples were truncated to fit %d tokens; --max_seq_length sets that"
        logger.warning(message, pipeline.cut, pipeline.length)


def write_records(records: Iterable[Record], file: TextIO, delimiter: str | None = None) -> None:
    """Write JSONL, or with a `delimiter` a table whose lists are JSON."""
    if not delimiter:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        return
    writer = None
    for record in records:
        if not writer:
            writer = csv.DictWriter(file, list(record), delimiter=delimiter, extrasaction="ignore")
            writer.writeheader()
        writer.writerow({name: _cell(value) for name, value in record.items()})


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return spreadsheet_cell(value) if isinstance(value, str) and not is_number(value) else value
