import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forerun.data.batching.cooccurrence import context_vectors
from forerun.data.batching.ragged import offsets_of


class Listed:
    def __init__(self, examples):
        self.examples = examples

    def count(self, epoch):
        return len(self.examples)

    def shuffled(self, epoch, positions):
        return positions

    def unmasked(self, numbers):
        chosen = [self.examples[number] for number in numbers]
        return np.concatenate(chosen), offsets_of(np.array(list(map(len, chosen))))


def vectors_of(examples, width, seed=0):
    counts = np.bincount(np.concatenate(examples))
    return context_vectors(Listed(examples), counts, seed, width)


def sentences():
    """Each is a word from 10 to 19, then one from 20 to 29, and so on."""
    return list(np.random.default_rng(0).integers(10, size=(3000, 4)) + np.arange(10, 50, 10))


def test_words_that_keep_the_same_company_start_alike():
    words, vectors = vectors_of(sentences(), 16)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness, is_same_kind = units @ units.T, words[:, None] // 10 == words // 10
    assert likeness[is_same_kind].min() > 0.5 > likeness[~is_same_kind].max()


def test_rare_words_of_one_topic_start_alike():
    """Each topic has 1,500 words, and each word stands between two common ones."""
    passages = np.zeros((3000, 41), np.int64)
    topics = np.arange(3000)[:, None] % 4
    passages[:, 1::2] = 1 + 4 * np.random.default_rng(0).integers(1500, size=(3000, 20)) + topics
    words, vectors = vectors_of(list(passages), 16)
    rare, likeness = words[1:400], np.corrcoef(vectors[1:400])
    is_same_topic = rare[:, None] % 4 == rare % 4
    assert likeness[is_same_topic].mean() > 0.1 > 0 > likeness[~is_same_topic].mean()


def test_the_signs_of_the_axes_do_not_matter(monkeypatch):
    _, plain = vectors_of(sentences(), 16)
    eigh = np.linalg.eigh

    def with_other_signs(matrix):
        values, axes = eigh(matrix)
        return values, axes * (-1) ** np.arange(len(values))

    monkeypatch.setattr(np.linalg, "eigh", with_other_signs)
    np.testing.assert_allclose(vectors_of(sentences(), 16)[1], plain, atol=1e-9)


@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=1), st.integers(1, 100))
def test_any_text_gives_a_finite_vector_for_each_of_its_words(examples, width):
    words, vectors = vectors_of(examples, width)
    assert set(words) == set(np.concatenate(examples)) and vectors.shape == (len(words), width)
    assert np.isfinite(vectors).all()
