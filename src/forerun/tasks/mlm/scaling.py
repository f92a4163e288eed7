"""The defaults that follow from the size of a job. docs/recipe.md says what each rests on."""

import logging
import math
from dataclasses import dataclass
from typing import Self

import torch

from forerun.models.config import MODEL_SIZES, EncoderConfig
from forerun.models.registry import config_class
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.dataset import TrainingData
from forerun.training import hardware

logger = logging.getLogger(__name__)

_EPOCHS_FROM_SCRATCH, _EPOCHS_CONTINUING = 10, 3
_TOKENS_PER_PARAMETER = 40
_MAX_USEFUL_EPOCHS = 40
_NEGATIVES_PER_DIMENSION, _MIN_SAVING = 8, 0.1
_STEP_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 32768, "xla": 32768}
_MAX_STEP_TOKENS = 1 << 19
_PEAK_LEARNING_RATES = {"muon": 8e-3, "adamw": 2e-3, "lamb": 1e-2}
_TUNED_STEPS, _TUNED_STEP_TOKENS = 700, 4096


@dataclass(frozen=True)
class Scale:
    settings: TrainSettings
    device: torch.device
    flops_per_second: float
    """The estimated speed of all ranks together."""
    corpus_tokens: int

    @classmethod
    def of(
        cls, settings: TrainSettings, data: TrainingData, device: torch.device, ranks: int
    ) -> Self:
        flops_per_second = ranks * hardware.rough_flops_per_second(device)
        return cls(settings, device, flops_per_second, max(1, int(data.token_counts.sum())))

    def model_size(self) -> str:
        """Choose the size that comes nearest to 40 training tokens per parameter of its layers."""
        if self.settings.model_size:
            return self.settings.model_size
        if not self.settings.max_minutes or self.settings.recipe != "fast":
            return "tiny" if self.device.type == "cpu" else "small"

        def misfit(size: str) -> float:
            config = config_class("bert").of_size(size, vocab_size=1 << 15)
            tokens = min(self._run_tokens(config), _MAX_USEFUL_EPOCHS * self.corpus_tokens)
            parameters = config.num_hidden_layers * config.layer_parameters
            return abs(math.log(tokens / parameters / _TOKENS_PER_PARAMETER))

        return min(MODEL_SIZES, key=misfit)

    def sampled_words(self, config: EncoderConfig) -> int:
        """Return the number of negatives in the sampled softmax, or 0 for the full softmax."""
        if (requested := self.settings.sampled_words) is not None:
            return requested if requested < config.vocab_size else 0
        negatives = _NEGATIVES_PER_DIMENSION * config.hidden_size
        saves = self._flops(config, negatives) < (1 - _MIN_SAVING) * self._flops(config, 0)
        return negatives if saves and not self.settings.use_tpu else 0

    def tokens_per_second(self, config: EncoderConfig) -> float:
        return self.flops_per_second / self._flops(config, self.sampled_words(config))

    def step_tokens(self, config: EncoderConfig) -> int:
        """Return the tokens per step. For a new model this is a power of two that grows with the
        square root of the run's tokens, as the critical batch size does."""
        settings, default = self.settings, _STEP_TOKENS[self.device.type]
        if settings.init_checkpoint or settings.num_train_steps:
            return default
        tokens = 1 << round(math.log2(1 + 1.2 * math.sqrt(self._run_tokens(config))))
        return min(max(tokens, default // 2), _MAX_STEP_TOKENS)

    def warn_of_repetition(self, tokens: float) -> None:
        if (epochs := tokens / self.corpus_tokens) > _MAX_USEFUL_EPOCHS:
            logger.warning(
                "the time allows about %.0f epochs over so little text, and the model may "
                "memorize it; --early_stop keeps the best checkpoint",
                epochs,
            )

    def _run_tokens(self, config: EncoderConfig) -> float:
        settings = self.settings
        by_time = 60 * (settings.max_minutes or math.inf) * self.tokens_per_second(config)
        epochs = (epoch_limit(settings) or math.inf) * (settings.dupe_factor or 1)
        sequences = settings.global_batch_size or settings.train_batch_size
        step = sequences * settings.max_seq_length if sequences else _STEP_TOKENS[self.device.type]
        by_steps = (settings.num_train_steps or math.inf) * step
        return min(by_time, by_steps, epochs * self.corpus_tokens)

    def _flops(self, config: EncoderConfig, negatives: int) -> float:
        length, masked_share = self.settings.max_seq_length, self.settings.masked_lm_prob
        return config.training_flops_per_token(length, masked_share, negatives)


def epoch_limit(settings: TrainSettings) -> float | None:
    if settings.max_epochs or settings.num_train_steps or settings.max_minutes:
        return settings.max_epochs
    return _EPOCHS_CONTINUING if settings.init_checkpoint else _EPOCHS_FROM_SCRATCH


def peak_learning_rate(
    settings: TrainSettings, config: EncoderConfig, step_tokens: int, steps: int
) -> float:
    """Scale the learning rate that was tuned on a tiny model. Wider, deeper and longer runs need a
    lower one, and larger batches tolerate a higher one."""
    if settings.init_checkpoint:
        lr = 5e-5 * (768 / config.hidden_size) ** 0.5
    else:
        lr = _PEAK_LEARNING_RATES[settings.optimizer]
        lr *= (min(1, 128 / config.hidden_size) * min(1, 2 / config.num_hidden_layers)) ** 0.5
        lr *= (step_tokens / _TUNED_STEP_TOKENS) ** 0.2
        lr *= (_TUNED_STEPS / max(steps, _TUNED_STEPS)) ** 0.3
    return float(f"{lr:.2g}")
