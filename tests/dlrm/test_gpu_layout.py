"""The backward pass that a GPU takes through the tables, run on the CPU."""

from math import isqrt

import clicks
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import call, read_lines

from forerun.data.batching.ragged import offsets_of
from forerun.data.clicks.bags import Bags
from forerun.distributed.embeddings import DeviceBags
from forerun.tasks.dlrm import batches


@given(st.lists(st.lists(st.integers(0, 5), max_size=6), min_size=1, max_size=30))
def test_each_member_gets_autograds_gradient(cells):
    members = np.array([each for cell in cells for each in cell], np.int64)
    offsets = offsets_of(np.array([len(cell) for cell in cells]))
    bags = DeviceBags.from_bags(Bags(members, offsets), torch.device("cpu"))
    table = torch.zeros(6, 2, requires_grad=True)
    grad_bags = torch.arange(2.0 * len(cells)).view(-1, 2) ** 2
    bags.sums(table).backward(grad_bags)
    rows, gradients = bags.member_gradients(grad_bags)
    assert rows.tolist() == sorted(members) and torch.equal(gradients, table.grad[rows])


def test_a_hot_id_makes_no_long_sum_and_no_shape_depends_on_the_ids(monkeypatch):
    lookups, longest, sums = 10_000, [], DeviceBags.sums
    hot = DeviceBags(torch.zeros(lookups, dtype=torch.int64), torch.arange(lookups + 1))
    on_meta = DeviceBags(*(each.to("meta") for each in hot))  # Reading a value there is an error.
    assert on_meta.member_gradients(torch.ones(lookups, 2, device="meta"))[1].shape == (lookups, 2)

    def measured(bags, vectors):
        assert bags.offsets[-1] == len(bags.members)  # CUDA's last bag runs to the end regardless.
        longest.append(int(bags.offsets.diff().max()))
        return sums(bags, vectors)

    monkeypatch.setattr(DeviceBags, "sums", measured)
    assert (hot.member_gradients(torch.ones(lookups, 2))[1] == lookups).all()
    assert max(longest) <= isqrt(lookups) + 2


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_a_run_has_the_same_losses_in_either_layout(tmp_path, monkeypatch, optimizer):
    job = {"train_files": clicks.write_small_log(tmp_path / "log.csv", 300), "device": "cpu"}
    job |= {"num_train_steps": 20, "print_steps": 1, "optimizer": optimizer}

    def losses(name):
        call("dlrm", job, output_dir=tmp_path / name)
        return [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]

    expected = losses("host")
    monkeypatch.setattr(batches, "transposes_on_host", lambda device: False)
    monkeypatch.delattr(Bags, "transposed")
    assert losses("device") == pytest.approx(expected, abs=1e-5)
