"""Pretrained encoders, renamed into the standard layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import (
    CONFIG_FILE,
    ENCODER_PREFIX,
    PREPROCESSOR_FILE,
    TokenizerConfig,
    parse_config,
)
from pipeline.model.source import find_weight_files, open_model_folder
from pipeline.storage.folders import read_json

# SigLIP's configurations leave out each value that equals its default.
_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
_SIGLIP_LAYERS = {
    "norm1": ["layer_norm1"],
    "norm2": ["layer_norm2"],
    "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.proj": ["self_attn.out_proj"],
}


@dataclass(frozen=True)
class Trunk:
    name: str
    config: TokenizerConfig  # Its quantizer's sizes mean nothing.
    tensors: dict[str, Tensor]  # The encoder's only.


def load_trunk(model: str) -> Trunk:
    """A SigLIP model as `transformers` saves it, or a checkpoint in the standard layout."""
    folder = open_model_folder(model)
    content = read_json(folder, CONFIG_FILE)
    vision = content.get("vision_config", content)
    is_siglip = content.get("model_type") in ("siglip", "siglip_vision_model")
    if not isinstance(vision, dict) or not (is_siglip or "depth" in vision):
        raise UsageError(
            f"The trunk {folder.name} is of the type {content.get('model_type', 'unknown')}, whose "
            "blocks differ from the tokenizer's. Use a SigLIP model, such as "
            "google/siglip-base-patch16-224, or a tokenizer's checkpoint."
        )
    if is_siglip:
        content = _from_siglip({} if vision is content and "text_config" in content else vision)
    config = parse_config(content, read_json(folder, PREPROCESSOR_FILE), folder.name)
    prefixes = ("vision_model.", "embeddings.", "encoder.") if is_siglip else (ENCODER_PREFIX,)
    checkpoint = Checkpoint(folder, find_weight_files(folder, prefixes))
    tower = "vision_model." if any(k.startswith("vision_model.") for k in checkpoint.homes) else ""
    tensors = {}
    for key, shape in config.tensor_shapes().items():
        if key.startswith(ENCODER_PREFIX):
            names = [tower + name for name in _siglip_names(key)] if is_siglip else [key]
            tensors[key] = torch.cat([checkpoint.load(name) for name in names])
            if tensors[key].shape != shape:
                raise UsageError(
                    f"{names[0]} of {folder.name} does not have the shape that its {CONFIG_FILE} "
                    "gives. Check that the two belong together."
                )
    return Trunk(folder.name, config, tensors)


def _from_siglip(vision: dict[str, Any]) -> dict[str, Any]:
    values = _SIGLIP_DEFAULTS | vision
    return values | {
        "depth": values["num_hidden_layers"],
        "num_heads": values["num_attention_heads"],
        "latent_channels": values["hidden_size"],
        "embed_dim": values["hidden_size"],
        "num_embeddings": 1,
    }


def _siglip_names(key: str) -> list[str]:
    """The tensors that are joined into `key`. SigLIP's final norm and head are never asked for."""
    name = key.removeprefix(ENCODER_PREFIX)
    if not name.startswith("blocks."):
        return [name.replace("patch_embed.proj", "embeddings.patch_embedding")]
    _, index, *path, kind = name.split(".")
    layer = ".".join(path)
    return [f"encoder.layers.{index}.{part}.{kind}" for part in _SIGLIP_LAYERS.get(layer, [layer])]
