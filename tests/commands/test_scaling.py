import json
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import forerun
from forerun.models.bert.config import BertConfig
from forerun.models.config import MODEL_SIZES
from forerun.models.modernbert.config import ModernBertConfig
from forerun.tasks.mlm.choices import Scale, peak_learning_rate
from forerun.tasks.mlm.model_init import _architecture

LAPTOP, GPU = 8e10, 2e14
TINY, BASE = (BertConfig.of_size(size, 30522) for size in ("tiny", "base"))


def scale(flops_per_second=LAPTOP, corpus_tokens=6e6, **flags):
    settings = forerun.TrainSettings(data_dir=".", output_dir=".", **flags)
    return Scale(settings, torch.device("cpu"), flops_per_second, int(corpus_tokens))


@pytest.mark.parametrize(
    ("machine", "corpus", "minutes", "size"),
    [
        (LAPTOP, 6e6, 30, "tiny"),
        (LAPTOP, 6e6, 600, "mini"),
        (LAPTOP, 2e5, 600, "tiny"),
        (GPU, 6e6, 600, "mini"),
        (GPU, 4e9, 180, "base"),
        (8 * GPU, 4e9, 1440, "large"),
    ],
)
def test_the_model_suits_the_time_the_corpus_and_the_machine(machine, corpus, minutes, size):
    assert scale(machine, corpus, max_minutes=minutes).model_size() == size


def test_few_steps_call_for_a_small_model_however_long_the_time():
    assert scale(GPU, 4e9, max_minutes=180, num_train_steps=1000).model_size() == "tiny"


@given(st.floats(0.01, 1e5), st.floats(1e9, 1e18), st.floats(1, 1e13), st.floats(1, 100))
def test_more_of_anything_never_gives_a_smaller_model_or_batch(minutes, machine, corpus, times):
    def choices(minutes, machine, corpus):
        job = scale(machine, corpus, max_minutes=minutes)
        return list(MODEL_SIZES).index(job.model_size()), job.step_tokens(TINY)

    usual = [minutes, machine, corpus]
    for which in range(3):
        more = [each * (times if index == which else 1) for index, each in enumerate(usual)]
        assert all(a >= b for a, b in zip(choices(*more), choices(*usual), strict=True))


def on_gpus(ranks, corpus_tokens=4e9, **flags):
    found = scale(ranks * GPU, corpus_tokens, **flags)
    return replace(found, device=torch.device("cuda"), ranks=ranks)


@pytest.mark.parametrize(
    "flags", [{}, {"num_train_steps": 100}, {"train_tokens": "3B"}, {"init_checkpoint": "x"}]
)
def test_the_batch_grows_with_the_gpus_and_not_with_the_cpus(flags):
    for ranks in (1, 8, 24, 64):
        assert on_gpus(ranks, **flags).step_tokens(BASE) >= 16384 * ranks
    assert on_gpus(4096, **flags).step_tokens(BASE) == 1 << 22
    assert replace(scale(**flags), ranks=8).step_tokens(BASE) == scale(**flags).step_tokens(BASE)


def test_a_short_run_on_many_gpus_keeps_its_steps():
    assert 700 <= 1e8 / on_gpus(64, train_tokens="100M").step_tokens(BASE) < 1400


def test_launches_bound_a_small_model_on_a_gpu():
    job = on_gpus(1, train_tokens="100M")
    assert (
        job.step_seconds(TINY, 16384) == job.step_seconds(TINY, 4096) == pytest.approx(0.011, 0.01)
    )
    assert job.step_seconds(BASE, 1 << 17) == 2 * job.step_seconds(BASE, 1 << 16)
    assert (job.step_tokens(TINY), job.step_tokens(BASE)) == (65536, 16384)


@pytest.mark.parametrize(("size", "millions"), [("base", 149.7), ("large", 395.9)])
def test_the_published_modernberts_have_their_parameters(job, size, millions):
    size = f"modernbert-{size}"
    config = ModernBertConfig.of_size(size, 50368)
    with torch.device("meta"):
        model = transformers.ModernBertForMaskedLM(
            transformers.ModernBertConfig(**config.to_transformers())
        )
    assert round(model.num_parameters() / 1e6, 1) == millions and config.size == size
    job |= {"bert_config_file": None, "model_size": size}
    assert _architecture(forerun.TrainSettings(**job), has_pairs=False) == "modernbert"
    with pytest.raises(forerun.UserError, match="not a size of a bert"):
        forerun.TrainSettings(**job, architecture="bert")


def test_the_rate_falls_with_the_model_and_the_steps_and_rises_with_the_batch():
    def rate(config=TINY, step_tokens=4096, steps=1000):
        return peak_learning_rate(scale().settings, config, step_tokens, steps)

    assert max(rate(BASE), rate(steps=10_000)) < rate() < rate(step_tokens=65536)


def test_words_are_sampled_only_where_that_saves_time():
    assert scale().sampled_words(TINY) == 1024
    assert scale().sampled_words(BertConfig.of_size("tiny", 1200)) == 0
    assert scale().sampled_words(BASE) == 0
    assert scale(sampled_words=40_000).sampled_words(TINY) == 0
    for flags in ({"recipe": "classic"}, {"init_checkpoint": "x"}, {"use_tpu": True}):
        assert scale(**flags).sampled_words(TINY) == 0


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ({}, transformers.ModernBertForMaskedLM),
        ({"model_size": "tiny"}, transformers.BertForMaskedLM),
        ({"sentence_order_prediction": True}, transformers.BertForMaskedLM),
    ],
)
def test_the_architecture_is_chosen_unless_the_flags_need_a_bert(job, flags, kind):
    job |= flags | {"bert_config_file": None, "num_train_steps": 2}
    model = forerun.train(forerun.TrainSettings(**job))["model"]
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(model)) is kind


def test_a_resumed_run_keeps_the_model_that_was_chosen(job, monkeypatch):
    job |= {"bert_config_file": None, "max_minutes": 5, "num_train_steps": 4}
    forerun.train(forerun.TrainSettings(**job, stop_after_step=2))
    monkeypatch.setattr("forerun.tasks.mlm.choices._TOKENS_PER_PARAMETER", 1e-9)
    forerun.train(forerun.TrainSettings(**job))
    config = json.loads((job["output_dir"] / "model/config.json").read_text())
    assert (config["model_type"], config["hidden_size"]) == ("modernbert", 128)


def test_a_run_that_asks_for_more_words_than_there_are_resumes(job, caplog):
    job |= {"sampled_words": 10_000}
    forerun.train(forerun.TrainSettings(**job, stop_after_step=2))
    assert "--sampled_words has no effect" in caplog.text
    assert forerun.train(forerun.TrainSettings(**job))["finished"]


def test_a_run_that_is_made_longer_gets_the_rate_of_its_new_length(job, tmp_path):
    def rate(folder, **flags):
        forerun.train(forerun.TrainSettings(**flags | {"output_dir": tmp_path / folder}))
        return json.loads((tmp_path / folder / "run.json").read_text())["choices"]["learning_rate"]

    long = {"num_train_steps": 100_000, "stop_after_step": 13}
    short = rate("short", **job)
    longer = rate("longer", resume_from=tmp_path / "short", **long)
    assert short > longer == rate("long", **job | long)


def test_a_sampled_run_is_the_same_resumed_or_split_and_not_that_of_all_words(job, tmp_path):
    def words(name, **flags):
        flags = job | {"dropout": 0, "sampled_words": 20, "output_dir": tmp_path / name} | flags
        summary = forerun.train(forerun.TrainSettings(**flags))
        return load_file(f"{summary['checkpoint']}/model.safetensors")

    plain = words("plain")
    words("resumed", stop_after_step=5)
    torch.testing.assert_close(words("resumed"), plain, atol=0, rtol=0)
    torch.testing.assert_close(words("split", micro_batch_size=2), plain, atol=2e-3, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(words("whole", sampled_words=0), plain, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("steps", "warns"), [(None, True), (12, False)])
def test_much_time_for_little_text_is_warned_of(job, caplog, steps, warns):
    job |= {"max_minutes": 10, "num_train_steps": steps, "stop_after_step": 1}
    forerun.train(forerun.TrainSettings(**job))
    assert ("memorize it" in caplog.text) == warns
