"""On a small corpus, plan's counts are those of the run that follows."""

from pathlib import Path

import pytest

import pipeline
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, write_tar
from tests.support.operating import job_for, snapshot, tokenize


def odd_shards(sample):
    is_odd = int(sample["__shard__"][:5]) % 2 and sample["jpg"].endswith(b"\xff\xd9")
    return "odd" if is_odd else None


def planned_and_done(job):
    """Returns the estimate, at one token a second."""
    before = snapshot(Path(job.output).parent)
    forecast = pipeline.plan(job, tokens_per_second=1)
    assert snapshot(Path(job.output).parent) == before
    done, estimate = pipeline.run(job), forecast.estimate
    assert estimate["reused"] == done.this_run.get("reused", 0)
    if len(forecast.todo) == done.shards["total"]:
        fates = {fate: estimate.get(fate, estimate["samples"]) for fate in done.samples}
        assert (fates, estimate["tokens"]) == (done.samples, done.tokens)
    return estimate


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"where": "txt == 'caption 0010002' or key == '0020001'"}, 2),
        ({"where": "width > 0 and tokens > 0 and shard != '00000.tar'"}, 18),
        ({"keep": ["0010002", "00003.tar:0030001", "00003.tar:0000001"]}, 2),
        ({"omit": ["caption 0010002"], "by": "txt"}, 23),
        ({"filter": f"{__name__}:odd_shards"}, 12),
    ],
)
def test_a_selection_is_foretold(corpus, tiny_model, tmp_path, options, written):
    for option in options.keys() & {"keep", "omit"}:
        (tmp_path / "list.txt").write_text("\n".join(options[option]))
        options = {**options, option: tmp_path / "list.txt"}
    estimate = planned_and_done(job_for(corpus, tiny_model, **options))
    assert (estimate["samples"], estimate["filtered"]) == (written, 24 - written)


def test_only_the_new_images_of_a_changed_shard_cost_hours(corpus, tiny_model):
    tokenize(corpus, tiny_model, view="square:64")
    members = {"0010000.txt": b"new" * 9000, "0010001.jpg": image_bytes(99)}
    write_tar(corpus / "00001.tar", read_tar(corpus / "00001.tar") | members)
    flags = "--input", corpus, "--model", tiny_model, "--view=square:64"
    assert "5 images" in shardtok_here("plan", *flags, "--output", corpus.parent / "tokens").stdout
    estimate = planned_and_done(job_for(corpus, tiny_model, view="square:64"))
    assert (estimate["reused"], estimate["tokens"]) == (5, 6 * 16)
    assert estimate["gpu_hours"] == pytest.approx(16 / 3600)


def test_a_second_view_costs_only_itself_and_keeps_a_removal(corpus, tiny_model, tmp_path):
    first = tokenize(corpus, tiny_model, view="square:64")
    (tmp_path / "list.txt").write_text("0020001")
    assert shardtok_here("remove", first, "--list", tmp_path / "list.txt").returncode == 0
    views = ["a=square:64", "b=square:32"]
    job = job_for(corpus, tiny_model, output=tmp_path / "two", view=views, reuse=first)
    estimate = planned_and_done(job)
    assert (estimate["reused"], estimate["removed"]) == (23, 1)
    assert estimate["gpu_hours"] == pytest.approx(23 * 4 / 3600)


def test_a_shard_without_a_table_is_reused_while_its_input_is_the_same(corpus, tiny_model):
    output = tokenize(corpus, tiny_model)
    for number in range(3):
        (output / f"0000{number}.parquet").unlink()
    (corpus / "00001.tar").touch()
    write_tar(corpus / "00002.tar", read_tar(corpus / "00002.tar") | {"new.jpg": image_bytes()})
    assert planned_and_done(job_for(corpus, tiny_model, add_tables=True))["reused"] == 12
