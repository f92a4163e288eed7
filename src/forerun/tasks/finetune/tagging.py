"""Tagging: an entity's tag or a part of speech for each word, read off its first token."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from forerun.data.batching.labelled import ShuffledExamples, fitting_length
from forerun.data.batching.ragged import Ints, ranges
from forerun.data.batching.windows import WindowedText, Windows
from forerun.data.labelled.conll import is_conll
from forerun.data.labelled.entities import OUTSIDE, Entity, entities_of, prefix_of, spell_entities
from forerun.data.labelled.held_out import hold_out
from forerun.data.labelled.sentences import plain_lines
from forerun.data.labelled.tables import text_head
from forerun.data.labelled.tagged import Tagged, TaggedFile, is_tagged, read_tagged, tag_names
from forerun.data.tabular import quote_names, without_lone_surrogates
from forerun.files.errors import UserError
from forerun.models.heads import ClassificationTargets, PretrainingModel
from forerun.models.initialization import start_at_unigram
from forerun.models.inputs import Collator, EncoderInputs
from forerun.models.losses import NO_LABEL
from forerun.models.token_heads import Tagger
from forerun.settings.finetune import FinetuneSettings, PredictSettings
from forerun.tasks.finetune.base_model import BaseModel
from forerun.tasks.finetune.choices import usual_learning_rate
from forerun.tasks.finetune.inference import Floats, Inference
from forerun.tasks.finetune.metrics import Counts, confusion
from forerun.tasks.finetune.pipeline import (
    SHOWN_CHARACTERS,
    SHOWN_EXAMPLES,
    Pipeline,
    Record,
    origin,
)
from forerun.tasks.finetune.problem import Defaults, Evaluation, Problem, Share
from forerun.tasks.finetune.trained_head import TrainedHead

logger = logging.getLogger(__name__)


class _Places(NamedTuple):
    words: Ints
    """The words of a sentence that have a first token of their own."""
    tokens: Ints
    """The index of that token among those of all sequences."""


class _TokenizedWords:
    """A sentence is tokenized as running text, as transformers' pipeline will get it. A word of a
    long one belongs to one window only, though it is context in others."""

    def __init__(
        self, sentences: Sequence[Tagged], tags: Sequence[str], base: BaseModel, length: int
    ) -> None:
        texts = [(sentence.text,) for sentence in sentences]
        windows = Windows(texts, base.vocabulary, length, has_segments=base.config.has_segments)
        self.sequences = windows.sequences
        self.windowed = sum(len(text.sequences) > 1 for text in windows.texts)
        self.places = list(map(self._place, sentences, windows.texts))
        self.labels = np.full(self.sequences.starts[-1], NO_LABEL, np.int32)
        ids = {tag: index for index, tag in enumerate(tags)}
        for sentence, (words, tokens) in zip(sentences, self.places, strict=True):
            if sentence.tags:
                self.labels[tokens] = [ids.get(sentence.tags[word], NO_LABEL) for word in words]

    def _place(self, sentence: Tagged, text: WindowedText) -> _Places:
        if not (sentence.words and len(text.characters)):
            return _Places(np.empty(0, np.int64), np.empty(0, np.int64))
        (starts, ends), (token_starts, token_ends) = np.array(sentence.words).T, text.characters.T
        firsts = np.searchsorted(token_ends, starts, "right").clip(max=len(token_ends) - 1)
        has_token = (token_starts[firsts] < ends) & (token_ends[firsts] > starts)
        # Where the space before a word is a token by itself, that is the word's first.
        before = (firsts - 1).clip(min=0)
        is_space = (token_ends[before] == starts) & (
            token_starts[before] >= np.append(0, ends[:-1])
        )
        firsts = np.where(is_space, before, firsts)
        tokens, unique = np.unique(firsts[has_token], return_index=True)
        windows = text.most_central(tokens)
        positions = text.prefix + tokens - text.firsts[windows]
        in_all = self.sequences.starts[text.sequences.start + windows] + positions
        return _Places(np.flatnonzero(has_token)[unique], in_all)


class TaggingPipeline(Pipeline[Tagged]):
    name = "tagging"

    def __init__(self, base: BaseModel, length: int, tags: list[str]) -> None:
        super().__init__(base, length)
        self._tags, self._has_entities = tags, spell_entities(tags)
        self._counts, self._pairs = Counts(), Counter[tuple[str, str]]()
        self._loss, self._words_in_loss = 0.0, 0
        self._shown: list[Record] = []

    @classmethod
    def of_head(
        cls, head: TrainedHead, base: BaseModel, length: int, settings: PredictSettings
    ) -> Self:
        return cls(base, length, head.labels)

    def new_model(self, encoder: PretrainingModel, generator: torch.Generator) -> Tagger:
        return Tagger(encoder, self._tags, generator)

    def read(self, path: Path, settings: PredictSettings) -> Iterator[Tagged]:
        has_word_on_each_line = is_conll(path, text_head(path), needs_tags=False)
        if not has_word_on_each_line and (lines := plain_lines(path, settings)):
            yield from (Tagged.of_text(each.texts[0], None, each.line) for each in lines)
            return
        file, seen = TaggedFile(path, settings, needs_tags=False), set[str]()
        logger.info("%s: %s.", path, file)
        for sentence in file:
            seen.update(sentence.tags or ())
            yield sentence
        warn_of_unknown_tags(seen, self._tags, path)

    def item_of(self, value: object) -> Tagged:
        if isinstance(value, str):
            return Tagged.of_text(without_lone_surrogates(value))
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return Tagged.of_words(list(map(without_lone_surrogates, value)))
        raise UserError(f"an input must be a text or a list of words, not {value!r:.60}")

    def predict(self, items: Sequence[Tagged], inference: Inference) -> list[Record]:
        tokenized = _TokenizedWords(items, self._tags, self.base, self.length)
        sequences = tokenized.sequences

        def decode(logits: Floats, numbers: Ints) -> list[Any]:
            """Give each token its best tag, that tag's chance, and the true tag's loss."""
            lengths = sequences.lengths[numbers]
            labels = tokenized.labels[ranges(sequences.starts[numbers], lengths)]
            logs = torch.from_numpy(logits[: len(labels)]).log_softmax(1).numpy()
            losses = -logs[np.arange(len(labels)), labels.clip(min=0)] * (labels != NO_LABEL)
            rows = np.stack([logs.argmax(1), np.exp(logs.max(1)), losses], axis=1)
            return [part.ravel().tolist() for part in np.split(rows, lengths.cumsum()[:-1])]

        results = np.concatenate(inference.map(sequences, decode)).reshape(-1, 3)
        self._loss += float(results[:, 2].sum())
        self._words_in_loss += int((tokenized.labels != NO_LABEL).sum())
        return [
            self._record(sentence, words, results[tokens])
            for sentence, (words, tokens) in zip(items, tokenized.places, strict=True)
        ]

    def _record(self, sentence: Tagged, words: Ints, results: Floats) -> Record:
        own = dict(zip(words.tolist(), results.tolist(), strict=True))
        tags: list[str] = []
        chances: list[float] = []
        for word, (start, _) in enumerate(sentence.words):
            if word in own:
                tags.append(self._tags[int(own[word][0])])
            elif word and sentence.words[word - 1][1] == start:  # It shares the last one's token.
                tags.append(f"I{tags[-1][1:]}" if prefix_of(tags[-1]) == "B" else tags[-1])
            else:  # The tokenizer drops all of its characters.
                tags.append(OUTSIDE if OUTSIDE in self._tags else self._tags[0])
            chances.append(own[word][1] if word in own else chances[-1] if word else 0.0)
        text = sentence.text
        record = origin(sentence.line, sentence.id) | {
            "text": text,
            "tokens": [text[start:end] for start, end in sentence.words],
            "tags": tags,
        }
        if self._has_entities:
            pairs = zip(entities_of(tags), sentence.entities(tags), strict=True)
            record["entities"] = [
                {"text": text[found.start : found.end], **found._asdict()}
                | {"score": sum(chances[first:last]) / (last - first)}
                for (first, last, _), found in pairs
            ]
        if sentence.tags is not None:
            self._add(sentence, sentence.tags, tags)
        return record

    def _add(self, sentence: Tagged, true_tags: list[str], tags: list[str]) -> None:
        self.labelled += 1
        self._pairs.update(zip(true_tags, tags, strict=True))
        true = sentence.spans or self._spans(sentence, true_tags)
        predicted = self._spans(sentence, tags)
        self._counts.add(*([(each[:2], each.label) for each in side] for side in (true, predicted)))
        is_short = len(sentence.text) <= SHOWN_CHARACTERS or not self._shown
        if (true or predicted) and is_short and len(self._shown) < SHOWN_EXAMPLES:
            self._shown.append({"text": sentence.text, "true": true, "predicted": predicted})

    def _spans(self, sentence: Tagged, tags: list[str]) -> list[Entity]:
        if self._has_entities:
            return sentence.entities(tags)
        return [Entity(*word, tag) for word, tag in zip(sentence.words, tags, strict=True)]

    def evaluation(self) -> Evaluation:
        right = sum(count for (true, tag), count in self._pairs.items() if true == tag)
        metrics = self._counts.micro() | {
            "macro_f1": self._counts.macro_f1(),
            "accuracy": right / max(self._pairs.total(), 1),
            "loss": self._loss / max(self._words_in_loss, 1),
        }
        classes = self._counts.by_label()
        details = {"examples": self.labelled, "classes": classes, "sentences": self._shown}
        if not self._has_entities:
            details["confusion"] = confusion(self._pairs, [row["label"] for row in classes])
        return Evaluation(metrics, details)


def warn_of_unknown_tags(found: set[str], tags: Sequence[str], path: Path) -> None:
    if unknown := sorted(found.difference(tags)):
        message = "%s: the model has no tags %s, so it can never give them"
        logger.warning(message, path, quote_names(unknown))


class TaggingProblem(Problem):
    @classmethod
    def recognizes(cls, settings: FinetuneSettings, base: BaseModel) -> bool:
        return is_tagged(settings.train_file, settings)

    def read(self) -> None:
        settings, path, self._fit = self.settings, self.settings.train_file, None
        file, sentences = read_tagged(path, settings)
        logger.info("%s: %s; the problem is tagging.", path, file)
        trained = self.base.head_for(Tagger.architecture, settings)
        if trained and self.base.is_checkpoint:
            self._tags = trained.labels
            for sentence in sentences:
                if unknown := set(sentence.tags or ()).difference(self._tags):
                    cause = f"the tag {min(unknown)!r} is not among those of the run to go on from"
                    raise UserError(cause, path, sentence.line)
        else:
            self._tags = tag_names(sentences, path)
            self._fit = trained.fit(self._tags, may_respell=False) if trained else None
            self._tags = self._fit.labels if self._fit else self._tags
        self.name, self.target_metric = "tagging", "f1"
        if all(tag.isdecimal() for tag in self._tags):
            message = "%s: the tags are numbers, so words are scored and not entities; %s"
            logger.warning(message, path, "write them as O, B-PER and I-PER for entity F1")
        if settings.eval_file:
            self._sentences = sentences
            _, self._evaluation = read_tagged(settings.eval_file, settings)
            found = {tag for sentence in self._evaluation for tag in sentence.tags or ()}
            warn_of_unknown_tags(found, self._tags, settings.eval_file)
        else:
            sides = hold_out([sentence.text for sentence in sentences], path)
            self._sentences, self._evaluation = ([sentences[n] for n in rows] for rows in sides)

    def default_length(self) -> int:
        texts = [(sentence.text,) for sentence in self._sentences]
        return fitting_length(texts, self.base.vocabulary, self.base.config.max_length)

    def tokenize(self, length: int) -> None:
        self._length = length
        self._words = words = _TokenizedWords(self._sentences, self._tags, self.base, length)
        self.training = ShuffledExamples(words.sequences.lengths, self.settings.seed)
        self.evaluation_size = len(self._evaluation)
        labelled = np.flatnonzero(words.labels != NO_LABEL)
        self._counts = np.diff(np.searchsorted(labelled, words.sequences.starts))
        total = sum(len(sentence.words) for sentence in self._sentences)
        logger.info(
            f"{words.windowed:,} of {len(self._sentences):,} training sentences are cut into "
            f"windows of {length} tokens, and none is truncated; {total - self._counts.sum():,} "
            f"of {total:,} words have no token of their own."
        )

    def defaults(self) -> Defaults:
        """A step has a target for every word, so its gradient is less noisy than a classifier's.
        Many more steps would only teach it the training set's names by heart."""
        learning_rate = float(f"{1.4 * usual_learning_rate(self.base.config):.2g}")
        return Defaults(learning_rate, enough_steps=300)

    def describe(self) -> str:
        return f"{len(self._sentences):,} sentences, {len(self._tags)} tags"

    def model(self, encoder: PretrainingModel, generator: torch.Generator) -> Tagger:
        model = Tagger(encoder, self._tags, generator)
        if self._fit and self.base.head:
            self.base.head.load_into(model, self._fit)
        else:
            # Otherwise the first steps would bend the encoder into saying O for every word.
            labels = self._words.labels
            counts = np.bincount(labels[labels != NO_LABEL], minlength=len(self._tags))
            start_at_unigram(model.output.bias, counts)
        return model

    def collate(
        self, share: Share, collator: Collator
    ) -> tuple[EncoderInputs, ClassificationTargets]:
        sequences, numbers = self._words.sequences, share.numbers
        batch = sequences.pack(numbers)
        inputs = collator(batch, batch.offsets[:-1])
        labels = self._words.labels[ranges(sequences.starts[numbers], sequences.lengths[numbers])]
        filled = np.full(len(inputs.input_ids), NO_LABEL)
        filled[: len(labels)] = labels
        return inputs, ClassificationTargets(collator.tensor(filled))

    def target_count(self, epoch: int, numbers: Ints) -> int:
        return int(self._counts[numbers].sum())

    def evaluate(self, inference: Inference) -> Evaluation:
        pipeline = TaggingPipeline(self.base, self._length, self._tags)
        return pipeline.evaluate(self._evaluation, inference)
