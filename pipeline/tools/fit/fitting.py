"""Fits a codebook to a trunk's features on a corpus, and writes the two as one checkpoint."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from pipeline.errors import SampleError, ShardError, StorageError, UsageError
from pipeline.images.decode import decode_image, image_fields
from pipeline.images.views import View, parse_views
from pipeline.job.tools import FitOptions
from pipeline.model.checkpoint import save_checkpoint
from pipeline.model.config import QUANTIZER_PREFIX
from pipeline.model.hardware import choose_device, default_token_budget
from pipeline.model.llada.encoder import Encoder
from pipeline.model.patches import Normalizer, batches_within, cut_patches
from pipeline.model.source import SUBFOLDER
from pipeline.shards.discover import find_inputs
from pipeline.shards.formats import read_samples
from pipeline.shards.sample import InputFile, ReadOptions
from pipeline.shards.sampling import take_from_shards
from pipeline.storage import Entry, Storage, is_local, normalize, redact
from pipeline.tools import ShowProgress
from pipeline.tools.fit import NOT_LLADA, NOTE_FILE
from pipeline.tools.fit.kmeans import nearest, spherical_kmeans
from pipeline.tools.fit.trunk import Trunk, load_trunk

log = logging.getLogger(__name__)

_TOKENS_FOR_A_CODE = 32
_FEWEST_IMAGES = 32
_ROUNDS = 20


@dataclass(frozen=True)
class Fitted:
    model: str
    trunk: str
    codes: int
    codes_used: int  # By the sample.
    images: int
    tokens: int
    mean_cosine: float  # Between a token of the sample and its code.


def fit_tokenizer(
    trunk: str | Trunk,
    input: Sequence[str],
    codes: int,
    to: str | os.PathLike[str],
    *,
    progress: ShowProgress = lambda done, total, note: None,
    **flags: Any,
) -> Fitted:
    """`flags` are the other `FitOptions`."""
    name = trunk if isinstance(trunk, str) else trunk.name
    options = FitOptions(trunk=name, input=input, codes=codes, to=to, **flags)
    (view,) = parse_views([options.view])
    shards = find_inputs(options.input, Storage()).files
    target = _check_target(options.to, options.overwrite)
    loaded = load_trunk(trunk) if isinstance(trunk, str) else trunk
    codes, samples, seed = options.codes, options.samples, options.seed
    patch = loaded.config.patch_size
    if samples is None:
        tokens_in_one = max(1, (view.side or 256) // patch) ** 2
        samples = max(_FEWEST_IMAGES, math.ceil(codes * _TOKENS_FOR_A_CODE / tokens_in_one))

    def on_images(done: int) -> None:
        progress(done, samples, f"encoded {done:,} of at most {samples:,} images")

    def on_round(done: int) -> None:
        progress(done, _ROUNDS, f"k-means round {done} of at most {_ROUNDS}")

    pixels = take_from_shards(shards, samples, partial(_images_of, view, patch), seed)
    points, images = _embed(loaded, pixels, on_images)
    if len(points) < codes:
        raise UsageError(
            f"The sample has {images:,} readable images with {len(points):,} tokens, too few for "
            f"{codes:,} codes. Lower --codes, or raise --samples, the --view's side or the input."
        )
    codebook = spherical_kmeans(points, codes, _ROUNDS, seed, on_round)
    cosines, owners = nearest(points, codebook)
    try:
        _write(target, loaded, codebook)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write {target}: {error}. Choose another --to.") from error
    used, mean_cosine = len(owners.unique()), round(cosines.mean().item(), 4)
    return Fitted(str(target), loaded.name, codes, used, images, len(points), mean_cosine)


def _check_target(to: str | os.PathLike[str], overwrite: bool) -> Path:
    url = normalize(to)
    if not is_local(url):
        raise UsageError(f"--to {redact(url)} is not on disk. Fit to a folder, and copy it there.")
    target = Path(url)
    if any((target / SUBFOLDER).glob("*")) and not overwrite:
        raise UsageError(
            f"{target} already holds a tokenizer, which its token ids depend on. "
            "Choose another --to, or pass --overwrite."
        )
    existing = next(folder for folder in (target, *target.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{existing} is not a folder that you can write to. Choose another --to.")
    return target


def _images_of(view: View, patch_size: int, shard: Entry) -> Iterator[np.ndarray]:
    try:
        with InputFile.open(Storage(), shard) as file:
            for sample in read_samples(file, ReadOptions()):
                for field in () if sample.problem else image_fields(sample.fields):
                    try:
                        yield view.apply(decode_image(sample.fields[field]), patch_size)[0]
                    except SampleError as error:
                        log.warning("Skipped %s.%s: %s", sample.key, field, error)
    except ShardError as error:
        log.warning("Skipped the rest of %s: %s", redact(shard.url), error)


@torch.no_grad()
def _embed(
    trunk: Trunk, images: Iterable[np.ndarray], on_images: Callable[[int], None]
) -> tuple[Tensor, int]:
    """The unit features of every patch, and the number of images."""
    config, device = trunk.config, choose_device(None)
    encoder = Encoder(
        config, lambda key, dtype: trunk.tensors[key].to(device, dtype), device, torch.float32
    )
    normalizer = Normalizer(config.normalization, device)
    features, done = [torch.empty(0, config.hidden_size, device=device)], 0
    budget = default_token_budget(device, config.hidden_size)
    for batch in batches_within(images, config.patch_size, budget):
        patches, grids = cut_patches(batch, config.patch_size)
        features.append(F.normalize(encoder(normalizer(patches.to(device)), grids), dim=1))
        done += len(batch)
        on_images(done)
    return torch.cat(features), done


def _write(target: Path, trunk: Trunk, codebook: Tensor) -> None:
    codes, hidden = codebook.shape
    tensors = trunk.tensors | {f"{QUANTIZER_PREFIX}quantize.embedding.weight": codebook}
    for layer in "quant_conv", "post_quant_conv":
        tensors[f"{QUANTIZER_PREFIX}{layer}.weight"] = torch.eye(hidden)[:, :, None, None]
        tensors[f"{QUANTIZER_PREFIX}{layer}.bias"] = torch.zeros(hidden)
    save_checkpoint(target, replace(trunk.config, num_embeddings=codes, embed_dim=hidden), tensors)
    note = f"A tokenizer that `shardtok fit` made from {trunk.name}.\n{NOT_LLADA}\n"
    (target / SUBFOLDER / NOTE_FILE).write_text(note, "utf-8", "backslashreplace")
