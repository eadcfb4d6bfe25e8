"""Captions from delimited text, with or without a header."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from pipeline.tools.ingest.columns import (
    CaptionError,
    CaptionOptions,
    Columns,
    NoCaptionsError,
    choose_columns,
    count_known,
    image_name,
    names_an_image,
)
from pipeline.tools.ingest.rows import Row, split_rows

SEPARATORS = "\t,;|"
# These are common in captions, so a file that uses one is expected to quote properly.
PUNCTUATION = ",;"
ROWS_TO_SURVEY = 100
# One row of Flickr30k's own file lacks the pipe between its number and its caption.
NUMBER_THEN_CAPTION = re.compile(r"\s*(\d+)\s+(\S.*)")


@dataclass(frozen=True)
class Layout:
    separator: str
    columns: Columns
    width: int
    first_line: int  # of the data
    header: list[str] | None = None


def read_table(text: str, options: CaptionOptions) -> Iterator[tuple[str, list[str]]]:
    layout = _find_layout(text, options)
    for row in split_rows(text, layout.separator):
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


def _find_layout(text: str, options: CaptionOptions) -> Layout:
    surveys = {each: list(islice(split_rows(text, each), ROWS_TO_SURVEY)) for each in SEPARATORS}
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


def _known_header(rows: list[Row], options: CaptionOptions) -> Row | None:
    return next((row for row in rows if count_known(row.cells, options) == 2), None)


def _layout_without_image_names(surveys: dict[str, list[Row]], options: CaptionOptions) -> Layout:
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


def _layout_under(header: Row, separator: str, options: CaptionOptions) -> Layout:
    columns = choose_columns([cell.strip() for cell in header.cells], options)
    return Layout(separator, columns, len(header.cells), header.line + 1, header.cells)


def _layout_without_header(rows: list[Row], separator: str, options: CaptionOptions) -> Layout:
    first = rows[0]
    # Separators inside captions make some rows wider than the table is.
    width = min(len(row.cells) for row in rows if len(row.cells) > 1)
    if options.image_column or options.caption_column:
        numbers = CaptionOptions(options.image_column or "1", options.caption_column or "2")
        columns = choose_columns([str(number + 1) for number in range(width)], numbers)
        return Layout(separator, columns, width, first.line)
    numbered = [row for row in rows if len(row.cells) > 2 and row.cells[1].strip().isdecimal()]
    if separator == "|" and len(numbered) > len(rows) / 2:
        return Layout(separator, Columns(0, (2,)), 3, first.line)
    is_name_later = not names_an_image(first.cells[0]) and any(map(names_an_image, first.cells))
    if is_name_later and width == 2 and names_an_image(first.cells[-1]):
        return Layout(separator, Columns(1, (0,)), 2, first.line)
    if is_name_later or (width > 2 and (len(rows) > 1 or numbered)):
        raise CaptionError(
            f"has no header, and line {first.line} is not just an image's name and then a caption. "
            "Give the numbers of those columns with --image-column and --caption-column"
        )
    return Layout(separator, Columns(0, (1,)), 2, first.line)


def _fit(row: Row, layout: Layout) -> list[str]:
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


def _may_rejoin(layout: Layout) -> bool:
    """Whether surplus cells can only come from separators inside the caption."""
    is_last = layout.columns.captions == (layout.width - 1,)
    return layout.width == 2 or (is_last and layout.separator not in PUNCTUATION)


def _is_stem(cells: list[str]) -> bool:
    """One word may be an image without a caption. If it is not, it is listed as missing."""
    return len(cells) == 1 and re.fullmatch(r"[\w/-]*\d[\w/-]*", cells[0].strip()) is not None
