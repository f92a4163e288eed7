"""The slower but safer choices that a run has fallen back to, which a resume must keep."""

from collections.abc import Mapping
from typing import Any

from forerun.files.atomic import write_json
from forerun.training.run_folder import RunFolder


class RetryStep(Exception):
    """A task has fallen back within a step. The step has changed nothing, and starts again."""


class Fallbacks:
    """They are kept in the manifest by the kind of device, since another may not need them."""

    def __init__(self, run: RunFolder, device_type: str) -> None:
        self._run, self._device_type = run, device_type

    def read(self) -> dict[str, Any]:
        manifest = self._run.read_manifest() or {}
        return dict(manifest.get("fallbacks", {}).get(self._device_type, {}))

    def record(self, changes: Mapping[str, Any]) -> None:
        if not (self._run.writes and (manifest := self._run.read_manifest())):
            return
        manifest.setdefault("fallbacks", {}).setdefault(self._device_type, {}).update(changes)
        for name in changes.keys() & manifest["choices"].keys():
            manifest["choices"][name] = manifest["settings"][name] = changes[name]
        write_json(self._run.manifest_file, manifest)
