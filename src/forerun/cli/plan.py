from forerun.cli.output import print_result
from forerun.settings.planning import (
    DlrmPlanSettings,
    GptPlanSettings,
    PlanSettings,
    TrainPlanSettings,
)

SETTINGS = TrainPlanSettings
VARIANTS = {"train": TrainPlanSettings, "dlrm": DlrmPlanSettings, "gpt": GptPlanSettings}


def run(settings: PlanSettings, as_json: bool) -> None:
    from forerun.commands.plan import plan
    from forerun.reporting.plan_text import describe_plans

    plans = plan(settings)
    print_result([each.to_json() for each in plans], as_json, *describe_plans(plans))
