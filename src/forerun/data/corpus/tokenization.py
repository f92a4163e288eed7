"""Turning blocks into token ids, in order, on every core."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.cluster.machine import usable_cores
from forerun.data.corpus.blocks import BLOCK_CHARACTERS, TextBlock, group_by_size
from forerun.data.corpus.near_duplicates import Signatures, signatures_of
from forerun.data.corpus.records import Notes
from forerun.data.corpus.sentences import Document
from forerun.data.corpus.text_encoder import TextEncoder
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError

_BATCHES_WORTH_PROCESSES = 8
# About a third of the encoding holds the GIL, so more threads than this would only wait for it.
_USEFUL_THREADS = 3
_BATCHES_FOR_THREADS = 64
_EXCERPT_CHARACTERS = 10_000


@dataclass(frozen=True)
class Tokenized:
    """These are the token ids of a block's documents, some of which may be empty."""

    tokens: NDArray[np.uint32]
    sentence_lengths: NDArray[np.int64]
    sentences_per_document: NDArray[np.int64]
    digests: list[bytes]
    continues: bool
    notes: Notes
    signatures: Signatures | None
    """These are made only if near-duplicates are to be dropped."""
    excerpt: str
    """This is the start of the text, for checks that need only a sample."""


class TextTokenizer(TextEncoder):
    """A worker parses blocks into documents, and encodes those."""

    def __init__(self, vocabulary: Vocabulary, text_column: str | None = None) -> None:
        super().__init__(vocabulary)
        self._text_column = text_column

    def tokenize_all(self, blocks: list[TextBlock], with_signatures: bool) -> list[Tokenized]:
        """The blocks are encoded in one call, which costs less than a call for each small file."""
        parsed = list(map(self._parse, blocks))
        tokens, lengths = self.encode_documents(
            [document for documents, _ in parsed for document in documents]
        )
        results = []
        for block, (documents, notes) in zip(blocks, parsed, strict=True):
            sentences = np.array([len(document.breaks) + 1 for document in documents], np.int64)
            own_lengths, lengths = np.split(lengths, [sentences.sum()])
            own_tokens, tokens = np.split(tokens, [own_lengths.sum()])
            texts = [document.text for document in documents]
            tokenized = Tokenized(
                own_tokens,
                own_lengths,
                sentences,
                [xxhash.xxh3_128_digest(text.encode()) for text in texts],
                block.continues,
                notes,
                signatures_of(texts) if with_signatures else None,
                _excerpt(documents),
            )
            results.append(tokenized)
        return results

    def _parse(self, block: TextBlock) -> tuple[list[Document], Notes]:
        documents = block.documents(self._text_column, notes := Notes())
        if not block.resumes:  # Whitespace alone is no document, but it may be part of one.
            documents = [Document("", []) if each.text.isspace() else each for each in documents]
        return documents, notes


def _excerpt(documents: list[Document]) -> str:
    starts = (document.text[:_EXCERPT_CHARACTERS] for document in documents)
    return "\n".join(next(group_by_size(starts, len, _EXCERPT_CHARACTERS), []))


def tokenize_blocks(
    blocks: Iterable[TextBlock],
    vocabulary: Vocabulary,
    text_column: str | None,
    workers: int | None,
    *,
    with_signatures: bool = False,
) -> Iterator[Tokenized]:
    """Threads serve for text that is already in sentences, since they start at once and share the
    words that they have encoded. Parsing and splitting sentences hold the GIL, and get processes
    once there is enough of such work. So does a long corpus where the cores are many."""
    workers = workers or usable_cores(physical=False)
    tokenizer = TextTokenizer(vocabulary, text_column)
    # Small files travel to a worker together.
    batches = group_by_size(blocks, lambda block: block.characters + 100, BLOCK_CHARACTERS // 2)
    pending: deque[Future[list[Tokenized]]] = deque()
    slow_batches, processes = 0, None
    with ExitStack() as pools:
        threads = pools.enter_context(ThreadPoolExecutor(workers))
        try:
            for index, batch in enumerate(batches):
                needs_splitting = any(block.format != "sentences" for block in batch)
                is_slow = needs_splitting or (
                    workers > _USEFUL_THREADS and index >= _BATCHES_FOR_THREADS
                )
                slow_batches += is_slow
                if not processes and slow_batches > _BATCHES_WORTH_PROCESSES and workers > 1:
                    # Unlike multiprocessing, loky neither forks nor runs the user's script again.
                    import loky

                    start = partial(_start_worker, vocabulary.definition, text_column, os.getpid())
                    processes = pools.enter_context(
                        loky.ProcessPoolExecutor(workers, initializer=start)
                    )
                    # A signal lands in the main thread, and would leave the pool half started.
                    sender = pools.enter_context(ThreadPoolExecutor(1))
                if is_slow and processes:
                    sent = sender.submit(
                        processes.submit, _tokenize_in_worker, batch, with_signatures
                    )
                    pending.append(sent.result())
                else:
                    pending.append(threads.submit(tokenizer.tokenize_all, batch, with_signatures))
                if len(pending) > 2 * workers:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except BrokenExecutor:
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


def _tokenize_in_worker(batch: list[TextBlock], with_signatures: bool) -> list[Tokenized]:
    return _worker_tokenizer.tokenize_all(batch, with_signatures)
