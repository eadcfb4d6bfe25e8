import logging
import shutil

import pytest


@pytest.fixture
def model(tiny_model, tmp_path):
    """A copy of the tiny checkpoint that the test may change."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", True)
