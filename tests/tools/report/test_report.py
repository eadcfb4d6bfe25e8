import base64
import io
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from pipeline.output.layout import Output
from pipeline.storage import Storage
from pipeline.tools.report import sampling
from pipeline.tools.report.page import make_report
from tests.support.checkpoints import edited_tensors
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, make_corpus, read_tar, write_tar
from tests.support.operating import snapshot, tokenize

MARKUP = "<script>alert(1)</script>\"'><img src=x onerror=y>{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self, format):
        sources = (attributes["src"] for tag, attributes in self.elements if tag == "img")
        encoded = (s.partition(",")[2] for s in sources if s.startswith(f"data:image/{format}"))
        return [Image.open(io.BytesIO(base64.b64decode(text))) for text in encoded]


def report(output):
    file = output.with_name("report.html")
    done = shardtok_here("report", output, "--html", file, "--json")
    assert done.returncode == 0, done.stderr
    return Page(file.read_text()), done


def test_the_page_has_the_outputs_own_figures_and_needs_no_network(corpus, tiny_model):
    output = tokenize(corpus, tiny_model)
    before, (page, done) = snapshot(output), report(output)
    assert snapshot(output) == before
    members = [item for tar in output.glob("*.tar") for item in read_tar(tar).items()]
    grids = [np.load(io.BytesIO(data)) for name, data in members if name.endswith(".npy")]
    counts = np.array([*Counter(np.concatenate([grid.ravel() for grid in grids])).values()])
    shares = counts / counts.sum()
    perplexity = pytest.approx(2 ** -(shares * np.log2(shares)).sum())
    expected = {"tokens": counts.sum(), "used": len(counts), "perplexity": perplexity}
    assert (done.json["codebook"], done.json["warnings"]) == (expected, [])
    for words in (f"{counts.sum():,}", "Throughput", "decode", "8 × 8", "caption 0030002"):
        assert words in page.text
    sizes = [picture.size for picture in page.pictures("png")]
    assert [(16 * w, 16 * h) for w, h in sizes] == [each.size for each in page.pictures("jpeg")]
    assert len(sizes) == 12
    links = [a[name] for _, a in page.elements for name in ("src", "href") if name in a]
    assert all(link.startswith("data:") for link in links)
    assert "url(" not in page.text and "@import" not in page.text


def test_captions_keys_names_and_errors_stay_text(tmp_path, tiny_model):
    name = MARKUP.replace("/", "")
    members = {f"{name}\udcff.jpg": image_bytes(), f"{name}\udcff.txt": MARKUP.encode() + b"\xff"}
    write_tar(tmp_path / name / f"{name}.tar", {**members, f"b{name}.jpg": MARKUP.encode()})
    (tmp_path / name / "page.tar").write_text(MARKUP)
    page, _ = report(tokenize(tmp_path / name, tiny_model, output=tmp_path / f"out{name}"))
    assert MARKUP in page.text
    assert "corrupt_image" in page.text and "not_a_tar" in page.text
    assert all(tag != "script" and "onerror" not in given for tag, given in page.elements)


def test_a_collapsed_codebook_is_warned_of(corpus, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with edited_tensors(model) as tensors:
        tensors["model.vqmodel.quant_conv.weight"] *= 1e-4
    page, done = report(tokenize(corpus, model))
    assert "looks collapsed" in page.text and "looks collapsed" in done.stderr


@pytest.mark.parametrize(("keep_images", "images"), [(False, 0), (True, 12)])
def test_without_the_inputs_the_token_maps_remain(corpus, tiny_model, keep_images, images):
    output = tokenize(corpus, tiny_model, keep_images=keep_images)
    shutil.rmtree(corpus)
    page, _ = report(output)
    assert (len(page.pictures("png")), len(page.pictures("jpeg"))) == (12, images)
    assert ("the input could not be read" in page.text) != keep_images


def test_a_damaged_shard_is_named_and_an_empty_output_says_so(corpus, tiny_model, tmp_path):
    output = tokenize(corpus, tiny_model)
    (output / "00002.tar").write_bytes(b"x" * (output / "00002.tar").stat().st_size)
    assert "Damaged: 00002.tar" in report(output)[0].text
    for shard in output.glob("*.tar"):
        shard.unlink()
    assert "No shard is finished yet" in report(output)[0].text


def test_the_cost_does_not_grow_with_samples_or_shards(tmp_path, tiny_model, monkeypatch):
    for name, value in {"MOST_RECEIPTS": 3, "MOST_SHARDS": 2, "MOST_SAMPLES": 12}.items():
        monkeypatch.setattr(sampling, name, value)
    costs = []
    for shards, samples in [(3, 7), (9, 14)]:
        corpus = make_corpus(tmp_path / str(shards) / "corpus", shards, samples)
        folder, requests = tokenize(corpus, tiny_model, view="square:32"), []
        storage = Storage(on_activity=requests.append)
        made = make_report(Output(str(folder), storage), Storage())
        costs.append((len(requests), made.figures["codebook"]["tokens"]))
    assert costs[0] == costs[1]


def test_the_page_cannot_replace_a_file_of_the_output(corpus, tiny_model):
    output = tokenize(corpus, tiny_model)
    for target in (output / "00000.tar", output / "index.json", corpus):
        assert shardtok_here("report", output, "--html", target).returncode == 2
    assert shardtok_here("verify", output).returncode == 0
