"""`forerun eval` scores a saved model on masked tokens."""

import tempfile
from pathlib import Path

from forerun.console.messages import show_messages
from forerun.data.corpus.prepare import given_vocabulary
from forerun.models.pretrained import Pretrained
from forerun.settings.base import declarations
from forerun.settings.commands import EvalSettings, TrainSettings
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.scoring import score_model
from forerun.training import hardware
from forerun.training.ranks import open_device
from forerun.training.run_folder import RunFolder


def evaluate(settings: EvalSettings) -> dict[str, float]:
    """Return `masked_lm_loss` and `masked_lm_accuracy`, on the masks that training is scored on."""
    show_messages()
    shared = {k: v for k, v in settings.given.items() if k in declarations(TrainSettings)}
    with tempfile.TemporaryDirectory(prefix="forerun-", ignore_cleanup_errors=True) as folder:
        run = RunFolder(Path(folder))
        job = TrainSettings(
            **{name: value for name, value in shared.items() if value is not None},
            recipe="fast",
            init_checkpoint=settings.model,
            output_dir=run.path,
            do_train=False,
        )
        inputs = Inputs.find(job, run)
        source = Pretrained(settings.model, settings.bert_config_file)
        with hardware.failures_explained("lower --max_seq_length, or use --device cpu"):
            metrics = score_model(
                source, given_vocabulary(job.init_checkpoint, job), job, inputs, open_device(job)
            )
    del metrics["loss"]
    return metrics
