"""A corpus of several token stores: prepared ones, and one for each weighted input of text.

The stores stay where they are. `mixture.json` lists them, so that the folder which holds it can be
given as `--data_dir`. docs/mixtures.md has the rules, and docs/formats.md the file.
"""

import logging
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from forerun.data.corpus import build
from forerun.data.corpus.build import source_digests
from forerun.data.corpus.prepare import (
    check_vocabulary_fit,
    log_contents,
    prepare_store,
    require_vocabulary,
    sources_for,
)
from forerun.data.corpus.sources import ExcludedGlobs, Source
from forerun.data.corpus.store import MANIFEST, MIXTURE, TOKENIZER, TokenStore
from forerun.data.corpus.store_finding import find_stores
from forerun.data.corpus.vocabulary import Vocabulary, load_saved_vocabulary
from forerun.data.corpus.vocabulary_training import TrainedVocabulary
from forerun.files.atomic import write_json
from forerun.files.errors import UserError
from forerun.files.remote import identity_of
from forerun.files.structured import read_versioned_json
from forerun.settings.commands import BertSettings, TrainSettings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
INPUTS = "inputs"  # The stores that are made from text lie in this folder, beside mixture.json.
_UNWEIGHTED = "text"
_MAX_FILE_CHARACTERS = 1 << 26


@dataclass(frozen=True)
class Component:
    """One weighted input or, without weights, all the inputs together."""

    name: str
    weight: float | None
    stores: Sequence[Path]
    sources: Sequence[Source] = ()
    """If there is text, it is tokenized into the first of the stores."""

    @property
    def prepared(self) -> Sequence[Path]:
        return self.stores[1:] if self.sources else self.stores

    @property
    def paths(self) -> list[Path]:
        return [*(source.path for source in self.sources), *self.prepared]


@dataclass(frozen=True)
class Mixture:
    folder: Path
    components: Sequence[Component]

    @classmethod
    def find(
        cls,
        folder: Path,
        patterns: Sequence[str],
        weights: Sequence[float] | None,
        names: Sequence[str],
        exclude: Collection[Path] = (),
        globs: ExcludedGlobs | None = None,
    ) -> Self | None:
        """Return None for text without weights, which makes an ordinary store in `folder`."""
        exclude = [*exclude, folder / INPUTS, folder / MIXTURE]
        found = {pattern: find_stores(pattern, folder, exclude, globs) for pattern in patterns}
        if not (weights or any(found.values())):
            return None

        def component(name: str, weight: float | None, own: Sequence[str]) -> Component:
            stores = [store for pattern in own for store in found[pattern]]
            if not (text := tuple(pattern for pattern in own if not found[pattern])):
                return Component(name, weight, stores)
            target = folder / INPUTS / name
            sources = sources_for(target, text, exclude, globs)
            return Component(name, weight, [target, *stores], sources)

        if not weights:
            return cls(folder, [component(_UNWEIGHTED, None, patterns)])
        inputs = zip(names, weights, patterns, strict=True)
        return cls(folder, [component(name, weight, [each]) for name, weight, each in inputs])

    @classmethod
    def read(cls, folder: Path, weights: Sequence[float] | None = None) -> Self | None:
        """Return the mixture that was prepared in `folder`, if any, with these weights if given."""
        mixture = cls.from_json(folder, content) if (content := _read(folder)) else None
        if not weights:
            return mixture
        if not (mixture and mixture.weights):
            cause = "was prepared without --input_weights; give the inputs as --input_files"
            raise UserError(cause, folder)
        if len(weights) != len(mixture.weights):
            names = ", ".join(each.name for each in mixture.components)
            raise UserError(f"holds the inputs {names}; --input_weights needs one for each", folder)
        pairs = zip(mixture.components, weights, strict=True)
        return cls(folder, [replace(each, weight=weight) for each, weight in pairs])

    def to_json(self) -> dict[str, Any]:
        """A store inside the folder is named relative to it, so that the folder can be moved."""
        root = self.folder.resolve()

        def place(store: Path) -> str:
            path = store.resolve()
            return str(path.relative_to(root) if path.is_relative_to(root) else path)

        inputs = [
            {"name": each.name, "weight": each.weight, "stores": list(map(place, each.stores))}
            for each in self.components
        ]
        return {"format_version": FORMAT_VERSION, "inputs": inputs}

    @classmethod
    def from_json(cls, folder: Path, content: Mapping[str, Any]) -> Self:
        with suppress(KeyError, TypeError):
            components = [
                Component(str(each["name"]), each["weight"], [folder / at for at in each["stores"]])
                for each in content["inputs"]
            ]
            weights: list[Any] = [each.weight for each in components]
            are_valid = weights == [None] or (sum(weights) > 0 and min(weights) >= 0)
            if are_valid and all(each.stores for each in components):
                return cls(folder, components)
        raise UserError("is damaged; run `forerun prepare` again", folder / MIXTURE)

    @property
    def weights(self) -> list[float]:
        return [each.weight for each in self.components if each.weight is not None]

    @property
    def paths(self) -> list[Path]:
        return [path for each in self.components for path in each.paths]

    @property
    def sources(self) -> list[Source]:
        return [source for each in self.components for source in each.sources]

    def digests(self) -> dict[str, str]:
        """Digest the text files and the prepared stores. A store that was made here from text is
        known by that text, so that the result does not depend on whether the text is given."""
        digests: dict[str, str] = {}
        for each in self.components:
            digests |= {str(source.path): source.digest for source in each.sources}
            for store in each.prepared:
                is_own = store == self.folder / INPUTS / each.name
                digests |= source_digests(store) if is_own else {str(store): _digest(store)}
        return digests

    def keeping(self, kept: Collection[Path]) -> Self:
        """Leave out the text files and the prepared stores that are not among `kept`."""
        components = []
        for each in self.components:
            sources = [source for source in each.sources if source.path in kept]
            stores = [
                *(each.stores[:1] if sources else ()),
                *filter(kept.__contains__, each.prepared),
            ]
            if not stores:
                raise UserError(f"the input {each.name} holds nothing but the --eval_files")
            components.append(replace(each, stores=stores, sources=sources))
        return replace(self, components=components)

    def relocated(self, place: Callable[[Path, Path], Path]) -> Self:
        """Ask `place` where each store is, given its path and a spare one inside the folder."""
        components = []
        for each in self.components:
            spares = (Path(INPUTS, f"{each.name}-{index}") for index in range(len(each.stores)))
            components.append(replace(each, stores=list(map(place, each.stores, spares))))
        return replace(self, components=components)

    def save(self) -> None:
        write_json(self.folder / MIXTURE, self.to_json())

    def prepare(
        self, requested: Vocabulary | TrainedVocabulary, settings: BertSettings, title: str
    ) -> tuple[list[list[TokenStore]], bool]:
        """Tokenize the text with one vocabulary, and open every store. Return each component's
        stores, and whether all were there already."""
        recorded = _read(self.folder)
        if not recorded and self.folder == settings.data_dir and (self.folder / MANIFEST).exists():
            cause = "holds a token store; several stores need a --data_dir of their own, or none"
            raise UserError(cause, self.folder)
        self._refuse_overlap()
        opened = _open_alike([store for each in self.components for store in each.prepared])
        training = None
        if first := next(iter(opened.values()), None):
            require_vocabulary(first, requested, settings)
            vocabulary = first.vocabulary
        elif isinstance(requested, Vocabulary):
            vocabulary = requested
        else:
            training = build.fingerprint_of(self.sources, requested.identity, settings)
            vocabulary = self._trained(requested, settings, recorded.get("trained") == training)

        reused = True
        for each in self.components:
            for store in each.prepared:
                check_vocabulary_fit(opened[store])
            if each.sources:
                made, was_there = prepare_store(each.stores[0], each.sources, vocabulary, settings)
                opened[made.folder], reused = made, reused and was_there
            _log(f"Input {each.name}" if self.weights else title, [opened[s] for s in each.stores])
        self._record(recorded, training, keeps_weights=isinstance(settings, TrainSettings))
        return [[opened[store] for store in each.stores] for each in self.components], reused

    def _trained(
        self, wanted: TrainedVocabulary, settings: BertSettings, is_current: bool
    ) -> Vocabulary:
        """Train one vocabulary on the text of all inputs, unless the first store has it already."""
        folder = self.components[0].stores[0] / TOKENIZER
        if is_current and folder.is_dir():
            return load_saved_vocabulary(folder)
        return build.train_on(self.sources, wanted, settings)

    def _record(
        self, recorded: Mapping[str, Any], trained: str | None, keeps_weights: bool
    ) -> None:
        """Runs with other weights may share a folder, which need not even be writable."""
        content = self.to_json() | {"trained": trained or recorded.get("trained")}

        def essence(content: Mapping[str, Any]) -> list[object]:
            ignored = {"weight": None} if keeps_weights and self.weights else {}
            return [content.get("trained"), *(each | ignored for each in content.get("inputs", ()))]

        if essence(content) != essence(recorded):
            write_json(self.folder / MIXTURE, content)

    def _refuse_overlap(self) -> None:
        """One input would otherwise train on the text that another holds out."""
        owners: dict[Hashable, str] = {}
        for each in self.components:
            for source in each.sources:
                if (owner := owners.setdefault(identity_of(source.path), each.name)) != each.name:
                    cause = f"is in two inputs, {owner} and {each.name}; a file can have one weight"
                    raise UserError(cause, source.path)


def _read(folder: Path) -> dict[str, Any]:
    path = folder / MIXTURE
    if not path.is_file():
        return {}
    return read_versioned_json(path, FORMAT_VERSION, limit=_MAX_FILE_CHARACTERS)


def _digest(store: Path) -> str:
    return TokenStore(store).digest


def _open_alike(folders: Sequence[Path]) -> dict[Path, TokenStore]:
    """Open stores that must have one vocabulary. It is parsed once, however many they are."""
    _allow_open_files()
    by_digest: dict[str, TokenStore] = {}
    for store in map(TokenStore, folders):
        if same := by_digest.get(store.digest):
            raise UserError(f"holds the same text as {same.folder}; give it once", store.folder)
        by_digest[store.digest] = store
        first = next(iter(by_digest.values()))
        has_same_files = list(_tokenizer_files(store)) == list(_tokenizer_files(first))
        if not has_same_files and store.vocabulary.digest != first.vocabulary.digest:
            raise UserError(
                f"has another vocabulary than {first.folder}, so its ids mean other tokens; "
                f"prepare it with --vocab_file {first.folder / TOKENIZER}",
                store.folder,
            )
        store.vocabulary = first.vocabulary
    return {store.folder: store for store in by_digest.values()}


def _tokenizer_files(store: TokenStore) -> Iterator[bytes]:
    return map(Path.read_bytes, sorted((store.folder / TOKENIZER).glob("*.json")))


def _allow_open_files() -> None:
    """Each mapped array holds a file open, and the usual soft limit allows under 200 stores."""
    if os.name == "posix":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _log(title: str, stores: Sequence[TokenStore]) -> None:
    if len(stores) == 1:
        log_contents(title, stores[0])
        return
    documents, tokens = sum(map(len, stores)), sum(len(store.tokens) for store in stores)
    logger.info(
        f"{title}: {documents:,} documents and {tokens:,} tokens in {len(stores):,} token stores, "
        f"from {stores[0].folder} to {stores[-1].folder}."
    )
