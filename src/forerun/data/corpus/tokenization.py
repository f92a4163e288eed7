"""Turning blocks into token ids, in order, on every core."""

import json
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain

import nanotoken
import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from forerun.data.corpus.blocks import BLOCK_CHARACTERS, TextBlock, group_by_size
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.data.corpus.word_boundaries import is_wide
from forerun.files.errors import UserError

_CACHED_WORDS = 1 << 17  # per worker; keeps memory flat however many words the corpus has
_BATCHES_WORTH_PROCESSES = 8


@dataclass(frozen=True)
class Tokenized:
    """These are the token ids of a block's documents, some of which may be empty."""

    tokens: NDArray[np.uint32]
    sentence_lengths: NDArray[np.int64]
    sentences_per_document: NDArray[np.int64]
    digests: list[bytes]
    continues: bool


class TextTokenizer:
    """The ids are those of `tokenizers`, except that a `[MASK]` in the text stays text."""

    def __init__(self, vocabulary: Vocabulary, text_column: str | None = None) -> None:
        self._text_column, self._keeps_spaces = text_column, vocabulary.scheme == "bytes"
        definition = json.loads(vocabulary.definition)
        definition["added_tokens"] = [
            token for token in definition["added_tokens"] if not token["special"]
        ]
        self._fast: nanotoken.Tokenizer | None = None
        if not definition["added_tokens"]:
            try:
                nanotoken.set_cache_entries(_CACHED_WORDS)
                self._fast = nanotoken.Tokenizer.from_json(json.dumps(definition))
                return
            except nanotoken.UnsupportedTokenizerError:
                pass
        self._general = Tokenizer.from_str(vocabulary.definition)
        self._general.encode_special_tokens = True

    def encode(self, sentences: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Return the ids end to end, `[tokens]`, and the length of each sentence, `[sentences]`."""
        if self._fast is not None:
            ragged = self._fast.encode_batch(sentences, add_special_tokens=False, parallel=False)
            return np.asarray(ragged.ids), np.asarray(ragged.lengths, np.int64)
        encodings = self._general.encode_batch_fast(sentences, add_special_tokens=False)
        ids = [encoding.ids for encoding in encodings]
        return np.fromiter(chain(*ids), np.uint32), np.fromiter(map(len, ids), np.int64)

    def tokenize_all(self, blocks: list[TextBlock]) -> list[Tokenized]:
        return [self._tokenize(block) for block in blocks]

    def _tokenize(self, block: TextBlock) -> Tokenized:
        documents = block.documents(self._text_column)
        texts = _with_spaces(documents, block.resumes) if self._keeps_spaces else chain(*documents)
        tokens, lengths = self.encode(list(texts))
        return Tokenized(
            tokens,
            lengths,
            np.fromiter(map(len, documents), np.int64),
            [xxhash.xxh3_128_digest(" ".join(document).encode()) for document in documents],
            block.continues,
        )


def _with_spaces(documents: list[list[str]], resumes: bool) -> Iterator[str]:
    """Yield each sentence with the space before it, which is part of a byte-level token."""
    for index, sentences in enumerate(documents):
        follows = resumes and not index
        for sentence in sentences:
            yield f" {sentence}" if follows and not is_wide(sentence[:1]) else sentence
            follows = True


def tokenize_blocks(
    blocks: Iterable[TextBlock],
    vocabulary: Vocabulary,
    text_column: str | None,
    workers: int | None,
) -> Iterator[Tokenized]:
    """The tokenizer lets go of the GIL, so threads serve for text that is already in sentences.
    Splitting sentences and parsing JSON do not, and get processes once there is enough of it."""
    import loky  # unlike multiprocessing, it neither forks nor runs the user's script again

    workers = workers or loky.cpu_count()
    tokenizer = TextTokenizer(vocabulary, text_column)
    # Small files travel to a worker together.
    batches = group_by_size(blocks, lambda block: block.characters + 100, BLOCK_CHARACTERS // 2)
    pending: deque[Future[list[Tokenized]]] = deque()
    slow_batches, processes = 0, None
    with ExitStack() as pools:
        threads = pools.enter_context(ThreadPoolExecutor(workers))
        try:
            for batch in batches:
                is_slow = any(block.format != "sentences" for block in batch)
                slow_batches += is_slow
                if not processes and slow_batches > _BATCHES_WORTH_PROCESSES and workers > 1:
                    start = partial(_start_worker, vocabulary.definition, text_column, os.getpid())
                    processes = pools.enter_context(
                        loky.ProcessPoolExecutor(workers, initializer=start)
                    )
                    # A signal lands in the main thread, and would leave the pool half started.
                    sender = pools.enter_context(ThreadPoolExecutor(1))
                if is_slow and processes:
                    sent = sender.submit(processes.submit, _tokenize_in_worker, batch)
                    pending.append(sent.result())
                else:
                    pending.append(threads.submit(tokenizer.tokenize_all, batch))
                if len(pending) > 2 * workers:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except loky.BrokenProcessPool:
            cause = "a tokenizing process was killed, perhaps for memory; run again to go on"
            raise UserError(cause) from None


_worker_tokenizer: TextTokenizer


def _start_worker(definition: str, text_column: str | None, parent: int) -> None:
    global _worker_tokenizer
    for number in (signal.SIGINT, signal.SIGTERM):  # these are for the parent to handle
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _worker_tokenizer = TextTokenizer(Vocabulary(definition), text_column)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _tokenize_in_worker(batch: list[TextBlock]) -> list[Tokenized]:
    return _worker_tokenizer.tokenize_all(batch)
