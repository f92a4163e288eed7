"""The files of fine-tuning and of `predict`: sentences, tagged words, and questions."""

from forerun.data.labelled.sentences import Labelled, read_labelled

__all__ = ["Labelled", "read_labelled"]
