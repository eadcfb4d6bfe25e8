import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pipeline.clip.importing.checkpoint import import_clip
from pipeline.clip.loading import load_clip
from pipeline.clip.openvino.model import OpenVinoClip
from pipeline.clip.source import locate_clip
from pipeline.clip.stage import ClipStage
from pipeline.errors import UsageError
from tests.support.clip import TEXTS, edit_json, pictures, unit
from tests.support.clip_layouts import apple_checkpoint, mobileclip_architecture


@pytest.fixture(scope="module")
def want(tiny_siglip):
    return load_clip(tiny_siglip, device="cpu").classify(pictures(), TEXTS, "{}")


@pytest.fixture
def model(tiny_export):
    return OpenVinoClip.load(tiny_export)


@pytest.fixture
def tiny_mobileclip(tmp_path):
    architecture = mobileclip_architecture("MobileCLIP-S1")
    (tmp_path / "arch.json").write_text(json.dumps(architecture))
    torch.save(apple_checkpoint(architecture)[1], tmp_path / "s1.pt")
    import_clip(tmp_path / "s1.pt", tmp_path / "arch.json", tmp_path / "s1")
    return tmp_path / "s1"


def assert_same(model, want, atol=1e-5):
    got = model.classify(pictures(), TEXTS, "{}")
    assert_allclose(got.image_embeddings, want.image_embeddings, atol=atol)
    assert_allclose(got.text_embeddings, want.text_embeddings, atol=atol)
    assert_allclose(got.scores, want.scores, atol=10 * atol)


def weights_size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.bin"))


@pytest.mark.parametrize(
    "name", ["siglip", "clip", "open_clip", pytest.param("mobileclip", marks=pytest.mark.slow)]
)
def test_an_export_of_every_kind_agrees_with_pytorch(name, request, tmp_path):
    folder = request.getfixturevalue(f"tiny_{name}")
    OpenVinoClip.load(folder).save(tmp_path / "export")
    exported = load_clip(tmp_path / "export")
    assert exported.towers.details["backend"] == "openvino"
    assert_same(exported, load_clip(folder, device="cpu").classify(pictures(), TEXTS, "{}"))


@pytest.mark.parametrize(("weights", "share", "atol"), [("fp16", 0.55, 1e-3), ("int8", 0.4, 2e-2)])
def test_narrow_weights_are_smaller_and_close(tiny_export, want, tmp_path, weights, share, atol):
    OpenVinoClip.load(tiny_export, weights=weights).save(tmp_path)
    assert weights_size(tmp_path) < share * weights_size(tiny_export)
    assert_same(OpenVinoClip.load(tmp_path, weights=weights), want, atol)
    with pytest.raises(UsageError, match=f"are {weights} already"):
        OpenVinoClip.load(tmp_path, weights="fp32")


def test_half_takes_effect_after_first_use(model, want):
    before = model.embed_texts(TEXTS)
    assert 0 < np.abs(model.half().embed_texts(TEXTS) - before).max() < 1e-3


def test_either_tower_loads_and_saves_alone(tiny_export, tiny_siglip, want, tmp_path):
    OpenVinoClip.load(tiny_siglip, tower="image").save(tmp_path)
    images, texts = load_clip(tmp_path), OpenVinoClip.load(tiny_export, tower="text")

    assert_allclose(images.embed_images(pictures()), want.image_embeddings, atol=1e-5)
    assert_allclose(texts.embed_texts(TEXTS), want.text_embeddings, atol=1e-5)
    assert len(list(tmp_path.iterdir())) == 3
    for call in (
        lambda: texts.embed_images(pictures()),
        lambda: images.embed_texts(TEXTS),
        lambda: OpenVinoClip.load(tmp_path, tower="text"),
    ):
        with pytest.raises(UsageError, match=r"without its \w+ tower"):
            call()


def test_a_fixed_batch_takes_any_number_of_inputs_and_is_saved(model, want, tmp_path):
    model.reshape(batch_size=2).save(tmp_path)
    saved = load_clip(tmp_path)
    assert list(saved.towers.compiled("image").input().shape) == [2, 3, 32, 32]
    assert_same(saved, want)


def test_another_length_and_image_size_agree_with_pytorch(model, tiny_siglip, tmp_path):
    from transformers import SiglipModel

    model.reshape(length=6, image_size=(48, 24)).save(tmp_path)
    saved, network = load_clip(tmp_path), SiglipModel.from_pretrained(tiny_siglip)
    ids = torch.from_numpy(saved.tokenizer(TEXTS))
    pixels = torch.from_numpy(saved.preprocess.normalize([saved.preprocess(p) for p in pictures()]))

    assert (ids.shape, pixels.shape) == ((3, 6), (3, 3, 48, 24))
    images = network.get_image_features(pixels, interpolate_pos_encoding=True).pooler_output
    assert_allclose(saved.embed_images(pictures()), unit(images), atol=1e-5)
    texts = network.get_text_features(ids).pooler_output
    assert_allclose(saved.embed_texts(TEXTS), unit(texts), atol=1e-5)


@pytest.mark.parametrize("size", [{"length": 17}, {"batch_size": 0}, {"image_size": 4}])
def test_an_impossible_shape_leaves_the_model_as_it_was(model, want, size):
    with pytest.raises(UsageError, match=r"cannot take|at least 1"):
        model.reshape(**size)
    assert_same(model, want)


def test_a_model_moves_to_another_device(model, want):
    assert_same(model.compile().to("hetero:cpu"), want)
    assert model.towers.details["device"] == "HETERO:CPU"
    with pytest.raises(UsageError, match=r"device ABACUS.*devices here are CPU"):
        model.to("ABACUS").compile()


def test_compiling_ahead_fills_a_cache_that_the_next_model_reads(tiny_export, want, tmp_path):
    first = OpenVinoClip.load(tiny_export, cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    first.compile()
    assert len(list(tmp_path.glob("*.blob"))) == 2

    second = OpenVinoClip.load(tiny_export, cache_dir=tmp_path)

    assert second.towers.compiled("text").get_property("LOADED_FROM_CACHE")
    assert_same(second, want)


def test_the_stage_stays_on_the_cpu_in_fp32_and_within_its_threads(tiny_export):
    stage = ClipStage(locate_clip(tiny_export), device="cuda:0", threads=1)
    assert stage.details == {
        "backend": "openvino",
        "device": "CPU",
        "weights": "fp32",
        "precision": "fp32",
        "threads": 1,
    }


def test_one_models_settings_do_not_reach_the_next(tiny_export, tmp_path):
    OpenVinoClip.load(tiny_export, tower="image", cache_dir=tmp_path).compile()
    second = OpenVinoClip.load(tiny_export, tower="text", threads=1).compile()
    assert second.towers.details["threads"] == 1
    assert not second.towers.compiled("text").get_property("ENABLE_CPU_PINNING")
    assert len(list(tmp_path.glob("*.blob"))) == 1


def test_only_the_automatic_precision_quantizes_activations(tiny_export, tmp_path):
    OpenVinoClip.load(tiny_export, tower="image", weights="int8").save(tmp_path)
    auto, fp32 = (load_clip(tmp_path, precision=name).towers.details for name in ("auto", "fp32"))
    assert (auto["weights"], auto["activation_group"], fp32["activation_group"]) == ("int8", 32, 0)


@pytest.mark.slow
def test_an_export_works_from_s3(model, want, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model.save(f"{s3}/export")
    assert_same(load_clip(f"{s3}/export"), want)


def test_saving_never_writes_over_another_model(model, tiny_export):
    with pytest.raises(UsageError, match="not an empty folder"):
        model.save(tiny_export)


def test_an_export_ignores_the_files_of_another_tokenizer_beside_it(tiny_export, want, copy):
    folder = copy(tiny_export)
    (folder / "added_tokens.json").write_text('{"a cat": 16}')
    assert locate_clip(folder).digest() == locate_clip(tiny_export).digest()
    assert_same(load_clip(folder), want)


def test_an_export_of_a_later_format_is_refused(tiny_export, copy):
    folder = copy(tiny_export)
    edit_json(folder / "openvino_clip.json", lambda config: config.update(format=2))
    with pytest.raises(UsageError, match="format 2"):
        load_clip(folder)


def test_cut_weights_are_refused(tiny_export, copy):
    file = copy(tiny_export) / "openvino_image.bin"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UsageError, match="cannot be loaded"):
        load_clip(file.parent)


def test_a_signal_is_handled_after_two_models_were_freed(tiny_export):
    script = """
        import gc, signal, sys
        from pipeline.clip.openvino.model import OpenVinoClip

        first, second = (OpenVinoClip.load(sys.argv[1], tower="image").compile() for _ in "12")
        del first, second
        gc.collect()
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGUSR1)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tiny_export]
    assert subprocess.check_output(command, text=True) == "handled\n"


def test_telemetry_is_off_though_the_environment_does_not_say_so(tiny_export, tmp_path):
    # The hook refuses every connection, so nothing leaves even if this test fails.
    script = """
        import sys

        tried = []
        def refuse(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
                tried.append(event)
                raise PermissionError(event)
        sys.addaudithook(refuse)

        from pipeline.clip.openvino.model import OpenVinoClip
        OpenVinoClip.load(sys.argv[1], tower="image", weights="int8").compile()

        import nncf.telemetry, openvino_telemetry
        is_stub = isinstance(nncf.telemetry.telemetry, nncf.telemetry.wrapper.NNCFTelemetryStub)
        print(tried, openvino_telemetry.Telemetry().consent, is_stub)
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), tiny_export],
        env={"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[] False True\n", done.stderr
    assert not (tmp_path / "intel").exists()
