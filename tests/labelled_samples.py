"""Small files for each fine-tuning problem, whose labels follow from the words."""

import json

import numpy as np

ADJECTIVES = ["red", "warm"]
OTHERS = ["the", "and", "near"]


def _words(rng, low=2, high=9):
    return rng.choice(ADJECTIVES + OTHERS, rng.integers(low, high)).tolist()


def _tagging(rng):
    """Some sentences are longer than the tests' sequences."""
    words = _words(rng, 2, 40 if rng.random() < 0.2 else 9)
    return {"tokens": words, "tags": [f"B-{w.upper()}" if w in ADJECTIVES else "O" for w in words]}


def _multilabel(rng):
    words = _words(rng)
    return {"text": " ".join(words), "labels": [each for each in ADJECTIVES if each in words]}


def _qa(rng):
    """The answer is the passage's adjective, if it has one."""
    words, answers = rng.choice(OTHERS, rng.integers(2, 25)).tolist(), []
    if rng.random() < 0.8:
        answers = [str(rng.choice(ADJECTIVES))]
        words.insert(rng.integers(len(words)), answers[0])
    context = " ".join(words)
    found = {"text": answers, "answer_start": [context.index(each) for each in answers]}
    return {"question": "the", "context": context, "answers": found}


ROWS = {"tagging": _tagging, "multilabel": _multilabel, "qa": _qa}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_problem(path, problem, count, seed=0):
    rng = np.random.default_rng(seed)
    rows = [ROWS[problem](rng) for _ in range(count)]
    write_rows(path, rows)
    return rows
