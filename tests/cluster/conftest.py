from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture
def load():
    """Reads a YAML file of the repository."""
    return lambda name: yaml.safe_load((ROOT / name).read_text())
