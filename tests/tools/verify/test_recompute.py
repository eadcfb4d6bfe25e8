import io
import shutil

import numpy as np
import pytest

from pipeline.model.generate import generate_checkpoint
from pipeline.shards.fields import npy_bytes
from tests.support.checkpoints import edited_json
from tests.support.commands import shardtok, shardtok_here
from tests.support.corpus import image_bytes, make_corpus, sample_members, shard_bytes, write_tar
from tests.support.hub import stand_in_hub
from tests.support.operating import forge, tokenize
from tests.support.standin import WrongEncoder


def recompute(output, count, *more):
    return shardtok_here("verify", output, "--recompute", count, "--json", *more)


def test_every_image_and_view_of_a_sample_comes_out_again(tmp_path, tiny_model):
    fields = "left.jpg", "right.JPG", "jpg", "png"
    members = [(f"k.{field}", image_bytes(n)) for n, field in enumerate(fields)]
    members += [("bad.jpg", b"junk"), ("z.jpg", image_bytes(8)), ("k.jpg", image_bytes(9))]
    write_tar(tmp_path / "corpus/a.tar.gz", members, "w:gz")
    output = tokenize(tmp_path / "corpus", tiny_model, view=["lo=square:32", "Hi=square:64"])
    done = recompute(output, 100)
    expected = {"samples": 2, "identical_samples": 2, "tokens": 5 * (4 + 16), "agreement": 1.0}
    assert (done.returncode, done.json["recompute"]) == (0, expected)


@pytest.mark.parametrize("count", [1, 35])
def test_as_many_samples_are_drawn_as_were_asked_for(tmp_path, tiny_model, count):
    corpus = make_corpus(tmp_path / "corpus", shards=40 if count > 1 else 2, samples=1)
    output = tokenize(corpus, tiny_model, view="square:32")
    assert recompute(output, count).json["recompute"]["samples"] == count


def test_ids_of_another_image_are_damage_and_a_few_changed_ones_are_not(corpus, tiny_model):
    def swap(members):
        a, b = "0010000.tokens.npy", "0010004.tokens.npy"
        members[a], members[b] = members[b], members[a]

    def nudge(members):
        ids = np.load(io.BytesIO(members["0020000.tokens.npy"]))
        ids[0, :2] ^= 1
        members["0020000.tokens.npy"] = npy_bytes(ids)

    output = tokenize(corpus, tiny_model)
    forge(output, "00002.tar", nudge)
    done = recompute(output, 24)
    assert (done.returncode, done.json["recompute"]["identical_samples"]) == (0, 23)
    assert done.json["recompute"]["agreement"] == 1 - 2 / done.json["recompute"]["tokens"]
    assert "99.91% of 2,272 ids agree" in shardtok_here("verify", output, "--recompute", 24).stdout

    forge(output, "00001.tar", swap)
    assert shardtok_here("verify", output).returncode == 0
    done = recompute(output, 24)
    assert (done.returncode, done.json["damaged"]) == (1, ["00001.tar"])


def test_changed_inputs_are_left_out_and_touched_ones_are_not(corpus, tiny_model):
    output = tokenize(corpus, tiny_model)
    members = sample_members(0, 6)
    members["0000000.jpg"], members["0000004.jpg"] = members["0000004.jpg"], members["0000000.jpg"]
    write_tar(corpus / "00000.tar", members)
    (corpus / "00001.tar").touch()
    done = recompute(output, 24)
    assert (done.returncode, done.json["recompute"]["identical_samples"]) == (0, 18)
    assert "00000.tar has changed" in done.stderr

    shutil.rmtree(corpus)
    done = recompute(output, 24)
    assert (done.returncode, "compared nothing" in done.json["error"]) == (2, True)


def test_a_moved_model_is_accepted_and_another_is_refused(corpus, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    output = tokenize(corpus, model)
    moved = model.rename(tmp_path / "moved")
    assert "--model says where" in recompute(output, 2).stderr
    assert recompute(output, 2, "--model", moved).json["recompute"]["agreement"] == 1

    generate_checkpoint(tmp_path / "other", seed=1)
    with edited_json(moved, "preprocessor_config.json") as config:
        config["image_std"] = 0.25
    for other in (tmp_path / "other", moved):
        done = recompute(output, 2, "--model", other)
        assert (done.returncode, "is not the model that wrote" in done.stderr) == (2, True)


def test_a_model_in_a_subfolder_on_the_hub_is_found_again(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "repository/small")
    corpus, output = make_corpus(tmp_path / "corpus", 1, 1), tmp_path / "out"
    with stand_in_hub(tmp_path / "home") as hub:
        hub.publish("org/several", tmp_path / "repository")
        places = "--input", corpus, "--output", output, "--model", "org/several/small"
        assert shardtok("run", *places, "--executor", "inline", env=hub.environment).returncode == 0
        done = shardtok("verify", output, "--recompute", 1, "--json", env=hub.environment)
    assert (done.returncode, done.json["recompute"]["agreement"]) == (0, 1)


def test_a_repair_on_a_machine_that_gives_wrong_ids_deletes_nothing(job, out):
    job(encoder=WrongEncoder, limit=1)  # Verifying with the real encoder is then the odd one out.
    ((name, data),) = shard_bytes(out).items()
    assert recompute(out, 2, "--repair").json["faults"][0]["reason"] == "ids_differ"
    assert shard_bytes(out) == {}
    (out / f"_meta/damaged/{name}.damaged").rename(out / name)
    assert job(encoder=WrongEncoder).shards["processed"] == 3
    assert shard_bytes(out)[name] == data
