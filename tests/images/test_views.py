import csv
import hashlib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from pipeline.errors import SampleError, UsageError
from pipeline.images.views import Geometry, buckets, native_target, parse_views
from tests.support.pictures import in_two_passes, noise

sizes = st.tuples(st.integers(1, 6000), st.integers(1, 6000))
sides = st.sampled_from([128, 256, 448, 512, 800, 1024])


def view(spec):
    return parse_views([spec])[0]


def golden_rows(path):
    with path.open() as file:
        return [tuple(map(int, row)) for row in list(csv.reader(file, delimiter="\t"))[1:]]


def test_native_sizes_equal_the_references(shared):
    rows = golden_rows(shared / "golden/native_sizes.tsv")
    assert rows
    for width, height, side, *expected in rows:
        found = view(f"native:{side}").geometry((width, height), 16)
        target = native_target((width, height), side, 32)
        assert [*target, *found.scaled_size, *found.processed_size] == expected


@pytest.mark.parametrize("rule", ["bucket", "crop"])
def test_bucket_sizes_equal_the_references(shared, rule):
    rows = golden_rows(shared / "golden/bucket_sizes.tsv")
    assert rows
    for width, height, side, *expected in rows:
        assert [*view(f"{rule}:{side}").geometry((width, height), 16).processed_size] == expected


@pytest.mark.parametrize(
    ("spec", "size", "scaled", "crop", "processed"),
    [
        ("native:448", (800, 800), (416, 416), (0, 0), (416, 416)),
        ("native", (1920, 1080), (1056, 594), (0, 9), (1056, 576)),
        ("native", (1, 1), (128, 128), (0, 0), (128, 128)),
        ("bucket", (640, 480), (597, 448), (10, 0), (576, 448)),
        ("crop", (640, 480), (640, 480), (32, 16), (576, 448)),
        ("square", (300, 600), (256, 512), (0, 128), (256, 256)),
        ("exact", (48, 16), (48, 16), (0, 0), (48, 16)),
    ],
)
def test_each_rule_gives_its_geometry(spec, size, scaled, crop, processed):
    assert view(spec).geometry(size, 16) == Geometry(size, scaled, crop, processed)


def test_the_staircase_has_all_its_buckets():
    assert (len(buckets(512, 32)), len(buckets(256, 32))) == (49, 25)


@given(sizes, sides, st.sampled_from(["native", "bucket", "square"]), st.sampled_from([14, 16]))
def test_a_scaling_view_centres_whole_patches_in_an_undistorted_image(size, side, rule, patch):
    found = view(f"{rule}:{side}").geometry(size, patch)
    for want, have, start in zip(found.processed_size, found.scaled_size, found.crop, strict=True):
        assert want > 0 and want % patch == 0
        assert start >= 0 and have - want - 2 * start in (0, 1)
    (width, height), (scaled_width, scaled_height) = size, found.scaled_size
    assert abs(scaled_width * height - scaled_height * width) <= (width + height) / 2


@given(sizes, sides)
def test_a_bucket_keeps_to_its_area_and_its_aspect(size, side):
    width, height = view(f"bucket:{side}").geometry(size, 16).processed_size
    assert width * height <= side * side
    assert max(width, height) <= 4 * min(width, height)


@given(st.integers(8, 200), st.integers(8, 200), st.sampled_from(["native", "bucket", "square"]))
def test_pixels_are_the_whole_image_scaled_by_bicubic_and_then_cropped(width, height, rule):
    image = Image.fromarray(noise(width, height))
    pixels, found = view(f"{rule}:128").apply(image, 16)
    (left, top), (across, down) = found.crop, found.processed_size
    scaled = np.asarray(in_two_passes(image, found.scaled_size))
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, scaled[top : top + down, left : left + across])


@pytest.mark.parametrize(
    ("spec", "size", "digest"),
    [
        # From one call of Pillow 12.0's resize. Pillow 13 differs on the first four, and 12.2 on
        # the fourth.
        ("native:800", (1080, 2400), "9bccc043dd83a15c"),
        ("bucket:512", (1080, 2400), "d443e2a6aeb5b225"),
        ("square:256", (300, 900), "220decb3247f9626"),
        ("square:32", (33, 4000), "c4d98a7289924b94"),
        ("native:800", (1920, 1080), "575e8c338072da1e"),
        ("bucket:512", (1024, 768), "f591baec01ccdf51"),
        ("bucket:256", (50, 120), "189e13af6b7bb87b"),
    ],
)
def test_pixels_do_not_depend_on_pillows_version(spec, size, digest):
    data = hashlib.shake_128(b"shardtok").digest(3 * size[0] * size[1])
    pixels, _ = view(spec).apply(Image.frombytes("RGB", size, data), 16)
    assert hashlib.sha256(pixels.tobytes()).hexdigest()[:16] == digest


def test_crop_never_scales_and_pads_with_black_at_the_right_and_bottom():
    source = noise(100, 90)
    pixels, _ = view("crop:128").apply(Image.fromarray(source), 16)
    assert np.array_equal(pixels, np.pad(source, [(0, 38), (0, 28), (0, 0)]))


@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from([32, 64]))
@example(64, 129, 32)
@example(63, 129, 32)
def test_adm_halves_with_a_box_then_scales_and_crops(width, height, side):
    original = image = Image.fromarray(noise(width, height))
    while min(image.size) >= 2 * side:
        image = in_two_passes(image, (image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = side / min(image.size)
    image = in_two_passes(image, (round(image.width * scale), round(image.height * scale)))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    pixels, found = view(f"adm:{side}").apply(original, 16)
    assert np.array_equal(pixels, image.crop((left, top, left + side, top + side)))
    assert found == Geometry(original.size, image.size, (left, top), (side, side))


@pytest.mark.parametrize("spec", ["adm:32", "native", "crop:128", "exact"])
def test_flip_mirrors_the_views_result(spec):
    image = Image.fromarray(noise(112, 80))
    (plain, geometry), (flipped, same) = (
        view(spec + end).apply(image, 16) for end in ("", "+flip")
    )
    assert np.array_equal(flipped, plain[:, ::-1])
    assert flipped.flags.c_contiguous and same == geometry


def test_exact_refuses_a_side_that_is_no_multiple_of_the_patch():
    with pytest.raises(SampleError, match="multiples of 16, but the image is 48×20"):
        view("exact").geometry((48, 20), 16)


def test_views_have_one_spelling():
    assert [str(each) for each in parse_views([" lo = Square ", "hi=bucket:0512", "x=exact"])] == [
        "lo=square:256",
        "hi=bucket:512",
        "x=exact",
    ]
    assert [str(view(spec)) for spec in ("m=ADM +flip", "exact+Flip")] == [
        "m=adm:256+flip",
        "exact+flip",
    ]


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([], "No view"),
        (["natvie:800"], "unknown rule"),
        (["square:100"], "multiple of 32"),
        (["adm:256+flop"], "unknown ending"),
        (["adm+flip+flip"], "unknown ending"),
        (["native:0"], "bad side"),
        (["native:"], "bad side"),
        (["bucket:999999968"], "bad side"),
        (["exact:256"], "never scales"),
        (["../a=native"], "name"),
        (["a.b=native"], "name"),
        (["native", "hi=square"], "name of their own"),
        (["hi=native", "HI=square"], "name of their own"),
    ],
)
def test_a_bad_view_is_refused_with_its_cause(specs, cause):
    with pytest.raises(UsageError, match=cause):
        parse_views(specs)
