import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.output.layout import Output
from pipeline.output.lease import hold_lease
from pipeline.shards.fields import npy_bytes
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, shard_bytes, write_tar
from tests.support.operating import forge, job_for, snapshot, tokenize
from tests.support.s3 import upload
from tests.support.training import write_text_tokenizer

SHARD, TABLE, GRID = "00001.tar", "00001.parquet", "0010000.tokens.npy"


@pytest.fixture
def output(corpus, tiny_model):
    return tokenize(corpus, tiny_model)


def faults(output, *more):
    done = shardtok_here("verify", output, "--json", *more)
    assert done.returncode == (1 if done.json["faults"] else 0), done.stderr
    return [(fault["name"], fault["reason"]) for fault in done.json["faults"]]


def flip(path, at=600):
    data = bytearray(path.read_bytes())
    data[min(at, len(data) - 1)] ^= 1
    path.write_bytes(data)


def receipt(output):
    (path,) = (output / "_meta/receipts").glob(f"{SHARD}.*")
    return path


def drop_a_sample(members):
    for name in [name for name in members if name.startswith("0010000.")]:
        del members[name]


def forging(name, array):
    return lambda output: forge(output, SHARD, lambda members: members.update({name: array}))


def erase(output):
    for path in (output / SHARD, receipt(output), output / "_meta/ledger.jsonl.gz"):
        path.unlink()


DAMAGE = {
    "a flipped bit": (lambda output: flip(output / SHARD), "checksum"),
    "a broken header": (lambda output: flip(output / SHARD, 3), "checksum"),
    "a cut": (lambda output: (output / SHARD).write_bytes(b"x" * 99), "size"),
    "a deleted tar": (lambda output: (output / SHARD).unlink(), "missing"),
    "every trace but the index": (erase, "missing"),
    "a lost sample": (lambda output: forge(output, SHARD, drop_a_sample), "counts"),
    "a small grid": (forging(GRID, npy_bytes(np.zeros((1, 1), "<u2"))), "counts"),
    "a high id": (forging(GRID, npy_bytes(np.full((8, 8), 512, "<u2"))), "id_range"),
    "no array": (forging(GRID, b"junk"), "bad_sample"),
}


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_repair_and_a_rerun_restore_the_bytes(
    output, corpus, tiny_model, damage, reason
):
    clean = shard_bytes(output)
    damage(output)
    before = snapshot(output)
    assert faults(output) == [(SHARD, reason)]
    assert snapshot(output) == before

    assert shardtok_here("verify", output, "--repair", "--json").json["damaged"] == [SHARD]
    assert SHARD not in (output / "index.json").read_text()
    assert not (output / SHARD).exists()
    assert faults(output) == []
    assert shardtok_here("status", output, "--json").json["shards"]["pending"] == 1

    tokenize(corpus, tiny_model)
    assert shard_bytes(output) == clean
    assert faults(output) == []


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_repair_rebuilds_a_receipt_and_keeps_its_shard(output, damage):
    clean = shard_bytes(output)
    damage(receipt(output))
    assert faults(output, "--repair") == [(SHARD, "bad_receipt")]
    assert (faults(output), shard_bytes(output)) == ([], clean)
    assert shardtok_here("status", output, "--json").json["shards"]["done"] == 4


def forge_a_key(output):
    def rename(members):
        for name in [name for name in members if name.startswith("0010005.")]:
            members[name.replace("0010005", "other")] = members.pop(name)

    forge(output, SHARD, rename)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda output: (output / TABLE).unlink(), "is missing"),
        (lambda output: flip(output / TABLE), "is not the one that was written"),
        (forge_a_key, "does not list the tar's samples"),
    ],
)
def test_a_bad_table_is_named_and_does_not_undo_its_shard(
    output, corpus, tiny_model, damage, words
):
    damage(output)
    tars = shard_bytes(output)
    assert pipeline.run(job_for(corpus, tiny_model)).shards["processed"] == 0
    (fault,) = pipeline.verify(output, repair=True).faults
    assert (fault["name"], fault["reason"], words in fault["detail"]) == (SHARD, "bad_table", True)
    assert (faults(output), shard_bytes(output), (output / TABLE).exists()) == ([], tars, False)


def test_the_function_returns_the_commands_keys(output):
    flip(output / SHARD)
    result, printed = pipeline.verify(output), shardtok_here("verify", output, "--json").json
    assert {key: getattr(result, key) for key in printed} == printed
    assert (result.damaged, result.exit_status) == ([SHARD], 1)


def edit_rows(change):
    def edit(path):
        index = json.loads(path.read_text())
        change(index["shardlist"])
        path.write_text(json.dumps(index))

    return edit


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("index.json", edit_rows(list.pop)),
        ("index.json", edit_rows(lambda rows: rows.append(rows[0]))),
        ("index.json", edit_rows(lambda rows: rows[0].update(nsamples=5))),
        ("index.json", lambda path: path.write_text("[]")),
        ("sizes.json", lambda path: path.write_text(path.read_text().replace("6", "7"))),
        ("README.md", lambda path: path.unlink()),
    ],
)
def test_a_wrong_index_is_written_again(output, name, damage):
    sound = (output / name).read_bytes()
    damage(output / name)
    assert faults(output) == [(name, "bad_index")]
    assert shardtok_here("verify", output, "--repair", "--json").json["damaged"] == []
    assert (output / name).read_bytes() == sound


def test_a_tar_of_somebody_elses_is_named_and_never_removed(output):
    write_tar(output / "mine/notes.tar", {"a.txt": b"precious"})
    assert faults(output, "--repair") == [("mine/notes.tar", "stray")]
    assert "move it elsewhere" in shardtok_here("verify", output).stdout
    assert (output / "mine/notes.tar").exists()


def test_repair_keeps_a_damaged_shard_that_no_input_could_replace(output, corpus):
    for shard in ("00000.tar", SHARD):
        flip(output / shard)
    damaged = (output / SHARD).read_bytes()
    (corpus / SHARD).unlink()
    assert "_meta/damaged/" in shardtok_here("verify", output, "--repair").stdout
    kept = {path.name: path.read_bytes() for path in (output / "_meta/damaged").iterdir()}
    assert kept == {f"{SHARD}.damaged": damaged}


def test_repair_refuses_an_output_that_a_run_is_writing(output):
    flip(output / SHARD)
    with hold_lease(Output.at(str(output))):
        assert shardtok_here("verify", output, "--repair").returncode == 3
    assert (output / SHARD).exists()


def test_copies_filtered_shards_and_grids_from_the_input_are_no_damage(
    corpus, tiny_model, tmp_path
):
    write_tar(corpus / "small.tar", {"a.jpg": image_bytes(size=(20, 20))})
    first = tokenize(corpus, tiny_model, keep_images=True, min_side=64)
    second = tokenize(first, tiny_model, view="lo=square:32", output=tmp_path / "again")
    copy = shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copyfile)
    assert [faults(each, "--recompute", 9) for each in (first, second, copy)] == [[], [], []]


def test_packed_and_exported_outputs_are_checked_too(output, tmp_path):
    text, inline = write_text_tokenizer(tmp_path / "text"), ("--executor", "inline")
    packed, pt, bins = (tmp_path / name for name in ("packed", "pt", "bin"))
    shardtok_here(
        "pack", output, "--to", packed, "--length", 400, "--text-tokenizer", text, *inline
    )
    shardtok_here("export", output, "--to", pt, "--format", "llada-pt", *inline)
    shardtok_here("export", packed, "--to", bins, "--format", "megatron", *inline)
    for folder in (packed, pt, bins):
        assert faults(folder) == []
        assert shardtok_here("status", folder, "--json").json["samples"]["written"] == 24
        assert shardtok_here("report", folder, "--html", tmp_path / "page.html").returncode == 0
        assert shardtok_here("verify", folder, "--recompute", 1).returncode == 2

    forge(packed, SHARD, lambda members: members.update({"000000.sources.json": b"[]"}))
    flip(pt / "00001/0010003.pt")
    (pt / "00002/0020003.pt").unlink()
    flip(bins / "00003.idx", 20)
    assert faults(packed) == [(SHARD, "counts")]
    assert sorted(faults(pt, "--repair")) == [(SHARD, "checksum"), ("00002.tar", "size")]
    assert faults(bins) == [("00003.tar", "checksum")]
    again = shardtok_here("export", output, "--to", pt, "--format", "llada-pt", "--json", *inline)
    assert (again.json["shards"]["processed"], faults(pt)) == (2, [])


def test_all_four_tools_work_on_s3(corpus, tiny_model, s3, tmp_path):
    source, url = upload(corpus, f"{s3}/in"), f"{s3}/out"
    plan = shardtok_here(
        "plan", "--input", source, "--output", url, "--model", tiny_model, "--json"
    )
    output = Output.at(tokenize(source, tiny_model, output=url))
    assert shardtok_here("status", url, "--json").json["tokens"] == plan.json["estimate"]["tokens"]
    assert shardtok_here("report", url, "--html", f"{url}/report.html").returncode == 0
    assert output.storage.read(f"{url}/report.html").count(b"data:image/jpeg") == 12

    data = output.storage.read(output.path(SHARD))
    output.storage.put(output.path(SHARD), io.BytesIO(data[::-1]))
    output.storage.remove(f"{source}/{SHARD}")
    assert shardtok_here("status", url, "--json").json["input_gone"] == [SHARD]
    assert faults(url, "--recompute", 4, "--repair") == [(SHARD, "checksum")]
    assert output.storage.read(f"{url}/_meta/damaged/{SHARD}.damaged") == data[::-1]
