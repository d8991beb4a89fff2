"""Finding the same node in two files, and whether its constants differ by more than rounding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samebits import layers
from samebits.ir import Array, Graph, Op, kind_of
from samebits.numerics.agreement import magnitudes
from samebits.tools.diagnose.graph.dequantized import ConstantOperand
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.measures import rms, typical_size

_ONE_ROUNDING = 0.004  # as a share of the largest value: half a quantisation step of int8
_FEW_ROUNDINGS = 0.02  # for a constant folded from several, such as a normalisation's gain
_CORRECTION_SIGMAS = 4
_CHUNK = 1 << 16  # values that are compared at a time
# A clamp has a cause of its own, and a reshape's sizes follow from its operand's.
_NOT_COMPARED = {"activation", "shape", "output", "quantization", "asymmetric", "intermediates"}
_REPEATS = 0.15, 0.7  # the share of a block of 4-bit weights that repeats another of them
_BLOCK, _LEVELS = 16, 7  # the fewest weights that share a scale, and 4 bits' steps above zero
_FLOAT16_TINY = 2.0**-24


def _job(x: EditableNode) -> Hashable:
    return x.is_linear if x.is_linear or x.is_recurrent else (x.original.op.name, bool(x.constants))


def _sized_job(x: EditableNode) -> Hashable:
    return _job(x), x.output.type.size, *(c.values.size for c in x.constants.values())


def matching_node(node: EditableNode, mine: Subgraph, theirs: Subgraph) -> EditableNode | None:
    """The node of `theirs` that does the job that `node` does in `mine`, if that is clear."""
    for key in (_job, _sized_job):
        own, others = (side.alike(node, key) for side in (mine, theirs))
        originals = [x.original for x in own]
        if len(own) == len(others) and node.original in originals:
            return others[originals.index(node.original)]
    return None


def changed_attributes(mine: Op, theirs: Op) -> dict[str, Any]:
    """The attributes of `theirs` that differ, other than those that concern only rounding."""
    found = {}
    for name in vars(mine).keys() & vars(theirs).keys() - _NOT_COMPARED:
        a, b = getattr(mine, name), getattr(theirs, name)
        if not isinstance(a, Graph | np.ndarray) and a != b:
            found[name] = b
    return dict(sorted(found.items()))


def _slack(a: ConstantOperand, b: ConstantOperand) -> Callable[[Array, Array, Array], Array]:
    """How far rounding may put `b` from `a`, given some of its values and both their scales."""
    share = a.error + b.error
    floor = (1e-6 + share / 4) * typical_size(a.values) + _FLOAT16_TINY * bool(share)
    # With equal scales, both would have rounded to the same integers.
    steps = 0.001 if np.allclose(a.scale, b.scale, 1e-6, 0) else 0.501
    return lambda x, mine, theirs: steps * (mine + theirs) + (1e-6 + share) * abs(x) + floor


def differing(a: ConstantOperand, b: ConstantOperand) -> Array:
    """Which values of two constants of one shape are further apart than rounding puts them."""
    with np.errstate(invalid="ignore"):
        x, y = (c.values.astype(np.float32) if c.values.dtype == bool else c.values for c in (a, b))
        return np.asarray((x != y) & ~(abs(x - y) <= _slack(a, b)(x, a.scale, b.scale)))


def same_values(a: ConstantOperand, b: ConstantOperand) -> bool:
    """Whether both could be roundings of the same real numbers."""
    if a.values.size != b.values.size or a.values.shape[:1] != b.values.shape[:1]:
        return False
    b = b.reshaped(a.values.shape)
    if a.values.size <= _CHUNK or kind_of(a.values.dtype) != "f":
        return not differing(a, b).any()
    slack, arrays = _slack(a, b), [a.values, b.values, a.scale, b.scale]
    chunks = np.nditer(arrays, ["external_loop", "buffered"], buffersize=_CHUNK)
    return all(
        np.array_equal(x, y) or np.all(abs(x - y) <= slack(x, *scales)) for x, y, *scales in chunks
    )


def equivalent_constants(
    mine: Subgraph, inputs: Sequence[Array], theirs: Subgraph
) -> Iterator[tuple[EditableNode, int, ConstantOperand]]:
    """Each (node, operand position, constant of `theirs`) that differs only by quantisation."""
    rounds = not (mine.is_float and theirs.is_float)
    for node in mine.all_nodes:
        if not node.constants or (match := matching_node(node, mine, theirs)) is None:
            continue
        if node.is_linear:
            own, other = node.weights, match.weights
            if (
                same_values(own, other)
                or (rounds and _are_near(own, other, _ONE_ROUNDING))
                or _is_rounded_in_blocks(own, other)
                or _is_rounded_in_blocks(other, own)
            ):
                yield node, 1, other
                if same_values(node.bias, match.bias) or (
                    node in mine.nodes and _is_corrected_bias(node, match, mine, inputs)
                ):
                    yield node, 2, match.bias
            elif own.values.shape == other.values.shape and (own.quantized or other.quantized):
                # If only some weights were changed, the rounding of the rest must not hide that.
                if (changed := differing(own, other)).mean() < 0.5:
                    mixed = np.where(changed, own.values, other.values)
                    yield node, 1, replace(other, values=mixed)
                    if same_values(node.bias, match.bias):
                        yield node, 2, match.bias
        elif node.is_lookup or isinstance(node.op, layers.Binary):
            (at, own), other = min(node.constants.items()), min(match.constants.items())[1]
            is_alike = own.values.shape == other.values.shape or own.values.size in own.values.shape
            if (
                kind_of(own.values.dtype) != "f"
                or not is_alike
                or own.values.size != other.values.size
            ):
                continue
            if same_values(own, other.reshaped(own.values.shape)) or (
                rounds and not node.is_lookup and _are_near(own, other, _FEW_ROUNDINGS)
            ):
                yield node, at, other


def _is_corrected_bias(
    node: EditableNode, match: EditableNode, subgraph: Subgraph, inputs: Sequence[Array]
) -> bool:
    """Whether the biases differ only by bias correction, which offsets the weights' rounding."""
    a, b = node.bias, match.bias
    errors = node.weights.values - match.weights.values.reshape(node.weights.values.shape)
    if not errors.any() or a.values.shape != b.values.shape:
        return False
    if not (a.values.any() and b.values.any()) and not (a.quantized or b.quantized):
        return False
    noise = np.linalg.norm(errors.reshape(len(errors), -1), axis=1)
    most = _CORRECTION_SIGMAS * noise * rms(subgraph.operand(node, inputs))
    return bool(np.all(abs(a.values - b.values) <= most + a.scale + b.scale))


def is_blockwise(weights: Array) -> bool:
    """Whether a dense layer's weights were quantised with a scale for each block of a row.

    Such weights are read as floats, and show only by how often a value repeats in a block.
    """
    if kind_of(weights.dtype) != "f" or weights.ndim != 2 or weights.shape[1] < _BLOCK:
        return False
    blocks = np.sort(weights[:, :_BLOCK])
    repeats = np.mean((blocks[:, :-1] == blocks[:, 1:]) & (blocks[:, 1:] != 0))
    return bool(_REPEATS[0] < repeats < _REPEATS[1] and np.any(blocks != np.floor(blocks)))


def block_rounding(weights: Array) -> Array:
    """For each output channel, the most that quantising it in blocks may have moved a weight."""
    if not is_blockwise(weights):
        return np.zeros((len(weights), *[1] * (weights.ndim - 1)), np.float32)
    return np.asarray(abs(weights).max(axis=1, keepdims=True) / _LEVELS)


def _is_rounded_in_blocks(fine: ConstantOperand, coarse: ConstantOperand) -> bool:
    a, b = fine.values, coarse.values
    if a.shape != b.shape or coarse.quantized:
        return False
    if (
        isinstance(w := coarse.origin, layers.BlockQuantized)
        and w.scales.shape[:-1] == a.shape[:-1]
    ):
        most = abs(w.scales).max(-1)  # a whole step, since symmetric blocks are clipped at one end
    elif is_blockwise(b):
        most = abs(a).max(1) / _LEVELS
    else:
        return False
    apart, factor = abs(a - b), np.vdot(a, b) / (np.vdot(a, a) or 1)
    return bool(abs(factor - 1) < 0.03 and np.all(apart.max(-1) <= most))


def _are_near(a: ConstantOperand, b: ConstantOperand, share: float) -> bool:
    """For floats that were dequantised earlier: they have been rounded, but declare no scale."""
    if (
        a.quantized
        or b.quantized
        or kind_of(a.values.dtype) != "f"
        or a.values.size != b.values.size
    ):
        return False
    if not (np.isfinite(a.values).all() and np.isfinite(b.values).all()):  # a mask is not rounded
        return False
    apart = abs(a.values.ravel() - b.values.ravel())
    largest = np.minimum(abs(a.values).max(initial=0), magnitudes(a.values)).ravel()
    return bool(np.all(apart <= share * largest))
