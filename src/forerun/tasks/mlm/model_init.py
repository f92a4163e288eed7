"""Where a run's weights and vocabulary come from: scratch, a public model or a checkpoint."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.data.batching.cooccurrence import context_vectors
from forerun.data.batching.examples import FixedExamples
from forerun.data.batching.keys import Purpose, make_key
from forerun.data.corpus.added_words import former_pieces
from forerun.data.corpus.prepare import given_vocabulary, requested_vocabulary
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.files.errors import UserError
from forerun.models import initialization
from forerun.models.config import EncoderConfig
from forerun.models.heads import PretrainingModel
from forerun.models.pretrained import Pretrained, check_fit
from forerun.models.registry import config_class, empty_model, read_model_config
from forerun.models.resizing import resized
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData, check_records_fit
from forerun.tasks.mlm.inputs import Inputs
from forerun.tasks.mlm.teacher import TaughtVectors, Teacher
from forerun.tasks.slower_path import announce_slower_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """All that can be checked before the corpus is read is checked when this is made."""

    settings: TrainSettings
    vocabulary: Vocabulary | TrainedVocabulary
    config: EncoderConfig | None
    config_path: Path | None
    pretrained: PretrainingModel | None
    own_vocabulary: Vocabulary | None
    """This is the vocabulary before `--add_tokens`."""
    teacher: Teacher | None = None

    @classmethod
    def find(cls, settings: TrainSettings, checkpoint: Path | None, inputs: Inputs) -> Self:
        source = config = model = None
        if checkpoint:
            source = Pretrained(checkpoint)
        elif settings.init_checkpoint:
            source = Pretrained(settings.init_checkpoint, settings.bert_config_file)
        vocabulary = source.vocabulary() if source and checkpoint else None
        if not vocabulary:
            vocabulary = given_vocabulary(
                None if checkpoint else settings.init_checkpoint, settings
            )
        records = inputs.training.records if inputs.training.record_paths else None
        if source and not (vocabulary or records):
            raise UserError("has no vocabulary beside it; give --vocab_file", source.files.name)
        if records and settings.add_tokens:
            raise UserError("--add_tokens needs text: the ids in TFRecords are fixed")
        has_pairs = records.summary.layout.has_pairs if records else settings.has_pairs

        path = source.config_path if source else settings.bert_config_file
        if path:
            config = source.config if source else read_model_config(path)
            config = config if settings.dropout is None else config.with_dropout(settings.dropout)
            announce_slower_path(config, settings)
            check_records_fit(inputs.training, config)
            can_lengthen = (
                source and not (checkpoint or records) and "max_seq_length" in settings.given
            )
            length = (
                1
                if can_lengthen and config.has_position_embeddings and config.is_native
                else settings.max_seq_length
            )
            check_fit(config, vocabulary, length, path)
            if settings.architecture not in (None, config.model_type):
                cause = f"describes a {config.model_type}, but --architecture is another"
                raise UserError(cause, path)
            if has_pairs and config.supports_pairs and not config.has_segments:
                raise UserError("type_vocab_size must be 2 or more to train on pairs", path)
        kind = config.model_type if config else _architecture(settings, has_pairs)
        if has_pairs and not config_class(kind).supports_pairs:
            raise UserError(
                f"a {kind} has no head for pairs of sentences; train on text without them"
            )
        if settings.use_tpu and not config_class(kind).supports_tpu:
            raise UserError(f"--use_tpu cannot train a {kind}")
        if config:
            _check_matching(settings, config)
        if source:
            model = source.load(config, new_heads=_generator(settings), all_heads=has_pairs)
            if source.sentence_head:
                source.sentence_head.announce()
        if config and settings.max_seq_length > config.max_length:
            positions = settings.max_seq_length + config.first_position
            config = replace(config, max_position_embeddings=positions)
        size = config.vocab_size if config else None
        teacher = Teacher(settings.teacher) if settings.teacher and not checkpoint else None
        if teacher and not vocabulary:
            vocabulary = _teachers_vocabulary(settings, inputs, size)
        # A checkpoint's vocabulary has the added tokens already.
        saved = vocabulary if checkpoint else None
        wanted = saved or requested_vocabulary(vocabulary, settings, size)
        return cls(settings, wanted, config, path, model, vocabulary, teacher)

    def final_config(self, data: TrainingData, size: str) -> EncoderConfig:
        settings, config = self.settings, self.config
        if config is None:
            family = config_class(_architecture(settings, data.has_pairs))
            vocab_size = len(data.vocabulary or data.token_counts)
            if not settings.model_size and _may_match(settings):
                size = family.size_for_matching(size)
            config = family.of_size(size, vocab_size, settings.max_seq_length)
            config = config.with_dropout(settings.dropout or 0.0)
            _check_matching(settings, config)
        elif settings.add_tokens and data.vocabulary:
            config = replace(config, vocab_size=max(config.vocab_size, len(data.vocabulary)))
        check_fit(config, data.vocabulary, settings.max_seq_length, self.config_path)
        if settings.neighbour_start and not self.pretrained:
            config = config.for_neighbour_start()
            return config.for_matching_start() if starts_matching(settings, config) else config
        return config

    def model(self, config: EncoderConfig, data: TrainingData) -> PretrainingModel:
        settings = self.settings
        if self.pretrained:
            model = self._grown(self.pretrained, config, data.vocabulary)
        else:
            examples, counts, taught = data.examples, data.token_counts, None
            if self.teacher and data.vocabulary:
                taught = partial(self.teacher.vectors, data.vocabulary, counts, settings.seed)
            model = new_model(config, settings, examples, counts, data.has_pairs, taught)
        if settings.neighbour_start and config.is_native and not settings.init_checkpoint:
            model.freeze_positions()
        for head in (model.pooler, model.pair_head):
            if head and not data.has_pairs:
                head.requires_grad_(False)  # The ranks would wait for its gradients otherwise.
        return model

    def _grown(
        self, model: PretrainingModel, config: EncoderConfig, vocabulary: Vocabulary | None
    ) -> PretrainingModel:
        own = self.own_vocabulary
        pieces = former_pieces(vocabulary, own) if vocabulary and own else []
        if pieces:
            logger.info(
                "Each of the %s new tokens starts as the mean of its pieces.", f"{len(pieces):,}"
            )
        if config.max_length > model.config.max_length:
            message = "The model's %d position embeddings are repeated to make %d."
            logger.info(message, model.config.max_length, config.max_length)
        if not pieces and config == model.config:
            return model
        return resized(model, config, len(own or ()), pieces)


def new_model(
    config: EncoderConfig,
    settings: TrainSettings,
    examples: FixedExamples,
    token_counts: NDArray[np.int64],
    for_pairs: bool = False,
    taught: TaughtVectors | None = None,
) -> PretrainingModel:
    generator = _generator(settings)
    model = empty_model(config, pooler=True, pair_head=True) if for_pairs else empty_model(config)
    model.initialize(generator)
    aims_heads = settings.neighbour_start and config.is_native
    reserved = initialization.start_on_neighbours(model, generator) if aims_heads else 0
    if starts_matching(settings, config):
        model.aim_at_copies(generator)
    known = None
    if settings.context_start and token_counts.any():
        known = partial(context_vectors, examples, token_counts, settings.seed)
    if taught:
        known = partial(taught, known)
    if aims_heads or known:
        table = model.embeddings.words.weight.detach()
        initialization.start_embeddings(table[:, reserved:], generator, known)
    if settings.unigram_bias:
        initialization.start_at_unigram(model.head.bias, token_counts)
    return model


def _teachers_vocabulary(
    settings: TrainSettings, inputs: Inputs, size: int | None
) -> Vocabulary | None:
    """A token store keeps its own, and one is trained for a config whose `size` is too small."""
    training = inputs.training
    if training.record_paths:
        raise UserError("--teacher needs the --vocab_file that the TFRecords were made with")
    parts = training.mixture.components if training.mixture else ()
    is_prepared = training.is_prepared or any(each.prepared for each in parts)
    if is_prepared or not settings.takes_teachers_vocabulary:
        return None
    vocabulary = given_vocabulary(settings.teacher, settings)
    return None if vocabulary and size and len(vocabulary) > size else vocabulary


def starts_matching(settings: TrainSettings, config: EncoderConfig) -> bool:
    """It changes the kinds of attention, so a shape that was asked for exactly has it on demand."""
    is_exact = settings.bert_config_file or config.is_published
    is_wanted = _may_match(settings) and bool(settings.matching_start or not is_exact)
    return is_wanted and config.can_start_matching


def _may_match(settings: TrainSettings) -> bool:
    """The neighbour start gives the matching heads their biases and their values."""
    is_new = settings.neighbour_start and not settings.init_checkpoint
    return is_new and settings.matching_start is not False


def _check_matching(settings: TrainSettings, config: EncoderConfig) -> None:
    for flag in ("matching_start", "matching_loss_weight"):
        if getattr(settings, flag) and not config.can_start_matching:
            shape = "three layers or more, and at least four heads of 16 dimensions or more"
            raise UserError(f"--{flag} needs a ModernBERT with {shape}")
    if settings.matching_start and not settings.neighbour_start:
        raise UserError("--matching_start needs --neighbour_start")


def _architecture(settings: TrainSettings, has_pairs: bool) -> str:
    """A ModernBERT learns sooner, but `--model_size` alone names a standard BERT."""
    is_bert = settings.model_size or has_pairs or settings.use_tpu or settings.recipe != "fast"
    return settings.architecture or settings.family_of_size or ("bert" if is_bert else "modernbert")


def _generator(settings: TrainSettings) -> torch.Generator:
    return torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
