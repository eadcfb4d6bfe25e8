import io
import json
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipeline.clip.source import locate_clip
from pipeline.clip.stage import ClipStage
from pipeline.errors import UsageError
from tests.support.clip import TEXTS, by_transformers, pictures


def score(stage, captions):
    return stage.score([stage.preprocess(image) for image in pictures()], captions)


def test_the_score_is_the_cosine_of_each_image_and_its_own_caption(tiny_clip):
    captions = [TEXTS[0], TEXTS[1], TEXTS[0]]
    want = by_transformers(tiny_clip, pictures(), captions)

    scored = score(ClipStage(locate_clip(tiny_clip)), captions)

    cosines = (want.image_embeds * want.text_embeds).sum(dim=1)
    assert_allclose([each.score for each in scored], cosines, atol=1e-5)
    assert [list(each.fields) for each in scored] == [["clip.json"]] * 3
    assert json.loads(scored[1].fields["clip.json"]) == {"score": scored[1].score}


def test_an_image_without_a_caption_has_labels_and_an_embedding_but_no_score(tiny_siglip):
    stage = ClipStage(
        locate_clip(tiny_siglip), labels=["cat", "dog"], template="a {}", embeddings=True
    )
    want = by_transformers(tiny_siglip, pictures(), ["a cat", "a dog"])

    bare, captioned, blank = scored = score(stage, [None, "a dog", " \n"])

    assert (bare.score, blank.score) == (None, None)
    assert list(bare.fields) == list(blank.fields) == ["clip.json", "clip.image.npy"]
    text = np.load(io.BytesIO(captioned.fields["clip.text.npy"]))
    assert_allclose(text, want.text_embeds[1], atol=1e-3)
    for each, embedding, logits in zip(
        scored, want.image_embeds, want.logits_per_image, strict=True
    ):
        image = np.load(io.BytesIO(each.fields["clip.image.npy"]))
        assert image.dtype == text.dtype == "<f2"
        assert_allclose(image, embedding, atol=1e-3)
        ranked = sorted(zip(logits.sigmoid().tolist(), ["cat", "dog"], strict=True), reverse=True)
        assert json.loads(each.fields["clip.json"])["labels"] == [
            {"label": label, "score": pytest.approx(value, abs=1e-5)} for value, label in ranked
        ]


def test_a_batch_may_be_empty_or_have_no_caption_at_all(tiny_siglip):
    stage = ClipStage(locate_clip(tiny_siglip))
    assert stage.score([], []) == []
    assert [each.fields for each in score(stage, [None] * 3)] == [
        {"clip.json": b'{"score": null}'}
    ] * 3


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_cut_file_stops_the_stage_before_its_first_sample(tiny_siglip, copy, file):
    folder = copy(tiny_siglip)
    (folder / file).write_bytes((folder / file).read_bytes()[:-50])
    with pytest.raises(UsageError, match="cannot be loaded"):
        ClipStage(locate_clip(folder))


def test_texts_are_tokenized_before_the_device_is_taken(tiny_siglip, monkeypatch):
    stage, events = ClipStage(locate_clip(tiny_siglip)), []
    kind = type(stage._model.tokenizer)
    tokenize = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *given: events.append("text") or tokenize(*given))

    @contextmanager
    def on_device():
        events.append("device")
        yield

    stage.score([stage.preprocess(image) for image in pictures()], TEXTS[:1] * 3, on_device)
    assert events == ["text", "device"]
