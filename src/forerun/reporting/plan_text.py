"""Profiles and plans, for people."""

from collections.abc import Sequence

from forerun.console.progress import duration
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.link_costs import wire_bytes
from forerun.planning.plans import Plan
from forerun.planning.profile import Links, Profile
from forerun.reporting.tables import table
from forerun.simulator.units import format_size

_BEST_SHOWN = 5


def describe_profile(profile: Profile) -> list[str]:
    device = profile.device
    rates = DeviceCosts(profile, profile.nodes, profile.ranks_per_node, device.precision).rates()
    origin = "" if device.timings else ", going by its data sheet"
    places = {"Within a node": profile.within, "Between nodes": profile.between}
    return [
        f"{device.name} in {device.precision}, {format_size(device.memory_bytes)}; "
        f"{_count(profile.nodes, 'node')} of {_count(profile.ranks_per_node, 'rank')}.",
        f"A rank multiplies at {rates.flops_per_second / 1e9:,.0f} GFLOP/s and streams "
        f"{rates.bytes_per_second / 1e9:,.1f} GB/s{origin}.",
        *(f"{place}: {_links(links)}" for place, links in places.items() if links),
    ]


def _links(links: Links) -> str:
    kind, points = next(iter(links.curves.items()))
    size, seconds, stolen = points[-1]
    rate = wire_bytes(kind, size, links.ranks) / max(seconds, 1e-9)
    text = f"{kind} takes at least {_time(points[0].seconds)}, and sends {rate / 1e6:,.0f} MB/s"
    if stolen:
        text += f"; compute loses {stolen / seconds:.0%} of that time, and makes it "
        text += f"{links.slowdown:.1f} times as long"
    return f"{text} ({links.source})."


def describe_plans(plans: Sequence[Plan]) -> list[str]:
    """The best few, and the best on each number of nodes."""
    best = plans[0]
    firsts = {plan.ranks: place for place, plan in reversed(list(enumerate(plans)))}
    places = sorted({*range(min(_BEST_SHOWN, len(plans))), *firsts.values()})
    rows = [_row(place, plans[place]) for place in places]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    low, high = best.step_seconds_range
    notes = {"Measured": best.measured, "Extrapolated": best.extrapolated}
    return [
        table(cells, ">" * len(titles)),
        "",
        f"The best of {len(plans):,} that fit: {_count(best.steps, 'step')} of {_time(low)} to "
        f"{_time(high)}, going by {best.accuracy.source}.",
        *(f"{title}: {'; '.join(items)}." for title, items in notes.items() if items),
        "",
        best.command,
    ]


_SHORT_TITLES = {
    "micro_batch_size": "micro-batch",
    "gradient_compression": "compression",
    "gradient_checkpointing": "recompute",
    "bucket_megabytes": "bucket MB",
    "nrings": "rings",
    "virtual_stages": "virtual",
    "shard_optimizer": "sharded",
}


def _row(place: int, plan: Plan) -> dict[str, str]:
    row = {
        "#": str(place + 1),
        "nodes": str(plan.nodes),
        "step": _time(plan.step_seconds),
        "total": duration(plan.total_seconds),
        "memory": format_size(plan.memory_bytes),
        "exposed comm": f"{plan.exposed_comm_seconds / plan.step_seconds:.0%}",
    }
    if plan.bubble_seconds:
        row["bubble"] = f"{plan.bubble_seconds / plan.step_seconds:.0%}"
    if plan.cost is not None:
        row["cost"] = f"{plan.cost:,.2f}"
    for name, value in plan.flags.items():
        text = ("no", "yes")[value] if isinstance(value, bool) else str(value).removesuffix(".0")
        row[_SHORT_TITLES.get(name, name.removesuffix("_parallel"))] = text
    return row


def _time(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
