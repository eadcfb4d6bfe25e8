"""Which columns of a Parquet file hold its images, its caption and its key."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import ShardError
from pipeline.images.containers import SIGNATURES
from pipeline.images.decode import is_image_field
from pipeline.shards.headings import CAPTION_HEADINGS, fold_heading, is_series, matching
from pipeline.shards.parquet.file import ParquetFile
from pipeline.shards.sample import MAX_FIELD_NAME_BYTES, ReadOptions, name_bytes, shortened
from pipeline.wording import some

CELLS_TO_JUDGE = 32
"""Of a binary column, to see whether it holds images."""
_IMAGE_HEADINGS = {"image", "images", "img", "imagebytes"}
_OTHER_MEDIA = {"Audio", "Video", "Pdf", "Nifti"}
"""`datasets` stores these in the same struct as an image."""


@dataclass(frozen=True)
class ColumnRoles:
    images: Sequence[str]
    captions: Sequence[str]
    """Each gives a line of `txt`."""
    key: str | None
    others: Sequence[str]
    """The keys of `json`."""

    @property
    def names(self) -> list[str]:
        key = [self.key] if self.key else []
        return list(dict.fromkeys([*self.images, *self.captions, *key, *self.others]))


def assign_roles(file: ParquetFile, options: ReadOptions) -> ColumnRoles:
    schema = file.schema
    if len(set(schema.names)) < len(schema.names):
        raise _refusal("bad_column", schema, "two columns have one name", "rename one")
    kept = [column for column in schema if column.name.lower() not in options.drop]
    images = [column.name for column in kept if _holds_images(file, column, options)]
    if not images:
        advice = (
            "download or embed the images first, since a run does not follow paths or URLs, or "
            "name a binary column of images with --images"
        )
        raise _refusal("no_image_column", schema, "the file has no column of images", advice)
    if long := next((n for n in images if name_bytes(n) > MAX_FIELD_NAME_BYTES), None):
        cause = f"the name of the column {shortened(long)} is over {MAX_FIELD_NAME_BYTES} bytes"
        raise _refusal("bad_column", schema, cause, "rename it")
    captions, unclear = _find_captions(schema, kept, options.caption_column)
    options.on_columns(schema.names, unclear)
    # Several captions stay in `json` too, since `txt` cannot show where each one ends.
    moved = captions if len(captions) == 1 and is_text(schema.field(captions[0]).type) else []
    others = [column.name for column in kept if column.name not in (*images, *moved)]
    return ColumnRoles(images, captions, _find_key(schema, options.key_column), others)


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType))


def is_text(kind: pa.DataType) -> bool:
    return _plain(kind) in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(kind: pa.DataType) -> bool:
    plain = _plain(kind)
    is_fixed = bool(pa.types.is_fixed_size_binary(plain))
    return is_fixed or plain in (pa.binary(), pa.large_binary(), pa.binary_view())


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _item(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def _holds_images(file: ParquetFile, column: pa.Field, options: ReadOptions) -> bool:
    kind, is_named = _item(column.type), column.name.lower() in options.images
    if pa.types.is_struct(kind):
        is_file = "bytes" in (names := {each.name for each in kind}) and names <= {"bytes", "path"}
        # A column of paths alone is written with bytes of the type null.
        is_file = is_file and (_is_binary(held := kind.field("bytes").type) or held == pa.null())
        return is_file and (is_named or not _is_other_media(file.schema, column.name))
    if kind == pa.null():  # The type that a writer infers where no row of the file has an image.
        return is_named or fold_heading(column.name) in _IMAGE_HEADINGS
    if not _is_binary(kind):
        return False
    if is_named or is_image_field(column.name, codecs=True):
        return True
    cells = islice(_beginnings(file, column), CELLS_TO_JUDGE)
    found = [SIGNATURES.match(cell) for cell in cells]
    if not found:
        return fold_heading(column.name) in _IMAGE_HEADINGS
    # One hash in 30,000 starts with a signature of two bytes, such as a BMP's.
    return all(found) or any(match and len(match[0]) > 2 for match in found)


def _is_other_media(schema: pa.Schema, name: str) -> bool:
    with suppress(LookupError, AttributeError, TypeError, ValueError, RecursionError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]
        feature = feature[0] if isinstance(feature, list) else feature
        return feature.get("feature", feature)["_type"] in _OTHER_MEDIA
    return False


def _beginnings(file: ParquetFile, column: pa.Field) -> Iterator[bytes]:
    for group in range(len(file.group_rows)):
        if file.is_all_null(group, column.name):
            continue
        is_found = False
        for batch in file.batches(group, [column.name]):
            cells = batch.column(column.name)
            for cell in pc.list_flatten(cells) if is_list(column.type) else cells:
                if data := cell.as_py():
                    is_found = True
                    yield data[:64]
        if is_found:  # The next row group would have to be fetched twice.
            return


def _find_captions(
    schema: pa.Schema, kept: Sequence[pa.Field], asked: str | None
) -> tuple[list[str], list[str]]:
    """The caption's columns; or none, and the several that could each be it."""
    if asked:
        column = _named(schema, asked, "--caption-column")
        if not is_text(_item(column.type)):
            cause = f"the column {column.name} holds {str(column.type)[:80]}, not text"
            raise _refusal("bad_column", schema, cause, "name another with --caption-column")
        return [column.name], []
    # A list under such a name, as FineVision's `texts`, is a conversation or a document.
    texts = [column.name for column in kept if is_text(column.type)]
    found = [texts[index] for index in matching(texts, None, CAPTION_HEADINGS)]
    return (found, []) if is_series(found) else ([], found)


def _find_key(schema: pa.Schema, asked: str | None) -> str | None:
    if not asked:
        return None
    column = _named(schema, asked, "--key-column")
    if not is_text(column.type) and not pa.types.is_integer(_plain(column.type)):
        cause = f"the column {column.name} holds {str(column.type)[:80]}, not text or integers"
        raise _refusal("bad_column", schema, cause, "name another with --key-column")
    return str(column.name)


def _named(schema: pa.Schema, asked: str, flag: str) -> pa.Field:
    found = (
        [schema.names.index(asked)] if asked in schema.names else matching(schema.names, asked, ())
    )
    if len(found) != 1:
        cause = f"the file has no column {asked}"
        raise _refusal("missing_column", schema, cause, f"name one of them with {flag}")
    return schema.field(found[0])


def _refusal(reason: str, schema: pa.Schema, cause: str, advice: str) -> ShardError:
    columns = some([f"{column.name[:40]}: {str(column.type)[:40]}" for column in schema], 50)
    return ShardError(reason, f"{cause}, and its columns are {columns}; {advice}")
