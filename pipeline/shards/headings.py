"""How a table's columns are recognised by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

CAPTION_HEADINGS = (
    r"(image|img)?(caption|text|txt|title|comment|description|sentence|prompt|alt|alttext)s?\d*",
)


def fold_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def matching(headings: Sequence[str], asked: str | None, patterns: Iterable[str]) -> list[int]:
    """The places of the heading that is asked for, or else of the first pattern with a match."""
    if asked is not None:
        if headings.count(asked) == 1 and not asked.isdecimal():
            return [headings.index(asked)]
        patterns = [] if asked.isdecimal() else [re.escape(fold_heading(asked))]
    folded = [fold_heading(heading) for heading in headings]
    for pattern in patterns:
        if found := [index for index, name in enumerate(folded) if re.fullmatch(pattern, name)]:
            return found
    return []


def is_series(headings: Sequence[str]) -> bool:
    """One heading, or several such as caption_1 and caption_2."""
    folded = [fold_heading(heading) for heading in headings]
    stems = {name.rstrip("0123456789") for name in folded}
    return len(stems) == 1 and len(set(folded)) == len(folded)
