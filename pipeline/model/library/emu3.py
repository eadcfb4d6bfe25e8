"""Emu3's tokenizer. It is made for video, and takes an image as a clip of equal frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipeline.model.library.family import Family, Settings
from pipeline.model.processor import side_range

if TYPE_CHECKING:
    from torch import Tensor


class Emu3(Family):
    name, class_name = "emu3", "Emu3VQVAE"
    kinds = "emu3", "emu3_vqgan"
    has_decoder = True

    def view(self, config: Settings, processor: Settings) -> str:
        return f"area:{side_range(processor, 512, 1024)}"

    def prepare(self, model: Any) -> None:
        """From `conv_in` to `conv_out` the frames do not meet, so one of them stands for all."""
        frames, encoder = model.config.temporal_downsample_factor, model.encoder
        encoder.conv_in.register_forward_pre_hook(lambda _, inputs: inputs[0][::frames])
        encoder.conv_out.register_forward_hook(lambda _, __, out: out.repeat_interleave(frames, 0))

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        clip = pixels[:, None].expand(-1, model.config.temporal_downsample_factor, -1, -1, -1)
        return model.quant_conv(model.encoder(clip).transpose(1, 2))[:, :, 0]

    def quantize(self, model: Any, features: Tensor) -> Tensor:
        return model.quantize(features[:, None])

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        return model.decode(grid)
