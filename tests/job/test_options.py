"""A job is checked when it is made."""

import pickle
from pathlib import Path

import pytest

from pipeline.errors import UsageError
from pipeline.job.options import Job


def job(**options):
    return Job(**{"input": "in", "output": "out", **options})


def test_the_defaults_are_the_documented_ones():
    expected = {
        "model": "inclusionAI/LLaDA2.0-Uni",
        "view": ("native:800",),
        "precision": "auto",
        "retries": 3,
        "max_skipped": 0.5,
        "stall_timeout": 600,
        "executor": "ray",
        "max_member_mb": 256,
        "max_megapixels": 180,
        "aspect_limit": 200,
        "allow_truncated": False,
    }
    assert job().model_dump(include=set(expected)) == expected


def test_paths_and_the_text_of_flags_are_converted():
    made = job(input=[Path("a"), "b,c"], output=Path("out"), limit="5", drop=["json, txt", "cls"])
    assert (made.input, made.output, made.limit) == (("a", "b,c"), "out", 5)
    assert made.drop == ("json", "txt", "cls")


@pytest.mark.parametrize(
    ("workers", "pool"), [(None, None), (4, (4, 4)), ("2:8", (2, 8)), ("0:8", (1, 8))]
)
def test_workers_are_a_number_or_a_range(workers, pool):
    assert job(workers=workers).pool_size == pool


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"veiw": "native"}, "Did you mean 'view'"),
        ({"input": []}, "--input"),
        ({"input": {"a": "b"}}, "--input"),
        ({"workers": 0}, "N or MIN:MAX"),
        ({"workers": "8:2"}, "N or MIN:MAX"),
        ({"workers": "1-8"}, "N or MIN:MAX"),
        ({"limit": 0}, "--limit is 0"),
        ({"limit": 1.5}, "--limit is 1.5"),
        ({"retries": -1}, "--retries is -1"),
        ({"max_skipped": 50}, "--max-skipped is 50"),
        ({"max_skipped": "nan"}, "--max-skipped"),
        ({"max_aspect": 0.5}, "--max-aspect is 0.5"),
        ({"precision": "int8"}, "'fp32', 'fp16' or 'bf16'"),
        ({"view": "stretch:512"}, "unknown rule"),
        ({"view": ["native", "bucket"]}, "a name of their own"),
        ({"min_clip_score": 0}, "needs a model"),
        ({"clip": "m", "clip_template": "a photo"}, "where the label goes"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        job(**options)


def test_secrets_reach_the_workers_but_no_log_or_record():
    made = job(storage_options={"input": {"secret": "hunter2"}})
    assert pickle.loads(pickle.dumps(made)).storage_options == made.storage_options
    assert "hunter2" not in f"{made} {made!r} {made.model_dump()}"
