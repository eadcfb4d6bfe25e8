"""The VAEs of `diffusers`, and what each one's denoiser expects of their latents."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.images.views import MAX_SIDE, SIDE_STEP
from pipeline.model.library.family import Family, Settings
from pipeline.model.library.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor


class Vae(Family):
    """Its features are [images, 2, channels, rows, columns]: the mean and the deviation."""

    name, library = "vae", "diffusers"
    has_decoder = True

    def view(self, config: Settings, processor: Settings) -> str:
        side = int(np.min(config.get("sample_size") or 1024)) // SIDE_STEP * SIDE_STEP
        return f"square:{min(max(side, 256), MAX_SIDE)}"

    def gpu_precision(self, config: Settings) -> str:
        return "fp32" if config.get("force_upcast") else "fp16"

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        import torch

        posterior = model.encode(pixels).latent_dist
        return torch.stack([posterior.mean, posterior.std], 1)

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        return model.decode(grid).sample


class AutoencoderKL(Vae):
    class_name, kinds = "AutoencoderKL", ("AutoencoderKL",)

    def gpu_precision(self, config: Settings) -> str:
        return super().gpu_precision({"force_upcast": True, **config})

    def latent_facts(self, config: Settings, weights: Weights) -> dict[str, Any]:
        # The first checkpoints predate this setting, and the library gives them this value.
        scale, shift = config.get("scaling_factor", 0.18215), config.get("shift_factor") or 0.0
        if config.get("latents_mean") and config.get("latents_std"):
            scale, shift = scale / np.array(config["latents_std"]), config["latents_mean"]
        return _facts(weights.shape("encoder.conv_out.weight")[0] // 2, shift, scale)


class Flux2(Vae):
    class_name, kinds = "AutoencoderKLFlux2", ("AutoencoderKLFlux2",)

    def latent_facts(self, config: Settings, weights: Weights) -> dict[str, Any]:
        channels = weights.shape("encoder.conv_out.weight")[0] // 2
        mean, variance = weights.values("bn.running_mean"), weights.values("bn.running_var")
        scale = 1 / np.sqrt(variance + np.float32(config.get("batch_norm_eps", 1e-4)))
        return _facts(channels, mean, scale, patch=math.isqrt(len(mean) // channels))


class QwenImage(Vae):
    class_name, kinds = "AutoencoderKLQwenImage", ("AutoencoderKLQwenImage",)

    def latent_facts(self, config: Settings, weights: Weights) -> dict[str, Any]:
        channels = weights.shape("encoder.conv_out.weight")[0] // 2
        return _facts(channels, config["latents_mean"], 1 / np.array(config["latents_std"]))

    def prepare(self, model: Any) -> None:
        """Two of each causal kernel's three slices would meet only the zeros before the image."""
        for layer in model.encoder.modules():
            if getattr(layer, "kernel_size", None) == (3, 3, 3):
                weight = layer.weight[:, :, -1].contiguous()
                layer.forward = partial(_convolve_frame, weight, layer.bias)

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        return super().features(model, pixels[:, :, None])[:, :, :, 0]

    def decode(self, model: Any, grid: Tensor) -> Tensor:
        return super().decode(model, grid[:, :, None])[:, :, 0]


class AutoencoderDC(Vae):
    class_name, kinds = "AutoencoderDC", ("AutoencoderDC",)

    def latent_facts(self, config: Settings, weights: Weights) -> dict[str, Any]:
        channels = weights.shape("encoder.conv_out.weight")[0]
        return _facts(channels, 0.0, config.get("scaling_factor", 1.0))

    def features(self, model: Any, pixels: Tensor) -> Tensor:
        import torch

        latents = model.encode(pixels).latent
        return torch.stack([latents, torch.zeros_like(latents)], 1)


def _facts(channels: int, shift: Any, scale: Any, patch: int = 1) -> dict[str, Any]:
    facts: dict[str, Any] = {"latent_channels": channels, "latent_patch": patch}
    for key, value in ("latent_shift", np.asarray(shift)), ("latent_scale", np.asarray(scale)):
        if value.size not in (1, channels * patch**2) or not np.isfinite(value).all():
            raise ArithmeticError(f"its {key} is not one finite number, or one for each channel")
        facts[key] = value.tolist()
    return facts


def _convolve_frame(weight: Tensor, bias: Tensor, clip: Tensor, earlier: None = None) -> Tensor:
    import torch.nn.functional as F

    return F.conv2d(clip[:, :, 0], weight, bias, padding=1)[:, :, None]
