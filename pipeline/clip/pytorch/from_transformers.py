"""CLIP and SigLIP checkpoints in the layout of transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pipeline.clip.files import linked
from pipeline.clip.model import ClipModel
from pipeline.clip.preprocess import FILTERS, Preprocess
from pipeline.clip.pytorch.towers import TorchTowers, Tower
from pipeline.clip.quiet import quiet_transformers
from pipeline.clip.source import ClipSource
from pipeline.clip.text import TextRule, TextTokenizer


def load(source: ClipSource, device: str | None, precision: str) -> ClipModel:
    with quiet_transformers(), linked(source.network.fetch()) as folder:
        network = _load_network(folder)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    # Interpolation changes nothing at the model's own size, and lets an export take other sizes.
    image = Tower(
        network,
        lambda x: network.get_image_features(x, interpolate_pos_encoding=True).pooler_output,
    )
    # No attention mask: CLIP's is causal and stops at the end mark, and SigLIP was trained without.
    text = Tower(network, lambda x: network.get_text_features(x).pooler_output)
    rule = TextRule("transformers", network.config.text_config.max_position_embeddings)
    bias = getattr(network, "logit_bias", None)
    return ClipModel(
        TorchTowers(image, text, device, precision),
        _preprocess(processor),
        TextTokenizer(rule, source.tokenizer.fetch()),
        network.logit_scale.exp().item(),
        None if bias is None else bias.item(),
    )


def _load_network(folder: Path) -> Any:
    network, report = AutoModel.from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers would fill a missing tensor with random numbers, and carry on.
    faults = {
        "missing": report["missing_keys"],
        "unused": report["unexpected_keys"],
        "misshapen": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            raise ValueError(f"by its config.json, the tensor {min(names)} is {fault}")
    return network


def _preprocess(processor: Any) -> Preprocess:
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    filters = {int(code): name for name, code in FILTERS.items()}
    squash = bool(size.get("height"))
    fixed = squash or (size.get("shortest_edge") and not size.get("longest_edge") and crop)
    if not (processor.do_resize and fixed) or int(processor.resample) not in filters:
        raise ValueError("its preprocessing is not a bilinear or bicubic scaling to one fixed size")
    scaled = (size["height"], size["width"]) if squash else (size["shortest_edge"],) * 2
    return Preprocess(
        library="transformers",
        resize="squash" if squash else "shortest",
        scaled=scaled,
        size=(crop["height"], crop["width"]) if crop else scaled,
        filter=filters[int(processor.resample)],
        mean=_channels(processor.image_mean if processor.do_normalize else 0.0),
        std=_channels(processor.image_std if processor.do_normalize else 1.0),
        rescale=processor.rescale_factor if processor.do_rescale else 1.0,
    )


def _channels(value: float | list[float]) -> tuple[float, ...]:
    return (value,) * 3 if isinstance(value, int | float) else tuple(value)
