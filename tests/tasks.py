"""Getting hold of the task that a command would train."""

import pytest
import samples

from forerun.training.trainer import Trainer


class _Built(Exception):
    pass


def built_task(command, settings):
    def stop(trainer, loop, config):
        raise _Built(loop.task)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Built) as raised:
        patch.setattr(Trainer, "_train", stop)
        samples.call(command, settings)
    return raised.value.args[0]
