"""Numbers and lists, as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def one_line(text: str) -> str:
    """A key or a file's name may hold a line break, which must not begin a line of ours."""
    return text.replace("\n", "\\n")


def rounded(number: float) -> str:
    """Three significant digits, or the whole number if it has more."""
    if number >= 100:
        return f"{number:,.0f}"
    return f"{number:.3g}" if number >= 0.001 or not number else "under 0.001"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{rounded(count)} {unit}"
        count /= 1000
    return f"{rounded(count)} PB"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.2g} s" if seconds >= 0.01 else f"{seconds:.2f} s"
    if round(seconds) < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
