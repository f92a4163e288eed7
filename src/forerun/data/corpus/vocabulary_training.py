"""Training a WordPiece vocabulary on a sample of the corpus, with the same result each time."""

from collections import Counter
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from forerun.data.corpus.blocks import TextBlock
from forerun.data.corpus.vocabulary import SPECIAL_TOKENS, UNK, Vocabulary
from forerun.files.errors import UserError

SAMPLE_CHARACTERS = 1 << 24
# A small corpus cannot teach many words, and the vocabulary is most of a small model's work.
_SIZES_BY_CHARACTERS = ((100_000_000, 8192), (1_000_000_000, 16384))
_LARGEST_SIZE = 32768


def train_vocabulary(
    blocks: Iterable[TextBlock], text_column: str | None, *, size: int | None, lower_case: bool
) -> Vocabulary:
    sample, characters = sample_evenly(blocks, SAMPLE_CHARACTERS)
    if size is None:
        fitting = (size for bound, size in _SIZES_BY_CHARACTERS if characters < bound)
        size = next(fitting, _LARGEST_SIZE)
    spellings: Counter[str] = Counter()
    for block in sample:
        for document in block.documents(text_column):
            spellings.update(document.text.split())
    words = _words(spellings, lower_case)
    if not words:
        raise UserError("the corpus holds no text", sample[0].path if sample else None)
    return Vocabulary.from_tokens(_learn_pieces(words, size), lower_case=lower_case)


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


def _words(spellings: Counter[str], lower_case: bool) -> Counter[str]:
    normalizer = normalizers.BertNormalizer(lowercase=lower_case)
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
