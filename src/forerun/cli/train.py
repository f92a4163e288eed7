from typing import Any

from forerun.cli.output import print_result, run_lines
from forerun.settings.commands import TrainSettings

SETTINGS = TrainSettings
_SCORES = ("masked_lm_loss", "unigram_loss", "masked_lm_accuracy", "next_sentence_accuracy")


def run(settings: TrainSettings, as_json: bool) -> None:
    from forerun.commands.train import train

    summary = train(settings)
    print_result(summary, as_json, *_lines(summary))


def _lines(summary: dict[str, Any]) -> list[str]:
    scores = [f"{name} = {summary[name]:.4f}" for name in _SCORES if name in summary]
    return run_lines(summary, "tokens", scores) if "finished" in summary else scores
