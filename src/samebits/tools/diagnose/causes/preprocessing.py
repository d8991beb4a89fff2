"""An input that one side scales or shifts, in operators of its own or within its first layer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Value, kind_of
from samebits.layers.quantize import QuantizationChange
from samebits.passes.layout import is_constant
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.causes.parameters import substituted_constants
from samebits.tools.diagnose.graph.nodes import AFFINE, EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.report.text import first_numbers

_MAX_CHANNELS = 4  # that each get a scale and a shift of their own
_NEGLIGIBLE = 0.01  # a change of scale, or a shift as a share of the input's spread
_KEEP_VALUES = tosa.Reshape | tosa.Transpose | tosa.Annotate | tosa.Cast | QuantizationChange


def _is_input(x: Value) -> bool:
    """Whether `x` is an input of the model, apart from a change of layout, type or scale."""

    def varying(value: Value) -> list[Value]:
        return [y for y in value.operands if not is_constant(y)]

    while x.node:
        is_affine = isinstance(x.op, layers.Binary) and x.op.function in AFFINE
        if not (is_affine or isinstance(x.op, _KEEP_VALUES)) or len(found := varying(x)) != 1:
            return False
        (x,) = found
    return x.label is not None  # a state has none


def _scalings(subgraph: Subgraph | None) -> list[EditableNode]:
    """The nodes that scale or shift an input."""
    return [x for x in (subgraph.nodes if subgraph else ()) if x.is_affine and _is_input(x.output)]


def _with_other_scalings(c: CandidateNode) -> Iterator[Hypothesis]:
    """All of this side's scalings at once, with the other file's constants or else left out."""
    subgraph, claims = c.subgraph, []
    for node in _scalings(subgraph):
        scaling = CandidateNode(c.replay, subgraph, node)
        if scaling.match is None:
            subgraph = subgraph.edited(node, node.as_function(layers.Clip(), *node.variables))
            (constant,) = node.constants.values()
            claims.append(f"has no {node.op.name} with {_listed(constant.values.ravel())}")
        for claim, at, theirs in substituted_constants(scaling) if scaling.match else ():
            subgraph = subgraph.edited(node, node.with_constant(at, theirs.values))
            claims.append(claim)
    if claims:
        yield Hypothesis(f"prepares the input otherwise: it {', and '.join(claims)}", subgraph)


def _listed(numbers: Array) -> str:
    return f"[{first_numbers(numbers)}]" if len(numbers) > 1 else first_numbers(numbers)


def _transformed(
    c: CandidateNode, axis: int, scales: Array, shifts: Array, folded: bool
) -> Hypothesis:
    """The node reads `x * scales + shifts`. If `folded` into the bias, it shifts padding too."""
    shape = [-1 if at == axis else 1 for at in range(c.x.ndim)]
    factor, offset = (x.astype(np.float32).reshape(shape) for x in (scales, shifts))
    is_shifted = np.any(abs(shifts) > _NEGLIGIBLE * c.x.std() * abs(scales).max())
    formula = f"x × {_listed(scales)}" if np.any(abs(scales - 1) > _NEGLIGIBLE) else "x"
    if is_shifted:
        negative = bool(np.all(shifts < 0))
        formula += f" {'+-'[negative]} {_listed(-shifts if negative else shifts)}"
    given = "x, the input as it has prepared it" if _scalings(c.subgraph) else "the input x"
    claim = "" if formula == "x" else f"computes on {formula} where the other has {given}"
    if not folded:
        return c.edit(claim, before=lambda x: x * factor + offset)
    weights = c.weights.values
    moved = (weights * offset.ravel()).reshape(len(weights), -1).sum(axis=1)
    scaled = c.edit(claim, before=lambda x: x * factor).subgraph
    return c.with_bias(claim, c.bias.values + moved, scaled)


def _fitted(c: CandidateNode, axis: int, count: int, folded: bool) -> Iterator[Hypothesis]:
    ones, units = np.ones(count), np.eye(count)
    edits = [(ones + unit, 0 * ones) for unit in units] + [(ones, unit) for unit in units]
    amounts = c.fit_all([_transformed(c, axis, *edit, folded) for edit in edits])
    if amounts is not None:
        if (found := _transformed(c, axis, 1 + amounts[:count], amounts[count:], folded)).claim:
            yield found


def preprocessing(c: CandidateNode) -> Iterator[Hypothesis]:
    first = next(iter(c.subgraph.anchors), c.subgraph.main)
    if c.node is not first or c.node.body or 0 in c.node.constants:
        return
    if not _is_input(c.node.inputs[0]) or kind_of(c.x.dtype) != "f" or not c.x.ndim:
        return
    scalings = _scalings(c.subgraph), _scalings(c.replay.other)
    if not c.same_file and scalings[0] and not scalings[1]:  # plainer than the inverse formula
        yield from _with_other_scalings(c)
    few = [at for at, size in enumerate(c.x.shape) if 1 < size <= _MAX_CHANNELS]
    axis = c.x.ndim - 1 if c.node.is_linear or not few else few[-1]
    op = c.node.op
    is_padded = isinstance(op, layers.Convolution) and op.groups == 1 and np.any(op.window.padding)
    for count in (1, c.x.shape[axis]) if axis in few else (1,):
        for folded in (False, True) if is_padded and c.node.is_linear else (False,):
            for found in _fitted(c, axis, count, folded):
                # Operators that only one file has are evidence, and not just numbers that fit.
                yield found._replace(fitted=c.same_file or len(scalings[0]) == len(scalings[1]))
    if not c.same_file and scalings[1]:
        yield from _with_other_scalings(c)
