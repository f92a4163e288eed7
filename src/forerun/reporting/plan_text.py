"""Profiles and plans, for people."""

from collections.abc import Sequence

from forerun.console.quantities import duration, format_memory, format_seconds, table
from forerun.planning.device_costs import DeviceCosts
from forerun.planning.link_costs import wire_bytes
from forerun.planning.plans import Plan
from forerun.planning.profile import Links, Profile

_BEST_SHOWN = 5


def describe_profile(profile: Profile) -> list[str]:
    device = profile.device
    rates = DeviceCosts(profile, profile.nodes, profile.ranks_per_node, device.precision).rates()
    origin = "" if device.timings else ", going by its data sheet"
    places = {"Within a node": profile.within, "Between nodes": profile.between}
    return [
        f"{device.name} in {device.precision}, {format_memory(device.memory_bytes)}; "
        f"{count(profile.nodes, 'node')} of {count(profile.ranks_per_node, 'rank')}.",
        f"A rank multiplies at {rates.flops_per_second / 1e9:,.0f} GFLOP/s and streams "
        f"{rates.bytes_per_second / 1e9:,.1f} GB/s{origin}.",
        *(f"{place}: {_links(links)}" for place, links in places.items() if links),
    ]


def _links(links: Links) -> str:
    kind, points = next(iter(links.curves.items()))
    size, seconds, stolen = points[-1]
    rate = wire_bytes(kind, size, links.ranks) / max(seconds, 1e-9)
    least = format_seconds(points[0].seconds)
    text = f"{kind} takes at least {least}, and sends {rate / 1e6:,.0f} MB/s"
    if stolen:
        text += f"; compute loses {stolen / seconds:.0%} of that time, and makes it "
        text += f"{links.slowdown:.1f} times as long"
    return f"{text} ({links.source})."


def describe_plans(plans: Sequence[Plan]) -> list[str]:
    best, cells = plans[0], ranking(plans, shown_places(plans, _BEST_SHOWN))
    low, high = best.step_seconds_range
    return [
        table(cells, ">" * len(cells[0])),
        "",
        f"The best of {len(plans):,} that fit: {count(best.steps, 'step')} of "
        f"{format_seconds(low)} to {format_seconds(high)}, going by {best.accuracy.source}.",
        *run_summary(best),
        *evidence(best),
        "",
        best.command,
    ]


def run_summary(plan: Plan) -> list[str]:
    """Say what the total is made of, and what failures add to it."""
    lines, overheads = [], plan.overheads
    if overheads.seconds:
        lines.append(
            f"The total includes {duration(overheads.startup_seconds)} to start, "
            f"{duration(overheads.evaluation_seconds)} to evaluate and "
            f"{duration(overheads.saving_seconds)} to save "
            f"{count(overheads.checkpoints, 'checkpoint')}."
        )
    if plan.node_mtbf and (steps := plan.checkpoint_interval_steps):
        lines.append(
            f"With a failure every {duration(plan.node_mtbf / plan.nodes)}, save every "
            f"{count(steps, 'step')} ({duration(steps * plan.step_seconds)}), and expect the run "
            f"to take {duration(plan.expected_seconds)}."
        )
    return lines


def shown_places(plans: Sequence[Plan], best: int) -> list[int]:
    """Pick the indices of the best few plans, and of the best on each number of nodes."""
    firsts = {plan.ranks: place for place, plan in reversed(list(enumerate(plans)))}
    return sorted({*range(min(best, len(plans))), *firsts.values()})


def ranking(plans: Sequence[Plan], places: Sequence[int]) -> list[list[str]]:
    """Build the ranking's table, with its header as the first row."""
    rows = [_row(place, plans[place]) for place in places]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    titles = [
        each for each in titles if any(row.get(each) != _UNUSED.get(each, "") for row in rows)
    ]
    return [titles, *([row.get(title, "") for title in titles] for row in rows)]


def evidence(plan: Plan) -> list[str]:
    notes = {"Measured": plan.measured, "Extrapolated": plan.extrapolated}
    return [f"{title}: {'; '.join(items)}." for title, items in notes.items() if items]


# A column is left out where every plan shown has this value in it.
_UNUSED = {"context": "1", "virtual": "1", "flash": "yes"}
_SHORT_TITLES = {
    "flash_attention": "flash",
    "micro_batch_size": "micro-batch",
    "gradient_compression": "compression",
    "gradient_checkpointing": "recompute",
    "bucket_megabytes": "bucket MB",
    "nrings": "rings",
    "virtual_stages": "virtual",
    "shard_optimizer": "sharded",
    "save_checkpoints_steps": "save every",
    "save_checkpoints_minutes": "or minutes",
}


def _row(place: int, plan: Plan) -> dict[str, str]:
    row = {
        "#": str(place + 1),
        "nodes": str(plan.nodes),
        "step": format_seconds(plan.step_seconds),
        "total": duration(plan.total_seconds),
        **({"expected": duration(plan.expected_seconds)} if plan.node_mtbf else {}),
        **({"tokens/s": f"{plan.tokens_per_second:,.0f}"} if plan.tokens_per_second else {}),
        **({"MFU": f"{plan.mfu:.0%}"} if plan.mfu else {}),
        "memory": format_memory(plan.memory_bytes),
        "exposed comm": f"{plan.exposed_comm_seconds / plan.step_seconds:.0%}",
    }
    if plan.bubble_seconds:
        row["bubble"] = f"{plan.bubble_seconds / plan.step_seconds:.0%}"
    if plan.cost is not None:
        row["cost"] = f"{plan.cost:,.2f}"
    for name, value in plan.flags.items():
        text = str(value).removesuffix(".0")
        if isinstance(value, bool):
            text = "yes" if value else "no"
        row[_SHORT_TITLES.get(name, name.removesuffix("_parallel"))] = text
    return row


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
