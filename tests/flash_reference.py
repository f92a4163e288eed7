"""A plain reference of FlashAttention's variable-length kernel, from its documented meaning.

It is registered as the operator's CPU kernel. So torch checks each call against the real schema,
differentiates it by the real formula, and compiles it as it would on CUDA.
"""

from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from forerun.models.attention import VariableLengthLayout
from forerun.tasks import execution
from forerun.training import hardware


class Call(NamedTuple):
    bounds: tuple[int, int]
    longest: tuple[int, int]
    window: tuple[int | None, int | None]
    dropout_rate: float


def attend(q, k, v, query_offsets, key_offsets, rate, seed, scale, left, right):
    """Query i of a sequence sees the keys from i + shift - left to i + shift + right, where the
    shift aligns the last query with the last key. A query that sees no key gets zeros."""
    generator, results = torch.Generator().manual_seed(seed), []
    spans = (pairwise(offsets.tolist()) for offsets in (query_offsets, key_offsets))
    for (a, b), (c, d) in zip(*spans, strict=True):
        if a == b:
            continue
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * (scale or q.shape[-1] ** -0.5)
        distances = torch.arange(d - c) - (torch.arange(b - a)[:, None] + (d - c) - (b - a))
        if left is not None and left >= 0:
            scores = scores.masked_fill(distances < -left, -torch.inf)
        if right is not None and right >= 0:
            scores = scores.masked_fill(distances > right, -torch.inf)
        weights = scores.softmax(2).nan_to_num()
        if rate:
            weights = (
                weights * (torch.rand(weights.shape, generator=generator) >= rate) / (1 - rate)
            )
        results.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return torch.cat(results)


@contextmanager
def reference_kernel(fault=lambda left, right: (left, right)):
    """Yield the list of calls. `fault` may change the window, to plant a bug."""
    calls = []

    def options(keywords):
        window = keywords.get("window_size_left"), keywords.get("window_size_right")
        return keywords.get("scale"), *fault(*window)

    @torch.autocast("cpu", enabled=False)
    def forward(q, k, v, query_offsets, key_offsets, max_q, max_k, rate, causal, debug, **keywords):
        assert q.dtype == k.dtype == v.dtype and q.shape[1:] == k.shape[1:] and k.shape == v.shape
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and q.shape[2] % 8 == 0
        assert query_offsets.shape == key_offsets.shape and not (causal or debug)
        for offsets, rows, bound in (query_offsets, q, max_q), (key_offsets, k, max_k):
            assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(rows))
            assert offsets.diff().min() >= 0 and offsets.diff().max() <= bound
        longest = int(query_offsets.diff().max()), int(key_offsets.diff().max())
        calls.append(Call((max_q, max_k), longest, options(keywords)[1:], rate))
        seed = int(torch.randint(1 << 30, ())) if rate else 0
        inputs = (each.float() for each in (q, k, v))
        result = attend(*inputs, query_offsets, key_offsets, rate, seed, *options(keywords))
        state = torch.tensor([seed, 0], dtype=torch.uint64)
        log_sums, unused = torch.zeros(q.shape[1], len(q)), torch.zeros((), dtype=torch.uint64)
        return torch.empty_like(q).copy_(result), log_sums, state, unused, q.new_empty(0)

    @torch.autocast("cpu", enabled=False)
    def backward(gradient, q, k, v, result, log_sums, *arguments, **keywords):
        query_offsets, key_offsets, _, _, rate, _, state, _ = arguments
        rest = query_offsets, key_offsets, rate, state.tolist()[0], *options(keywords)
        with _autograd_within_a_kernel():
            inputs = [each.detach().float().requires_grad_() for each in (q, k, v)]
            found = torch.autograd.grad(attend(*inputs, *rest), inputs, gradient.float())
        return tuple(torch.empty_like(x).copy_(y) for x, y in zip((q, k, v), found, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


@contextmanager
def as_on_cuda(backend="aot_eager", **kernel):
    """Make runs on the CPU take the paths of CUDA, and yield the kernel's calls."""
    with pytest.MonkeyPatch.context() as patch, reference_kernel(**kernel) as calls:
        patch.setattr(VariableLengthLayout, "works", lambda *_: True)
        patch.setattr(hardware, "reads_late", lambda device: True)
        patch.setattr(hardware, "why_not_compile", lambda device: None)
        patch.setattr(execution, "_COMPILE_BACKEND", backend)
        try:
            yield calls
        finally:
            torch.compiler.reset()


@contextmanager
def _autograd_within_a_kernel():
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in keys.AutogradFunctionality, keys.ADInplaceOrView:
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield
