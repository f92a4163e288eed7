"""A timeline in Chrome's trace format, which Perfetto opens, or as a Chakra trace."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from heapq import heappop, heappush
from pathlib import Path
from typing import Any

from forerun.files.atomic import atomic_file
from forerun.files.errors import UserError
from forerun.simulator.chakra.files import SUFFIX
from forerun.simulator.results import Span, Timeline


def write_trace(path: Path, spans: Iterable[Span]) -> None:
    """Write a process for each class of rank, with threads for compute, collectives and links.

    A name that ends in `.et` gets the workload behind the spans instead, as a Chakra trace.
    """
    if path.suffix == SUFFIX:
        from forerun.simulator.chakra.writer import write_chakra

        if not isinstance(spans, Timeline):
            raise UserError(
                "cannot be written: this run has no operations for a Chakra trace", path
            )
        write_chakra(path, spans.workload)
        return
    with atomic_file(path) as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": [')
        for index, event in enumerate(_events(spans)):
            file.write((b",\n" if index else b"\n") + json.dumps(event).encode())
        file.write(b"\n]}\n")


def _events(spans: Iterable[Span]) -> Iterator[dict[str, Any]]:
    classes = tracks_by_class(spans)
    thread = len(classes)  # Perfetto takes a thread with its process's number for the main one
    for process, (rank_class, tracks) in enumerate(classes.items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": rank_class}}
        for (_, track), members in sorted(tracks.items()):
            for index, lane in enumerate(lanes(members)):
                thread += 1
                place = {"pid": process, "tid": thread}
                name = f"{track} #{index + 1}" if index else track
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
                for span in lane:
                    yield {
                        "ph": "X",
                        "name": span.name,
                        "cat": span.activity,
                        "ts": span.start_ns / 1000,
                        "dur": (span.end_ns - span.start_ns) / 1000,
                        **place,
                    }


def tracks_by_class(spans: Iterable[Span]) -> Mapping[str, Mapping[tuple[int, str], list[Span]]]:
    """Group the spans that take time. A track's key is its place in the order, and its name."""
    classes: defaultdict[str, defaultdict[tuple[int, str], list[Span]]]
    classes = defaultdict(lambda: defaultdict(list))
    for span in spans:
        if span.end_ns > span.start_ns:
            classes[span.rank_class][_track(span)].append(span)
    return classes


def _track(span: Span) -> tuple[int, str]:
    if span.activity == "phase":
        return 2, span.link
    return (1, "collectives") if span.activity == "collective" else (0, "compute")


def lanes(spans: list[Span]) -> list[list[Span]]:
    """Viewers drop bars that overlap on one thread, so each takes the first lane that is free."""
    found: list[list[Span]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []  # until when, and which lane
    for span in sorted(spans, key=lambda span: span.start_ns):
        while busy and busy[0][0] <= span.start_ns:
            heappush(free, heappop(busy)[1])
        if not free:
            free.append(len(found))
            found.append([])
        lane = heappop(free)
        found[lane].append(span)
        heappush(busy, (span.end_ns, lane))
    return found
