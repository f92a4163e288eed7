"""Giving every rank what rank 0 has set up. Only its node needs the text and the initial model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forerun.commands.setting_up import Setup
from forerun.data.corpus import store as store_files
from forerun.data.corpus.build import TrainedVocabulary
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.vocabulary import load_vocabulary
from forerun.distributed.file_sync import broadcast_prepared, copy_entries
from forerun.distributed.host_collectives import HostCommunicator
from forerun.files.atomic import atomic_folder
from forerun.files.errors import UserError
from forerun.models.registry import config_from_dict, empty_model
from forerun.settings.commands import TrainSettings
from forerun.settings.efficiency import FUNCTIONS
from forerun.tasks.mlm.choices import Choices
from forerun.tasks.mlm.data_efficiency import RANKINGS, DataEfficiency
from forerun.tasks.mlm.dataset import load_training_data
from forerun.tasks.mlm.inputs import Input, Inputs
from forerun.training.run_folder import RunFolder
from forerun.training.state import TrainingState

_PATHS_OF_THE_NODE = {"output_dir", "data_dir", "stop_words_file", "schedule_functions"}
_VOCABULARY, _PARENT = "vocabulary", "parent"


def hand_out(
    setup: Setup | None, asked: TrainSettings, run: RunFolder, comm: HostCommunicator
) -> Setup:
    """Rank 0 gives its `setup`. The others' models get their weights later, on their devices."""
    if setup and comm.size == 1:
        return setup
    plan = comm.broadcast_from_rank0(lambda: setup and _describe(setup, run))
    own_paths = {name: asked.given[name] for name in _PATHS_OF_THE_NODE & asked.given.keys()}
    # What comes over the network must not be able to name code to run.
    sent = {name: value for name, value in plan["settings"].items() if name not in FUNCTIONS}
    settings = TrainSettings.from_mapping(sent | own_paths)
    inputs = setup.inputs if setup else _inputs(plan, settings, run)

    copy_entries(comm, run.path, [run.record_file.name, run.clock_file.name])
    copy_entries(comm, run.stores, [_VOCABULARY, RANKINGS])
    training, evaluation = (
        _with_store(source, spare, comm) if source and not source.record_paths else source
        for source, spare in zip(inputs, Inputs.folders(None, run), strict=True)
    )
    inputs = Inputs(training, evaluation)
    checkpoint = plan["checkpoint"] and checkpoint_here(plan, run, comm)
    own = comm.run_and_sync(lambda: setup or _follow(plan, settings, inputs, run, checkpoint))
    assert own
    return own


def _describe(setup: Setup, run: RunFolder) -> dict[str, Any]:
    model, inputs, vocabulary = setup.model, setup.inputs, setup.data.vocabulary
    asked = setup.settings.asked_for
    if vocabulary:
        with atomic_folder(run.stores / _VOCABULARY) as staging:
            vocabulary.save(staging)
    return {
        "settings": {name: value for name, value in asked.items() if name not in FUNCTIONS},
        "rankings": setup.efficiency.sources,
        "records": [each.record_paths if each else None for each in inputs],
        "has_vocabulary": vocabulary is not None,
        "data": setup.data.identity,
        "config": asdict(model.config),
        "heads": model.heads,
        "frozen": [name for name, each in model.named_parameters() if not each.requires_grad],
        "choices": asdict(setup.choices),
        "state": asdict(setup.state),
        "checkpoint": setup.checkpoint,
        "is_own_checkpoint": setup.checkpoint == run.checkpoint(setup.state.step),
        "restores_optimizer": setup.restores_optimizer,
    }


def _inputs(plan: dict[str, Any], settings: TrainSettings, run: RunFolder) -> Inputs:
    """TFRecords are the user's own files, and are read where they are."""
    training, evaluation = (
        Input(folder, record_paths=list(map(Path, paths or ())), is_prepared=paths == [])
        for folder, paths in zip(
            Inputs.folders(settings.data_dir, run), plan["records"], strict=True
        )
    )
    return Inputs(training, training if training.paths == evaluation.paths != [] else evaluation)


def _with_store(source: Input, spare: Path, comm: HostCommunicator) -> Input:
    files = store_files.ENTRIES, store_files.MANIFEST
    folder = broadcast_prepared(
        comm, source.folder, spare, *files, lambda each: TokenStore(each).digest
    )
    return replace(source, folder=folder)


def checkpoint_here(plan: dict[str, Any], run: RunFolder, comm: HostCommunicator) -> Path:
    """Where this rank finds the checkpoint to start from, which is copied if it has to be."""
    theirs = Path(plan["checkpoint"])
    if plan["is_own_checkpoint"]:
        return run.checkpoints / theirs.name
    folder = theirs.parent if theirs.is_dir() else run.stores / _PARENT
    copy_entries(comm, folder if comm.rank == 0 or not theirs.is_dir() else None, [theirs.name])
    return folder / theirs.name


def _follow(
    plan: dict[str, Any],
    settings: TrainSettings,
    inputs: Inputs,
    run: RunFolder,
    checkpoint: Path | None,
) -> Setup:
    vocabulary = load_vocabulary(run.stores / _VOCABULARY) if plan["has_vocabulary"] else None
    data = load_training_data(inputs, vocabulary or TrainedVocabulary(None, True), settings)
    if data.identity != plan["data"]:
        raise UserError("holds other examples here than on rank 0's node", inputs.training.name)
    config = config_from_dict(plan["config"])
    model = empty_model(config, **plan["heads"])
    for name in plan["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    efficiency = DataEfficiency(settings, data, model.config, run.stores, plan["rankings"])
    choices, state = Choices(**plan["choices"]), TrainingState.from_json(plan["state"])
    return Setup(
        settings,
        inputs,
        data,
        efficiency,
        model,
        choices,
        state,
        checkpoint,
        plan["restores_optimizer"],
    )
