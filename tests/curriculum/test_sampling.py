from collections import Counter
from itertools import islice

import numpy as np
import pytest
from ds_configs import config, metric
from hypothesis import assume, given
from hypothesis import strategies as st

from forerun import StepSampler, UserError
from forerun.data.batching.curriculum_sampler import Pool, shuffle_key
from forerun.data.batching.keys import permute
from forerun.data.batching.packing import PackRules, cut_packs
from forerun.data.curriculum.difficulty import Ranking

LENGTHS = st.lists(st.integers(1, 14), min_size=1, max_size=60)
ORDERS = ["dataloader", "random", "seqlen"]


def examples(lengths):
    return [[1] * length for length in lengths]


def steps(content, lengths, count=None, **options):
    return list(islice(StepSampler(content, examples(lengths), **options), count))


def drawn(step):
    return [number for micro_batch in step.micro_batches for number in micro_batch]


def plain_packs(lengths, max_tokens, fewest, most):
    packs = [[]]
    for number, length in enumerate(lengths):
        if length <= max_tokens:
            if len(packs[-1]) == most or sum(lengths[i] for i in packs[-1]) + length > max_tokens:
                packs.append([])
            packs[-1].append(number)
    return [pack for pack in packs if len(pack) >= fewest]


@given(LENGTHS, st.integers(1, 30), st.integers(1, 3), st.integers(3, 6), st.integers(1, 20))
def test_packs_are_the_longest_runs(lengths, max_tokens, fewest, most, wanted):
    packs = cut_packs(np.array(lengths), PackRules(max_tokens, fewest, most), wanted)
    expected = plain_packs(lengths, max_tokens, fewest, most)
    found = np.split(packs.members, packs.offsets[1:])[:-1]
    assert [pack.tolist() for pack in found] == expected[:wanted]
    assert packs.used == (expected[wanted][0] if expected[wanted:] else len(lengths))


@given(LENGTHS, st.sampled_from(ORDERS), st.integers(1, 5), st.integers(1, 2))
def test_an_epoch_packs_each_example_once_or_counts_it(lengths, order, batch, fewest):
    batching = {"max_tokens": 12, "sequence_picking_order": order, "min_batch_size": fewest}
    assume(
        len(plain_packs(sorted(lengths), 12, fewest, 99)) and plain_packs(lengths, 12, fewest, 99)
    )
    assume(order != "random" or fewest == 1)
    content = config(batch, batching=batching, num_epochs=1) | {"train_micro_batch_size_per_gpu": 1}
    epoch = steps(content, lengths)
    packs, end = [pack for step in epoch for pack in step.micro_batches], epoch[-1].state
    numbers = [number for pack in packs for number in pack]
    assert (
        len(set(numbers)) == len(numbers) == len(lengths) - end["too_long"] - end["in_small_packs"]
    )
    assert end["too_long"] == sum(length > 12 for length in lengths)
    assert all(len(step.micro_batches) == batch for step in epoch[:-1])
    assert all(len(pack) >= fewest and sum(lengths[i] for i in pack) <= 12 for pack in packs)


def test_the_random_order_is_new_each_epoch_and_follows_the_seed():
    def epochs(seed):
        batching = {"max_tokens": 99, "sequence_picking_order": "random"}
        return [drawn(step) for step in steps(config(batching=batching, seed=seed), [3] * 20, 2)]

    assert epochs(1) == epochs(1) != epochs(2) and epochs(1)[0] != epochs(1)[1]


def test_left_out_examples_and_a_large_rate_are_reported(caplog):
    batching = {"max_tokens": 10, "min_batch_size": 2, "verbose": True}
    steps(config(1, batching=batching), [3, 4, 9, 11, 2, 2, 2, 2, 2], 2)
    assert (
        "leaves out 2 of an epoch's 9 examples: 1 longer than max_tokens, 10; 1 in" in caplog.text
    )
    assert "multiplied by 2 to 5" in caplog.text and "learning rate by up to 5" in caplog.text
    assert "step 2  packs of [5] examples and [10] tokens" in caplog.text


@pytest.mark.parametrize("metrics", [None, {"seqlen": metric(9, 9)}])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("key", "limits"), [("max_tokens", (4, 1)), ("min_batch_size", (9, 2))])
def test_nothing_to_pack_is_an_error(metrics, order, key, limits):
    batching = dict(zip(("max_tokens", "min_batch_size"), limits, strict=True))
    with pytest.raises(UserError, match=rf"dynamic_batching\.{key}"):
        steps(
            config(metrics=metrics, batching=batching | {"sequence_picking_order": order}), [5] * 9
        )


@given(st.integers(1, 300), st.integers(0, 900), st.integers(1, 40), st.data())
def test_a_pool_is_drawn_in_the_shuffled_order_however_small(size, place, wanted, data):
    ranking, count = Ranking.by(np.arange(size) % 7), data.draw(st.integers(1, size))
    turns = range(place // size + wanted + 2)
    order = np.concatenate([permute(np.arange(size), size, shuffle_key(5, turn)) for turn in turns])
    expected = place + np.flatnonzero(ranking.ranks[order[place:]] < count)[:wanted]
    places, numbers = Pool(size, 5, [(ranking, count)]).upcoming(place, wanted)
    assert (places.tolist(), numbers.tolist()) == (expected.tolist(), order[expected].tolist())


def test_a_step_draws_from_all_of_its_pool_and_a_small_pool_repeats():
    lengths = [2, 2, *range(3, 11)]
    run = steps(config(40, metrics={"seqlen": metric(1, 10, 9)}), lengths, 9)
    assert Counter(drawn(run[0])) == {0: 20, 1: 20}
    for step in run:
        pool = {i for i, length in enumerate(lengths) if length <= step.difficulties["seqlen"]}
        assert set(drawn(step)) == pool and step.examples == 40


@pytest.mark.parametrize("size", [4, 400])
def test_an_empty_intersection_is_an_error(size):
    metrics = {"seqlen": metric(1, 1), "long": metric(-2, -2)}
    with pytest.raises(UserError, match=f"no example is admitted .*long admits {size // 2} at -2"):
        steps(
            config(metrics=metrics),
            [1, 2] * (size // 2),
            metric_functions={"long": lambda x: -len(x)},
        )


def test_a_curriculum_ends_after_its_epochs_worth_of_examples():
    content = config(5, metrics={"seqlen": metric(1, 1)}, num_epochs=3)
    assert len(steps(content, [1, 1] + [9] * 18)) == 3 * 20 // 5


@given(LENGTHS, st.sampled_from([None, *ORDERS]), st.booleans(), st.integers(2, 3))
def test_steps_depend_on_neither_the_ranks_nor_a_stop(lengths, order, has_curriculum, ranks):
    lengths = [1, *lengths]
    metrics = {
        "seqlen": metric(50, 100, 6, unit="percentile"),
        "seqlen_truncate": metric(4, 14, 6, selects=False),
    }
    content = config(
        6,
        metrics=metrics if has_curriculum else None,
        batching=order and {"max_tokens": 12, "sequence_picking_order": order},
    ) | {"train_micro_batch_size_per_gpu": 1}
    alone = steps(content, lengths, 8)
    assert steps(content, lengths, 5, state=alone[2].state) == alone[3:]
    shares = [steps(content, lengths, 8, rank=rank, world_size=ranks) for rank in range(ranks)]
    for whole, *parts in zip(alone, *shares, strict=True):
        assert sorted(drawn(whole)) == sorted(number for part in parts for number in drawn(part))
        assert len({len(part.micro_batches) for part in parts}) == 1
        assert whole.examples < ranks or all(drawn(part) for part in parts)
        assert len(whole.micro_batches) <= 6
        for pack in whole.micro_batches if order else ():
            assert sum(min(lengths[i], whole.truncated) for i in pack) <= 12


def test_a_step_cuts_rows():
    metrics = {
        "seqlen_truncate": metric(7, 7, selects=False),
        "seqlen_reshape": metric(3, 3, selects=False),
    }
    step = steps(config(metrics=metrics), [9], 1)[0]
    assert step.cut(list(range(9))) == [[0, 1, 2], [3, 4, 5], [6]]


@given(st.integers(1, 9), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_sampler_knows_its_length_from_any_step(batch, epochs, packs, selects):
    examples = [[7] * (1 + number * 5 % 11) for number in range(17)]
    batching = {"max_tokens": 10, "sequence_picking_order": "random"} if packs else None
    metrics = {"seqlen": metric(4, 11)} if selects else None
    content = config(batch, metrics=metrics, batching=batching, num_epochs=epochs)
    steps = [*iter(StepSampler(content, examples))]
    assert len(StepSampler(content, examples)) == len(steps)
    for step in (steps[0], steps[-1]):
        assert len(StepSampler(content, examples, state=step.state)) == len(steps) - step.number


def test_a_length_that_would_take_long_to_count_is_unknown():
    sampler = StepSampler(config(batching={"max_tokens": 8}, num_epochs=10**6), [[1, 2]] * 9)
    with pytest.raises(TypeError, match="num_epochs of 1,000,000"):
        len(sampler)
    assert sampler


def test_rows_that_are_dicts_give_the_steps_of_their_tokens_without_padding():
    examples = [list(range(1, 3 + number)) for number in range(9)]
    rows = [
        {"ids": [0, *ids, 0], "attention_mask": np.array([0, *[1] * len(ids), 0]), "label": "x"}
        for ids in examples
    ]
    metrics = {"seqlen_reshape": metric(3, 10, selects=False)}
    content = config(2, metrics=metrics, batching={"max_tokens": 12}, num_epochs=1)
    samplers = StepSampler(content, examples), StepSampler(content, rows, column="ids")
    for plain, step in zip(*samplers, strict=True):
        assert step.micro_batches == plain.micro_batches
        for number in step.micro_batches[0]:
            pieces = step.cut(rows[number])
            assert [each["ids"] for each in pieces] == plain.cut(examples[number])
            assert all(each["attention_mask"].all() and each["label"] == "x" for each in pieces)
    with pytest.raises(UserError, match="has no input_ids, only ids, attention_mask, label"):
        StepSampler(content, rows)
