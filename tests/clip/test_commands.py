import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipeline.clip.loading import load_clip
from tests.support.clip import TEXTS, by_transformers, pictures
from tests.support.clip_layouts import big_vision_arrays, siglip_architecture
from tests.support.commands import shardtok, shardtok_here


def clip(*arguments):
    """In this process, because each new one takes seconds to import transformers."""
    result = shardtok_here("clip", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{n}.png" for n in range(10)]
    for n, path in enumerate(paths):
        pictures()[n % 3].save(path)
    return paths


def test_classify_prints_a_line_for_each_image_with_the_best_label_first(tiny_clip, files):
    options = "--model", tiny_clip, "--labels", "cat, red rocket,dog,", "--template", "a {}"
    logits = by_transformers(
        tiny_clip, pictures(), ["a cat", "a red rocket", "a dog"]
    ).logits_per_image

    lines = [json.loads(line) for line in clip("classify", *files, *options, "--json").splitlines()]

    assert [line["image"] for line in lines] == [str(path) for path in files]
    for n, line in enumerate(lines):
        want = sorted(
            zip(logits[n % 3].softmax(0).tolist(), ["cat", "red rocket", "dog"], strict=True)
        )
        assert line["labels"] == [
            {"label": label, "score": pytest.approx(score, abs=1e-5)} for score, label in want[::-1]
        ]
    assert (
        clip("classify", files[0], *options)
        .splitlines()[1]
        .endswith(lines[0]["labels"][0]["label"])
    )


def test_embed_writes_a_row_for_each_image_or_text(tiny_clip, files, tmp_path):
    want, out = by_transformers(tiny_clip, pictures(), TEXTS), tmp_path / "new" / "out.npy"
    (tmp_path / "texts").write_text("\r\n".join(TEXTS) + "\r\n", encoding="utf-8-sig")

    for inputs, rows in (
        (files[:3], want.image_embeds),
        (["--texts", tmp_path / "texts"], want.text_embeds),
        (["--text", TEXTS[2], "--text", TEXTS[0]], want.text_embeds[[2, 0]]),
    ):
        said = clip("embed", *inputs, "--model", tiny_clip, "--to", out, "--json")
        assert json.loads(said) == {"to": str(out), "shape": list(rows.shape)}
        assert_allclose(np.load(out), rows, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed --to out.npy", "one of the three"),
        ("embed a.png --text cat --to out.npy", "one of the three"),
        ("embed --text cat --to a.png", "must name a .npy"),
        ("embed --texts absent --to out.npy", "there is no file"),
        ("classify a.png --labels ,", "one or more labels"),
        ("export --to out --private", "needs a repository"),
        ("export --to .", "not an empty folder"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").touch()
    done = shardtok_here("clip", *arguments.split(), "--model", tmp_path / "absent")
    assert done.returncode == 2
    assert message in done.stderr


def test_import_writes_a_folder_that_loads(tiny_siglip, tmp_path):
    from transformers import SiglipModel

    np.savez(tmp_path / "a.npz", **big_vision_arrays(SiglipModel.from_pretrained(tiny_siglip)))
    (tmp_path / "a.json").write_text(json.dumps(siglip_architecture()))
    options = "--arch", tmp_path / "a.json", "--to", tmp_path / "out", "--tokenizer", tiny_siglip

    clip("import", tmp_path / "a.npz", *options)

    got, want = (load_clip(folder).embed_texts(TEXTS) for folder in (tmp_path / "out", tiny_siglip))
    assert_allclose(got, want, atol=1e-5)


@pytest.mark.slow
def test_an_export_is_pushed_to_a_private_repository_and_used_from_there(
    hub, tiny_siglip, tiny_export, files, tmp_path
):
    out = tmp_path / "out"
    options = "--weights", "fp16", "--push-to-hub", "lab/small", "--private", "--json"

    pushed = shardtok(
        "clip", "export", "--model", tiny_export, "--to", out, *options, env=hub.environment
    )
    options = "--model", "lab/small", "--to", tmp_path / "out.npy"
    used = shardtok("clip", "embed", *files[:3], *options, env=hub.environment)

    assert (pushed.returncode, used.returncode) == (0, 0), pushed.stderr + used.stderr
    assert pushed.json["commit"].startswith(f"{hub.endpoint}/lab/small/commit/")
    assert hub.private == {"lab/small": True}
    assert hub.files("lab/small") == {path.name: path.read_bytes() for path in out.iterdir()}
    want = load_clip(tiny_siglip).embed_images(pictures())
    assert_allclose(np.load(tmp_path / "out.npy"), want, atol=1e-3)


@pytest.mark.parametrize(
    ("repo", "variables", "message"),
    [("lab/open", {}, "exists and is public"), ("lab/new", {"HF_TOKEN": ""}, "need a token")],
)
def test_an_upload_that_may_not_be_made_says_why(hub, repo, variables, message):
    hub.private["lab/open"] = False
    script = (
        "from pathlib import Path; from pipeline.clip.destination import upload;"
        f"upload(lambda folder: Path(folder, 'a.json').write_text('1'), {repo!r}, private=True)"
    )
    environment = {**os.environ, **hub.environment, **variables}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert message in done.stderr.splitlines()[-1]
    assert not hub.files(repo)
