"""Attention and rotary embeddings. Inside, tensors are `[batch, heads, sequence, size]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.common import add, div, mul, sub, unary, widened
from samebits.formats.onnx.operators.linear import matmul, swap_last_axes
from samebits.formats.onnx.registry import Context, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops import arrays, checks
from samebits.ir import DType, Value, constant


def split_heads(x: Value, heads: int) -> Value:
    """From `[batch, sequence, heads * size]`. A tensor of rank 4 is split already."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and heads > 0, "it needs the number of heads, and an input of rank 3 or 4")
    return tosa.transpose(tosa.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return tosa.reshape(tosa.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _grouped_product(a: Value, b: Value) -> Value:
    """Consecutive heads of `a` share a head of `b`, which is not copied for them."""
    (batch, heads, length, size), groups = a.shape, b.shape[1]
    require(heads % groups == 0, "the key's heads must divide the query's")
    rows = tosa.reshape(a, (batch, groups, heads // groups * length, size))
    return tosa.reshape(matmul(rows, b), (batch, heads, length, b.shape[3]))


def scores_of(query: Value, key: Value, scale: float | None) -> Value:
    products = _grouped_product(widened(query), swap_last_axes(widened(key)))
    return mul(products, scale or 1 / math.sqrt(query.shape[3]))


def capped(scores: Value, cap: float) -> Value:
    return mul(unary("tanh", div(scores, cap)), cap) if cap else scores


def weighted(shares: Value, value: Value) -> Value:
    return tosa.cast(_grouped_product(shares, tosa.cast(value, shares.dtype)), value.dtype)


def barrier(allowed: Sequence[Value], dtype: DType, low: float = -math.inf) -> Value:
    """What to add to the scores: 0 where all conditions hold, and elsewhere `low`."""
    return tosa.select(reduce(tosa.logical_and, allowed), constant(0, dtype), low)


def positions(count: int, offset: Value | int = 0) -> Value:
    """Those of the queries, as `[batch or 1, 1, count, 1]`."""
    start = tosa.cast(offset if isinstance(offset, Value) else constant(offset), DType.INT32)
    return tosa.add(tosa.reshape(start, (-1, 1, 1, 1)), np.arange(count)[:, None])


@reads("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    context: Context,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Value]:
    q = split_heads(query, q_num_heads)
    k, v = (
        tosa.concat([*([past] if past else []), split_heads(x, kv_num_heads)], 2)
        for past, x in ((past_key, key), (past_value, value))
    )
    raw, keys = scores_of(q, k, scale), np.arange(k.shape[2])
    lengths = lengths and checks.within(lengths, 0, len(keys), "a sequence length")
    offset = tosa.sub(lengths, q.shape[2]) if lengths else past_key.shape[2] if past_key else 0
    at, allowed, biases = positions(q.shape[2], offset), [], []
    if lengths:
        allowed.append(tosa.greater(positions(1, lengths), keys))
    if is_causal or right_window_size >= 0:
        latest = tosa.add(at, 0 if is_causal else right_window_size)
        allowed.append(tosa.greater_equal(latest, keys))
    if left_window_size >= 0:
        allowed.append(tosa.greater_equal(keys, tosa.sub(at, left_window_size)))
    if mask:
        rest = [*[(0, 0)] * (mask.rank - 1), (0, len(keys) - mask.shape[-1])]
        if mask.dtype is DType.BOOL:
            allowed.append(tosa.pad(mask, rest, False))
        else:
            biases.append(tosa.pad(tosa.cast(mask, raw.dtype), rest, -math.inf))
    biases += [barrier(allowed, raw.dtype)] if allowed else []
    # ONNX has exchanged these two stages, without a new opset. They meet if nothing is capped.
    ambiguous = qk_matmul_output_mode == 1 or (qk_matmul_output_mode == 2 and softcap)
    support(
        not (ambiguous and biases and context.opset < 25 and context.outputs > 3),
        "a mask and a qk_matmul_output_mode that releases of ONNX define differently",
    )

    limited = capped(raw, softcap)
    bias = reduce(add, biases) if biases else None
    biased = add(limited, bias) if bias else limited
    precise = tosa.cast(biased, DType.FLOAT64) if dtype_of(softmax_precision).bits == 64 else biased
    shares = tosa.cast(layers.Softmax(3)(precise), raw.dtype)
    if bias:  # a query that may see no key gives zeros
        blind = tosa.equal(tosa.Reduce("MAX", bias.rank - 1)(bias), -math.inf)
        if blind.data is None or blind.data.any():
            shares = tosa.select(blind, 0, shares)
    y, stages = weighted(shares, v), (raw, limited, biased, shares)
    require(0 <= qk_matmul_output_mode < len(stages), "qk_matmul_output_mode must be from 0 to 3")
    shown = tosa.cast(stages[qk_matmul_output_mode], query.dtype)
    return [merge_heads(y) if query.rank == 3 else y, k, v, shown]


def checked_positions(ids: Value, cos: Value, sin: Value) -> Value:
    """Rows of the rotary caches."""
    require(cos.rank == sin.rank == 2, "the caches must have a row for each position")
    return checks.indices(ids, min(cos.shape[0], sin.shape[0]), role="a position")


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`cos` and `sin` are `[batch, sequence, pairs]`. Elements beyond those pairs stay."""
    pairs, wide = cos.shape[-1], widened(x)
    cos, sin = (tosa.reshape(widened(t), (t.shape[0], 1, *t.shape[1:])) for t in (cos, sin))
    halves = (
        (range(0, 2 * pairs, 2), range(1, 2 * pairs, 2))
        if interleaved
        else (range(pairs), range(pairs, 2 * pairs))
    )
    require(2 * pairs <= x.shape[3], "the caches are wider than half a head")
    a, b = (arrays.strided_slice(wide, 3, half) for half in halves)
    turned = [sub(mul(a, cos), mul(b, sin)), add(mul(a, sin), mul(b, cos))]
    if interleaved:
        woven = tosa.concat([tosa.reshape(half, (*half.shape, 1)) for half in turned], 4)
        turned = [tosa.reshape(woven, (*x.shape[:3], 2 * pairs))]
    rest = tosa.slice_axis(wide, 3, 2 * pairs, x.shape[3])
    return tosa.cast(tosa.concat([*turned, rest], 3), x.dtype)


@reads("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if position_ids:
        position_ids = checked_positions(position_ids, cos, sin)
        cos, sin = (arrays.gather(cache, position_ids, 0) for cache in (cos, sin))
    require(cos.rank == sin.rank == 3, "the caches must have a row for each position")
    cos, sin = (tosa.slice_axis(cache, 2, 0, pairs) for cache in (cos, sin))
    y = rotated(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y
