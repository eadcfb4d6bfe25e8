"""Each family's encoder against a plain batched loop over its library's own call.

Both sides get the same uint8 images in the same batches, and compute in float32 without TF32. The
checkpoints have the published layers and codebook sizes, and random weights. By default the layers
have half their published width, so that a CPU needs only a few minutes. On a GPU:

    python benchmarks/families.py --device cuda --narrow 1 --side 512 --images 16 [FAMILY ...]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.timing import print_table, rates_side_by_side
from pipeline.model.families import locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from tests.support.families import DISCRETE, NAMES, generate

VQGAN = {"base_channels": 128, "channel_multiplier": [1, 1, 2, 2, 4], "num_res_blocks": 2}
BLOCKS = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
DC_HALF = {
    "block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "block_out_channels": [128, 256, 512, 512, 1024, 1024],
    "layers_per_block": [2, 2, 2, 3, 3, 3],
    "qkv_multiscales": [[], [], [], [5], [5], [5]],
}
PUBLISHED: dict[str, dict[str, Any]] = {
    # Four of its forty blocks, which are all alike.
    "glm-image": {"depth": 4, "hidden_size": 1536, "num_heads": 16, "intermediate_size": 6144}
    | {"initializer_range": 0.02},
    "emu3.5": VQGAN
    | {"base_channels": 256, "num_res_blocks": 4, "attn_resolutions": [16]}
    | {"embed_dim": 256, "latent_channels": 256, "codebook_size": 131072},
    "emu3": {"base_channels": 256, "channel_multiplier": [1, 2, 2, 4], "num_res_blocks": 2}
    | {"hidden_size": 1024, "codebook_size": 32768},
    "chameleon": VQGAN | {"embed_dim": 256, "latent_channels": 256, "num_embeddings": 8192},
    "janus": VQGAN | {"latent_channels": 256, "num_embeddings": 16384},
    "vqmodel": BLOCKS
    | {"block_out_channels": [128, 256, 256, 512, 768], "mid_block_add_attention": False}
    | {"down_block_types": ["DownEncoderBlock2D"] * 5, "up_block_types": ["UpDecoderBlock2D"] * 5}
    | {"latent_channels": 64, "num_vq_embeddings": 8192},
    "AutoencoderKL": BLOCKS,
    "AutoencoderKLFlux2": BLOCKS | {"latent_channels": 32},
    "AutoencoderKLQwenImage": {"base_dim": 96, "num_res_blocks": 2},
    "AutoencoderDC": {"latent_channels": 32, "attention_head_dim": 32}
    | {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in DC_HALF.items()},
}
WIDTHS = ("base_channels", "base_dim", "block_out_channels", "hidden_size", "intermediate_size")


def narrowed(sizes: dict[str, Any], divisor: int) -> dict[str, Any]:
    return {
        key: (np.array(value) // divisor).tolist() if key.endswith(WIDTHS) else value
        for key, value in sizes.items()
    }


def measure(name: str, folder: str, options: argparse.Namespace) -> list[str]:
    reference = generate(name, folder, **narrowed(PUBLISHED.get(name, {}), options.narrow))
    reference.model.to(options.device)
    spec = locate_encoder(folder)
    shape = options.images, options.side, options.side, 3
    images = list(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    settings = LoadOptions("fp32", compile=False)
    with spec.load(Resources(device=options.device), settings) as encoder:
        size = max(1, encoder.token_budget // (options.side // spec.patch_size) ** 2)
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        results: dict[str, np.ndarray] = {}

        def ours() -> int:
            results["ours"] = np.concatenate([encoder.encode_pixels(b).ids for b in batches])
            return len(images)

        def library() -> int:
            results["library"] = np.concatenate([reference.encode_batch(b) for b in batches])
            return len(images)

        rates = rates_side_by_side({"ours": ours, "library": library}, options.rounds)
    found, wanted = results["ours"], results["library"]
    if name in DISCRETE:
        agreement = f"{(found == wanted).mean():.2%} of ids"
    else:
        agreement = f"error {np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.0e}"
    ratio = rates["ours"] / rates["library"]
    return [name, f"{rates['library']:.2f}", f"{rates['ours']:.2f}", f"{ratio:.2f}", agreement]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(NAMES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--side", type=int, default=128, help="of the square images, in pixels")
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--narrow", type=int, choices=[1, 2, 4], default=2, help="divides the layers' widths"
    )
    options = parser.parse_args()
    if unknown := set(options.families) - set(NAMES):
        parser.error(f"unknown families: {', '.join(sorted(unknown))}")
    torch.backends.cudnn.allow_tf32 = False
    width = f"1/{options.narrow} of their" if options.narrow > 1 else "their"
    print(
        f"The networks have {width} published width, and random weights. Each round encodes "
        f"{options.images} images of {options.side}×{options.side} on {options.device}.",
        flush=True,
    )
    rows = []
    for name in options.families or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, folder, options))
        print(*rows[-1], sep="  ", flush=True)
    print_table(["family", "library, images/s", "shardtok, images/s", "ratio", "agreement"], rows)


if __name__ == "__main__":
    main()
