"""Two OpenVINO graphs, compiled on first use for one device at a stated precision."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.clip.openvino.graphs import weight_type
from pipeline.clip.openvino.libraries import last_line, shared_core
from pipeline.errors import UsageError

PRECISIONS = {"auto": "f32", "fp32": "f32", "fp16": "f16", "bf16": "bf16"}
BATCH_SIZE = 8
# With int8 weights, activations quantized in groups of 32 double the speed at the same cosines.
# Groups of 256 are somewhat faster, and treble the error.
ACTIVATION_GROUP = 32
GROUP_PROPERTY = "DYNAMIC_QUANTIZATION_GROUP_SIZE"


@dataclass(frozen=True)
class Runtime:
    device: str = "CPU"
    precision: str = "auto"
    threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise UsageError(
                f"unknown precision {self.precision!r}. Choose auto, fp32, fp16 or bf16."
            )
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads is {self.threads}, and must be at least 1.")

    def compile(self, graph: Any) -> Any:
        on_cpu = {
            "INFERENCE_NUM_THREADS": self.threads or 0,
            # By default every process pins its threads to the same first cores.
            "ENABLE_CPU_PINNING": False,
            GROUP_PROPERTY: ACTIVATION_GROUP if self.precision == "auto" else 0,
        }
        properties = {
            # Without the precision, a CPU with bf16 instructions would use them.
            "INFERENCE_PRECISION_HINT": PRECISIONS[self.precision],
            "PERFORMANCE_HINT": "LATENCY",
            "DEVICE_PROPERTIES": {"CPU": on_cpu},
        }
        if self.cache_dir is not None:
            properties["CACHE_DIR"] = os.fspath(self.cache_dir)
        core = shared_core()
        try:
            return core.compile_model(graph, self.device.upper(), properties)
        except RuntimeError as error:
            raise UsageError(
                f"OpenVINO cannot compile for the device {self.device}: {last_line(error)}. "
                f"The devices here are {', '.join(core.available_devices)}."
            ) from error


class OpenVinoTowers:
    """`graphs` has the key "image", "text" or both. It never changes: make new towers instead."""

    def __init__(self, graphs: Mapping[str, Any], runtime: Runtime) -> None:
        self.graphs = graphs
        self.runtime = runtime
        self._compiled: dict[str, Any] = {}
        self._compiling = threading.Lock()

    @property
    def batch_size(self) -> int:
        return self.fixed_batch_size or BATCH_SIZE

    @property
    def fixed_batch_size(self) -> int | None:
        rows = next(iter(self.graphs.values())).input().partial_shape[0]
        return rows.get_length() if rows.is_static else None

    @property
    def details(self) -> dict[str, str | int]:
        """What OpenVINO really uses: on a CPU that lacks a half type, it falls back to fp32."""
        tower = next(iter(self.graphs))
        compiled = self.compiled(tower)
        details: dict[str, str | int] = {
            "backend": "openvino",
            "device": self.runtime.device.upper(),
            "weights": weight_type(self.graphs[tower]),
        }
        offered = compiled.get_property("SUPPORTED_PROPERTIES")
        if "INFERENCE_PRECISION_HINT" in offered:
            used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            details["precision"] = {"f32": "fp32", "f16": "fp16"}.get(used, used)
        if "INFERENCE_NUM_THREADS" in offered:
            details["threads"] = compiled.get_property("INFERENCE_NUM_THREADS")
        if details["weights"] == "int8" and GROUP_PROPERTY in offered:
            details["activation_group"] = compiled.get_property(GROUP_PROPERTY)
        return details

    def embed_pixels(self, pixel_values: np.ndarray) -> np.ndarray:
        return self._run("image", pixel_values)

    def embed_ids(self, input_ids: np.ndarray) -> np.ndarray:
        return self._run("text", input_ids)

    def compiled(self, tower: str) -> Any:
        if tower not in self.graphs:
            raise UsageError(f"this model was loaded or saved without its {tower} tower.")
        with self._compiling:
            if tower not in self._compiled:
                self._compiled[tower] = self.runtime.compile(self.graphs[tower])
            return self._compiled[tower]

    def _run(self, tower: str, inputs: np.ndarray) -> np.ndarray:
        count = len(inputs)
        if (rows := self.fixed_batch_size) and count < rows:
            inputs = np.concatenate([inputs, inputs[-1:].repeat(rows - count, axis=0)])
        # A request of its own makes the call safe from several threads.
        return self.compiled(tower).create_infer_request().infer(inputs)[0][:count]
