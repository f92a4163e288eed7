"""Trained vocabularies, for any script and for code."""

import json
import unicodedata
from itertools import product

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, make_documents, prepare

from forerun import UserError
from forerun.data.corpus.sentences import Document
from forerun.data.corpus.text_encoder import TextEncoder

MARKED = {"vi": "ba bà bá bả bã bạ", "hi": "दिन दीन दान सुर सूर सिर"}
THAI = "ฉันชอบกินผลไม้และขนมหวานทุกเช้า" * 5
CHINESE = "他每天早上坐火车去上班。"
CODE = "def area(r):\n    pi = 3.14\n    size = pi * r * r\n\n    return size\n"
PROSE = " ".join(make_documents(1)[0])


def prepared(folder, text, **settings):
    texts = [f"{text} {number}" for number in range(20)]
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    return prepare(folder / "a.jsonl", folder / "store", **settings)


@pytest.mark.parametrize("language", MARKED)
@pytest.mark.parametrize(
    ("settings", "keeps_marks"),
    [
        ({}, True),
        ({"do_lower_case": True}, True),
        ({"strip_accents": True}, False),
        ({"strip_accents": True, "do_lower_case": False}, False),
        ({"strip_accents": True, "tokenizer_type": "bpe"}, False),
        ({"recipe": "google"}, False),
        ({"recipe": "google", "strip_accents": False}, True),
    ],
)
def test_marks_are_kept_or_else_merged_words_are_warned_of(
    language, settings, keeps_marks, tmp_path, caplog
):
    store = prepared(tmp_path, MARKED[language], **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(store.folder / "tokenizer")
    ids = tokenizer(f"{MARKED[language]} 0", add_special_tokens=False)["input_ids"]
    assert ids == contents(store)[0]
    assert (tokenizer.decode(ids) == f"{MARKED[language]} 0") == keeps_marks
    assert ("the same as another, such as" in caplog.text) != keeps_marks
    assert store.vocabulary.lower_case == settings.get(
        "do_lower_case", "tokenizer_type" not in settings
    )


def test_a_vocab_txt_that_has_marks_keeps_them_without_its_config(tmp_path):
    trained = prepared(tmp_path, MARKED["vi"])
    alone = (trained.folder / "tokenizer/vocab.txt").rename(tmp_path / "vocab.txt")
    again = prepare(tmp_path / "a.jsonl", tmp_path / "again", vocab_file=alone)
    assert contents(again) == contents(trained)


def test_a_few_accents_in_english_are_no_cause_for_a_warning(tmp_path, caplog):
    prepared(tmp_path, f"{PROSE} A café.", strip_accents=True)
    assert "strips accents" not in caplog.text


def test_a_rare_word_that_merges_with_a_common_one_is_no_cause_either(tmp_path, caplog):
    prepared(tmp_path, f"{'The cat saw the dog. ' * 60}Du thé noir.", strip_accents=True)
    assert "strips accents" not in caplog.text


@pytest.mark.parametrize(
    ("text", "settings", "scheme"),
    [
        (THAI, {}, "bytes"),
        (CHINESE, {}, "bytes"),
        (CODE, {}, "bytes"),
        (PROSE + THAI, {}, "bytes"),
        (PROSE, {"tokenizer_type": "bpe"}, "bytes"),
        (PROSE, {}, "wordpiece"),
        (CODE, {"tokenizer_type": "wordpiece"}, "wordpiece"),
        (CHINESE, {"recipe": "google"}, "wordpiece"),
        (CHINESE, {"do_whole_word_mask_cn": True}, "wordpiece"),
        (CHINESE, {"vocab_size": 100}, "wordpiece"),
    ],
)
def test_the_kind_of_vocabulary_suits_the_text(text, settings, scheme, tmp_path):
    store = prepared(tmp_path, text, **settings)
    assert (store.vocabulary.scheme, store.manifest["unknown_tokens"]) == (scheme, 0)
    if scheme == "bytes":
        assert store.vocabulary.tokenizer.decode(contents(store)[0]) == f"{text} 0"


def test_a_small_corpus_gets_a_small_vocabulary_that_still_holds_its_alphabet(tmp_path):
    words = " ".join(map("".join, product("abcdefghijklmn", repeat=3)))
    assert len(prepared(tmp_path, words).vocabulary) == 1024
    korean = " ".join(chr(0xAC00 + index) + chr(0xAC01 + index) for index in range(1200))
    store = prepared(tmp_path, korean)
    assert (store.vocabulary.scheme, store.manifest["unknown_tokens"]) == ("wordpiece", 0)


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    store = prepared(tmp_path_factory.mktemp("bpe"), CODE + MARKED["hi"] + THAI)
    judge = transformers.AutoTokenizer.from_pretrained(store.folder / "tokenizer")
    return store, TextEncoder(store.vocabulary), judge


@given(
    st.lists(st.text(max_size=5) | st.sampled_from([" ", "  ", "\n", ". ", CODE, THAI])).map(
        "".join
    )
)
def test_a_trained_bpe_is_lossless_and_the_same_in_transformers(bpe, text):
    _, encoder, judge = bpe
    ids = encoder.encode_documents([Document.from_prose(text)])[0].tolist()
    assert judge(text)["input_ids"] == [judge.cls_token_id, *ids, judge.sep_token_id]
    assert judge.decode(ids) == text


def test_a_trained_bpe_keeps_marks_in_their_words_and_is_the_same_each_time(bpe, tmp_path):
    store, _, judge = bpe
    assert len(judge.tokenize(" दीन")) == 1
    assert prepared(tmp_path, CODE + MARKED["hi"] + THAI).digest == store.digest


def test_each_vocabulary_flag_makes_another_store(tmp_path):
    flags = [{}, {"do_lower_case": True}, {"strip_accents": True}, {"tokenizer_type": "wordpiece"}]
    assert len({prepared(tmp_path, CODE, **each).digest for each in flags}) == len(flags)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_type": "bpe", "vocab_size": 100}, "needs a --vocab_size of 261"),
        ({"tokenizer_type": "bpe", "vocab_file": "a.txt"}, "--tokenizer_type is for a trained"),
        ({"add_tokens": 5}, "raise --vocab_size"),
        ({"add_tokens": 0, "vocab_file": "a.txt"}, "must be at least 1"),
        ({"add_tokens": "none.txt"}, "none.txt: no such file"),
    ],
)
def test_flags_that_cannot_hold_are_refused(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, PROSE, **settings)


@pytest.mark.parametrize("language", ["de", "hi", "ja", "ru", "th", "vi"])
def test_real_text_keeps_its_marks_and_is_covered(language, test_data, tmp_path):
    path = test_data / f"corpus/languages/{language}.txt"
    store = prepare(path, tmp_path, keep_duplicates=True)
    assert store.manifest["unknown_tokens"] < store.manifest["tokens"] / 1000
    decoded = store.vocabulary.tokenizer.decode(store.tokens.tolist())
    assert marks(decoded.lower()) >= 0.999 * marks(path.read_text().lower()) > 0


def marks(text):
    return sum(unicodedata.category(each) == "Mn" for each in unicodedata.normalize("NFD", text))
