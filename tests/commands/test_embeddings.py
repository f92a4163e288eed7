"""Embedding models, judged by sentence-transformers and scikit-learn."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import results
from samples import make_documents, read_lines, train
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from sklearn.metrics import ndcg_score

import forerun
from forerun.data.batching.crops import MAX_PASSAGE_TOKENS, MIN_PASSAGE_TOKENS, Crops, Passages
from forerun.data.labelled.related import read_related
from forerun.models.embedder import EmbeddingTargets
from forerun.models.pretrained import Pretrained
from forerun.settings.finetune import LabelSettings
from forerun.tasks.finetune.embedding_pipeline import ranking_scores

DOCUMENTS = make_documents(40)
TEXTS = list(dict.fromkeys(sentence for document in DOCUMENTS for sentence in document))[:60]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def finetune(model, train_file, output_dir, **flags):
    flags = {"device": "cpu", "precision": "fp32", "max_epochs": 2, **flags}
    settings = {"model": str(model), "train_file": train_file, "output_dir": output_dir}
    return forerun.finetune(forerun.FinetuneSettings(**settings, **flags))


def assert_same_vectors(folder):
    ours = [each["embedding"] for each in forerun.predict(folder, [*TEXTS[:5], " ".join(TEXTS)])]
    theirs = SentenceTransformer(str(folder), device="cpu").encode([*TEXTS[:5], " ".join(TEXTS)])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.fixture
def beir(tmp_path):
    folder = tmp_path / "beir"
    corpus = [
        {"_id": f"d{n}", "title": first, "text": " ".join([first, *rest])}
        for n, (first, *rest) in enumerate(DOCUMENTS)
    ]
    write_lines(folder / "corpus.jsonl", corpus)
    queries = [{"_id": n, "text": each[-1]} for n, each in enumerate(DOCUMENTS[:12])]
    write_lines(folder / "queries.jsonl", queries)
    rows = [f"{n}\td{n + k}\t{int(k < 2)}\n" for n in range(12) for k in range(3)]
    (folder / "qrels").mkdir()
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    judge = evaluation.InformationRetrievalEvaluator(
        {str(each["_id"]): each["text"] for each in queries},
        {each["_id"]: f"{each['title']} {each['text']}" for each in corpus},
        {str(n): {f"d{n}", f"d{n + 1}"} for n in range(12)},
        write_csv=False,
    )
    return folder, judge


@pytest.fixture
def triplets(tmp_path):
    rows = [(text, f"{text} .", TEXTS[n - 1]) for n, text in enumerate(TEXTS[:24])]
    names = "anchor", "positive", "negative"
    return write_lines(tmp_path / "a.jsonl", (dict(zip(names, r, strict=True)) for r in rows))


def test_documents_alone_give_a_search_model(encoder, beir, tmp_path, caplog):
    (folder, judge), run = beir, tmp_path / "run"
    summary = finetune(encoder, folder, run, eval_file=folder, global_batch_size=8, max_epochs=4)
    assert "corpus.jsonl: plain text" in caplog.text and "Documents: 40 documents" in caplog.text
    logged = [line["loss"] for line in read_lines(run / "metrics.jsonl")]
    assert np.mean(logged[-5:]) < np.mean(logged[:5])
    expected = judge(SentenceTransformer(summary["model"], device="cpu"))
    for name in ("ndcg", "mrr", "recall"):
        assert summary[f"{name}_at_10"] == pytest.approx(expected[f"cosine_{name}@10"])
    assert summary["before_training"]["ndcg_at_10"] != summary["ndcg_at_10"]
    searched = forerun.predict(forerun.PredictSettings(model=str(run), input_files=[str(folder)]))
    assert searched["ndcg_at_10"] == pytest.approx(summary["ndcg_at_10"])
    assert [len(each["hits"]) for each in searched["predictions"]] == [10] * 12
    assert "The first queries and their best hits" in (run / "report.html").read_text()
    assert_same_vectors(run / "model")


def test_crops_move_the_token_embeddings_thirty_times_as_far(encoder, material, tmp_path):
    """Adam's first step moves a parameter by its learning rate, whatever the gradient."""
    flags = {"problem": "embedding", "stop_after_step": 1}
    run = finetune(encoder, material / "eval.txt", tmp_path / "run", **flags)
    before, after = (
        Pretrained(each).load(new_heads=torch.Generator()) for each in (encoder, run["checkpoint"])
    )
    table, matrix = (
        (after.state_dict()[name] - before.state_dict()[name]).abs().max()
        for name in ("embeddings.words.weight", "layers.0.qkv.weight")
    )
    assert table / matrix == pytest.approx(30, rel=0.05)


def test_scored_pairs_get_the_spearman_of_sentence_transformers(encoder, tmp_path):
    firsts, seconds, scores = TEXTS[:30], TEXTS[30:60], [n % 7 / 2 for n in range(30)]
    rows = zip(firsts, seconds, scores, strict=True)
    (data := tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\t{s}\n" for a, b, s in rows))
    flags = {"problem": "embedding", "eval_file": data, "learning_rate": 0.005, "max_epochs": 25}
    summary = finetune(encoder, data, tmp_path / "run", **flags)
    judge = evaluation.EmbeddingSimilarityEvaluator(firsts, seconds, scores, write_csv=False)
    expected = judge(SentenceTransformer(summary["model"], device="cpu"))
    assert summary["spearman"] == pytest.approx(expected["spearman_cosine"], abs=1e-4)
    assert summary["spearman"] > summary["before_training"]["spearman"] + 0.2


@pytest.mark.parametrize("kind", ["triplets", "documents"])
def test_ranks_share_their_negatives_and_a_run_resumes(kind, encoder, triplets, material, tmp_path):
    data = triplets if kind == "triplets" else material / "eval.txt"
    flags = {"problem": "embedding", "dropout": 0.0, "global_batch_size": 5, "print_steps": 1}
    alone = finetune(encoder, data, tmp_path / "alone", **flags)
    results(2, lambda rank: finetune(encoder, data, tmp_path / "run", stop_after_step=3, **flags))
    resumed = finetune(encoder, data, tmp_path / "run", **flags)
    first, second = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("alone", "run"))
    assert [e["loss"] for e in second] == pytest.approx([e["loss"] for e in first], abs=1e-3)
    assert resumed["before_training"] == pytest.approx(alone["before_training"])


@pytest.mark.parametrize("pooling", ["cls", ("max", "mean_sqrt_len_tokens")])
def test_continuing_keeps_pooling_normalization_and_length(
    pooling, encoder, triplets, job, tmp_path
):
    parts = [modules.Transformer(encoder, max_seq_length=20), modules.Pooling(32, pooling)]
    SentenceTransformer(modules=parts, device="cpu").save(str(original := tmp_path / "original"))
    assert_same_vectors(original)
    del job["bert_config_file"]
    continued = train(job, init_checkpoint=original, num_train_steps=2)["model"]
    tuned = finetune(continued, triplets, tmp_path / "tuned")["model"]
    checkpoint = next((tmp_path / "tuned/checkpoints").iterdir())
    exported = forerun.export(
        forerun.ExportSettings(checkpoint=str(checkpoint), dir=tmp_path / "e")
    )
    for folder in (continued, tuned, exported):
        loaded = SentenceTransformer(str(folder), device="cpu")
        assert (len(loaded), loaded[1].pooling_mode, loaded.max_seq_length) == (2, pooling, 20)
    assert_same_vectors(exported)


def test_a_module_that_forerun_lacks_is_never_left_out_silently(
    encoder, triplets, tmp_path, caplog
):
    parts = [modules.Transformer(encoder), modules.Pooling(32), modules.Dense(32, 8)]
    SentenceTransformer(modules=parts, device="cpu").save(str(tmp_path / "dense"))
    with pytest.raises(forerun.UserError, match="has a Dense module"):
        forerun.predict(tmp_path / "dense", TEXTS[:1])
    finetune(tmp_path / "dense", triplets, tmp_path / "run")
    assert "also has a Dense module, which this run and its export leave out" in caplog.text


@pytest.mark.parametrize(
    "content", ["text,mood\n" + "red,a\n" * 9, "Moods\n" + "__label__a red and warm\n" * 9]
)
def test_a_text_file_with_unknown_labels_is_not_taken_for_documents(content, encoder, tmp_path):
    (path := tmp_path / "train.txt").write_text(content)
    with pytest.raises(forerun.UserError, match="has no text and label among its columns"):
        finetune(encoder, path, tmp_path / "run")


def test_the_losses_are_those_of_sentence_transformers():
    vectors, scores = torch.randn(6, 3, 8, generator=torch.manual_seed(0)), torch.arange(6.0) // 2
    texts, columns = torch.arange(18).view(6, 3), list(vectors.unbind(1))
    ranking = losses.MultipleNegativesRankingLoss(None).compute_loss_from_embeddings
    both_ways = (ranking(columns, None) + ranking(columns[1::-1], None)) / 2
    assert EmbeddingTargets(texts, None, 0.05).loss(vectors) == pytest.approx(both_ways.item())
    cosent = losses.CoSENTLoss(None).compute_loss_from_embeddings(columns[:2], scores)
    assert EmbeddingTargets(texts, scores, 0.05).loss(vectors) == pytest.approx(cosent.item())
    # Two rows with one positive are no negatives of each other.
    repeated = EmbeddingTargets(torch.tensor([[0, 2], [1, 2]]), None, 0.05)
    assert repeated.loss(vectors[:2, :2]) == 0


@given(
    st.permutations(range(15)), st.dictionaries(st.integers(0, 14), st.integers(1, 3), min_size=1)
)
def test_graded_ndcg_is_that_of_scikit_learn(order, grades):
    expected = ndcg_score([[grades.get(n, 0) for n in order]], [range(15, 0, -1)], k=10)
    assert ranking_scores(order[:10], grades)["ndcg_at_10"] == pytest.approx(expected)


@given(st.lists(st.integers(0, 900), min_size=1, max_size=6), st.integers(5, 80), st.integers(0, 3))
def test_crops_come_from_their_passage_whatever_the_batch(lengths, limit, epoch):
    lengths = np.array([*lengths, 30])
    store = SimpleNamespace(
        document_starts=np.cumsum([0, *lengths]),
        tokens=np.arange(lengths.sum()),
        vocabulary=SimpleNamespace(id_of=lambda token: -1),
    )
    crops = Crops(store, passages := Passages.of(store), limit, seed=1)
    assert passages.lengths.sum() == lengths[lengths >= MIN_PASSAGE_TOKENS].sum()
    assert passages.lengths.max() <= MAX_PASSAGE_TOKENS
    numbers = np.arange(crops.count(epoch))
    batch = crops.pack(epoch, numbers)
    sequences = [each[1:-1] for each in np.split(batch.input_ids, batch.offsets[1:-1])]
    assert np.diff(batch.offsets).max() <= limit
    assert crops.lengths(epoch, numbers).tolist() == np.diff(batch.offsets[::2]).tolist()
    for number, (start, length) in enumerate(zip(*passages, strict=True)):
        anchor, positive = sequences[2 * number : 2 * number + 2]
        assert set(np.diff(anchor)) == {1} and np.diff(positive).min() > 0
        assert {*anchor, *positive} <= set(range(start, start + length))
    alone = crops.pack(epoch, numbers[-1:]).input_ids
    assert alone.tolist() == batch.input_ids[-len(alone) :].tolist()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Question;Answer;id\nwhy a;so b;1\nwhy c;;2\n", [("why a", "so b")]),
        (
            '{"query": "q", "pos": ["a", "b"], "neg": ["x", "y"]}\n',
            [("q", "a", "x"), ("q", "b", "y")],
        ),
        ("premise,hypothesis,label\na,b,contradiction\nc,d,entailment\n", [0, 1]),
        ("premise,hypothesis,label\na,b,0\nc,d,1\ne,f,2\n", "inference labels as numbers"),
        ("sentence1,sentence2,label\na,b,red\nc,d,blue\n", ":2: the label 'red' is no"),
        ("sentence1,sentence2,score\na,b,1\nc,d,1\n", "every pair the same score"),
        ("query,passage,relevance\na,b,2\nc,d,0\n", ":1: 'relevance' may tell which"),
        ("question,answer,correct\na,b,True\nc,d,False\n", "--label_column correct if"),
        ("id,query,passage\n0,a,b\n1,c,d\n", [("a", "b"), ("c", "d")]),
    ],
)
def test_related_texts_mean_what_their_columns_say(content, expected, tmp_path):
    path = tmp_path / ("a.jsonl" if content[0] == "{" else "a.csv")
    path.write_text(content)
    if isinstance(expected, str):
        with pytest.raises(forerun.UserError, match=expected):
            read_related(path, LabelSettings(train_file=path))
    else:
        found = read_related(path, LabelSettings(train_file=path))
        assert (found.scores or found.rows) == expected
