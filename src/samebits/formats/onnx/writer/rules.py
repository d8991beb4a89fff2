"""The table of rules that write operators, and what all nodes go through on their way to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

from samebits import layers, tosa
from samebits.formats.onnx.writer import qdq
from samebits.formats.onnx.writer.file import OnnxBuilder, Operand
from samebits.formats.writing.checks import as_lookup
from samebits.ir import DType, Node, Op, PerElement, TensorType, Value
from samebits.numerics.profiles import ONNX

Written = Operand | Sequence[Operand] | None


@singledispatch
def write(op: Op, file: OnnxBuilder, *operands: Value) -> Written:
    """The results of `op`, as new tensors or as values of simpler operators. None if it has none.

    No operand is quantised, and a layer has no activation. A layer without a rule is lowered.
    """
    return None


@dataclass(frozen=True, eq=False)
class OnnxOperator(Op):
    """One of ONNX's own operators, as a node of the graph."""

    kind: str
    result: TensorType
    attributes: Mapping[str, Any]
    opset: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result

    def fold(self, inputs: Sequence[Value], results: Sequence[TensorType]) -> None:
        return None


class OnnxElementwise(PerElement, OnnxOperator):
    """One whose operands broadcast, so that transposes can move past it."""

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result.with_shape(tosa.broadcast_shape(*(x.shape for x in operands)))


def onnx_operator(kind: str, result: TensorType, *operands: Value, **attributes: Any) -> Value:
    return OnnxOperator(kind, result, attributes)(*operands)


@write.register
def _own(op: OnnxOperator, file: OnnxBuilder, *operands: Value) -> str:
    file.needs_opset(op.opset)
    return file.add(op.kind, *operands, **op.attributes)


def write_node(file: OnnxBuilder, node: Node) -> None:
    op, first = node.op, node.outputs[0]
    if isinstance(op, tosa.Annotate):
        results: Sequence[Operand] = node.inputs
    elif isinstance(op, tosa.Check):  # in a formula, which no pass has seen
        results = [as_lookup(node)]
    elif isinstance(op, tosa.ControlFlow):
        results = _by_rule(file, op, node.inputs, node)
    elif _computes_in_bfloat16(node):
        results = _in_float32(file, node)
    elif isinstance(op, layers.Layer):
        results = _layer(file, op, node)
    elif first.quantization and qdq.moves_real_numbers(node):
        (moved,) = _by_rule(file, op, qdq.real_operands(file, node), node)
        results = [qdq.quantized(file, moved, first.type)]
    else:
        results = _by_rule(file, op, [tosa.annotate(x, None) for x in node.inputs], node)
    file.tensors |= zip(node.outputs, [file.stored(y) for y in results], strict=True)


def _by_rule(file: OnnxBuilder, op: Op, operands: Sequence[Value], node: Node) -> Sequence[Operand]:
    written = write(op, file, *operands)
    if written is None and isinstance(op, layers.Layer):
        written = op.lower(ONNX, *operands)
    if written is None:
        file.refusals.add(f"{op.name} of {operands[0].dtype} in ONNX", file.source)
        return [file.names.unique("refused") for _ in node.outputs]
    return [written] if isinstance(written, Value | str) else written


def _layer(file: OnnxBuilder, op: layers.Layer, node: Node) -> Sequence[Operand]:
    """A quantised layer is its float form between conversions, which is what runtimes fuse."""
    bare, y = replace(op, output=None), node.outputs[0]
    if isinstance(bare, layers.Activated):
        bare = replace(bare, activation=layers.UNBOUNDED)
    result, *others = _by_rule(file, bare, qdq.real_operands(file, node), node)
    if isinstance(op, layers.Activated) and qdq.needs_clamp(op):
        real = file.value(result, TensorType(DType.FLOAT32, y.shape) if op.output else y.type)
        result = tosa.Clamp(*op.activation)(real)
    return [qdq.quantized(file, result, y.type) if op.output else result, *others]


def _computes_in_bfloat16(node: Node) -> bool:
    is_arithmetic = not isinstance(node.op, tosa.Cast | tosa.Reshape | tosa.Transpose)
    return is_arithmetic and any(x.dtype is DType.BFLOAT16 for x in node.inputs)


def _in_float32(file: OnnxBuilder, node: Node) -> Sequence[Value]:
    """Runtimes for CPUs have next to no kernels for bfloat16. Constants keep their type."""
    wide = (
        file.value(file.cast(x, DType.FLOAT32), TensorType(DType.FLOAT32, x.shape))
        if x.dtype is DType.BFLOAT16
        else x
        for x in node.inputs
    )
    return [tosa.cast(new, old.dtype) for new, old in zip(node.op.apply(*wide), node.outputs)]
