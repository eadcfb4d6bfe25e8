"""LLaDA2.0-Uni's tokenizer as an `EncoderSpec`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from pipeline.model.source import ModelSource, read_headers
from pipeline.model.spec import ImageEncoder, LoadOptions, id_bytes
from pipeline.model.tensor_digest import Tensors
from pipeline.resources import Resources
from pipeline.storage.folders import Folder


@dataclass(frozen=True)
class LladaSpec:
    source: ModelSource
    gpu_precision: ClassVar[str] = "fp16"
    mixes_shapes: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def version(self) -> str:
        return self.source.version

    @property
    def patch_size(self) -> int:
        return self.source.config.patch_size

    @property
    def codebook_size(self) -> int:
        return self.source.config.num_embeddings

    @property
    def default_view(self) -> str:
        return "native:800"

    def describe(self) -> dict[str, Any]:
        return self.source.config.describe()

    def digest(self) -> str:
        self.source.check()
        return self.source.digest()

    def stored_tensors(self) -> tuple[Folder, Tensors]:
        folder, used = self.source.folder, self.source.config.tensor_shapes()
        headers = read_headers(folder, self.source.weight_files).items()
        return folder, {k: (file, t) for file, own in headers for k, t in own.items() if k in used}

    def flops(self, grid: tuple[int, int]) -> float:
        return self.source.config.flops(math.prod(grid))

    def stored_bytes(self, grid: tuple[int, int]) -> int:
        return id_bytes(grid, self.codebook_size)

    @contextmanager
    def load(self, resources: Resources, options: LoadOptions) -> Iterator[ImageEncoder]:
        from pipeline.model.llada.engine import Engine
        from pipeline.model.torch_resources import use_resources

        with use_resources(resources) as device:
            yield Engine(
                self.source,
                device=device,
                precision=options.precision,
                token_budget=options.token_budget,
                digest=options.digest,
                compile=options.compile,
                fused=options.fused,
            )
