"""LiteRT, with any of its three sets of kernels, and TFLite Micro."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from samebits.formats.tflite.schema import unpack
from samebits.ir import Array
from samebits.runners.runtime import Runtime, import_runtime

Kernels = Literal["xnnpack", "optimized", "reference"]
_RESOLVERS = {
    "xnnpack": "AUTO",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
_MICRO_ARENA = 256 << 20  # untouched pages cost nothing


class LiteRt(Runtime):
    def __init__(self, model: bytes, threads: int = 1, kernels: Kernels = "xnnpack"):
        litert = import_runtime("ai_edge_litert.interpreter", "ai-edge-litert")
        self.interpreter = litert.Interpreter(
            model_content=model,
            num_threads=threads,
            experimental_op_resolver_type=litert.OpResolverType[_RESOLVERS[kernels]],
        )
        self.interpreter.allocate_tensors()
        self._shapes = {x["index"]: tuple(x["shape"]) for x in self.interpreter.get_input_details()}
        self._outputs = [y["index"] for y in self.interpreter.get_output_details()]

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        interpreter = self.interpreter
        if [x.shape for x in inputs.values()] != list(self._shapes.values()):
            self._shapes = {index: x.shape for index, x in zip(self._shapes, inputs.values())}
            for index, shape in self._shapes.items():
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
        for index, x in zip(self._shapes, inputs.values()):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self._outputs]


class Micro(Runtime):
    def __init__(self, model: bytes):
        micro = import_runtime("tflite_micro.python.tflite_micro.runtime", "'samebits[micro]'")
        self.interpreter = micro.Interpreter.from_bytes(model, arena_size=_MICRO_ARENA)
        self._outputs = len(unpack(model, "the model").subgraphs[0].outputs)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        for position, x in enumerate(inputs.values()):
            self.interpreter.set_input(x.copy(order="C"), position)
        self.interpreter.invoke()
        return [self.interpreter.get_output(position).copy() for position in range(self._outputs)]
