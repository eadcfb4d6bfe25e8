"""`--encoder`, with the example of docs/encoders.md."""

import io
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.errors import DeviceError, ShardError, UsageError
from pipeline.model.families import locate_encoder
from pipeline.model.spec import LoadOptions
from pipeline.resources import Resources
from tests.support.checkpoints import noise_images
from tests.support.commands import shardtok_here
from tests.support.corpus import read_tar, write_tar

MANUAL = (Path(__file__).parents[2] / "docs/encoders.md").read_text()
IDS = torch.zeros(1, 2, 3, dtype=torch.int32)


@pytest.fixture
def define(monkeypatch, request):
    """Makes the manual's class importable, with some members replaced, and gives its name."""
    module = ModuleType(re.sub(r"\W", "_", request.node.name))
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def define(**members):
        for name, value in members.items():
            setattr(module.Palette, name, value)
        return f"{module.__name__}:Palette"

    return define


@pytest.fixture
def run(tmp_path, out):
    picture = np.zeros((16, 48, 3), np.uint8)
    picture[:, 16:, 0] = picture[:, 32:] = 255
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    shard = write_tar(tmp_path / "in/a.tar", {"a.png": file.getvalue()})
    flags = "--input", shard, "--output", out, "--executor", "inline"
    return lambda name, *more: shardtok_here("run", *flags, "--encoder", name, *more)


def stored(out, field):
    return np.load(io.BytesIO(read_tar(out / "a.tar")[f"a.{field}.npy"]))


def encode(name, **options):
    with locate_encoder(None, name).load(
        Resources(device="cpu"), LoadOptions(**options)
    ) as encoder:
        return encoder.encode_pixels(noise_images([(2, 3)]))


def test_the_manuals_example_runs_and_its_version_binds_the_output(define, run, out):
    assert run(define(), "--view", "exact").returncode == 0
    assert stored(out, "tokens").tolist() == [[0, 48, 63]]
    assert (
        shardtok_here("verify", out, "--recompute", 1, "--json").json["recompute"]["agreement"] == 1
    )
    refused = run(define(version="2"), "--view", "exact")
    assert refused.returncode == 2 and "version=1" in refused.stderr


def test_plan_counts_the_tokens_and_says_that_the_cost_is_unknown(define, run, tmp_path):
    flags = "--input", tmp_path / "in", "--encoder", define(view="exact"), "--json"
    planned = shardtok_here("plan", *flags).json
    assert planned["estimate"]["tokens"] == 3 and "fp32" in planned["estimate"]["rate_source"]
    assert any("--encoder are not known" in warning for warning in planned["warnings"])


def test_a_model_file_reaches_the_class_and_binds_the_output(define, run, out, tmp_path):
    name, file = define(view="exact"), tmp_path / "colours.pt"
    torch.save(torch.tensor([[255.0] * 3, [0.0] * 3]), file)
    assert run(name, "--model", file).returncode == 0
    assert stored(out, "tokens").tolist() == [[1, 1, 0]]
    torch.save(torch.zeros(3, 3), file)
    assert "pass the same --model" in run(name, "--model", file).stderr


def test_latents_without_a_deviation_get_zeros(define, run, out):
    name = define(codebook_size=None, encode=lambda _, pixels: pixels[:, :, ::16, ::16] / 255)
    assert run(name, "--view", "exact").returncode == 0
    mean, deviation = stored(out, "latents")
    assert mean[:, 0].tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 1]] and not deviation.any()


def test_latents_that_overflow_under_autocast_are_computed_again(define):
    def amplify(_, pixels):
        means = torch.nn.functional.avg_pool2d(pixels.float(), 16)
        return means @ (torch.eye(3) * 1e4) / 1e4

    encoded = encode(define(codebook_size=None, encode=amplify), precision="fp16")
    assert encoded.widened == 1 and np.isfinite(encoded.ids).all()


@pytest.mark.parametrize(
    ("codes", "result", "message"),
    [
        (
            64,
            IDS.numpy(),
            "a ndarray for pixels of the shape [1, 3, 32, 48], but must give a torch",
        ),
        (64, IDS.flatten(1), "must give the shape [1, 2, 3]"),
        (64, IDS.float(), "must give integers"),
        (64, IDS + 64, "the id 64 for pixels"),
        (64, IDS - 1, "must give ids in the range 0 to 63"),
        (None, IDS.float(), "the shape [1, 2, channels, 2, 3] or [1, channels, 2, 3]"),
        (None, IDS[None], "must give floats"),
        (None, -torch.ones(1, 2, 4, 2, 3), "a negative standard deviation"),
        (None, torch.full((1, 4, 2, 3), torch.nan), "not finite"),
    ],
    ids=range(9),
)
def test_a_wrong_result_is_an_error_that_says_what_is_wrong(define, codes, result, message):
    with pytest.raises(ShardError, match=re.escape(message)):
        encode(define(codebook_size=codes, encode=lambda *_: result))


@pytest.mark.parametrize("method", ["__init__", "encode"])
def test_a_mistake_in_the_class_is_named_with_its_line(define, run, method):
    done = run(define(**{method: lambda *_: torch.ones(2) @ torch.ones(3)}), "--view", "exact")
    assert done.returncode == 1
    assert re.search(rf"Palette.{method}\S* ?\S* raised RuntimeError at \S+\.py:\d+", done.stderr)


@pytest.mark.parametrize(
    ("error", "wanted"),
    [
        (torch.OutOfMemoryError("full"), MemoryError),
        (torch.AcceleratorError("an illegal address"), DeviceError),
    ],
)
def test_the_devices_failures_are_not_blamed_on_the_class(define, error, wanted):
    with pytest.raises(wanted):
        encode(define(encode=Mock(side_effect=error)))


def test_a_wrong_result_is_never_stored(define, run, out):
    done = run(define(codebook_size=2), "--view", "exact")
    assert done.returncode and "ids in the range 0 to 1" in done.stdout + done.stderr
    assert not list(out.glob("*.tar"))


@pytest.mark.parametrize("member", ["version", "patch_size", "codebook_size", "encode", "view"])
def test_a_bad_member_is_named_before_the_run(define, member):
    with pytest.raises(UsageError, match=f"has {member} = 0.5. The class must define"):
        locate_encoder(None, define(**{member: 0.5}))
