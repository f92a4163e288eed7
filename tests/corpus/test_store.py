import json
import os
import shutil

import numpy as np
import pytest
from samples import TOKENS, contents, make_documents, prepare, write_documents
from tokenizers import BertWordPieceTokenizer

import forerun
from forerun import TokenStore, UserError
from forerun.data.batching.examples import SpanExamples
from forerun.data.batching.masking import Masker
from forerun.data.corpus import blocks, build, tokenization
from forerun.data.corpus.store_writer import StoreWriter
from forerun.settings.batching import MaskSettings


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a few kilobytes have many blocks, and documents that span them."""
    for module in (blocks, tokenization):
        monkeypatch.setattr(module, "BLOCK_CHARACTERS", 400)


@pytest.fixture
def corpus(tmp_path):
    """Thirty documents, short and long, and ten repeats."""
    documents = make_documents(30, most_sentences=30)
    return write_documents(tmp_path / "a.txt", documents[:20] + documents[5:15] + documents[20:])


def report(corpus, folder, **settings):
    return forerun.prepare(forerun.PrepareSettings(input_files=corpus, data_dir=folder, **settings))


def test_tokens_words_sentences_and_counts(store, vocab_file):
    judge = BertWordPieceTokenizer(str(vocab_file))
    documents = [judge.encode_batch(each, add_special_tokens=False) for each in make_documents(120)]
    sentences = [sentence for document in documents for sentence in document]
    assert contents(store) == [[i for s in document for i in s.ids] for document in documents]
    assert np.diff(store.sentence_starts).tolist() == [len(each) for each in sentences]
    starts = [not token.startswith("##") for each in sentences for token in each.tokens]
    assert store.starts_word(np.arange(len(store.tokens))).tolist() == starts
    assert (store.token_counts == np.bincount(store.tokens, minlength=len(TOKENS))).all()


def test_real_text_has_its_known_counts(test_data, tmp_path):
    corpus = test_data / "corpus"
    for text, vocabulary, expected in [
        ("en-train.txt", "vocab.txt", (1253, 194_654, 6_016_616, 68)),
        ("zh.txt", "vocab-zh.txt", (1081, 11_975, 547_914, 2312)),
    ]:
        store = prepare(corpus / text, tmp_path / text, vocab_file=corpus / vocabulary)
        keys = "documents", "sentences", "tokens", "unknown_tokens"
        assert tuple(store.manifest[key] for key in keys) == expected


@pytest.mark.parametrize("layout", ["sentences", "paragraphs"], ids=["threads", "processes"])
def test_duplicates_are_dropped_however_the_text_is_cut(
    corpus, tmp_path, vocab_file, layout, request
):
    whole = prepare(corpus, tmp_path / "whole", vocab_file=vocab_file)
    request.getfixturevalue("small_blocks")
    summary = report(
        corpus, tmp_path / "cut", vocab_file=vocab_file, prepare_workers=2, input_format=layout
    )
    assert (summary["documents"], summary["duplicates"]) == (30, 10)
    assert TokenStore(tmp_path / "cut").digest == whole.digest
    assert len(prepare(corpus, tmp_path / "all", vocab_file=vocab_file, keep_duplicates=True)) == 40


def test_texts_that_only_tokenize_alike_are_no_duplicates(tmp_path, vocab_file):
    corpus = write_documents(tmp_path / "a.txt", [["The zebra."], ["The yak."], ["the yak."]])
    assert len(prepare(corpus, tmp_path / "store", vocab_file=vocab_file)) == 3


def test_a_huge_line_of_repeats_is_one_whole_document(tmp_path, vocab_file, small_blocks):
    (tmp_path / "a.txt").write_text("The cat. " * 5000)
    store = prepare(tmp_path / "a.txt", tmp_path / "store", vocab_file=vocab_file)
    assert [len(document) for document in contents(store)] == [15_000]


def test_an_unchanged_corpus_is_reused_and_any_change_noticed(corpus, tmp_path, vocab_file):
    def reused(**settings):
        return report(corpus, tmp_path / "store", vocab_file=vocab_file, **settings)["reused"]

    assert [reused(), reused()] == [False, True]
    corpus.touch()
    assert reused()
    before = corpus.stat()
    corpus.write_text(corpus.read_text().replace("cat", "dog"))
    os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [reused(), reused(), reused(do_lower_case=False)] == [False, True, False]
    (tmp_path / "store" / "tokens.bin").write_bytes(b"")
    assert not reused(do_lower_case=False)


def test_an_interrupted_prepare_goes_on_where_it_was(
    corpus, tmp_path, vocab_file, small_blocks, monkeypatch
):
    appended, append = [], StoreWriter.append
    crash_at = None

    def counted_append(writer, block):
        append(writer, block)
        appended.append(block)
        if len(appended) == crash_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(StoreWriter, "append", counted_append)
    monkeypatch.setattr(StoreWriter, "commit_if_due", StoreWriter.commit)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    settings = {"vocab_file": vocab_file, "prepare_workers": 1}
    whole = prepare(corpus, tmp_path / "whole", **settings)
    total = len(appended)
    for crash_at in range(1, total, 5):
        appended.clear()
        folder = tmp_path / str(crash_at)
        with pytest.raises(KeyboardInterrupt):
            prepare(corpus, folder, **settings)
        with pytest.raises(UserError, match="only partly prepared"):
            TokenStore(folder)
        assert prepare(corpus, folder, **settings).manifest == whole.manifest
        assert len(appended) <= total + 8  # at most one long document is done twice


def test_a_crash_while_the_new_store_moves_in_is_made_good(
    corpus, tmp_path, vocab_file, monkeypatch
):
    def crash(building, folder):
        (building / "tokens.bin").replace(folder / "tokens.bin")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "_publish", crash)
        prepare(corpus, tmp_path / "store", vocab_file=vocab_file)
    assert len(prepare(corpus, tmp_path / "store", vocab_file=vocab_file)) == 30


def test_a_users_file_in_the_way_is_left_alone(corpus, tmp_path, vocab_file):
    (tmp_path / "tokens.bin").write_text("mine")
    with pytest.raises(UserError, match=r"tokens\.bin: is in the way"):
        prepare(corpus, tmp_path, vocab_file=vocab_file)
    assert (tmp_path / "tokens.bin").read_text() == "mine"


def test_a_newer_format_is_refused(store, tmp_path):
    (tmp_path / "store.json").write_text(json.dumps(store.manifest | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        TokenStore(tmp_path)


def test_past_two_to_the_32_tokens(store, tmp_path):
    """A sparse document of zeros is put before the real ones."""
    folder, gap = shutil.copytree(store.folder, tmp_path / "store"), 2**32 + 64
    for name, skipped in (("tokens.bin", 2 * gap), ("words.bin", gap // 8)):
        with (folder / name).open("wb") as file:
            file.seek(skipped)
            file.write((store.folder / name).read_bytes())
    for name in ("sentences.bin", "documents.bin"):
        np.append(0, np.fromfile(store.folder / name, "<i8") + gap).tofile(folder / name)
    grown = {"tokens": gap, "sentences": 1, "documents": 1}
    manifest = {key: store.manifest[key] + more for key, more in grown.items()}
    (folder / "store.json").write_text(json.dumps(store.manifest | manifest | {"digest": "huge"}))

    huge = TokenStore(folder)
    assert len(huge.document(0)) == gap
    assert huge.document(-1).tolist() == store.document(-1).tolist()
    masker = Masker(huge.vocabulary, MaskSettings(do_whole_word_mask=True))
    examples = SpanExamples(huge, 8192, masker, seed=0)
    count = examples.count(0)
    assert examples.tokens == len(huge.tokens) + 2 * count
    batch = examples.load(0, np.array([count - 1]))
    batch.input_ids[batch.masked_positions] = batch.masked_labels
    assert batch.input_ids[1:-1].tolist() == store.document(-1).tolist()
    assert len(batch.masked_labels) > 0
