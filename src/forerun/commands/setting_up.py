"""What rank 0 does alone before a run trains: reading, checking, preparing and deciding."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.commands import resuming
from forerun.commands.branching import Parent
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.models.heads import PretrainingModel
from forerun.settings.commands import TrainSettings
from forerun.tasks.memory import check_model_fits
from forerun.tasks.mlm.choices import Choices, choose
from forerun.tasks.mlm.data_efficiency import DataEfficiency
from forerun.tasks.mlm.dataset import TrainingData, check_records_fit, load_training_data
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.model_init import StartingPoint
from forerun.tasks.mlm.scaling import Scale
from forerun.training import manifest as records
from forerun.training.checkpoint import manager as checkpoints
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState


@dataclass(frozen=True)
class Setup:
    settings: TrainSettings
    inputs: Inputs
    data: TrainingData
    efficiency: DataEfficiency
    model: PretrainingModel
    choices: Choices
    state: TrainingState
    checkpoint: Path | None
    restores_optimizer: bool


def set_up(
    settings: TrainSettings,
    run: RunFolder,
    inputs: Inputs,
    context: ParallelContext,
    record: Mapping[str, Any] | None,
    parent: Parent | None,
) -> Setup:
    """`record` is that of the run to go on with; without one, a new run is recorded."""
    own_checkpoint = run.newest_checkpoint()
    parent = None if own_checkpoint else parent
    checkpoint = parent.checkpoint if parent else own_checkpoint
    start = StartingPoint.find(settings, checkpoint, inputs)
    if start.config:
        check_model_fits(start.config, settings, context)
    data = load_training_data(inputs, start.vocabulary, settings)
    scale = Scale.of(settings, data, context.device, context.nranks)
    config = start.final_config(data, scale.model_size())
    check_model_fits(config, settings, context)
    for source in (inputs.training, inputs.evaluation):
        check_records_fit(source, config)
    efficiency = DataEfficiency(settings, data, config, run.stores)

    state = checkpoints.read_state(checkpoint) if checkpoint else TrainingState()
    if parent:
        state = parent.branch(state, settings, data.identity)
    identity = data.identity | {"difficulties": efficiency.identity()}
    changes = _changes(record["data"], identity, inputs) if record else []
    if record and not changes:
        choices = resuming.recorded_choices(record, settings, context)
    elif own_checkpoint:
        raise records.refusal(run, changes)
    else:
        choices = _decide(scale, config, data, efficiency, inputs, context, state, parent)
        run.clock_file.unlink(missing_ok=True)
        run.write_record(resuming.make_record(settings, choices, config, inputs, identity, context))
    batch_scheduler = efficiency.batch_scheduler(
        choices.global_batch_size, counts_examples=choices.counts_examples
    )
    batch_scheduler.log_summary(state.cursor)
    efficiency.warn_of_lengths()
    if choices.deadline_seconds is None:  # otherwise the last step is known only at the end
        efficiency.warn_of_ending(batch_scheduler, choices.expected_steps)
    restores = bool(checkpoint) and (not parent or parent.has_same_optimizer(settings))
    model = start.model(config, data)
    return Setup(settings, inputs, data, efficiency, model, choices, state, checkpoint, restores)


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], inputs: Inputs) -> list[str]:
    if any(then[key] != now[key] for key in now.keys() - {"difficulties"}):
        return [f"the token store {inputs.training.folder} holds other text"]
    before = then["difficulties"]
    return [
        f"{what} has changed"
        for what, sign in now["difficulties"].items()
        if sign != before.get(what)
    ]


def _decide(
    scale: Scale,
    config: EncoderConfig,
    data: TrainingData,
    efficiency: DataEfficiency,
    inputs: Inputs,
    context: ParallelContext,
    state: TrainingState,
    parent: Parent | None,
) -> Choices:
    choices = choose(
        scale,
        config,
        data.examples,
        efficiency,
        context,
        state,
        from_records=bool(inputs.training.record_paths),
        warmup_from=parent.warmup_from(state.step) if parent else 0,
    )
    if min(choices.expected_steps, choices.last_step or choices.expected_steps) <= state.step:
        raise UserError(
            f"the run is at its end, after {state.step} steps and {state.seconds / 60:.1f} "
            "minutes; extend it with a higher --num_train_steps, --max_epochs or --max_minutes"
        )
    return choices
