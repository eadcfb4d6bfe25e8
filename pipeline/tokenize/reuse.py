"""Ids and scores that an earlier shard has already, found by the hash of an image's bytes."""

from __future__ import annotations

import logging
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.filters.takedown import StoredShard
from pipeline.output.codec import (
    CLIP_FIELDS,
    grid_field_names,
    read_geometry,
)
from pipeline.output.samples import StoredSample, grids_of, image_of
from pipeline.output.table import SampleRow

log = logging.getLogger(__name__)

DECIDES_IDS = ("rules", "weights", "model_config", "encoder", "latents")
"""The keys of a recipe that must agree for an id to be reused, besides its view."""
DECIDES_CLIP: tuple[str, ...] = ("rules", "clip", "clip_labels", "clip_template", "clip_embeddings")
"""Likewise for CLIP's fields. The first two decide the score."""
SAME_CAPTION = "*"
"""In place of a caption's hash, where a shard has no table and its input has not changed."""
MANY_COPIES = 16
"""An image with more, such as a site's placeholder, stays in memory and is not merged again."""


@dataclass(frozen=True)
class StoredView:
    array: bytes
    """The grid's .npy file."""
    shape: tuple[int, int]
    geometry: Mapping[str, Any]
    """Without the field that the image came from."""


@dataclass(frozen=True)
class KnownImage:
    """What earlier shards say of one image."""

    row: SampleRow
    """For its size and its perceptual hash. The hash is None if its shard had no table."""
    views: Mapping[str, StoredView] = field(default_factory=dict)
    """By the view's rule, without its name."""
    scores: Mapping[str | None, float | None] = field(default_factory=dict)
    """By the hash of the caption."""
    clip_fields: Mapping[str | None, Mapping[str, bytes]] = field(default_factory=dict)
    """Likewise. They are known only for a sample that was written."""

    @property
    def size(self) -> tuple[int, int] | None:
        width, height = self.row.width, self.row.height
        return (width, height) if width and height else None

    def score(self, caption_sha256: str | None) -> float | None:
        return self.scores.get(caption_sha256, self.scores.get(SAME_CAPTION))

    def fields(self, caption_sha256: str | None) -> Mapping[str, bytes] | None:
        """CLIP's, without the image's prefix."""
        return self.clip_fields.get(caption_sha256, self.clip_fields.get(SAME_CAPTION))

    def __or__(self, other: KnownImage) -> KnownImage:
        return KnownImage(
            self.row if self.row.phash is not None else other.row,
            {**other.views, **self.views},
            {**other.scores, **self.scores},
            {**other.clip_fields, **self.clip_fields},
        )


def agree(first: Mapping[str, Any], second: Mapping[str, Any], keys: Sequence[str]) -> bool:
    return all(first.get(key) == second.get(key) for key in keys)


def rule_of(view: str) -> str:
    return view.rpartition("=")[2]


def rules_of(recipe: Mapping[str, Any]) -> set[str]:
    return set(map(rule_of, recipe["views"]))


def image_id(sha256: str, page: int | None) -> str:
    return f"{sha256}:{page}" if page else sha256


def place_id(key: str, name: str) -> str:
    """Stands in for the hash where a shard has no table, and its input has not changed."""
    return f"{key}/{name}"


class EarlierWork:
    """What one attempt may reuse. It lies in a nameless file, as a shard's latents can be large."""

    def __init__(self, recipe: Mapping[str, Any], allow_truncated: bool) -> None:
        self._recipe, self._allow_truncated = recipe, allow_truncated
        self._file = tempfile.TemporaryFile(prefix="shardtok-")  # noqa: SIM115
        self._spans: dict[str, list[tuple[int, int]]] = {}
        self._common: dict[str, KnownImage] = {}
        self.settings: Mapping[str, Any] = {}
        """In the receipt of the first shard that had something to give."""

    def close(self) -> None:
        self._file.close()

    def __bool__(self) -> bool:
        return bool(self._spans)

    def get(self, identity: str) -> KnownImage | None:
        """Call it after the last `add`."""
        if known := self._common.get(identity):
            return known
        spans = self._spans.get(identity, ())
        for start, size in spans:
            one = pickle.loads(os.pread(self._file.fileno(), size, start))
            known = known | one if known else one
        if known and len(spans) > MANY_COPIES:
            self._common[identity] = known
        return known

    def add(
        self,
        shard: StoredShard,
        input_sha256: Callable[[int], str | None],
        beat: Callable[[], None],
    ) -> None:
        """`input_sha256(size)` hashes the attempt's input, if that has this size."""
        if shard.receipt.settings.get("allow_truncated") and not self._allow_truncated:
            return
        if not shard.has_hashes and not (
            _names_alike(shard.manifest.recipe, self._recipe)
            and input_sha256(shard.receipt.input_size) == shard.receipt.input_sha256
        ):
            log.warning(
                "Nothing is reused from %s/%s: it has no sample table, and its input or the "
                "options for reading it differ.",
                shard.output,
                shard.receipt.shard,
            )
            return
        spans = []
        try:
            with shard.samples(with_fields=True) as samples:
                for sample in samples:
                    beat()
                    for identity, known in self._images_of(sample, shard):
                        start = self._file.tell()
                        spans.append((identity, start, self._file.write(pickle.dumps(known))))
        except (ShardError, ValueError, NotFoundError, ReplacedError) as error:
            log.warning(
                "Nothing is reused from %s/%s: %s", shard.output, shard.receipt.shard, error
            )
            return
        self._file.flush()
        for identity, start, size in spans:
            self._spans.setdefault(identity, []).append((start, size))
        if spans and not self.settings:
            self.settings = shard.receipt.settings

    def _images_of(
        self, sample: StoredSample, shard: StoredShard
    ) -> Iterator[tuple[str, KnownImage]]:
        recipe, receipt = shard.manifest.recipe, shard.receipt
        views: defaultdict[str, dict[str, StoredView]] = defaultdict(dict)
        prefixes = {}
        for grid in grids_of(sample.fields, shard.manifest):
            geometry = read_geometry(sample.fields, grid.name)
            prefix, name = image_of(grid, geometry)
            prefixes[name] = prefix
            if agree(recipe, self._recipe, DECIDES_IDS):
                views[name][rule_of(grid.view)] = StoredView(
                    sample.fields[grid_field_names(grid.name)[0]],
                    (grid.ids.shape[-2], grid.ids.shape[-1]),
                    {k: v for k, v in geometry.items() if k not in ("source", "page")},
                )
        for row in sample.rows:
            if not row.field or row.is_dropped or row.status in ("skipped", "removed"):
                continue
            caption = row.caption_sha256 if row.sha256 else SAME_CAPTION
            scores, clip_fields = {}, {}
            if "clip" in recipe and agree(recipe, self._recipe, DECIDES_CLIP[:2]):
                if row.status == "written" or row.clip_score is not None:
                    scores[caption] = row.clip_score
                if row.field in prefixes and agree(recipe, self._recipe, DECIDES_CLIP):
                    named = ((name, prefixes[row.field] + name) for name in CLIP_FIELDS)
                    fields = {n: sample.fields[own] for n, own in named if own in sample.fields}
                    clip_fields[caption] = fields
            own = {
                rule: view
                for rule, view in views[row.field].items()
                if receipt.table_sha256 or not may_be_misordered(view.geometry, receipt.settings)
            }
            if own or scores:
                identity = image_id(row.sha256, row.page) if row.sha256 else None
                known = KnownImage(row, own, scores, clip_fields)
                yield identity or place_id(sample.key, row.field), known


def _names_alike(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether a key and a field's name mean the same image of one input under both recipes."""
    columns = ("key_column", "caption_column", "images", "drop")
    is_parquet = first.get("input_format") == "parquet"
    return agree(first, second, ("pages", *columns) if is_parquet else ("pages",))


def swaps_passes(settings: Mapping[str, Any]) -> bool:
    """Whether the Pillow that release 0.1.0 ran with scaled ordinary portraits down first."""
    return int(str(settings.get("pillow", "0")).partition(".")[0]) >= 13


def may_be_misordered(geometry: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """For a shard of release 0.1.0, which left the order of a resize's passes to Pillow."""
    (width, height), (new_width, new_height) = geometry["original_size"], geometry["scaled_size"]
    if new_height >= height:
        return False
    is_swapped = swaps_passes(settings) and height - new_height > 2 * (width - new_width)
    return is_swapped or height > 100 * width
