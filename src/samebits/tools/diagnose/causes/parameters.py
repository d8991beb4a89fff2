"""An attribute or a constant that has another value.

Where the other file shows the value, it is substituted. Otherwise one number is estimated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Shape, kind_of
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.graph.dequantized import ConstantOperand
from samebits.tools.diagnose.graph.node_matching import changed_attributes, differing, same_values
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.measures import row_gains, typical_size
from samebits.tools.diagnose.report.text import first_numbers

_LAST_BITS = 1e-5
_PARAMETER_NAMES = ("alpha", "beta")  # of an activation function, as ONNX calls them
_NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}
_OPPOSITES = {"add": "sub", "sub": "add", "mul": "div", "div": "mul"}
_ROLES = {"add": "offset", "sub": "offset", "mul": "factor", "div": "divisor", "pow": "exponent"}


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def _has(name: str, theirs: object, mine: object) -> str:
    return f"has the {name} {_shown(theirs)}, not {_shown(mine)}"


def _attribute_claims(name: str, mine: Any, theirs: Any) -> Iterator[str]:
    if isinstance(mine, tosa.Window):
        parts = ((x, getattr(theirs, x), getattr(mine, x)) for x in vars(mine))
    elif name == "parameters":
        named = zip(_PARAMETER_NAMES, itertools.zip_longest(theirs, mine, fillvalue=1.0))
        parts = ((x, *values) for x, values in named)
    else:
        parts = (x for x in [(name.replace("_", " "), theirs, mine)])
    return (_has(*part) for part in parts if _shown(part[1]) != _shown(part[2]))


def _attributes(c: CandidateNode) -> Iterator[Hypothesis]:
    op = c.node.op
    for other in c.counterparts:
        if other.op.name == op.name and (changes := changed_attributes(op, other.op)):
            claims = (_attribute_claims(x, getattr(op, x), new) for x, new in changes.items())
            if claim := ", and ".join(itertools.chain(*claims)):
                yield c.edit(claim, op=replace(cast(Any, op), **changes))


def _role(c: CandidateNode, at: int) -> str:
    """What to call the node's constant at position `at`."""
    node = c.node
    if node.is_linear:
        return "weights" if at == 1 else "bias"
    if node.is_lookup:
        return "table"
    if node.body:
        return "initial state"
    if not isinstance(node.op, layers.Binary):
        return "fill value" if isinstance(node.op, tosa.Pad) else f"{node.op.name}'s operand {at}"
    readers = {x.op.name for x in c.subgraph.all_nodes if node.output in x.inputs}
    is_scalar = node.constants[at].values.size == 1
    is_variance = isinstance(node.variables[0].op, layers.Mean) or readers & {"Sqrt", "Rsqrt"}
    if node.op.function == "add" and is_scalar and is_variance:
        return "epsilon"
    return _ROLES.get(node.op.function, "constant") + "s" * (not is_scalar)


def row_factors(mine: ConstantOperand, theirs: ConstantOperand, rows: int) -> Array | None:
    """If each of `rows` equal parts of `theirs` is a multiple of that of `mine`, the factors."""
    factors = row_gains(*(x.values.reshape(rows, -1) for x in (mine, theirs))).astype(np.float32)
    column = factors.reshape(-1, *[1] * (mine.values.ndim - 1))
    scaled = mine.values * column
    # The factors have an error of their own, so a whole step is allowed on each side.
    slack = (
        mine.scale * abs(column) + theirs.scale + _LAST_BITS * (abs(scaled) + typical_size(scaled))
    )
    slack += 2 * (mine.error + theirs.error) * (abs(scaled) + typical_size(scaled) / 4)
    return factors if np.all(abs(scaled - theirs.values) <= slack) else None


def difference(role: str, mine: ConstantOperand, theirs: ConstantOperand) -> str:
    """How two constants of one shape differ, with both values."""
    a, b = mine.values, theirs.values
    if a.size == 1:
        return _has(role, b.flat[0], a.flat[0])
    apart = differing(mine, theirs)
    if kind_of(a.dtype) == "f" and apart.sum() > 2 and b.any():
        if (factor := row_factors(mine, theirs, 1)) is not None:
            return f"has the {role} multiplied by {factor[0]:.4g}"
    a, b, apart = (np.atleast_1d(x.squeeze()) for x in (a, b, apart))
    worst = np.unravel_index(np.argmax(np.where(apart, abs(a - 1.0 * b), -1)), a.shape)
    rows, where = np.flatnonzero(apart.reshape(len(a), -1).any(axis=1)), ""
    if a.ndim > 1 and len(rows) < len(a):
        where = f", in {len(rows):,} of {len(a):,} rows ({first_numbers(rows)})"
    example = f"{list(map(int, worst))} is {_shown(b[worst])}, not {_shown(a[worst])}"
    return f"differs in {apart.sum():,} of the {a.size:,} values of the {role}{where}: {example}"


def _as_for(node: EditableNode, other: EditableNode, at: int) -> ConstantOperand | None:
    """The constant of `other` that takes the place of the node's at position `at`."""
    mine, theirs = node.constants[at], other.constants.get(at)
    if isinstance(node.op, layers.Binary) and isinstance(other.op, layers.Binary):
        functions = node.op.function, other.op.function
        (position, theirs), *_ = other.constants.items()
        if functions[0] != functions[1]:
            subtracted = at if functions[0] in ("sub", "div") else position
            if _OPPOSITES.get(functions[0]) != functions[1] or not subtracted:
                return None
            with np.errstate(divide="ignore"):
                values = 1 / theirs.values if "mul" in functions else -theirs.values
            theirs = replace(theirs, values=np.asarray(values))
    if theirs is None or theirs.values.size == mine.values.size:
        return theirs and theirs.reshaped(mine.values.shape)
    # One file may have a single number where the other has many.
    broadcasts = isinstance(node.op, layers.Binary) or node.op == tosa.select
    if not broadcasts or 1 not in (mine.values.size, theirs.values.size):
        return None
    if theirs.values.size == 1:
        return _spread(theirs, mine.values.shape)
    return theirs if other.output.shape == node.output.shape else None


def _spread(constant: ConstantOperand, shape: Shape) -> ConstantOperand:
    if constant.values.shape == shape:
        return constant
    values, scale = (np.full(shape, x.flat[0]) for x in (constant.values, constant.scale))
    return replace(constant, values=values, scale=scale)


def substituted_constants(c: CandidateNode) -> Iterator[tuple[str, int, ConstantOperand]]:
    """The claim, the operand's position and the other file's value, for each that differs."""
    for other in (x for x in c.counterparts if x.constants):
        for at, mine in c.node.constants.items():
            if c.node.body and kind_of(mine.values.dtype) != "f":  # it may count the iterations
                continue
            if theirs := _as_for(c.node, other, at):
                if not same_values(own := _spread(mine, theirs.values.shape), theirs):
                    yield difference(_role(c, at), own, theirs), at, theirs


def _constants(c: CandidateNode) -> Iterator[Hypothesis]:
    for claim, at, theirs in substituted_constants(c):
        yield c.edit(claim, c.node.with_constant(at, theirs.values))
    if c.node.is_linear and c.bias_may_differ and c.match and (total := c.other_bias):
        if not same_values(total, c.match.bias):  # it is added afterwards
            yield c.with_bias(difference("bias", c.bias, total), total.values)


def _scaled_channels(c: CandidateNode) -> Iterator[Hypothesis]:
    """A factor for the whole layer, or for each channel, that has been folded into it."""
    if not c.weights_may_differ or (theirs := c.other_weights) is None:
        return
    if (factors := row_factors(c.weights, theirs, len(theirs.values))) is None:
        return
    if np.ptp(factors) <= 0.01 * abs(factors).max():
        claim = f"has the layer's result multiplied by {np.median(factors):.4g}"
    else:
        claim = (
            f"has the output channels multiplied by {factors.min():.4g} to {factors.max():.4g}, "
            "as when a normalisation with other parameters is folded into the layer"
        )
    scaled = c.with_weights(claim, theirs.values)
    yield c.with_bias(claim, c.bias.values * factors, scaled.subgraph)
    if c.other_bias is not None and np.ptp(factors) > 0.01 * abs(factors).max():
        yield c.with_bias(claim, c.other_bias.values, scaled.subgraph)


def _numbers(c: CandidateNode) -> Iterator[tuple[str, float, Callable[[float], EditableNode]]]:
    """Each single number of the node: its name, its value, and the node with another value."""
    node, op = c.node, c.node.op
    if isinstance(op, layers.Binary):

        def with_number(at: int, x: float) -> EditableNode:
            return node.with_constant(at, np.full(node.constants[at].values.shape, x))

        for at, constant in node.constants.items():
            if constant.values.size == 1 and kind_of(constant.values.dtype) == "f":
                yield _role(c, at), constant.values.item(), partial(with_number, at)
    elif isinstance(op, layers.Softmax):
        yield "beta", op.beta, lambda x: replace(node, op=replace(op, beta=x))
    elif isinstance(op, layers.Unary):

        def with_parameter(at: int, x: float) -> EditableNode:
            numbers = (*op.parameters[:at], x, *op.parameters[at + 1 :])
            return replace(node, op=replace(op, parameters=numbers))

        for at, (name, value) in enumerate(zip(_PARAMETER_NAMES, op.parameters)):
            yield name, value, partial(with_parameter, at)


def _estimated(c: CandidateNode) -> Iterator[Hypothesis]:
    """For a device, or a file that spells the layer otherwise or has folded the number away."""
    if c.match is not None:
        return
    for name, mine, edited in _numbers(c):
        if isinstance(op := c.node.op, layers.Binary) and op.function in _NEUTRAL:
            neutral = _NEUTRAL[op.function]
            yield c.edit(_has(name, neutral, mine), edited(neutral))
        if (theirs := c.solve(edited, mine)) is not None:
            claim = _has(name, float(f"{theirs:.4g}"), mine)
            yield c.edit(claim, edited(theirs))._replace(fitted=True)
    if c.same_file and c.node is c.subgraph.main and c.node.is_linear:
        yield from _estimated_factor(c)


def _estimated_factor(c: CandidateNode) -> Iterator[Hypothesis]:
    def scaled(factor: float) -> Hypothesis:
        claim = f"has the layer's result multiplied by {factor:.4g}"
        return c.edit(claim, after=lambda y, _: y * np.float32(factor))

    if (more := c.fit(scaled(2))) and abs(more) > 0.02:
        yield scaled(1 + more)._replace(fitted=True)


def _iterations(c: CandidateNode) -> Iterator[Hypothesis]:
    """A loop that stops early. One that goes on for longer is found from the other side."""
    if (body := c.node.body) is None or body.condition is None:
        return
    loops = (x.body for x in (c.replay.other.all_nodes if c.replay.other else ()) if x.body)
    counts = {body.repeats - 1} if c.same_file else {x.repeats for x in loops if x.condition}
    for count in sorted(n for n in counts if 0 < n < body.repeats):
        claim = f"runs the loop {count} times, not {body.repeats}"
        yield c.edit(claim, body=replace(body, stops_after=count))


def parameter(c: CandidateNode) -> Iterator[Hypothesis]:
    for rule in (_attributes, _iterations, _constants, _scaled_channels, _estimated):
        yield from rule(c)


def _batch_norm_epsilon(c: CandidateNode) -> Iterator[Hypothesis]:
    """Reading a file folds the epsilon into each channel's gain, so it is recovered from those."""
    if c.match is None or (norm := c.node.batch_norm or c.match.batch_norm) is None:
        return
    if not (c.node.is_linear or c.node.op.name == "Mul") or not c.node.constants:
        return
    at, channels = min(c.node.constants), norm.variance.size
    mine, theirs = c.node.constants[at], c.match.constants.get(at)
    if theirs is None or theirs.values.size != mine.values.size or same_values(mine, theirs):
        return
    shape = (channels, mine.values.size // channels)
    if (factors := row_factors(mine.reshaped(shape), theirs.reshaped(shape), channels)) is None:
        return
    if c.node.batch_norm and c.match.batch_norm:
        epsilons = c.node.batch_norm.epsilon, c.match.batch_norm.epsilon
    else:
        # The gains are in the ratio of the square roots of variance + epsilon.
        spread = norm.variance + norm.epsilon
        change = factors ** (-2.0 if c.node.batch_norm else 2.0) - 1
        weights = mine.values.reshape(shape).any(axis=1) / spread
        found = float(f"{norm.epsilon + weights @ change / (weights @ weights):.3g}")
        epsilons = (norm.epsilon, found) if c.node.batch_norm else (found, norm.epsilon)
    with np.errstate(invalid="ignore"):
        expected = np.sqrt((norm.variance + epsilons[0]) / (norm.variance + epsilons[1]))
    live = mine.values.reshape(shape).any(axis=1)
    if epsilons[0] == epsilons[1] or not np.allclose(expected[live], factors[live], 0.02, 0):
        return
    claim = _has("batch normalisation's epsilon", epsilons[1], epsilons[0])
    scaled = c.edit(claim, c.node.with_constant(at, theirs.values.reshape(mine.values.shape)))
    # The offset is added after the gain, and so stays as it is.
    chain = c.subgraph.fusable_chain(c.node)
    if (adder := next((x for x in chain if x.is_linear or x.op.name == "Add"), None)) is None:
        return
    shifted = CandidateNode(c.replay, scaled.subgraph, scaled.subgraph.node_for(adder.original))
    gains = np.where(live, factors, expected)
    yield shifted.with_bias(claim, (shifted.bias.values - norm.offset) * gains + norm.offset)


def _relabelled_scale(c: CandidateNode) -> Iterator[Hypothesis]:
    """Integers that one node writes with one scale, and the next reads with another."""
    if c.replay.other is None or not c.node.computes:
        return
    for before, after in c.replay.other.relabellings:
        written, read = before.scales[0], after.scales[0]
        if not math.isclose(written, read, rel_tol=1e-5):
            factor = np.float32(read / written)
            claim = f"reads with the scale {read:.6g} integers that have the scale {written:.6g}"
            yield from c.with_each_operand(claim, partial(np.multiply, factor))
            yield c.edit(claim, after=lambda y, _, k=factor: y * k)


def _attention_heads(c: CandidateNode) -> Iterator[Hypothesis]:
    """A head that spans several of this side's has the sum of their scores."""
    if not isinstance(c.node.op, layers.BatchMatMul) or c.match is None:
        return
    mine, theirs = c.node.output.shape, c.match.output.shape
    if min(len(mine), len(theirs)) < 3 or mine[-2:] != theirs[-2:]:
        return
    count, rest = divmod(c.node.output.type.size, c.match.output.type.size)
    if count < 2 or rest:
        return

    def joined(scores: Array, _: Array, scale: float) -> Array:
        sums = scores.reshape(-1, count, *mine[-2:]).sum(axis=1) * np.float32(scale)
        return np.repeat(sums, count, axis=0).reshape(mine)

    claim = f"has {mine[-3] // count} attention heads, not {mine[-3]}"
    for scale in (count**-0.5, 1):  # it may follow the size of a head
        yield c.edit(claim, after=partial(joined, scale=scale))


def known_parameter(c: CandidateNode) -> Iterator[Hypothesis]:
    """The parameters that show only in their effect on other numbers."""
    yield from _relabelled_scale(c)
    yield from _batch_norm_epsilon(c)
    yield from _attention_heads(c)
