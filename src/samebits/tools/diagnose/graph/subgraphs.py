"""Parts of a model graph that run on dequantised values, and that a hypothesis can edit."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Graph, Node, Op, Value
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph import dequantized
from samebits.tools.diagnose.graph.dequantized import Constant, compute, limits_of

_AFFINE = ("add", "sub", "mul", "div")

Observer = Callable[[Value, Array], Array]  # gets each result, and returns the array to go on with


@dataclass(frozen=True, eq=False)
class EditableNode:
    """A node of the model graph, evaluated as `before`, `op`, `after` and then a clamp.

    `constants` holds the operands that depend on no input, by position. `after` gets the result and
    the first operand. The clamp is to the fused `activation` and to the `limits` of the output's
    quantised type. `slack` is added to the tolerance, for an edit that has a rounding of its own.
    """

    original: Node
    op: Op
    constants: Mapping[int, Constant]
    activation: Bounds
    limits: Bounds
    before: Callable[[Array], Array] | None = None
    after: Callable[[Array, Array], Array] | None = None
    slack: float = 0.0

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.original.inputs

    @property
    def output(self) -> Value:
        return self.original.outputs[0]

    @property
    def weights(self) -> Constant:
        return self.constants[1]

    @property
    def bias(self) -> Constant:
        return self.constants[2]

    @property
    def is_view(self) -> bool:
        """Whether it only rearranges one tensor."""
        moves = isinstance(self.op, tosa.Movement | tosa.Annotate)
        return moves and len(self.inputs) - len(self.constants) == 1

    @property
    def is_fusable(self) -> bool:
        """Whether converters commonly fuse it into the layer before it."""
        if isinstance(self.op, layers.Binary):
            return self.op.function in _AFFINE and bool(self.constants)
        return isinstance(self.op, QuantizationChange | layers.Clip)

    @property
    def computes(self) -> bool:
        """Whether it does more than rearrange or requantise its input."""
        return not (self.is_view or isinstance(self.op, QuantizationChange))

    @property
    def is_anchor(self) -> bool:
        """Whether it is the core of a layer, such as a convolution or a pool."""
        return not (self.is_view or self.is_fusable)

    @property
    def is_linear(self) -> bool:
        """Whether it is a convolution or a dense layer, with constant `weights` and `bias`."""
        return isinstance(self.op, layers.Linear) and {1, 2} <= self.constants.keys()

    def clamp(self, saturating: bool) -> Bounds:
        """The bounds that the result is clamped to.

        If not `saturating`, the limits of the quantised type are ignored, unless they start at 0:
        quantisers fold a ReLU or ReLU6 into the output's range in that way.
        """
        low, high = self.limits
        if not saturating and _keeps_sign(self.original):
            return self.activation
        if not saturating:
            high = high if low == 0 and math.isclose(high, 6, rel_tol=1e-3) else math.inf
            low = low if low == 0 else -math.inf
        return self.activation.then(Bounds(low, high))

    def with_constant(self, position: int, values: Array) -> EditableNode:
        old = self.constants[position]
        new = replace(old, values=np.asarray(values, old.values.dtype))
        return replace(self, constants={**self.constants, position: new})


def _keeps_sign(node: Node) -> bool:
    """Whether the result cannot be negative anyway. A range that starts at 0 is then no ReLU."""
    op = node.op
    keeps = isinstance(op, layers.Pooling | layers.Mean | layers.ImageResize | QuantizationChange)
    keeps |= isinstance(op, layers.Binary) and op.function in ("add", "mul", "maximum", "minimum")
    return keeps and all(limits_of(x.type).low == 0 for x in node.inputs)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The nodes that compute `output` from `inputs`: usually one layer, and none for an input."""

    inputs: tuple[Value, ...]
    output: Value
    nodes: tuple[EditableNode, ...]
    profile: Profile

    @property
    def results(self) -> list[Value]:
        return [y for node in self.nodes for y in node.original.outputs]

    @property
    def anchors(self) -> list[EditableNode]:
        return [node for node in self.nodes if node.is_anchor]

    @property
    def main(self) -> EditableNode | None:
        """The node that names the subgraph in a report: its last anchor, if it has one."""
        working = self.anchors or [node for node in self.nodes if node.is_fusable] or self.nodes
        return working[-1] if working else None

    @property
    def is_float(self) -> bool:
        """Whether it has no quantised operand and no integer result."""
        quantized = any(x.quantization for node in self.nodes for x in node.inputs)
        return not quantized and all(y.dtype.is_float for y in self.results)

    @property
    def uses_raw_integers(self) -> bool:
        """Whether it computes on a quantised tensor's stored integers, ignoring their scale."""
        relabelled = (node.output for node in self.nodes if isinstance(node.op, tosa.Annotate))
        return any(y.quantization is None for y in relabelled)

    def node_for(self, original: Node) -> EditableNode:
        return next(node for node in self.nodes if node.original is original)

    def edited(self, node: EditableNode, new: EditableNode | None = None, **edits: Any) -> Subgraph:
        """A copy with `edits` made to the fields of `node`, or of `new` if that replaces it."""
        old = node.original
        nodes = (replace(new or x, **edits) if x.original is old else x for x in self.nodes)
        return replace(self, nodes=tuple(nodes))

    def fusable_chain(self, node: EditableNode) -> list[EditableNode]:
        """`node`, and then the views and fusable nodes that its result goes through."""
        chain = [node]
        for later in self.nodes:
            if not later.is_anchor and chain[-1].output in later.inputs:
                chain.append(later)
        return chain

    @property
    def final_nodes(self) -> list[EditableNode]:
        """The last node that does arithmetic, and those after it, which can only clamp."""
        chain = self.fusable_chain(self.main) if self.main else []
        shifts = [at for at, node in enumerate(chain) if isinstance(node.op, layers.Binary)]
        return chain[max(shifts, default=0) :]

    def final_clamp(self, saturating: bool) -> Bounds:
        clamps = (node.clamp(saturating) for node in self.final_nodes)
        return functools.reduce(Bounds.then, clamps, UNBOUNDED)

    def unclamped(self, nodes: Collection[EditableNode] | None = None) -> Subgraph:
        """A copy without the clamps of `nodes`. The default is the main node's fusable chain."""
        if nodes is None:
            nodes = self.fusable_chain(self.main) if self.main else ()
        subgraph = self
        for node in nodes:
            subgraph = subgraph.edited(node, activation=UNBOUNDED, limits=UNBOUNDED)
        return subgraph

    def evaluate(
        self, inputs: Sequence[Array], saturating: bool = True, observe: Observer | None = None
    ) -> Array:
        """The dequantised output for dequantised inputs. Nothing is rounded on the way."""
        arrays = dict(zip(self.inputs, inputs, strict=True))
        last_reader = {x: node for node in self.nodes for x in node.inputs}
        for node in self.nodes:
            operands = [
                node.constants[at].values if at in node.constants else arrays[x]
                for at, x in enumerate(node.inputs)
            ]
            for value, y in zip(node.original.outputs, self._results(node, operands, saturating)):
                arrays.setdefault(value, observe(value, y) if observe else y)
            for x in node.inputs:
                if last_reader[x] is node and x is not self.output:
                    arrays.pop(x, None)
        return arrays[self.output]

    def _results(self, node: EditableNode, operands: list[Array], saturating: bool) -> list[Array]:
        with np.errstate(all="ignore"):
            if node.before:
                operands[0] = node.before(operands[0])
            first, *others = compute(node.original, node.op, operands, self.profile)
            if first.size == (tensor := node.output.type).size:
                first = first.reshape(tensor.shape)
            if node.after:
                first = node.after(first, operands[0])
        if (bounds := node.clamp(saturating)) != UNBOUNDED:
            first = np.clip(first, *bounds).astype(first.dtype, copy=False)
        return [first, *others]

    def operand(self, node: EditableNode, inputs: Sequence[Array]) -> Array:
        """The first operand that `node` gets when the subgraph is evaluated on `inputs`."""
        earlier = self.nodes[: self.nodes.index(node)]
        return replace(self, nodes=earlier, output=node.inputs[0]).evaluate(inputs)

    def run_exact(self, stored: Sequence[Array], profile: Profile | None = None) -> Array:
        """The exact bits of the layers as they are in the file. Edits to nodes are ignored."""
        return dequantized.run_exact(self.inputs, [self.output], stored, profile or self.profile)[0]

    def evaluate_exactly(self, inputs: Sequence[Array]) -> Array:
        """As `evaluate`, but quantises the inputs and uses `run_exact`."""
        stored = [dequantized.quantize(x, value.type) for x, value in zip(inputs, self.inputs)]
        return dequantized.dequantize(self.run_exact(stored), self.output.type)


class EditableNetwork:
    """A whole model graph as editable nodes, from which subgraphs are cut.

    Constant nodes are folded into operands. Run-time checks are dropped, except in `checked`.
    """

    def __init__(self, graph: Graph, profile: Profile):
        self.checked, self.graph, self.profile = graph, tosa.without_checks(graph), profile
        self.nodes: dict[Node, EditableNode] = {}
        self.readers: dict[Value, list[EditableNode]] = {x: [] for x in self.graph.parameters}
        for node in self.graph.nodes:
            if any(x in self.readers for x in node.inputs):
                self.nodes[node] = self._editable(node)
                for x in dict.fromkeys(node.inputs):
                    self.readers.get(x, []).append(self.nodes[node])
                self.readers |= {y: [] for y in node.outputs}

    def with_profile(self, profile: Profile) -> EditableNetwork:
        other = copy.copy(self)
        other.profile = profile
        return other

    def _editable(self, node: Node) -> EditableNode:
        op = node.op
        fixed = {at: x for at, x in enumerate(node.inputs) if x not in self.readers}
        constants = {at: Constant.of(x, self.profile) for at, x in fixed.items()}
        if isinstance(op, layers.Linear) and op.output and {1, 2} <= constants.keys():
            constants[2] = _effective_bias(node, constants[1], constants[2])
        activation = op.activation if isinstance(op, layers.Activated) else UNBOUNDED
        computes = isinstance(op, layers.Layer) and len(node.outputs) == 1
        limits = limits_of(node.output.type) if computes else UNBOUNDED
        return EditableNode(node, op, constants, activation, limits)

    def subgraph(self, output: Value, known: Container[Value]) -> Subgraph:
        """The nodes that compute `output` from the nearest `known` values or graph inputs."""
        inputs: set[Value] = set()
        nodes: set[Node] = set()
        pending = [output]
        while pending:
            value = pending.pop()
            if value in known or value.node is None or value.node not in self.nodes:
                inputs.add(value)
            elif value.node not in nodes:
                nodes.add(value.node)
                pending += (x for x in value.node.inputs if x in self.readers)
        body = tuple(self.nodes[node] for node in sorted(nodes, key=lambda node: node.serial))
        return Subgraph(tuple(sorted(inputs, key=lambda x: x.serial)), output, body, self.profile)

    def boundaries(self) -> list[Value]:
        """The value at the end of each layer, after all that a converter might fuse into it."""
        outputs = set(self.graph.outputs.values())

        def can_end(node: EditableNode) -> bool:
            """A view ends a layer only if it gives raw integers their scale back."""
            x, y = node.inputs[0], node.output
            return not node.is_view or bool(x.node and not x.quantization and y.quantization)

        def fuses_onward(value: Value) -> bool:
            readers = self.readers[value]
            if value in outputs or len(readers) != 1 or readers[0].is_anchor:
                return False
            y = readers[0].output
            return can_end(readers[0]) or (y.type.size == value.type.size and fuses_onward(y))

        return [
            y
            for original, node in self.nodes.items()
            for y in original.outputs
            if y in outputs or (self.readers[y] and can_end(node) and not fuses_onward(y))
        ]


def _effective_bias(node: Node, weights: Constant, bias: Constant) -> Constant:
    """Integer kernels add the bias's integers to the accumulator, whatever scale it declares."""
    x, _, value = node.inputs
    assert x.quantization is not None
    scale = np.broadcast_to(x.quantization.scale * weights.scale.ravel(), value.shape)
    if value.data is None:
        return replace(bias, scale=np.maximum(scale, bias.scale.ravel()))
    return Constant((value.data * scale).astype(np.float32), scale, value)


def tensor_name(value: Value, subgraph: Subgraph | None = None) -> str | None:
    """The file's name for `value`, or else for the nearest tensor after or before it."""
    later = subgraph.results if subgraph else ()
    for candidate in (value, *(y for y in later if y.serial > value.serial)):
        if candidate.label:
            return candidate.label.name
    return tensor_name(value.operands[0]) if value.operands else None
