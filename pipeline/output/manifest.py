"""`_meta/dataset.json`, which says what an output is. Every command opens an output through it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.errors import NotFoundError, StorageError, UsageError
from pipeline.output.card import described_in
from pipeline.output.kinds import KINDS
from pipeline.output.layout import CARD, MANIFEST, MANIFEST_COPY, Output
from pipeline.output.records import MALFORMED, digest, from_mapping, to_json

FORMAT = 2
"""The newest. An output keeps format 1 until it holds what release 0.1.0 would mishandle."""


@dataclass(frozen=True)
class Manifest:
    format: int
    kind: str
    input_root: str
    """Empty if the manifest was lost and rebuilt without it. The next run finds it again."""
    recipe: Mapping[str, Any]
    fingerprint: str
    """Of the recipe as first stored. It is never computed again, as receipts are named by it."""
    codebook_size: int | None = None
    models: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each model of the recipe: its `name`, the `version` that had this `digest`,
    and the digest of its `tensors`, which a new save of the same weights keeps.
    """

    @classmethod
    def new(
        cls, kind: str, input_root: str, recipe: Mapping[str, Any], format: int = 1, **more: Any
    ) -> Manifest:
        return cls(format, kind, input_root, recipe, digest(recipe), **more)

    @property
    def is_derived(self) -> bool:
        """Made from another output. It mirrors that one, and needs no trash."""
        return "source_recipe" in self.recipe

    def continued_by(self, run: Manifest, input_root: str) -> Manifest:
        """After a later run of the same recipe, which may have found its files elsewhere."""
        return replace(self, input_root=input_root, models=run.models)


def find_manifest(output: Output) -> Manifest | None:
    """None for a folder that is no output yet. A lost one is read from its copy or the card."""
    try:
        stored = _read(output, MANIFEST)
        manifest = _parse(output, stored)
        if not _is_sound(manifest):
            manifest = _parse(output, _read(output, MANIFEST_COPY)) or manifest
        if manifest is None and (values := described_in(_read(output, CARD) or b"")):
            manifest = _parse(output, to_json({**values, "input_root": ""}))
    except StorageError as error:
        raise UsageError(f"bad output: {error}") from None
    if manifest is None and stored is not None:
        raise UsageError(
            f"{output}/{MANIFEST} is damaged. Delete it, and run the command that wrote this "
            "output again: that rebuilds it from the receipts."
        )
    return manifest


def sources_of(output: Output, manifest: Manifest) -> Iterator[tuple[Output, Manifest]]:
    """The outputs that this one was derived from, the nearest first, as far as they exist."""
    seen = {output.url}
    while manifest.is_derived and (output := output.beside(manifest.input_root)).url not in seen:
        if (source := find_manifest(output)) is None:
            return
        seen.add(output.url)
        yield output, (manifest := source)


def has_sound_manifest(output: Output) -> bool:
    return _is_sound(_parse(output, _read(output, MANIFEST)))


def _is_sound(manifest: Manifest | None) -> bool:
    return manifest is not None and digest(manifest.recipe) == manifest.fingerprint


def _read(output: Output, path: str) -> bytes | None:
    try:
        return output.read(path)
    except NotFoundError:
        return None


def _parse(output: Output, data: bytes | None) -> Manifest | None:
    try:
        values = json.loads(data or b"")
        manifest = None if values["format"] > FORMAT else from_mapping(Manifest, values)
    except MALFORMED:
        return None
    if manifest is None:
        raise UsageError(
            f"{output} has format {values['format']}, and this release of shardtok knows "
            f"formats up to {FORMAT}. Upgrade shardtok."
        )
    if manifest.kind not in KINDS:
        raise UsageError(f"{output} is of the kind {manifest.kind!r}. Upgrade shardtok.")
    views = manifest.recipe.get("views")
    has_views = isinstance(views, list) and views and all(isinstance(v, str) for v in views)
    return manifest if has_views or manifest.kind != "tokens" else None


def read_manifest(output: Output, *kinds: str) -> Manifest:
    """Refuses a folder that is no output or, if `kinds` are given, of another kind."""
    if (manifest := find_manifest(output)) is None:
        raise UsageError(f"{output} is not an output of shardtok: it has no {MANIFEST}.")
    if kinds and manifest.kind not in kinds:
        commands = " or ".join(f"`shardtok {KINDS[kind].command}`" for kind in kinds)
        raise UsageError(
            f"{output} is an output of the kind {manifest.kind}. Pass one that {commands} wrote."
        )
    return manifest
