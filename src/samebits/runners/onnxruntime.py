"""ONNX Runtime on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from samebits.ir import Array
from samebits.runners.runtime import Runtime, import_runtime

FUSE_INT8 = {"session.qdqisint8allowed": "1"}
"""On x86, ONNX Runtime otherwise leaves many int8 layers in float."""

NO_PAIR_SATURATION = {"session.x64quantprecision": "1"}
"""Without VNNI it otherwise clips pairs of uint8 by int8 products."""


class OnnxRuntime(Runtime):
    def __init__(
        self, model: Path | bytes, threads: int = 1, config: Mapping[str, str] | None = None
    ):
        ort = import_runtime("onnxruntime", "onnxruntime")
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        for key, value in (config or {}).items():
            options.add_session_config_entry(key, value)
        self.session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        outputs: list[Array] = self.session.run(None, inputs)
        return outputs
