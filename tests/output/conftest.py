import shutil
from pathlib import Path

import pytest

from pipeline.output.layout import Output
from pipeline.output.manifest import read_manifest
from pipeline.output.state import read_state


@pytest.fixture
def folder(tmp_path):
    """The released output: `a.tar` and `part/b.tar` are done, with two samples each."""
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/output", tmp_path / "out")


@pytest.fixture
def look(folder):
    output = Output.at(str(folder))
    return lambda: read_state(output, read_manifest(output))
