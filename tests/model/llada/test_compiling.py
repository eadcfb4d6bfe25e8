import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pipeline.model.generate import generate_checkpoint
from tests.support.checkpoints import engine_for, flat, noise_images, overflow_on_white

# Among them one token, and as many as the model is wide.
BATCHES = [[(3, 5), (2, 2)], [(1, 1)], [(6, 8)], [(1, 2)], [(40, 60), (9, 9)]]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def backend(monkeypatch):
    """Puts another backend behind the real tracer and its guards, and spares a C++ build."""
    real = torch.compile

    def use(function):
        def compile(model, options, **others):
            return real(model, backend=function, **others)

        monkeypatch.setattr(torch, "compile", compile)

    return use


def assert_same_ids(engine, eager, share=1.0):
    batches = [noise_images(grids) for grids in BATCHES]
    with ThreadPoolExecutor(1) as other_thread:
        got = [other_thread.submit(engine.encode_pixels, batch).result() for batch in batches]
    wanted = [eager.encode_pixels(batch) for batch in batches]
    equal = [flat(a.ids) == flat(b.ids) for a, b in zip(got, wanted, strict=True)]
    assert np.concatenate(equal).mean() >= share


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_two_graphs_serve_every_block_and_shape(model, backend, precision):
    graphs, white = [], overflow_on_white(model)
    backend(lambda graph, inputs: graphs.append(graph) or graph)
    engine = engine_for(model, compile=True, precision=precision)
    assert_same_ids(engine, engine_for(model, precision=precision))
    with torch.inference_mode():
        assert engine.encode_pixels([white]).widened == (precision == "fp16")
    assert len(graphs) == 2 and engine.details["compiled"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(("precision", "share"), [("fp32", 1.0), ("fp16", 0.99)])
def test_inductors_code_gives_eager_ids_and_is_never_built_again(tmp_path, precision, share):
    from torch._dynamo.utils import counters

    counters.clear()
    generate_checkpoint(tmp_path, hidden_size=512, num_heads=4, depth=1)  # Eager code uses oneDNN.
    engine = engine_for(tmp_path, compile=True, precision=precision)
    assert_same_ids(engine, engine_for(tmp_path, precision=precision), share)
    assert counters["stats"]["unique_graphs"] == 2 and engine.details["compiled"]


def no_compiler(graph, inputs):
    raise OSError("no C compiler")


def miscompile(graph, inputs):
    return lambda *arguments: [-each for each in graph(*arguments)]


def break_later(graph, inputs):
    calls = []

    def run(*arguments):
        calls.append(None)
        if len(calls) > 2:
            raise RuntimeError("the kernel cache vanished")
        return graph(*arguments)

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(no_compiler, "no C compiler"), (miscompile, "away from eager"), (break_later, "vanished")],
)
def test_a_failing_compiler_falls_back_to_eager_aloud(tiny_model, backend, caplog, fault, cause):
    backend(fault)
    engine = engine_for(tiny_model, compile=True)
    assert_same_ids(engine, engine_for(tiny_model))
    assert not engine.details["compiled"]
    assert caplog.text.count("runs eagerly") == 1 and cause in caplog.text
