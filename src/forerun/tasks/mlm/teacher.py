"""A new model's token embeddings from those of a larger model, which has read far more text."""

import logging
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tokenizers import decoders

from forerun.data.batching.cooccurrence import Floats, principal_projection
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.batching.ragged import Ints, offsets_of
from forerun.data.corpus.added_words import pre_tokens
from forerun.data.corpus.vocabulary import UNK, Vocabulary
from forerun.files.errors import UserError
from forerun.models.initialization import KnownVectors
from forerun.models.pretrained import Pretrained, check_fit

logger = logging.getLogger(__name__)

TaughtVectors = Callable[[KnownVectors | None, int], tuple[Ints, Floats]]
"""This is `Teacher.vectors` for one corpus."""

_CONTEXT_WEIGHT = 0.7
_HALF_TRUSTED_COUNT = 20  # A token that is rarer in the corpus relies mostly on the teacher.
_ADDED_COUNT = 10  # Tokens that the corpus lacks still have a say in the principal axes.
_TOKENS_FOR_PCA = 1 << 15
_LEAST_KNOWN_SHARE = 0.5
_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Teacher:
    """A model's vocabulary and token embeddings, which are read and checked when this is made."""

    def __init__(self, name: str) -> None:
        source = Pretrained(name)
        if not (vocabulary := source.vocabulary()):
            raise UserError("has no vocabulary beside it, so it cannot be a --teacher", name)
        check_fit(source.config, vocabulary, 1, source.config_path)
        self._name, self._vocabulary, self._table = name, vocabulary, source.token_embeddings()

    def vectors(
        self,
        vocabulary: Vocabulary,
        counts: Ints,
        seed: int,
        context: KnownVectors | None,
        width: int,
    ) -> tuple[Ints, Floats]:
        """Return ids and their unit vectors, [ids, width]: the principal components of the
        teacher's embeddings and, beside them, of the corpus's own `context` vectors."""
        counts = np.pad(counts, (0, len(vocabulary)))[: len(vocabulary)]
        spellings = teacher_ids(vocabulary, self._vocabulary)
        pieces = np.array(list(map(len, spellings)))
        self._report(pieces, counts * ~vocabulary.is_special)
        emphasis = np.sqrt(counts + _ADDED_COUNT, dtype=np.float32)
        rows, is_known = self._embeddings(spellings), pieces > 0
        rows[is_known] = _unit(_centred(rows[is_known], emphasis[is_known]))
        if context:
            ids, vectors = context(width)
            trust = counts[ids] / (counts[ids] + _HALF_TRUSTED_COUNT)
            rows = np.pad(rows, ((0, 0), (0, width)))
            rows[ids, -width:] = _CONTEXT_WEIGHT * trust[:, None] * vectors
            is_known[ids] = True

        ids = np.flatnonzero(is_known)
        rows, emphasis = _centred(rows[ids], emphasis[ids]), emphasis[ids]
        common = np.argsort(-emphasis, kind="stable")[:_TOKENS_FOR_PCA]
        weighted = (rows[common] * np.sqrt(emphasis[common, None])).astype(np.float64)
        rng = np.random.default_rng(int(make_key(seed, Purpose.WEIGHTS, 2)))
        projection = principal_projection(weighted, width, rng).astype(rows.dtype)
        return ids, _unit(rows @ projection).astype(np.float64)

    def _embeddings(self, spellings: list[list[int]]) -> NDArray[np.float32]:
        """Return the mean of each token's pieces, or zeros where it has none."""
        ids = torch.tensor([each for spelling in spellings for each in spelling])
        offsets = torch.from_numpy(offsets_of(np.array(list(map(len, spellings)))))
        return F.embedding_bag(ids, self._table, offsets, include_last_offset=True).numpy()

    def _report(self, pieces: Ints, counts: Ints) -> None:
        if not counts[pieces > 0].any():
            raise UserError("knows no token of the corpus, so it cannot be a --teacher", self._name)
        logger.info(
            f"The token embeddings start from those of {self._name}: it has "
            f"{np.sum(pieces == 1):,} of the {len(pieces):,} tokens, spells "
            f"{np.sum(pieces > 1):,} in pieces, and lacks {np.sum(pieces == 0):,}."
        )
        if (share := counts[pieces == 1].sum() / counts.sum()) < _LEAST_KNOWN_SHARE:
            logger.warning(
                f"only {share:.0%} of the corpus is tokens that {self._name} has whole; "
                "a teacher that knows its language would help more"
            )


def teacher_ids(vocabulary: Vocabulary, teacher: Vocabulary) -> list[list[int]]:
    """Return the teacher's ids for each token: its entry of the same text, or else the pieces
    that it spells that text with, or none. The two may be different kinds of tokenizer."""
    is_alike = vocabulary.scheme == teacher.scheme
    by_token = {token: index for index, token in enumerate(teacher.tokens) if is_alike}
    by_token |= {own: teacher.id_of(role) for role, own in vocabulary.structural_tokens.items()}
    by_text = {text: index for index, text in enumerate(_texts(teacher))}
    unknown, lower_case = teacher.id_of(UNK), teacher.lower_case

    def ids_of(token: str, text: str) -> list[int]:
        if token in by_token:
            return [by_token[token]]
        if not text or _PARTIAL_CHARACTER in text:
            return []
        if (entry := by_text.get(text.lower() if lower_case else text)) is not None:
            return [entry]
        pieces: list[int] = teacher.tokenizer.encode(text, add_special_tokens=False).ids
        return [] if unknown in pieces else pieces

    return list(map(ids_of, vocabulary.tokens, _texts(vocabulary)))


def _texts(vocabulary: Vocabulary) -> list[str]:
    """Return what each token stands for, with a space before it if it starts a word."""
    if vocabulary.scheme == "bytes":
        decoder = decoders.ByteLevel()
        return [decoder.decode([token]) for token in vocabulary.tokens]
    if vocabulary.scheme != "wordpiece":
        return [token.replace("▁", " ") for token in vocabulary.tokens]
    prefix = vocabulary.tokenizer.model.continuing_subword_prefix

    def text_of(token: str) -> str:
        text = token.removeprefix(prefix)
        # A punctuation mark or a Chinese character is a word with or without a space before it.
        # BERT's vocabulary lists each as a continuation too, which no text ever produces.
        if len(text) == 1 and len(pre_tokens(vocabulary, f"a{text}")) > 1:
            return text if text == token else ""
        return f" {text}" if text == token else text

    return list(map(text_of, vocabulary.tokens))


def _centred(rows: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    rows -= weights @ rows / weights.sum()
    return rows


def _unit(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return F.normalize(torch.from_numpy(rows)).numpy()
