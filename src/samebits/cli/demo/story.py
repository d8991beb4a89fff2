"""A model that is right in ONNX Runtime and wrong in TFLite: the cause, the fix and the speed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Executable
from samebits.backends.gpu import GpuExecutable
from samebits.backends.native import host_isas
from samebits.backends.reference import ReferenceExecutable
from samebits.cli.demo import model
from samebits.content import Content
from samebits.errors import BackendError
from samebits.files import write_file
from samebits.formats.tflite import serialization
from samebits.inputs.files import random_inputs
from samebits.ir import Array
from samebits.loader import Source
from samebits.numerics.hashing import tensor_hash
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.bench.driver import bench
from samebits.tools.bench.report import BenchmarkReport
from samebits.tools.convert import convert
from samebits.tools.diagnose.compare.driver import diff
from samebits.tools.diagnose.report.diff_report import DiffReport


@dataclass(frozen=True)
class Answer:
    runtime: str
    file: str
    top_class: int
    scores: list[float]


class Story:
    """Writes its three model files into `folder`."""

    def __init__(self, folder: Path):
        names = "keywords.onnx", "careless.tflite", "keywords.tflite"
        self.original, self.careless, self.converted = (folder / name for name in names)
        write_file(self.original, model.keyword_model())
        self.source = Source(self.original)
        self.inputs = random_inputs(self.source.model.inputs)
        convert(self.original, self.converted, inputs=self.inputs)
        write_file(self.careless, _with_bias_as_stored(self.converted.read_bytes()))

    def answer(self, path: Path) -> Answer:
        is_onnx = path == self.original
        runtime = OnnxRuntime(path) if is_onnx else LiteRt(path.read_bytes())
        scores: Array = runtime.run(self.inputs)[0].ravel()
        name = "ONNX Runtime" if is_onnx else "LiteRT"
        return Answer(name, path.name, int(scores.argmax()), scores.tolist())

    def diagnosis(self) -> DiffReport:
        return diff(self.original, self.careless, inputs=self.inputs)

    def hashes(self) -> dict[str, str]:
        """The hash of the output on each back end, or why that back end could not run."""
        recipe = self.source.recipe({model.INPUT: model.INPUT_SHAPE}, {})
        backends: dict[str, Callable[[], Executable]] = {
            "reference (NumPy)": functools.partial(ReferenceExecutable, recipe),
            **{
                f"cpu, {isa.name}": functools.partial(CpuExecutable, recipe, 1, isa)
                for isa in host_isas()
            },
            "gpu (OpenCL)": functools.partial(GpuExecutable, recipe),
        }
        found = {}
        for name, load in backends.items():
            try:
                found[name] = tensor_hash(load().run(list(self.inputs.values()))[0])
            except BackendError as error:
                if not name.startswith("gpu"):
                    raise
                found[name] = f"not run: {str(error).split('. ')[0]}"
        return found

    def speed(self) -> BenchmarkReport:
        return bench(self.source, inputs=self.inputs, vs=True, seconds=1)


def _with_bias_as_stored(content: Content) -> Content:
    """What a careless converter writes: the odd layer's bias and its scale, copied unchanged."""
    file = serialization.opened(content)
    graph = file.subgraphs[0]
    (layer,) = (
        operator
        for operator in graph.operators
        if graph.tensors[operator.outputs[0]].name.startswith(model.ODD_LAYER.encode())
    )
    bias = graph.tensors[layer.inputs[2]]
    buffer = file.buffers[bias.buffer]
    buffer.data = (np.frombuffer(buffer.data, np.int32) // model.ODD_FACTOR).view(np.uint8)
    bias.quantization.scale = bias.quantization.scale * model.ODD_FACTOR
    return serialization.pack(file)
