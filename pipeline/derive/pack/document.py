"""Interleaved documents: two lists of one length, with a text or an image at each place."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.derive.pack.layout import find_value
from pipeline.derive.pack.sequences import IMAGE, TEXT, IdRun
from pipeline.derive.pack.vocabulary import Vocabulary
from pipeline.errors import SampleError
from pipeline.output.codec import grid_names, read_array
from pipeline.shards.fields import as_text, look_up
from pipeline.wording import counted


def numbered_grids(fields: Mapping[str, bytes]) -> list[str]:
    """In the order of their numbers, so `2.tokens` is before `10.tokens`."""
    return sorted(grid_names(fields), key=_numbers)


def _numbers(grid: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,18}", grid)]


def image_mismatch(places: int, images: int, field: str) -> SampleError:
    detail = f"{field} has {counted(places, 'place')} for an image, but the sample has {images:,}"
    return SampleError("image_mismatch", detail, field)


@dataclass(frozen=True)
class Document:
    texts: str
    images: str
    vocabulary: Vocabulary

    def spans(self, fields: Mapping[str, bytes]) -> list[IdRun]:
        entries, grids = self._entries(fields), numbered_grids(fields)
        if (places := entries.count(None)) != len(grids):
            raise image_mismatch(places, len(grids), self.texts)
        spans, unplaced = [], iter(grids)
        for text in entries:
            if text is None:
                ids = self.vocabulary.image(read_array(fields, grid := next(unplaced)))
                spans.append(IdRun(ids, IMAGE, loss=True, grid=grid))
            else:
                ids = np.concatenate(list(self.vocabulary.text_in_chunks(text)))
                spans.append(IdRun(ids, TEXT, loss=True))
        return spans

    def _entries(self, fields: Mapping[str, bytes]) -> list[str | None]:
        """The texts, and None at each image's place."""
        texts, images = find_value(fields, self.texts), look_up(fields, self.images)
        if not isinstance(texts, list) or not all(isinstance(t, str | None) for t in texts):
            raise self._malformed(f"{self.texts} is no list of texts and nulls")
        if images is None:
            # A Parquet column that held the images themselves has become the grids.
            images = [True if text is None else None for text in texts]
        if not isinstance(images, list) or len(images) != len(texts):
            raise self._malformed(f"{self.images} is no list as long as {self.texts}")
        return self._merge(texts, images)

    def _merge(self, texts: Sequence[str | None], images: Sequence[Any]) -> list[str | None]:
        entries: list[str | None] = []
        for place, (text, image) in enumerate(zip(texts, images, strict=True)):
            has_image = image not in (None, "")
            if text and has_image:
                raise self._malformed(f"place {place} has both a text and an image")
            if text or has_image:
                entries.append(as_text(text, self.texts) if text else None)
        return entries

    def _malformed(self, detail: str) -> SampleError:
        return SampleError("bad_document", detail, self.texts)
