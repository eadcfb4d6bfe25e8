"""The same network as `transformers` has it: the baseline for speed, and the oracle for ids."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor


class Baseline:
    """`GlmImageVisionModel` and `GlmImageVQVAE`, wholly in `dtype`. It shares no code with ours."""

    def __init__(
        self,
        model: Path,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        attention: str = "sdpa",
    ) -> None:
        from transformers.models import glm_image

        folder = model / "image_tokenizer" if (model / "image_tokenizer").is_dir() else model
        config = json.loads((folder / "config.json").read_text())
        pixels = json.loads((folder / "preprocessor_config.json").read_text())
        vision = glm_image.GlmImageVisionConfig(**config.get("vision_config", config))
        vision._attn_implementation = attention
        quantizer = glm_image.GlmImageVQVAEConfig(**config.get("vq_config", config))
        with torch.device("meta"):
            self.visual = glm_image.GlmImageVisionModel(vision).eval()
            self.vqmodel = glm_image.GlmImageVQVAE(quantizer).eval()
        tensors = {
            k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()
        }
        for prefix, module in ("model.visual.", self.visual), ("model.vqmodel.", self.vqmodel):
            state = {
                key.removeprefix(prefix): tensor.to(device, dtype, copy=True)
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }
            module.load_state_dict(state, assign=True)
        self._device, self._dtype, self._patch = device, dtype, vision.patch_size
        self._rescale = pixels["rescale_factor"]
        self._mean, self._std = (
            torch.tensor(pixels[key], device=device) for key in ("image_mean", "image_std")
        )

    @torch.inference_mode()
    def features(self, images: Sequence[np.ndarray]) -> Tensor:
        grids = [(1, *self._grid(image)) for image in images]
        patches = torch.cat([self._patches(image) for image in images]).to(self._dtype)
        return self.visual(patches, torch.tensor(grids, device=self._device)).last_hidden_state

    @torch.inference_mode()
    def encode(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        ids = self.vqmodel.encode(self.features(images)[:, :, None, None]).image_tokens.cpu()
        grids = [self._grid(image) for image in images]
        parts = ids.split([rows * columns for rows, columns in grids])
        return [part.numpy().reshape(grid) for part, grid in zip(parts, grids, strict=True)]

    def _grid(self, image: np.ndarray) -> tuple[int, int]:
        return image.shape[0] // self._patch, image.shape[1] // self._patch

    def _patches(self, image: np.ndarray) -> Tensor:
        # On the device, so that the baseline is not timed on slower preprocessing than ours.
        values = torch.tensor(image, device=self._device).float()
        values = (values * self._rescale - self._mean) / self._std
        side = self._patch
        return values.unfold(0, side, side).unfold(1, side, side).reshape(-1, 3 * side * side)
