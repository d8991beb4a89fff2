"""Kernels of the operators that enlarge an image: RESIZE and TRANSPOSE_CONV2D."""

from __future__ import annotations

from samebits import tosa
from samebits.codegen.loop_ir.index import Index, Position
from samebits.codegen.operators.elements import Elements, element, multiply_add, read_padded
from samebits.ir import DType, Node
from samebits.ir.sizes import ceil_div
from samebits.numerics.scalar import Expr, add_term, const
from samebits.tosa.products import accumulator_dtype


@element.register
def _resize(op: tosa.Resize, tensors: Elements, node: Node, at: Position) -> Expr:
    (x,) = node.inputs
    rounding = (0, 0) if op.bilinear else (op.rows.unit // 2, op.columns.unit // 2)
    (top, down), (left, across) = (
        divmod(index * axis.step + axis.offset + half, axis.unit)
        for index, axis, half in zip(at[1:3], (op.rows, op.columns), rounding)
    )

    def sample(row: Index, column: Index) -> Expr:
        return tensors.read(x, (at[0], row.clamped(x.shape[1]), column.clamped(x.shape[2]), at[3]))

    if not op.bilinear:
        return sample(top, left)
    corners = (sample(top + dy, left + dx) for dy in (0, 1) for dx in (0, 1))
    return op.blend(down.expr, across.expr, *corners)


@element.register
def _transpose_conv(op: tosa.TransposeConv, tensors: Elements, node: Node, at: Position) -> Expr:
    (x, weights, bias), b, channel = node.inputs, tensors.builder, at[-1]
    outputs, *kernel, inputs = weights.shape
    counts = list(map(ceil_div, kernel, op.stride))
    total = b.let(const(0, accumulator_dtype(node.output.dtype)))
    with tensors.loops(counts) as counters:
        source, tap, in_kernel = [], [], const(True, DType.BOOL)
        for axis, stride in enumerate(op.stride):
            latest, phase = divmod(at[1 + axis] - op.padding[axis][0], stride)
            back = counts[axis] - 1 - counters[axis]
            source.append(latest - back)
            tap.append((phase + back * stride).clamped(kernel[axis]))
            in_kernel &= (phase + back * stride).inside(kernel[axis])
        with b.when(in_kernel), b.loop(inputs) as k:
            depth = channel // (outputs // op.groups) * inputs + k
            value = read_padded(tensors, x, (at[0], *source, depth), op.input_zp)
            weight = tensors.read(weights, (channel, *tap, k))
            b.assign(total, multiply_add(total, value, op.input_zp, weight, op.weight_zp))
    return add_term(total, tensors.read(bias, [channel]).cast(total.dtype)).cast(node.output.dtype)
