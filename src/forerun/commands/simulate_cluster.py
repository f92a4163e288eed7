"""The cluster that `simulate` runs on: a file's with the flags applied, or the flags' alone."""

from collections.abc import Callable, Sequence

from forerun.files.errors import UserError
from forerun.settings.simulation import SimulateSettings
from forerun.simulator import BusBandwidths, BusCosts, Dimension, Model, Network
from forerun.simulator.units import Amount, parse_bandwidth, parse_latency

_DEFAULT_LATENCY = ("1us",)


def resolve_network(network: Network | None, settings: SimulateSettings, model: Model) -> Network:
    from_file = network is not None
    if network is None:
        ranks = settings.ranks or (model.simai and model.simai.gpus)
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
        each._replace(
            units=n,
            bytes_per_ns=bandwidth.instead_of(each.bytes_per_ns),
            latency_ns=latency.instead_of(each.latency_ns),
        )
        for each, n, bandwidth, latency in zip(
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


def resolve_bus(table: BusBandwidths | None, settings: SimulateSettings, gpus: int) -> BusCosts:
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
    """A bandwidth and a latency for each of `count` dimensions."""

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
