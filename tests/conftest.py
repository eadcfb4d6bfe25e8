"""Fixtures import what they need on use, so that the GPU tests run with little more than torch."""

import contextlib
import functools
import os
from pathlib import Path

import pytest

from pipeline.execution.loopback import stay_on_loopback

ROOT = Path(__file__).parent.parent
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP_FILES = (
    *("config.json", "preprocessor_config.json", "model.safetensors", "spiece.model"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)

pytest.register_assert_rewrite("tests.support.slips")
stay_on_loopback()
for name in ("RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
# Two test processes share the cores, and Ray's workers would otherwise give way to the other one.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# Workers and commands started by a test import `tests.support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("the reference files in ../shared are absent")
    return folder


@pytest.fixture(scope="session")
def siglip():
    from huggingface_hub import hf_hub_download

    try:
        # File by file, as the product fetches, since a mirror of the hub may list no trees.
        for name in SIGLIP_FILES:
            hf_hub_download(SIGLIP, name)
    except Exception as error:
        pytest.skip(f"cannot download {SIGLIP}: {type(error).__name__}")
    return SIGLIP


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from pipeline.model.generate import generate_checkpoint

    folder = tmp_path_factory.mktemp("tiny-model")
    generate_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a name in `families.NAMES` to its tiny checkpoint and its library's model."""
    from tests.support.families import generate

    return functools.cache(lambda name: generate(name, tmp_path_factory.mktemp("family")))


@pytest.fixture
def corpus(tmp_path):
    """Four shards of six samples, each with jpg, txt and json."""
    from tests.support.corpus import make_corpus

    return make_corpus(tmp_path / "corpus")


@pytest.fixture(scope="session")
def s3_endpoint():
    from tests.support.s3 import environment, s3_server

    with s3_server() as endpoint, pytest.MonkeyPatch.context() as patch:
        for name, value in environment(endpoint).items():
            patch.setenv(name, value)
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """The URL of a new bucket."""
    from tests.support.s3 import new_bucket

    return new_bucket(s3_endpoint)


@pytest.fixture(scope="session")
def ray_address(s3_endpoint):
    """A one-node Ray with two cores, whose workers can reach the S3 server."""
    from tests.support.cluster import ray_cluster

    with ray_cluster(num_cpus=2) as cluster:
        yield cluster.address


@pytest.fixture
def proxy(s3_endpoint):
    from tests.support.proxy import proxy_to

    with proxy_to(s3_endpoint) as server:
        yield server


@pytest.fixture
def job(corpus, tiny_model, tmp_path):
    """Runs the real job on `corpus` around a simulated device. Its keywords are the job's."""
    from tests.support.standin import simulate

    def run(**options):
        defaults = {"input": corpus, "output": tmp_path / "out", "model": tiny_model}
        return simulate(**{**defaults, "executor": "inline", **options})

    return run


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """For tests that name lists, whose indexes are kept in the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def clean(job, tmp_path_factory):
    """The tars of an undisturbed run."""
    from tests.support.corpus import shard_bytes

    def run(**options):
        folder = tmp_path_factory.mktemp("clean")
        assert job(output=folder, **options).exit_status == 0
        return shard_bytes(folder)

    return run
