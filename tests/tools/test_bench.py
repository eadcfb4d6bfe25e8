from dataclasses import replace
from functools import partial

import pytest

from pipeline.images.resize import resize_in_use
from pipeline.model.generate import TINY
from pipeline.tools import bench
from tests.support.commands import shardtok_here


@pytest.fixture
def small(monkeypatch):
    """A small model of six blocks stands for the published one."""
    config = replace(TINY, depth=6)
    monkeypatch.setattr(bench, "PUBLISHED", config)
    monkeypatch.setattr(bench, "generate_jpegs", partial(bench.generate_jpegs, 4))
    monkeypatch.setattr(bench, "MATRIX_ON_A_CPU", (128, 1e7))
    return config


def run(*flags):
    done = shardtok_here("bench", "--device=cpu", "--view=square:256", *flags)
    assert done.returncode == 0, done.stderr
    return done


def test_a_few_blocks_give_the_rate_of_the_whole_model(small):
    result = run("--json").json
    assert (result["blocks"], result["blocks_run"], result["resize"]) == (6, 2, resize_in_use())
    assert result["tflops"] * 1e12 == pytest.approx(result["images_per_second"] * small.flops(256))
    assert result["tokens_per_second"] == pytest.approx(256 * result["images_per_second"])
    assert (result["agreement"], result["cores"] >= 1) == (None, True)
    assert "an estimate for 6 blocks, from timing 2" in run().stdout


def test_a_half_type_is_compared_with_float32(small, tiny_model):
    result = run("--json", "--model", tiny_model, "--precision=bf16").json
    assert (result["model"], result["compared_tokens"]) == (str(tiny_model), 4 * 256)
    assert 0.9 < result["agreement"] < 1


def test_plan_takes_the_command_that_bench_suggests(small, corpus, tiny_model):
    text = run("--model", tiny_model).stdout
    suggested = text.rpartition("shardtok ")[2].replace("URL", str(corpus)).split()
    planned = shardtok_here(*suggested, "--model", tiny_model, "--view=square:256", "--json").json
    expected = float(suggested[-1]) * 1e12 / TINY.flops(256) * 256
    assert planned["estimate"]["tokens_per_second"] == pytest.approx(expected)
    assert "an estimate" not in text


@pytest.mark.slow
def test_it_runs_in_the_published_shapes_without_a_download():
    result = run("--json").json
    assert (result["model"], result["blocks"], result["tflops"] > 0) == (None, 40, True)
