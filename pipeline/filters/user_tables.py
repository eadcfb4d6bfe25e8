"""The rows of a user's text, CSV, JSON Lines or Parquet file, as a stream.

No row is passed over and no text is respelled, because a takedown must not lose an entry.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pipeline.errors import SampleError
from pipeline.text import decode_lines
from pipeline.wording import some

Row = dict[str, Any]
"""By column. The value of a file that has only one column, whatever its name, is under `ONLY`."""
ONLY = ""
TITLE_LINES = 20
"""A header is looked for in this many lines."""
_SEPARATORS = ",;\t|"
_KINDS: dict[re.Pattern[str], Callable[[str], Any]] = {
    re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII): json.loads,
    re.compile("true|false", re.IGNORECASE): lambda cell: cell.lower() == "true",
}


class TableError(ValueError):
    """The message continues a sentence that starts with the name of the file."""


def no_column(names: Sequence[str], columns: Collection[str]) -> TableError:
    return TableError(
        f"has no column {names[0]}, but {some(list(filter(None, columns)), 12)}. "
        "Name the field with --by, so that its last part is the column's name"
    )


def read_lines(path: Path) -> Iterator[str]:
    """The file may be compressed, if its name says so."""
    import pyarrow as pa

    with io.BufferedReader(pa.input_stream(str(path))) as file:
        yield from decode_lines(file)


def read_parquet(path: Path, wanted: Collection[str] | None) -> Iterator[Row]:
    """`wanted` has columns in lower case. All are read if the file has none of them."""
    import pyarrow.parquet as pq

    from pipeline.shards.parquet.values import cells_of

    # With a buffer, a row group is never in memory whole.
    with pq.ParquetFile(str(path), buffer_size=1 << 20, pre_buffer=False) as file:
        names = [name for name in file.schema_arrow.names if not _is_index(name)]
        columns = [name for name in names if name.lower() in (wanted or ())]
        if not set(map(str.lower, columns)) - {"shard"}:
            columns = names
        for batch in file.iter_batches(4096, columns=columns, use_threads=False):
            cells = [cells_of(batch[name], name) for name in columns]
            if error := next((c for c in chain(*cells) if isinstance(c, SampleError)), None):
                raise TableError(f"cannot be read: {error.detail.partition(';')[0]}")
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


def read_json(path: Path) -> Iterator[Row]:
    """JSON Lines, or one array, which has to fit in memory."""
    lines, number = read_lines(path), 0
    try:
        for number, line in enumerate(lines, 1):  # noqa: B007
            if line.lstrip().startswith("["):
                values = json.loads("".join([line, *lines]))
            else:
                values = [json.loads(line)] if line.strip() else []
            yield from (value if isinstance(value, dict) else {ONLY: value} for value in values)
    except json.JSONDecodeError as error:
        place = number + error.doc[: error.pos].rstrip("\n").count("\n")
        raise TableError(f"is not JSON Lines, from line {place}: {error.msg}") from None


def read_csv(path: Path, names: Sequence[str], typed: bool) -> Iterator[Row]:
    """The header is the first line with one of `names`. A file of one column needs none.

    With `typed`, the other columns but txt are numbers or booleans if all their cells are.
    """
    start, separator, header = _find_header(path, names)
    # Tab-separated captions are often written as they are, with quotes that enclose nothing.
    is_quoted = separator != "\t" or _has_sound_quotes(path, start)

    width = len(header)
    places = {name: at for at, name in enumerate(header) if width == 1 or not _is_index(name)}

    def rows() -> Iterator[Row]:
        for line, cells in _cells(path, start, separator, is_quoted, skips_spaces=width > 1):
            if len(cells) != width:
                cells = [separator.join(cells)] if width == 1 else cells + [""] * width
                if any(cells[width:]):
                    raise TableError(
                        f"has more cells on line {line} than the {width} in its header. "
                        f"Put quotes around a cell that holds {separator!r}"
                    )
            if any(cells):
                yield {name: cells[at] or None for name, at in places.items()}

    others = [name for name in places if typed and name.lower() not in ("txt", *names)]
    kinds = _find_kinds(rows(), others)
    for row in rows():
        for name, kind in kinds.items():
            row[name] = row[name] and kind(row[name])
        yield row


def _find_header(path: Path, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of lines before the rows, the separator, and the columns."""
    lines = list(islice(read_lines(path), TITLE_LINES))

    def splits(line: str) -> list[tuple[str, list[str]]]:
        """The separator that gives the most cells comes first."""
        cells = (next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS)
        stripped = ([cell.strip() for cell in each] for each in cells)
        pairs = zip(_SEPARATORS, stripped, strict=True)
        return sorted(pairs, key=lambda pair: -sum(map(bool, pair[1])))

    for number, line in enumerate(lines, 1):
        for separator, cells in splits(line):
            # Above a header of one column, a title cannot be told from an entry.
            may_be_header = len(cells) > 1 or not "".join(lines[: number - 1]).strip()
            if may_be_header and any(cell.lower() in names for cell in cells):
                return number, separator, cells
    _, first = splits(next((line for line in lines if line.strip()), ""))[0]
    if len(first) > 1:
        raise no_column(names, first)
    return 0, ",", [ONLY]


def _cells(
    path: Path, start: int, separator: str, is_quoted: bool, skips_spaces: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(read_lines(path), start, None),
        delimiter=separator,
        quotechar='"' if is_quoted else None,
        skipinitialspace=skips_spaces,
        strict=True,
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"cannot be read from line {line}: {error}. Check its quotes") from None


def _has_sound_quotes(path: Path, start: int) -> bool:
    """Not if one is left open, or closes only after a line that is a row of its own."""
    try:
        cells = chain.from_iterable(row for _, row in _cells(path, start, "\t", True))
        return not any("\t" in cell.partition("\n")[2] for cell in cells)
    except TableError:
        return False


def _find_kinds(rows: Iterator[Row], columns: Sequence[str]) -> dict[str, Callable[[str], Any]]:
    fitting = {name: list(_KINDS) for name in columns}
    while any(fitting.values()) and (row := next(rows, None)):
        for name, patterns in fitting.items():
            if row[name]:
                fitting[name] = [each for each in patterns if each.fullmatch(row[name])]
    return {name: _KINDS[patterns[0]] for name, patterns in fitting.items() if patterns}


def _is_index(column: str) -> bool:
    """pandas writes its index as a column under one of these names."""
    return column in ("", "Unnamed: 0", "__index_level_0__")
