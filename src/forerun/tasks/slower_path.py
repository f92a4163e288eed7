"""What a run must do without when its encoder is transformers' own module."""

import logging

from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.models.wrapped.config import WrappedConfig
from forerun.settings.commands import TrainSettings
from forerun.settings.finetune import FinetuneSettings

logger = logging.getLogger(__name__)


def announce_slower_path(config: EncoderConfig, settings: TrainSettings | FinetuneSettings) -> None:
    """Say which options this family lacks, and refuse the run if it asks for one."""
    if not isinstance(config, WrappedConfig):
        return
    asked = {"--compile": bool(settings.compile), "--trace": bool(settings.trace)}
    if not config.anatomy.can_recompute:
        asked["--gradient_checkpointing"] = settings.gradient_checkpointing
    if isinstance(settings, TrainSettings):
        asked |= {
            "--use_tpu": settings.use_tpu,
            "--add_tokens": bool(settings.add_tokens),
            "--neighbour_start": bool(settings.given.get("neighbour_start")),
            "token dropping": bool(settings.efficiency.token_dropping),
        }
    runs = f"A model of type {config.model_type} runs as transformers' own module"
    if refused := [option for option, is_asked in asked.items() if is_asked]:
        raise UserError(f"{refused[0]} cannot be used. {runs}, which lacks it")
    logger.info(
        "%s, on padded batches. That is the slower path, and it lacks %s and FlashAttention.",
        runs,
        ", ".join(asked),
    )
    if config.anatomy.sees_padding:
        logger.warning("in this family, padding changes a text's outputs, and so does its batch")
