from forerun.cli.output import print_result
from forerun.settings.commands import EvalSettings

SETTINGS = EvalSettings


def run(settings: EvalSettings, as_json: bool) -> None:
    from forerun.commands.evaluate import evaluate

    metrics = evaluate(settings)
    print_result(metrics, as_json, *(f"{name} = {value:.4f}" for name, value in metrics.items()))
