"""ONNX Runtime on the CPU."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samebits.content import Content, Mapped
from samebits.files import write_with_data
from samebits.ir import Array, DType
from samebits.runners.runtime import Job, Runtime, import_runtime

NO_PAIR_SATURATION = {"session.x64quantprecision": "1"}
"""Without VNNI, ONNX Runtime otherwise clips the sum of each pair of uint8 × int8 products."""

FLOAT_PRODUCTS = {"session.qdq_matmulnbits_accuracy_level": "1"}
"""Otherwise it quantises the float input of a MatMul whose weights DequantizeLinear gives."""

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_NO_PACKING = "session.disable_prepacking"
_BFLOAT16_TENSOR, _BFLOAT16_CODE = "tensor(bfloat16)", 16


def _session(
    model: Path | Content,
    threads: int,
    config: Mapping[str, str] | None,
    level: str = "ORT_ENABLE_ALL",
    save_as: Path | None = None,
    has_arena: bool = True,
) -> Any:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.enable_cpu_mem_arena = has_arena
    if isinstance(model, Mapped) and level == "ORT_DISABLE_ALL":
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # which follows the file's
        options.enable_mem_pattern = False  # or the second run takes a second arena
    options.optimized_model_filepath = str(save_as or "")
    # The weights go beside a saved model, so that editing it does not copy them.
    saving = {_WEIGHTS_FILE: f"{save_as.stem}.weights", _NO_PACKING: "1"} if save_as else {}
    for key, value in {**(config or {}), **saving}.items():
        options.add_session_config_entry(key, value)
    # Merging equal zero points makes them shared, which x64quantprecision cannot cope with.
    disabled = ["ConstantSharing"] if NO_PAIR_SATURATION.keys() & (config or {}).keys() else []
    with _as_files(model) if isinstance(model, Mapped) else nullcontext(model) as given:
        return ort.InferenceSession(
            given, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled
        )


@contextmanager
def _as_files(content: Content) -> Iterator[Path]:
    """ONNX Runtime maps external data, but holds any other weights twice as it loads them."""
    from samebits.formats.onnx.embedded import with_external_data
    from samebits.formats.onnx.for_onnxruntime import with_late_weights

    with tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True) as folder:
        outline, data = with_external_data(content, "data")
        outline = with_late_weights(outline)
        write_with_data(path := Path(folder, "model.onnx"), outline, Path(folder, "data"), data)
        yield path


def _output_names(session: Any) -> list[str]:
    """A tensor that the file lists twice is one output, as it is for our reader."""
    return list(dict.fromkeys(output.name for output in session.get_outputs()))


def _runner(session: Any) -> Callable[[list[str], Mapping[str, Array]], list[Array]]:
    types = [x.type for x in session.get_inputs() + session.get_outputs()]
    return partial(_run_on_values, session) if _BFLOAT16_TENSOR in types else session.run


def _run_on_values(session: Any, names: list[str], inputs: Mapping[str, Array]) -> list[Array]:
    """ONNX Runtime converts no bfloat16 to or from NumPy."""
    bfloat16, value = DType.BFLOAT16.numpy, import_runtime("onnxruntime").OrtValue

    def wrapped(x: Array) -> Any:
        if x.dtype != bfloat16:
            return value.ortvalue_from_numpy(x)
        return value.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), _BFLOAT16_CODE)

    def unwrapped(y: Any) -> Array:
        if y.data_type() != _BFLOAT16_TENSOR:
            return np.array(y.numpy())
        content = ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes())
        return np.frombuffer(content, bfloat16).reshape(y.shape())

    dense = {name: np.asarray(x, order="C") for name, x in inputs.items()}  # values do not copy
    given = {name: wrapped(x) for name, x in dense.items()}
    return list(map(unwrapped, session.run_with_ort_values(names, given)))


class OnnxRuntime(Runtime):
    def __init__(
        self,
        model: Path | Content,
        threads: int = 1,
        config: Mapping[str, str] | None = None,
        level: str = "ORT_ENABLE_ALL",
    ):
        self.session = _session(model, threads, config, level)
        self._outputs, self._run = _output_names(self.session), _runner(self.session)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        return self._run(self._outputs, inputs)


class WatchedOnnxRuntime(Runtime):
    """Making a tensor an output stops fusion, so the outputs are added to the fused model.

    The last level of optimisation, which only changes layouts, is left out.
    """

    def __init__(self, job: Job, config: Mapping[str, str] | None = None):
        from samebits.formats.onnx import for_onnxruntime

        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            nullcontext(job.path) if job.path else _as_files(job.content) as given,
        ):
            basic, fused = Path(folder, "basic.onnx"), Path(folder, "fused.onnx")
            # The first level moves transposes past nodes, which keep their names all the same.
            _session(given, 1, config, "ORT_ENABLE_BASIC", basic)
            basic.write_bytes(named := for_onnxruntime.with_named_nodes(basic.read_bytes()))
            self._outputs = _output_names(_session(basic, 1, config, "ORT_ENABLE_EXTENDED", fused))
            exposed, self._names = for_onnxruntime.expose_optimized(
                named, fused.read_bytes(), {*job.watch}
            )
            fused.write_bytes(exposed)
            self._session = _session(fused, 1, config, "ORT_DISABLE_ALL", has_arena=False)
        self._last: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        names = _output_names(self._session)
        read = {x.name: inputs[x.name] for x in self._session.get_inputs()}
        self._last = dict(zip(names, _runner(self._session)(names, read)))
        return [self._last[name] for name in self._outputs]

    def watched(self) -> dict[str, Array]:
        return {
            name: self._last[fused] if fused == name else (self._last[fused] ^ 128).view(np.int8)
            for name, fused in self._names.items()
        }
