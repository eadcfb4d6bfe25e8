"""What `show` and `report` draw for a sample: its image, and the model's reconstruction of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipeline.errors import ShardtokError, UsageError
from pipeline.images.decode import decode_image, image_fields
from pipeline.output.codec import StoredGrid, read_geometry
from pipeline.output.state import OutputState
from pipeline.output.table import SampleRow
from pipeline.storage import Storage
from pipeline.tokenize.encoders import decoder_for_output
from pipeline.tools.originals import find_originals, pixels_of

Fields = Mapping[str, bytes]
Decoder = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Originals:
    fields: Mapping[str, Fields]
    """By key."""
    problem: str | None = None
    """Why the input could not be read."""

    def as_encoded(self, key: str, stored: Fields, grid: StoredGrid) -> Image.Image | None:
        """The pixels that the encoder saw. With --keep-images, the stored sample has the image."""
        if not (data := stored.get(grid.source) or self.fields.get(key, {}).get(grid.source)):
            return None
        width, _ = read_geometry(stored, grid.name)["processed_size"]
        return Image.fromarray(pixels_of(grid, data, width // grid.ids.shape[-1]))

    def whole(self, key: str, row: SampleRow) -> Image.Image | None:
        """The row's image, or else the sample's first. SampleError if it is damaged."""
        fields = self.fields.get(key, {})
        field = row.field or next(iter(image_fields(fields)), "")
        if row.page is not None:  # Page 2 of scan.tiff is named scan.2.tiff.
            field = "".join(field.rsplit(f"{row.page}.", 1))
        data = fields.get(field)
        return decode_image(data, page=row.page or 0).convert("RGB") if data else None


def read_originals(
    state: OutputState,
    shard: str,
    keys: Sequence[str],
    inputs: Storage,
    most_bytes: float = math.inf,
) -> Originals:
    """A missing input is no error here, since an output often outlives it."""
    found: dict[str, Fields] = {}
    try:
        for sample in find_originals(state, shard, keys, inputs, most_bytes) if keys else ():
            found[sample.key] = sample.fields
    except ShardtokError as error:
        return Originals(found, str(error).rstrip("."))
    return Originals(found)


def load_decoder(state: OutputState, model: str | None) -> tuple[Decoder | None, list[str]]:
    """Also gives warnings. A model that the user names must load. The one on record may be gone."""
    try:
        decoder = decoder_for_output(str(state.output), state.manifest, model)
    except ShardtokError as error:
        if model:
            raise
        return None, [f"No reconstruction is drawn. {error}"]
    if model and not decoder:
        raise UsageError(
            "--model is for a decoder, and this output's model has none. Leave it out."
        )
    return decoder, []
