"""Training a vocabulary on a sample of the corpus, with the same result each time."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

from forerun.data.corpus.added_words import add_most_useful, add_words, extends
from forerun.data.corpus.blocks import TextBlock
from forerun.data.corpus.sentences import Document
from forerun.data.corpus.vocabulary import (
    BPE_WORD_PATTERN,
    MASK,
    SPECIAL_TOKENS,
    UNK,
    Vocabulary,
)
from forerun.data.corpus.word_boundaries import UNSPACED
from forerun.files.errors import UserError

logger = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 1 << 24
# A small corpus cannot teach many words, and the vocabulary is most of a small model's work.
_USUAL_SIZE = 8192
_SIZES_BY_CHARACTERS = (
    (300_000, 1024),
    (1_000_000, 2048),
    (100_000_000, _USUAL_SIZE),
    (1_000_000_000, 16384),
)
_LARGEST_SIZE = 32768
_SMALLEST_BPE = 256 + len(SPECIAL_TOKENS)
# The trainer holds every distinct word, and in an unspaced script nearly all are distinct.
_BPE_SAMPLE_BYTES = 1 << 24
# WordPiece drops whitespace, and reads a run of over 100 letters as one [UNK]. From these shares
# of the characters on, that costs more than it gains by lower-casing.
_CODE_SHARE, _UNSPACED_SHARE = 0.2, 0.05
# Code may also come in records, where no file name tells.
_LINE_OF_CODE = re.compile(r"(?m)[;{}][ \t]*$|^[ \t]+[\w.\[\]]+(?: [-+|]?= |\()|^ *(?:def|return) ")


@dataclass(frozen=True)
class TrainedVocabulary:
    """These settings stand in for a vocabulary that is still to be learned from the corpus: all
    of it, or the `useful_words` that are added to `base`. None leaves a choice to the text."""

    size: int | None = None
    lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenizer_type: Literal["wordpiece", "bpe"] | None = None
    words: tuple[str, ...] = ()
    """These are added once the vocabulary is trained."""
    base: Vocabulary | None = None
    useful_words: int = 0

    @property
    def identity(self) -> object:
        return vars(self) | {"base": self.base.identity if self.base else None}

    def allows(self, vocabulary: Vocabulary) -> bool:
        """Tell whether a vocabulary has all that is asked for here, apart from its size."""
        if self.base:
            is_in_range = len(vocabulary) <= len(self.base) + self.useful_words
            return is_in_range and extends(vocabulary, self.base)
        scheme = "bytes" if self.tokenizer_type == "bpe" else self.tokenizer_type
        encodings = vocabulary.tokenizer.encode_batch(list(self.words), add_special_tokens=False)
        return (
            self.lower_case in (None, vocabulary.lower_case)
            and self.strip_accents in (None, vocabulary.strips_accents)
            and scheme in (None, vocabulary.scheme)
            and all(len(encoding) <= 1 for encoding in encodings)
        )


def train_vocabulary(
    blocks: Iterable[TextBlock], text_column: str | None, wanted: TrainedVocabulary
) -> Vocabulary:
    sample, characters = sample_evenly(blocks, SAMPLE_CHARACTERS)
    documents = [each for block in sample for each in block.documents(text_column)]
    texts = [document.text for document in documents]
    if wanted.base:
        return add_most_useful(wanted.base, texts, wanted.useful_words)
    fitting = (size for bound, size in _SIZES_BY_CHARACTERS if characters < bound)
    size, strip_accents = wanted.size or next(fitting, _LARGEST_SIZE), bool(wanted.strip_accents)
    if (wanted.tokenizer_type or _suitable_type(documents, size)) == "bpe":
        vocabulary = _train_bpe(documents, size, bool(wanted.lower_case), strip_accents)
    else:
        # With None, accents are stripped just when the text is lower-cased, as Google's code does.
        lower_case = wanted.lower_case is not False
        stripping = None if strip_accents == lower_case else strip_accents
        normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=stripping)
        if not (words := _words(texts, normalizer)):
            cause = (
                "the corpus holds no text, or none that WordPiece reads; try --tokenizer_type bpe"
            )
            raise UserError(cause, sample[0].path if sample else None)
        if not wanted.size:  # A large alphabet, such as Korean's, needs two entries a letter.
            size = max(size, min(3 * len(set("".join(words))), _USUAL_SIZE))
        pieces = _learn_pieces(words, size)
        vocabulary = Vocabulary.from_tokens(pieces, lower_case=lower_case, strip_accents=stripping)
    return add_words(vocabulary, wanted.words) if wanted.words else vocabulary


def _suitable_type(documents: Sequence[Document], size: int) -> Literal["wordpiece", "bpe"]:
    total = sum(len(document.text) for document in documents) or 1
    code = sum(len(document.text) for document in documents if _is_code(document)) / total
    others = (document.text for document in documents if not document.text.isascii())
    unspaced = sum(len(run) for text in others for run in UNSPACED.findall(text)) / total
    if code < _CODE_SHARE and unspaced < _UNSPACED_SHARE:
        return "wordpiece"
    share, kind = (code, "code") if code >= _CODE_SHARE else (unspaced, "written without spaces")
    if size < _SMALLEST_BPE:
        message = "%.0f%% of the text is %s, but %d entries are too few for a byte-level BPE"
        logger.warning(message, 100 * share, kind, size)
        return "wordpiece"
    message = "%.0f%% of the text is %s, so the vocabulary is a byte-level BPE (--tokenizer_type)."
    logger.info(message, 100 * share, kind)
    return "bpe"


def _is_code(document: Document) -> bool:
    start = document.text[:4000]
    return document.is_code or len(_LINE_OF_CODE.findall(start)) > max(1, start.count("\n") / 5)


def _train_bpe(
    documents: Sequence[Document], size: int, lower_case: bool, strip_accents: bool
) -> Vocabulary:
    if size < _SMALLEST_BPE:
        cause = f"a byte-level BPE needs a --vocab_size of {_SMALLEST_BPE} or more, not {size}"
        raise UserError(cause)
    tokenizer = Tokenizer(models.BPE())
    steps = [normalizers.NFD(), normalizers.StripAccents()] if strip_accents else []
    steps += [normalizers.Lowercase()] if lower_case else []
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(BPE_WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    # A mask stands for a token with its space, so in "the [MASK]" it takes that space in.
    special = [AddedToken(token, special=True, lstrip=token == MASK) for token in SPECIAL_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    stride = 1 + sum(len(document.text.encode()) for document in documents) // _BPE_SAMPLE_BYTES
    sentences = [sentence for document in documents for sentence in document.sentences]
    tokenizer.train_from_iterator(sentences[::stride], trainer)
    return Vocabulary.from_tokenizer(tokenizer).with_template()


def sample_evenly(blocks: Iterable[TextBlock], budget: int) -> tuple[list[TextBlock], int]:
    """Return every n-th block, doubling n until they fit, and the corpus's size in characters."""
    sample: list[TextBlock] = []
    stride, kept, total = 1, 0, 0
    for index, block in enumerate(blocks):
        total += block.characters
        if index % stride == 0:
            sample.append(block)
            kept += block.characters
        if kept > budget and len(sample) > 1:
            sample, stride = sample[::2], 2 * stride
            kept = sum(block.characters for block in sample)
    return sample, total


def _words(texts: Iterable[str], normalizer: normalizers.Normalizer) -> Counter[str]:
    spellings: Counter[str] = Counter()
    for text in texts:
        spellings.update(text.split())
    splitter = pre_tokenizers.BertPreTokenizer()
    words: Counter[str] = Counter()
    for spelling, count in spellings.items():
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(spelling)):
            if len(word) <= 100:  # WordPiece reads a longer one as [UNK]
                words[word] += count
    return words


def _learn_pieces(words: Counter[str], size: int) -> list[str]:
    """The trainer numbers its alphabet in hash order and breaks ties by those numbers, so its
    result varies from run to run. Given the whole alphabet beforehand, it does not."""
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for letter in _letters(word):
            letters[letter] += count
    ranked = sorted(letters, key=lambda letter: (-letters[letter], letter))
    alphabet: set[str] = set()
    for letter in ranked:
        if len(alphabet) + len(SPECIAL_TOKENS) + 2 > size * 7 // 8:
            break
        alphabet |= {letter, letter[-1]}

    spelled = {word: count for word, count in words.items() if alphabet >= set(_letters(word))}
    tokenizer = Tokenizer(models.WordPiece(unk_token=UNK))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, special_tokens=[*SPECIAL_TOKENS, *sorted(alphabet)], show_progress=False
    )
    tokenizer.train_from_iterator(_repeated(spelled), trainer)
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def _letters(word: str) -> list[str]:
    return [word[0], *(f"##{letter}" for letter in word[1:])]


def _repeated(words: dict[str, int]) -> Iterator[str]:
    """The trainer takes only running text."""
    for word, count in words.items():
        for done in range(0, count, 1000):
            yield f"{word} " * min(1000, count - done)
