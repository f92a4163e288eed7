"""The examples that a run trains and evaluates on."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.batching.examples import EVALUATION_MASKS, FixedExamples, evaluation_examples
from forerun.data.batching.masking import Masker
from forerun.data.batching.pairs import evaluation_pairs, text_examples
from forerun.data.batching.spans import Selection, held_out_tokens
from forerun.data.batching.tfrecords import RecordExamples
from forerun.data.corpus.build import TrainedVocabulary, source_digests
from forerun.data.corpus.prepare import check_vocabulary_fit, log_contents, prepare_store
from forerun.data.corpus.store import TOKENIZER, TokenStore
from forerun.data.corpus.vocabulary import Vocabulary, load_vocabulary
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.evaluation import Evaluation
from forerun.tasks.mlm.inputs import Input, Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    vocabulary: Vocabulary | None
    examples: FixedExamples
    has_pairs: bool
    evaluation: Evaluation | None
    token_counts: NDArray[np.int64]  # [vocabulary]
    identity: dict[str, Any]
    """A fingerprint of the examples' text, which a resumed run must match."""
    store: TokenStore | None = None


def load_training_data(
    inputs: Inputs, requested: Vocabulary | TrainedVocabulary, settings: TrainSettings
) -> TrainingData:
    if inputs.training.record_paths:
        return _from_records(
            inputs, requested if isinstance(requested, Vocabulary) else None, settings
        )
    if inputs.training.sources:
        requested = _reuse_vocabulary(inputs.training, requested, settings)
        store = _tokenize(inputs.training, requested, settings, "Corpus")
    else:
        store = _prepared_store(inputs.training.folder, requested, settings)
    examples = text_examples(store, Masker(store.vocabulary, settings), settings)
    counts = np.array(store.token_counts)
    if inputs.evaluation:
        evaluation = load_evaluation(
            inputs.evaluation, store.vocabulary, settings, settings.has_pairs
        )
    else:
        held_out = _hold_out(store)
        examples.leave_out(held_out)
        evaluation = _text_evaluation(store, settings, settings.has_pairs, held_out)
        counts -= np.bincount(
            store.tokens[held_out[np.arange(len(held_out))]], minlength=len(counts)
        )
    if not examples.count(0):
        raise UserError("the corpus is too small to train on and hold some out; give more text")
    identity = {"store": store.digest, "holds_out": not inputs.evaluation}
    return TrainingData(
        store.vocabulary, examples, settings.has_pairs, evaluation, counts, identity, store
    )


def load_evaluation(
    source: Input, vocabulary: Vocabulary | None, settings: TrainSettings, with_pairs: bool
) -> Evaluation:
    if source.record_paths:
        examples = RecordExamples(source.records, settings.seed)
        pairs = examples if with_pairs and source.records.summary.layout.has_pairs else None
        return Evaluation(examples, pairs, settings.eval_batch_size, settings.max_eval_steps)
    if source.is_prepared:
        return _text_evaluation(TokenStore(source.folder), settings, with_pairs)
    if vocabulary is None:
        raise UserError("text needs a vocabulary; give --vocab_file", source.paths[0])
    store = _tokenize(source, vocabulary, settings, "Evaluation text")
    return _text_evaluation(store, settings, with_pairs)


def check_records_fit(source: Input, config: EncoderConfig) -> None:
    if not source.record_paths:
        return
    summary = source.records.summary
    last_position = summary.layout.sequence_length - 1 + config.first_position
    for what, largest, key in (
        ("token id", summary.largest_token_id, "vocab_size"),
        ("segment id", summary.largest_segment_id, "type_vocab_size"),
        ("position", last_position, "max_position_embeddings"),
    ):
        if largest >= (size := getattr(config, key)):
            cause = f"these records have {what} {largest}, but the model's {key} is {size}"
            raise UserError(cause, source.name)


def prediction_slots(inputs: Inputs, settings: TrainSettings) -> int:
    """Return the largest number of masked positions that any example can have."""
    evaluated = max(1, round(settings.max_seq_length * EVALUATION_MASKS.masked_lm_prob))
    from_text = max(settings.prediction_slots(settings.max_seq_length), evaluated)
    return max(
        source.records.summary.layout.prediction_slots if source.record_paths else from_text
        for source in (inputs.training, inputs.evaluation)
        if source.paths or not inputs.training.record_paths
    )


def _from_records(
    inputs: Inputs, vocabulary: Vocabulary | None, settings: TrainSettings
) -> TrainingData:
    records = inputs.training.records
    summary, has_pairs = records.summary, records.summary.layout.has_pairs
    logger.info(
        "TFRecords: %s examples of length %d, %s pairs.",
        f"{len(records):,}",
        summary.layout.sequence_length,
        "with" if has_pairs else "without",
    )
    counts = summary.token_counts.copy()
    if vocabulary is not None:
        if len(counts) > len(vocabulary):
            cause = f"these records have token id {len(counts) - 1}, past the vocabulary's end"
            raise UserError(cause, inputs.training.name)
        counts[vocabulary.is_special[: len(counts)]] = 0
    evaluation = None
    if inputs.evaluation:
        evaluation = load_evaluation(inputs.evaluation, vocabulary, settings, has_pairs)
    elif settings.early_stop or settings.given.get("do_eval"):
        raise UserError("there is nothing to evaluate on; give --eval_tfrecord_dir or --eval_files")
    digest = xxhash.xxh3_128_hexdigest("".join(file.digest for file in summary.files).encode())
    examples = RecordExamples(records, settings.seed)
    identity = {"store": digest, "holds_out": False}
    return TrainingData(vocabulary, examples, has_pairs, evaluation, counts, identity)


def _text_evaluation(
    store: TokenStore, settings: TrainSettings, with_pairs: bool, held_out: Selection | None = None
) -> Evaluation:
    length, random_next = settings.max_seq_length, settings.random_next_sentence
    masked = evaluation_examples(store, length)
    pairs = evaluation_pairs(store, length, random_next=random_next) if with_pairs else None
    if held_out is not None:
        for examples in filter(None, (masked, pairs)):
            examples.keep(held_out)
    if pairs and not pairs.count(0):  # Counting also detects a lone document before training does.
        pairs = None
    return Evaluation(masked, pairs, settings.eval_batch_size, settings.max_eval_steps)


def _reuse_vocabulary(
    source: Input, requested: Vocabulary | TrainedVocabulary, settings: TrainSettings
) -> Vocabulary | TrainedVocabulary:
    """A run that asks for no vocabulary takes that of a `--data_dir` made from the same text."""
    asks = (
        isinstance(requested, Vocabulary) or {"vocab_size", "do_lower_case"} & settings.given.keys()
    )
    if asks or not settings.data_dir:
        return requested
    is_same_text = list(source_digests(source.folder).values()) == list(source.digests().values())
    return load_vocabulary(source.folder / TOKENIZER) if is_same_text else requested


def _tokenize(
    source: Input, vocabulary: Vocabulary | TrainedVocabulary, settings: TrainSettings, title: str
) -> TokenStore:
    store, _ = prepare_store(source.folder, source.sources, vocabulary, settings)
    _log_and_check(store, title, source.paths[0])
    return store


def _log_and_check(store: TokenStore, title: str, path: Path) -> None:
    log_contents(title, store)
    if store.manifest["unknown_tokens"] == store.manifest["tokens"]:
        raise UserError("every token is [UNK]: the vocabulary does not fit this text", path)


def _prepared_store(
    folder: Path, requested: Vocabulary | TrainedVocabulary, settings: TrainSettings
) -> TokenStore:
    store = TokenStore(folder)
    stored = store.vocabulary
    if isinstance(requested, Vocabulary):
        fits = stored.tokens == requested.tokens and stored.lower_case == requested.lower_case
    else:
        fits = len(stored) <= (settings.vocab_size or len(stored))
        fits = fits and settings.do_lower_case in (None, stored.lower_case)
    if not fits:
        cause = (
            "was prepared with another vocabulary or letter case than this run's; "
            "give --input_files to prepare it again"
        )
        raise UserError(cause, folder)
    if len(stored) < (settings.vocab_size or 0):  # A small corpus may fill fewer entries.
        message = "--vocab_size %d has no effect: %s was prepared with %d entries"
        logger.warning(message, settings.vocab_size, folder, len(stored))
    check_vocabulary_fit(store)
    _log_and_check(store, "Corpus", folder)
    return store


def _hold_out(store: TokenStore) -> Selection:
    held_out, whole_documents = held_out_tokens(store)
    tokens = f"{len(held_out):,}"
    if whole_documents:
        logger.info(
            "Held out to evaluate on: %s tokens, in %d of the documents.",
            tokens,
            len(held_out.starts),
        )
    else:
        logger.warning(
            "no document is small enough to hold out, so the last %s tokens are; "
            "--eval_files gives a more reliable score",
            tokens,
        )
    return held_out
