"""Finds the image and the captions of an input sample, without decoding the image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.images.decode import image_fields
from pipeline.shards.fields import find_captions
from pipeline.shards.sample import Sample

SKIP_REASONS = ("unreadable", "no_image", "no_caption")


@dataclass(frozen=True)
class RawPair:
    shard: str
    key: str
    image: bytes = b""
    caption: str = ""
    is_first: bool = True  # of its image's pairs, so that a bad image is counted once
    skip: str | None = None  # why the sample gives no pair


@dataclass(frozen=True)
class Pairing:
    image: str | None
    captions: tuple[str, ...]
    split_lines: bool

    def pairs(self, shard: str, sample: Sample) -> list[RawPair]:
        if sample.problem:
            return [RawPair(shard, sample.key, skip="unreadable")]
        image = self._find_image(sample.fields)
        captions = find_captions(sample.fields, self.captions, self.split_lines)
        if image is None or not captions:
            return [RawPair(shard, sample.key, skip="no_image" if image is None else "no_caption")]
        return [
            RawPair(shard, sample.key, image, caption, is_first=index == 0)
            for index, caption in enumerate(captions)
        ]

    def _find_image(self, fields: Mapping[str, bytes]) -> bytes | None:
        for name in image_fields(fields):
            if self.image in (None, name, name.rpartition(".")[0]):
                return fields[name]
        return None
