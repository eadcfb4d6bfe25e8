"""Google's SigLIP checkpoints, in big_vision's `.npz` layout."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from open_clip.convert import load_big_vision_weights
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from pipeline.clip.importing.shapes import Shapes, require_shapes
from pipeline.errors import UsageError

log = logging.getLogger(__name__)

PREPROCESS = {
    "mean": (0.5, 0.5, 0.5),
    "std": (0.5, 0.5, 0.5),
    "interpolation": "bicubic",
    "resize_mode": "squash",
}
# In open_clip_config.json, where open_clip itself ignores it. Google's SigLIPs on the hub are in
# transformers' layout, and Pillow's rounding would move the same weights' embeddings by 1e-3.
SCALING_KEY = "scale_like_transformers"
NORM_EPS = 1e-6
PATCH_KERNEL = "img/embedding/kernel"
TRAINING_STATE = ("opt/", "chrono/")


def is_big_vision(file: Path) -> bool:
    """PyTorch's files are zip archives too, but not of NumPy arrays."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def load(model: Any, file: Path) -> None:
    trunk = getattr(model.visual, "trunk", None)
    if (
        not isinstance(trunk, VisionTransformer)
        or trunk.attn_pool is None
        or model.logit_bias is None
    ):
        raise UsageError(
            f"{file} is a big_vision checkpoint, which needs a SigLIP architecture of a fixed "
            "resolution, such as ViT-B-16-SigLIP."
        )
    found = _read_shapes(file)
    root = "params/" if "params/b" in found else ""
    wanted = {root + name: shape for name, shape in _layout(model, found, root).items()}
    have, want = found.get(root + PATCH_KERNEL, ()), wanted[root + PATCH_KERNEL]
    resampled = have != want and have[2:] == want[2:]
    if resampled:
        wanted[root + PATCH_KERNEL] = have
    require_shapes(file, found, wanted)

    load_big_vision_weights(model, str(file))
    if resampled:
        log.warning("the patch kernel was resampled from %d×%d to %d×%d", *have[:2], *want[:2])
    for module in list(model.modules()):
        if isinstance(module, nn.LayerNorm):
            module.eps = NORM_EPS
    for block in [*trunk.blocks, trunk.attn_pool]:
        block.mlp.act = nn.GELU(approximate="tanh")
    for block in model.text.transformer.resblocks:
        block.mlp.gelu = nn.GELU(approximate="tanh")


def configure(config: dict[str, Any]) -> None:
    """Puts into `open_clip_config.json` what `load` changes in a model."""
    config[SCALING_KEY] = True
    model = config["model_cfg"]
    model.pop("quick_gelu", None)
    model["text_cfg"].update(act_kwargs={"approximate": "tanh"}, norm_kwargs={"eps": NORM_EPS})
    timm_options = model["vision_cfg"].get("timm_model_kwargs") or {}
    model["vision_cfg"]["timm_model_kwargs"] = {**timm_options, "act_layer": "gelu_tanh"}


def _read_shapes(file: Path) -> Shapes:
    shapes = {}
    try:
        with np.load(file) as arrays:
            for name in arrays:
                if name.startswith(TRAINING_STATE):
                    continue
                array = arrays[name]
                if array.dtype.kind != "f":
                    raise ValueError(f"{name} has the type {array.dtype}, and not a float type")
                shapes[name] = array.shape
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{file} cannot be read as a big_vision checkpoint: {error}") from error
    return shapes


def _layout(model: Any, found: Shapes, root: str) -> Shapes:
    """The tensors that big_vision would save for this model.

    Checking after the conversion would be too late: that flattens the axis of attention heads.
    """
    trunk, text = model.visual.trunk, model.text
    width, pool = trunk.embed_dim, trunk.attn_pool
    shapes = {
        "t": (1,),
        "b": (1,),
        PATCH_KERNEL: (*trunk.patch_embed.patch_size, 3, width),
        "img/embedding/bias": (width,),
        "img/pos_embedding": tuple(trunk.pos_embed.shape),
        "img/MAPHead_0/probe": (1, 1, width),
        **_below(
            "img/MAPHead_0", _block(width, pool.num_heads, pool.mlp.fc1.out_features, norms=1)
        ),
        "txt/Embed_0/embedding": tuple(text.token_embedding.weight.shape),
        "txt/pos_embedding": (1, *text.positional_embedding.shape),
    }
    if text.text_projection is not None:
        shapes |= _below("txt/head", _dense(text.width, text.output_dim))
    image_blocks = [_block(width, b.attn.num_heads, b.mlp.fc1.out_features) for b in trunk.blocks]
    text_blocks = [
        _block(text.width, b.attn.num_heads, b.mlp.c_fc.out_features)
        for b in text.transformer.resblocks
    ]
    for prefix, blocks in ("img/Transformer", image_blocks), ("txt/Encoder_0", text_blocks):
        stacked = f"{root}{prefix}/encoderblock/LayerNorm_0/scale" in found
        shapes |= _below(prefix, _encoder(blocks, stacked))
    return shapes


def _encoder(blocks: list[Shapes], stacked: bool) -> Shapes:
    shapes = dict(_below("encoder_norm", _norm(*blocks[0]["LayerNorm_0/scale"])))
    if stacked:
        stack = {name: (len(blocks), *shape) for name, shape in blocks[0].items()}
        return {**shapes, **_below("encoderblock", stack)}
    for number, block in enumerate(blocks):
        shapes |= _below(f"encoderblock_{number}", block)
    return shapes


def _block(width: int, heads: int, hidden: int, norms: int = 2) -> Shapes:
    attention, split = "MultiHeadDotProductAttention_0", (heads, width // heads)
    shapes = {
        f"{attention}/out/kernel": (*split, width),
        f"{attention}/out/bias": (width,),
        **_below("MlpBlock_0/Dense_0", _dense(width, hidden)),
        **_below("MlpBlock_0/Dense_1", _dense(hidden, width)),
    }
    for part in "query", "key", "value":
        shapes |= _below(f"{attention}/{part}", _dense(width, *split))
    for number in range(norms):
        shapes |= _below(f"LayerNorm_{number}", _norm(width))
    return shapes


def _dense(inputs: int, *outputs: int) -> Shapes:
    return {"kernel": (inputs, *outputs), "bias": outputs}


def _norm(width: int) -> Shapes:
    return {"scale": (width,), "bias": (width,)}


def _below(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}/{name}": shape for name, shape in shapes.items()}
