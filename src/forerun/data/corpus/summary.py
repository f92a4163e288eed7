"""What a token store holds, and whether its vocabulary suits its text."""

import logging
from typing import Any

from forerun.data.corpus.blocks import FORMAT_NAMES
from forerun.data.corpus.store import TokenStore
from forerun.data.corpus.vocabulary import UNK, has_capitals

logger = logging.getLogger(__name__)

_WORRYING_UNKNOWN_SHARE = 0.01


def summarize(store: TokenStore) -> dict[str, Any]:
    manifest = store.manifest
    return {
        "data_dir": str(store.folder),
        **{key: manifest[key] for key in ("documents", "sentences", "tokens", "duplicates")},
        "unk_share": manifest["unknown_tokens"] / manifest["tokens"],
        "vocab_size": manifest["vocab_size"],
        "do_lower_case": store.vocabulary.lower_case,
        "formats": manifest["formats"],
    }


def describe(summary: dict[str, Any]) -> str:
    formats = ", ".join(
        f"{count:,} {'file' if count == 1 else 'files'} of {FORMAT_NAMES[kind]}"
        for kind, count in summary["formats"].items()
    )
    case = "lower-cased" if summary["do_lower_case"] else "cased"
    return (
        f"{summary['documents']:,} documents and {summary['tokens']:,} tokens from {formats}; "
        f"{summary['duplicates']:,} duplicates dropped; {summary['unk_share']:.3%} {UNK} "
        f"with {summary['vocab_size']:,} {case} word pieces."
    )


def warn_of_misfit(store: TokenStore) -> None:
    vocabulary = store.vocabulary
    share = store.manifest["unknown_tokens"] / store.manifest["tokens"]
    if share > _WORRYING_UNKNOWN_SHARE:
        logger.warning(
            "%.1f%% of the tokens in %s are %s: the vocabulary does not fit this text",
            *(100 * share, store.folder, UNK),
        )
    cased = has_capitals(vocabulary.tokens)
    if vocabulary.lower_case and cased:
        logger.warning(
            "the vocabulary is cased, but the text is lower-cased, so its entries with capitals "
            "go unused; set --do_lower_case false"
        )
    elif not vocabulary.lower_case and not cased and store.manifest["unknown_tokens"]:
        logger.warning(
            "the vocabulary is all in lower case, but the text is not lower-cased, so words with "
            "capitals become %s; set --do_lower_case true",
            UNK,
        )
