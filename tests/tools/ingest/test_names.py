import pytest

from pipeline.tools.ingest.columns import CaptionError
from pipeline.tools.ingest.names import match_names, match_names_below

IMAGES = ["train/1.jpg", "val/1.jpg", "val/cafe\u0301.JPG", "val/x.y.png"]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("val/1.jpg", "val/1.jpg"),
        ("./val//1.jpg", "val/1.jpg"),
        ("val\\1.jpg", "val/1.jpg"),
        ("Café.jpg", "val/cafe\u0301.JPG"),
        ("x.y", "val/x.y.png"),
        ("/data/photos/train/1.jpg", "train/1.jpg"),
        ("../photos/train/1.jpg", "train/1.jpg"),
        ("C:\\Users\\me\\val\\1.jpg", "val/1.jpg"),
        ("s3://bucket/val/1.jpg", "val/1.jpg"),
        ("test/1.jpg", None),
        ("x.y.jpg", None),
    ],
)
def test_a_name_finds_its_file_and_no_other(name, image):
    assert match_names([name], IMAGES, "/data/photos").get(name) == image


def test_names_start_from_the_caption_files_own_folder():
    assert match_names(["1.jpg"], IMAGES, "/data", "val") == {"1.jpg": "val/1.jpg"}


def test_a_caption_file_does_not_reach_into_a_sibling_folder_for_a_missing_image():
    assert match_names(["1.jpg", "x.y.png"], IMAGES, "/data", "train") == {"1.jpg": "train/1.jpg"}


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        *((name, True) for name in ("1.jpg", "val/1.jpg", "../val/1.jpg", "/old/val/1.jpg")),
        *((name, False) for name in ("train/1.jpg", "../train/1.jpg", "../1.jpg")),
        ("/data/train/1.jpg", False),
    ],
)
def test_a_metadata_file_means_only_images_below_its_folder(name, is_own):
    own, found = match_names_below([name], IMAGES, "/data", "val")
    assert (own, found) == (IMAGES[1:], {name: "val/1.jpg"} if is_own else {})


def test_the_exact_spelling_wins():
    assert match_names(["A.jpg"], ["A.jpg", "a.jpg"], "/data") == {"A.jpg": "A.jpg"}


def test_a_zips_wrapping_folder_need_not_be_named():
    found = match_names(["/old/a/1.jpg"], ["top/a/1.jpg", "top/b/1.jpg"], "/new.zip")
    assert found == {"/old/a/1.jpg": "top/a/1.jpg"}


@pytest.mark.parametrize("prefix", ["", "/data/", "/elsewhere/"])
def test_captions_of_another_split_are_not_given_to_its_namesakes(prefix):
    names = [prefix + name for name in ("train/1.jpg", "train/2.jpg", "val/1.jpg")]
    assert match_names(names, ["1.jpg", "2.jpg"], "/data/val") == {names[2]: "1.jpg"}


def test_a_name_that_fits_two_files_is_an_error():
    with pytest.raises(CaptionError, match=r"could mean train/1\.jpg or val/1\.jpg"):
        match_names(["1.jpg"], IMAGES, "/data")


def test_two_names_that_fit_one_file_equally_are_an_error():
    with pytest.raises(CaptionError, match="either could mean"):
        match_names(["train/1.jpg", "val/1.jpg"], ["1.jpg"], "/data/photos")
