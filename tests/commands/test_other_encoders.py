"""Training ModernBERT and RoBERTa, and with the tokenizers of the public ones."""

import json

import numpy as np
import pytest
import transformers
from ranks import results
from samples import contents, prepare, train
from tokenizers.pre_tokenizers import ByteLevel

import forerun
from forerun.data.corpus import blocks
from forerun.data.corpus.word_boundaries import boundaries

SENTENCES = [
    "Unquestionably (antidisestablishmentarianism) isn't dead.",
    "Naïve café owners pay 1234567 €.",
    "今天天气很好。",
    "我们去公园。",
]
MODELS = {
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "modernbert": "answerdotai/ModernBERT-base",
}


def tokenizer_file(kind, download):
    return download(MODELS[kind], "tokenizer.json")


@pytest.mark.parametrize("kind", MODELS)
def test_a_document_gets_the_ids_of_its_running_text_and_whole_words(
    kind, download, tmp_path, monkeypatch
):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 200)
    documents = [SENTENCES, SENTENCES[:2] * 9]
    (tmp_path / "a.txt").write_text("\n\n".join(map("\n".join, documents)))
    store = prepare(
        tmp_path / "a.txt", tmp_path / "store", vocab_file=tokenizer_file(kind, download)
    )
    tokenizer, texts = store.vocabulary.tokenizer, map("\n".join, documents)
    assert contents(store) == [
        tokenizer.encode(each, add_special_tokens=False).ids for each in texts
    ]

    ids = store.document(0)
    words = np.split(ids, np.flatnonzero(store.starts_word(np.arange(len(ids)))))
    spelled = {tokenizer.decode(each.tolist()).strip() for each in words}
    assert spelled >= {"Unquestionably", "antidisestablishmentarianism", "Naïve", "café", "1234567"}
    assert max(map(len, words)) < 10


def test_byte_level_pieces_are_judged_by_the_characters_that_they_spell():
    speller = ByteLevel(add_prefix_space=False, use_regex=False)
    whole = [speller.pre_tokenize_str(text)[0][0] for text in ("，", "”", "é", " a", "s", "\n")]
    found = boundaries([*whole, whole[0][:2], whole[0][2:]], "bytes", "")
    assert found.starts.tolist() == [True, True, False, True, False, True, True, False]
    assert found.ends.tolist() == [True, True, False, False, False, True, False, False]


def test_roberta_continues_with_its_own_tokenizer(job, download, tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.RobertaConfig(**shape, intermediate_size=16, max_position_embeddings=34)
    transformers.RobertaForMaskedLM(config).save_pretrained(tmp_path / "roberta")
    (tmp_path / "roberta/tokenizer.json").write_bytes(
        tokenizer_file("roberta", download).read_bytes()
    )
    del job["vocab_file"], job["bert_config_file"]
    job |= {
        "init_checkpoint": tmp_path / "roberta",
        "do_whole_word_mask": True,
        "num_train_steps": 2,
    }
    with pytest.raises(forerun.UserError, match="cannot be 33, only up to 32"):
        model = job["init_checkpoint"]
        forerun.evaluate(
            forerun.EvalSettings(model=model, eval_files=job["input_files"], max_seq_length=33)
        )
    with pytest.raises(forerun.UserError, match="no head for pairs"):
        train(job, sentence_order_prediction=True)
    fill = transformers.pipeline("fill-mask", train(job, max_eval_steps=1)["model"])
    assert type(fill.model) is transformers.RobertaForMaskedLM
    assert fill.tokenizer("Hello world")["input_ids"] == [0, 31414, 232, 2]
    assert fill("Hello <mask>.")[0]["sequence"].startswith("Hello")


def test_a_new_modernbert_trains_alike_on_one_rank_and_sharded_and_fills_masks(job, tmp_path):
    del job["bert_config_file"]
    job |= {"architecture": "modernbert", "model_size": "tiny"}
    job |= {"max_seq_length": 96, "global_batch_size": 3}
    alone = train(job, output_dir=tmp_path / "alone")
    results(2, lambda rank: train(job, sharding="fsdp", stop_after_step=6))
    assert train(job)["masked_lm_loss"] == pytest.approx(alone["masked_lm_loss"], abs=1e-4)
    assert alone["masked_lm_loss"] < alone["unigram_loss"]
    fill = transformers.pipeline("fill-mask", alone["model"])
    assert type(fill.model) is transformers.ModernBertForMaskedLM
    assert len(fill("[MASK] .")) == 5
    assert json.loads((tmp_path / "alone/run.json").read_text())["model"]["local_layers"] == [
        False,
        True,
    ]


def test_an_architecture_that_the_config_contradicts_is_refused(job):
    with pytest.raises(forerun.UserError, match="describes a bert, but --architecture"):
        train(job, architecture="modernbert")
