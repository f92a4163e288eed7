"""The examples that a run trains and evaluates on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.batching.examples import (
    EVALUATION_MASKS,
    FixedExamples,
    TextExamples,
    evaluation_examples,
)
from forerun.data.batching.held_out import HELD_OUT_VERSION, hold_out
from forerun.data.batching.masking import Masker
from forerun.data.batching.mixing import MixedExamples, joined
from forerun.data.batching.pairs import evaluation_pairs, text_examples
from forerun.data.batching.spans import Selection, held_out_tokens
from forerun.data.batching.tfrecords import RecordExamples
from forerun.data.corpus.build import source_digests
from forerun.data.corpus.prepare import (
    check_vocabulary_fit,
    log_contents,
    prepare_store,
    require_vocabulary,
)
from forerun.data.corpus.store import TOKENIZER, TokenStore
from forerun.data.corpus.vocabulary import Vocabulary, load_saved_vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.files.errors import UserError
from forerun.models.config import EncoderConfig
from forerun.settings.commands import TrainSettings
from forerun.tasks.mlm.evaluation import Evaluation
from forerun.tasks.mlm.inputs import Input, Inputs

logger = logging.getLogger(__name__)

_MAX_USEFUL_PASSES = 40


class InputShare(NamedTuple):
    name: str
    share: float
    """The share of the training tokens that this input supplies."""
    tokens: int
    """The size of its text, without what is held out."""
    repeats: float
    """How often an epoch of the mixture goes through it."""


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
    """The first token store, unless the examples are TFRecords."""
    inputs: Sequence[InputShare] = ()
    """The inputs of a mixture."""


class _Corpus(NamedTuple):
    """Some token stores, split into what is trained on and what is held out."""

    examples: FixedExamples
    token_counts: NDArray[np.int64]
    evaluation: Evaluation | None


def load_training_data(
    inputs: Inputs,
    requested: Vocabulary | TrainedVocabulary,
    settings: TrainSettings,
    recorded: Mapping[str, Any] | None = None,
) -> TrainingData:
    """`recorded` is the `data` of the manifest that this run goes on from, if any."""
    if inputs.training.record_paths:
        return _from_records(
            inputs, requested if isinstance(requested, Vocabulary) else None, settings
        )
    mixture = inputs.training.mixture
    weights = mixture.weights if mixture else []
    if weights and settings.efficiency.selects_examples:
        raise UserError(
            "--input_weights cannot go with curriculum learning or dynamic batching, which "
            "choose the examples themselves"
        )
    groups = _training_stores(inputs.training, requested, settings)
    first, holds_out = groups[0][0], bool(weights) or not inputs.evaluation
    identity = _identity(groups, weights, holds_out, recorded or {})
    masker, indices = Masker(first.vocabulary, settings), count()
    names = [each.name for each in mixture.components] if mixture and weights else [""]
    corpora = {}
    for name, stores in zip(names, groups, strict=True):
        parts = [text_examples(store, masker, settings, next(indices)) for store in stores]
        corpora[name] = _split(name, stores, parts, _held_out(stores, identity), settings)

    shares: Sequence[InputShare] = ()
    if weights:
        (examples, counts, evaluation), shares = _mix(corpora, weights)
    else:
        examples, counts, evaluation = corpora[""]
    if inputs.evaluation:
        given = load_evaluation(inputs.evaluation, first.vocabulary, settings, settings.has_pairs)
        evaluation = replace(given, by_input=evaluation.by_input) if evaluation else given
    return TrainingData(
        first.vocabulary, examples, settings.has_pairs, evaluation, counts, identity, first, shares
    )


def load_evaluation(
    source: Input, vocabulary: Vocabulary | None, settings: TrainSettings, with_pairs: bool
) -> Evaluation:
    if source.record_paths:
        examples = RecordExamples(source.records, settings.seed)
        pairs = examples if with_pairs and source.records.summary.layout.has_pairs else None
        return Evaluation(examples, pairs, settings.eval_batch_size, settings.max_eval_steps)
    if source.is_prepared:
        stores = [TokenStore(source.folder)]
    elif vocabulary is None:
        raise UserError("text needs a vocabulary; give --vocab_file", source.paths[0])
    elif source.mixture:
        (stores,), _ = source.mixture.prepare(vocabulary, settings, "Evaluation text")
    else:
        stores = [_tokenize(source, vocabulary, settings, "Evaluation text")]
    return _text_evaluation([(store, None) for store in stores], settings, with_pairs)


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


def _training_stores(
    source: Input, requested: Vocabulary | TrainedVocabulary, settings: TrainSettings
) -> list[list[TokenStore]]:
    """Return the stores of each weighted input. Without weights there is one list of them."""
    if source.mixture:
        return source.mixture.prepare(requested, settings, "Corpus")[0]
    if source.sources:
        requested = _reuse_vocabulary(source, requested, settings)
        return [[_tokenize(source, requested, settings, "Corpus")]]
    store = TokenStore(source.folder)
    require_vocabulary(store, requested, settings)
    check_vocabulary_fit(store)
    _log_and_check(store, "Corpus", source.folder)
    return [[store]]


def _identity(
    groups: Sequence[Sequence[TokenStore]],
    weights: Sequence[float],
    holds_out: bool,
    recorded: Mapping[str, Any],
) -> dict[str, Any]:
    """A run that records no `held_out_version` keeps its split, and so does a branch on its text,
    which would otherwise be scored on text that it has been trained on."""
    digests = [[store.digest for store in stores] for stores in groups]
    is_one_store = not weights and len(groups[0]) == 1
    digest = digests[0][0] if is_one_store else xxhash.xxh3_128_hexdigest(repr(digests).encode())
    identity: dict[str, Any] = {"store": digest, "holds_out": holds_out}
    is_same_split = all(recorded.get(key) == value for key, value in identity.items())
    if holds_out and ("held_out_version" in recorded or not is_same_split):
        identity["held_out_version"] = HELD_OUT_VERSION
    return identity | ({"weights": list(weights)} if weights else {})


def _held_out(stores: Sequence[TokenStore], identity: Mapping[str, Any]) -> list[Selection | None]:
    if not identity["holds_out"]:
        return [None] * len(stores)
    return hold_out(stores) if "held_out_version" in identity else [held_out_tokens(stores[0])[0]]


def _split(
    name: str,
    stores: Sequence[TokenStore],
    parts: Sequence[TextExamples],
    held_out: Sequence[Selection | None],
    settings: TrainSettings,
) -> _Corpus:
    counts, evaluated = np.zeros(len(stores[0].token_counts), np.int64), []
    for store, part, held in zip(stores, parts, held_out, strict=True):
        counts += store.token_counts
        if held is not None:
            part.leave_out(held)
            counts -= np.bincount(store.tokens[held[np.arange(len(held))]], minlength=len(counts))
            evaluated.append((store, held))
    evaluation, examples = None, joined(parts)
    if evaluated:
        _log_held_out(name, evaluated)
        evaluation = _text_evaluation(evaluated, settings, settings.has_pairs)
    if not examples.count(0):
        what = f"the input {name}" if name else "the corpus"
        raise UserError(f"{what} is too small to train on and hold some out; give more text")
    return _Corpus(examples, counts, evaluation)


def _mix(
    corpora: Mapping[str, _Corpus], weights: Sequence[float]
) -> tuple[_Corpus, list[InputShare]]:
    shares = [weight / sum(weights) for weight in weights]
    examples = MixedExamples([corpus.examples for corpus in corpora.values()], shares)
    inputs, counts = [], []
    for (name, corpus), share, repeats in zip(
        corpora.items(), shares, examples.repeats, strict=True
    ):
        inputs.append(InputShare(name, share, int(corpus.token_counts.sum()), repeats))
        counts.append(np.ceil(corpus.token_counts * repeats).astype(np.int64))
    by_input = {name: each.evaluation for name, each in corpora.items() if each.evaluation}
    # The passages that a report shows come from the examples of the largest share.
    largest = by_input[max(inputs, key=lambda each: each.share).name]
    evaluation = replace(largest, by_input=by_input, shares=dict(zip(corpora, shares, strict=True)))
    return _Corpus(examples, np.sum(counts, axis=0), evaluation), inputs


def _text_evaluation(
    texts: Sequence[tuple[TokenStore, Selection | None]], settings: TrainSettings, with_pairs: bool
) -> Evaluation:
    """Evaluate on the selected tokens of each store, or on all of them."""
    length, random_next = settings.max_seq_length, settings.random_next_sentence
    masked, paired = [], []
    for store, held_out in texts:
        spans = evaluation_examples(store, length)
        pairs = evaluation_pairs(store, length, random_next=random_next) if with_pairs else None
        if held_out is not None:
            for examples in filter(None, (spans, pairs)):
                examples.keep(held_out)
        masked.append(spans)
        if pairs and pairs.count(0):  # Counting also detects a lone document before training does.
            paired.append(pairs)
    limits = settings.eval_batch_size, settings.max_eval_steps
    return Evaluation(joined(masked), joined(paired) if paired else None, *limits)


def _reuse_vocabulary(
    source: Input, requested: Vocabulary | TrainedVocabulary, settings: TrainSettings
) -> Vocabulary | TrainedVocabulary:
    """A run that asks for no vocabulary takes that of a `--data_dir` made from the same text."""
    flags = {"vocab_size", "do_lower_case", "strip_accents", "tokenizer_type", "add_tokens"}
    is_asked_for = isinstance(requested, Vocabulary) and not settings.takes_teachers_vocabulary
    if is_asked_for or flags & settings.given.keys() or not settings.data_dir:
        return requested
    is_same_text = list(source_digests(source.folder).values()) == list(source.digests().values())
    return load_saved_vocabulary(source.folder / TOKENIZER) if is_same_text else requested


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


def _log_held_out(name: str, held_out: Sequence[tuple[TokenStore, Selection]]) -> None:
    tokens, documents, whole = 0, 0, 0
    for store, held in held_out:
        starts = store.document_starts
        tokens, documents = tokens + len(held), documents + len(held.starts)
        whole += int((starts[np.searchsorted(starts, held.starts)] == held.starts).sum())
    places = [f"{whole:,} of the documents"] if whole else []
    places += [f"the ends of {documents - whole:,} too large to spare"] if documents > whole else []
    origin = f" of {name}" if name else ""
    logger.info(f"Held out{origin} to evaluate on: {tokens:,} tokens, in {' and '.join(places)}.")
    if not (whole or name):
        logger.warning(
            "no document is small enough to hold out; --eval_files gives a more reliable score"
        )


def log_shares(
    data: TrainingData, settings: TrainSettings, sequences: int, *, counts_examples: bool
) -> None:
    """Say how often a run of so many sequences goes through each input of a mixture."""
    if not isinstance(data.examples, MixedExamples):
        return
    length = None if counts_examples else settings.max_seq_length
    epochs = data.examples.epochs_in(sequences, length)
    for each in data.inputs:
        passes = each.repeats * epochs * (settings.dupe_factor or 1)
        logger.info(
            f"Input {each.name} supplies {each.share:.1%} of the tokens. It has {each.tokens:,}, "
            f"and this run goes through them about {passes:,.{2 if passes < 10 else 0}f} times."
        )
        if passes > _MAX_USEFUL_PASSES and each.repeats > 1:
            logger.warning("the model may memorize %s; a lower weight repeats it less", each.name)
