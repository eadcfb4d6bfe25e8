"""`ImageTokenizer` and `ImagePreprocessor`, with the interface of LLaDA2.0-Uni's own classes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.config import PREPROCESSOR_FILE, Normalization, parse_preprocessor
from pipeline.model.hardware import PRECISIONS
from pipeline.model.llada.engine import Engine
from pipeline.model.patches import Normalizer, batches_within, cut_patches
from pipeline.model.source import DEFAULT_MODEL, locate_model, open_model_folder
from pipeline.model.spec import NOT_FINITE
from pipeline.storage.folders import read_json


class ImagePreprocessor:
    """Cuts images into normalised patches. It needs no weights, and it never scales an image."""

    def __init__(self, config_path: str | os.PathLike[str]) -> None:
        folder = open_model_folder(config_path)
        self._set(*parse_preprocessor(read_json(folder, PREPROCESSOR_FILE), folder.name))

    def _set(self, patch_size: int, normalization: Normalization) -> ImagePreprocessor:
        self.patch_size = patch_size
        self.merge_size = self.temporal_patch_size = 1
        self._normalize = Normalizer(normalization, torch.device("cpu"))
        return self

    def __call__(self, images: Image.Image | Iterable[Image.Image]) -> dict[str, Tensor]:
        listed = [images] if isinstance(images, Image.Image) else images
        patches, grids = cut_patches([_rgb_pixels(image) for image in listed], self.patch_size)
        grid_thw = torch.tensor([(1, *grid) for grid in grids], dtype=torch.int64).view(-1, 3)
        return {"pixel_values": self._normalize(patches), "image_grid_thw": grid_thw}


class ImageTokenizer:
    """Turns images whose sides are multiples of the patch size into ids, row by row.

    `model_path` is a folder, an fsspec URL, or a Hugging Face id with an optional `@revision`.
    `dtype` is that of the matrix inputs only. The defaults are a GPU with float16 where there is
    one, and else the CPU with float32. `compile` costs a start-up that only long jobs earn back.
    """

    spatial_merge_size = 1

    def __init__(
        self,
        model_path: str | os.PathLike[str] = DEFAULT_MODEL,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        *,
        compile: bool = False,
    ) -> None:
        names: dict[torch.dtype | None, str] = {value: key for key, value in PRECISIONS.items()}
        if (precision := (names | {None: "auto"}).get(dtype)) is None:
            raise UsageError(f"The dtype {dtype!r} is not one of {', '.join(map(str, names))}.")
        source = locate_model(model_path)
        config = source.config
        self._engine = Engine(source, device=device, precision=precision, compile=compile)
        self.device = self._engine.device
        self.dtype = self._engine.encoder.dtype
        self.codebook_size = config.num_embeddings
        self.embed_dim = config.embed_dim
        # From the pinned configuration, since locating the model again might find another.
        self.image_processor = object.__new__(ImagePreprocessor)
        self.image_processor._set(config.patch_size, config.normalization)
        self.vqmodel = _VQModel(self._engine)

    def encode(self, image: Image.Image) -> list[int]:
        return self.encode_batch([image])[0]

    def encode_batch(self, images: Iterable[Image.Image]) -> list[list[int]]:
        """Any number of images of any sizes: they are packed into batches that fit."""
        engine = self._engine
        pixels = map(_rgb_pixels, images)
        batches = batches_within(pixels, engine.config.patch_size, engine.token_budget)
        return [
            ids.ravel().tolist() for batch in batches for ids in engine.encode_pixels(batch).ids
        ]

    def encode_with_info(self, image: Image.Image) -> dict[str, Any]:
        inputs = self.image_processor(image)
        token_ids = self.encode(image)
        return {
            "pixel_values": inputs["pixel_values"],
            "token_ids": token_ids,
            "grid_thw": tuple(inputs["image_grid_thw"][0].tolist()),
            "num_tokens": len(token_ids),
            "image_size": image.size,
        }

    def visual(self, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
        """The encoder's features, float32 [patches, hidden], on the device."""
        engine = self._engine
        listed = torch.as_tensor(grid_thw).reshape(-1, 3).tolist()
        grids = [(rows, columns) for frames, rows, columns in listed for _ in range(frames)]
        shape = [sum(rows * columns for rows, columns in grids), 3 * engine.config.patch_size**2]
        if list(pixel_values.shape) != shape:
            raise UsageError(
                f"pixel_values has the shape {list(pixel_values.shape)}, but grid_thw asks for "
                f"{shape}. Take both from one call of image_processor."
            )
        with engine.running():
            pixels = pixel_values.to(self.device)
            with engine.lock:
                features = engine.encoder(pixels, grids)
            if features.isfinite().all():
                return features
            wide = engine.wide_encoder()
            with engine.lock:
                return wide(pixels, grids)


@dataclass(frozen=True)
class _VQModel:
    _engine: Engine

    def encode(self, features: Tensor) -> Tensor:
        """Flat ids, from features of the shape [images, hidden, rows, columns]."""
        engine, hidden = self._engine, self._engine.config.hidden_size
        if features.ndim != 4 or features.shape[1] != hidden:
            raise UsageError(
                f"The features have the shape {list(features.shape)}, "
                f"but must be [images, {hidden}, rows, columns]."
            )
        with engine.running():
            rows = features.to(engine.device, torch.float32).permute(0, 2, 3, 1).flatten(0, 2)
            ids = engine.quantizer(rows)
        if (ids == NOT_FINITE).any():
            raise UsageError("Some features are NaN or infinite, so they have no ids.")
        return ids


def _rgb_pixels(image: Image.Image) -> np.ndarray:
    if not isinstance(image, Image.Image):
        raise UsageError(f"Expected a PIL image, not {type(image).__name__}. Use PIL.Image.open.")
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
