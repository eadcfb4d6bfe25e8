"""CLIP's image transforms."""

from __future__ import annotations

import torch
from PIL import Image

from pipeline.errors import UsageError
from pipeline.extras import import_extra

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class ImageTransform:
    """Turns a Pillow image into a normalised `[3, size, size]` tensor.

    With `train`, it takes a random crop of 90–100% of the area, drawn from torch's generator.
    Otherwise it scales the shorter side to `size` and takes the centre. Both are bicubic.
    """

    def __init__(
        self,
        size: int = 224,
        *,
        train: bool = False,
        dtype: torch.dtype = torch.float32,
        mean: tuple[float, float, float] = CLIP_MEAN,
        std: tuple[float, float, float] = CLIP_STD,
    ) -> None:
        if size < 1 or not dtype.is_floating_point:
            raise UsageError(f"Pass a positive size and a float dtype, not {size} and {dtype}.")
        vision = import_extra("torchvision.transforms", "train")
        bicubic = vision.InterpolationMode.BICUBIC
        if train:
            sizing = [vision.RandomResizedCrop(size, scale=(0.9, 1.0), interpolation=bicubic)]
        else:
            sizing = [vision.Resize(size, interpolation=bicubic), vision.CenterCrop(size)]
        self._steps = vision.Compose([*sizing, vision.ToTensor(), vision.Normalize(mean, std)])
        self._dtype = dtype

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self._steps(image if image.mode == "RGB" else image.convert("RGB")).to(self._dtype)
