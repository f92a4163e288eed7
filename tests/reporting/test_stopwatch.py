from types import SimpleNamespace

import pytest
import torch

from forerun.distributed.timing import PhaseTimer


class LaggingGpu:
    """Work that is `queued` moves its timeline on, and is done only once the host waits."""

    def __init__(self):
        self.queued_ms, self.done_ms = 0, 0

    def record_event(self, _):
        at = self.queued_ms

        def elapsed_time(end):
            assert end.query(), "CUDA raises here"
            return end.at - at

        return SimpleNamespace(
            at=at,
            query=lambda: self.done_ms >= at,
            synchronize=lambda: setattr(self, "done_ms", at),
            elapsed_time=elapsed_time,
        )


def test_a_gpus_work_is_booked_where_it_was_queued_without_waiting_for_it(monkeypatch):
    gpu, seconds = LaggingGpu(), {"forward": 1.0}
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: None)
    timer = PhaseTimer(torch.device("cuda"))
    with timer.running(seconds):
        with timer.during("forward"):
            gpu.queued_ms += 10
        with timer.during("backward"):
            gpu.queued_ms += 20
            timer.enter("exchange")
            gpu.queued_ms += 5
        gpu.queued_ms += 1
        assert gpu.done_ms == 0
    expected = {"forward": 1.01, "backward": 0.02, "exchange": 0.005, "other": 0.001}
    assert seconds == pytest.approx(expected)
