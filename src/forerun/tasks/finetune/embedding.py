"""Embeddings: a vector for each text, learned from related texts or from documents alone."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from forerun.console.messages import warnings_muted
from forerun.data.batching.crops import MIN_PASSAGE_TOKENS, Crops, Passages
from forerun.data.batching.keys import Purpose, make_key, permute
from forerun.data.batching.labelled import ShuffledExamples, TokenizedSequences
from forerun.data.batching.ragged import Ints
from forerun.data.corpus.prepare import log_contents, prepare_store, sources_for
from forerun.data.corpus.store import MANIFEST, TokenStore
from forerun.data.labelled.beir import Retrieval, find_part, is_beir, read_beir
from forerun.data.labelled.columns import choose_columns
from forerun.data.labelled.held_out import hold_out
from forerun.data.labelled.related import (
    Related,
    has_positives,
    holds_documents,
    is_table,
    read_related,
    starts_as_labelled,
)
from forerun.data.labelled.sentences import Sentence
from forerun.data.labelled.tables import suffix_of
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.models.embedder import Embedder, EmbeddingTargets
from forerun.models.heads import PretrainingModel
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.sentence_head import SentenceHead
from forerun.settings.corpus import ReadingSettings
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.embedding_pipeline import EVALUATION_SPLITS, HITS, EmbeddingPipeline
from forerun.tasks.finetune.inference import Inference
from forerun.tasks.finetune.problem import Defaults, Evaluation, MicroBatch, Problem, Share
from forerun.tasks.finetune.sequence_pipeline import Example
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_DEFAULT_LENGTH = 256
_TRAINED_MODEL_LEARNING_RATE = 2e-5
# Crops of neighbouring passages are often alike, so they are pushed apart less hard than pairs.
_PAIR_TEMPERATURE, _CROP_TEMPERATURE = 0.05, 0.1
# Most of what documents teach is which words go together, and a word is in few of the batches.
_CROP_TABLE_SCALE = 30.0
_CROP_BATCH_SIZE, _CROPS_IN_A_RUN, _CROP_EPOCHS, _MAX_CROP_EPOCHS = 64, 64_000, 40.0, 100.0
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.05, 500, 2


class EmbeddingProblem(Problem):
    splits_steps = False  # Every example of a step is a negative for every other.

    @classmethod
    def recognizes(cls, settings: FinetuneSettings, base: BaseModel) -> bool:
        path, evaluation = settings.train_file, settings.eval_file
        if evaluation and evaluation.is_dir():
            return True
        if settings.text_columns or settings.label_column:
            return False
        if is_table(path):
            return has_positives(path) and not _has_labels(path, settings)
        if suffix_of(path) not in (".txt", ".md"):
            return False
        return not (starts_as_labelled(path) or _has_labels(path, settings))

    def read(self) -> None:
        settings, path = self.settings, self.settings.train_file
        self.name, self._related, self._documents = "embedding", None, path
        if is_beir(path) and find_part(path, "qrels/train"):
            self._related = Related(read_beir(path, ["train"]).pairs())
        elif is_beir(path):  # Its queries are there to be evaluated on.
            self._documents = find_part(path, "corpus") or path
        elif not (path.is_dir() or holds_documents(path, settings)):
            self._related = read_related(path, settings)
        source = f"{path}: {self._related}" if self._related else f"{self._documents}: plain text"
        logger.info("%s; the problem is embedding.", source)
        self._read_evaluation()
        self._choose_head()
        if self._related:
            self.sequences_per_example = len(self._related.rows[0])
        else:
            self.sequences_per_example = 2
            self.prefer_no_dropout()  # The crops are noise enough, and it is faster.
        if settings.micro_batch_size:
            logger.warning(
                "--micro_batch_size only sizes the evaluation's batches, since a step's texts are "
                "compared with each other; to save memory use --gradient_checkpointing"
            )

    def _read_evaluation(self) -> None:
        path, related = self.settings.eval_file, None
        self._evaluation: list[Example | Retrieval] = []
        self.target_metric = f"ndcg_at_{HITS}"
        if path and path.is_dir():
            self._evaluation = [read_beir(path, EVALUATION_SPLITS)]
        elif path:
            # Flags that name the one column of the documents say nothing of this file.
            flags = self.settings if self._related else self.settings.replace(text_columns=())
            if holds_documents(path, flags):
                raise UserError("holds no pairs to evaluate on, nor is it a BEIR folder", path)
            related = read_related(path, flags)
        elif self._related:
            sides = hold_out([row[0] for row in self._related.rows], self.settings.train_file)
            self._related, related = map(self._related.subset, sides)
        if related and related.scores:
            self._evaluation = list(map(Example, map(Sentence, related.rows), related.scores))
            self.target_metric = "spearman"
        elif related:
            self._evaluation = [Retrieval.of_pairs(related.rows)]

    def _choose_head(self) -> None:
        base, settings = self.base, self.settings
        is_wanted = base.is_checkpoint or (settings.keep_head and not settings.random_weights)
        own = base.source.sentence_head if is_wanted else None
        if own:
            own.announce()
        if base.head and is_wanted:
            logger.warning("the model's head is left out, since an embedding model has none")
        self._head, self._is_trained = own or SentenceHead(), bool(own)

    def default_length(self) -> int:
        return self._head.max_seq_length or min(_DEFAULT_LENGTH, self.base.config.max_length)

    def tokenize(self, length: int) -> None:
        self._length = length
        if self._related:
            self._tokenize_related(self._related)
        else:
            self._crop_documents()
        if self.training.count(0) < 2 or self.settings.global_batch_size == 1:
            raise UserError("an embedding model needs at least two examples in a batch")
        self.evaluation_size = self._evaluation_cost()

    def _tokenize_related(self, related: Related) -> None:
        """A text that stands in many rows is tokenized once, and known by its number."""
        numbers: dict[str, int] = {}
        rows = [[numbers.setdefault(text, len(numbers)) for text in row] for row in related.rows]
        self._texts = np.array(rows, np.int64)  # [examples, columns]
        self._scores = np.array(related.scores, np.float32) if related.scores else None
        self._sequences = TokenizedSequences.of_texts(
            [(text,) for text in numbers], self.base.vocabulary, self._length, has_segments=False
        )
        lengths = self._sequences.lengths[self._texts].sum(axis=1)
        self.training = ShuffledExamples(lengths, self.settings.seed)
        cut = f"{self._sequences.cut:,} of {len(numbers):,} training texts"
        logger.info("%s are truncated to %d tokens.", cut, self._length)

    def _crop_documents(self) -> None:
        store = self._store()
        passages = Passages.of(store)
        if short := int((np.diff(store.document_starts) < MIN_PASSAGE_TOKENS).sum()):
            logger.warning(f"{short:,} documents of under {MIN_PASSAGE_TOKENS} tokens are left out")
        if (count := len(passages.starts)) < 2 * _FEWEST_HELD_OUT:
            raise UserError(f"has {count} passages of text, too few to compare", self._documents)
        if not self.settings.eval_file:
            size = min(max(round(_HELD_OUT_SHARE * count), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
            held = np.sort(permute(np.arange(size), count, make_key(0, Purpose.HELD_OUT)))
            clozes = Crops(store, passages.take(held), self._length, seed=0).clozes()
            self._evaluation = [Retrieval.of_pairs(clozes)]
            passages = passages.take(np.delete(np.arange(count), held))
            logger.info(
                f"Without --eval_file, {size:,} of {count:,} passages are held out. The score is "
                "for finding each among these by a few words that were cut from it."
            )
        self.training = Crops(store, passages, self._length, self.settings.seed)

    def _store(self) -> TokenStore:
        settings, vocabulary, path = self.settings, self.base.vocabulary, self._documents
        if (path / MANIFEST).is_file():
            store = TokenStore(path)
            if store.vocabulary.digest != vocabulary.digest:
                cause = f"has another vocabulary; prepare it with --vocab_file {settings.model}"
                raise UserError(cause, path)
        else:
            folder = RunFolder(settings.output_dir).stores / "train"
            sources = sources_for(folder, (str(path),), exclude=[settings.output_dir])
            reading = ReadingSettings(text_column=next(iter(settings.text_columns), None))
            store, _ = prepare_store(folder, sources, vocabulary, reading)
        log_contents("Documents", store)
        return store

    def _evaluation_cost(self) -> int:
        """Count the evaluation in training examples, by tokens at about five characters each."""
        tokens = 0
        for item in self._evaluation:
            if isinstance(item, Retrieval):
                texts = [*item.queries, *item.documents]
            else:
                texts = list(item.sentence.texts)
            tokens += sum(min(len(text) // 5 + 2, self._length) for text in texts)
        first = np.arange(min(self.training.count(0), 1000))
        return round(tokens / float(self.training.lengths(0, first).mean()))

    def defaults(self) -> Defaults:
        if self._related:
            return Defaults(_TRAINED_MODEL_LEARNING_RATE if self._is_trained else None)
        learning_rate = float(f"{5e-4 * (128 / self.base.config.hidden_size) ** 1.5:.1g}")
        if self._is_trained and not self.base.is_checkpoint:
            learning_rate = min(learning_rate, _TRAINED_MODEL_LEARNING_RATE)
        epochs = min(max(float(round(_CROPS_IN_A_RUN / self.training.count(0))), 1.0), _CROP_EPOCHS)
        epochs = _MAX_CROP_EPOCHS if self.settings.max_minutes else epochs
        return Defaults(learning_rate, _CROP_BATCH_SIZE, epochs)

    def describe(self) -> str:
        examples = self._related or f"crops of {self.training.count(0):,} passages"
        return f"Embeddings with {self._head}, from {examples}"

    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> Embedder:
        model = self._pipeline().new_model(encoder, generator)
        model.table_scale = 1.0 if self._related else _CROP_TABLE_SCALE
        return model

    def collate(self, share: Share, collator: Collator) -> tuple[EncoderInputs, EmbeddingTargets]:
        if isinstance(self.training, Crops):
            batch = self.training.pack(share.epoch, share.numbers)
        else:
            batch = self._sequences.pack(self._texts[share.numbers].ravel())
        return collator(batch, batch.offsets[:-1]), self._targets(share.numbers, collator.tensor)

    def _targets(self, numbers: Ints, tensor: Callable[..., Tensor]) -> EmbeddingTargets:
        if not self._related:
            texts = np.stack([2 * numbers, 2 * numbers + 1], axis=1)
            return EmbeddingTargets(tensor(texts), None, _CROP_TEMPERATURE)
        scores = None if self._scores is None else tensor(self._scores[numbers])
        return EmbeddingTargets(tensor(self._texts[numbers]), scores, _PAIR_TEMPERATURE)

    def loss(
        self, forward: Callable[..., Tensor], micro_batch: MicroBatch, context: ParallelContext
    ) -> Tensor:
        """Every rank computes the whole step's loss from all ranks' vectors. Only its own carry a
        gradient, so the sum of the ranks' gradients is that of one process."""
        if context.nranks == 1:
            return forward(micro_batch.inputs, micro_batch.targets)
        _, numbers, step_numbers = micro_batch.share
        shape, is_real = micro_batch.targets.texts.shape, micro_batch.weight > 0
        own = forward(micro_batch.inputs, None)[: shape.numel()].unflatten(0, shape) * is_real
        first = int(np.flatnonzero(step_numbers == numbers[0])[0])
        placed = own.new_zeros(len(step_numbers), *own.shape[1:])
        placed[first : first + len(own)] = own  # [examples of the step, columns, width]
        everyones = torch.empty_like(placed)
        context.all_reduce_by_stream(placed.detach(), everyones)
        targets = self._targets(step_numbers, lambda each: torch.from_numpy(each).to(own.device))
        loss = targets.loss(everyones + (placed - placed.detach()))
        return loss - loss.detach() * (1 - 1 / context.nranks)  # The ranks' values are summed.

    def evaluate(self, inference: Inference) -> Evaluation:
        return self._pipeline().evaluate(self._evaluation, inference)

    def _pipeline(self) -> EmbeddingPipeline:
        return EmbeddingPipeline(self.base, self._length, self._head)


def _has_labels(path: Path, settings: FinetuneSettings) -> bool:
    try:
        with warnings_muted():
            choose_columns(path, settings, like=None, multi_hot=False, needs_labels=True)
    except UserError:
        return False
    return True
