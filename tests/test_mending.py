"""`fixtures/misread/output` was written by release 0.1.0 under Pillow 13. Never write it again."""

import shutil
from pathlib import Path

import pipeline
from tests.support.corpus import read_tar

FIXTURES = Path(__file__).parent / "fixtures"


def test_add_tables_turns_the_releases_misreads_into_a_fresh_runs_samples(tmp_path):
    stored = shutil.copytree(FIXTURES / "misread", tmp_path / "stored")

    def run(output, **options):
        recipe = {"model": FIXTURES / "format-1/model", "view": "square:64", **options}
        job = pipeline.Job(input=stored / "input", output=output, executor="inline", **recipe)
        return pipeline.run(job).as_json()["run"], read_tar(output / "a.tar")

    _, fresh = run(tmp_path / "fresh")
    _, old = run(stored / "output", input_moved=True)
    assert old == read_tar(FIXTURES / "misread/output/a.tar")
    assert "cut.tokens.npy" in old.keys() - fresh.keys()
    assert old["cropped.tokens.npy"] != fresh["cropped.tokens.npy"]

    work, mended = run(stored / "output", add_tables=True)
    assert mended == fresh
    # The cropped and the tall image are encoded, and so is the one that lacks only its end marker.
    assert (work["images"], work["reused"]) == (3, 1)
