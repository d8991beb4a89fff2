"""OpenVINO on the CPU, as a peer for benchmarks. It reads both ONNX and TFLite."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from samebits.ir import Array, Shape
from samebits.runners.runtime import Runtime, import_runtime


class OpenVino(Runtime):
    def __init__(self, model: Path, shapes: Mapping[str, Shape], threads: int = 1):
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        core = import_runtime("openvino").Core()
        graph = core.read_model(model)
        graph.reshape({name: list(shape) for name, shape in shapes.items()})
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",  # it would use bfloat16 where the CPU has that
            "ENABLE_CPU_PINNING": False,
        }
        self._request = core.compile_model(graph, "CPU", config).create_infer_request()

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        return list(self._request.infer(inputs, share_inputs=True).to_tuple())
