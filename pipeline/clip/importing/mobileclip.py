"""Apple's MobileCLIP checkpoints: S1, S2 and B."""

from __future__ import annotations

import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from open_clip.convert import convert_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from pipeline.clip.importing.shapes import require_shapes
from pipeline.errors import UsageError

log = logging.getLogger(__name__)

PREPROCESS = {
    "mean": (0.0, 0.0, 0.0),
    "std": (1.0, 1.0, 1.0),
    "interpolation": "bilinear",
    "resize_mode": "shortest",
}

# In open_clip_config.json, where open_clip itself ignores it.
B_CORRECTION_KEY = "mobileclip_b_correction"
B_TRUNK = "vit_base_mci_224"
B_STEM = "image_encoder.model.patch_emb.0.block.conv.weight"
S_TRUNKS = ("fastvit_mci1", "fastvit_mci2")
S_STEM = "image_encoder.model.patch_embed.0.rbr_conv.0.conv.weight"


def load(model: Any, file: Path) -> None:
    source = _read(file)
    _require_kind(model, file, source)
    converted = convert_state_dict(model, source)
    # The mapping only renames and takes views. A tensor whose memory is gone from its result was
    # dropped, overwritten or resampled.
    kept = {_memory(tensor) for tensor in converted.values()}
    require_shapes(
        file,
        {name: tuple(tensor.shape) for name, tensor in converted.items()},
        {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()},
        unused=[name for name, tensor in source.items() if _memory(tensor) not in kept],
    )
    model.load_state_dict(converted)
    if B_STEM in source:
        correct_b(model)


def configure(config: dict[str, Any]) -> None:
    """Puts into `open_clip_config.json` what `load` changes in a model."""
    if config["model_cfg"]["vision_cfg"]["timm_model_name"] == B_TRUNK:
        config[B_CORRECTION_KEY] = True
        log.warning(
            "open_clip has no setting for MobileCLIP-B's stem padding and norm epsilon. shardtok "
            "applies both to this folder; plain open_clip loads it, but gives other image "
            "embeddings until you set them as docs/clip.md shows."
        )


def correct_b(model: Any) -> None:
    """Apple's first convolution pads by 1 and its norms use 1e-5. timm's have 0 and 1e-6."""
    model.visual.trunk.patch_embed.backbone[0].conv.padding = (1, 1)
    for module in model.visual.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-5


def _read(file: Path) -> dict[str, torch.Tensor]:
    try:
        if file.suffix == ".safetensors":
            loaded = load_file(file)
        else:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except (
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        SafetensorError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        raise UsageError(
            f"{file} is neither a big_vision .npz nor a state dict of plain tensors. It may be cut "
            "short, or hold other pickled objects, which are never loaded."
        ) from error
    tensors = loaded.get("state_dict", loaded) if isinstance(loaded, dict) else None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and torch.is_tensor(value) for name, value in tensors.items()
    ):
        raise UsageError(f"{file} holds no state dict. Save `model.state_dict()` alone.")
    # Copies, so that no two share their memory.
    return {name.removeprefix("module."): tensor.clone() for name, tensor in tensors.items()}


def _require_kind(model: Any, file: Path, source: dict[str, torch.Tensor]) -> None:
    if any(name.startswith("text_encoder.") and ".token_mixer." in name for name in source):
        raise UsageError(
            f"{file} is MobileCLIP-S0, whose text tower open_clip does not have. Use S1, S2 or B."
        )
    if any(".reparam_conv." in name or ".lkb_reparam." in name for name in source):
        raise UsageError(
            f"{file} is a reparameterised MobileCLIP, whose merged branches do not map to "
            "open_clip. Use the checkpoint as Apple published it."
        )
    if (B_STEM not in source and S_STEM not in source) or "logit_scale" not in source:
        raise UsageError(
            f"{file} is neither a big_vision .npz nor a whole MobileCLIP in Apple's layout. "
            "A checkpoint in open_clip's own layout needs no import: put it in a folder with its "
            "open_clip_config.json."
        )
    trunks, names = (
        ((B_TRUNK,), "MobileCLIP-B")
        if B_STEM in source
        else (S_TRUNKS, "MobileCLIP-S1 or MobileCLIP-S2")
    )
    trunk = getattr(model.visual, "trunk", None)
    if trunk is None or trunk.pretrained_cfg.get("architecture") not in trunks:
        raise UsageError(f"{file} needs the architecture {names}.")


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
