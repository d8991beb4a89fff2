"""Comparing a TFLite or an ONNX file with its source, layer by layer.

Rounding moves a deep quantised network's outputs by tens of quantisation steps, so such a model is
compared layer by layer. One of the two files is cut at each quantised tensor, and every layer is
fed what the other computed there. Our own graph only proposes which tensors correspond. A wrong
proposal makes the comparison fail, so no fault of ours can make it pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.formats.tflite.writer.functions import only_finds_special_values
from samebits.ir import Array, DType, Graph, Label, Node, Shape, Value
from samebits.ir.regions import all_nodes
from samebits.passes.approximations import Approximation, recorded
from samebits.runners import RunResult
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import TensorDifference, Verification, float_factor, worst
from samebits.tools.convert.verification.rounding_error import FloatJudge
from samebits.tools.convert.verification.runtimes import CannotRun

# Operators of the model graph and of TFLite, by their names in upper case.
_SATURATING = ("LOGISTIC", "SIGMOID", "SOFTMAX", "TANH")
_DATA_MOVEMENT = ("CAST", "CONCAT", "CONCATENATION", "RESHAPE", "TRANSPOSE")
ROUNDINGS = ("FLOOR", "CEIL", "RINT", "ROUND", "ROUND_AWAY")


@dataclass(frozen=True)
class Cut:
    """The file's tensor `name` holds the source's tensor `label`, whose type is `dtype`."""

    name: str
    value: Value
    label: Label
    dtype: DType

    def as_in_source(self, x: Array) -> Array:
        """`x` in the source's order and type. It is flat, since the source reshapes it itself."""
        x = x.transpose(self.label.perm) if self.label.perm else x
        return _stored_as(x, self.dtype).ravel()

    def as_in_file(self, x: Array, shape: Shape) -> Array:
        """The source's tensor in the file's order and type. `shape` is that of `value`."""
        perm = self.label.perm or range(len(shape))
        x = x.reshape([shape[axis] for axis in perm]).transpose(tosa.inverse(perm))
        return _stored_as(x, self.value.dtype)


def _stored_as(x: Array, dtype: DType) -> Array:
    if {dtype.numpy, x.dtype} == {np.dtype(np.uint8), np.dtype(np.int8)}:
        return np.asarray(x.view(np.uint8) ^ 128).view(dtype.numpy)
    return x.astype(dtype.numpy)


def _is_discontinuous(node: Node) -> bool:
    """Whether the last bit of a float operand can change the result by far more."""
    if isinstance(node.op, tosa.PackedMatMul):
        return node.op.integer
    return (
        any(x.dtype.is_float for x in node.inputs[:1])
        and (node.op.name.upper() in ROUNDINGS or not node.outputs[-1].dtype.is_float)
        and not only_finds_special_values(node)
    )


class LayerVerifier(ABC):
    """Chooses the tensors to compare. `written` is the graph that the file holds."""

    def __init__(self, request: ExportRequest, written: Graph):
        self.request, self.written, self.source = request, written, request.source
        self.source_runs, self.file_runs = request.runs()
        values = [y for node in request.graph.nodes for y in node.outputs]
        self.dtypes = {y.label.name: y.dtype for y in reversed(values) if y.label}
        self.quantized = {y.label.name for y in values if y.label and y.quantization}
        self.factor = float_factor(request.graph)

    @abstractmethod
    def _layer_by_layer(self, runner: str, values: Iterable[Value]) -> Verification:
        """Compare the outputs, and those of `values` that hold a tensor of the source."""

    def against_oracle(self, runner: str) -> Verification:
        """Compare the file in `runner` with the source in its own runtime."""

        def is_rounded(y: Value) -> bool:
            bytewide = y.dtype in (DType.INT8, DType.UINT8)
            return bytewide or (y.label is not None and y.label.name in self.quantized)

        values = [y for node in self.written.nodes for y in node.outputs]
        first = self._layer_by_layer(runner, filter(is_rounded, values))
        if any(y.label and y.label.name in self.quantized for y in values):
            return first
        if first.passed:
            if not (logits := self._logits()):
                return first
            # A saturated probability hides what came before it.
            hidden = self._layer_by_layer(runner, logits).comparisons
            return replace(first, comparisons=worst(hidden, first.comparisons))
        # Cutting at float tensors too finds the layer at fault. If there is none, a model with a
        # threshold or an arg-max passes, since there the last bit can change the whole result.
        try:
            closer = self._layer_by_layer(runner, values)
        except CannotRun:
            return first
        is_explained = any(map(_is_discontinuous, all_nodes(self.written)))
        return closer if is_explained or not closer.passed else first

    def _logits(self) -> list[Value]:
        """The inputs of the softmax, sigmoid or tanh that each output comes from."""
        found, pending = [], list(self.written.outputs.values())
        while pending:
            y = pending.pop()
            if y.op and y.op.name.upper() in _SATURATING:
                found += [x for x in y.operands if x.node]
            elif y.op and y.op.name.upper() in _DATA_MOVEMENT:
                pending += y.operands
        return found

    def _allowed_steps(self, cuts: Mapping[str, Cut]) -> dict[str, int]:
        """For each cut: one step, or the sum of the approximations since the previous cuts."""
        reported = defaultdict(set)
        for approximation in recorded():
            for source in approximation.sources:
                reported[source].add(approximation)
        fed = {cut.value for cut in cuts.values()}
        upstream: dict[Value, set[Approximation]] = {}
        from_floats: set[Value] = set()
        for node in self.written.nodes:
            earlier = [x for x in node.inputs if x in upstream and x not in fed]
            found = set[Approximation]().union(
                *(upstream[x] for x in earlier), *(reported[source] for source in node.sources)
            )
            upstream |= dict.fromkeys(node.outputs, found)
            if any(x.dtype.is_float for x in node.inputs) or not from_floats.isdisjoint(earlier):
                from_floats.update(node.outputs)

        def allowed(name: str, cut: Cut) -> int:
            if name in self.quantized:
                return max(sum(each.steps or 0 for each in upstream[cut.value]), 1)
            # Dynamically quantised tensors have no fixed scale, but are rounded from floats too.
            return int(cut.value in from_floats and cut.dtype in (DType.INT8, DType.UINT8))

        return {name: allowed(name, cut) for name, cut in cuts.items()}

    def _outputs(
        self,
        judge: FloatJudge,
        runner: str,
        found: Iterable[RunResult],
        wanted: Iterable[RunResult],
        steps: int = 0,
    ) -> list[TensorDifference]:
        interface = self.request.interface
        return [
            judge.difference(run, name, runner, y, expected, steps)
            for run, (a, b) in enumerate(zip(found, wanted))
            for name, y, expected in zip(
                interface.outputs, interface.source_outputs(a.outputs), b.outputs
            )
        ]
