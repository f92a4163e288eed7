import json

import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st
from samples import TOKENS, prepare, write_vocabulary
from tokenizers import BertWordPieceTokenizer

from forerun import UserError
from forerun.data.corpus.blocks import TextBlock
from forerun.data.corpus.tokenization import TextTokenizer
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary
from forerun.data.corpus.vocabulary_training import sample_evenly

LETTERS = [chr(code) for code in (*range(33, 0x250), *range(0x391, 0x450), *range(0x4E00, 0x4E40))]
EVERY_LETTER = [*samples.SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]


@pytest.fixture(scope="module", params=[True, False])
def encoders(request):
    ids = {token: index for index, token in enumerate(EVERY_LETTER)}
    vocabulary = Vocabulary.from_tokens(EVERY_LETTER, lower_case=request.param)
    return TextTokenizer(vocabulary), BertWordPieceTokenizer(ids, lowercase=request.param)


def assert_same_ids(encoders, texts):
    ours, judge = encoders
    expected = [each.ids for each in judge.encode_batch(texts, add_special_tokens=False)]
    ids, lengths = ours.encode(texts)
    assert lengths.tolist() == [len(each) for each in expected]
    assert ids.tolist() == [token for each in expected for token in each]


@given(st.lists(st.text(), min_size=1))
def test_the_ids_are_those_of_tokenizers(encoders, texts):
    assert_same_ids(encoders, texts)


def test_the_ids_are_those_of_tokenizers_for_every_character(encoders):
    codes = (code for code in range(0x20000) if not 0xD800 <= code < 0xE000)
    assert_same_ids(encoders, [*(f"a{chr(code)}b" for code in codes), "a" * 100, "a" * 101])


@pytest.mark.parametrize("added", [[], ["catdog"]])
def test_a_special_token_in_the_text_stays_text(added):
    tokenizer = Vocabulary.from_tokens(TOKENS, lower_case=True).tokenizer
    tokenizer.add_tokens(added)
    vocabulary = Vocabulary(tokenizer.to_str())
    ids, _ = TextTokenizer(vocabulary).encode(["[MASK] catdog"])
    assert [vocabulary.tokens[i] for i in ids] == ["[", "mask", "]", *(added or ["[UNK]"])]


def test_odd_lines_never_shift_an_id(tmp_path, caplog):
    tokens = [*TOKENS, "\u2028", "", "cat", "a\x85b", "last"]
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*tokens, "", ""]).encode("utf-8-sig"))
    vocabulary = load_vocabulary(tmp_path / "vocab.txt")
    assert vocabulary.id_of("last") == len(tokens) - 1 == len(vocabulary) - 1
    assert f"vocab.txt:{len(TOKENS) + 2}: this line is blank" in caplog.text
    vocabulary.save(tmp_path)
    assert load_vocabulary(tmp_path).digest == vocabulary.digest


def test_a_vocabulary_needs_its_special_tokens(tmp_path):
    path = write_vocabulary(tmp_path / "vocab.txt", [t for t in TOKENS if t != "[MASK]"])
    with pytest.raises(UserError, match=r"vocab\.txt: the vocabulary lacks \[MASK\]"):
        load_vocabulary(path)


def test_letter_case_comes_from_the_flag_then_the_config_then_the_entries(tmp_path):
    assert load_vocabulary(write_vocabulary(tmp_path / "vocab.txt")).lower_case
    assert not load_vocabulary(
        write_vocabulary(tmp_path / "vocab.txt", [*TOKENS, "The"])
    ).lower_case
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    assert load_vocabulary(tmp_path).lower_case
    assert not load_vocabulary(tmp_path, lower_case=False).lower_case


@pytest.mark.parametrize(
    ("tokens", "lower_case", "warning"),
    [
        (TOKENS, False, "set --do_lower_case true"),
        ([*TOKENS, "The"], True, "set --do_lower_case false"),
        (TOKENS[:-6], None, "the vocabulary does not fit"),
        (TOKENS, None, None),
    ],
)
def test_a_misfit_is_warned_of(tmp_path, material, caplog, tokens, lower_case, warning):
    path = write_vocabulary(tmp_path / "vocab.txt", tokens)
    prepare(material / "train.txt", tmp_path / "store", vocab_file=path, do_lower_case=lower_case)
    warnings = " ".join(
        record.message for record in caplog.records if record.levelname == "WARNING"
    )
    assert warning in warnings if warning else not warnings


def test_a_trained_vocabulary_is_the_same_each_time(tmp_path, material):
    stores = [prepare(material / "train.txt", tmp_path / name, vocab_size=90) for name in "abcd"]
    assert len({store.digest for store in stores}) == 1
    assert len(stores[0].vocabulary) == 90
    assert stores[0].manifest["unknown_tokens"] == 0


@given(st.integers(1, 300), st.integers(1, 40))
def test_the_sample_is_spread_over_the_whole_corpus(count, budget):
    sample, total = sample_evenly((TextBlock("a", "csv", ["x"], at) for at in range(count)), budget)
    places = [block.bytes_read for block in sample]
    stride = places[1] if len(places) > 1 else count
    assert total == count and places == list(range(0, count, stride))
    assert min(count, budget / 2) <= len(sample) <= budget


def test_a_tokenizer_by_its_name_on_the_hub(public_model):
    vocabulary = load_vocabulary(public_model)
    assert (len(vocabulary), vocabulary.lower_case, vocabulary.id_of("[MASK]")) == (
        30522,
        True,
        103,
    )
