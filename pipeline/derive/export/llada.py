"""The `.pt` files that LLaDA2.0-Uni's own scripts read, one for each image."""

from __future__ import annotations

import hashlib
import io
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.derive.export.source import open_source
from pipeline.execution.attempt import Attempt
from pipeline.execution.task import Task
from pipeline.job.derive import ExportOptions
from pipeline.output.codec import GRID, grid_names, pick_view, read_array, read_geometry
from pipeline.output.layout import Output
from pipeline.output.packed import codebook_size_of
from pipeline.output.spool import Spool
from pipeline.shards.sample import Sample

log = logging.getLogger(__name__)

MAX_STEM_BYTES = 180  # a name has 255, and a temporary file beside it needs some
UNSAFE = re.compile(r'^\.|[%~/\\:*?"<>|#\[\]\x00-\x1f\x7f\ud800-\udfff]')


def llada_task(output: Output, options: ExportOptions) -> Task:
    source, view = open_source(output, options, "tokens")
    codebook_size_of(source.manifest, output, "--format llada-pt")
    if family := source.manifest.recipe.get("model_config", {}).get("family"):
        log.warning(
            "%s has the ids of the encoder family %s. LLaDA2.0-Uni's scripts will read these "
            "files, but will take the ids for those of its own codebook.",
            output,
            family,
        )
    return source.task("llada-pt", {"view": view}, partial(LladaExporter, view))


@dataclass(frozen=True)
class LladaExporter:
    view: str | None

    def convert(self, samples: Iterator[Sample], attempt: Attempt, spool: Spool) -> None:
        shard, taken = attempt.shard.name, set[str]()
        for sample in samples:
            fields = pick_view(sample.fields, self.view)
            for grid in grid_names(fields):
                ids = read_array(fields, grid)
                metadata = {**read_geometry(fields, grid), "shard": shard, "key": sample.key}
                # `KEY` for `tokens`, and `KEY.left` for `left.tokens`.
                name = file_name(f"{sample.key}.{grid}".removesuffix(f".{GRID}"), taken)
                with spool.create(f"{shard.removesuffix('.tar')}/{name}") as file:
                    file.write(_pt_bytes(ids, metadata))
                attempt.stats.count(images=1, tokens=ids.size)
            attempt.stats.count(written=1)
            attempt.liveness.beat()


def _pt_bytes(ids: np.ndarray, metadata: Mapping[str, Any]) -> bytes:
    import torch

    file, flat = io.BytesIO(), torch.from_numpy(ids.ravel().astype(np.int64))
    torch.save({"semantic_token_ids": flat, "metadata": metadata}, file)
    return file.getvalue()


def file_name(stem: str, taken: set[str]) -> str:
    """A name with no folder in it, unlike any in `taken`, to which it is added."""
    safe = UNSAFE.sub(_escape, stem)
    data = safe.encode()
    if not 0 < len(data) <= MAX_STEM_BYTES:
        digest = hashlib.sha256(data).hexdigest()[:16]
        safe = f"{data[:MAX_STEM_BYTES].decode(errors='ignore')}~{digest}"
    name, repeat = safe, 1
    while _folded(name) in taken:
        repeat += 1
        name = f"{safe}~{repeat}"
    taken.add(_folded(name))
    return f"{name}.pt"


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _folded(name: str) -> str:
    """Some file systems do not tell cases apart, nor the forms of an accented letter."""
    return unicodedata.normalize("NFD", name).casefold()
