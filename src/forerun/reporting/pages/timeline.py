"""A simulated timeline, as a part of a page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from forerun.reporting.pages.parts import Timeline, TimelineBar, Track
from forerun.reporting.pages.render import time_unit
from forerun.reporting.trace import lanes, tracks_by_class
from forerun.simulator.results import Span

_MAX_CLASSES, _MAX_LANES, _MAX_BLOCKS = 16, 4, 6000
_COLOURS = {
    "forward": 0,
    "backward": 4,
    "other compute": 2,
    "waiting": 1,
    "collective": 6,
    "on a link": 7,
}
_STAGES = {"fwd": "forward", "ig": "backward", "wg": "backward"}


def timeline_part(title: str, spans: Sequence[Span]) -> Iterator[Timeline]:
    """Yield a timeline unless nothing takes time. However many spans there are, it stays small."""
    if not (classes := tracks_by_class(spans)):
        return
    rows: list[tuple[str, list[Span]]] = []
    is_cut = len(classes) > _MAX_CLASSES
    for rank_class in [*classes][:: -(-len(classes) // _MAX_CLASSES)]:
        for (_, name), members in sorted(classes[rank_class].items()):
            found = lanes(members)
            label = f"{rank_class}: {name}" if len(classes) > 1 else name
            rows += [("" if n else label, lane) for n, lane in enumerate(found[:_MAX_LANES])]
            is_cut |= len(found) > _MAX_LANES

    end_ns = max(span.end_ns for span in spans)
    unit_seconds, unit = time_unit(end_ns / 1e9)
    unit_ns, share = 1e9 * unit_seconds, max(1, _MAX_BLOCKS // len(rows))
    is_crowded = sum(len(lane) for _, lane in rows) > _MAX_BLOCKS
    tracks = []
    for name, lane in rows:
        blocks = [
            TimelineBar(span.name, _kind(span), span.start_ns / unit_ns, span.end_ns / unit_ns)
            for span in lane
        ]
        merges = is_crowded and len(blocks) > share
        tracks.append(Track(name, _merged(blocks, end_ns / unit_ns / share) if merges else blocks))
    kinds = {block.kind for track in tracks for block in track.blocks}
    notes = [
        "Point at a bar for its name.",
        "Short bars are merged, and coloured by the kind that takes longest." if is_crowded else "",
        "Not every rank, or every overlapping collective, is drawn." if is_cut else "",
        "--timeline writes all of it, for Perfetto.",
    ]
    colours = {kind: colour for kind, colour in _COLOURS.items() if kind in kinds}
    yield Timeline(title, colours, tracks, end_ns / unit_ns, unit, " ".join(notes))


def _kind(span: Span) -> str:
    if span.activity == "compute":
        return _STAGES.get(span.name.rpartition(" ")[2], "other compute")
    return {"wait": "waiting", "collective": "collective", "phase": "on a link"}[span.activity]


def _merged(blocks: Sequence[TimelineBar], width: float) -> list[TimelineBar]:
    """Merge the short bars that start within one `width` into one bar of their total length."""
    cells: defaultdict[int, list[TimelineBar]] = defaultdict(list)
    for block in blocks:
        if block.end - block.start < width:
            cells[int(block.start / width)].append(block)
    merged = [block for block in blocks if block.end - block.start >= width]
    for first, *others in cells.values():
        times: defaultdict[str, float] = defaultdict(float)
        for block in (first, *others):
            times[block.kind] += block.end - block.start
        name = f"{first.name} and {len(others):,} more" if others else first.name
        kind = max(times, key=times.__getitem__)
        merged.append(TimelineBar(name, kind, first.start, first.start + sum(times.values())))
    return merged
