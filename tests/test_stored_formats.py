"""`fixtures/format-1` was written by the first release. Every later one must open it as it is.

Of the four inputs of `output`, two are done, one failed and one is pending. `packed`, `llada-pt`
and `megatron` were made from it, and `ingested` from `images`. Never write any of them again.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import pipeline
from tests.support.commands import shardtok, shardtok_here
from tests.support.corpus import read_tar, shard_bytes

FIXTURE = Path(__file__).parent / "fixtures/format-1"
DERIVED = {
    "packed": "pack output --length 64 --text-tokenizer text-tokenizer",
    "llada-pt": "export output --format llada-pt",
    "megatron": "export packed --format megatron",
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    return tmp_path / "stored"


def test_status_reads_it(stored):
    status = shardtok("status", stored / "output", "--json").json
    assert status["shards"] == {
        "total": 4,
        "done": 2,
        "failed": 1,
        "pending": 1,
        "processed": 0,
        "stale": 0,
    }
    assert status["samples"] == {"written": 4, "skipped": 1, "filtered": 1, "removed": 0}
    assert [each["reason"] for each in status["failed"]] == ["empty_shard"]
    (skipped,) = shardtok("status", stored / "output", "--skipped").json_lines
    assert (skipped["shard"], skipped["key"], skipped["field"]) == ("part/b.tar", "bad", "jpg")


def test_it_verifies(stored):
    done = shardtok("verify", stored / "output", "--json")
    assert (done.returncode, done.json["damaged"]) == (0, [])


def test_the_loader_reads_it(stored):
    samples = list(pipeline.TokenDataset(stored / "output"))
    assert [(each["__shard__"], each["txt"]) for each in samples] == [
        ("a.tar", "caption 0"),
        ("a.tar", "caption 1"),
        ("part/b.tar", "caption 2"),
        ("part/b.tar", "caption 3"),
    ]
    assert {tuple(each["tokens"].shape) for each in samples} == {(4, 4)}


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_it_resumes_without_redoing_a_shard(stored, ledger):
    if ledger == "lost":
        (stored / "output/_meta/ledger.jsonl.gz").unlink()
    summary = pipeline.run(job(stored, stored / "output", input_moved=True))
    assert summary.shards == {"total": 3, "done": 3, "failed": 0, "pending": 0, "processed": 1}
    assert shard_bytes(FIXTURE / "output").items() < shard_bytes(stored / "output").items()
    assert json.loads((stored / "output/sizes.json").read_text()).keys() > {"a.tar", "part/b.tar"}


def test_it_gets_tables_without_the_encoder_and_keeps_its_bytes(stored):
    output = stored / "output"
    with pytest.raises(pipeline.ShardtokError, match="--add-tables"):
        pipeline.select(output, to="unique", dedup="image")
    pipeline.run(job(stored, output, input_moved=True))
    before = shard_bytes(output)
    run = pipeline.run(job(stored, output, add_tables=True)).as_json()["run"]
    assert (run["images"], run["reused"], shard_bytes(output)) == (0, 4, before)
    assert pipeline.select(output, to="unique", dedup="similar", executor="inline").exit_status == 0


def test_samples_are_selected_and_removed_without_tables(stored, own_cache):
    output, listed = stored / "output", stored / "list.txt"
    listed.write_text("caption 2\n")
    with pytest.raises(pipeline.ShardtokError, match="--add-tables"):
        pipeline.remove(output, list=listed, by="sha256")
    few = pipeline.select(
        output, to="few", omit=listed, by="txt", where="width > 1", executor="inline"
    )
    assert (few.samples["written"], few.samples["filtered"]) == (3, 1)
    assert pipeline.remove(output, list=listed, by="txt").matched == 1
    assert shard_bytes(output) == shard_bytes(stored / "few")
    assert json.loads((output / "_meta/dataset.json").read_text())["format"] == 2
    samples = shardtok_here("status", output, "--json").json["samples"]
    assert samples == {"written": 3, "skipped": 1, "filtered": 1, "removed": 1}
    assert shardtok_here("verify", output).returncode == 0


def test_its_recipe_still_gives_its_samples(stored, tmp_path):
    pipeline.run(job(stored, tmp_path / "again"))
    for name in shard_bytes(FIXTURE / "output"):
        assert read_tar(tmp_path / "again" / name) == read_tar(FIXTURE / "output" / name)


@pytest.mark.parametrize("name", DERIVED)
def test_a_derived_output_verifies_and_resumes_without_redoing_a_shard(stored, name):
    assert shardtok_here("verify", name, "--json").json["faults"] == []
    again = derive(name, "--to", name, "--input-moved")
    assert again["shards"] == {"total": 2, "done": 2, "failed": 0, "pending": 0, "processed": 0}
    assert data_files(stored / name) == data_files(FIXTURE / name)


@pytest.mark.parametrize("name", DERIVED)
def test_a_derived_output_is_still_written_the_same(stored, name):
    derive(name, "--to", "again")
    assert data_files(stored / "again") == data_files(FIXTURE / name)
    manifest = (stored / "again/_meta/dataset.json").read_text()
    expected = (FIXTURE / name / "_meta/dataset.json").read_text()
    written = json.loads(manifest.replace(str(stored), "/mnt/example"))
    written["models"].pop("text", None)  # where the text tokenizer lies, outside the recipe
    assert json.dumps(written) == json.dumps(json.loads(expected))


def test_the_loader_reads_its_pack(stored):
    sequences = list(pipeline.TokenDataset("packed"))
    assert [len(each["sources.json"]) for each in sequences] == [2, 2]
    assert {tuple(each["input_ids"].shape) for each in sequences} == {(64,)}


def test_its_ingest_is_kept_by_a_rerun_and_still_written_the_same(stored):
    # Ingest goes by its files' times, which git does not keep.
    times = 1798275567464199528, 1798275567464889423, 1798275567465419550
    for number, time in enumerate(times):
        os.utime(stored / f"images/{number}.jpg", ns=(time, time))
    for output, processed in (("ingested", 0), ("again", 2)):
        done = shardtok_here("ingest", "images", "--output", output, "--shard-size", 2, "--json")
        assert done.json["shards"] == {"total": 2, "processed": processed}
        assert shard_bytes(stored / output) == shard_bytes(FIXTURE / "ingested")


@pytest.mark.parametrize("name", ["tokens", "pairs"])
def test_a_saved_loader_state_goes_on_with_the_same_samples(stored, name):
    saved = json.loads((stored / "loader-states.json").read_text())[name]
    if name == "tokens":
        dataset, caption = pipeline.TokenDataset("output", shuffle=True, seed=3), "txt"
    else:
        plain = {"transform": lambda image: image.size, "tokenizer": list}
        dataset, caption = (
            pipeline.PairDataset("ingested", True, 3, samples_per_epoch=5, **plain),
            1,
        )
    dataset.load_state_dict(saved["state"])
    assert [sample[caption] for sample in dataset] == saved["rest"]


def derive(name, *flags):
    return shardtok_here(*DERIVED[name].split(), *flags, "--executor", "inline", "--json").json


def data_files(folder):
    """The bytes of a `.pt` file follow torch's version, so those are compared by their values."""
    import torch

    def content(path):
        if path.suffix != ".pt":
            return path.read_bytes()
        values = torch.load(path)
        return values["metadata"], values["semantic_token_ids"].tolist()

    files = (path for path in folder.rglob("*") if path.is_file() and "_meta" not in path.parts)
    return {path.relative_to(folder): content(path) for path in files}


def job(stored, output, **options):
    recipe = {"model": stored / "model", "view": "square:64", "min_side": 32}
    return pipeline.Job(
        input=stored / "input",
        output=output,
        exclude="empty.tar",
        executor="inline",
        **recipe,
        **options,
    )
