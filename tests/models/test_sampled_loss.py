import numpy as np
import pytest
import torch
import torch.nn.functional as F

from forerun.data.batching.negative_samples import NegativeSampler
from forerun.models.losses import NO_LABEL, NegativeSamples, sampled_softmax_loss

WORDS = 400


@pytest.fixture
def guesses():
    torch.manual_seed(0)
    states, weight = torch.randn(60, 16), 0.2 * torch.randn(WORDS, 16)
    bias = -torch.arange(1.0, WORDS + 1).log()
    labels = torch.multinomial(bias.exp(), 60, replacement=True)
    labels[-5:] = NO_LABEL
    return *(each.requires_grad_() for each in (states, weight, bias)), labels


def exact(states, weight, bias, labels):
    return F.cross_entropy(F.linear(states, weight, bias), labels, reduction="sum")


def with_gradients(loss, guesses):
    return [loss, *(each.to_dense() for each in torch.autograd.grad(3 * loss, guesses[:3]))]


def test_against_every_word_it_is_the_cross_entropy(guesses):
    loss = sampled_softmax_loss(*guesses, NegativeSamples(torch.arange(WORDS), torch.zeros(WORDS)))
    wanted = with_gradients(exact(*guesses), guesses)
    torch.testing.assert_close(with_gradients(loss, guesses), wanted, atol=1e-4, rtol=1e-4)


def test_over_many_samples_it_comes_near_the_cross_entropy(guesses):
    sampler = NegativeSampler(100_000 // np.arange(1, WORDS + 1), WORDS, 100, seed=0)
    samples = (NegativeSamples(*map(torch.from_numpy, sampler.at(step))) for step in range(200))
    mean = torch.stack([sampled_softmax_loss(*guesses, each) for each in samples]).mean()
    pairs = zip(*(with_gradients(each, guesses) for each in (mean, exact(*guesses))), strict=True)
    for estimate, truth in pairs:
        assert (estimate - truth).norm() < 0.03 * truth.norm()


def test_a_label_that_is_the_only_rival_loses_nothing(guesses):
    labels = torch.full_like(guesses[3], 7)
    assert (
        sampled_softmax_loss(
            *guesses[:3], labels, NegativeSamples(torch.tensor([7]), torch.ones(1))
        )
        == 0
    )


def test_it_works_under_autocast(guesses):
    with torch.autocast("cpu", torch.bfloat16):
        loss = sampled_softmax_loss(
            *guesses, NegativeSamples(torch.arange(WORDS), torch.zeros(WORDS))
        )
    wanted = with_gradients(exact(*guesses), guesses)
    torch.testing.assert_close(with_gradients(loss, guesses), wanted, atol=0.2, rtol=0.03)
