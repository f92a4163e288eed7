import json
import os
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, prepare

from forerun import UserError
from forerun.data.corpus import blocks, tokenization
from forerun.data.corpus.near_duplicates import NearDuplicateIndex, signatures_of
from forerun.data.corpus.store_writer import StoreWriter

LATIN = [f"cat{number}" for number in range(3000)]
CHINESE = [chr(0x4E00 + number) for number in range(3000)]


def jaccard(first, second):
    a, b = ({tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in (first, second))
    return len(a & b) / len(a | b)


def edited(words, count, rng):
    words = list(words)
    for place in rng.sample(range(len(words)), count):
        words[place] = rng.choice(words)
    return words


def found_among(texts, folder, batch):
    with (folder / f"signatures-{batch}").open("a+b") as file:
        index = NearDuplicateIndex(file, folder, 0)
        parts = (texts[first : first + batch] for first in range(0, len(texts), batch))
        return np.concatenate([index.add(signatures_of(part)) for part in parts])


@pytest.mark.parametrize(("words", "space"), [(LATIN, " "), (CHINESE, "")], ids=["latin", "zh"])
def test_close_copies_are_found_and_distant_ones_stay(tmp_path, words, space):
    rng = random.Random(0)
    originals = [rng.choices(words, k=190) for _ in range(1500)]
    close = [edited(each, 3, rng) for each in originals[:750]]
    distant = [edited(each, 18, rng) for each in originals[750:]]
    assert min(map(jaccard, originals, close)) >= 0.85
    assert max(map(jaccard, originals[750:], distant)) < 0.62
    texts = [space.join(each) for each in originals + close + distant]
    found = found_among(texts, tmp_path, 100)  # The table grows on the way.
    assert found[1500:2250].mean() > 0.97
    assert not found[:1500].any() and not found[2250:].any()
    assert (found == found_among(texts, tmp_path, 3000)).all()


@given(st.lists(st.text("aB 猫\n", max_size=30), min_size=1, max_size=6))
def test_a_signature_depends_on_the_documents_own_words_alone(texts):
    alone = [signatures_of([" ".join(text.lower().split())])[0] for text in texts]
    assert (signatures_of(texts) == alone).all()


def test_short_documents_and_words_in_another_order_differ(tmp_path):
    texts = ["cat", "act", "cat dog", "dog cat", "a b c d e", "a b c d f", "Cat  dog"]
    assert found_among(texts, tmp_path, 4).tolist() == [False] * 6 + [True]


def test_prepare_drops_them_across_blocks_and_after_an_interruption(
    tmp_path, vocab_file, monkeypatch
):
    rng = random.Random(1)
    originals = [rng.choices(LATIN, k=length) for length in (100, 900, 100, 900)]
    copies = [edited(each, 1, rng) for each in originals]
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for name, documents in (("a.txt", originals), ("b.txt", [*copies, originals[0], copies[1]])):
        (corpus / name).write_text("\n".join(map(" ".join, documents)))
    for module in (blocks, tokenization):
        monkeypatch.setattr(module, "BLOCK_CHARACTERS", 3000)
    settings = {"vocab_file": vocab_file, "prepare_workers": 1, "drop_near_duplicates": True}
    whole = prepare(corpus, tmp_path / "whole", **settings)
    assert contents(whole) == contents(prepare(corpus / "a.txt", tmp_path / "a", **settings))
    report = whole.manifest["sources"][1]
    assert (report["dropped"], report["duplicates"]) == ({"near_duplicates": 4}, 2)
    assert len(prepare(corpus, tmp_path / "whole", vocab_file=vocab_file)) == 8

    append, countdown = StoreWriter.append, [0]

    def append_and_crash(writer, block):
        append(writer, block)
        countdown[0] -= 1
        if not countdown[0]:
            raise KeyboardInterrupt

    monkeypatch.setattr(StoreWriter, "append", append_and_crash)
    monkeypatch.setattr(StoreWriter, "commit_if_due", StoreWriter.commit)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for crash_at in (3, 8, 11, 12, 13, 16):
        countdown[0] = crash_at
        with pytest.raises(KeyboardInterrupt):
            prepare(corpus, tmp_path / str(crash_at), **settings)
        resumed = prepare(corpus, tmp_path / str(crash_at), **settings)
        assert json.dumps(resumed.manifest) == json.dumps(whole.manifest)


def test_keeping_duplicates_contradicts_it(tmp_path):
    with pytest.raises(UserError, match="omit --keep_duplicates"):
        prepare("a.txt", tmp_path, keep_duplicates=True, drop_near_duplicates=True)
