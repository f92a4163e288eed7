from forerun.cli.output import print_result, run_lines
from forerun.settings.finetune import FinetuneSettings

SETTINGS = FinetuneSettings
_SCORES = "accuracy", "majority_accuracy", "f1", "matthews", "pearson", "spearman", "loss"


def run(settings: FinetuneSettings, as_json: bool) -> None:
    from forerun.commands.finetune import finetune

    summary = finetune(settings)
    scores = [f"{name} = {summary[name]:.4f}" for name in _SCORES if name in summary]
    print_result(summary, as_json, *run_lines(summary, "tokens", scores))
