"""Making and changing OpenVINO graphs. Each function leaves its argument as it was."""

from __future__ import annotations

import logging
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.clip.openvino.libraries import import_nncf, import_openvino, last_line, shared_core
from pipeline.clip.quiet import quiet_transformers
from pipeline.errors import UsageError

WEIGHT_TYPES = ("fp32", "fp16", "int8")
INPUT_NAMES = {"image": "pixel_values", "text": "input_ids"}


def convert(name: str, tower: Any, example: np.ndarray) -> Any:
    """Traces a PyTorch tower with free sizes, so that `reshape` can choose them later."""
    import torch

    free = [-1, 3, -1, -1] if name == "image" else [-1, -1]
    with warnings.catch_warnings(), quiet_transformers(), torch.no_grad():
        # The libraries' checks of shapes become constants, and the tracer warns of each.
        warnings.simplefilter("ignore")
        try:
            graph = import_openvino().convert_model(
                tower, example_input=torch.from_numpy(example), input=[free]
            )
        except Exception as error:  # Tracing runs the network's own code, which may raise anything.
            raise UsageError(
                f"OpenVINO cannot convert this model's {name} tower: {last_line(error)}. "
                "Use the model as it is, with PyTorch."
            ) from error
    graph.input().tensor.set_names({INPUT_NAMES[name]})
    graph.output().tensor.set_names({f"{name}_embeds"})
    return reshape(graph, (-1, *example.shape[1:]))


def reshape(graph: Any, shape: tuple[int, ...]) -> Any:
    graph = graph.clone()
    try:
        graph.reshape(list(shape))
    except RuntimeError as error:
        raise UsageError(
            f"this model cannot take {graph.input().any_name} of the shape {list(shape)}, most "
            f"likely because its table of positions has another size: {last_line(error)}."
        ) from error
    return graph


def compress(graph: Any, weights: str) -> Any:
    """Stores the weights in a narrower type."""
    if weights == "fp32" or weight_type(graph) == weights:
        return graph
    if weights == "int8":
        # NNCF reports on standard output, which is for results.
        with redirect_stdout(sys.stderr):
            nncf = import_nncf()
            nncf.set_log_level(logging.WARNING)
            return nncf.compress_weights(graph.clone(), mode=nncf.CompressWeightsMode.INT8_ASYM)
    # Saving is OpenVINO's only public way to halve weights.
    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        file = Path(folder, "graph.xml")
        import_openvino().save_model(graph, file, compress_to_fp16=True)
        return read(file)


def weight_type(graph: Any) -> str:
    """The type of the graph's largest tensor."""
    constants = (node for node in graph.get_ops() if node.get_type_name() == "Constant")
    name = max(constants, key=lambda node: np.prod(node.shape)).get_element_type().get_type_name()
    return {"f32": "fp32", "f16": "fp16", "u8": "int8"}.get(name, name)


def read(xml: Path) -> Any:
    return shared_core().read_model(xml)


def write(graph: Any, xml: Path) -> None:
    import_openvino().save_model(graph, xml, compress_to_fp16=False)
