"""The fine-tuning problems, by the value of `--problem`."""

from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.problem import Problem
from forerun.tasks.finetune.sequence import SequenceProblem

# `--problem auto` takes the first that recognizes the training file, and else `SequenceProblem`.
PROBLEMS: dict[str, type[Problem]] = {
    "classification": SequenceProblem,
    "regression": SequenceProblem,
}


def read_problem(settings: FinetuneSettings, base: BaseModel) -> Problem:
    candidates = (kind for kind in PROBLEMS.values() if kind.recognizes(settings, base))
    kind = PROBLEMS.get(settings.problem) or next(candidates, SequenceProblem)
    problem = kind(settings, base)
    problem.read()
    return problem
