"""Splits delimited text into rows, whether its writer quoted cells or not.

Caption files mix both habits: pandas quotes a caption that holds a quote, and Flickr8k starts
captions with a bare one. The `csv` module would drop those quotes, or swallow the lines up to the
next. Here quotes are syntax only when they enclose a whole cell.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.tools.ingest.columns import names_an_image

QUOTED = r' *+"((?:[^"]++|"")*+)" *+'
BACKSLASH_QUOTED = r' *+"((?:[^"\\]++|\\.)*+)" *+'


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # without the empty ones at the end
    has_open_quote: bool = False


def split_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not blank. Only a line feed ends one: U+2028 and its like are text."""
    stops = re.escape(separator) + r"\n"
    bare = re.compile(f"[^{stops}]*")
    quoted = re.compile(rf"(?:{QUOTED}|{BACKSLASH_QUOTED})(?=[{stops}]|\Z)")
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        has_open_quote = False
        if text.find('"', start, end) < 0:
            cells = text[start:end].split(separator)
        else:
            cells, end = [], start - 1
            while not cells or text.startswith(separator, end):
                match = quoted.match(text, end + 1)
                if match and not _swallows_a_row(match[0], separator):
                    cells.append(_unquote(match))
                else:
                    match = bare.match(text, end + 1)
                    assert match
                    cells.append(match[0])
                    has_open_quote |= match[0].startswith('"') and match[0].count('"') % 2 == 1
                end = match.end()
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield Row(line, cells, has_open_quote)
        line += text.count("\n", start, end) + 1
        start = end + 1


def _unquote(match: re.Match[str]) -> str:
    if match[1] is not None:
        return match[1].replace('""', '"')
    return re.sub(r'\\(["\\])', r"\1", match[2])


def _swallows_a_row(cell: str, separator: str) -> bool:
    """Whether a stray quote has paired with another on a later row."""
    later_lines = cell.split("\n")[1:]
    return any(
        separator in line and any(map(names_an_image, line.split(separator)))
        for line in later_lines
    )
