import shutil
import subprocess
import sys
import threading

import pytest

import pipeline
from pipeline.output.layout import Output
from pipeline.output.lease import current_holder, hold_lease
from pipeline.output.manifest import read_manifest
from pipeline.output.state import read_state
from pipeline.storage import Storage
from pipeline.tools.status import find_gone_inputs, watch_holder
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, write_tar
from tests.support.operating import leave_lease, snapshot, tokenize


@pytest.fixture
def output(corpus, tiny_model):
    return tokenize(corpus, tiny_model)


@pytest.fixture
def troubled(corpus, tiny_model):
    small, good = image_bytes(size=(40, 40)), image_bytes()
    members = {"a.jpg": good, "\x1b[2J\udcff.jpg": b"junk", "c.jpg": small, "d.jpg": good}
    write_tar(corpus / "odd.tar", members)
    (corpus / "page.tar").write_text("<html>503</html>")
    return tokenize(corpus, tiny_model, min_side=64)


def test_totals_and_failures_are_those_of_the_run_and_nothing_is_written(troubled):
    before = snapshot(troubled)
    done = shardtok_here("status", troubled, "--json")
    assert done.returncode == 0
    assert done.json["shards"] == {
        "total": 6,
        "done": 5,
        "failed": 1,
        "pending": 0,
        "processed": 0,
        "stale": 0,
    }
    assert done.json["samples"] == {"written": 26, "skipped": 1, "filtered": 1, "removed": 0}
    assert [(f["shard"], f["reason"]) for f in done.json["failed"]] == [("page.tar", "not_a_tar")]
    assert (done.json["lease"], done.json["input_gone"]) == (None, [])
    text = shardtok_here("status", troubled).stdout
    assert "1 not_a_tar, such as page.tar" in text
    assert "1 corrupt_image" in text
    assert "\x1b" not in text
    assert snapshot(troubled) == before


def test_skipped_and_filtered_samples_are_listed_as_json_lines(troubled):
    (skipped,) = shardtok_here("status", troubled, "--skipped").json_lines
    assert skipped.keys() == {"shard", "key", "field", "reason", "detail"}
    assert (skipped["shard"], skipped["key"]) == ("odd.tar", "\x1b[2J\udcff")
    filtered = {"shard": "odd.tar", "key": "c", "reason": "min_side"}
    assert shardtok_here("status", troubled, "--filtered", "--json").json_lines == [filtered]
    assert shardtok_here("status", troubled, "--skipped", "--filtered").json_lines == [
        skipped,
        filtered,
    ]


def test_a_mix_of_settings_is_shown(corpus, tiny_model):
    tokenize(corpus, tiny_model, limit=1, max_skipped=0.25)
    assert "0.25 (1 shard" in shardtok_here("status", tokenize(corpus, tiny_model)).stdout


def test_a_job_file_names_the_output_and_torch_and_ray_stay_unloaded(output, tmp_path):
    (tmp_path / "job.yaml").write_text(f"input: elsewhere\noutput: {output}\n")
    script = (
        "import atexit, sys; from pipeline.cli.app import main\n"
        "atexit.register(lambda: print({'torch', 'ray'} & sys.modules.keys())); main()"
    )
    command = [sys.executable, "-c", script, "status", tmp_path / "job.yaml"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "4 of 4 done" in text
    assert text.endswith("set()\n")


@pytest.mark.parametrize("command", [["status"], ["verify"], ["report", "--html", "unused.html"]])
def test_a_folder_that_is_no_output_is_refused(corpus, command):
    done = shardtok_here(*command, corpus)
    assert (done.returncode, done.stdout) == (2, "")
    assert "is not an output of shardtok" in done.stderr


def test_a_removed_input_is_named_before_any_run_has_seen_it(output, corpus):
    (corpus / "00002.tar").unlink()
    assert shardtok_here("status", output, "--json").json["input_gone"] == ["00002.tar"]
    assert (
        "removed from" in (text := shardtok_here("status", output).stdout) and "00002.tar" in text
    )


def test_a_machine_without_the_inputs_shows_what_the_last_run_saw(output, corpus, tiny_model):
    (corpus / "00002.tar").unlink()
    tokenize(corpus, tiny_model)
    shutil.rmtree(corpus)
    shown = shardtok_here("status", output, "--json").json
    assert (shown["input_gone"], shown["inputs_listed"]) == (["00002.tar"], False)
    assert "this machine has no folder" in shardtok_here("status", output).stdout


def test_a_listing_that_hangs_is_left_behind(output):
    place, ended = Output.at(str(output)), threading.Event()
    hanging = Storage(on_activity=lambda _: ended.wait())
    gone = find_gone_inputs(read_state(place, read_manifest(place)), hanging, seconds=0.05)
    ended.set()
    assert (gone.shards, gone.unlisted) == ([], "no answer within 0.05 s")


def test_a_live_holder_shows_its_rate_and_the_time_left(output):
    place = Output.at(str(output))
    with hold_lease(place) as lease:
        figures = {"shards_done": 3, "shards_total": 40, "images_per_second": 1234.5, "workers": 8}
        lease.progress = {**figures, "seconds_left": 5400}
        text = shardtok_here("status", output).stdout
        holder = current_holder(place)
    assert f"process {holder.pid} on {holder.host}: 3 of 40 shards, 1,234 images/s" in text
    assert "8 workers, about 1 h 30 min left" in text


def test_a_holder_that_no_longer_beats_does_not_pass_for_a_live_one(output):
    leave_lease(output, host="far", pid=7, time=4e9, progress={"images_per_second": 99})
    shown = watch_holder(Output.at(str(output)), seconds=0.3).as_json()
    assert (shown["state"], shown["host"], shown["progress"]) == ("silent", "far", None)


def test_a_holder_that_died_on_this_machine_is_called_dead(output):
    script = (
        "import os, sys; from pipeline.output import layout, lease\n"
        "with lease.hold_lease(layout.Output.at(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, output], check=True)
    assert shardtok_here("status", output, "--json").json["lease"]["state"] == "dead"
    assert "died" in shardtok_here("status", output).stdout


def test_the_function_returns_the_commands_keys(output):
    printed = shardtok_here("status", output, "--json").json
    assert vars(pipeline.status(output)) == printed


def test_every_filtered_sample_is_listed_though_the_receipt_has_only_some(job, tmp_path, out):
    small = image_bytes(size=(32, 32))
    write_tar(tmp_path / "in/a.tar", {f"{number:03d}.jpg": small for number in range(150)})
    job(input=tmp_path / "in", min_side=64)
    rows = list(pipeline.status(out, filtered=True))
    assert rows == shardtok_here("status", out, "--filtered").json_lines
    assert [row["key"] for row in rows] == [f"{number:03d}" for number in range(150)]
