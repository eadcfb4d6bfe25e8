"""`shardtok encode`: from image files to ids, by the same steps as a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.errors import SampleError, StorageError, UsageError
from pipeline.images.decode import ImageLimits, decode_image
from pipeline.images.views import parse_views
from pipeline.model.source import locate_model
from pipeline.storage import Storage, redact


@dataclass(frozen=True)
class EncodedFile:
    image: str
    size: tuple[int, int]  # After the view.
    ids: np.ndarray


@dataclass(frozen=True)
class Unreadable:
    image: str
    cause: str


def encode_files(
    images: Sequence[str],
    model: str,
    view: str,
    precision: str,
    limits: ImageLimits,
    max_bytes: int,
) -> Iterator[EncodedFile | Unreadable]:
    """In order, and one image to a batch, so that its ids do not depend on the other arguments."""
    (sizing,) = parse_views([view])
    storage = Storage()
    sizes = [_size_of(image, storage) for image in images]
    source = locate_model(model)
    engine = None
    for image, size in zip(images, sizes, strict=True):
        try:
            if size > max_bytes:
                raise SampleError("too_large", f"the file has {size:,} bytes; see --max-member-mb")
            decoded = decode_image(storage.read(image), limits)
            pixels, geometry = sizing.apply(decoded, source.config.patch_size)
        except (SampleError, StorageError) as error:
            yield Unreadable(redact(image), str(error))
            continue
        if engine is None:  # Late, so that a mistake costs neither an import nor a download.
            from pipeline.model.engine import Engine

            engine = Engine(source, precision=precision, compile=False)
        (ids,) = engine.encode_pixels([pixels]).ids
        yield EncodedFile(redact(image), geometry.processed_size, ids)


def _size_of(image: str, storage: Storage) -> int:
    try:
        entry = storage.stat(image)
    except StorageError as error:
        raise UsageError(str(error)) from None
    if entry is None:
        raise UsageError(f"{redact(image)} is not a file. Give the paths or URLs of images.")
    return entry.size
