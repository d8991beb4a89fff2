"""Matrix products, convolutions and batch normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.ops import arithmetic, arrays
from samebits.formats.ops.normalization import batch_norm
from samebits.formats.ops.windows import Padding, padded
from samebits.formats.stablehlo.tensor import Grouped, HloCall, Tensor, reads
from samebits.ir import Array, DType, Shape, Value, constant
from samebits.layers.linear import convolve
from samebits.passes.layout import is_constant


def _working_type(a: DType, b: DType, result: DType) -> DType:
    """The type of both operands of a product. Integer sums wrap, so wider ones do no harm."""
    if floats := [dtype for dtype in (result, a, b) if dtype.is_float]:
        widest = max(floats, key=lambda dtype: dtype.bits)
        return DType.FLOAT32 if widest.bits == 16 and len(set(floats)) > 1 else widest
    if a is b is DType.INT8 and result.bits <= 32:
        return DType.INT8
    return DType.INT64 if result.bits > 32 else DType.INT32


def _are_probabilities(x: Value) -> bool:
    while isinstance(x.op, tosa.Reshape | tosa.Transpose | tosa.Cast):
        (x,) = x.operands
    return isinstance(x.op, layers.Softmax)


def _product(a: Value, b: Value) -> Value:
    if a.dtype is not DType.INT8:
        return arithmetic.matmul(a, b)
    stacks = (
        tosa.reshape(x, (-1, *x.shape[-2:]) if b.rank > 2 else (1, -1, x.shape[-1])) for x in (a, b)
    )
    return tosa.reshape(tosa.MatMul()(*stacks), (*a.shape[:-1], b.shape[-1]))


def _dot(
    call: HloCall, operands: Sequence[Tensor], batch: Sequence[Shape], inner: Sequence[Shape]
) -> Tensor:
    """The result has the batch axes, and then the other axes of each operand."""
    sizes = [[x.shape[at] for at in (*b, *i)] for x, b, i in zip(operands, batch, inner)]
    require(sizes[0] == sizes[1], "paired axes differ in size")
    shape, free = sizes[0][: len(batch[0])], []
    for x, paired, summed in zip(operands, batch, inner):
        axes = [at for at in range(x.rank) if at not in (*paired, *summed)]
        places = {axis: len(shape) + at for at, axis in enumerate(axes)}
        shape += (x.shape[at] for at in axes)
        stored = [at for group in x.grouped.groups for at in group] if x.grouped else []
        axes.sort(key=lambda at: stored.index(at) if at in stored else -1)
        free.append({axis: places[axis] for axis in axes})
    result = call.results[0].real_dtype
    if 0 in shape or 0 in sizes[0]:
        return Tensor.filled(constant(0, result), tuple(shape))
    # Weights go on the right, and the probabilities of attention on the left.
    ranking = [is_constant(x.compact) - _are_probabilities(x.compact) for x in operands]
    left, right = (1, 0) if ranking[0] > ranking[1] else (0, 1)
    is_dense = not batch[0] and is_constant(operands[right].compact)
    rows = [[at] for at in free[left]] if is_dense and free[left] else [list(free[left])]
    a = operands[left].merged([*([at] for at in batch[left]), *rows, inner[left]])
    b = operands[right].merged([*([at] for at in batch[right]), inner[right], list(free[right])])
    dtype = _working_type(a.dtype, b.dtype, result)
    y = arrays.truncating_cast(_product(tosa.cast(a, dtype), tosa.cast(b, dtype)), result)
    groups = [[at] for at in range(len(batch[0]))]
    groups += [[free[left][at] for at in row] for row in rows]
    found = Grouped(y, [*groups, list(free[right].values())]).tensor(tuple(shape))
    return Tensor.of(y) if found.compact is y and is_dense else found


@reads("dot_general")
def dot_general(
    call: HloCall, *operands: Tensor, dot_dimension_numbers: Mapping[str, Any]
) -> Tensor:
    batch, inner = (
        [dot_dimension_numbers[f"{side}_{role}_dimensions"] for side in ("lhs", "rhs")]
        for role in ("batching", "contracting")
    )
    return _dot(call, operands, batch, inner)


@reads("dot")
def dot(call: HloCall, a: Tensor, b: Tensor) -> Tensor:
    return _dot(call, [a, b], [(), ()], [(a.rank - 1,), (0,)])


def _convolved(
    x: Value,
    weights: Value,
    stride: Shape,
    spread: Shape,
    dilation: Shape,
    padding: Padding,
    groups: int,
) -> Value:
    """With channels last, and at least two spatial axes. `spread` dilates the input."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(weights.shape[1:-1], dilation)]
    bias = layers.zero_bias(x, weights.shape[0])
    if x.dtype.is_float and max(spread) > 1 == max(stride):
        for axis in range(1, x.rank - 1):
            weights = tosa.Reverse(axis)(weights)
        crop = tuple((n - 1 - before, n - 1 - after) for n, (before, after) in zip(spans, padding))
        return layers.TransposeConvolution(spread, dilation, crop, groups)(x, weights, bias)
    if max(spread) > 1 or any(n < 0 for pair in padding for n in pair):
        gaps = [0, *(n - 1 for n in spread), 0]
        x = padded(x, constant(0, x.dtype), ((0, 0), *padding, (0, 0)), gaps)
        padding = ((0, 0),) * len(padding)
    window = tosa.Window(stride, dilation, padding)
    if x.dtype.is_float:
        return layers.Convolution(window, groups)(x, weights, bias)
    total = DType.INT64 if x.dtype is DType.INT64 else DType.INT32
    return convolve(x, weights, tosa.cast(bias, total), window, groups)


@reads("convolution", "dynamic_conv")
def convolution(
    call: HloCall,
    lhs: Tensor,
    rhs: Tensor,
    edges: Tensor | None = None,
    *,
    dimension_numbers: Mapping[str, Any],
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Shape = (),
    padding: Array | None = None,
    lhs_dilation: Shape = (),
    rhs_dilation: Shape = (),
    window_reversal: Sequence[bool] = (),
) -> Value:
    def layout(side: str, first: str, last: str) -> list[int]:
        ends = [dimension_numbers[f"{side}_{role}_dimension"] for role in (first, last)]
        return [ends[0], *dimension_numbers[f"{side}_spatial_dimensions"], ends[1]]

    support(lhs.rank <= 5, "more than three spatial axes")
    result, missing = call.results[0].real_dtype, max(4 - lhs.rank, 0)
    dtype = _working_type(lhs.dtype, rhs.dtype, result)
    x = tosa.transpose(tosa.cast(lhs.value, dtype), layout("input", "batch", "feature"))
    weights = tosa.cast(rhs.value, dtype)
    weights = tosa.transpose(weights, layout("kernel", "output_feature", "input_feature"))
    for axis in (axis for axis, flips in enumerate(window_reversal, start=1) if flips):
        weights = tosa.Reverse(axis)(weights)
    if batch_group_count > 1:  # each part of the batch becomes a group of channels
        parts = tosa.reshape(x, (batch_group_count, x.shape[0] // batch_group_count, *x.shape[1:]))
        parts = arrays.move_axis(parts, 0, x.rank - 1)
        x = tosa.reshape(parts, (*parts.shape[:-2], batch_group_count * x.shape[-1]))
    x, weights = (tosa.reshape(t, (t.shape[0], *[1] * missing, *t.shape[1:])) for t in (x, weights))
    stride, spread, dilation = (
        (1,) * (x.rank - 2 - len(steps)) + steps
        for steps in (window_strides, lhs_dilation, rhs_dilation)
    )
    flat = (
        edges.integers("padding") if edges else () if padding is None else padding.ravel().tolist()
    )
    pairs = ((0, 0),) * (x.rank - 2 - len(flat) // 2) + tuple(zip(flat[::2], flat[1::2]))
    groups = feature_group_count * batch_group_count
    y = _convolved(x, weights, stride, spread, dilation, pairs, groups)
    y = arrays.truncating_cast(tosa.reshape(y, (y.shape[0], *y.shape[1 + missing :])), result)
    return tosa.transpose(y, tosa.inverse(layout("output", "batch", "feature")))


@reads("batch_norm_inference")
def batch_norm_inference(
    call: HloCall, x: Tensor, *parameters: Tensor, epsilon: float, feature_index: int
) -> Value:
    scale, offset, mean, variance = (each.value for each in parameters)
    rows = x.value if feature_index else arrays.expand_dims(x.value, 0)
    axis = feature_index or 1
    (y,) = batch_norm(arrays.move_axis(rows, axis, 1), scale, offset, mean, variance, epsilon)
    return tosa.reshape(arrays.move_axis(y, 1, axis), x.shape)
