"""Times contenders side by side, so that a machine's drift cancels out of their ratios."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name")


@dataclass(frozen=True)
class Spread:
    """One value for each round. It formats as the median, then the lowest and the highest."""

    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __mul__(self, factor: float) -> Spread:
        return Spread(tuple(value * factor for value in self.values))

    def __truediv__(self, other: Spread) -> Spread:
        """Round by round."""
        return Spread(tuple(a / b for a, b in zip(self.values, other.values, strict=True)))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({min(self.values):{spec}}–{max(self.values):{spec}})"


def rates_side_by_side(
    contenders: Mapping[Name, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[Name, Spread]:
    """Work a second. A contender does its work to the end, and returns how much that was."""
    for contender in contenders.values() if warm_up else ():
        contender()
    rates: dict[Name, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            start = time.perf_counter()
            amount = contenders[name]()
            rates[name].append(amount / (time.perf_counter() - start))
        order.reverse()
    return {name: Spread(tuple(values)) for name, values in rates.items()}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown."""
    lines = [[str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
