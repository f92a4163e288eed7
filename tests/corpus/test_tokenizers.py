"""The stored ids are those that transformers gives for the whole document."""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from samples import SPECIAL, TOKENS, contents, prepare, write_vocabulary
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from forerun import UserError
from forerun.data.corpus import word_encoder
from forerun.data.corpus.sentences import Document
from forerun.data.corpus.text_encoder import TextEncoder
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary

MODELS = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]
TEXTS = [
    "Dr. Ames left at 5 p.m.  She didn't return.\n\n“Why?” he asked. ",
    "class A:\n\tdef f(self):\r\n        return {'a': 1}   # one\n\n\n",
    "Über die Brücke fährt ein Zug. Er ist spät.",
    "मैं घर में हूँ। वह कल आएगा।",
    "今日は晴れです。明日は雨でしょう！「そうですか？」",
    "Её дом стоит у реки. Всё тихо.",
    "วันนี้ฝนตกหนัก เราอยู่บ้าน",
    "Má tôi bán cá. Mà ma thì không.",
]
GAPS = [" ", "  ", " " * 30, "\n", "\r\n", "\t", "\xa0", "\u3000", "\x0c", "\x1c", "\x85", "\u0301"]
DOCUMENTS = st.lists(
    st.sampled_from(TEXTS)
    | st.sampled_from([*GAPS, ". ", "。", "'s", "[unused1]"])
    | st.text(max_size=5),
    max_size=10,
).map("".join)


@pytest.fixture(scope="module", params=MODELS)
def public(request, download):
    download(request.param, "tokenizer.json")
    vocabulary = load_vocabulary(request.param)
    return vocabulary, TextEncoder(vocabulary), judge_of(request.param)


def judge_of(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def write_records(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def stored(texts, folder, tokenizer):
    corpus = write_records(folder / "texts.jsonl", texts)
    return prepare(corpus, folder / "store", vocab_file=tokenizer, prepare_workers=1)


def assert_same_ids(encoder, judge, documents):
    ids, lengths = encoder.encode_documents(documents)
    expected = [judge(document.text) for document in documents]
    assert ids.tolist() == [token for each in expected for token in each]
    sentences = iter(lengths.tolist())
    sizes = [sum(next(sentences) for _ in document.sentences) for document in documents]
    assert sizes == list(map(len, expected)) and (lengths >= 0).all()


@given(st.lists(DOCUMENTS, min_size=1, max_size=4))
def test_any_text_gets_the_ids_of_transformers(public, texts):
    _, encoder, judge = public
    documents = [
        split(text) for text in texts for split in (Document.from_prose, Document.from_lines)
    ]
    assert_same_ids(encoder, judge, documents)


def test_real_prose_code_and_six_languages_get_the_ids_of_transformers(public, test_data):
    _, encoder, judge = public
    files = [test_data / "corpus/en-eval.txt", *sorted((test_data / "corpus/languages").iterdir())]
    documents = [Document.from_prose(path.read_text()[:8000]) for path in files]
    code = Document.from_lines(inspect.getsource(json.decoder))
    assert len(files) == 7
    assert_same_ids(encoder, judge, [*documents, code])


def test_structural_tokens_in_the_text_stay_text(public):
    vocabulary, encoder, _ = public
    ids, _ = encoder.encode([" a ".join(vocabulary.structural_tokens.values())])
    assert len(ids) > 9 and not vocabulary.is_special[ids].any()


def test_the_store_has_those_ids_and_the_sentences_among_them(download, tmp_path):
    download(name := MODELS[2], "tokenizer.json")
    store = stored(TEXTS, tmp_path, name)
    assert contents(store) == list(map(judge_of(name), TEXTS))
    decode = store.vocabulary.tokenizer.decode
    sentences = [decode(store.tokens[a:b].tolist()) for a, b in pairwise(store.sentence_starts)]
    assert {"今日は晴れです。", "Er ist spät."} <= set(map(str.strip, sentences))


@given(DOCUMENTS)
def test_sentences_join_to_the_text_and_none_is_blank(text):
    for document in (Document.from_prose(text), Document.from_lines(text)):
        assert "".join(document.sentences) == text
        assert all(map(str.strip, document.sentences)) or not text.strip()


def test_every_ascii_character_and_space_gets_those_ids_among_words(public):
    _, encoder, judge = public
    characters = [chr(code) for code in range(0x3001) if code < 128 or chr(code).isspace()]
    texts = [f"{c}Ab{c}c {c}  d{c} \n{c}{c}\u0338e ##f{c}" for c in characters]
    texts += ["", "x" * 101 + " y", "\0"]
    assert_same_ids(encoder, judge, [Document(text, []) for text in texts])


def test_threads_that_share_a_cache_which_overflows_get_those_ids(public, monkeypatch):
    _, encoder, judge = public
    monkeypatch.setattr(word_encoder, "_CACHED_WORDS", 40)
    texts = [f"{TEXTS[index % len(TEXTS)]} word{index}" for index in range(100)]
    with ThreadPoolExecutor(4) as threads:
        found = [ids.tolist() for ids, _ in threads.map(lambda text: encoder.encode([text]), texts)]
    assert found == list(map(judge, texts))


@cache
def bare_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer.to_str()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
        lambda t: setattr(t, "normalizer", normalizers.Strip()),
        lambda t: t.add_tokens([AddedToken(".", rstrip=True)]),
        lambda t: t.add_tokens(["Zug. Er"]),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_gets_the_whole_document(change):
    change(tokenizer := Tokenizer.from_str(bare_bpe()))
    encoder, documents = (
        TextEncoder(Vocabulary(tokenizer.to_str())),
        map(Document.from_prose, TEXTS),
    )
    assert_same_ids(encoder, lambda text: tokenizer.encode(text).ids, list(documents))


END = len(TOKENS)
BERT = {"tokenizer_class": "BertTokenizer"}
DRUG = {"content": "ibuprofen", "normalized": True, "special": False}
FOLDERS = {
    "added_tokens.json": {"tokenizer_config": BERT, "added_tokens": {"ibuprofen": END}},
    "listed by id": {"tokenizer_config": BERT | {"added_tokens_decoder": {END: DRUG}}},
    "special": {"tokenizer_config": BERT | {"additional_special_tokens": ["<drug>", "</drug>"]}},
    "special, in a map": {
        "tokenizer_config": BERT,
        "special_tokens_map": {"additional_special_tokens": ["<drug>"], "bos_token": "</drug>"},
        "added_tokens": {"<drug>": END, "ibuprofen": END + 1},
    },
    "cased": {"tokenizer_config": BERT | {"do_lower_case": False}},
    "accents": {"tokenizer_config": BERT | {"strip_accents": False}},
    "stale case": {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}
    },
}


@pytest.mark.parametrize("form", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_loads_as_in_transformers_and_is_saved_so(name, form, tmp_path):
    (folder := tmp_path / "given").mkdir()
    if form == "vocab.txt" and name != "stale case":
        write_vocabulary(folder / form)
    else:
        Vocabulary.from_tokens(TOKENS, lower_case=True).tokenizer.save(
            str(folder / "tokenizer.json")
        )
    for file, content in FOLDERS[name].items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    text = "The cat and <drug> Ibuprofen </drug> near a café."
    store = stored([text], tmp_path, folder)
    assert (
        contents(store) == [judge_of(folder)(text)] == [judge_of(store.folder / "tokenizer")(text)]
    )
    assert (max(store.tokens) >= END) == (name not in ("cased", "accents", "stale case"))


def test_a_stale_key_is_ignored_but_a_flag_that_cannot_apply_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text(bare_bpe())
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert not load_vocabulary(tmp_path).lower_case
    for flag in ("lower_case", "strip_accents"):
        with pytest.raises(UserError, match=f"which (do_)?{flag} cannot change"):
            load_vocabulary(tmp_path, **{flag: True})


def test_vocab_json_and_merges_load_as_in_transformers(download, tmp_path):
    (folder := tmp_path / "given").mkdir()
    Tokenizer.from_file(str(download(MODELS[2], "tokenizer.json"))).model.save(str(folder))
    config = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert contents(stored(TEXTS, tmp_path, folder)) == list(map(judge_of(folder), TEXTS))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
def test_a_class_that_cannot_be_reproduced_is_refused_by_name(file, tmp_path):
    path = write_vocabulary(tmp_path / "vocab.txt")
    (tmp_path / file).write_text('{"tokenizer_class": "PhobertTokenizer"}')
    for name in (tmp_path, path):
        with pytest.raises(UserError, match=f"{file}: names the class PhobertTokenizer"):
            load_vocabulary(name)
    (tmp_path / "tokenizer.json").write_text(bare_bpe())
    with pytest.raises(UserError, match="takes that file just as it is"):
        load_vocabulary(tmp_path)
    assert load_vocabulary(tmp_path / "tokenizer.json").scheme == "bytes"


@pytest.mark.parametrize(
    "content",
    [{"added_tokens_decoder": [1]}, {"additional_special_tokens": [1]}, {"do_lower_case": 3}],
)
def test_a_damaged_config_gets_one_message(content, tmp_path):
    write_vocabulary(tmp_path / "vocab.txt")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"tokenizer_config\.json: "):
        load_vocabulary(tmp_path)
