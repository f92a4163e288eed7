"""Times, sizes and plain-text tables, as every command shows them."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_seconds(seconds: float) -> str:
    """Format a measured time, which is known to a few digits."""
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def format_time(ns: float) -> str:
    """Format a simulated time, which is exact."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if ns >= size:
            return f"{ns / size:,.3f} {unit}"
    return f"{ns:g} ns"


def format_memory(size_bytes: float) -> str:
    """Format a size in powers of ten, as --memory_gb and --table_memory_gb take it."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size_bytes >= size:
            return f"{size_bytes / size:,.1f} {unit}"
    return f"{size_bytes / 1e3:.1f} kB"


def format_mfu(mfu: float, peak_flops_per_second: float, source: str | None) -> str:
    is_tera = peak_flops_per_second >= 1e12
    peak = peak_flops_per_second / (1e12 if is_tera else 1e9)
    origin = f", the peak by {source}" if source else ""
    return f"{mfu:.1%} of {peak:,.1f} {'T' if is_tera else 'G'}FLOP/s{origin}"


def format_message_size(size_bytes: int) -> str:
    """Format a size in powers of two, which collectives mostly come in."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= size:
            return f"{size_bytes / size:,.1f} {unit}"
    return f"{size_bytes} B"


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has a < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{align}{width}}"
            for cell, align, width in zip(row, alignment, widths, strict=True)
        ).rstrip()
        for row in rows
    )
