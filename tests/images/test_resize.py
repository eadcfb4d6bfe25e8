"""The vector resize equals Pillow's, and Pillow stands in where it cannot be compiled."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.images.arrays import ArrayImage, pixels_of
from pipeline.images.resize import resize, resize_in_use
from tests.support.pictures import in_two_passes, noise

ROOT = Path(__file__).parents[2]

lengths = st.integers(1, 70) | st.integers(1, 700)
sizes = st.tuples(lengths, lengths)
shares = st.tuples(*[st.floats(0, 1, exclude_max=True)] * 4)
WHOLE = (0, 0, 0, 0)


def expected(image, size, crop):
    left, top, width, height = crop
    return np.asarray(in_two_passes(image, size))[top : top + height, left : left + width]


def test_the_vector_resize_is_in_use():
    assert resize_in_use().startswith("vector")


@settings(max_examples=300)
@given(sizes, sizes, shares, st.booleans())
@example((9000, 3), (2, 50), WHOLE, False)
@example((2, 2), (5000, 3), WHOLE, True)
@example((50, 40), (50, 40), (0.5, 0.5, 0.1, 0.1), False)
@example((50, 40), (50, 21), WHOLE, False)
def test_any_part_of_any_scaling_equals_pillows(size, scaled, margins, extreme):
    # Black and white overshoot the most, and so try the clipping.
    image = Image.fromarray(noise(*size) // 128 * 255 if extreme else noise(*size))
    left, top = int(margins[0] * scaled[0]), int(margins[1] * scaled[1])
    width, height = scaled[0] - left, scaled[1] - top
    crop = left, top, width - int(margins[2] * width), height - int(margins[3] * height)
    assert np.array_equal(resize(image, scaled, crop), expected(image, scaled, crop))


@pytest.mark.parametrize("size", [(33, 45), (60, 50)])
@pytest.mark.parametrize(
    "turn", [np.flipud, np.fliplr, np.rot90, lambda pixels: pixels[1::2, ::3], np.asarray]
)
def test_an_array_is_read_by_its_strides(turn, size):
    pixels = turn(pixels_of(Image.fromarray(noise(60, 50))))
    crop = 0, 0, *size
    found = resize(ArrayImage(pixels), size, crop)
    assert np.array_equal(found, expected(Image.fromarray(pixels), size, crop))


@pytest.mark.parametrize("crop", [(-1, 0, 4, 4), (0, 0, 9, 8), (0, 5, 4, 4), (0, 0, 0, 4)])
def test_a_crop_outside_the_image_is_refused(crop):
    with pytest.raises(ValueError, match="does not lie within"):
        resize(Image.fromarray(noise()), (8, 8), crop)


def test_threads_do_not_disturb_one_another():
    images = [Image.fromarray(noise(300 + seed, 200, seed=seed)) for seed in range(32)]
    arguments = (97, 80), (3, 2, 90, 70)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda image: resize(image, *arguments), images))
    assert np.array_equal(found, [expected(image, *arguments) for image in images])


@pytest.mark.parametrize("has_llvmlite", [True, False])
def test_bare_source_needs_no_compiler_and_pillow_is_the_logged_fall_back(tmp_path, has_llvmlite):
    shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline")  # as `--working-dir` ships it
    image = Image.fromarray(noise(90, 400))
    image.save(tmp_path / "tall.png")
    script = f"""
import sys
if not {has_llvmlite}:
    sys.modules["llvmlite"] = None
from PIL import Image
from pipeline.images.resize import resize, resize_in_use
print(resize(Image.open("tall.png"), (20, 90), (1, 2, 16, 32), halvings=1).tobytes().hex())
print(resize_in_use())
"""
    env = {**os.environ, "PATH": "", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    pixels, name, *_ = done.stdout.split()
    halved = in_two_passes(image, (45, 200), Image.Resampling.BOX)
    assert bytes.fromhex(pixels) == expected(halved, (20, 90), (1, 2, 16, 32)).tobytes()
    assert name == ("vector" if has_llvmlite else "pillow")
    assert done.stderr.count("fast resize is not available") == (not has_llvmlite)


@pytest.mark.parametrize(
    ("triple", "cpu", "multiplication"),
    [("aarch64-linux-gnu", "neoverse-n1", "mla"), ("x86_64-linux-gnu", "haswell", "vpmulld")],
)
def test_it_compiles_to_vector_code_that_fuses_no_rounding(triple, cpu, multiplication):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    module = llvm.parse_assembly((ROOT / "pipeline/images/resize.ll").read_text())
    assembly = machine.emit_assembly(module)
    assert multiplication in assembly
    assert "fmadd" not in assembly and "fmsub" not in assembly
