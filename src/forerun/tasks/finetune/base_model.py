"""The model that fine-tuning starts from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from forerun.console.messages import warnings_muted
from forerun.data.corpus.prepare import given_vocabulary
from forerun.data.corpus.vocabulary import Vocabulary
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.models.config import EncoderConfig
from forerun.models.heads import PretrainingModel
from forerun.models.pretrained import Pretrained
from forerun.settings.finetune import FinetuneSettings
from forerun.tasks.finetune.trained_head import PURPOSES, TrainedHead


@dataclass(frozen=True)
class BaseModel:
    source: Pretrained
    config: EncoderConfig
    vocabulary: Vocabulary
    is_checkpoint: bool
    """Whether a run goes on from it, so that its problem, head and labels must stay as they are."""

    @classmethod
    def find(cls, settings: FinetuneSettings, checkpoint: Path | None) -> Self:
        if checkpoint:
            source = Pretrained(checkpoint)
            vocabulary = source.vocabulary()
        else:
            source = Pretrained(settings.model, settings.bert_config_file)
            vocabulary = given_vocabulary(settings.model, settings)
        if vocabulary is None:
            raise UserError("has no vocabulary beside it; give --vocab_file", settings.model)
        config = source.config.with_dropout(settings.dropout)
        return cls(source, config, vocabulary, is_checkpoint=bool(checkpoint))

    @classmethod
    def trained(cls, name: str) -> Self:
        """Open a model to predict with."""
        source = Pretrained(name)
        if not (vocabulary := source.vocabulary()):
            raise UserError("has no vocabulary beside it", name)
        return cls(source, source.config, vocabulary, is_checkpoint=False)

    @cached_property
    def head(self) -> TrainedHead | None:
        return TrainedHead.find(self.source, self.description)

    def head_for(self, architecture: str, settings: FinetuneSettings) -> TrainedHead | None:
        """Return the model's own head, if it is of this kind and fine-tuning may keep it."""
        is_wanted = self.is_checkpoint or (settings.keep_head and not settings.random_weights)
        if not (is_wanted and self.head):
            return None
        if self.head.architecture != architecture:
            self.head.warn_of_misfit(f"the file is for {PURPOSES[architecture]}")
            return None
        return self.head

    @cached_property
    def description(self) -> dict[str, Any]:
        """The content of `config.json`, which also tells of any trained head."""
        return read_json(self.source.config_path, limit=1 << 24)

    def load_encoder(self, generator: torch.Generator) -> PretrainingModel:
        with warnings_muted():  # It is normal here that some heads are dropped and others are new.
            return self.source.load(self.config, new_heads=generator, all_heads=True)
