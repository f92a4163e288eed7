"""A model's files, from a folder or by name from the Hugging Face hub."""

import glob
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from forerun.files.errors import UserError
from forerun.files.structured import read_json

_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/[^/]+)?$")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "spm.model")
_TOKENIZER_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SENTENCE_FILES = (  # These are sentence-transformers'.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
_TF_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_FILE_SUFFIXES = (".txt", ".json", ".ckpt", ".safetensors", ".bin", ".index", ".model")


class _Fault(NamedTuple):
    cause: str
    is_outage: bool = False
    """Whether the hub gave no answer, as opposed to a refusal."""


class ModelFiles:
    """`name` is a model folder, a run folder, a TF1 checkpoint, or else a name on the hub, which
    may end in `@` and a branch, a tag or a commit."""

    def __init__(self, name: str | os.PathLike[str], cache_dir: Path | None = None) -> None:
        self._cache_dir = cache_dir
        self.name = os.fspath(name)
        path = Path(name).expanduser()
        self.folder: Path | None = None
        self._on_hub = _HUB_NAME.fullmatch(self.name)
        self._refusal: _Fault | None = None
        if path.is_dir():
            self.folder = _model_of_run(path) if (path / "run.json").is_file() else path
        elif _is_tf_checkpoint(path):
            self.folder = path.parent
        elif path.exists():
            raise UserError("is a file; give the folder that holds the model", path)
        elif not self._on_hub or self.name.lower().endswith(_FILE_SUFFIXES):
            raise UserError("no such file or folder", path)

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that the model has."""
        for name in names:
            path = self.folder / name if self.folder else self._download(name)
            if path and path.is_file():
                return path
        return None

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        wanted = " or ".join(names)
        if self.folder:
            raise UserError(f"has no {wanted}", self.folder)
        if fault := self._refusal or self._probe:
            cause = fault.cause
        else:
            cause = (
                f"the Hugging Face hub gave no {wanted} under this name; "
                "check the name and, for a private model, HF_TOKEN"
            )
        raise UserError(f"no such folder, and {cause}", self.name)

    def download(self) -> Path:
        """Fetch all that forerun reads of a model, and give the folder that holds it."""
        self.download_tokenizer()
        if self.find(SENTENCE_FILES[0]):
            for name in SENTENCE_FILES[1:]:
                self.find(name)
        self.require("config.json")
        return self.weights().parent

    def download_tokenizer(self) -> None:
        vocabulary = self.find(*TOKENIZER_FILES)
        if vocabulary and vocabulary.name == "vocab.json":
            self.find("merges.txt")
        for name in _TOKENIZER_COMPANIONS:
            self.find(name)

    def weights(self) -> Path:
        """Return the weights file, or the index of sharded weights with its shards beside it."""
        path = self.require(*WEIGHT_FILES)
        for name in shards(path) if not self.folder or ".bin" in path.suffixes else ():
            self.require(name)
        return path

    @property
    def _location(self) -> dict[str, Any]:
        assert self._on_hub
        return {"repo_id": self._on_hub["repository"], "revision": self._on_hub["revision"]}

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        is_offline = bool(self._probe and self._probe.is_outage)
        try:
            path = hf_hub_download(
                filename=name,
                cache_dir=self._cache_dir,
                local_files_only=is_offline,
                **self._location,
            )
        except (
            errors.EntryNotFoundError,
            errors.HfHubHTTPError,
            errors.HFValidationError,
        ) as error:
            fault = None if is_offline else self._fault_of(error)
            if fault and fault.is_outage:  # Taking the file for absent would change the model.
                raise UserError(f"for its {name}, {fault.cause}", self.name) from error
            self._refusal = self._refusal or fault
            return None
        except OSError:
            raise
        except Exception as error:  # which HTTP library's it is depends on the hub's version
            cause = f"the download of {name} broke off ({error}); run the same command again"
            raise UserError(cause, self.name) from error
        return Path(path)

    @cached_property
    def _probe(self) -> _Fault | None:
        """The hub is probed once, since the library retries each missing file for half a minute."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(filename="config.json", **self._location))
        except Exception as error:
            return self._fault_of(error)
        return None

    def _fault_of(self, error: BaseException) -> _Fault | None:
        """Return None if the error only says that there is no such file or model."""
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            step = "ask for access on its page there, and set HF_TOKEN to a token of that account"
            return _Fault(f"on the Hugging Face hub this model is gated; {step}")
        if isinstance(error, errors.RevisionNotFoundError):
            revision = self._location["revision"] or "main"
            return _Fault(f"on the Hugging Face hub this model has no revision {revision}")
        is_answer = status and status < 500 and status not in (408, 429)
        if is_answer or isinstance(error, errors.HFValidationError):
            return None
        detail = f"status {status}" if status else str(error) or type(error).__name__
        advice = "try later" if status else "check the network"
        return _Fault(
            f"the Hugging Face hub cannot be reached ({detail}); {advice}, or download the model "
            "elsewhere and give its folder",
            is_outage=True,
        )


def commit_of(name: str) -> str | None:
    """Return the commit that a name on the hub stood for when it was last fetched, or that a folder
    in the hub's cache is a copy of. Any other model has none. The network is not used."""
    paths: list[object] = [Path(name).expanduser()]
    if (found := _HUB_NAME.fullmatch(name)) and not Path(name).exists():
        from huggingface_hub import try_to_load_from_cache

        paths = [
            try_to_load_from_cache(found["repository"], file, revision=found["revision"])
            for file in ("config.json", *TOKENIZER_FILES)
        ]
    cached = (Path(path).as_posix() for path in paths if isinstance(path, str | Path))
    return next((snapshot[1] for snapshot in map(_SNAPSHOT.search, cached) if snapshot), None)


def pinned(name: str, commit: str | None) -> str:
    """Return a name on the hub at this commit, unless it names a revision itself."""
    found = _HUB_NAME.fullmatch(name)
    is_unpinned = found and not found["revision"] and not Path(name).exists()
    return f"{name}@{commit}" if commit and is_unpinned else name


def shards(weights: Path) -> list[str]:
    """Return the shards that an index names in its own folder; its reader checks the rest."""
    index = read_json(weights, limit=1 << 27) if weights.suffix == ".json" else {}
    listed = index.get("weight_map")
    names = {*map(str, listed.values())} if isinstance(listed, dict) else set()
    return sorted(name for name in names if Path(name).name == name)


def _is_tf_checkpoint(path: Path) -> bool:
    """A TF1 checkpoint is named by its prefix or by one of its files."""
    prefix = _TF_SUFFIX.sub("", path.name)
    has_parts = prefix and any(path.parent.glob(f"{glob.escape(prefix)}.data-*-of-*"))
    return (
        bool(has_parts)
        or (path.parent / f"{prefix}.index").is_file()
        or (path.name == "checkpoint" and path.is_file())
    )


def _model_of_run(run: Path) -> Path:
    """Return a run's exported model or, until it has one, its newest checkpoint."""
    if (run / "model").is_dir():
        return run / "model"
    if checkpoints := checkpoint_folders(run):
        return checkpoints[-1]
    raise UserError("this run has no checkpoint yet", run)


def checkpoint_folders(run: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    found = (run / "checkpoints").glob("step-*")
    numbered = {int(path.name[5:]): path for path in found if path.name[5:].isdecimal()}
    return [numbered[step] for step in sorted(numbered)]
