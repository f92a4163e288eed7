"""The cluster that a plan is for."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from forerun.files.errors import UserError
from forerun.planning import hardware
from forerun.planning.hardware_file import read_profile_or_hardware
from forerun.planning.profile import Profile
from forerun.settings.planning import PlanSettings
from forerun.settings.training import DeviceSettings

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.95  # A plan may use this share of a rank's memory.


@dataclass(frozen=True)
class Target:
    """The profile, the numbers of nodes to try, and the memory that each rank may use."""

    profile: Profile
    nodes: list[int]
    ranks_per_node: int
    room_bytes: int

    @classmethod
    def of(cls, settings: PlanSettings) -> Self:
        profile, given = _find_profile(settings.profile), settings.given
        if settings.network:
            profile = replace(profile, between=hardware.network_links(settings.network))
        nodes = sorted(set(settings.nodes)) or [len(given.get("ips", ())) or profile.nodes]
        per_node = given.get("nproc_per_node") or len(given.get("device_ids") or ())
        per_node = per_node or profile.ranks_per_node
        if isinstance(settings, DeviceSettings):
            _check_device(settings, profile, settings.profile)
        is_data_sheet = not profile.device.timings
        if per_node > profile.ranks_per_node and (is_data_sheet or profile.device.kind == "mps"):
            cause = f"has {profile.ranks_per_node} devices in a node, too few for {per_node} ranks"
            raise UserError(f"{cause}; use --nodes", settings.profile)
        if per_node > 1 and not profile.within:
            _warn_of_guess("within a node", f"--nproc_per_node {per_node}")
        if (max(nodes) > 1 or max(given.get("gpus") or [0]) > per_node) and not profile.between:
            _warn_of_guess("between nodes", "on two or more nodes, or give --network")
        room = (settings.memory_gb or 0) * 1e9 or MEMORY_SHARE * profile.memory_per_rank(per_node)
        return cls(hardware.with_assumed_links(profile), nodes, per_node, int(room))


def _find_profile(name: str) -> Profile:
    path = Path(name).expanduser()
    if name.lower() in hardware.GPUS and not path.is_file():
        return hardware.described(name.lower())
    if not path.exists():
        known = ", ".join(hardware.GPUS)
        raise UserError(f"no such file; `forerun profile` makes one, or name one of {known}", path)
    return read_profile_or_hardware(path)


def _check_device(settings: DeviceSettings, profile: Profile, source: str) -> None:
    device = profile.device
    if settings.device not in ("auto", device.kind):
        raise UserError(
            f"is of {device.name} ({device.kind}), but --device is {settings.device}; drop that "
            f"flag, or plan from `forerun profile --device {settings.device}`",
            source,
        )
    if not device.timings:
        return
    from forerun.training.hardware import choose_device, device_name

    try:
        here = device_name(choose_device(device.kind))
    except UserError:
        here = f"no {device.kind} device"
    if here != device.name:
        logger.warning(
            "%s was measured on %s, and this machine has %s. The plan holds only there; "
            "`forerun profile` measures this one",
            source,
            device.name,
            here,
        )


def _warn_of_guess(place: str, remedy: str) -> None:
    message = "the profile has no links %s, so %s is assumed; run `forerun profile` %s"
    logger.warning(message, place, hardware.ASSUMED_NETWORK, remedy)
