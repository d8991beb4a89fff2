"""A whole model graph as editable nodes, and where its layers end."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from samebits import layers, tosa
from samebits.formats.model import Model
from samebits.ir import Array, Graph, Node, Value
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import inline
from samebits.layers import UNBOUNDED
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.agreement import coarseness
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph.cells import spelled_out
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, limits_of
from samebits.tools.diagnose.graph.nodes import Body, EditableNode, with_inner
from samebits.tools.diagnose.graph.subgraphs import Lowerings, Subgraph

_HALF_ERROR = 2.0**-9  # four roundings to float16, as a share of the value
_ELEMENT_COST = 10  # of each value that a node writes, in multiply-adds
_SAMPLE = 256  # values of a constant that show whether it was float16


class EditableNetwork:
    """A whole model graph as editable nodes, from which subgraphs are cut.

    Constant nodes are folded into operands. Run-time checks are dropped, except in `checked`.
    `model` is the file, which shows what reading it has folded into other layers.
    """

    def __init__(self, graph: Graph, profile: Profile, model: Model | None = None):
        self.checked, self.graph, self.profile = graph, tosa.without_checks(graph), profile
        self._batch_norms = model.batch_norms() if model else {}
        self._factors = model.channel_factors() if model else {}
        self._lines = model.source_lines if model else {}
        self._coarseness = _coarseness(self.graph)
        self._gated = _gated(self.graph)
        self._loops: Lowerings = {}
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

    @cached_property
    def weighted(self) -> list[EditableNode]:
        """The layers with weights, and those inside recurrent layers."""
        nodes = with_inner([node.expansion or node for node in self.nodes.values()])
        return [node for node in nodes if node.is_linear]

    @cached_property
    def cost(self) -> int:
        """About how many multiply-adds one call takes in a runtime."""
        nodes = self.nodes.values()
        return sum(x.multiply_adds + _ELEMENT_COST * x.output.type.size for x in nodes)

    def release(self) -> None:
        """Frees the dequantised constants until they are next used."""
        for node in self.nodes.values():
            for constant in node.constants.values():
                constant.release()

    def _editable(self, node: Node) -> EditableNode:
        op = node.op
        fixed = {at: x for at, x in enumerate(node.inputs) if x not in self.readers}
        constants = {at: self._constant(x) for at, x in fixed.items()}
        if isinstance(op, layers.Linear) and op.output and {1, 2} <= constants.keys():
            constants[2] = _effective_bias(node, constants[1], constants[2])
        activation = op.activation if isinstance(op, layers.Activated) else UNBOUNDED
        computes = isinstance(op, layers.Layer) and len(node.outputs) == 1
        limits = limits_of(node.output.type) if computes else UNBOUNDED
        norms = (self._batch_norms.get(name) for name in node.sources if self._batch_norms)
        editable = EditableNode(
            node,
            op,
            constants,
            activation,
            limits,
            body=self._loop(node, op) if isinstance(op, tosa.WhileLoop) else None,
            batch_norm=next(filter(None, norms), None),
            factors=next((self._factors[x] for x in node.sources if x in self._factors), None),
            source_lines={x: self._lines[x] for x in node.sources if x in self._lines},
            feeds_gates=node in self._gated,
        )
        if (cell := spelled_out(node)) is None:
            return editable
        states = {at: x for at, x in constants.items() if at < len(cell.parameters)}
        operands = node.inputs[: len(cell.parameters)]
        expansion = replace(editable, rewired=operands, constants=states, body=self._body(cell))
        return replace(editable, expansion=expansion)

    def _constant(self, value: Value) -> ConstantOperand:
        found = ConstantOperand.of(value, self.profile)
        coarse = max(self._coarseness, coarseness([value.dtype]))
        rounded = coarse and value.dtype.is_float and not found.quantized
        return replace(found, error=coarse * _HALF_ERROR) if rounded else found

    def _body(self, graph: Graph) -> Body:
        inner = EditableNetwork(graph, self.profile)
        results, nodes = inner.graph.results, tuple(inner.nodes.values())
        fixed = {y: self._constant(y).values for y in results if y not in inner.readers}
        return Body(tuple(inner.graph.parameters), nodes, tuple(results), fixed)

    def _loop(self, node: Node, op: tosa.WhileLoop) -> Body | None:
        """The body of a loop that counts, so that no edit makes it endless, and does not round."""
        tested = [x for test in op.condition.nodes for x in test.inputs]
        counters = [x for x in (*tested, *op.condition.results) if x in op.condition.parameters]
        rounded = (y.quantization for inner in all_nodes(op.body) for y in inner.outputs)
        if not all(x.dtype.is_integer for x in counters) or any(rounded):
            return None
        # Some converters pass the weights to the loop, and have it hand them on unchanged.
        parameters = [Value(x.type) for x in op.body.parameters]
        carried = zip(parameters, node.inputs, op.body.parameters, op.body.results)
        bound = [x if old is new and x not in self.readers else own for own, x, old, new in carried]
        body = self._body(Graph.of(parameters, inline(op.body, bound)))
        limits = (int(x.data.max()) for x in tested if x.data is not None and x.dtype.is_integer)
        return replace(body, condition=self._body(op.condition), repeats=max(limits, default=1))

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
        ordered = tuple(sorted(inputs, key=lambda x: x.serial))
        return Subgraph(ordered, output, body, self.profile, self._loops)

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

        def is_projection(node: EditableNode) -> bool:
            """Whether it multiplies a recurrent layer's input, ahead of that layer's loop."""
            readers = self.readers[node.output]
            while len(readers) == 1 and not readers[0].is_anchor:
                readers = self.readers[readers[0].output]
            if not (node.is_linear and len(readers) == 1 and readers[0].body):
                return False
            rows = [x.output.shape[-1] for x in readers[0].body.nodes if x.is_linear]
            return sum(rows) == node.output.shape[-1]

        inner = {
            later.output
            for node in self.nodes.values()
            if is_projection(node)
            for later in self._onward(node)
        }
        return [
            y
            for original, node in self.nodes.items()
            for y in original.outputs
            if y in outputs
            or (self.readers[y] and can_end(node) and not fuses_onward(y) and y not in inner)
        ]

    def _onward(self, node: EditableNode) -> Iterator[EditableNode]:
        yield node
        while not (node := self.readers[node.output][0]).is_anchor:
            yield node

    def anchor_of(self, value: Value) -> EditableNode | None:
        """The anchor of the layer that ends at `value`. None if only fusable nodes precede it."""
        while value.node in self.nodes and value.node is not None:
            if (node := self.nodes[value.node]).is_anchor:
                return node
            value = node.variables[0]
        return None


def _coarseness(graph: Graph) -> int:
    """Of the floats that it computes in, or 1 if most layers' weights are float16 numbers."""
    if coarse := coarseness(y.dtype for node in graph.nodes for y in node.outputs):
        return coarse
    weights = (node.inputs[1] for node in all_nodes(graph) if isinstance(node.op, layers.Linear))
    found = [was_float16(x.data) for x in weights if x.data is not None and x.dtype.is_float]
    return int(2 * sum(found) > len(found))


def was_float16(x: Array) -> bool:
    """Whether its first values are all float16 numbers, and too varied to be so by chance."""
    some = np.unique(x.flat[:_SAMPLE])
    with np.errstate(over="ignore", invalid="ignore"):
        return len(some) > 8 and (some % 1).any() and np.array_equal(some, some.astype(np.float16))


def _gated(graph: Graph) -> set[Node]:
    """The dense layers whose results are summed, cut into pieces and given to a sigmoid."""
    found = set()
    sigmoids = (node for node in graph.nodes if node.op.name in ("Sigmoid", "HardSigmoid"))
    pending, seen = [(node.inputs[0], False) for node in sigmoids], set()
    while pending:
        seen.add(entry := pending.pop())
        x, cut = entry
        if isinstance(x.op, layers.FullyConnected) and x.node and cut:
            found.add(x.node)
        elif x.op and (x.op.name == "Add" or isinstance(x.op, tosa.Movement | QuantizationChange)):
            cut |= isinstance(x.op, tosa.Slice) and x.shape[-1] < x.operands[0].shape[-1]
            pending += {(operand, cut) for operand in x.operands} - seen
    return found


def _effective_bias(node: Node, weights: ConstantOperand, bias: ConstantOperand) -> ConstantOperand:
    """Integer kernels add the bias's integers to the accumulator, whatever scale it declares."""
    x, _, value = node.inputs
    assert x.quantization is not None
    scale = np.broadcast_to(x.quantization.scale * weights.scale.ravel(), value.shape)
    if value.data is None:
        return replace(bias, scale=np.maximum(scale, bias.scale.ravel()))
    return ConstantOperand((value.data * scale).astype(np.float32), scale, value)
