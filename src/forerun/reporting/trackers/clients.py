"""The trackers' own clients, behind one interface. Each is imported only when it is used."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from forerun.training.attempt_log import AttemptStatus
from forerun.training.logs import Figures

_PROJECT = "forerun"


class TrackedRun(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    folder: Path
    """The tracker keeps its local files here."""
    id: str | None
    """The tracker's id for the run, if the run is being resumed."""


class Client(Protocol):
    id: str
    address: str
    """Where a person finds the run."""

    def log(self, lines: Sequence[Figures]) -> None:
        """Send these lines, each of which has its `step`."""

    def close(self, ending: AttemptStatus) -> None: ...


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from tensorboardX import SummaryWriter

        self.id = self.address = str(run.folder.absolute() / "tensorboard")
        # A run that starts over hides what an earlier one left in the folder.
        self._writer = SummaryWriter(self.id, purge_step=None if run.id else 0, flush_secs=5)
        if not run.id:
            lines = (f"    {name} = {value!r}" for name, value in run.settings.items())
            self._writer.add_text("settings", "\n".join(lines), 0)

    def log(self, lines: Sequence[Figures]) -> None:
        for line in lines:
            for name in line.keys() - {"step"}:
                self._writer.add_scalar(name, line[name], int(line["step"]))
        self._writer.flush()

    def close(self, ending: AttemptStatus) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", str(run.folder)),
            config=dict(run.settings),
            settings=wandb.Settings(console="off"),
        )
        # Its own step only counts calls, and an evaluation shares a step with a line of metrics.
        self._run.define_metric("*", step_metric="step")
        self.id = self._run.id
        self.address = str(Path(self._run.dir).parent) if self._run.offline else str(self._run.url)

    def log(self, lines: Sequence[Figures]) -> None:
        for line in lines:
            self._run.log(line)

    def close(self, ending: AttemptStatus) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


class Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        self.id = run.id or os.environ.get("MLFLOW_RUN_ID") or self._create(run)
        self._client.update_run(self.id, status="RUNNING")
        self.address = f"run {self.id} at {re.sub('//[^/]*@', '//', self._client.tracking_uri)}"

    def log(self, lines: Sequence[Figures]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(_mlflow_key(name), line[name], now, int(line["step"]))
            for line in lines
            for name in line.keys() - {"step"}
        ]
        self._client.log_batch(self.id, metrics, synchronous=True)

    def close(self, ending: AttemptStatus) -> None:
        status = {"finished": "FINISHED", "failed": "FAILED"}.get(ending, "KILLED")
        self._client.set_terminated(self.id, status)

    def _create(self, run: TrackedRun) -> str:
        from mlflow.entities import Param

        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        run_id: str = client.create_run(experiment, run_name=run.name).info.run_id
        params = [Param(_mlflow_key(key), str(value)) for key, value in run.settings.items()]
        client.log_batch(run_id, params=params, synchronous=True)
        return run_id


def _mlflow_key(name: str) -> str:
    """Users name their curricula, and MLflow refuses most punctuation."""
    return re.sub(r"[^\w./ -]", "_", name)[:250]


class Tracker(NamedTuple):
    module: str
    connect: Callable[[TrackedRun], Client]


TRACKERS = {
    "tensorboard": Tracker("tensorboardX", TensorBoard),
    "wandb": Tracker("wandb", WeightsAndBiases),
    "mlflow": Tracker("mlflow", Mlflow),
}
