"""Telling the user what a token store was made from, and what was left out of it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.data.corpus.blocks import FORMAT_NAMES
from forerun.data.corpus.file_kinds import SKIPPED_KINDS
from forerun.data.corpus.private_keys import PRIVATE_KEYS
from forerun.data.corpus.records import NO_TEXT
from forerun.data.corpus.store import MANIFEST, TokenStore
from forerun.files.text import warn_of_guessed_encoding

logger = logging.getLogger(__name__)

_DROPPED = {
    NO_TEXT: "records without text",
    "near_duplicates": "near-duplicates",
    PRIVATE_KEYS: "private keys cut out of the text",
}
# A damaged shard would be among these kinds, so their files are named one by one.
_SUSPECT_KINDS = ("unreadable", "binary", "table")
_MAX_FILES_NAMED = 10
_LARGEST_SHOWN = 3
_GUESSES_SHOWN = 3


def summarize_sources(*stores: TokenStore) -> dict[str, Any]:
    """A store of format version 1 recorded none of this, so for it everything is empty."""
    by_source: Counter[str] = Counter()
    by_format: Counter[str] = Counter()
    columns: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for source in (each for store in stores for each in store.manifest.get("sources", ())):
        dropped.update(source.get("dropped", {}))
        if "skipped" in source:
            skipped[source["skipped"]] += 1
        elif "format" in source:
            by_source[source["path"]] += source["tokens"]
            by_format[source["format"]] += source["tokens"]
            columns.update(source.get("columns", ()))
    return {
        "near_duplicates": dropped["near_duplicates"],
        "tokens_by_source": dict(by_source.most_common()),
        "tokens_by_format": dict(by_format.most_common()),
        "text_columns": dict(columns.most_common()),
        "dropped": dict(dropped),
        "skipped": dict(skipped.most_common()),
    }


def describe_sources(summary: Mapping[str, Any]) -> list[str]:
    """Return a line for each thing that there is to say beyond the totals."""

    def share(tokens: int) -> str:
        return f"{tokens / summary['tokens']:.1%}"

    by_source, by_format = summary["tokens_by_source"], summary["tokens_by_format"]
    largest = list(by_source.items())[: _LARGEST_SHOWN if len(by_source) > 1 else 0]
    formats = by_format.items() if len(by_format) > 1 else ()
    parts = {
        "Tokens by source": [f"{path} {tokens:,} ({share(tokens)})" for path, tokens in largest],
        "Tokens by format": [f"{FORMAT_NAMES[kind]} {share(tokens)}" for kind, tokens in formats],
        "Text column": [
            f"{name!r} in {count:,} {'file' if count == 1 else 'files'}"
            for name, count in summary["text_columns"].items()
        ],
        "Dropped": [f"{_DROPPED[why]} {count:,}" for why, count in summary["dropped"].items()],
        "Files skipped": [
            f"{SKIPPED_KINDS[kind].label} {count:,}" for kind, count in summary["skipped"].items()
        ],
    }
    if others := list(by_source.values())[_LARGEST_SHOWN:]:
        parts["Tokens by source"].append(
            f"{len(others):,} more {sum(others):,} ({share(sum(others))})"
        )
    return [f"  {title}: {'; '.join(items)}" for title, items in parts.items() if items]


def warn_of_sources(store: TokenStore) -> None:
    """These warnings come from the store's manifest, so a reused store gives them too."""
    sources = store.manifest.get("sources", ())
    if store.manifest["format_version"] == 1 and len(sources) > 1:
        logger.info(
            "%s keeps the tokens that an earlier release gave it. That release also read markup "
            "and keys; prepare a new store to leave them out.",
            store.folder,
        )
    skipped = defaultdict(list)
    for source in sources:
        if "skipped" in source:
            skipped[source["skipped"]].append(source)
    for kind, files in skipped.items():
        named = files[: _MAX_FILES_NAMED if kind in _SUSPECT_KINDS else 1]
        for source in named:
            more = len(files) - len(named) if source is named[-1] else 0
            logger.warning(
                "%s%s", _skipping(source), f" (and {more:,} more like it)" if more else ""
            )
    _warn_of_guessed_encodings(store)
    _warn_of_dropped(sources)
    by_source = summarize_sources(store)["tokens_by_source"]
    _warn_of_dominant_file(by_source)
    _warn_of_change_logs(by_source)


def _skipping(source: Mapping[str, Any]) -> str:
    cause = source.get("cause") or SKIPPED_KINDS[source["skipped"]].cause
    if "line" in source:
        return f"skipping {source['path']}, at line {source['line']}: {cause}"
    return f"skipping {source['path']}, which {cause}"


def _warn_of_guessed_encodings(store: TokenStore) -> None:
    sources = store.manifest.get("sources", ())
    guessed = [each for each in sources if "guessed_encoding" in each and "skipped" not in each]
    guessed.sort(key=lambda source: -source["tokens"])
    for source in guessed[:_GUESSES_SHOWN]:
        warn_of_guessed_encoding(source["path"], source["guessed_encoding"])
    if others := Counter(each["guessed_encoding"] for each in guessed[_GUESSES_SHOWN:]):
        logger.warning(
            "the encoding was guessed for %s more (%s); %s names each file",
            f"{others.total():,}",
            ", ".join(f"{count:,} as {encoding}" for encoding, count in others.most_common()),
            store.folder / MANIFEST,
        )


def _warn_of_dropped(sources: list[dict[str, Any]]) -> None:
    with_keys = [each["path"] for each in sources if PRIVATE_KEYS in each.get("dropped", ())]
    if with_keys:
        more = f" and {len(with_keys) - 1:,} more files" if len(with_keys) > 1 else ""
        logger.warning("private keys were cut out of %s%s", with_keys[0], more)
    for source in sources:
        if (count := source.get("dropped", {}).get(NO_TEXT, 0)) > source.get("documents", 0):
            hint = "; if it is in another column, set --text_column" if "columns" in source else ""
            logger.warning("%s: %s records have no text%s", source["path"], f"{count:,}", hint)
            break


def _warn_of_dominant_file(by_source: Mapping[str, int]) -> None:
    """Of two files one is always the larger, and among twenty a quarter is already a lot."""
    if len(by_source) < 3:
        return
    path, tokens = next(iter(by_source.items()))
    share = tokens / sum(by_source.values())
    if share > (0.5 if len(by_source) < 20 else 0.25):
        message = "%s alone gives %.0f%% of the tokens of %s files; --exclude leaves it out"
        logger.warning(message, path, 100 * share, f"{len(by_source):,}")


def _warn_of_change_logs(by_source: Mapping[str, int]) -> None:
    """In a system's documentation no single one stands out, but together they are most of it."""
    sizes = [
        tokens
        for path, tokens in by_source.items()
        if Path(path).name.lower().startswith("changelog")
    ]
    if 1 < len(sizes) < len(by_source) and (share := sum(sizes) / sum(by_source.values())) > 0.5:
        logger.warning(
            f"{len(sizes):,} change logs give {share:.0%} of the tokens; "
            "--exclude '[Cc]hange[Ll]og*' 'CHANGELOG*' leaves them out"
        )
