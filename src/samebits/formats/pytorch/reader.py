"""From a `.pt2` file to the model graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import samebits.formats.pytorch.operators  # noqa: F401  (fills the registry)
from samebits import tosa
from samebits.content import Content
from samebits.errors import require, support
from samebits.formats.model import Model
from samebits.formats.ops.operands import constant_integer
from samebits.formats.pytorch.aliasing import MutableTensor
from samebits.formats.pytorch.archive import numpy_type
from samebits.formats.pytorch.constraints import check_sizes, dimension
from samebits.formats.pytorch.interpreter import Interpreter, dtype_of, written_roots
from samebits.formats.pytorch.program import AtenProgram, Reference, number_type
from samebits.formats.refusals import Refusals
from samebits.formats.stored import BatchNorm
from samebits.ir import Array, DType, Graph, Label, State, TensorInfo, Value, constant
from samebits.passes import canonicalize


class Pt2Model(Model):
    format = "pt2"
    default_numerics = "onnx"  # PyTorch too rounds a quantised layer's float result half to even

    def __init__(self, content: Content, path: Path | None):
        super().__init__(content, path)
        self.program = program = AtenProgram(content, self.name)
        require(program.outputs, f"{self.name} returns no tensor. Export a model that does.")
        self.inputs = [self._info(x.name, x) for x in program.inputs.values()]
        self.outputs = [self._info(name, y) for name, y in program.outputs.items()]
        self.source_lines = program.source_lines
        self._written = written_roots(program)
        self.may_have_state = not self._written.isdisjoint(program.weights)

    def _info(self, name: str, x: Any) -> TensorInfo:
        if isinstance(x, Reference) and x.is_tensor:
            recorded = self.program.tensors[x.name]
            shape = tuple(map(dimension, recorded.shape))
            return TensorInfo(name, shape, numpy_type(recorded.dtype))
        return TensorInfo(name, (), np.dtype(number_type(x)))

    def check_interface(self) -> None:
        refusals, program = Refusals(), self.program
        ends = ("an input", program.inputs.values()), ("an output", program.outputs.values())
        for side, values in ends:
            for x in (x for x in values if isinstance(x, Reference) and x.is_tensor):
                with refusals.reading(side, x.name):
                    dtype_of(program.tensors[x.name])
        refusals.check("Convert them inside the model, as `torch.view_as_real` does.")

    def operator_names(self) -> list[str]:
        return [call.operator for call in self.program.main.all_calls()]

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        program, refusals = self.program, Refusals(self.source_lines)
        interpreter, sizes = Interpreter(program, refusals), dict[Any, Any]()
        for path, x in program.inputs.items():
            given = inputs[x.name]
            sizes[path] = given.shape if x.is_tensor else constant_integer(given, "a size")
            interpreter.values[x.name] = MutableTensor(given) if x.is_tensor else sizes[path]
        check_sizes(program, sizes)

        used = {name: key for name, key in program.weights.items() if name in program.used}
        sharing = Counter(map(program.archive.storage_of, used.values()))
        variables: dict[str, tuple[Array, Value]] = {}
        for name, key in used.items():
            with refusals.reading("a weight", name):
                if (array := program.archive.weight(key)).dtype == np.complex64:
                    array = array[..., None].view(np.float32)
                stored = constant(array)  # which checks its size
                value = Value(stored.type, data=(array := np.require(array, None, ["C", "A"])))
                if name in self._written:
                    is_alone = sharing[program.archive.storage_of(key)] == 1
                    support(is_alone, "writes to memory that another weight shares")
                    variables[name] = array, (value := Value(value.type))
                    value.set_label(Label(name))
                interpreter.values[name] = MutableTensor(value)

        outputs = dict(zip(program.outputs, interpreter.run(program.main)))
        for info in self.outputs:
            outputs[info.name] = tosa.cast(outputs[info.name], DType.of(info.dtype))
        states = tuple(
            State(name, initial, value, tosa.annotate(interpreter.values[name].read(), None))
            for name, (initial, value) in variables.items()
        )
        notices = tuple(
            f"PyTorch would write to input {name!r}. Return it too, to see its new value."
            for name in inputs
            if name in self._written
        )
        computed = {name: value for name, value in inputs.items() if not value.is_constant}
        return canonicalize(Graph(computed, outputs, states, notices), fuse_qdq=True)

    def _weight(self, x: object) -> Array | None:
        key = self.program.weights.get(x.name) if isinstance(x, Reference) else None
        return None if key is None else self.program.archive.weight(key).astype(np.float32)

    def batch_norms(self) -> dict[str, BatchNorm]:
        found = {}
        for call in (call for call in self.program.main.calls if "batch_norm" in call.operator):
            given = dict(call.arguments)
            scale, offset, variance = (
                self._weight(given.get(name)) for name in ("weight", "bias", "running_var")
            )
            if scale is not None and offset is not None and variance is not None:
                found[call.name] = BatchNorm(scale, offset, variance, given["eps"], call.name)
        return found

    def channel_factors(self) -> dict[str, Array]:
        return {
            call.name: factor.ravel()
            for call in self.program.main.calls
            if call.operator in ("aten.mul", "aten.mul_") and not call.is_complex
            for factor in map(self._weight, call.operands)
            if factor is not None and sum(size > 1 for size in factor.shape) == 1
        }
