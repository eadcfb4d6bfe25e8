"""The probe of real workers, against the one that their output has stored."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.errors import ShardtokError, UsageError
from pipeline.images.views import parse_views
from pipeline.model.families import locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from pipeline.tokenize.probe import encode_probe, probe_image
from tests.support.corpus import sample_members, shard_bytes, write_tar
from tests.support.standin import WrongEncoder

VIEWS = parse_views(["bucket:256"])
VAE = SimpleNamespace(patch_size=8, codebook_size=None)


def vae(change=lambda latents: latents, sizes=None):
    def encode_pixels(images):
        (image,) = images
        if sizes is not None:
            sizes.append(image.shape[:2])
        mean = image[::8, ::8].transpose(2, 0, 1) / 128 - 1
        return SimpleNamespace(ids=[change(np.stack([mean, mean**2])).astype(np.float16)])

    return SimpleNamespace(details={"precision": "fp16"}, encode_pixels=encode_pixels)


def test_an_encoder_whose_ids_have_changed_adds_nothing_until_the_probe_is_deleted(job, out):
    job(limit=2)
    before = shard_bytes(out)
    with pytest.raises(UsageError, match=r"probe disagrees.*of the ids differ.*_meta/probe.json"):
        job(encoder=WrongEncoder)
    assert shard_bytes(out) == before
    assert job(limit=1).shards["processed"] == 1
    (out / "_meta/probe.json").unlink()
    assert job(encoder=WrongEncoder).shards["done"] == 4


def test_an_encoder_that_loads_only_for_a_new_image_is_probed_too(job, corpus, out):
    job()
    before = shard_bytes(out)
    write_tar(corpus / "00000.tar", sample_members(0, 7))
    with pytest.raises(UsageError, match="probe disagrees"):
        job(encoder=WrongEncoder, gpus_per_worker=0)
    assert shard_bytes(out) == before


@pytest.mark.parametrize("damage", ["{", "[]", '{"probe": {"values": "x"}}', '{"probe": 1}'])
def test_a_damaged_probe_is_replaced(job, out, damage, caplog):
    job(limit=2)
    sound = json.loads((out / "_meta/probe.json").read_text())
    (out / "_meta/probe.json").write_text(damage)
    assert job().exit_status == 0
    assert "probe.json" in caplog.text
    assert json.loads((out / "_meta/probe.json").read_text()) == sound


def test_the_real_encoder_agrees_with_itself_in_every_precision(tiny_model):
    spec, probes = locate_encoder(str(tiny_model)), []
    for precision in ("fp32", "fp16", "bf16"):
        with spec.load(Resources("cpu", 1), LoadOptions(precision)) as encoder:
            probes.append(encode_probe(encoder, spec, VIEWS))
    assert len(set(probes[0].values)) > 30
    assert all(probe.agrees_with(probes[0]) for probe in probes)


def test_latents_may_differ_by_rounding_and_by_no_more():
    sound = encode_probe(vae(), VAE, VIEWS)
    assert encode_probe(vae(lambda latents: latents * 1.002), VAE, VIEWS).agrees_with(sound)
    assert not encode_probe(vae(lambda latents: latents[:, ::-1]), VAE, VIEWS).agrees_with(sound)
    with pytest.raises(ShardtokError, match="not finite"):
        encode_probe(vae(lambda latents: latents * np.nan), VAE, VIEWS)


@pytest.mark.parametrize(
    ("views", "wanted"),
    [(["a=adm:1024", "b=adm:512"], [(512, 512)]), (["adm:64"], [(64, 64)] * 4)],
)
def test_the_probe_has_a_size_of_the_jobs_and_enough_tokens(views, wanted):
    sizes = []
    probe = encode_probe(vae(sizes=sizes), VAE, parse_views(views))
    assert sizes == wanted
    assert 256 <= len(probe.values) <= 4096


def test_the_image_that_stored_probes_were_made_of_never_changes():
    digest = hashlib.sha256(probe_image(80, 48, 0).tobytes()).hexdigest()
    assert digest[:16] == "dcbdc75fcc64b4e8"
