import json
import subprocess
import sys

import pytest
from safetensors import safe_open

from tests.support.checkpoints import weights_path

GENERATE = """
import sys
from pipeline.model.checkpoint import save_checkpoint
from pipeline.model.config import TokenizerConfig
from pipeline.model.generate import generate_tensors
save_checkpoint(sys.argv[1], TokenizerConfig(), generate_tensors(TokenizerConfig()))
"""
LOAD = """
import json, re, sys, torch
from PIL import Image
from pipeline import ImageTokenizer
tokenizer = ImageTokenizer(sys.argv[1], "cpu", getattr(torch, sys.argv[2]))
ids = tokenizer.encode(Image.radial_gradient("L").resize((96, 64)))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([peak, ids]))
"""
PARAMETERS = 1_199_457_280


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_published_shapes_load_in_under_one_and_a_half_times_their_size(tmp_path):
    subprocess.run([sys.executable, "-c", GENERATE, tmp_path], check=True)
    try:
        with safe_open(weights_path(tmp_path), "pt") as file:
            assert len(file.keys()) == 488
        for dtype, size in ("float32", 4), ("bfloat16", 2):
            printed = subprocess.check_output([sys.executable, "-c", LOAD, tmp_path, dtype])
            peak, ids = json.loads(printed)
            print(f"{dtype}: the process peaks at {peak / size / PARAMETERS:.2f} times the weights")
            assert peak < 1.5 * size * PARAMETERS
            assert len(ids) == 24 and len(set(ids)) > 4 and 0 <= min(ids) <= max(ids) < 16384
    finally:
        weights_path(tmp_path).unlink()
