"""LiteRT, with any of its three sets of kernels, and TFLite Micro."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from samebits.formats.tflite.surgery import output_indices, tensor_names, with_outputs
from samebits.ir import Array
from samebits.runners.runtime import Runtime, import_runtime

Kernels = Literal["xnnpack", "optimized", "reference"]
_RESOLVERS = {
    "xnnpack": "AUTO",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
_MICRO_ARENA = 256 << 20  # untouched pages cost nothing


def _exposing(model: bytes, watch: Sequence[str]) -> tuple[bytes, int, dict[str, int]]:
    """The model with `watch` as further outputs, its own count of them, and where each name is.

    The interpreter's own way to keep every tensor would switch XNNPACK off.
    """
    outputs = output_indices(model)
    if not watch:
        return model, len(outputs), {}
    wanted = set(watch)
    indices = {name: index for index, name in enumerate(tensor_names(model)) if name in wanted}
    exposed = outputs + [index for index in indices.values() if index not in outputs]
    positions = {name: exposed.index(index) for name, index in indices.items()}
    return with_outputs(model, exposed), len(outputs), positions


class LiteRt(Runtime):
    def __init__(
        self,
        model: bytes,
        threads: int = 1,
        kernels: Kernels = "xnnpack",
        watch: Sequence[str] = (),
    ):
        litert = import_runtime("ai_edge_litert.interpreter", "ai-edge-litert")
        model, count, positions = _exposing(model, watch)
        self.interpreter = litert.Interpreter(
            model_content=model,
            num_threads=threads,
            experimental_op_resolver_type=litert.OpResolverType[_RESOLVERS[kernels]],
        )
        self.interpreter.allocate_tensors()
        self._shapes = {x["index"]: tuple(x["shape"]) for x in self.interpreter.get_input_details()}
        indices = output_indices(model)
        self._outputs = indices[:count]
        self._watched = {name: indices[position] for name, position in positions.items()}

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

    def watched(self) -> dict[str, Array]:
        return {name: self.interpreter.get_tensor(index) for name, index in self._watched.items()}


class Micro(Runtime):
    def __init__(self, model: bytes, watch: Sequence[str] = ()):
        micro = import_runtime("tflite_micro.python.tflite_micro.runtime", "'samebits[micro]'")
        model, self._outputs, self._watched = _exposing(model, watch)
        self.interpreter = micro.Interpreter.from_bytes(model, arena_size=_MICRO_ARENA)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        for position, x in enumerate(inputs.values()):
            self.interpreter.set_input(x.copy(order="C"), position)
        self.interpreter.invoke()
        return [self.interpreter.get_output(position).copy() for position in range(self._outputs)]

    def watched(self) -> dict[str, Array]:
        return {name: self.interpreter.get_output(at).copy() for name, at in self._watched.items()}
