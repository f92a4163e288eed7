"""What every kind of run puts in `run.json`, and how a later command is compared with that."""

import logging
import platform
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

import forerun
from forerun.distributed.context import ParallelContext
from forerun.files.errors import UserError
from forerun.settings.base import Settings, declarations
from forerun.settings.training import RunSettings, WatchSettings
from forerun.training.checkpoint.manager import STATE, require_whole, survey
from forerun.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

LIMITS = {"max_minutes", "num_train_steps", "max_epochs"}

Record = Mapping[str, Any]
AnySettings = TypeVar("AnySettings", bound=Settings)


def plain_values(settings: Settings) -> dict[str, Any]:
    """As JSON gives them back."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    return {name: plain(value) for name, value in settings.to_dict().items()}


def circumstances(settings: RunSettings, context: ParallelContext) -> dict[str, Any]:
    return {
        "parent": settings.resume_from and settings.resume_from.resolve(),
        "device": context.device.type,
        "ranks": context.nranks,
        "threads": torch.get_num_threads(),
        "versions": {
            "forerun": forerun.__version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "numpy", "tokenizers")},
        },
    }


def read_record(run: RunFolder, command: str) -> dict[str, Any] | None:
    record = run.read_record()
    for key in ("command", "settings", "given", "choices", "data", "parent"):
        if record and key not in record:
            raise UserError(f"is damaged: it has no {key}; restore it", run.record_file)
    if record and (theirs := record["command"]) != command:
        raise UserError(f"holds a run of `forerun {theirs}`, not of `forerun {command}`", run.path)
    return record


def free_run_settings(settings: RunSettings) -> set[str]:
    """Those that leave the weights as they would have been."""
    free = {
        *("output_dir", "resume_from", "stop_after_step", "print_steps", "eval_steps"),
        *("save_checkpoints_minutes", "keep_checkpoint_max", *declarations(WatchSettings)),
    }
    for_early_stopping = {
        *("save_checkpoints_steps", "save_checkpoints_per_epoch", "throttle_secs"),
        "max_steps_without_increase",
    }
    return free if settings.early_stop else free | for_early_stopping


def changed_flags(
    record: Record, values: Mapping[str, Any], asked: Collection[str], free: Collection[str]
) -> list[str]:
    """A setting that neither command asked for was decided then, and is reused now."""
    found = [
        f"--{name} was {shown(then)} and is now {shown(now)}"
        for name, now in values.items()
        if name not in free and (name in asked or name in record["given"])
        if (then := record["settings"].get(name, now)) != now
    ]
    if (parent := values["resume_from"]) and not is_branch_of(record, Path(parent)):
        found.append(f"--resume_from was {shown(record['parent'])} and is now {parent}")
    return found


def changed_files(flag: str, then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """From digests by path. Files that have only moved are the same."""
    if list(then.values()) == list(now.values()):
        return []
    changes = [f"{path} has changed" for path in now if then.get(path, now[path]) != now[path]]
    changes += [f"{path} is new" for path in now if path not in then]
    changes += [f"{path} is gone" for path in then if path not in now]
    more = f" and {len(changes) - 5} more" if len(changes) > 5 else ""
    return [f"--{flag}: {', '.join(changes[:5]) + more or 'the files come in another order'}"]


def goes_on(run: RunFolder, changes: Sequence[str]) -> bool:
    """A run that saved nothing may be started differently. Any other refuses changes."""
    if changes and (run.newest_checkpoint() or run.model.exists()):
        raise refusal(run, changes)
    return not changes


def refusal(run: RunFolder, changes: Sequence[str]) -> UserError:
    can_branch = (run.read_record() or {}).get("command") != "finetune"
    way = f"go on in a new --output_dir with --resume_from {run.path}"
    cause = f"holds a run that this command would change: {'; '.join(changes)}. Restore that, or "
    return UserError(cause + (way if can_branch else "choose a new --output_dir"), run.path)


def with_recorded_defaults(
    record: Record, settings: AnySettings, values: Mapping[str, Any], free: Collection[str]
) -> AnySettings:
    """A later release may have other defaults, which must not change a run under way."""
    outdated = {
        name: then
        for name, then in record["settings"].items()
        if name not in (*free, *record["choices"], *settings.given)
        and then != values.get(name, then)
    }
    return settings.replace(**outdated)


def without_overridden(
    inherited: Mapping[str, Any], given: Collection[str], *groups: set[str]
) -> dict[str, Any]:
    """Giving one setting of a group drops all that the parent had of it."""
    dropped = {name for group in groups if group.intersection(given) for name in group}
    return {name: value for name, value in inherited.items() if name not in dropped}


def cannot_change(name: str, parent: Record) -> UserError:
    then = shown(parent["settings"][name])
    return UserError(f"--{name} cannot change with --resume_from: it was {then}")


def find_parent(
    path: Path, child: RunFolder, command: str
) -> tuple[Path, RunFolder, dict[str, Any]]:
    """The checkpoint that `--resume_from` names, with its run and that run's record."""
    own, own_checkpoint = read_record(child, command), child.newest_checkpoint()
    if own and own_checkpoint and is_branch_of(own, path):
        return own_checkpoint, child, own  # it has all that it inherited
    is_checkpoint = (path / STATE).is_file() or path.resolve().match("checkpoints/step-*")
    run = RunFolder(path.resolve().parent.parent if is_checkpoint else path)
    if run.path.resolve() == child.path.resolve():
        raise UserError("--resume_from needs a new --output_dir; without it, a run resumes")
    record = read_record(run, command)
    if record is None:
        hint = "; for weights alone use --init_checkpoint" * (command == "train")
        raise UserError(f"is not a run or one of its checkpoints{hint}", path)
    if not path.exists():
        raise UserError("no such checkpoint; --keep_checkpoint_max decides how many stay", path)
    checkpoint = path if is_checkpoint else _newest_to_branch_from(path)
    require_whole(checkpoint)
    return checkpoint, run, record


def _newest_to_branch_from(run: Path) -> Path:
    """The run is another's, and is left as it is."""
    newest, damaged = survey(run)
    if newest is None:
        raise next(iter(damaged.values()), UserError("this run has no checkpoint yet", run))
    for error in damaged.values():
        logger.warning("%s; going on from %s instead", error, newest.name)
    return newest


def is_branch_of(record: Record, path: Path) -> bool:
    return bool(
        {str(path.resolve()), str(path)} & {record["parent"], record["settings"]["resume_from"]}
    )


def shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value is None else str(value)
