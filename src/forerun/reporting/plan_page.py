"""Ranked plans, as a page."""

from collections.abc import Sequence

from forerun.console.quantities import duration, format_memory, format_seconds
from forerun.files.errors import UserError
from forerun.planning.plans import Plan
from forerun.reporting.pages.parts import Bar, Bars, Command, Figure, Page, Section, Table, Tiles
from forerun.reporting.pages.timeline import timeline_part
from forerun.reporting.plan_text import count, evidence, ranking, run_summary, shown_places

_BEST_SHOWN = 12
_COLOURS = {"compute": 0, "exposed communication": 1, "pipeline bubble": 7}


def plan_page(plans: Sequence[Plan]) -> Page:
    best, places = plans[0], shown_places(plans, _BEST_SHOWN)
    header, *rows = ranking(plans, places)
    spread = " to ".join(map(format_seconds, best.step_seconds_range))
    figures = [
        Figure("A step", format_seconds(best.step_seconds), spread),
        Figure("The run", duration(best.total_seconds), count(best.steps, "step")),
        Figure("Memory", format_memory(best.memory_bytes), "on the fullest rank"),
        Figure("Nodes", f"{best.nodes:,}", count(best.ranks, "rank")),
        *([] if best.cost is None else [Figure("Cost", f"{best.cost:,.2f}")]),
    ]
    if best.tokens_per_second and best.mfu:
        figures.insert(
            2, Figure("Tokens/s", f"{best.tokens_per_second:,.0f}", f"{best.mfu:.0%} MFU")
        )
    basis = " ".join([*run_summary(best), *evidence(best)])
    has_bubble = any(plans[place].bubble_seconds for place in places)
    colours = dict([*_COLOURS.items()][: 3 if has_bubble else 2])
    bars = [_bar(place, plans[place]) for place in places]
    note = "The best few, and the best on each number of nodes."
    try:
        spans = best.timeline()
    except UserError:
        spans, note = [], f"{note} The best one's step has too many operations to draw."
    sections = [
        Section("", [Tiles(figures), Command("To run it", best.command, basis)]),
        Section("Ranking", [Table("", header, rows, ">", note), Bars("A step", colours, bars)]),
        Section("The best plan's step", list(timeline_part("", spans))),
    ]
    subtitle = f"The best of {len(plans):,} that fit, going by {best.accuracy.source}"
    return Page("Plan", subtitle, sections if spans else sections[:-1])


def _bar(place: int, plan: Plan) -> Bar:
    times = plan.compute_seconds, plan.exposed_comm_seconds, plan.bubble_seconds
    name = f"#{place + 1}, {count(plan.nodes, 'node')}"
    return Bar(name, dict(zip(_COLOURS, times, strict=True)), format_seconds(plan.step_seconds))
