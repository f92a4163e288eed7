"""A model's files, from a folder or by name from the Hugging Face hub."""

import glob
import os
import re
from functools import cached_property
from pathlib import Path

from forerun.files.errors import UserError
from forerun.files.structured import read_json

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
_TOKENIZER_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TF_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_FILE_SUFFIXES = (".txt", ".json", ".ckpt", ".safetensors", ".bin", ".index")


class ModelFiles:
    """`name` is a model folder, a run folder, a TF1 checkpoint, or else a name on the hub."""

    def __init__(self, name: str | os.PathLike[str], cache_dir: Path | None = None) -> None:
        self._cache_dir = cache_dir
        self.name = os.fspath(name)
        path = Path(name).expanduser()
        self.folder: Path | None = None
        if path.is_dir():
            self.folder = _model_of_run(path) if (path / "run.json").is_file() else path
        elif _is_tf_checkpoint(path):
            self.folder = path.parent
        elif path.exists():
            raise UserError("is a file; give the folder that holds the model", path)
        elif not _HUB_NAME.fullmatch(self.name) or self.name.lower().endswith(_FILE_SUFFIXES):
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
        if self._network_fault:
            cause = (
                f"the Hugging Face hub cannot be reached ({self._network_fault}) for its {wanted}; "
                "check the network, or download the model elsewhere and give its folder"
            )
        else:
            cause = (
                f"the Hugging Face hub gave no {wanted} under this name; "
                "check the name and, for a private model, HF_TOKEN"
            )
        raise UserError(f"no such folder, and {cause}", self.name)

    def download(self) -> Path:
        """Fetch all that forerun reads of a model, and give the folder that holds it."""
        vocabulary = self.find(*TOKENIZER_FILES)
        if vocabulary and vocabulary.name == "vocab.json":
            self.find("merges.txt")
        for name in _TOKENIZER_COMPANIONS:
            self.find(name)
        self.require("config.json")
        return self.weights().parent

    def weights(self) -> Path:
        """Return the weights file, or the index of sharded weights with its shards beside it."""
        path = self.require(*WEIGHT_FILES)
        for name in () if self.folder else shards(path):
            self.require(name)
        return path

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        cache, is_offline = self._cache_dir, bool(self._network_fault)
        try:
            path = hf_hub_download(self.name, name, cache_dir=cache, local_files_only=is_offline)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
            return None
        except OSError:
            raise
        except Exception as error:  # which HTTP library's it is depends on the hub's version
            cause = f"the download of {name} broke off ({error}); run the same command again"
            raise UserError(cause, self.name) from error
        return Path(path)

    @cached_property
    def _network_fault(self) -> str | None:
        """The hub is probed once, since the library retries each missing file for half a minute."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json"))
        except (errors.HfHubHTTPError, errors.HFValidationError):
            return None
        except Exception as error:
            return str(error) or type(error).__name__
        return None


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
