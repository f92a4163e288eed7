"""A few passages of the evaluation text, with a model's predictions for their masks."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from forerun.data.batching.examples import Examples
from forerun.data.batching.sequences import MaskedBatch
from forerun.data.corpus.vocabulary import MASK, Vocabulary
from forerun.models.heads import PretrainingModel, collate_masked
from forerun.models.losses import NO_LABEL
from forerun.tasks.execution import Execution

_PASSAGES, _TOKENS_SHOWN, _GUESSES = 4, 56, 5
_WIDE = "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
# WordPiece's decoder sets every character of Chinese apart.
_SPACE_BESIDE_WIDE = re.compile(f"(?<=[{_WIDE}]) | (?=[{_WIDE}])")

Passage = list[str | dict[str, Any]]
"""Text, and for each mask its `answer` and `guesses`, as `[token, probability, is_right]`."""


@torch.no_grad()
def fill_masks(
    model: PretrainingModel, examples: Examples, vocabulary: Vocabulary, execution: Execution
) -> list[Passage]:
    """The passages are evenly spread over the text, and not picked for how well the model does."""
    count, collate = examples.count(0), execution.collator(model, training=False)
    numbers = np.unique((2 * np.arange(_PASSAGES) + 1) * count // (2 * _PASSAGES))
    passages = []
    with execution.evaluating(model):
        for number in numbers:
            batch = examples.load(0, np.array([number]))
            inputs, targets = collate_masked(collate, batch)
            states = model.encode(inputs)[targets.labels != NO_LABEL][:_TOKENS_SHOWN]
            best = model.logits(states).float().softmax(1)[:, : len(vocabulary)].topk(_GUESSES)
            parts = _parts(batch, best.indices.tolist(), best.values.tolist(), vocabulary)
            passages.append(list(filter(None, parts)))
    return passages


def _parts(
    batch: MaskedBatch, guesses: list[list[int]], probs: list[list[float]], vocabulary: Vocabulary
) -> Iterator[str | dict[str, Any]]:
    ids = batch.input_ids.copy()
    ids[batch.masked_positions] = batch.masked_labels
    text, done = _decode(ids[:_TOKENS_SHOWN].tolist(), vocabulary), 0

    def offset(position: int) -> int:
        """A byte-level token may end in the middle of a character."""
        start = _decode(ids[:position].tolist(), vocabulary)
        return len(os.path.commonprefix([text, start]))  # noqa: RUF071

    for position, top_ids, top_probs in zip(batch.masked_positions, guesses, probs, strict=False):
        if position < _TOKENS_SHOWN and batch.input_ids[position] == vocabulary.id_of(MASK):
            end = offset(position + 1)
            start = end - len(text[offset(position) : end].lstrip())
            yield text[done:start]
            yield {
                "answer": text[start:end] or _token(ids[position], vocabulary),
                "guesses": [
                    [_token(each, vocabulary), round(prob, 4), each == int(ids[position])]
                    for each, prob in zip(top_ids, top_probs, strict=True)
                ],
            }
            done = end
    yield text[done:] + (" …" if len(ids) > _TOKENS_SHOWN else "")


def _decode(ids: Sequence[int], vocabulary: Vocabulary) -> str:
    text: str = vocabulary.tokenizer.decode(ids)
    return _SPACE_BESIDE_WIDE.sub("", text) if vocabulary.scheme == "wordpiece" else text


def _token(index: int, vocabulary: Vocabulary) -> str:
    text = _decode([index], vocabulary).strip()
    return text if text and "\ufffd" not in text else vocabulary.tokens[index]
