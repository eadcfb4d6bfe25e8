"""The examples of docs/architecture.md, each through the real job."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from pipeline.execution.driver import execute
from pipeline.shards import formats
from pipeline.tokenize import selection, task
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, shard_bytes, write_tar
from tests.support.operating import tokenize

MANUAL = (Path(__file__).parent.parent / "docs/architecture.md").read_text()


@pytest.fixture(scope="module")
def examples():
    names = {"__name__": "builtins"}
    for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(code, names)
    return names


def write_zip(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def test_a_new_format_gives_the_output_of_a_tar_and_every_tool_reads_it(
    examples, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setitem(formats.FORMATS, "zip", examples["ZIP"])
    members = {f"{number}.jpg": image_bytes(number) for number in range(3)}
    write_zip(tmp_path / "zips/a.zip", members)
    write_tar(tmp_path / "tars/a.tar", members)
    write_zip(tmp_path / "tars/beside.zip", members)
    flags = "--input", tmp_path / "zips", "--output", tmp_path / "1", "--model", tiny_model
    assert shardtok_here("plan", *flags, "--json").json["estimate"]["samples"] == 3
    from_zips = tokenize(tmp_path / "zips", tiny_model, output=tmp_path / "1")
    from_tars = tokenize(tmp_path / "tars", tiny_model, output=tmp_path / "2")
    assert shard_bytes(from_zips) == shard_bytes(from_tars) != {}
    (tmp_path / "zips/a.zip").touch()
    again = shardtok_here("run", *flags, "--executor", "inline", "--json").json
    assert again["shards"]["processed"] == 0
    checked = shardtok_here("verify", from_zips, "--recompute", 3, "--json").json
    assert checked["recompute"]["identical_samples"] == 3


def test_a_new_filter_is_counted_and_binds_the_output(examples, job, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(selection, "make_filters", lambda _: [examples["CaptionFilter"]("0002")])
        summary = job()
    assert (summary.reasons("filtered"), summary.samples["written"]) == ({"word": 4}, 20)
    with pytest.raises(UsageError, match="written with without_word 0002"):
        job()


def test_a_new_encoder_needs_nothing_of_the_default_one(examples, tmp_path, out):
    picture, file = np.zeros((16, 24, 3), np.uint8), io.BytesIO()
    picture[8:, 16:] = 200
    Image.fromarray(picture).save(file, "PNG")
    shard = write_tar(tmp_path / "in/a.tar", {"a.png": file.getvalue()})
    job = pipeline.Job(input=shard, output=out, view="exact", executor="inline")
    assert execute(task.tokenize_task(job, examples["BrightnessSpec"]())).tokens == 6
    ids = np.load(io.BytesIO(read_tar(out / "a.tar")["a.tokens.npy"]))
    assert ids.tolist() == [[0, 0, 0], [0, 0, 200]]
    assert json.loads((out / "_meta/dataset.json").read_text())["codebook_size"] == 256
    assert shardtok_here("verify", out).returncode == 0


def test_a_run_in_this_process_gives_torch_its_threads_back(corpus, tiny_model):
    before, during = torch.get_num_threads(), set()
    job = pipeline.Job(
        input=corpus / "00000.tar",
        output=corpus.with_name("tokens"),
        model=tiny_model,
        executor="inline",
        gpus_per_worker=0,
        cpus_per_worker=before + 1,
    )
    pipeline.run(job, lambda _: during.add(torch.get_num_threads()))
    assert (during, torch.get_num_threads()) == ({before + 1}, before)


def test_the_manual_names_files_that_exist():
    named = re.findall(r"`((?:[a-z]+/)+[a-z_]+\.py)`", MANUAL)
    root = Path(pipeline.__file__).parent
    assert len(named) > 15
    assert [n for n in named if not ((root / n).exists() or (root.parent / n).exists())] == []
