"""How many of float32's ids each precision keeps, on real photographs.

Without --model it fits a codebook to SigLIP's features on mirrored crops of the photographs, so
that no token which is compared has shaped its own code.
"""

from __future__ import annotations

import argparse
import io
import json
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, this folder would hide the package `pipeline`.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch.overrides import TorchFunctionMode

from benchmarks.baseline import Baseline
from benchmarks.timing import print_table
from pipeline.errors import ShardtokError
from pipeline.images.decode import decode_image
from pipeline.images.views import parse_views
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.hardware import PRECISIONS, choose_device, device_name, is_native
from pipeline.model.llada.engine import Engine, load_quantizer
from pipeline.model.llada.quantizer import UNSETTLED
from pipeline.model.patches import batches_within, cut_patches
from pipeline.model.source import ModelSource, locate_model
from pipeline.tools.demo.photographs import Photograph, load_photographs, write_shards
from pipeline.tools.demo.steps import TRUNK
from pipeline.tools.fit.fitting import fit_tokenizer

TARGET = 0.996
BATCH_TOKENS = 8192
Images = Sequence[np.ndarray]


class TensorCores(TorchFunctionMode):
    """For a CPU without half types: rounded inputs, sums in float32, a rounded result."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_product = func in (F.linear, F.scaled_dot_product_attention)
        if not is_product or args[1].is_mkldnn or args[0].dtype == torch.float32:
            return func(*args, **kwargs or {})
        widened = (each.float() if isinstance(each, torch.Tensor) else each for each in args)
        return func(*widened, **kwargs or {}).to(args[0].dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, help="default: scikit-image's photographs")
    parser.add_argument("--model", help="any tokenizer; default: one fitted to SigLIP")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--view", default="bucket:384")
    parser.add_argument("--codes", type=int, default=2048, help="of the fitted tokenizer")
    options = parser.parse_args()
    try:
        device, (view,) = choose_device(options.device), parse_views([options.view])
        files = [path.read_bytes() for path in options.images]
        decoded = [decode_image(data) for data in files or (p.data for p in load_photographs())]
        if not files:  # Three times the tokens, so that a tenth of a percent can be told.
            decoded += [
                image.rotate(angle, expand=True) for angle in (90, 180) for image in decoded
            ]
        emulates = not (is_native("fp16", device) and is_native("bf16", device))
        print("Tensor cores are emulated.\n" * emulates, end="")
        with tempfile.TemporaryDirectory() as scratch:
            source = locate_model(options.model or fit(Path(scratch), options.codes, options.view))
            images = [view.apply(image, source.config.patch_size)[0] for image in decoded]
            with TensorCores() if emulates else nullcontext():
                kept = measure(source, device, images)
    except (ShardtokError, OSError) as error:
        parser.error(str(error))
    print(f"fp16 keeps {kept:.2%} of float32's ids; the target is {TARGET:.1%}")
    sys.exit(kept < TARGET)


def fit(folder: Path, codes: int, view: str) -> str:
    crops = list(mirrored_crops(load_photographs()))
    write_shards(crops, folder / "shards")
    shards = [str(folder / "shards")]
    return fit_tokenizer(TRUNK, shards, codes, folder, view=view, samples=len(crops)).model


def mirrored_crops(photographs: Iterable[Photograph], each: int = 4) -> Iterator[Photograph]:
    chance = random.Random(0)
    for photograph in photographs:
        image = ImageOps.mirror(decode_image(photograph.data))
        for number in range(each):
            border = tuple(round(chance.uniform(0, 0.2) * side) for side in image.size * 2)
            file = io.BytesIO()
            ImageOps.crop(image, border).save(file, "BMP")
            yield Photograph(f"{photograph.key}{number}", "bmp", file.getvalue(), "")


def measure(source: ModelSource, device: torch.device, images: Images) -> float:
    """Prints the tables, and returns the share that fp16 keeps."""
    alone, batched, widened = {}, {}, {}
    for precision in PRECISIONS:
        engine = Engine(source, device=device, precision=precision)
        results = [engine.encode_pixels([image]) for image in images]
        alone[precision] = flat(result.ids[0] for result in results)
        batches = batches_within(images, source.config.patch_size, BATCH_TOKENS)
        batched[precision] = flat(i for batch in batches for i in engine.encode_pixels(batch).ids)
        widened[precision] = sum(result.widened for result in results)
        if precision == "fp32":
            shortlisted, unsettled = through_the_shortlist(source, engine, images)
        del engine
    truth = alone["fp32"]
    rows: list[tuple[object, ...]] = [
        (f"shardtok, {p}", agree(batched[p], truth), agree(batched[p], alone[p]), widened[p])
        for p in PRECISIONS
    ]
    for precision in ("fp32", "bf16") if find_spec("transformers") else ():
        ids = through_transformers(source, device, precision, images)
        rows.append((f"transformers, all in {precision}", agree(ids, truth), "", ""))
    print(f"{device_name(device)}, torch {torch.__version__}: {len(images)} images, ", end="")
    print(f"{len(truth):,} tokens, {len(set(truth)):,} of {source.config.num_embeddings:,} codes")
    print_table(["", "ids as in float32", "same ids alone and in a batch", "overflows"], rows)
    print(f"\nA GPU's fp16 shortlist gives {agree(shortlisted, truth)} of the float32 quantizer's")
    print(f"ids, and scores {unsettled:.2%} of tokens again in full.")
    return float((batched["fp16"] == truth).mean())


def through_the_shortlist(
    source: ModelSource, engine: Engine, images: Images
) -> tuple[np.ndarray, float]:
    with engine.running():
        quantizer = load_quantizer(open_checkpoint(source), engine.device, fp16_shortlist=True)
        cut = (cut_patches([image], source.config.patch_size) for image in images)
        features = torch.cat(
            [engine.encoder(engine.normalize(p.to(engine.device)), grids) for p, grids in cut]
        )
        proposed = quantizer.propose(features)
        unsettled = (proposed == UNSETTLED).float().mean().item()
        return quantizer.settle(proposed, features).cpu().numpy(), unsettled


def through_transformers(
    source: ModelSource, device: torch.device, precision: str, images: Images
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        for file, content in source.config.as_files().items():
            Path(folder, file).write_text(json.dumps(content))
        for file in source.weight_files:
            Path(folder, file).symlink_to(source.folder.fetch(file))
        baseline = Baseline(Path(folder), str(device), PRECISIONS[precision])
    return flat(baseline.encode([image])[0] for image in images)


def flat(ids: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([each.ravel() for each in ids])


def agree(a: np.ndarray, b: np.ndarray) -> str:
    return f"{(a == b).mean():.2%}"


if __name__ == "__main__":
    main()
