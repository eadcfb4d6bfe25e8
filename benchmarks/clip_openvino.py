"""The CLIP stage's speed on a CPU: OpenVINO beside PyTorch, in each type, in one run.

A pair is one image and one caption through their towers. Decoding and scaling are not timed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch

from benchmarks.clip_inputs import EXPORTS_HELP, SIGLIP, exported, photographs
from benchmarks.timing import print_table, rates_side_by_side
from pipeline.clip.loading import load_clip
from pipeline.clip.model import ClipModel, embed_preprocessed
from pipeline.clip.openvino.model import OpenVinoClip
from pipeline.execution.loopback import stay_on_loopback
from pipeline.model.hardware import device_name, is_native

CPU = torch.device("cpu")
EXACT = "PyTorch", "fp32", "fp32"
Contender = tuple[str, str, str]
"""Back end, weights, precision."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--exports", type=Path, help=EXPORTS_HELP)
    options = parser.parse_args()
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.exports or Path(scratch)
        exports = {name: exported(options.model, name, folder) for name in ("fp32", "int8")}
        compare(contenders(options.model, exports), options.rounds)
        print()
        for weights, export in exports.items():
            size = sum(path.stat().st_size for path in export.iterdir())
            print(f"The {weights} export takes {size / 1e6:,.0f} MB.")


def contenders(model: str, exports: dict[str, Path]) -> dict[Contender, ClipModel]:
    models = {EXACT: load_clip(model, device="cpu")}
    openvino = [("fp32", "fp32"), ("int8", "auto")]
    if is_native("bf16", CPU):
        models["PyTorch", "fp32", "bf16"] = load_clip(model, device="cpu", precision="bf16")
        models["PyTorch", "bf16", "bf16"] = wholly_bf16(load_clip(model, device="cpu"))
        openvino += [("fp32", "bf16"), ("int8", "bf16")]
    threads = torch.get_num_threads()
    for weights, precision in sorted(openvino):
        models["OpenVINO", weights, precision] = OpenVinoClip.load(
            exports[weights], precision=precision, threads=threads
        )
    return models


def wholly_bf16(model: ClipModel) -> ClipModel:
    """PyTorch at its fastest. The stage does not offer it, since norms and sums lose digits too."""
    towers: Any = model.towers
    towers.image.bfloat16()
    towers.text.bfloat16()
    towers.image.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


def compare(models: dict[Contender, ClipModel], rounds: int) -> None:
    images, captions = zip(*photographs(), strict=True)
    pixels = [models[EXACT].preprocess(image) for image in images]
    embeddings: dict[Contender, tuple[np.ndarray, np.ndarray]] = {}

    def embed(name: Contender) -> int:
        model = models[name]
        embeddings[name] = embed_preprocessed(model, pixels), model.embed_texts(captions)
        return len(pixels)

    rates = rates_side_by_side({name: partial(embed, name) for name in models}, rounds)
    best = max((name for name in rates if name[0] == "PyTorch"), key=lambda n: rates[n].median)
    print(
        f"{device_name(CPU)}, {torch.get_num_threads()} threads, batches of {len(pixels)}; "
        f"median (lowest–highest) of {rounds} rounds"
    )
    print_table(
        [
            *("back end", "weights", "precision", "pairs/s", "× PyTorch's best"),
            *("lowest cosine", "largest score error"),
        ],
        (
            [
                *name,
                f"{rate:.1f}",
                f"{rate / rates[best]:.2f}",
                *errors(embeddings[name], embeddings[EXACT]),
            ]
            for name, rate in rates.items()
        ),
    )


def errors(got: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> tuple[str, str]:
    """Against PyTorch in fp32: over every embedding, and over every image with every caption."""
    cosine = (np.concatenate(got) * np.concatenate(exact)).sum(axis=1).min()
    score = np.abs(got[0] @ got[1].T - exact[0] @ exact[1].T).max()
    return f"{cosine:.5f}", f"{score:.0e}"


if __name__ == "__main__":
    main()
