from functools import partial

import samples
import torch

from forerun.tasks.mlm.task import MaskedLM


def share_flushed():
    """Of a product that is large enough for every thread to take a part."""
    products = torch.full((1 << 20,), 1e-30) * 1e-10
    return (products.view(torch.int32) == 0).float().mean().item()


def test_every_thread_flushes_while_a_run_trains_and_none_afterwards(job, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    seen, loss = set(), MaskedLM.loss
    monkeypatch.setattr(MaskedLM, "loss", lambda *each: seen.add(share_flushed()) or loss(*each))
    assert share_flushed() == 0
    samples.train(job, num_train_steps=2)
    assert (seen, share_flushed()) == ({1}, 0)
