"""The settings of `forerun doctor`."""

from dataclasses import dataclass

from forerun.settings.base import setting
from forerun.settings.cluster import ClusterSettings
from forerun.settings.training import DeviceSettings


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(DeviceSettings, ClusterSettings):
    """The checks."""

    compile: bool | None = setting(
        None, "check torch.compile, which takes the longest; by default wherever it can be used"
    )
    strict: bool = setting(True, "on the command line, exit with status 1 if a check fails")
