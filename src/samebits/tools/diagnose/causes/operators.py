"""Another operator, one that is left out, or operands in each other's places."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Op, Value
from samebits.layers import RELU, UNBOUNDED, Bounds
from samebits.tools.diagnose.causes.candidate import CandidateNode, Hypothesis
from samebits.tools.diagnose.causes.parameters import row_factors
from samebits.tools.diagnose.graph.dequantized import HypotheticalOp
from samebits.tools.diagnose.graph.layouts import transposes
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name

_MAX_EXCHANGED = 4  # inputs of a layer


def _gated_by(gate: Callable[[Array], Array]) -> Op:
    return HypotheticalOp(lambda x: x * gate(x))


_PLAIN = (layers.Unary(x) for x in ("sigmoid", "tanh", "gelu", "gelu_tanh", "hard_swish", "elu"))
_FUNCTIONS: dict[str, Op] = {
    **{op.name: op for op in _PLAIN},
    "HardSigmoid with alpha 0.2": layers.Unary("hard_sigmoid", (0.2, 0.5)),
    "HardSigmoid with alpha 1/6": layers.Unary("hard_sigmoid", (1 / 6, 0.5)),
    "Swish": _gated_by(lambda x: 1 / (1 + np.exp(-x))),
    "QuickGelu": _gated_by(lambda x: 1 / (1 + np.exp(-1.702 * x))),
    "Mish": _gated_by(lambda x: np.tanh(np.logaddexp(x, 0))),
    "Softsign": _gated_by(lambda x: 1 / (1 + abs(x))),
    "Softplus": HypotheticalOp(lambda x: np.logaddexp(x, 0)),
}
_CLAMPS = {"Relu": RELU, "Relu6": Bounds(0.0, 6.0)}
_CURVES = {"elu", "erf", "gelu", "gelu_tanh", "hard_sigmoid", "hard_swish", "leaky_relu"}
_CURVES |= {"prelu", "sigmoid", "tanh"}


def _functions_of_one_tensor(subgraph: Subgraph) -> dict[Value, tuple[Value, list[EditableNode]]]:
    """For each result that is an elementwise function of one tensor: that, and the nodes."""
    found: dict[Value, tuple[Value, list[EditableNode]]] = {}
    for node in subgraph.all_nodes:
        if not (isinstance(node.op, layers.Unary | layers.Binary) or node.is_fusable):
            continue
        parts = [found.get(x, (x, [])) for x in node.variables]
        if _is_curved(node) or all(x.values.size == 1 for x in node.constants.values()):
            if len({root for root, _ in parts}) == 1:
                earlier = dict.fromkeys(x for _, nodes in parts for x in nodes)
                found[node.output] = parts[0][0], [*earlier, node]
    return found


def _is_curved(node: EditableNode) -> bool:
    return isinstance(node.op, layers.Unary | layers.Binary) and node.op.function in _CURVES


def activation_function(c: CandidateNode) -> Iterator[Hypothesis]:
    """Another function in place of one that the file has as an operator, or spells out."""
    functions = _functions_of_one_tensor(c.subgraph)
    root, nodes = functions.get(c.node.output, (c.node.output, []))
    is_last = not any(c.node in own[:-1] and own[-1].computes for _, own in functions.values())
    # x * relu6(x + 3) / 6 has no curved operator, but multiplies two functions of one tensor.
    telling = [x for x in nodes if _is_curved(x) or (x.op.name == "Mul" and not x.constants)]
    if not telling or not c.node.computes or not (is_last or _is_curved(c.node)):
        return
    if not c.same_file and not c.operators_differ:
        return
    names = [x.op.name for x in nodes if x.computes]
    own = names[0] if len(names) == 1 else f"activation function ({', '.join(names)})"
    if not is_last or _is_curved(c.node):
        root, own = c.node.inputs[0], c.node.op.name
    limits = c.node.limits if c.same_file else UNBOUNDED

    # One option sets the function of all of a recurrent cell's gates.
    alike = [x for x in c.subgraph.all_nodes if x.op == c.node.op and _is_curved(x)]
    is_first_gate = len(alike) > 1 and alike[0] is c.node

    def instead(claim: str, op: Op, clamp: Bounds = UNBOUNDED) -> Iterator[Hypothesis]:
        yield c.edit(claim, c.node.as_function(op, root), activation=clamp, limits=limits)
        if is_first_gate:
            subgraph = c.subgraph
            for node in alike:
                new = node.as_function(op, node.inputs[0])
                subgraph = subgraph.edited(node, new, activation=clamp, limits=limits)
            yield Hypothesis(f"{claim}, in {len(alike)} places", subgraph)

    theirs = {x.op.name: x.op for x in c.unmatched_nodes if _is_curved(x) and not x.constants}
    yield from instead(f"has lost the {own}", layers.Clip())
    for name, clamp in _CLAMPS.items():
        yield from instead(f"has a {name} in place of the {own}", layers.Clip(), clamp)
    for name, op in (_FUNCTIONS | theirs).items():
        if not name.startswith(own + " ") and name != own:
            yield from instead(f"has a {name} in place of the {own}", op)


def _likely_mistakes(op: Op) -> Iterator[Op]:
    """What a device may compute in place of `op`."""
    if isinstance(op, layers.Pooling):
        kind = layers.MaxPooling if isinstance(op, layers.AveragePooling) else layers.AveragePooling
        yield kind(op.kernel, op.window)
    if isinstance(op, layers.Binary):
        yield from (replace(op, function=x) for x in ("add", "sub", "mul") if x != op.function)


def _replaced(c: CandidateNode) -> Iterator[Hypothesis]:
    node = c.node
    alike = (x for x in c.unmatched_nodes if x.constants.keys() == node.constants.keys())
    others = [x.op for x in alike if len(x.inputs) == len(node.inputs) and x.computes]
    for op in _likely_mistakes(node.op) if c.same_file else others:
        if op.name != node.op.name and not isinstance(op, tosa.WhileLoop):
            yield c.edit(f"computes {op.name} in place of {node.op.name}", op=op)
    if isinstance(node.op, layers.Softmax):
        axis = node.op.axis
        logarithm = HypotheticalOp(lambda x: x - np.logaddexp.reduce(x, axis, keepdims=True))
        yield c.edit("computes LogSoftmax in place of Softmax", op=logarithm)
    if isinstance(node.op, layers.Mean):
        axes, names = node.op.axes, {x.op.name for x in c.unmatched_nodes}
        for name, reduce in (("MAX", np.max), ("SUM", np.sum)):
            if c.same_file or f"REDUCE_{name}" in names:
                formula = HypotheticalOp(lambda x, f=reduce: f(x, axes, keepdims=True))
                yield c.edit(f"takes the {name.lower()} in place of the mean", op=formula)


def _left_out(c: CandidateNode) -> Iterator[Hypothesis]:
    node = c.node
    if node.is_affine and all(x.values.size == 1 for x in node.constants.values()):
        return  # that is a parameter of 0 or 1
    if isinstance(node.op, tosa.Reshape | tosa.Annotate):
        return
    for x in dict.fromkeys(node.variables):
        if x.type.size == node.output.type.size:
            claim = f"leaves out the {node.op.name}"
            if lost := [str(tensor_name(other)) for other in node.variables if other is not x]:
                claim += f" with {', '.join(lost)}"
            yield c.edit(claim, node.as_function(layers.Clip(), x))


def folded_operator(c: CandidateNode) -> Iterator[Hypothesis]:
    """The other file has lost a normalisation or a factor that this side has folded in."""
    if not c.weights_may_differ or (theirs := c.other_weights) is None:
        return
    norm = c.node.batch_norm
    for name, gains in ("BatchNormalization", norm.gain if norm else None), ("Mul", c.node.factors):
        if gains is not None and gains.size == len(theirs.values):
            factors = row_factors(theirs, c.weights, gains.size)
            live = theirs.values.reshape(gains.size, -1).any(axis=1)
            if factors is not None and np.allclose(factors[live], gains[live], 0.02, 0):
                bare = c.with_weights(f"leaves out the {name} after the layer", theirs.values)
                yield c.with_bias(bare.claim, (c.other_bias or c.bias).values, bare.subgraph)


def _exchanged(c: CandidateNode) -> Iterator[Hypothesis]:
    inputs = c.subgraph.inputs
    for first, second in itertools.combinations(inputs[:_MAX_EXCHANGED], 2):
        if first.shape == second.shape and first.dtype is second.dtype:
            order = tuple({first: second, second: first}.get(x, x) for x in inputs)
            claim = f"uses {tensor_name(first)} and {tensor_name(second)} in each other's places"
            yield Hypothesis(claim, replace(c.subgraph, inputs=order))


def _rewired(c: CandidateNode) -> Iterator[Hypothesis]:
    """A wrong connection, or a lost block of several nodes such as a normalisation."""
    node = c.node
    if not (node.computes and node in c.subgraph.nodes and c.has_other_producers):
        return
    sources = dict.fromkeys([*c.subgraph.inputs[:_MAX_EXCHANGED], *node.variables])
    for (at, x), source in itertools.product(enumerate(node.inputs), sources):
        if at not in node.constants and source is not x and source.type.size == x.type.size:
            claim = f"has the {node.op.name} read {tensor_name(source)}, not {tensor_name(x)}"
            operands = (*node.inputs[:at], source, *node.inputs[at + 1 :])
            for layout in transposes(source.shape, x.shape)[:2]:
                yield c.edit(claim, rewired=operands, before=layout, before_at=at)


def operator(c: CandidateNode) -> Iterator[Hypothesis]:
    node = c.node
    if c.match is None and not node.body and not node.only_rounds:
        if node.computes:
            yield from _replaced(c)
        if node.computes or not c.same_file:
            yield from _left_out(c)
    yield from _rewired(c)
    if node is c.subgraph.main:
        yield from _exchanged(c)
    if node.op.name in ("Sub", "Div") and not node.constants:
        claim = f"has the operands of the {node.op.name} in the other order"
        yield c.edit(claim, rewired=node.inputs[::-1])
