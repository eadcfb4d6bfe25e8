"""The fields that shardtok adds to samples: grids of ids or latents, and packed sequences.

A grid is two fields, `NAME.npy` and `NAME.json`. Its name is `[IMAGE.][VIEW.]KIND`, and its kind
is `tokens` or `latents`. Views are spelled here as in the recipe: `[VIEW=]RULE[:SIDE]`.

Tokens are unsigned ids [rows, columns]. Latents are float16 [2, channels, rows, columns]: the
unscaled mean and standard deviation. With the mean alone, the first axis has the length 1.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.errors import ShardError, UsageError
from pipeline.shards.fields import npy_bytes, read_npy
from pipeline.shards.sample import Sample

if TYPE_CHECKING:
    from pipeline.output.manifest import Manifest

GRID = "tokens"
LATENTS = "latents"
LATENT_TYPE = np.dtype("<f2")
CLIP_FIELDS = ("clip.json", "clip.image.npy", "clip.text.npy")
"""The CLIP stage's score, and its two optional embeddings, after the image's prefix."""
SEQUENCE_ARRAYS = ("input_ids", "segments", "parts")
SEQUENCE_SOURCES = "sources.json"
LOSS_MASK = "loss_mask"


def image_prefix(field: str, is_unique: bool = True) -> str:
    """`left.` for `left.jpg`, and nothing for `jpg`. Images that would share one keep all of it."""
    return "".join(field.rpartition(".")[:2]) if is_unique else field + "."


def grid_kind(codebook_size: int | None) -> str:
    """What an encoder gives, or an output holds. Latents have no codebook."""
    return LATENTS if codebook_size is None else GRID


def grid_name(prefix: str, view_name: str = "", kind: str = GRID) -> str:
    return f"{prefix}{view_name}.{kind}" if view_name else prefix + kind


def grid_field_names(name: str) -> tuple[str, str]:
    return f"{name}.npy", f"{name}.json"


def id_type(codebook_size: int | None) -> np.dtype[Any]:
    return np.dtype("<u2" if codebook_size and codebook_size <= 1 << 16 else "<u4")


def encode_grid(
    name: str, ids: np.ndarray, geometry: Mapping[str, Any], codebook_size: int | None
) -> dict[str, bytes]:
    """Without a codebook, `ids` are latents."""
    stored_type = LATENT_TYPE if codebook_size is None else id_type(codebook_size)
    data = npy_bytes(np.asarray(ids, stored_type)), json.dumps(geometry).encode()
    return dict(zip(grid_field_names(name), data, strict=True))


def grid_names(fields: Mapping[str, bytes], kind: str = GRID) -> list[str]:
    """A `text.tokens.npy` that was copied from the input has no geometry, and is not among them."""
    names = (field[:-4] for field in fields if f".{field}".endswith(f".{kind}.npy"))
    return [name for name in names if f"{name}.json" in fields]


def read_array(fields: Mapping[str, bytes], name: str) -> np.ndarray:
    """ValueError if the field is absent or malformed."""
    try:
        return read_npy(fields[f"{name}.npy"])
    except Exception:  # NumPy's parser raises many types on a damaged header
        raise ValueError(f"{name}.npy is not an array") from None


def read_geometry(fields: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The sizes of a grid's image, and under `source` the input field that held it."""
    return json.loads(fields[f"{name}.json"])


@dataclass(frozen=True)
class StoredGrid:
    name: str
    view: str
    source: str
    """The input's field."""
    ids: np.ndarray
    """Or latents. Either way, the last two axes are rows and columns."""
    page: int = 0

    @property
    def tokens(self) -> int:
        return self.ids.shape[-2] * self.ids.shape[-1]


def own_grids(
    fields: Mapping[str, bytes], views: Sequence[str], kind: str = GRID
) -> list[StoredGrid]:
    """The grids that a run with these views made. ValueError if one is malformed."""
    grids = []
    for name in grid_names(fields, kind):
        try:
            geometry = read_geometry(fields, name)
            source, page = str(geometry["source"]), int(geometry.get("page", 0))
        except (ValueError, TypeError, KeyError):
            continue
        for view in views:
            prefixes = image_prefix(source), image_prefix(source, is_unique=False)
            if "page" in geometry:
                prefixes = f"{prefixes[0]}{page}.", f"{prefixes[1]}{page}."
            names = (grid_name(each, _view_name(view), kind).lower() for each in prefixes)
            if name.lower() in names:
                grids.append(StoredGrid(name, view, source, _read_grid(fields, name, kind), page))
                break
    return grids


def _read_grid(fields: Mapping[str, bytes], name: str, kind: str) -> np.ndarray:
    array = read_array(fields, name)
    if kind == LATENTS:
        if array.ndim != 4 or array.dtype != LATENT_TYPE or len(array) > 2 or not array.size:
            raise ValueError(f"{name}.npy is not a grid of float16 latents")
    elif array.ndim != 2 or array.dtype.kind != "u" or not array.size:
        raise ValueError(f"{name}.npy is not a grid of unsigned ids")
    return array


def scale_latents(drawn: np.ndarray, model_config: Mapping[str, Any]) -> np.ndarray:
    """What the denoiser gets, in float32, for unscaled latents [channels, rows, columns].

    The recipe's `model_config` gives the rule. Squares of `latent_patch` cells become channels, and
    then the result is `(z - latent_shift) * latent_scale`. Both have one value, or one per channel.
    """
    patch, (channels, rows, columns) = model_config["latent_patch"], drawn.shape
    if rows % patch or columns % patch:
        raise UsageError(
            f"This VAE's latents are read in squares of {patch}×{patch}, but these have {rows} "
            f"rows and {columns} columns. Encode the images with a view that scales them."
        )
    squares = drawn.reshape(channels, rows // patch, patch, columns // patch, patch)
    folded = squares.transpose(0, 2, 4, 1, 3).reshape(-1, rows // patch, columns // patch)
    shift, scale = (
        np.asarray(model_config[key], np.float32).reshape(-1, 1, 1)
        for key in ("latent_shift", "latent_scale")
    )
    return (folded.astype(np.float32) - shift) * scale


def find_view(views: Sequence[str], wanted: str | None, output: str) -> str | None:
    """The name of the view that is wanted, or of the only one; None if there are several."""
    if wanted is None:
        return _view_name(views[0]) if len(views) == 1 else None
    for view in views:
        if wanted in (view, _view_name(view), view.rpartition("=")[2]):
            return _view_name(view)
    raise UsageError(f"{output} has no view {wanted!r}. Choose one of: {', '.join(views)}.")


def pick_view(
    fields: dict[str, bytes], view_name: str | None, kind: str = GRID
) -> dict[str, bytes]:
    """The sample as if this view were the only one and had no name."""
    if not view_name:
        return fields
    picked: dict[str, bytes] = {}
    others, suffix = dict(fields), grid_name("", view_name, kind)
    for name in grid_names(fields, kind):
        data = [others.pop(field) for field in grid_field_names(name)]
        if f".{name}".endswith(f".{suffix}"):
            unnamed = grid_name(name.removesuffix(suffix), kind=kind)
            picked.update(zip(grid_field_names(unnamed), data, strict=True))
    return others | picked


def _view_name(view: str) -> str:
    return view.rpartition("=")[0]


def count_grids(sample: Sample, manifest: Manifest) -> Counter[str]:
    kind = grid_kind(manifest.codebook_size)
    try:
        grids = own_grids(sample.fields, manifest.recipe["views"], kind)
    except ValueError as error:
        raise ShardError("bad_sample", f"sample {sample.key}: {error}") from None
    for grid in grids:
        if kind == LATENTS and not np.isfinite(grid.ids).all():
            raise ShardError("not_finite", f"{sample.key}.{grid.name}.npy has NaN or infinity")
        if (codes := manifest.codebook_size) and (largest := int(grid.ids.max())) >= codes:
            raise ShardError(
                "id_range",
                f"{sample.key}.{grid.name}.npy has the id {largest:,}, "
                f"and the codebook has {codes:,} rows",
            )
    return Counter(written=1, tokens=sum(grid.tokens for grid in grids))


@dataclass(frozen=True)
class PackedSequence:
    input_ids: np.ndarray
    segments: np.ndarray
    """For each position: the number of its sample, from 1. Padding has 0."""
    parts: np.ndarray
    """Likewise, the number of its part of the layout."""
    sources: Sequence[Mapping[str, Any]]
    """For each sample: its `shard` and `key`, and its `start` and `length` in the sequence."""
    loss_mask: np.ndarray | None = None
    """For conversations and documents: true where the model is to learn the token."""

    def encode(self) -> dict[str, bytes]:
        arrays = {f"{name}.npy": npy_bytes(getattr(self, name)) for name in SEQUENCE_ARRAYS}
        if self.loss_mask is not None:
            arrays[f"{LOSS_MASK}.npy"] = npy_bytes(self.loss_mask)
        return {**arrays, SEQUENCE_SOURCES: json.dumps(self.sources).encode()}

    @classmethod
    def decode(cls, fields: Mapping[str, bytes]) -> PackedSequence:
        arrays = {name: read_array(fields, name) for name in SEQUENCE_ARRAYS}
        if f"{LOSS_MASK}.npy" in fields:
            arrays[LOSS_MASK] = read_array(fields, LOSS_MASK)
        return cls(**arrays, sources=json.loads(fields[SEQUENCE_SOURCES]))

    @property
    def counts(self) -> Counter[str]:
        tokens = sum(source["length"] for source in self.sources)
        padding = len(self.input_ids) - tokens
        written = sum(not source.get("piece") for source in self.sources)  # a document counts once
        return Counter(written=written, tokens=tokens, sequences=1, padding=padding)


def count_sequence(sample: Sample, manifest: Manifest) -> Counter[str]:
    try:
        sequence = PackedSequence.decode(sample.fields)
        length, counts = len(sequence.input_ids), sequence.counts
    except (ValueError, TypeError, KeyError):
        raise ShardError("bad_sample", f"sequence {sample.key} cannot be read") from None
    if length != manifest.recipe["length"]:
        raise ShardError("bad_sample", f"sequence {sample.key} has {length:,} ids")
    return counts
