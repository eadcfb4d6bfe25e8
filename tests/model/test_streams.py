"""The GPU's choreography on a CPU: stand-ins with PyTorch's signatures note what is queued."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from pipeline.model.llada.engine import load_quantizer
from pipeline.model.streams import CudaStreams
from tests.support.checkpoints import engine_for, flat, noise_images


@pytest.fixture
def gpu(monkeypatch, tiny_model):
    gpu = SimpleNamespace(engine=engine_for(tiny_model), log=[], wait=lambda: None)
    compute, side = (create_autospec(torch.cuda.Stream, instance=True) for _ in range(2))
    real_event = torch.cuda.Event

    def event(enable_timing, blocking=False):
        made = create_autospec(real_event, instance=True)
        made.record.side_effect = lambda on: gpu.log.append("mark" if on is compute else "astray")
        made.synchronize.side_effect = lambda: gpu.wait() if blocking else pytest.fail("it spins")
        made.elapsed_time.return_value = 250.0
        return made

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: side)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: compute)
    monkeypatch.setattr(
        torch.cuda, "stream", lambda on: nullcontext(on is side and gpu.log.append("copy"))
    )
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    engine = gpu.engine
    engine._streams = CudaStreams(engine.lock, engine.device)
    engine.quantizer = load_quantizer(engine._checkpoint, engine.device, fp16_shortlist=True)
    gpu.watch = engine.encoder.blocks[0].fc1.register_forward_pre_hook
    return gpu


def test_copies_take_the_side_stream_and_kernels_give_the_cpus_ids(gpu, tiny_model):
    gpu.watch(lambda *_: gpu.log.append("kernels"))
    encoded = gpu.engine.encode_pixels(noise_images())
    assert gpu.log == ["copy", "mark", "kernels", "mark", "copy", "copy"]
    wanted = engine_for(tiny_model).encode_pixels(noise_images())
    assert np.array_equal(flat(encoded.ids), flat(wanted.ids)) and encoded.seconds == 0.25


def test_the_next_batch_is_queued_while_the_device_still_works(gpu):
    threads = set()
    gpu.watch(lambda *_: threads.add(threading.current_thread()))
    gpu.wait = threading.Barrier(2, timeout=60).wait  # Neither ends before both are queued.
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(gpu.engine.encode_pixels, [noise_images([(2, 2)])] * 2))
    assert np.array_equal(*(result.ids for result in results)) and len(threads) == 1


def test_a_batch_that_did_not_fit_is_freed_before_its_halves_run(gpu):
    failed, still_held = [], []

    def allocate(layer, inputs):
        still_held.extend(tensor() is not None for tensor in failed)
        if len(inputs[0]) > 16:
            failed.append(weakref.ref(inputs[0]))
            raise torch.OutOfMemoryError("full")

    gpu.watch(allocate)
    assert gpu.engine.encode_pixels(noise_images([(4, 4)] * 2)).splits == 1
    assert still_held == [False, False]
