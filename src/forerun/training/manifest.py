"""A run's manifest, `run.json`: what the run was asked for, what it chose and what it read.

A later command is compared with it before the run resumes, and `--resume_from` inherits from it.
Both follow the policies that the flags declare in `settings/`.
"""

import json
import logging
import os
import platform
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from forerun._version import __version__
from forerun.distributed.context import ParallelContext
from forerun.files.atomic import write_json
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError
from forerun.files.hub import commit_of
from forerun.settings.base import declarations
from forerun.settings.blocks import apply_overrides
from forerun.settings.training import RunSettings
from forerun.training.checkpoint.manager import STATE, require_intact, scan_checkpoints
from forerun.training.optim.step_budget import BudgetChoices
from forerun.training.run_folder import FORMAT_VERSION, RunFolder

logger = logging.getLogger(__name__)

SettingsT = TypeVar("SettingsT", bound=RunSettings)
Digests = dict[str, str]
"""The digests of a flag's files, by path."""

_MAX_FILES_LISTED = 5
_MODEL_FLAGS = "init_checkpoint", "model", "teacher", "vocab_file"


@dataclass(frozen=True, kw_only=True)
class Choices(BudgetChoices):
    """What a run decides once and records, so that a resume decides nothing anew. A job adds
    fields of its own, and a field with the name of a flag holds that flag's final value."""

    global_batch_size: int
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """All that a rank needs to build its task, besides the settings. It is sent as JSON."""

    choices: Choices
    data: dict[str, Any]
    """What identifies the data, for the manifest. It holds the job's fingerprint."""
    model: dict[str, Any] | None = None
    inferred: dict[str, Any] = field(default_factory=dict)
    """The values of flags that were worked out but are not among the choices."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The fields are the file's keys, which docs/formats.md describes."""

    command: str
    settings: dict[str, Any]
    """The value of every flag, with the automatic choices filled in."""
    given: list[str]
    """The flags that the user set."""
    choices: dict[str, Any]
    model: dict[str, Any] | None = None
    data: dict[str, Any]
    parent: str | None
    device: str = ""
    ranks: int = 1
    threads: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    hub_commits: dict[str, str] = field(default_factory=dict)
    """For each flag that names a model on the hub, the commit that was read."""
    upload_id: str | None = None
    """With `--upload_to`, this tells the run's upload from that of any other."""

    @classmethod
    def create(
        cls, command: str, settings: RunSettings, resolved: Resolved, context: ParallelContext
    ) -> Self:
        """A choice or an inferred value fills in the flag of its name if that is unset."""
        values, given = settings.recorded_values(), _explicit_flags(settings)
        automatic = asdict(resolved.choices) | resolved.inferred
        values |= {name: automatic[name] for name in automatic.keys() & values.keys() - given}
        versions = {"forerun": __version__, "python": platform.python_version()}
        return cls(
            command=command,
            settings=values,
            given=sorted(given),
            choices=asdict(resolved.choices),
            model=resolved.model,
            data=resolved.data,
            parent=str(settings.resume_from.resolve()) if settings.resume_from else None,
            device=context.device.type,
            ranks=context.nranks,
            threads=torch.get_num_threads(),
            versions=versions | {name: version(name) for name in ("torch", "numpy", "tokenizers")},
            hub_commits=_hub_commits(settings),
        )

    @classmethod
    def read(cls, run: RunFolder, command: str) -> Self | None:
        """Return None if the folder holds no run, and refuse one of another command."""
        if not (content := run.read_manifest()):
            return None
        for key in ("command", "settings", "given", "choices", "data", "parent"):
            if key not in content:
                raise UserError(f"is damaged: it has no {key}; restore it", run.manifest_file)
        if content["command"] != command:
            cause = f"holds a run of `forerun {content['command']}`, not of `forerun {command}`"
            raise UserError(cause, run.path)
        return cls(**{key.name: content[key.name] for key in fields(cls) if key.name in content})

    def write(self, run: RunFolder) -> None:
        write_json(run.manifest_file, {"format_version": FORMAT_VERSION, **asdict(self)})

    def digests(self, flag: str) -> Digests:
        """Return what the files of a flag with `resume="content"` held when the run began."""
        return dict(self.data.get("files", self.data).get(flag, {}))

    def changed_flags(self, settings: RunSettings) -> list[str]:
        """Describe each fixed flag that differs. One that neither command set keeps its value."""
        values, declared = settings.recorded_values(), declarations(type(settings))
        explicit = _explicit_flags(settings).union(self.given)
        changes = []
        for name in _fixed_flags(settings):
            # A run from before a flag existed ran as that flag's default does.
            recorded = self.settings.get(name, declared[name].default)
            if name in explicit and recorded != values[name]:
                changes.append(describe_change(f"--{name}", recorded, values[name]))
        if settings.resume_from and not self.is_branch_of(settings.resume_from):
            changes.append(describe_change("--resume_from", self.parent, settings.resume_from))
        return changes

    def changed_files(self, fingerprint: Mapping[str, Digests]) -> list[str]:
        """Describe each flag whose files hold something else. Files that only moved are equal."""
        changes = []
        for flag, current in fingerprint.items():
            recorded = self.digests(flag)
            if list(recorded.values()) == list(current.values()):
                continue
            common = (path for path in current if path in recorded)
            files = [f"{path} has changed" for path in common if recorded[path] != current[path]]
            files += [f"{path} is new" for path in current if path not in recorded]
            files += [f"{path} is gone" for path in recorded if path not in current]
            listed = ", ".join(files[:_MAX_FILES_LISTED]) or "the files come in another order"
            if len(files) > _MAX_FILES_LISTED:
                listed += f" and {len(files) - _MAX_FILES_LISTED} more"
            changes.append(f"--{flag}: {listed}")
        return changes

    def with_recorded_defaults(self, settings: SettingsT) -> SettingsT:
        """A later release may have other defaults, which must not change a run under way."""
        values = settings.recorded_values()
        outdated = {
            name: self.settings[name]
            for name in _fixed_flags(settings)
            if name not in self.choices and name not in settings.given
            if self.settings.get(name, values[name]) != values[name]
        }
        return settings.replace(**outdated)

    def warn_if_inexact(
        self, settings: RunSettings, choices: Choices, context: ParallelContext
    ) -> None:
        """Name what keeps a resumed run from repeating an unbroken one bit for bit."""
        compared = {
            "the device": (self.device, context.device.type),
            "the number of ranks": (self.ranks, context.nranks),
            "the number of threads": (self.threads, torch.get_num_threads()),
            "torch": (self.versions.get("torch"), version("torch")),
        }
        values = settings.recorded_values() | asdict(choices)
        for name, flag in sorted(declarations(type(settings)).items()):
            if flag.resume == "warn":
                compared[f"--{name}"] = self.settings.get(name, flag.default), values[name]
        changes = [
            f"{what} was {old} and is {new}" for what, (old, new) in compared.items() if old != new
        ]
        if changes:
            outcome = "this takes the batches of an unbroken run but will not repeat it to the bit"
            logger.warning("%s, so %s", "; ".join(changes), outcome)

    def inherit(
        self, settings: SettingsT, also: Mapping[str, Any], without: Collection[str] = ()
    ) -> SettingsT:
        """Fill in a branch's settings from this run's. The job adds its resolved paths and any
        automatic choice that carries over in `also`, and may hold flags back in `without`."""
        declared, values = declarations(type(settings)), settings.recorded_values()
        for name in sorted(settings.given):
            # A run from before a flag existed ran as that flag's default does.
            is_default = name not in self.settings and values[name] == declared[name].default
            is_locked = declared[name].inherit == "locked" and not is_default
            if is_locked and not self._has_same(name, values[name]):
                recorded = _shown(self.settings.get(name))
                raise UserError(f"--{name} cannot change with --resume_from: it was {recorded}")
        inherited = {
            name: self.settings[name]
            for name in self.given
            if declared[name].inherit in ("if_given", "locked")
        }
        overridden = {declared[name].one_of for name in settings.given} - {""}
        inherited = {
            name: value
            for name, value in (inherited | dict(also)).items()
            if name not in without and declared[name].one_of not in overridden
        }
        return type(settings).from_mapping(apply_overrides(inherited, settings.given))

    def is_branch_of(self, path: Path) -> bool:
        return bool({str(path.resolve()), str(path)} & {self.parent, self.settings["resume_from"]})

    def _has_same(self, flag: str, value: Any) -> bool:
        if value == self.settings.get(flag):
            return True
        recorded = list(self.digests(flag).values())
        return bool(recorded) and recorded == list(file_or_name_digest(value).values())


@dataclass(frozen=True)
class Parent:
    """The run that `--resume_from` names, and the checkpoint to start from."""

    run: RunFolder
    manifest: Manifest
    checkpoint: Path

    @classmethod
    def find(cls, path: Path, child: RunFolder, command: str) -> Self:
        manifest, checkpoint = Manifest.read(child, command), child.newest_checkpoint()
        if manifest and checkpoint and manifest.is_branch_of(path):
            # A branch that has saved holds all that it inherited, so its parent may be gone.
            return cls(child, manifest, checkpoint)
        is_checkpoint = (path / STATE).is_file() or path.resolve().match("checkpoints/step-*")
        run = RunFolder(path.resolve().parent.parent if is_checkpoint else path)
        if run.path.resolve() == child.path.resolve():
            raise UserError("--resume_from needs a new --output_dir; without it, a run resumes")
        if not (manifest := Manifest.read(run, command)):
            hint = "; for weights alone use --init_checkpoint" if command == "train" else ""
            raise UserError(f"is not a run or one of its checkpoints{hint}", path)
        if not path.exists():
            raise UserError("no such checkpoint; --keep_checkpoint_max decides how many stay", path)
        checkpoint = path if is_checkpoint else _newest_intact_checkpoint(path)
        require_intact(checkpoint)
        return cls(run, manifest, checkpoint)

    def warmup_from(self, step: int) -> int:
        """Return the step at which a branch's warm-up starts. If the parent's learning rate has
        decayed to 0 by `step`, the branch must warm up again."""
        choices, fits = self.manifest.choices, self.run.read_fits()
        total = fits[-1].total if fits else choices.get("expected_steps", 0)
        return step if step >= total else int(choices["warmup_from"])


def record_paths(run: RunFolder, entries: Mapping[str, Any]) -> None:
    """Update these entries of a resumed run's `data`, so that a branch finds files that moved."""
    content = run.read_manifest() or {}
    data = content["data"] | json.loads(json.dumps(entries, default=os.fspath))
    if data != content["data"]:
        write_json(run.manifest_file, content | {"data": data})


def file_or_name_digest(value: str | Path | None) -> Digests:
    """Digest a flag that names a small file. A folder or a name on the hub stands for itself."""
    if value is None:
        return {}
    path = Path(value).expanduser()
    if path.is_file():
        return {str(value): file_digest(path)}
    return {} if path.suffix in (".txt", ".json") else {str(value): str(value)}


def describe_change(what: str, old: object, new: object) -> str:
    return f"{what} was {_shown(old)} and is now {_shown(new)}"


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value is None else str(value)


def _explicit_flags(settings: RunSettings) -> set[str]:
    return {name for name, value in settings.asked_for.items() if value not in (None, "auto")}


def _hub_commits(settings: RunSettings) -> dict[str, str]:
    """A branch reads its parent's checkpoint, and nothing from the hub."""
    names = {
        flag: settings.to_dict().get(flag) for flag in _MODEL_FLAGS if not settings.resume_from
    }
    return {flag: commit for flag, name in names.items() if name and (commit := commit_of(name))}


def _fixed_flags(settings: RunSettings) -> list[str]:
    policies = ("fixed", "early_stop") if settings.early_stop else ("fixed",)
    return [name for name, flag in declarations(type(settings)).items() if flag.resume in policies]


def _newest_intact_checkpoint(run: Path) -> Path:
    """The parent's folder is only read, so its damaged checkpoints stay where they are."""
    newest, damaged = scan_checkpoints(run)
    if newest is None:
        raise next(iter(damaged.values()), UserError("this run has no checkpoint yet", run))
    for error in damaged.values():
        logger.warning("%s; going on from %s instead", error, newest.name)
    return newest
