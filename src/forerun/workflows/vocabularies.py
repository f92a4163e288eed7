"""The vocabulary that the settings name, or ask to have trained."""

from pathlib import Path

from forerun.corpus.build import TrainedVocabulary
from forerun.corpus.vocabulary import Vocabulary, load_vocabulary, vocabulary_of_model
from forerun.files.errors import UserError
from forerun.files.hub import TOKENIZER_FILES, ModelFiles
from forerun.settings.corpus import CorpusSettings


def given_vocabulary(settings: CorpusSettings) -> Vocabulary | None:
    lower_case, model = settings.do_lower_case, settings.init_checkpoint
    if settings.vocab_file is None:
        return vocabulary_of_model(model, lower_case) if model else None
    vocabulary = load_vocabulary(settings.vocab_file, lower_case)
    if model:
        check_same_ids(vocabulary, settings.vocab_file, model)
    return vocabulary


def vocabulary_to_train(settings: CorpusSettings, size: int | None = None) -> TrainedVocabulary:
    return TrainedVocabulary(settings.vocab_size or size, settings.do_lower_case is not False)


def check_same_ids(vocabulary: Vocabulary, name: str | Path, model: str) -> None:
    """People rename a model's unused entries, so a few differences are no mistake."""
    if ModelFiles(model).find(*TOKENIZER_FILES) and (found := vocabulary_of_model(model)):
        own = found.tokens
        differing = sum(a != b for a, b in zip(vocabulary.tokens, own, strict=False))
        if differing > min(len(own), len(vocabulary)) / 10:
            cause = f"is not the vocabulary of {model}: {differing:,} ids stand for other tokens"
            raise UserError(cause, name)
