"""Turns the settings of `simulate`, and the files that they name, into one simulated run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from forerun.console.quantities import format_time
from forerun.files.errors import UserError
from forerun.settings.base import declarations
from forerun.settings.simulation import SimulateSettings
from forerun.simulator.bus_costs import BusBandwidths, BusCosts, Overlap, add_pipeline, sum_up
from forerun.simulator.chakra.files import is_trace
from forerun.simulator.engine import run
from forerun.simulator.model import DLRM_POLICIES, TRANSFORMER_POLICIES, Groups, Model
from forerun.simulator.network import Dimension, Network
from forerun.simulator.network_costs import NetworkCosts, System
from forerun.simulator.readers.cluster_files import read_busbw, read_network, read_system
from forerun.simulator.readers.workload_file import read_model
from forerun.simulator.results import Result
from forerun.simulator.schedules import build_workload
from forerun.simulator.units import Amount, parse_bandwidth, parse_latency
from forerun.simulator.workload import STAGES, Issue, Kind, Workload

logger = logging.getLogger(__name__)

_OVERLAPS = ("dp_overlap", "tp_overlap", "ep_overlap")
_BUS_FLAGS = (*_OVERLAPS, "pp_overlap", "gpus_per_server")
_DEFAULT_LATENCY = ("1us",)
_AICB_POLICIES = (*TRANSFORMER_POLICIES, "MICRO")  # Its older files have none of SimAI's keys.


def open_scenario(settings: SimulateSettings) -> "Scenario":
    return (TraceScenario if is_trace(settings.workload) else TableScenario)(settings)


class Scenario(ABC):
    """The input files, read once, so that a sweep can run them under many settings."""

    uses_bus = False

    def __init__(self, settings: SimulateSettings) -> None:
        self._network = read_network(settings.network) if settings.network else None
        self._system = read_system(settings.system) if settings.system else System()
        self._warnings: set[str] = set()

    @abstractmethod
    def run(self, settings: SimulateSettings) -> Result: ...

    def _costs(self, settings: SimulateSettings, default_ranks: int | None) -> NetworkCosts:
        system = self._system._replace(
            priority=settings.scheduling_policy or self._system.priority,
            chunks=settings.chunks or self._system.chunks,
            queues=settings.num_queues_per_dim,
        )
        return NetworkCosts(_resolve_network(self._network, settings, default_ranks), system)

    def _describe(self, costs: NetworkCosts, *details: str) -> str:
        network, splits = costs.network, costs.system.chunks
        shape = " × ".join(f"{each.topology} {each.units:,}" for each in network.dimensions)
        if self._network is None:
            shape = " × ".join(
                f"{each.units:,} at {each.bytes_per_ns:g} GB/s and {format_time(each.latency_ns)}"
                for each in network.dimensions
            )
        chunks = "whole collectives" if splits == 1 else f"{splits:,} chunks"
        return ", ".join((f"{network.ranks:,} ranks ({shape})", *details, chunks))

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


class TraceScenario(Scenario):
    """A Chakra trace. Its modules need protobuf, which a text workload starts without."""

    def __init__(self, settings: SimulateSettings) -> None:
        from forerun.simulator.chakra.reader import read_trace

        super().__init__(settings)
        if settings.writes_chakra:
            raise UserError("is a Chakra trace already; give --timeline a .json", settings.workload)
        self._trace = read_trace(settings.workload, settings.comm_groups)

    def run(self, settings: SimulateSettings) -> Result:
        from forerun.simulator.chakra.engine import run_trace

        _refuse(settings, ("busbw", "events", *_BUS_FLAGS), "is for SimAI's files, not for a trace")
        _refuse(settings, ("num_passes",), "cannot repeat a trace, which holds its own iterations")
        _refuse(settings, ("scheduling_policy",), "has no effect: a trace's collectives take turns")
        if self._system.replay_only:
            flags = ("bandwidth", "latency", "chunks", "comm_scale", "num_queues_per_dim")
            _refuse(settings, flags, "has no effect, since the system file sets replay-only")
        trace = self._trace
        costs = self._costs(settings, None if trace.stands_for_all else len(trace.graphs))
        result = run_trace(
            trace,
            costs,
            compute_scale=settings.compute_scale,
            comm_scale=settings.comm_scale,
            timeline=settings.keeps_timeline,
            warn=self._warn,
        )
        what = f"Chakra trace, {sum(len(graph.nodes) for graph in trace.graphs):,} node(s)"
        if trace.stands_for_all:
            what += " in one file, which every rank runs"
        elif len({each.end_ns for each in result.classes}) > 1:
            first = format_time(min(each.end_ns for each in result.classes))
            what += f"; {result.slowest.name} finishes last, and the first after {first}"
        return result._replace(setup=f"{what}\n{self._describe(costs)}")


class TableScenario(Scenario):
    """A text workload: a policy and a table of layers."""

    def __init__(self, settings: SimulateSettings) -> None:
        self.model = read_model(settings.workload)
        super().__init__(settings)
        _refuse(settings, ("comm_groups",), "is for Chakra traces")
        self._busbw = read_busbw(settings.busbw) if settings.busbw else None
        describes_dimensions = settings.network or settings.system or settings.units_count
        self.uses_bus = bool(self._busbw or (self.model.simai and not describes_dimensions))
        if self._busbw and not self.model.simai and self.model.policy not in _AICB_POLICIES:
            cause = "is ASTRA-sim's, which takes --network and --system, and not --busbw"
            raise UserError(cause, settings.workload)

    def run(self, settings: SimulateSettings) -> Result:
        model = self.model.scaled(settings.compute_scale, settings.comm_scale)
        simulate = self._run_on_bus if self.uses_bus else self._run_on_network
        result = simulate(model, settings)
        if not any(layer.comm_ns for layer in result.layers):
            self._warn("nothing in this run communicates, so the network has no effect on it")
        passes = "1 pass" if settings.num_passes == 1 else f"{settings.num_passes:,} passes"
        layers = "1 layer" if len(model.layers) == 1 else f"{len(model.layers):,} layers"
        return result._replace(setup=f"{model.policy}, {layers}, {passes}\n{result.setup}")

    def _run_on_network(self, model: Model, settings: SimulateSettings) -> Result:
        _refuse(
            settings,
            _BUS_FLAGS,
            "is for SimAI's files with --busbw; on a network, the schedule decides what is hidden",
        )
        if model.simai and model.simai.pipeline_stages > 1:
            cause = "has pipeline stages, which need SimAI's rules: give --busbw or --bandwidth"
            raise UserError(cause, settings.workload)
        if self._system.replay_only or self._system.roofline_flops_per_ns:
            self._warn("the system's replay-only and roofline-enabled apply to Chakra traces only")
        costs = self._costs(settings, model.simai.gpus if model.simai else None)
        network, system = costs.network, costs.system
        workload = build_workload(
            model, network.units, passes=settings.num_passes, priority=system.priority
        )
        self._warn_of_free_collectives(model, workload, costs.is_flat)
        result = run(workload, costs, timeline=settings.keeps_timeline)
        return result._replace(setup=self._describe(costs, system.priority))

    def _run_on_bus(self, model: Model, settings: SimulateSettings) -> Result:
        _refuse(settings, ("units_count", "num_queues_per_dim"), "needs a network of dimensions")
        gpus = settings.ranks or (model.simai and model.simai.gpus)
        if not gpus:
            raise UserError("has no all_gpus in its header; give --gpus", settings.workload)
        groups = Groups(model, [gpus])
        if unused := groups.unused_ranks:
            self._warn(f"{unused:,} of {gpus:,} GPUs are too few for one more copy of the model")
        experts = model.simai.expert_parallel if model.simai else 1
        if groups.replicas > experts and groups.replicas % experts:
            self._warn(
                f"{groups.replicas:,} copies of the model are no multiple of ep {experts}; "
                f"the experts' gradients cross {groups.replicas // experts:,} whole group(s) only"
            )
        costs = _resolve_bus(self._busbw, settings, gpus)
        if self._busbw and costs.bandwidths.path is None:
            self._warn("a bandwidth with a unit replaces all those of --busbw; 2x would scale them")
        if not model.simai:
            costs = costs._replace(borrows_all_reduce=True)
            self._warn_of_borrowing(model, costs)
        passes, timeline = settings.num_passes, settings.keeps_timeline
        latency = f" and {format_time(costs.latency_ns)} a step" if costs.latency_ns else ""
        setup = f"{gpus:,} GPUs on bus bandwidths{latency}"

        if settings.writes_chakra:
            raise UserError(
                "a Chakra trace needs the sizes and the schedule of a run on a network; "
                "give --network, or --units_count and --bandwidth"
            )
        if settings.events or model.policy in DLRM_POLICIES:
            _refuse(settings, _OVERLAPS, "is not needed: the schedule decides what is hidden")
            priority = settings.scheduling_policy or "LIFO"
            workload = build_workload(model, [gpus], passes=passes, priority=priority)
            self._warn_of_free_collectives(model, workload, lambda _: False)
            result = run(workload, costs, timeline=timeline)
            result = add_pipeline(result, model, gpus, costs, settings.pp_overlap, passes)
            return result._replace(setup=f"{setup}, {priority}")

        _refuse(
            settings, ("scheduling_policy", "chunks"), "changes no sum of SimAI's; add --events"
        )
        if model.recompute_before:
            self._warn("SimAI's sum leaves out the header's recomputation; --events runs it")
        overlap = Overlap(
            settings.dp_overlap, settings.tp_overlap, settings.ep_overlap, settings.pp_overlap
        )
        result = sum_up(model, gpus, costs, overlap, passes=passes, timeline=timeline)
        return result._replace(setup=f"{setup}, summed as SimAI does")

    def _warn_of_borrowing(self, model: Model, costs: BusCosts) -> None:
        for section, stages in (("TP", STAGES[:2]), ("DP", STAGES[2:])):
            kinds = {layer.step(stage).collective for layer in model.layers for stage in stages}
            if "all_reduce" in kinds and costs.borrows(section):
                self._warn(
                    f"{section} allreduce has no bandwidth, so {section} allgather's is used"
                )

    def _warn_of_free_collectives(
        self, model: Model, workload: Workload, is_flat: Callable[[Kind], bool]
    ) -> None:
        everyone = workload.classes[0]
        issued = {
            (op.layer, op.stage): op.collective for op in everyone.program if isinstance(op, Issue)
        }
        skipped = [
            workload.describe(index, stage)
            for index, layer in enumerate(model.layers)
            for stage in STAGES
            if layer.step(stage).collective and (index, stage) not in issued
            if (index, stage) != (0, "ig")  # nobody needs the gradient of the input
        ]
        if skipped:
            self._warn(
                f"{model.policy} never issues {len(skipped):,} of the file's collectives, "
                f"such as the {skipped[0]}"
            )
        for kind, group in dict.fromkeys((each.kind, each.group) for each in issued.values()):
            name = f"the {group.name} group's {kind.replace('_', '-')}"
            if group.size == 1 < everyone.ranks:
                self._warn(f"{name} spans one rank here, so it costs nothing")
            elif group.size < everyone.ranks and is_flat(kind):
                effect = "spans every rank" if group.stride == 1 else "costs nothing"
                self._warn(f"{name} {effect}: its algorithm takes the cluster for dimension 0")


def _refuse(settings: SimulateSettings, names: Iterable[str], reason: str) -> None:
    """Refuse flags that were moved from their defaults and would do nothing."""
    for name in names:
        if getattr(settings, name) != declarations(SimulateSettings)[name].default:
            raise UserError(f"--{name} {reason}")


def _resolve_network(
    network: Network | None, settings: SimulateSettings, default_ranks: int | None
) -> Network:
    """Apply the flags to a file's network, or build one from the flags alone."""
    from_file = network is not None
    if network is None:
        ranks = settings.ranks or default_ranks
        units = settings.units_count or ((ranks,) if ranks else ())
        if not units or not settings.bandwidth:
            raise UserError("describe the cluster with --network, or with --ranks and --bandwidth")
        # A link to every peer, so that each message takes one hop at the given bandwidth.
        network = Network([Dimension("FullyConnected", n, 1, links=max(1, n - 1)) for n in units])
    else:
        units = settings.units_count or _resized(network.units, settings.ranks)
    count = len(network.dimensions)
    if len(units) != count:
        cause = f"has {count} dimension(s), but --units_count gives {len(units)}"
        raise UserError(cause, settings.network)
    bandwidths, latencies = _link_flags(settings, count, from_file)
    dimensions = [
        dimension._replace(
            units=n,
            bytes_per_ns=bandwidth.instead_of(dimension.bytes_per_ns),
            latency_ns=latency.instead_of(dimension.latency_ns),
        )
        for dimension, n, bandwidth, latency in zip(
            network.dimensions, units, bandwidths, latencies, strict=True
        )
    ]
    return network._replace(dimensions=dimensions)


def _resized(units: tuple[int, ...], ranks: int | None) -> tuple[int, ...]:
    """Inner dimensions fill first, and only the outermost grows: more servers, not larger ones."""
    if ranks is None:
        return units
    inner, left = [], ranks
    for size in units[:-1]:
        inner.append(min(size, left))
        left, remainder = divmod(left, inner[-1])
        if remainder:
            raise UserError(
                f"--ranks {ranks} does not fill inner dimensions of "
                f"{' × '.join(map(str, units[:-1]))} evenly; --units_count sets every dimension"
            )
    return (*inner, left)


def _resolve_bus(table: BusBandwidths | None, settings: SimulateSettings, gpus: int) -> BusCosts:
    if table is None and not settings.bandwidth:
        raise UserError("is SimAI's; give --busbw, or --bandwidth", settings.workload)
    (bandwidth,), (latency,) = _link_flags(settings, 1, from_file=table is not None)
    if settings.gpus_per_server and not table:
        raise UserError("--gpus_per_server chooses among the bandwidths of --busbw")
    if settings.latency and latency.relative:
        raise UserError("--latency: a table of bus bandwidths has no latency to multiply")
    return BusCosts(
        table.scaled(bandwidth.value)
        if table and bandwidth.relative
        else BusBandwidths.uniform(bandwidth.value),
        latency_ns=latency.instead_of(0),
        chunks=settings.chunks or 1,
        one_server=gpus <= (settings.gpus_per_server or 0),
    )


def _link_flags(
    settings: SimulateSettings, count: int, from_file: bool
) -> tuple[list[Amount], list[Amount]]:
    """Parse the flags into a bandwidth and a latency for each of `count` dimensions."""

    def amounts(flag: str, texts: Sequence[str], parse: Callable[[str], Amount]) -> list[Amount]:
        try:
            values = [parse(text) for text in texts] or [Amount(1, relative=True)]
        except UserError as error:
            raise UserError(f"--{flag}: {error}") from None
        if len(values) not in (1, count):
            raise UserError(f"--{flag} has {len(values)} values for {count} dimension(s)")
        if not from_file and any(value.relative for value in values):
            raise UserError(f"--{flag}: a factor needs a file's value to multiply")
        return values * (count // len(values))

    latencies = settings.latency or (() if from_file else _DEFAULT_LATENCY)
    return (
        amounts("bandwidth", settings.bandwidth, parse_bandwidth),
        amounts("latency", latencies, parse_latency),
    )
