"""Checkpoints in the layout of open_clip."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import open_clip
from open_clip.utils import to_2tuple

from pipeline.clip.files import linked
from pipeline.clip.importing import big_vision, mobileclip
from pipeline.clip.model import ClipModel
from pipeline.clip.preprocess import Preprocess
from pipeline.clip.pytorch.towers import TorchTowers, Tower
from pipeline.clip.source import OPEN_CLIP_CONFIG, ClipSource
from pipeline.clip.text import TextTokenizer, open_clip_text_config, open_clip_text_rule


def load(source: ClipSource, device: str | None, precision: str) -> ClipModel:
    config = source.config
    _refuse_remote_code(config["model_cfg"])
    [weights] = source.network.fetch().values()
    network = _load_network(config, weights)
    if config.get(mobileclip.B_CORRECTION_KEY):
        mobileclip.correct_b(network)
    preprocess = _preprocess(open_clip.get_model_preprocess_cfg(network))
    if config.get(big_vision.SCALING_KEY):
        preprocess = replace(preprocess, library="transformers")
    image, text = Tower(network, network.encode_image), Tower(network, network.encode_text)
    bias = getattr(network, "logit_bias", None)
    return ClipModel(
        TorchTowers(image, text, device, precision),
        preprocess,
        TextTokenizer(open_clip_text_rule(config["model_cfg"]), source.tokenizer.fetch()),
        network.logit_scale.exp().item(),
        None if bias is None else bias.item(),
    )


def _load_network(config: dict[str, Any], weights: Path) -> Any:
    """open_clip takes no revision and no subfolder, so it is shown a folder of the pinned files."""
    name = "model.safetensors" if weights.suffix == ".safetensors" else "pytorch_model.bin"
    with linked({name: weights}) as folder:
        (folder / OPEN_CLIP_CONFIG).write_text(json.dumps(config))
        return open_clip.create_model(
            f"local-dir:{folder}", require_pretrained=True, weights_only=True
        )


def _refuse_remote_code(model_config: dict[str, Any]) -> None:
    """For a text tower from transformers, open_clip would offer to run the repository's code."""
    if name := open_clip_text_config(model_config).get("hf_model_name"):
        from transformers import PreTrainedConfig

        if "auto_map" in PreTrainedConfig.get_config_dict(name)[0]:
            raise ValueError(f"its text tower {name} needs remote code, which is never run")


def _preprocess(config: dict[str, Any]) -> Preprocess:
    size = tuple(to_2tuple(config["size"]))
    return Preprocess(
        library="open_clip",
        resize=config["resize_mode"],
        scaled=size,
        size=size,
        # "random" is for training, and means bicubic at inference.
        filter="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        fill=config["fill_color"],
    )
