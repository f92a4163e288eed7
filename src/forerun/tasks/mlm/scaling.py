"""The defaults that follow from the size of a job. docs/recipe.md says what each rests on."""

import logging
import math
from dataclasses import dataclass
from typing import Self

import torch

from forerun.models.bert.config import BertConfig
from forerun.models.config import MODEL_SIZES, EncoderConfig
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData
from forerun.training import hardware

logger = logging.getLogger(__name__)

_EPOCHS_FROM_SCRATCH, _EPOCHS_CONTINUING = 10, 3
_TOKENS_PER_WEIGHT = 40
_MOST_USEFUL_EPOCHS = 40
_WORDS_PER_DIMENSION, _LEAST_SAVING = 8, 0.1
_STEP_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 32768, "xla": 32768}
_MOST_STEP_TOKENS = 1 << 19
_PEAK_RATES = {"muon": 8e-3, "adamw": 2e-3, "lamb": 1e-2}
_TUNED_STEPS, _TUNED_STEP_TOKENS = 700, 4096


@dataclass(frozen=True)
class Scale:
    settings: TrainSettings
    device: torch.device
    flops_per_second: float
    """Of all the ranks together."""
    corpus_tokens: int

    @classmethod
    def of(
        cls, settings: TrainSettings, data: TrainingData, device: torch.device, ranks: int
    ) -> Self:
        rate = ranks * hardware.rough_flops_per_second(device)
        return cls(settings, device, rate, max(1, int(data.token_counts.sum())))

    def model_size(self) -> str:
        """The one whose layers come nearest to a weight for each 40 tokens that it would see."""
        if self.settings.model_size:
            return self.settings.model_size
        if not self.settings.max_minutes or self.settings.recipe != "fast":
            return "tiny" if self.device.type == "cpu" else "small"

        def misfit(size: str) -> float:
            config = BertConfig.of_size(size, vocab_size=1 << 15)
            tokens = min(self._run_tokens(config), _MOST_USEFUL_EPOCHS * self.corpus_tokens)
            weights = config.num_hidden_layers * config.layer_parameters
            return abs(math.log(tokens / weights / _TOKENS_PER_WEIGHT))

        return min(MODEL_SIZES, key=misfit)

    def sampled_words(self, config: EncoderConfig) -> int:
        """0 for the whole vocabulary."""
        asked, words = self.settings.sampled_words, _WORDS_PER_DIMENSION * config.hidden_size
        if asked is not None:
            return asked if asked < config.vocab_size else 0
        saves = self._flops(config, words) < (1 - _LEAST_SAVING) * self._flops(config, 0)
        return words if saves and not self.settings.use_tpu else 0

    def tokens_per_second(self, config: EncoderConfig) -> float:
        return self.flops_per_second / self._flops(config, self.sampled_words(config))

    def step_tokens(self, config: EncoderConfig) -> int:
        """A power of two that grows with the root of a new model's tokens, as the largest batch
        that wastes none does."""
        settings, usual = self.settings, _STEP_TOKENS[self.device.type]
        if settings.init_checkpoint or settings.num_train_steps:
            return usual
        tokens = 1 << round(math.log2(1 + 1.2 * math.sqrt(self._run_tokens(config))))
        return min(max(tokens, usual // 2), _MOST_STEP_TOKENS)

    def warn_of_repetition(self, tokens: float) -> None:
        if (passes := tokens / self.corpus_tokens) > _MOST_USEFUL_EPOCHS:
            logger.warning(
                "the time will do for about %.0f passes over so little text, and the model may "
                "learn it by heart; --early_stop keeps the best checkpoint",
                passes,
            )

    def _run_tokens(self, config: EncoderConfig) -> float:
        settings = self.settings
        by_time = 60 * (settings.max_minutes or math.inf) * self.tokens_per_second(config)
        passes = (epoch_limit(settings) or math.inf) * (settings.dupe_factor or 1)
        rows = settings.global_batch_size or settings.train_batch_size
        step = rows * settings.max_seq_length if rows else _STEP_TOKENS[self.device.type]
        by_steps = (settings.num_train_steps or math.inf) * step
        return min(by_time, by_steps, passes * self.corpus_tokens)

    def _flops(self, config: EncoderConfig, words: int) -> float:
        shape = self.settings.max_seq_length, self.settings.masked_lm_prob
        return config.training_flops_per_token(*shape, words)


def epoch_limit(settings: TrainSettings) -> float | None:
    if settings.max_epochs or settings.num_train_steps or settings.max_minutes:
        return settings.max_epochs
    return _EPOCHS_CONTINUING if settings.init_checkpoint else _EPOCHS_FROM_SCRATCH


def peak_learning_rate(
    settings: TrainSettings, config: EncoderConfig, step_tokens: int, steps: int
) -> float:
    """Tuned on a tiny model. Wider, deeper and longer runs need less, and larger batches bear
    more."""
    if settings.init_checkpoint:
        rate = 5e-5 * (768 / config.hidden_size) ** 0.5
    else:
        rate = _PEAK_RATES[settings.optimizer]
        rate *= (min(1, 128 / config.hidden_size) * min(1, 2 / config.num_hidden_layers)) ** 0.5
        rate *= (step_tokens / _TUNED_STEP_TOKENS) ** 0.2
        rate *= (_TUNED_STEPS / max(steps, _TUNED_STEPS)) ** 0.3
    return float(f"{rate:.2g}")
