"""Where a run's weights and vocabulary come from: scratch, a public model or a checkpoint."""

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
from forerun.data.corpus.build import TrainedVocabulary
from forerun.data.corpus.prepare import given_vocabulary, vocabulary_to_train
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.models import initialization
from forerun.models.architectures import unset_encoder
from forerun.models.bert import Bert
from forerun.models.config import BertConfig, ModernBertConfig, config_class
from forerun.models.config_file import read_bert_config
from forerun.models.encoder import Encoder
from forerun.models.neighbour_start import start_on_neighbours
from forerun.models.pretrained import Pretrained, check_fit
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData, check_records_fit
from forerun.tasks.mlm.inputs import Inputs


@dataclass(frozen=True)
class StartingPoint:
    """All that can be checked before the corpus is read is checked when this is made."""

    settings: TrainSettings
    vocabulary: Vocabulary | TrainedVocabulary
    config: BertConfig | None
    config_path: Path | None
    pretrained: Encoder | None

    @classmethod
    def find(cls, settings: TrainSettings, checkpoint: Path | None, inputs: Inputs) -> Self:
        source = config = model = None
        if checkpoint:
            source = Pretrained(checkpoint)
        elif settings.init_checkpoint:
            source = Pretrained(settings.init_checkpoint, settings.bert_config_file)
        vocabulary = (source.vocabulary() if source and checkpoint else None) or given_vocabulary(
            settings.replace(init_checkpoint=None) if checkpoint else settings
        )
        records = inputs.training.records if inputs.training.record_paths else None
        if source and not (vocabulary or records):
            raise UserError("has no vocabulary beside it; give --vocab_file", source.files.name)
        has_pairs = records.summary.layout.has_pairs if records else settings.has_pairs

        path = source.config_path if source else settings.bert_config_file
        if path:
            config = source.config if source else read_bert_config(path)
            config = config if settings.dropout is None else config.with_dropout(settings.dropout)
            check_records_fit(inputs.training, config)
            check_fit(config, vocabulary, settings.max_seq_length, path)
            if settings.architecture not in (None, config.model_type):
                cause = f"describes a {config.model_type}, but --architecture is another"
                raise UserError(cause, path)
            if has_pairs and config.type_vocab_size < 2:
                raise UserError("type_vocab_size must be 2 or more to train on pairs", path)
        kind = config.model_type if config else _architecture(settings, has_pairs)
        if has_pairs and kind != "bert":
            raise UserError(
                f"a {kind} has no head for pairs of sentences; train on text without them"
            )
        if settings.use_tpu and kind == "modernbert":
            raise UserError("--use_tpu cannot train a modernbert")
        if source:
            model = source.load(config, new_heads=_generator(settings), for_pairs=has_pairs)
        wanted = vocabulary or vocabulary_to_train(settings, config.vocab_size if config else None)
        return cls(settings, wanted, config, path, model)

    def final_config(self, data: TrainingData, size: str) -> BertConfig:
        settings, config = self.settings, self.config
        if config is None:
            shape = size, len(data.vocabulary or data.token_counts), settings.max_seq_length
            config = config_class(_architecture(settings, data.has_pairs)).of_size(*shape)
            config = config.with_dropout(settings.dropout or 0.0)
        check_fit(config, data.vocabulary, settings.max_seq_length, self.config_path)
        if (
            isinstance(config, ModernBertConfig)
            and settings.neighbour_start
            and not self.pretrained
        ):
            return replace(config, attention_bias=True)  # they carry the neighbour start
        return config

    def model(self, config: BertConfig, data: TrainingData) -> Encoder:
        settings = self.settings
        model = self.pretrained or new_model(
            config, settings, data.examples, data.token_counts, data.has_pairs
        )
        if isinstance(model, Bert) and settings.neighbour_start and not settings.init_checkpoint:
            model.embeddings.positions.requires_grad_(False)
        for head in (model.pooler, model.pair_head):
            if head and not data.has_pairs:
                head.requires_grad_(False)  # or the ranks would wait for its gradients
        return model


def new_model(
    config: BertConfig,
    settings: TrainSettings,
    examples: FixedExamples,
    token_counts: NDArray[np.int64],
    for_pairs: bool = False,
) -> Encoder:
    generator = _generator(settings)
    model = unset_encoder(config, pooler=for_pairs, pair_head=for_pairs)
    initialization.initialize(model, generator)
    reserved = start_on_neighbours(model, generator) if settings.neighbour_start else 0
    known = None
    if settings.context_start and token_counts.any():
        known = partial(context_vectors, examples, token_counts, settings.seed)
    if settings.neighbour_start or known:
        words = model.embeddings.words.weight.detach()
        initialization.start_words(words[:, reserved:], generator, known)
    if settings.unigram_bias:
        initialization.start_at_unigram(model, token_counts)
    return model


def _architecture(settings: TrainSettings, has_pairs: bool) -> str:
    """A ModernBERT learns sooner, but `--model_size` alone names a standard BERT."""
    is_bert = settings.model_size or has_pairs or settings.use_tpu or settings.recipe != "fast"
    return settings.architecture or ("bert" if is_bert else "modernbert")


def _generator(settings: TrainSettings) -> torch.Generator:
    return torch.Generator().manual_seed(int(make_key(settings.seed, Purpose.WEIGHTS)))
