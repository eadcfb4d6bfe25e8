"""A checkpoint of one of the libraries' families, as an `EncoderSpec`."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.extras import require_extra
from pipeline.model.config import Normalization
from pipeline.model.library.family import CODEBOOK, Family, Settings
from pipeline.model.library.weights import Weights, find_weights, mismatch
from pipeline.model.processor import read_processor
from pipeline.model.source import combine_digests
from pipeline.model.spec import ImageEncoder, LoadOptions, id_bytes, latent_bytes
from pipeline.model.tensor_digest import Tensors
from pipeline.resources import Resources
from pipeline.storage.folders import Folder
from pipeline.storage.hub import HubFolder

if TYPE_CHECKING:
    import numpy as np

_METADATA = (
    "architectures",
    "dtype",
    "model_type",
    "torch_dtype",
    "transformers_version",
)
_NAMES_CODE = ("attn_implementation", "auto_map", "experts_implementation")


@dataclass(frozen=True)
class LibrarySpec:
    family: Family
    weights: Weights
    config: Settings
    normalization: Normalization
    default_view: str
    patch_size: int
    codebook_size: int | None
    cost: tuple[float, float]
    latent_facts: Settings
    mean_only: bool
    mixes_shapes: ClassVar[bool] = False

    @property
    def name(self) -> str:
        folder = self.weights.folder
        if isinstance(folder, HubFolder):  # One repository may hold several encoders.
            return f"{folder.repo}/{folder.prefix}".rstrip("/") + f"@{folder.commit}"
        return folder.name

    @property
    def version(self) -> str:
        return self.weights.folder.version(self.weights.files)

    @property
    def gpu_precision(self) -> str:
        return self.family.gpu_precision(self.config)

    def describe(self) -> dict[str, Any]:
        return {
            "family": self.family.name,
            "class": self.family.class_name,
            "patch_size": self.patch_size,
            **vars(self.normalization),
            **self.latent_facts,
            "config": dict(self.config),
        }

    def digest(self) -> str:
        require_extra("encoders", only=self.family.library)
        return combine_digests(map(self.weights.folder.sha256, self.weights.files))

    def stored_tensors(self) -> tuple[Folder, Tensors]:
        return self.weights.folder, self.weights.tensors

    def flops(self, grid: tuple[int, int]) -> float:
        tokens, (per_token, per_pair) = math.prod(grid), self.cost
        return tokens * (per_token + tokens * per_pair)

    def stored_bytes(self, grid: tuple[int, int]) -> int:
        if self.codebook_size is None:
            return latent_bytes(grid, self.latent_facts["latent_channels"], self.mean_only)
        return id_bytes(grid, self.codebook_size)

    def load(
        self, resources: Resources, options: LoadOptions
    ) -> AbstractContextManager[ImageEncoder]:
        from pipeline.model.checkpoint import Checkpoint
        from pipeline.model.library.network import LibraryEncoder
        from pipeline.model.shaped import open_shaped

        checkpoint = Checkpoint(self.weights.folder, self.weights.files)
        checkpoint.require_digest(options.digest)
        load = partial(LibraryEncoder, self, checkpoint)
        return open_shaped(self, load, resources, options)


class DecodingLibrarySpec(LibrarySpec):
    def load_decoder(self) -> Callable[[np.ndarray], np.ndarray]:
        from pipeline.model.library.network import LibraryDecoder

        return LibraryDecoder(self)


def locate_in_library(
    family: Family, folder: Folder, content: Settings, mean_only: bool
) -> LibrarySpec:
    """`content` is that of the folder's config.json."""
    is_alone = content.get("model_type") != family.kinds[0]
    section = content if is_alone else content.get(family.section) or {}
    if not isinstance(section, dict):
        raise mismatch(folder.name, f"has a {family.section} that is not an object")
    config = {
        key: value
        for key, value in section.items()
        if not key.startswith("_") and key not in _METADATA + _NAMES_CODE
    }
    weights, processor = find_weights(family, folder, is_alone), read_processor(folder)
    try:
        latent_facts = family.latent_facts(config, weights)
        view = family.view(config, processor)
    except (TypeError, LookupError, ArithmeticError) as error:
        raise mismatch(folder.name, f"has a setting that cannot be used ({error!r})") from None
    return (DecodingLibrarySpec if family.has_decoder else LibrarySpec)(
        family=family,
        weights=weights,
        config=config,
        normalization=family.normalization(processor, folder.name),
        default_view=view,
        patch_size=weights.patch_size,
        codebook_size=None if latent_facts else weights.shape(CODEBOOK)[0],
        cost=weights.cost(),
        latent_facts=latent_facts,
        mean_only=mean_only,
    )
