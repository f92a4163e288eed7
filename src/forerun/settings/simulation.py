"""The settings of `forerun simulate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forerun.files.errors import UserError
from forerun.settings.base import REQUIRED, Settings, setting

_MAX_RANKS = 2**31
_SHARE = {"at_least": 0, "at_most": 1}


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(Settings):
    """Simulation."""

    workload: Path = setting(
        REQUIRED,
        "an ASTRA-sim 1.0 or SimAI text workload, or the prefix of a Chakra trace",
        positional=True,
    )
    network: Path | None = setting(None, "an ASTRA-sim network file", common=True)
    system: Path | None = setting(None, "an ASTRA-sim system file", common=True)
    busbw: Path | None = setting(None, "SimAI's table of bus bandwidths", common=True)
    comm_groups: Path | None = setting(
        None, "a Chakra trace's process groups, as ASTRA-sim 2's JSON; else PREFIX.groups.json"
    )
    ranks: int | None = setting(
        None,
        "the size of the cluster; resizes a network file's last dimension",
        aliases=("gpus",),
        common=True,
        at_least=1,
        at_most=_MAX_RANKS,
    )
    bandwidth: tuple[str, ...] = setting(
        (),
        "a link's bandwidth, for all dimensions or for each: 25GB/s, 200Gbit/s, or 2x the file's",
        common=True,
    )
    latency: tuple[str, ...] = setting(
        (), "a hop's latency, likewise: 500ns, 2us, 2x; 1us without a file's", common=True
    )
    num_passes: int = setting(1, "training iterations", common=True, at_least=1, at_most=10**9)

    units_count: tuple[int, ...] = setting(
        (), "ranks along each dimension, in place of the file's", at_least=1, at_most=_MAX_RANKS
    )
    scheduling_policy: Literal["LIFO", "FIFO"] | None = setting(
        None, "which waiting collective goes first, in place of the system file's or LIFO"
    )
    chunks: int | None = setting(
        None,
        "pieces of a collective, in place of the system file's or 1",
        at_least=1,
        at_most=2**20,
    )
    num_queues_per_dim: int = setting(1, "queues in each dimension", at_least=1, at_most=1024)
    comm_scale: float = setting(1.0, "multiplies every size", at_least=0, at_most=10**9)
    compute_scale: float = setting(1.0, "multiplies every compute time", at_least=0, at_most=10**9)

    gpus_per_server: int | None = setting(
        None, "SimAI: a job within one server may use TP's bandwidths for null ones", at_least=1
    )
    dp_overlap: float = setting(0.0, "SimAI: the hidden share of data-parallel time", **_SHARE)
    tp_overlap: float = setting(0.0, "SimAI: the hidden share of tensor-parallel time", **_SHARE)
    ep_overlap: float = setting(0.0, "SimAI: the hidden share of expert-parallel time", **_SHARE)
    pp_overlap: float = setting(1.0, "SimAI: the hidden share of time between stages", **_SHARE)
    events: bool = setting(
        False, "SimAI: run the header's schedule to find the overlap, as for a DLRM"
    )

    sweep: tuple[str, ...] = setting(
        (), "run for each value of one or two settings: ranks=8,64,512 bandwidth=1x,2x"
    )
    csv: Path | None = setting(None, "write upstream's EndToEnd.csv here, or a sweep's table")
    timeline: Path | None = setting(
        None,
        "write a Chrome trace here, to open in Perfetto; or Chakra's, for a name ending in .et",
        aliases=("trace",),
    )
    plot: Path | None = setting(None, "draw a sweep here, as .png, .svg or .pdf")
    report: Path | None = setting(None, "write a page here, with the timeline or the sweep")
    overwrite: bool = setting(False, "replace output files that exist")

    @property
    def outputs(self) -> list[Path]:
        return list(filter(None, (self.csv, self.timeline, self.plot, self.report)))

    @property
    def writes_chakra(self) -> bool:
        return self.timeline is not None and self.timeline.suffix == ".et"

    @property
    def keeps_timeline(self) -> bool:
        return bool(self.timeline or (self.report and not self.sweep))

    def validate(self) -> None:
        super().validate()
        if self.busbw and (self.network or self.system):
            raise UserError("--busbw describes the whole network; drop --network and --system")
        if self.ranks and self.units_count:
            raise UserError("--ranks and --units_count both set the cluster's size; give one")
        if self.plot and not self.sweep:
            raise UserError("--plot draws a sweep; add --sweep, or use --timeline to see one run")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError("--plot must end in .png, .svg or .pdf")
        if self.timeline and self.sweep:
            raise UserError("--timeline shows one run, so it does not go with --sweep")
