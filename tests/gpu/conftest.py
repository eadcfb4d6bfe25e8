"""These tests need a CUDA device, and no more than torch, safetensors, NumPy, Pillow and pytest."""

import pytest
import torch

from pipeline.model.config import TokenizerConfig
from pipeline.model.generate import generate_checkpoint
from tests.support.checkpoints import engine_for


@pytest.fixture(scope="session", autouse=True)
def gpu(pytestconfig):
    if not torch.cuda.is_available():
        asked_for = pytestconfig.getoption("markexpr") == "gpu"
        (pytest.exit if asked_for else pytest.skip)("PyTorch sees no CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def wide_model(gpu, tmp_path_factory):
    """The published shapes with four blocks, so that the kernels are those of a real run."""
    folder = tmp_path_factory.mktemp("wide-model")
    generate_checkpoint(folder, **vars(TokenizerConfig(depth=4)))
    return folder


@pytest.fixture(scope="session")
def tuned(gpu, wide_model):
    return engine_for(wide_model, gpu)


@pytest.fixture(scope="session")
def compiled(gpu, wide_model):
    return engine_for(wide_model, gpu, fused=False)


@pytest.fixture(scope="session")
def exact(gpu, wide_model):
    return engine_for(wide_model, gpu, precision="fp32", compile=False)
