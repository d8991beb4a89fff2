"""Attention and rotary embeddings: ONNX's own, then those that ONNX Runtime's tools write."""

from __future__ import annotations

from typing import Any

from samebits import layers, tosa
from samebits.errors import require, support
from samebits.formats.onnx.operators.microsoft import matmul_integer_to_float
from samebits.formats.onnx.registry import Context, passes_attributes_to, reads
from samebits.formats.onnx.tensors import dtype_of
from samebits.formats.ops import arrays, attention, checks
from samebits.formats.ops.arithmetic import add, gemm
from samebits.formats.ops.attention import attend, merge_heads, positions, split_heads
from samebits.formats.ops.operands import constant_integer
from samebits.ir import Shape, Value, constant
from samebits.ir.sizes import hint, maximum, minimum
from samebits.layers.arranging import positions_along


@reads("Attention", since=23)
def attention_node(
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
    window = left_window_size, 0 if is_causal else right_window_size
    # Releases of ONNX have swapped modes 1 and 2 without a new opset: capped and masked scores.
    ambiguous = qk_matmul_output_mode == 1 or (qk_matmul_output_mode == 2 and softcap)
    is_masked = mask or lengths or max(window) >= 0
    support(
        not (ambiguous and is_masked and context.opset < 25 and context.outputs > 3),
        "a mask and a qk_matmul_output_mode that releases of ONNX define differently",
    )
    past_length = past_key.shape[2] if past_key else 0
    in_float64 = dtype_of(softmax_precision).bits == 64
    y, stages = attend(q, k, v, mask, lengths, past_length, window, scale, softcap, in_float64)
    require(0 <= qk_matmul_output_mode < len(stages), "qk_matmul_output_mode must be from 0 to 3")
    shown = tosa.cast(stages[qk_matmul_output_mode], query.dtype)
    return [merge_heads(y) if query.rank == 3 else y, k, v, shown]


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
    tables = cos, sin, position_ids
    return attention.rotary(x, *tables, num_heads, rotary_embedding_dim, interleaved != 0)


def _visible(mask: Value, batch: int, keys: int) -> Value:
    """The keys that each query sees. `mask` holds lengths, or a flag for each key or each pair."""
    if mask.shape == (batch,):
        return tosa.greater(positions(1, mask), tosa.arange(keys))
    support(mask.rank in (2, 3), f"a mask of shape {list(mask.shape)}")
    queries = mask.shape[1] if mask.rank == 3 else 1
    return tosa.greater(tosa.reshape(mask, (mask.shape[0], 1, queries, mask.shape[-1])), 0)


@reads("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *unsupported: Value | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    support(key and value and query.rank == 3, "packed inputs")
    support(not any(unsupported), "a shared cache")
    assert key and value
    parts, width = [query, key, value], query.shape[2]
    if bias:
        slices = arrays.split(bias, 0, (width, width, bias.type.size - 2 * width))
        parts = [add(x, offset) if x.rank == 3 else x for x, offset in zip(parts, slices)]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    if past_key and past_value:
        k, v = tosa.concat([past_key, k], 2), tosa.concat([past_value, v], 2)
    scores, keys = attention.scores_of(q, k, scale), k.shape[2]
    if attention_bias:
        scores = add(scores, tosa.cast(attention_bias, scores.dtype))
    if mask:
        visible = _visible(mask, q.shape[0], keys)
        scores = add(scores, attention.mask_bias([visible], scores.dtype, mask_filter_value))
    if unidirectional and q.shape[2] > 1:
        at = positions(q.shape[2], past_key.shape[2] if past_key else 0)
        scores = add(
            scores, attention.mask_bias([tosa.greater_equal(at, tosa.arange(keys))], scores.dtype)
        )
    return [merge_heads(attention.weighted(layers.Softmax(3)(scores), v)), k, v]


@passes_attributes_to(multi_head_attention)
def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Shape = (),
    **attributes: Any,
) -> list[Value]:
    support(not do_rotary and not past_present_share_buffer, "rotation or a shared cache")
    sizes = qkv_hidden_sizes or (projected.shape[-1] // 3,) * 3
    q, k, v = arrays.split(projected, 2, sizes)
    past_key, past_value = (past and arrays.gather(past, constant(at), 0) for at in (0, 1))
    operands = q, k, v, None, mask, attention_bias, past_key, past_value
    y, *present = multi_head_attention(*operands, **attributes)
    if sizes[1] != sizes[2]:
        return [y]
    return [y, tosa.concat([tosa.reshape(x, (1, *x.shape)) for x in present], 0)]


@reads("com.microsoft.Attention")
@passes_attributes_to(_self_attention)
def packed_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,  # concerns only a shared cache
    **attributes: Any,
) -> list[Value]:
    return _self_attention(gemm(x, weights, bias), mask, past, attention_bias, **attributes)


@reads("com.microsoft.QAttention")
@passes_attributes_to(_self_attention)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(projected, mask, past, None, **attributes)


def _cached(past: Value | None, new: Value, at: Value, length: int) -> Value:
    """A cache of `length` positions: what `past` holds before `at`, then `new`, then zeros."""
    with tosa.in_any_form():
        starts = tosa.reshape(tosa.slice_axis(at, 2, 0, 1), (at.shape[0],))
    if past is None or (not hint(past.type.size) and hint(past.shape[3]) != hint(new.shape[3])):
        past = arrays.zeros(arrays.with_size(new.shape, 2, 0), new.dtype)
    return layers.Appended(length)(past, new, starts)


def _windowed(
    past: Value | None, new: Value, at: Value, ends: Value, total: int, window: int
) -> tuple[Value, Value, Value]:
    """For a cache that keeps only the latest positions, and drops several whenever it is full.

    Returns the positions of the rows that the queries may see, those rows, and the next cache.
    """
    require(window > 0, "sliding_window_cache needs a local_window_size")
    if past is None or not past.type.size:  # so that a state may start empty
        past = arrays.zeros(arrays.with_size(new.shape, 2, window), new.dtype)
    capacity = past.shape[2]
    require(capacity >= window, "the cache must hold the whole window")
    step = capacity - window + 1

    def dropped(length: Value) -> Value:
        excess = tosa.maximum(tosa.sub(length, capacity), 0)
        return tosa.mul(tosa.intdiv(tosa.add(excess, step - 1), step), step)

    first, length = dropped(tosa.slice_axis(at, 2, 0, 1)), minimum(capacity + new.shape[2], total)
    held = tosa.slice_axis(past, 2, 0, minimum(capacity, length))
    seen = _cached(held, new, tosa.sub(at, first), length)
    rows = tosa.minimum(positions(capacity, tosa.sub(dropped(ends), first)), length - 1)
    rows = tosa.broadcast_to(tosa.reshape(rows, (-1, capacity)), (new.shape[0], capacity))
    return tosa.add(first, tosa.arange(length)), seen, arrays.gather(seen, rows, 2, batch_dims=1)


def _shared(past: Value | None, last_positions: Value, length: int) -> Value:
    """A cache that another layer has already filled, with zeros after its last position."""
    require(past and past.shape[2] == length, "with no new keys, the cache must hold them all")
    assert past
    held = tosa.greater_equal(positions(1, last_positions), positions_along(0, 2, length))
    return tosa.select(held, past, 0)


@reads("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    *unsupported: Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 0.0,  # concerns only the norms, which are refused
    qk_output: int = 0,  # concerns only the fourth output, which is refused
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    support(not any(unsupported) and smooth_softmax != 1, "head sinks, norms or query_seqlens")
    support(k_quant_type == v_quant_type == "NONE", "a quantised cache")
    support(causal, "no causal mask")
    support(not position_ids, "position_ids")
    if key and value:
        q = split_heads(query, num_heads)
        k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        heads = num_heads, kv_num_heads, kv_num_heads
        q, k, v = arrays.split(split_heads(query, sum(heads)), 1, heads)
    count, total = q.shape[2], constant_integer(total_length, "a length")
    require(count > 0, "there are no new tokens, and it needs at least one")
    # Only the first prompt may be padded, so that its last valid key precedes its last query.
    has_past = minimum(abs(total - count), 1)  # as a size, so that one program serves both cases
    earliest = (1 if sliding_window_cache else has_past) * maximum(count - 1, 0)
    last_positions = checks.within(last_positions, earliest, total - 1, "seqlens_k")
    at = positions(count, tosa.mul(tosa.sub(last_positions, count - 1), has_past))
    if do_rotary:
        require(cos and sin, "do_rotary needs the two caches")
        assert cos and sin
        ids = attention.checked_positions(tosa.reshape(at, (-1, count)), cos, sin)
        tables = arrays.gather(cos, ids, 0), arrays.gather(sin, ids, 0)
        q = attention.rotate_pairs(q, *tables, rotary_interleaved != 0)
        k = attention.rotate_pairs(k, *tables, rotary_interleaved != 0) if k.shape[2] else k
    if sliding_window_cache:
        support(k.shape[2] and not attention_bias, "a window's cache with a bias, or no new keys")
        ends = positions(1, tosa.add(last_positions, 1))
        keys, k, present_key = _windowed(past_key, k, at, ends, total, local_window_size)
        _, v, present_value = _windowed(past_value, v, at, ends, total, local_window_size)
    else:
        length = maximum(total, past_key.shape[2] if past_key else 0)
        present_key, present_value = presents = [
            _cached(past, new, at, length) if k.shape[2] else _shared(past, last_positions, length)
            for past, new in ((past_key, k), (past_value, v))
        ]
        keys, (k, v) = tosa.arange(total), (tosa.slice_axis(x, 2, 0, total) for x in presents)

    scores = attention.scores_of(q, k, scale)
    scores = attention.soft_capped(scores, softcap)
    if attention_bias:
        scores = add(scores, tosa.cast(attention_bias, scores.dtype))
    latest = tosa.minimum(at, positions(1, last_positions))
    allowed = [tosa.greater_equal(latest, keys)]
    if local_window_size >= 0:
        allowed.append(tosa.greater(keys, tosa.sub(at, local_window_size)))
    probs = layers.Softmax(3)(add(scores, attention.mask_bias(allowed, scores.dtype)))
    if local_window_size > 0:
        # The window of a query in a prompt's padding may have passed the last key.
        probs = tosa.select(tosa.greater(latest, tosa.sub(at, local_window_size)), probs, 0)
    return [merge_heads(attention.weighted(probs, v)), present_key, present_value]


@reads("com.microsoft.RotaryEmbedding")
def microsoft_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    support(scale == 1 and not is_packed_batching, "a scale or packed batches")
    if position_ids.rank < 2:  # the first position
        latest = cos.shape[0] - x.shape[-2]
        position_ids = checks.within(position_ids, 0, latest, "the first position")
        position_ids = tosa.reshape(positions(x.shape[-2], position_ids), (1, -1))
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return attention.rotary(
        x, cos, sin, position_ids, heads, rotary_embedding_dim, interleaved != 0
    )
