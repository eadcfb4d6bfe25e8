"""A CLIP model's own way from a decoded image to its input, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from pipeline.images.resize import resize

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Preprocess:
    """Scales to `scaled`, then crops or pads to `size`. Both are (height, width).

    `library` names whose arithmetic to follow. open_clip scales with Pillow and transformers with
    torch, and the two round pixels and crops differently enough to move a score by 1e-4.
    """

    library: Literal["open_clip", "transformers"]
    resize: Literal["squash", "shortest", "longest"]
    scaled: tuple[int, int]
    size: tuple[int, int]
    filter: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255
    fill: int = 0

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Preprocess:
        frozen: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        return cls(**frozen)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """From an RGB image to uint8 [height, width, 3], which is cheap to queue or to pickle."""
        return self._crop_or_pad(self._scale(image, *self._scaled_size(image.height, image.width)))

    def normalize(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """From preprocessed images to the network's input, float32 [n, 3, height, width]."""
        batch = np.stack(pixels).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        batch *= np.float32(self.rescale)
        batch -= np.array(self.mean, np.float32)[:, None, None]
        batch /= np.array(self.std, np.float32)[:, None, None]
        return batch

    def for_size(self, height: int, width: int) -> Preprocess:
        """The same rule for another input size, with the same share cropped away."""
        scaled = (
            round(self.scaled[0] * height / self.size[0]),
            round(self.scaled[1] * width / self.size[1]),
        )
        return replace(self, scaled=scaled, size=(height, width))

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        want_height, want_width = self.scaled
        if self.resize == "squash":
            return self.scaled
        if self.resize == "shortest" and want_height == want_width:
            short = min(height, width)
            return want_height * height // short, want_width * width // short
        pick = min if self.resize == "shortest" else max
        ratio = pick(height / want_height, width / want_width)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _scale(self, image: Image.Image, height: int, width: int) -> np.ndarray:
        if self.library == "open_clip":
            if self.filter == "bicubic":
                return resize(image, (width, height), (0, 0, width, height))
            # One pass at a time, because Pillow's own order of the two depends on its version.
            narrow = image.resize((width, image.height), FILTERS[self.filter])
            return np.asarray(narrow.resize((width, height), FILTERS[self.filter]))

        import torch

        planes = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        planes = torch.nn.functional.interpolate(
            planes, (height, width), mode=self.filter, antialias=True
        )
        return planes[0].permute(1, 2, 0).numpy()

    def _crop_or_pad(self, pixels: np.ndarray) -> np.ndarray:
        height, width = self.size
        lacking = max(0, height - pixels.shape[0]), max(0, width - pixels.shape[1])
        if any(lacking):
            margins = [(n // 2, n - n // 2) for n in lacking]
            pixels = np.pad(pixels, [*margins, (0, 0)], constant_values=self.fill)
        whole = round if self.library == "open_clip" else int
        top, left = whole((pixels.shape[0] - height) / 2), whole((pixels.shape[1] - width) / 2)
        return pixels[top : top + height, left : left + width].copy()
