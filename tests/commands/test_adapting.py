"""Continuing a model with more tokens, more positions, or a tokenizer that adds no special ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from samples import TOKENS, call, prepare, same_weights, train, weights

from forerun import UserError
from forerun.data.corpus.added_words import add_most_useful, add_words, former_pieces
from forerun.data.corpus.vocabulary import load_vocabulary

WORDS = "bert.embeddings.word_embeddings.weight"
POSITIONS = "bert.embeddings.position_embeddings.weight"
FROZEN = {"learning_rate": 1e-12, "num_train_steps": 1}


@pytest.fixture
def continuing(job, encoder):
    del job["vocab_file"], job["bert_config_file"]
    return job | {"init_checkpoint": encoder, "num_train_steps": 4}


def test_words_from_a_file_start_as_the_mean_of_their_pieces(continuing, encoder, tmp_path):
    (words := tmp_path / "words.txt").write_text("Cats\r\n\r\nold dogs\r\ncat\r\n", "utf-16")
    model = train(continuing, add_tokens=words, **FROZEN)["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert tokenizer.tokenize("cats and old dogs") == ["cats", "and", "old dogs"]
    assert (
        transformers.AutoModelForMaskedLM.from_pretrained(model).config.vocab_size
        == len(TOKENS) + 2
    )
    old, new = weights(Path(encoder).parent)[WORDS], weights(tmp_path / "run")[WORDS]
    pieces = [["cat", "##s"], ["old", "dog", "##s"]]
    means = [old[list(map(TOKENS.index, each))].mean(0) for each in pieces]
    np.testing.assert_allclose(new, np.vstack([old, *means]), atol=1e-6)


def test_the_most_useful_words_are_added_and_the_run_resumes(continuing, tmp_path):
    continuing["add_tokens"] = 3
    train(continuing, output_dir=tmp_path / "whole")
    train(continuing, stop_after_step=2)
    with pytest.raises(UserError, match="--add_tokens"):
        train(continuing, add_tokens=4)
    model = train(continuing)["model"]
    assert same_weights(tmp_path / "run", tmp_path / "whole")
    added = load_vocabulary(model).tokens[len(TOKENS) :]
    text = continuing["input_files"].read_text().split()
    counts = sorted(
        (text.count(word) for word in set(text) if word.isalpha() and word.lower() not in TOKENS),
        reverse=True,
    )
    assert list(map(text.count, added)) == counts[:3]


def test_a_store_that_was_prepared_with_added_tokens_needs_the_flag(continuing, encoder, tmp_path):
    corpus = continuing.pop("input_files")
    store = prepare(corpus, tmp_path / "store", init_checkpoint=encoder, add_tokens=3)
    assert store.token_counts[len(TOKENS) :].all()
    with pytest.raises(UserError, match="repeat its vocabulary flags"):
        train(continuing, data_dir=store.folder)
    train(continuing, data_dir=store.folder, add_tokens=3)
    assert len(weights(tmp_path / "run")[WORDS]) == len(TOKENS) + 3


@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"],
)
def test_added_words_move_no_id_and_lose_no_space(name, download, tmp_path):
    base = load_vocabulary(download(name, "tokenizer.json"))
    text, other = "Take hydroxychloroquine daily", "def f():\n    return 'unrelated words'"
    listed, useful = add_words(base, ["hydroxychloroquine"]), add_most_useful(base, [text] * 2, 1)
    for extended in (listed, useful):
        assert extended.tokens[: len(base)] == base.tokens
        assert extended.tokenizer.encode(other).ids == base.tokenizer.encode(other).ids
    listed.save(tmp_path)
    judge = transformers.AutoTokenizer.from_pretrained(tmp_path)
    first, new, last = judge(text, add_special_tokens=False)["input_ids"]
    assert judge.decode([first, new, last]) == text and listed.tokens[new] == useful.tokens[-1]
    before = base.tokenizer.encode(text, add_special_tokens=False).ids
    assert before == [first, *former_pieces(listed, base)[new - len(base)], last]


def test_a_bert_is_continued_past_its_positions(continuing, encoder, tmp_path):
    model = train(continuing, max_seq_length=150, **FROZEN)["model"]
    old, new = weights(Path(encoder).parent)[POSITIONS], weights(tmp_path / "run")[POSITIONS]
    np.testing.assert_allclose(new, np.vstack([old, old, old])[:150], atol=1e-6)
    assert transformers.AutoTokenizer.from_pretrained(model).model_max_length == 150
    logits = transformers.AutoModelForMaskedLM.from_pretrained(model)(
        torch.full((1, 150), 9)
    ).logits
    assert logits.isfinite().all()


def test_a_lengthened_run_resumes(continuing, tmp_path):
    continuing["max_seq_length"] = 100
    train(continuing, output_dir=tmp_path / "whole")
    train(continuing, stop_after_step=2)
    train(continuing)
    assert same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_a_bare_tokenizer_gets_the_same_special_tokens_everywhere(kind, job, tmp_path):
    trained = prepare(job["input_files"], tmp_path / "store", tokenizer_type=kind).vocabulary
    bare = json.loads(trained.definition) | {"post_processor": None}
    (tmp_path / "bare.json").write_text(json.dumps(bare))
    del job["bert_config_file"]
    model = train(job, vocab_file=tmp_path / "bare.json", architecture="bert", num_train_steps=1)[
        "model"
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(model)("red cats").tokens()
    assert (tokens[0], tokens[-1]) == ("[CLS]", "[SEP]")

    rows = [("red cats", "old dogs", 0), ("a ship", "a small tree", 1)] * 4
    lines = ["sentence1,sentence2,label", *(",".join(map(str, row)) for row in rows)]
    (table := tmp_path / "rows.csv").write_text("\n".join(lines))
    settings = {"model": model, "train_file": table, "eval_file": table, "device": "cpu"}
    result = call(
        "finetune", settings, output_dir=tmp_path / "tuned", learning_rate=1e-3, precision="fp32"
    )
    first, second, labels = map(list, zip(*rows, strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["model"])
    inputs = tokenizer(first, second, padding=True, return_tensors="pt")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(result["model"])
    assert (inputs["input_ids"][:, 0] == tokenizer.cls_token_id).all()
    loss = classifier(**inputs, labels=torch.tensor(labels)).loss.item()
    assert loss == pytest.approx(result["loss"], abs=1e-4)
