"""The fine-tuning problems, by the value of `--problem`."""

from typing import Any

from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.embedding import EmbeddingProblem
from forerun.tasks.finetune.pipeline import Pipeline
from forerun.tasks.finetune.problem import Problem
from forerun.tasks.finetune.qa import QaPipeline, QaProblem
from forerun.tasks.finetune.sequence import SequenceProblem
from forerun.tasks.finetune.sequence_pipeline import SequencePipeline
from forerun.tasks.finetune.tagging import TaggingPipeline, TaggingProblem

# `--problem auto` takes the first that recognizes the training file, and else `SequenceProblem`.
PROBLEMS: dict[str, type[Problem]] = {
    "qa": QaProblem,
    "tagging": TaggingProblem,
    "embedding": EmbeddingProblem,
    "multilabel": SequenceProblem,
    "classification": SequenceProblem,
    "regression": SequenceProblem,
}
# `predict` finds a model's pipeline by how the name of its class in transformers ends.
PIPELINES: dict[str, type[Pipeline[Any]]] = {
    "ForSequenceClassification": SequencePipeline,
    "ForTokenClassification": TaggingPipeline,
    "ForQuestionAnswering": QaPipeline,
}


def read_problem(settings: FinetuneSettings, base: BaseModel) -> Problem:
    if base.is_checkpoint and settings.problem == "auto":  # The first release had no other.
        settings = settings.replace(problem="classification")
    if settings.problem == "auto" and settings.train_file.is_dir():
        settings = settings.replace(problem="embedding")
    candidates = (kind for kind in PROBLEMS.values() if kind.recognizes(settings, base))
    kind = PROBLEMS.get(settings.problem) or next(candidates, SequenceProblem)
    problem = kind(settings, base)
    problem.read()
    return problem
