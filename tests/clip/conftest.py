import shutil

import pytest

from tests.support.clip import save_open_clip, save_transformers
from tests.support.clip_hub import writable_hub


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return save_transformers(tmp_path_factory.mktemp("clip"), "clip")


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return save_transformers(tmp_path_factory.mktemp("siglip"), "siglip")


@pytest.fixture(scope="session")
def tiny_open_clip(tmp_path_factory):
    return save_open_clip(tmp_path_factory.mktemp("open-clip"))


@pytest.fixture(scope="session")
def tiny_export(tiny_siglip, tmp_path_factory):
    from pipeline.clip.openvino.model import OpenVinoClip

    folder = tmp_path_factory.mktemp("export")
    OpenVinoClip.load(tiny_siglip).save(folder)
    return folder


@pytest.fixture
def copy(tmp_path):
    """Copies a model, for a test to damage."""
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def hub(tmp_path):
    with writable_hub(tmp_path / "hf-home") as stand_in:
        yield stand_in
