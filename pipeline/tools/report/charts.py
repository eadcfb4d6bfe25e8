"""Charts as numbers. Places are percentages of the plot, so text keeps its size on any screen."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Tick = tuple[float, str]


@dataclass(frozen=True)
class Column:
    value: float
    title: str
    muted: bool = False


@dataclass(frozen=True)
class Chart:
    label: str
    columns: Sequence[Column]
    top: float
    levels: Sequence[Tick]
    ticks: Sequence[Tick]
    marks: Sequence[float] = ()


def column_chart(
    label: str,
    columns: Sequence[Column],
    ticks: Sequence[Tick],
    name: Callable[[float], str],
    marks: Sequence[float] = (),
) -> Chart:
    highest = max(column.value for column in columns) or 1
    step = round_step(highest / 4)
    steps = math.ceil(highest / step)
    levels = [(100 * n / steps, name(n * step)) for n in range(steps + 1)]
    return Chart(label, columns, steps * step, levels, ticks, marks)


def round_step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)


def compact(number: float) -> str:
    for unit in ("", "k", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.3g}T"


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}".replace(".0%", "%")
