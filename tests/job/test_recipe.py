import pytest

from pipeline.errors import UsageError
from pipeline.job.derive import PackOptions
from pipeline.job.options import Job
from pipeline.job.recipe import check_recipe, recipe_of
from pipeline.job.tools import EncodeOptions

MODEL = {"weights": "a" * 64, "model_config": {"depth": 1}}


def recipe(resolved=MODEL, **options):
    return recipe_of(Job(input="in", output="out", **options), resolved)


def test_the_recipe_has_the_released_keys_in_their_order():
    expected = {
        **MODEL,
        "views": ["a=crop:64", "b=exact"],
        "images": ["jpg", "png"],
        "drop": ["json"],
        "keep_images": True,
        "min_side": 8,
        "max_aspect": 2.0,
        "clip": "c" * 64,
        "min_clip_score": 0.0,
        "clip_labels": ["dog", "cat"],
        "clip_template": "a photo of {}",
        "clip_embeddings": True,
    }
    found = recipe(
        {"clip": "c" * 64, **MODEL},
        view=["b=exact", "a=crop:64"],
        images="PNG,jpg,png",
        drop="json",
        keep_images=True,
        min_side=8,
        max_aspect=2,
        min_clip_score=0,
        clip="a/model",
        clip_labels="dog,cat",
        clip_embeddings=True,
    )
    assert list(found.items()) == list(expected.items())


def test_options_that_are_unset_or_decide_nothing_are_left_out():
    found = recipe(precision="fp16", workers=8, max_skipped=0.1, clip_template="unused {}")
    assert found == {**MODEL, "views": ["native:800"]}


@pytest.mark.parametrize(
    ("stored", "remedy"),
    [
        ({"view": "crop:64", "keep_images": True}, "pass --view crop:64 and pass --keep-images"),
        ({"resolved": {**MODEL, "model_config": {"depth": 2}}}, "pass the same --model as before"),
        ({"resolved": {**MODEL, "later": 1}}, "use the options and the release that wrote it"),
    ],
)
def test_a_refusal_names_the_flags_that_give_the_stored_recipe(stored, remedy):
    with pytest.raises(UsageError, match=f"or {remedy}\\.$"):
        check_recipe("out", recipe(**stored), recipe(), Job)


def test_a_packs_refusal_names_its_own_flags_ready_for_a_shell():
    with pytest.raises(UsageError, match=r"pass --length 64 and pass --layout '\{image\} x'"):
        check_recipe("out", {"length": 64, "layout": "{image} x"}, {"length": 8}, PackOptions)


@pytest.mark.parametrize("key", ["max_member_mb", "max_megapixels", "aspect_limit"])
def test_encode_has_the_bounds_of_run(key):
    with pytest.raises(UsageError, match="is 0, but should be greater"):
        EncodeOptions(**{key: 0})
