"""Chinese words and stop words, and the statistics of examples from real text."""

import numpy as np
import pytest
import rjieba
from hypothesis import given
from hypothesis import strategies as st
from samples import SPECIAL, prepare

from forerun import PrepareSettings, UserError
from forerun.data.batching.masking import ChineseWords, Masker, StopWords
from forerun.data.batching.pairs import text_examples
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.corpus.tokenization import TextTokenizer
from forerun.data.corpus.vocabulary import Vocabulary

PIECES = [
    *"我们在北京学习的温度是。'",
    "300",
    "##°c",
    "deep",
    "learn",
    "##ing",
    "the",
    "##ory",
    "don",
    "t",
]
VOCABULARY = Vocabulary.from_tokens([*SPECIAL, *PIECES], lower_case=True)


def encode(text):
    ids = np.array([2, *TextTokenizer(VOCABULARY).encode([text])[0], 3], np.int64)
    return ids, VOCABULARY.boundaries.starts[ids]


def test_words_in_mixed_chinese_and_english():
    ids, starts_word = encode("我们在北京学习deep learning的温度是300°C。")
    words = np.split(ids, np.flatnonzero(ChineseWords(VOCABULARY)(ids, starts_word)))[2:-1]
    spelt = ["".join(VOCABULARY.tokens[i] for i in word) for word in words]
    assert spelt == [
        "我们",
        "在",
        "北京",
        "学习",
        "deep",
        "learn##ing",
        "的",
        "温度",
        "是",
        "300##°c",
        "。",
    ]


@given(st.lists(st.integers(0, len(VOCABULARY) - 1), max_size=30))
def test_only_chinese_characters_are_ever_joined_to_more(tokens):
    ids = np.array([2, *tokens, 3])
    starts_word, is_han = VOCABULARY.boundaries.starts[ids], (ids >= 5) & (ids < 16)
    words = ChineseWords(VOCABULARY)(ids, starts_word)
    assert not (words & ~starts_word).any()
    assert (is_han | np.roll(is_han, 1))[starts_word & ~words].all()


def test_stop_words_are_whole_words_however_the_file_was_saved(tmp_path):
    (tmp_path / "stop.txt").write_bytes("The\r\n\r\n learning \r\ndon't\r\n".encode("utf-16"))
    ids, starts_word = encode("the theory don't learn learning don")
    found = StopWords(tmp_path / "stop.txt", VOCABULARY)(ids, starts_word)
    assert [VOCABULARY.tokens[i] for i in ids[found]] == ["the", "don", "'", "t", "learn", "##ing"]


@pytest.mark.parametrize(
    ("text", "message"), [("\n", "is empty"), ("the\n" + "the " * 99, ":2: has over")]
)
def test_a_wrong_stop_words_file(tmp_path, text, message):
    (tmp_path / "stop.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        StopWords(tmp_path / "stop.txt", VOCABULARY)


LANGUAGES = {
    "en": ("en-eval.txt", "vocab.txt", ["the", "of", "and"], {}),
    "zh": ("zh.txt", "vocab-zh.txt", ["的", "是", "以及"], {"do_whole_word_mask_cn": True}),
}


@pytest.fixture(scope="module", params=LANGUAGES)
def real(request, test_data, tmp_path_factory):
    """A function from settings to classic examples of real text, and the stop words."""
    text, vocabulary, stop_words, flags = LANGUAGES[request.param]
    folder, corpus = tmp_path_factory.mktemp("real"), test_data / "corpus"
    store = prepare(corpus / text, folder, vocab_file=corpus / vocabulary)
    (folder / "stop.txt").write_text("\n".join(stop_words))
    base = {"input_files": "a", "data_dir": folder, "recipe": "classic", "max_seq_length": 128}
    base |= {"dupe_factor": 3, "stop_words_file": folder / "stop.txt", **flags}

    def make(**changes):
        settings = PrepareSettings(**base | changes)
        examples = text_examples(store, Masker(store.vocabulary, settings), settings)
        return examples.load(0, np.arange(examples.count(0)))

    return make, store.vocabulary, stop_words


def masked_words(batch: MaskedBatch, vocabulary):
    """Each example's words, found without forerun, as (text, whether each token is masked)."""
    ids = batch.input_ids.copy()
    ids[batch.masked_positions] = batch.masked_labels
    masked = np.isin(np.arange(len(ids)), batch.masked_positions)
    for row, flags in zip(
        *(np.split(x, batch.offsets[1:-1])[:1500] for x in (ids, masked)), strict=True
    ):
        words = []
        for token, flag in zip((vocabulary.tokens[i] for i in row), flags, strict=True):
            if token.startswith("##") and words[-1][0] not in SPECIAL:
                words[-1] = words[-1][0] + token[2:], [*words[-1][1], flag]
            else:
                words.append((token, [flag]))
        han = "".join(text if len(text) == 1 and "一" <= text <= "鿿" else " " for text, _ in words)
        at, joined = 0, []
        for cut in rjieba.cut(han) if han.strip() else han:
            group = words[at : at + len(cut)]
            joined.append(("".join(text for text, _ in group), [f for _, fs in group for f in fs]))
            at += len(cut)
        yield joined


@pytest.mark.parametrize("random_next", [False, True])
def test_rate_80_10_10_and_label_balance_on_real_text(real, random_next):
    make, vocabulary, _ = real
    batch = make(random_next_sentence=random_next)
    shown = batch.input_ids[batch.masked_positions]
    assert len(shown) / len(batch.input_ids) == pytest.approx(0.15, abs=0.003)
    assert (shown == vocabulary.id_of("[MASK]")).mean() == pytest.approx(0.8, abs=0.005)
    assert (shown == batch.masked_labels).mean() == pytest.approx(0.1, abs=0.005)
    assert not vocabulary.is_special[batch.masked_labels].any()
    assert set(shown[vocabulary.is_special[shown]]) == {vocabulary.id_of("[MASK]")}
    assert batch.pair_labels.mean() == pytest.approx(0.5, abs=0.02)


def test_no_word_is_half_masked_and_no_stop_word_at_all_on_real_text(real):
    make, vocabulary, stop_words = real

    def counts(**changes):
        words = [word for row in masked_words(make(**changes), vocabulary) for word in row]
        half = sum(any(flags) and not all(flags) for _, flags in words)
        return half, sum(any(flags) for text, flags in words if text in stop_words)

    half, stopped = counts()
    plain = counts(do_whole_word_mask=False, do_whole_word_mask_cn=False, stop_words_file=None)
    assert min(plain) > 500
    # jieba cuts a few words otherwise beside Latin letters, which the check here blanks out.
    allowed = 0 if "the" in stop_words else 0.005
    assert half <= allowed * plain[0] and stopped <= allowed * plain[1]


def mask_as_described(sizes, weights, budget, rng):
    """The classic algorithm, written plainly, on words of these sizes."""
    chosen = set()
    for first in rng.permutation(len(sizes)):
        span = list(range(first, min(first + rng.choice(3, p=weights) + 1, len(sizes))))
        while sum(sizes[word] for word in span) > budget:
            span.pop()
        if chosen.isdisjoint(span):
            chosen.update(span)
            budget -= sum(sizes[word] for word in span)
        if not budget:
            break
    return [word in chosen for word in range(len(sizes))]


def run_lengths(rows):
    marks = " ".join("".join("x" if masked else " " for masked in row) for row in rows)
    counts = np.bincount([min(len(run), 4) for run in marks.split()])[1:]
    return counts / counts.sum()


@pytest.mark.parametrize(("shorter", "weights"), [(True, [6, 3, 2]), (False, [2, 3, 6])])
def test_span_lengths_in_words_on_real_text(real, shorter, weights):
    """Spans touch, and the last is shortened, so the runs are not quite in these proportions."""
    make, vocabulary, _ = real
    batch = make(favor_shorter_ngram=shorter, stop_words_file=None)
    rows = [[flags for _, flags in row] for row in masked_words(batch, vocabulary)]
    rng, chances = np.random.default_rng(0), np.array(weights) / 11
    expected = [
        mask_as_described(list(map(len, row)), chances, sum(map(sum, row)), rng) for row in rows
    ]
    found = run_lengths([[flags[0] for flags in row] for row in rows])
    assert found == pytest.approx(run_lengths(expected), abs=0.025)
