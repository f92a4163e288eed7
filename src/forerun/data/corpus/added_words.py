"""Adding a domain's words to a vocabulary, after all its ids and without moving any.

A word becomes an entry of the tokenizer's model where it can. An added token, in the sense of
`tokenizers`, would either swallow the space before it or leave that space as a token of its own.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from forerun.data.corpus.vocabulary import UNK, Vocabulary
from forerun.data.corpus.word_boundaries import UNSPACED
from forerun.files.errors import UserError
from forerun.files.text import read_text

logger = logging.getLogger(__name__)

_MAX_FILE_CHARACTERS = 1 << 24
_LONGEST_WORD = 100  # WordPiece reads a longer one as [UNK].
_SCORE_MARGIN = 1e-3


def read_words(path: Path) -> tuple[str, ...]:
    """Read a word or phrase from each line."""
    lines = [line.strip() for line in read_text(path, limit=_MAX_FILE_CHARACTERS).split("\n")]
    for number, line in enumerate(lines, 1):
        if "\t" in line or len(line) > _LONGEST_WORD:
            cause = (
                f"a line holds one word or phrase, with no tab, of up to {_LONGEST_WORD} letters"
            )
            raise UserError(cause, path, number)
    if not any(lines):
        raise UserError("is empty: it lists no words to add", path)
    return tuple(dict.fromkeys(filter(None, lines)))


def add_words(base: Vocabulary, words: Sequence[str]) -> Vocabulary:
    """A byte-level vocabulary gets each word twice: after a space, and without one."""
    entries: dict[str, None] = {}
    phrases, known = [], 0
    for word in words:
        forms = [word, f" {word}"] if base.scheme == "bytes" else [word]
        missing = [form for form in forms if not _is_one_token(base, _encode(base, form))]
        splits = [pre_tokens(base, form) for form in missing]
        is_unspaced = bool(UNSPACED.search(word))
        if not any(splits):
            known += 1
        elif all(len(split) == 1 for split in splits) and not is_unspaced:
            entries |= dict.fromkeys(split[0] for split in splits)
        else:
            is_word = word[0].isalnum() and word[-1].isalnum() and not is_unspaced
            phrases.append(AddedToken(word, single_word=is_word, normalized=True))
    tokenizer = _with_entries(base, list(entries))
    tokenizer.add_tokens(phrases)
    extended = Vocabulary(tokenizer.to_str())
    added = len(extended) - len(base)
    message = "Added %s tokens for %s words; the other %s needed none."
    logger.info(message, f"{added:,}", f"{len(words) - known:,}", f"{known:,}")
    return extended


def add_most_useful(base: Vocabulary, texts: Iterable[str], count: int) -> Vocabulary:
    """Add the words of these texts that save the most tokens, of those that occur twice."""
    spellings: Counter[str] = Counter()
    for text in texts:
        spellings.update(re.findall(r" ?\S+", text))
    occurrences: Counter[str] = Counter()
    for spelling, times in spellings.items():
        for word in pre_tokens(base, spelling):
            occurrences[word] += times
    savings, present, unknown = {}, set(base.tokens), base.id_of(UNK)
    for word, times in occurrences.items():
        if times > 1 and word not in present and len(word) <= _LONGEST_WORD:
            pieces = [piece.id for piece in base.tokenizer.model.tokenize(word)]
            if any(map(str.isalpha, _spelled(base, word))):
                # A word that is lost to [UNK] counts as if it were spelled letter by letter.
                savings[word] = times * (len(word) if unknown in pieces else len(pieces) - 1)
    chosen = sorted(savings, key=lambda word: (-savings[word], word))[:count]
    if len(chosen) < count:
        message = "--add_tokens %d: only %d words of the corpus recur and are not yet one token"
        logger.warning(message, count, len(chosen))
    if chosen:
        examples = ", ".join(_spelled(base, word).strip() for word in chosen[:5])
        logger.info("Added %s words of the corpus, first of all %s.", f"{len(chosen):,}", examples)
    return Vocabulary(_with_entries(base, chosen).to_str())


def extends(vocabulary: Vocabulary, base: Vocabulary) -> bool:
    """Tell whether `vocabulary` is `base`, with or without further tokens."""
    return vocabulary.tokens[: len(base)] == base.tokens and vocabulary.casing == base.casing


def former_pieces(extended: Vocabulary, base: Vocabulary) -> list[list[int]]:
    """Return, for each token past the end of `base`, the ids that `base` spells it with."""
    phrases = extended.tokenizer.get_added_tokens_decoder()
    return [
        _encode(base, phrases[index].content)
        if index in phrases
        else [piece.id for piece in base.tokenizer.model.tokenize(extended.tokens[index])]
        for index in range(len(base), len(extended))
    ]


def _with_entries(base: Vocabulary, entries: list[str]) -> Tokenizer:
    """Added tokens are numbered on from the model's last entry, so to keep their ids they become
    entries too."""
    pipeline = json.loads(base.definition)
    model, tokens = pipeline["model"], [*base.tokens, *entries]
    if entries and model["type"] == "Unigram":
        scores = [score for _, score in model["vocab"]]
        lowest = min(scores)
        model["vocab"] += [[token, lowest] for token in base.tokens[len(scores) :]]
        for entry in entries:  # It has to be likelier than its pieces together, to be chosen.
            together = sum(scores[piece.id] for piece in base.tokenizer.model.tokenize(entry))
            model["vocab"].append([entry, max(together, lowest) + _SCORE_MARGIN])
    elif entries:
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
        if model["type"] == "BPE":
            model["ignore_merges"] = True  # A word that is an entry then needs no merges.
    return Tokenizer.from_str(json.dumps(pipeline))


def pre_tokens(vocabulary: Vocabulary, text: str) -> list[str]:
    """Return the words of the text, as the tokenizer's model gets to see them."""
    normalizer, splitter = vocabulary.tokenizer.normalizer, vocabulary.tokenizer.pre_tokenizer
    text = normalizer.normalize_str(text) if normalizer else text
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def _spelled(vocabulary: Vocabulary, word: str) -> str:
    decoder = vocabulary.tokenizer.decoder
    return str(decoder.decode([word])) if decoder else word


def _encode(vocabulary: Vocabulary, text: str) -> list[int]:
    return list(vocabulary.tokenizer.encode(text, add_special_tokens=False).ids)


def _is_one_token(vocabulary: Vocabulary, ids: list[int]) -> bool:
    return len(ids) == 1 and ids[0] != vocabulary.id_of(UNK)
