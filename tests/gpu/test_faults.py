import subprocess
import sys

import pytest
import torch

from tests.support.checkpoints import flat, noise_images

pytestmark = pytest.mark.gpu


def test_a_batch_that_does_not_fit_is_split(gpu, tuned):
    images = noise_images([(32, 32)] * 128)  # One layer's activations alone take 1.6 GB.
    wanted = flat(tuned.encode_pixels([image]).ids[0] for image in images)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(gpu) + 1e9
    total = torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed / total, gpu)
    try:
        encoded = tuned.encode_pixels(images)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
    assert encoded.splits > 0 and (flat(encoded.ids) == wanted).mean() >= 0.99


def test_a_failed_kernel_is_a_device_error(tiny_model):
    """In another process, since the device is of no use to it afterwards."""
    script = """
import sys, torch
from pipeline.errors import DeviceError
from tests.support.checkpoints import engine_for, noise_images
engine = engine_for(sys.argv[1], "cuda", compile=False, fused=False)
beyond = torch.tensor([10**6], device="cuda")
engine.encoder.blocks[1].fc1.register_forward_hook(lambda _, __, y: y + y[beyond])
try:
    engine.encode_pixels(noise_images())
except DeviceError as error:
    print("condemned:", error, flush=True)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model], capture_output=True, text=True
    )
    assert "condemned:" in done.stdout and done.returncode == 0, done.stderr
