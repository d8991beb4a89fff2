"""Matrix products and attention."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence

from samebits import layers, tosa
from samebits.errors import support
from samebits.formats.ops import arithmetic, arrays
from samebits.formats.ops.arithmetic import add, div, gemm, matmul, mul, scaled, sub, unary, widened
from samebits.formats.ops.attention import attend
from samebits.formats.ops.einsum import einsum
from samebits.formats.pytorch.operators import shapes
from samebits.formats.pytorch.operators.pointwise import promoted
from samebits.formats.pytorch.operators.reductions import norm_of
from samebits.formats.pytorch.registry import Sizes, axis_of, reads
from samebits.ir import Value
from samebits.passes.layout import is_constant

reads("matmul linalg_matmul")(lambda x, other: matmul(x, other))
reads("mm bmm")(lambda x, mat2: matmul(x, mat2))
reads("mv")(lambda x, vec: matmul(x, vec))
reads("dot")(lambda x, tensor: matmul(x, tensor))
reads("outer ger")(lambda x, vec2: mul(*promoted(arrays.expand_dims(x, 1), vec2)))


@reads("linear")
def linear(x: Value, /, weight: Value, bias: Value | None = None) -> Value:
    is_layer = weight.rank == 2 and is_constant(weight) and x.dtype.is_float and weight.shape[1]
    if is_layer and bias and bias.shape == weight.shape[:1] and is_constant(bias):
        return layers.FullyConnected()(x, weight, bias)
    y = matmul(x, tosa.transpose(weight, reversed(range(weight.rank))))
    return add(y, bias) if bias else y


@reads("addmm")
def addmm(x: Value, /, mat1: Value, mat2: Value, beta: float = 1, alpha: float = 1) -> Value:
    return gemm(mat1, mat2, x, alpha=alpha, beta=beta)


@reads("baddbmm")
def baddbmm(x: Value, /, batch1: Value, batch2: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = scaled(matmul(widened(batch1), widened(batch2)), alpha)
    return add(y, scaled(widened(x), beta)) if beta else y


@reads("einsum", "if_not_summed")
def einsum_call(equation: str, /, tensors: Sequence[Value], path: Sizes | None = None) -> Value:
    """`path` only suggests an order for the products."""
    return einsum(equation, *promoted(*tensors))


@reads("tensordot")
def tensordot(x: Value, /, other: Value, dims_self: Sizes, dims_other: Sizes) -> Value:
    count = len(dims_self)
    a = shapes.movedim(x, dims_self, range(-count, 0))
    b = shapes.movedim(other, dims_other, range(count))
    rows, columns, inner = a.shape[: a.rank - count], b.shape[count:], math.prod(b.shape[:count])
    y = matmul(
        tosa.reshape(a, (math.prod(rows), inner)), tosa.reshape(b, (inner, math.prod(columns)))
    )
    return tosa.reshape(y, (*rows, *columns))


@reads("bilinear")
def bilinear(x: Value, /, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    y = einsum("...i,oij,...j->...o", x, weight, input2)
    return add(y, bias) if bias else y


@reads("_trilinear")
def trilinear(
    x: Value,
    /,
    i2: Value,
    i3: Value,
    expand1: Sizes,
    expand2: Sizes,
    expand3: Sizes,
    sumdim: Sizes,
    unroll_dim: int = 1,
) -> Value:
    """What `bilinear` decomposes to. Each list has the axes that a tensor lacks."""
    letters = string.ascii_lowercase[: x.rank + len(expand1)]
    lacking = (expand1, expand2, expand3, sumdim)
    terms = ("".join(c for at, c in enumerate(letters) if at not in axes) for axes in lacking)
    return einsum("{},{},{}->{}".format(*terms), x, i2, i3)


@reads("cosine_similarity")
def cosine_similarity(x: Value, /, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    pair = shapes.broadcast_tensors([widened(y) for y in promoted(x, x2)])
    axes = (axis_of(pair[0], dim),)
    a, b = (div(y, arithmetic.maximum(norm_of(2, y, axes), eps)) for y in pair)
    return arrays.squeeze(arithmetic.sum_of(mul(a, b), axes), axes)


@reads("cdist _cdist_forward")
def cdist(x: Value, /, x2: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    """Always from differences. `compute_mode` lets PyTorch use a product, which is less exact."""
    gaps = sub(shapes.unsqueeze(x, -2), shapes.unsqueeze(x2, -3))
    return arrays.squeeze(norm_of(p, gaps, (gaps.rank - 1,)), [gaps.rank - 1])


@reads("glu")
def glu(x: Value, /, dim: int = -1) -> Value:
    value, gate = shapes.chunk(widened(x), 2, dim)
    return mul(value, unary("sigmoid", gate))


@reads("scaled_dot_product_attention")
def attention(
    query: Value,
    /,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """Shapes show whether heads are grouped. All axes before the heads become one batch."""
    support(not dropout_p, "dropout, as in training")
    support(scale != 0, "a scale of 0")
    rank = max(query.rank, key.rank, value.rank)
    batch = arrays.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))

    def with_one_batch(x: Value) -> Value:
        last = (1, 1, 1, *x.shape)[-3:]
        return tosa.reshape(tosa.broadcast_to(x, (*batch, *last)), (math.prod(batch), *last))

    q, k, v = map(with_one_batch, (query, key, value))
    q = q if enable_gqa or q.shape[1] != 1 else shapes.expand(q, [-1, k.shape[1], -1, -1])
    if mask := attn_mask:
        mask = tosa.broadcast_to(mask, (*mask.shape[:-1], k.shape[2]))
        mask = with_one_batch(mask) if len(batch) > 1 else mask
    y = attend(q, k, v, mask, window=(-1, 0 if is_causal else -1), scale=scale)[0]
    return tosa.reshape(y, (*batch, *y.shape[1:])[-rank:])
