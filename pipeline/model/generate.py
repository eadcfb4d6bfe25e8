"""Checkpoints with seeded random weights, for tests, benchmarks and the demo without a network."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.model.checkpoint import save_checkpoint
from pipeline.model.config import QUANTIZER_PREFIX, TokenizerConfig

TINY = TokenizerConfig(
    hidden_size=48,
    intermediate_size=96,
    depth=2,
    num_heads=3,
    image_size=128,
    num_embeddings=512,
    embed_dim=32,
)


def generate_checkpoint(
    folder: str | os.PathLike[str],
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    **shape: Any,
) -> None:
    """`shape` replaces fields of a tiny `TokenizerConfig`."""
    config = replace(TINY, **shape)
    save_checkpoint(folder, config, generate_tensors(config, seed, dtype))


def generate_tensors(
    config: TokenizerConfig, seed: int = 0, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Tensor]:
    """Scaled so that pixels, positions and every layer all have a say in the ids."""
    shapes = config.tensor_shapes()
    unused = f"{QUANTIZER_PREFIX}post_quant_conv"  # Other loaders of this layout demand it.
    shapes[f"{unused}.weight"] = (config.hidden_size, config.embed_dim, 1, 1)
    shapes[f"{unused}.bias"] = (config.hidden_size,)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, shape in shapes.items():
        mean, deviation = _distribution(key, shape, config.depth)
        reach = deviation * math.sqrt(3)
        values = torch.empty(shape).uniform_(mean - reach, mean + reach, generator=generator)
        tensors[key] = values.to(dtype)
    return tensors


def _distribution(key: str, shape: tuple[int, ...], depth: int) -> tuple[float, float]:
    if key.endswith(".bias"):
        return 0.0, 0.02
    if ".norm" in key:
        return 1.0, 0.1
    if key.endswith("embedding.weight"):
        return 0.0, 0.5
    # Forty full-sized updates would pull all of an image's tokens onto a few codes.
    gain = (2 * depth) ** -0.5 if key.endswith(("attn.proj.weight", "fc2.weight")) else 1.0
    return 0.0, gain / math.sqrt(math.prod(shape[1:]))
