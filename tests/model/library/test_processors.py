"""Each family's default view and normalisation, against its own image processor."""

import io

import numpy as np
import pytest
import transformers
from PIL import Image

from pipeline.errors import UsageError
from pipeline.images.views import parse_views
from pipeline.model.families import locate_encoder
from tests.support.corpus import image_bytes

SIZES = [(640, 427), (97, 301), (64, 64), (250, 251), (1001, 333), (40, 23)]
PROCESSORS = {
    "emu3": ("Emu3ImageProcessor", {"min_pixels": 64**2, "max_pixels": 200**2}),
    "emu3.5": (
        "Apertus1p5ImageProcessor",
        {"size": {"min_pixels": 64**2, "max_pixels": 200**2}, "spatial_factor": 8},
    ),
    "chameleon": ("ChameleonImageProcessorPil", {}),
}


def pictures():
    return [Image.open(io.BytesIO(image_bytes(0, size, "PNG"))) for size in SIZES]


def sized(spec, picture):
    return parse_views([spec.default_view])[0].apply(picture, spec.patch_size)[0]


@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_those_of_the_checkpoints_processor(family, tmp_path, name):
    class_name, settings = PROCESSORS[name]
    processor = getattr(transformers, class_name)(**settings)
    processor.save_pretrained(tmp_path)
    family(name).model.save_pretrained(tmp_path)
    spec = locate_encoder(str(tmp_path))
    rule, levels = spec.normalization, 2 if name == "emu3.5" else 0  # It has only torchvision's.
    for picture in pictures():
        theirs = processor(picture, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
        restored = (theirs * rule.image_std + rule.image_mean) / rule.rescale_factor
        assert np.abs(sized(spec, picture) - restored).max() < levels + 0.01


def test_glm_images_pixels_are_those_of_its_processor(family):
    folder = family("glm-image").folder
    processor = transformers.GlmImageImageProcessorPil.from_pretrained(folder / "processor")
    spec = locate_encoder(str(folder / "vision_language_encoder"))
    for picture in pictures():
        inputs = processor(picture, return_tensors="np", do_rescale=False, do_normalize=False)
        _, rows, columns = inputs["image_grid_thw"][0]
        patches = inputs["pixel_values"].reshape(rows, columns, 3, 16, 16)
        theirs = patches.transpose(0, 3, 1, 4, 2).reshape(16 * rows, 16 * columns, 3)
        ours = sized(spec, picture)
        # Pillow chooses the order of its two passes by the shape, and the job's order is fixed.
        height, width, _ = ours.shape
        down_first = picture.resize((picture.width, height)).resize((width, height))
        is_reordered = picture.size == (97, 301) and np.array_equal(down_first, theirs)
        assert np.abs(ours - theirs).max() <= (2 if is_reordered else 0)


@pytest.mark.parametrize("view", ["area:512", "area:9-8", "glm:0-8", "glm:1-9999"])
def test_a_bad_range_of_sides_is_refused(view):
    with pytest.raises(UsageError, match="has a bad range"):
        parse_views([view])
