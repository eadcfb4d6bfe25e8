"""Captions from delimited text, with or without a header, whether its writer quoted cells or not.

Caption files mix both habits: pandas quotes a caption that holds a quote, and Flickr8k starts
captions with a bare one. The `csv` module would drop those quotes, or swallow the lines up to the
next. Here quotes are syntax only when they enclose a whole cell.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from pipeline.tools.ingest.columns import (
    CaptionError,
    Columns,
    NoCaptionsError,
    choose_columns,
    count_known,
    image_name,
    names_an_image,
)
from pipeline.tools.ingest.options import IngestOptions

SEPARATORS = "\t,;|"
# These are common in captions, so a file that uses one is expected to quote properly.
PUNCTUATION = ",;"
ROWS_TO_SURVEY = 100
# One row of Flickr30k's own file lacks the pipe between its number and its caption.
NUMBER_THEN_CAPTION = re.compile(r"\s*(\d+)\s+(\S.*)")
QUOTED = r' *+"((?:[^"]++|"")*+)" *+'
BACKSLASH_QUOTED = r' *+"((?:[^"\\]++|\\.)*+)" *+'


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]  # without the empty ones at the end
    has_open_quote: bool = False


@dataclass(frozen=True)
class TableLayout:
    separator: str
    columns: Columns
    width: int
    first_line: int  # of the data
    header: list[str] | None = None


def read_table(text: str, options: IngestOptions) -> Iterator[tuple[str, list[str]]]:
    layout = _find_layout(text, options)
    for row in _split_rows(text, layout.separator):
        if row.line < layout.first_line or row.cells == layout.header or _is_comment(row):
            continue
        if row.has_open_quote and layout.separator in PUNCTUATION:
            raise CaptionError(
                f"opens a quote on line {row.line} and does not close it. Close it, and double "
                "each quote inside a quoted cell"
            )
        cells = _fit(row, layout)
        name = image_name(cells[layout.columns.image])
        if not name:
            raise CaptionError(f"names no image on line {row.line}. Mend or remove that line")
        yield name, [cells[index] for index in layout.columns.captions]


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and not any(map(names_an_image, row.cells))


def _find_layout(text: str, options: IngestOptions) -> TableLayout:
    surveys = {each: list(islice(_split_rows(text, each), ROWS_TO_SURVEY)) for each in SEPARATORS}
    starts = {each: _first_image_row(rows) for each, rows in surveys.items()}
    # Only the right separator cuts the name of an image cleanly out of its row.
    separator = min(SEPARATORS, key=lambda each: starts[each][0])
    start = starts[separator][1]
    if start is None:
        return _layout_without_image_names(surveys, options)
    above = [row for row in surveys[separator][:start] if len(row.cells) > 1]
    data = surveys[separator][start:]
    if header := _known_header(above, options):
        return _layout_under(header, separator, options)
    # Anything as wide as the data is a header, and a guess at its columns could be wrong.
    narrowest = min(len(row.cells) for row in data if len(row.cells) > 1)
    if wide := [row for row in above if len(row.cells) >= narrowest and not _is_comment(row)]:
        return _layout_under(wide[-1], separator, options)
    # The first images may have no caption.
    first = next(row for row in surveys[separator] if any(map(names_an_image, row.cells)))
    return replace(_layout_without_header(data, separator, options), first_line=first.line)


def _first_image_row(rows: list[Row]) -> tuple[tuple[float, ...], int | None]:
    """The rank of a separator, lowest best, and the index of the first row that it cuts well."""
    for index, row in enumerate(rows):
        names = [cell for cell in row.cells if names_an_image(cell)]
        if names and len(row.cells) > 1:
            others = sum(names[0].count(each) for each in SEPARATORS)
            return (row.line, row.cells.index(names[0]) > 0, others), index
    return (float("inf"),), None


def _known_header(rows: list[Row], options: IngestOptions) -> Row | None:
    return next((row for row in rows if count_known(row.cells, options) == 2), None)


def _layout_without_image_names(
    surveys: dict[str, list[Row]], options: IngestOptions
) -> TableLayout:
    """The file may still name images by their stems."""
    for separator, rows in surveys.items():
        if header := _known_header(rows, options):
            return _layout_under(header, separator, options)
    for separator, rows in surveys.items():
        wide = [row for row in rows if len(row.cells) > 1]
        if len(wide) > len(rows) / 2 and count_known(wide[0].cells, options):
            return _layout_under(wide[0], separator, options)
        if len(wide) > len(rows) / 2 and (separator == "\t" or options.caption_column):
            return _layout_without_header(wide, separator, options)
    raise NoCaptionsError(
        "has neither a known header, nor rows with an image's name and a caption that are "
        "separated by a tab, a comma, a semicolon or a pipe. If it has a header, name its columns "
        "with --image-column and --caption-column"
    )


def _layout_under(header: Row, separator: str, options: IngestOptions) -> TableLayout:
    columns = choose_columns([cell.strip() for cell in header.cells], options)
    return TableLayout(separator, columns, len(header.cells), header.line + 1, header.cells)


def _layout_without_header(rows: list[Row], separator: str, options: IngestOptions) -> TableLayout:
    first = rows[0]
    # Separators inside captions make some rows wider than the table is.
    width = min(len(row.cells) for row in rows if len(row.cells) > 1)
    if options.image_column or options.caption_column:
        numbers = IngestOptions(
            image_column=options.image_column or "1", caption_column=options.caption_column or "2"
        )
        columns = choose_columns([str(number + 1) for number in range(width)], numbers)
        return TableLayout(separator, columns, width, first.line)
    numbered = [row for row in rows if len(row.cells) > 2 and row.cells[1].strip().isdecimal()]
    if separator == "|" and len(numbered) > len(rows) / 2:
        return TableLayout(separator, Columns(0, (2,)), 3, first.line)
    is_name_later = not names_an_image(first.cells[0]) and any(map(names_an_image, first.cells))
    if is_name_later and width == 2 and names_an_image(first.cells[-1]):
        return TableLayout(separator, Columns(1, (0,)), 2, first.line)
    if is_name_later or (width > 2 and (len(rows) > 1 or numbered)):
        raise CaptionError(
            f"has no header, and line {first.line} is not just an image's name and then a caption. "
            "Give the numbers of those columns with --image-column and --caption-column"
        )
    return TableLayout(separator, Columns(0, (1,)), 2, first.line)


def _fit(row: Row, layout: TableLayout) -> list[str]:
    """The row's cells, one for each column."""
    cells, image, caption = row.cells, layout.columns.image, layout.columns.captions[-1]
    surplus = len(cells) - layout.width
    is_flickr30k = (layout.separator, image, caption, len(cells)) == ("|", 0, 2, 2)
    if is_flickr30k and (match := NUMBER_THEN_CAPTION.fullmatch(cells[1])):
        return [cells[0], *match.groups()]
    if surplus > 0 and _may_rejoin(layout):
        end = caption + surplus + 1
        return [*cells[:caption], layout.separator.join(cells[caption:end]), *cells[end:]]
    has_name_only = len(cells) > image and names_an_image(cells[image])
    if surplus <= 0 and (len(cells) > max(1, image) or has_name_only or _is_stem(cells)):
        return cells + [""] * -surplus
    raise CaptionError(
        f"has {len(cells)} cell{'s' * (len(cells) > 1)} on line {row.line}, where {layout.width} "
        f"are expected. Put quotes around a caption that holds {layout.separator!r} or a line "
        "break, and remove lines that are not captions"
    )


def _may_rejoin(layout: TableLayout) -> bool:
    """Whether surplus cells can only come from separators inside the caption."""
    is_last = layout.columns.captions == (layout.width - 1,)
    return layout.width == 2 or (is_last and layout.separator not in PUNCTUATION)


def _is_stem(cells: list[str]) -> bool:
    """One word may be an image without a caption. If it is not, it is listed as missing."""
    return len(cells) == 1 and re.fullmatch(r"[\w/-]*\d[\w/-]*", cells[0].strip()) is not None


def _split_rows(text: str, separator: str) -> Iterator[Row]:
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
