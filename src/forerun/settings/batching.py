"""Settings for examples, masks and batches."""

from dataclasses import dataclass
from pathlib import Path

from forerun.files.errors import UserError
from forerun.settings.base import Settings, runtime_setting, setting

MAX_SEQ_LENGTH = 1 << 16


@dataclass(frozen=True, kw_only=True)
class ExampleSettings(Settings):
    """Examples."""

    sentence_order_prediction: bool = setting(False, "use pairs, of which half are swapped")
    random_next_sentence: bool = setting(
        False, "use pairs, of which half are from two documents; wins over the flag above"
    )
    short_seq_prob: float = setting(
        0.1, "the chance that a document's pairs are short in a pass", at_least=0, at_most=1
    )
    dupe_factor: int | None = setting(
        None,
        "make an epoch of this many fixed passes over the text; by default it is one new pass",
        at_least=1,
        at_most=100_000,
    )
    random_queue_size: int = setting(
        -1, "documents that are shuffled and paired among themselves; -1 for all", at_least=-1
    )

    @property
    def has_pairs(self) -> bool:
        return self.sentence_order_prediction or self.random_next_sentence

    def validate(self) -> None:
        super().validate()
        if self.random_queue_size == 0:
            raise UserError("--random_queue_size: must be -1 or at least 1, not 0")


@dataclass(frozen=True, kw_only=True)
class MaskSettings(Settings):
    """Masks in training."""

    masked_lm_prob: float = setting(0.3, "the share of tokens to predict", above=0, at_most=1)
    max_predictions_per_seq: int | None = setting(
        None, "a cap on the predictions in one example", at_least=1
    )
    do_whole_word_mask: bool = setting(False, "mask all the pieces of a word together")
    do_whole_word_mask_cn: bool = setting(False, "mask whole words, as jieba cuts Chinese text")
    stop_words_file: Path | None = setting(
        None,
        "words that are never masked, one per line",
        resume="content",
        inherit="path",
        per_node=True,
    )
    do_permutation: bool = setting(False, "also shuffle as many more tokens, and predict them")
    ngram: int = setting(1, "the longest masked span, in tokens or words", at_least=1, at_most=64)
    favor_shorter_ngram: bool = setting(
        True, "draw a span of n with weight 1/n; false reverses the weights"
    )

    def prediction_slots(self, length: int) -> int:
        """How many predictions an example has room for."""
        slots = self.max_predictions_per_seq or max(1, round(length * self.masked_lm_prob))
        return 2 * slots if self.do_permutation else slots


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    """Batches."""

    max_seq_length: int = setting(
        128, "the longest example, with its special tokens", at_least=5, at_most=MAX_SEQ_LENGTH
    )
    global_batch_size: int | None = setting(
        None,
        "a step's tokens, in sequences of max_seq_length; by default it grows with the run. "
        "With TFRecords or a classic recipe, a step's examples",
        at_least=1,
        at_most=1 << 20,
        one_of="batch_size",
    )
    train_batch_size: int | None = setting(
        None,
        "or so many examples a step, however long they are: for each of --device_ids, or in all "
        "on a TPU and in the google and albert recipes",
        at_least=1,
        at_most=1 << 20,
        one_of="batch_size",
    )
    micro_batch_size: int | None = setting(
        None,
        "sequences in one forward pass; by default as many as fit in memory",
        at_least=1,
        resume="warn",
    )
    gradient_accumulation_steps: int | None = runtime_setting(
        None,
        "micro-batches in a step, on each rank; with either size, it gives the other",
        at_least=1,
        at_most=1 << 20,
    )
    prefetch: int = setting(
        2, "batches made ahead of the step", at_least=0, at_most=1024, resume="free"
    )

    @property
    def batch_size_is_a_product(self) -> bool:
        """Whether micro-batches and accumulation give it, in place of a default."""
        is_set = self.global_batch_size or self.given.get("train_batch_size")
        return bool(self.micro_batch_size and self.gradient_accumulation_steps and not is_set)

    def validate(self) -> None:
        super().validate()
        sizes = {self.global_batch_size, self.train_batch_size}
        if None not in sizes and len(sizes) > 1:
            raise UserError("--global_batch_size and --train_batch_size disagree; give one")


_OWN_SIZES = "the batch size", "--micro_batch_size", "--gradient_accumulation_steps"
_DEEPSPEED_SIZES = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


def complete_batch_sizes(
    batch: int | None,
    micro_batch: int | None,
    accumulation: int | None,
    ranks: int,
    config: Path | None = None,
) -> tuple[int | None, int | None]:
    """Solve batch = micro-batch × accumulation × ranks for the first two, as far as possible."""
    if accumulation and micro_batch:
        if batch not in (None, product := micro_batch * accumulation * ranks):
            whole, part, steps = _DEEPSPEED_SIZES if config else _OWN_SIZES
            raise UserError(
                f"{whole} is {batch}, but {part} × {steps} × ranks is "
                f"{micro_batch} × {accumulation} × {ranks}; leave one of the three out",
                config,
            )
        return product, micro_batch
    if accumulation and batch:
        return batch, -(-batch // (accumulation * ranks))
    return batch, micro_batch
