"""Finding the same node in two files, and whether its constants differ by more than rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from samebits import layers
from samebits.ir import Array
from samebits.tools.diagnose.graph.dequantized import Constant, rms
from samebits.tools.diagnose.graph.subgraphs import EditableNode, Subgraph

_ONE_ROUNDING = 0.004  # as a share of the largest value: half a quantisation step of int8
_FEW_ROUNDINGS = 0.02  # for a constant folded from several, such as a normalisation's gain
_CORRECTION_SIGMAS = 4


def matching_node(node: EditableNode, mine: Subgraph, theirs: Subgraph) -> EditableNode | None:
    """The node of `theirs` that does the job that `node` does in `mine`, if that is clear."""

    def job(x: EditableNode) -> object:
        return x.is_linear or (x.original.op.name, bool(x.constants))

    own = [x.original for x in mine.nodes if job(x) == job(node)]
    others = [x for x in theirs.nodes if job(x) == job(node)]
    return others[own.index(node.original)] if len(own) == len(others) else None


def same_values(a: Constant, b: Constant) -> bool:
    """Whether both could be roundings of the same real numbers."""
    if a.values.size != b.values.size or a.values.shape[:1] != b.values.shape[:1]:
        return False
    b = b.reshaped(a.values.shape)
    slack = 0.501 * (a.scale + b.scale) + 1e-6 * (abs(a.values) + rms(a.values))
    if np.allclose(a.scale, b.scale, 1e-6, 0):
        slack = slack - a.scale  # with equal scales, both would have rounded to the same integers
    return bool(np.all(abs(a.values - b.values) <= slack))


def equivalent_constants(
    mine: Subgraph, inputs: Sequence[Array], theirs: Subgraph
) -> Iterator[tuple[EditableNode, int, Constant]]:
    """Each (node, operand position, constant of `theirs`) that differs only by quantisation."""
    rounds = not (mine.is_float and theirs.is_float)
    for node in mine.nodes:
        if not node.constants or (match := matching_node(node, mine, theirs)) is None:
            continue
        if node.is_linear:
            own, other = node.weights, match.weights
            if same_values(own, other) or (rounds and _are_near(own, other, _ONE_ROUNDING)):
                yield node, 1, other
                if _is_corrected_bias(node, match, mine, inputs):
                    yield node, 2, match.bias
        elif rounds and isinstance(node.op, layers.Binary):
            ((at, own),), (other,) = node.constants.items(), match.constants.values()
            if _are_near(own, other, _FEW_ROUNDINGS):
                yield node, at, other


def _is_corrected_bias(
    node: EditableNode, match: EditableNode, subgraph: Subgraph, inputs: Sequence[Array]
) -> bool:
    """Whether the biases differ only by bias correction, which offsets the weights' rounding."""
    a, b = node.bias, match.bias
    errors = node.weights.values - match.weights.values.reshape(node.weights.values.shape)
    if not errors.any() or a.values.shape != b.values.shape or same_values(a, b):
        return False
    noise = np.linalg.norm(errors.reshape(len(errors), -1), axis=1)
    most = _CORRECTION_SIGMAS * noise * rms(subgraph.operand(node, inputs))
    return bool(np.all(abs(a.values - b.values) <= most + a.scale + b.scale))


def _are_near(a: Constant, b: Constant, share: float) -> bool:
    """For floats that were dequantised earlier: they have been rounded, but declare no scale."""
    if a.quantized or b.quantized or a.values.dtype.kind != "f" or a.values.size != b.values.size:
        return False
    apart = abs(a.values.ravel() - b.values.ravel())
    return bool(np.all(apart <= share * abs(a.values).max(initial=0)))
