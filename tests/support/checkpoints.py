"""Generated checkpoints, changed to order, and images for them. Needs no more than the model."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from pipeline.model.llada.engine import Engine
from pipeline.model.source import locate_model

MIXED_GRIDS = [(3, 5), (1, 1), (4, 4), (2, 8), (12, 9), (1, 7), (3, 5)]
FIXTURES = Path(__file__).parents[1] / "fixtures"
REFERENCE_MODEL = FIXTURES / "format-1" / "model"


def reference_case():
    """Images, and the ids that `transformers` gives for them with REFERENCE_MODEL in float32."""
    images = [
        (np.arange(rows * columns * 768) ** 2 // 97 % 251)
        .astype(np.uint8)
        .reshape(16 * rows, -1, 3)
        for rows, columns in [(3, 5), (1, 1), (9, 4)]
    ]
    return images, json.loads((FIXTURES / "reference_ids.json").read_text())


def noise_images(grids=MIXED_GRIDS, seed=0, patch=16):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 256, (r * patch, c * patch, 3), np.uint8) for r, c in grids]


def engine_for(folder, device="cpu", **options):
    return Engine(locate_model(folder), device=device, **options)


def flat(ids):
    return np.concatenate([each.ravel() for each in ids])


def weights_path(folder):
    return folder / "image_tokenizer" / "image_tokenizer.safetensors"


@contextmanager
def edited_tensors(folder):
    tensors = {key: value.clone() for key, value in load_file(weights_path(folder)).items()}
    yield tensors
    save_file(tensors, weights_path(folder))


@contextmanager
def edited_json(folder, file="config.json"):
    path = folder / "image_tokenizer" / file
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def overflow_on_white(folder):
    """A white patch gets one outstanding feature, which fc1 raises past fp16's 65,504."""
    with edited_tensors(folder) as tensors:
        tensors["model.visual.patch_embed.proj.weight"][0] = 0.03
        tensors["model.visual.blocks.0.norm2.weight"][0] = 1
        tensors["model.visual.blocks.0.mlp.fc1.weight"][0, 0] = 13000
        tensors["model.visual.blocks.0.mlp.fc2.weight"][:, 0] = 0
    return np.full((32, 48, 3), 255, np.uint8)


@contextmanager
def torch_setting(settings, name, value):
    """`monkeypatch` cannot undo these, since they are not real attributes."""
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
