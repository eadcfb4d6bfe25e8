"""`shardtok encode`: from image files to ids, by the same steps as a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from pipeline.errors import SampleError, StorageError, UsageError
from pipeline.images.decode import ImageLimits, decode_image
from pipeline.images.views import parse_views
from pipeline.job.tools import EncodeOptions
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from pipeline.storage import Storage, redact
from pipeline.tokenize.encoders import encoder_for_job, with_default_view


@dataclass(frozen=True)
class EncodedFile:
    image: str
    size: tuple[int, int]  # After the view.
    ids: np.ndarray  # Or latents.


@dataclass(frozen=True)
class Unreadable:
    image: str
    cause: str


def encode_files(
    images: Sequence[str], options: EncodeOptions
) -> Iterator[EncodedFile | Unreadable]:
    """In order, and one image to a batch, so that its ids do not depend on the other arguments."""
    parse_views([options.view])  # A mistake in it is named before the model is looked for.
    most_pixels = round(options.max_megapixels * 1e6)
    limits = ImageLimits(most_pixels, options.aspect_limit, options.allow_truncated)
    storage = Storage()
    sizes = [_size_of(image, storage) for image in images]
    spec, encoder = encoder_for_job(options), None
    (view,) = parse_views([with_default_view(options, spec).view])
    with ExitStack() as stack:
        for image, size in zip(images, sizes, strict=True):
            try:
                if size > options.max_member_mb * 1e6:
                    detail = f"the file has {size:,} bytes; see --max-member-mb"
                    raise SampleError("too_large", detail)
                decoded = decode_image(storage.read(image), limits)
                pixels, geometry = view.apply(decoded, spec.patch_size)
            except (SampleError, StorageError) as error:
                yield Unreadable(redact(image), str(error))
                continue
            if encoder is None:  # Late, so that a mistake costs neither an import nor a download.
                settings = LoadOptions(options.precision, compile=False)
                encoder = stack.enter_context(spec.load(Resources(), settings))
            (ids,) = encoder.encode_pixels([pixels]).ids
            yield EncodedFile(redact(image), geometry.processed_size, ids)


def _size_of(image: str, storage: Storage) -> int:
    try:
        entry = storage.stat(image)
    except StorageError as error:
        raise UsageError(str(error)) from None
    if entry is None:
        raise UsageError(f"{redact(image)} is not a file. Give the paths or URLs of images.")
    return entry.size
