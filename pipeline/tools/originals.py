"""The input samples from which an output's samples were made."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from pipeline.errors import NotFoundError, ReplacedError, ShardError
from pipeline.images.decode import ImageLimits, decode_image
from pipeline.images.views import parse_views
from pipeline.output.codec import StoredGrid
from pipeline.output.ledger import Ledger
from pipeline.output.manifest import Manifest, sources_of
from pipeline.output.state import OutputState
from pipeline.shards.formats import read_samples
from pipeline.shards.sample import InputFile, ReadOptions, Sample
from pipeline.storage import Storage, join

_NO_LIMITS = ImageLimits(1 << 62, math.inf, allow_truncated=True)
"""For images that have passed the limits of their run, whatever those were."""


def read_options_of(manifest: Manifest) -> ReadOptions:
    """Gives the samples that the output's runs read, whatever their limits were."""
    recipe = manifest.recipe
    return ReadOptions(
        max_member_bytes=2 << 30,
        allow_truncated=True,
        format=recipe.get("input_format", "tar"),
        key_column=recipe.get("key_column"),
        caption_column=recipe.get("caption_column"),
        images=recipe.get("images", ()),
        drop=recipe.get("drop", ()),
    )


def find_originals(
    state: OutputState,
    shard: str,
    keys: Collection[str],
    inputs: Storage,
    most_bytes: float = math.inf,
) -> Iterator[Sample]:
    """Reads the shard's input up to the last of `keys`, or for about `most_bytes`.

    An input that has changed raises. One that is over `most_bytes` is compared by size alone.
    """
    if state.manifest.is_derived:
        state = _first_output(state, shard)
    entry = state.ledger.done[shard]
    url = join(state.manifest.input_root, entry.source)
    file = inputs.stat(url)
    if file is None:
        raise NotFoundError(f"there is no {url}")
    is_same = file.version == entry.input_version
    if not is_same and file.size == entry.input_size:
        receipt = state.receipt(shard)
        is_same = file.size > most_bytes or bool(
            receipt and inputs.sha256(file) == receipt.input_sha256
        )
    if not is_same:
        raise ReplacedError(f"{url} has changed since it was tokenized")
    wanted, position = set(keys), 0
    with InputFile.open(inputs, file) as opened:
        for sample in read_samples(opened, read_options_of(state.manifest)):
            if sample.key in wanted:
                wanted.remove(sample.key)
                yield sample
            # A Parquet file is read a row group at a time, and what was fetched is searched.
            before, position = position, opened.stream.tell()
            if not wanted or most_bytes < before < position:
                return
    raise ShardError("missing_sample", f"{url} has no sample {min(wanted)}")


def _first_output(state: OutputState, shard: str) -> OutputState:
    """For what `select` wrote: the output of `run` behind it, which knows the inputs."""
    for output, manifest in sources_of(state.output, state.manifest):
        if not manifest.is_derived and shard in (ledger := Ledger.load(output)).done:
            return OutputState(output, manifest, ledger)
    raise NotFoundError(f"{shard} was selected from {state.manifest.input_root}, which lacks it")


def pixels_of(grid: StoredGrid, image: bytes, patch_size: int) -> np.ndarray:
    """What the encoder saw when it made this grid from this image file."""
    (view,) = parse_views([grid.view])
    return view.apply(decode_image(image, _NO_LIMITS, grid.page), patch_size)[0]
