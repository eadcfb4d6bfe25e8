import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.tools.token_map import codebook_palette, token_map
from tests.support.commands import free_ports, shardtok, shardtok_here
from tests.support.corpus import read_tar, shard_bytes

pytest.importorskip("skimage")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A newcomer with no network, and with RAY_ADDRESS left over from other work."""
    folder = tmp_path_factory.mktemp("newcomer")
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(folder / "empty"),
        "RAY_ADDRESS": f"127.0.0.1:{free_ports(1)[0]}",
    }
    done = shardtok("demo", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    return folder / "demo", done


def test_without_the_hub_it_says_so_and_still_ends_with_tokens_and_a_picture(first):
    demo, done = first
    assert "seeded random weights" in done.stderr and "not LLaDA2.0-Uni's" in done.stdout
    assert str(demo / "tokens") in done.stdout and str(demo / "token-maps.png") in done.stdout
    assert list(shard_bytes(demo / "tokens")) == ["00000.tar", "00001.tar", "00002.tar"]
    assert {"coffee.tokens.npy", "coffee.txt"} < set(read_tar(demo / "tokens" / "00000.tar"))
    colours = Image.open(demo / "token-maps.png").crop((300, 130, 520, 340)).getcolors()
    assert len(colours) > 30  # The first token map, and at most one colour for each of 256 codes.


def test_a_rerun_does_no_shard_again_even_after_a_move(first, tmp_path):
    moved = shutil.copytree(first[0], tmp_path / "my demo")
    (moved / "token-maps.png").unlink()
    again = shardtok_here("demo", "--to", moved, "--json").json
    assert (again["shards"]["done"], again["shards"]["processed"]) == (3, 0)
    assert again["samples"]["written"] == 12
    assert (moved / "token-maps.png").read_bytes() == (first[0] / "token-maps.png").read_bytes()


def test_the_commands_that_it_suggests_work(first):
    lines = [line.partition(" shardtok ")[2] for line in first[1].stdout.splitlines()[-2:]]
    run, report = map(shlex.split, lines)
    assert shardtok_here(*run, "--json").json["shards"]["processed"] == 0
    assert shardtok_here(*report).returncode == 0 and (first[0] / "report.html").exists()


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "tokens").mkdir()
    done = shardtok_here("demo", "--to", tmp_path)
    assert done.returncode == 2 and "not the demo's" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["tokens"]


@pytest.mark.slow
def test_with_the_hub_it_fits_siglip(siglip, tmp_path):
    done = shardtok("demo", "--json", cwd=tmp_path)
    assert done.returncode == 0 and done.json["samples"]["written"] == 12
    assert siglip in (tmp_path / "demo/model/image_tokenizer/README.md").read_text()


def test_a_token_map_gives_an_id_one_colour_and_similar_codes_similar_ones():
    ids = np.array([[0, 1, 2], [2, 1, 0]], np.uint16)
    pixels = np.asarray(token_map(ids, cell=4))
    assert pixels.shape == (8, 12, 3) and np.array_equal(pixels, pixels[::-1, ::-1])
    assert len(np.unique(pixels.reshape(-1, 3), axis=0)) == 3
    codes = np.random.default_rng(0).normal(size=(100, 8))
    palette = codebook_palette(np.concatenate([codes, codes + 1e-3])).astype(int)
    assert np.abs(palette[:100] - palette[100:]).max() < 10 < palette.std()


def test_the_manuals_example_runs(first, monkeypatch):
    manual = Path(__file__).parents[2] / "docs" / "tokenizer.md"
    (example,) = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    monkeypatch.chdir(first[0].parent)
    exec(example, names := {})
    assert len(set(names["ids"])) > 4
