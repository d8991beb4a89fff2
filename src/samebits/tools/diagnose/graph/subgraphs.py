"""Parts of a model graph that run on dequantised values, and that a hypothesis can edit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from samebits import layers, tosa
from samebits.ir import Array, Graph, Node, Quantization, Value, interpret
from samebits.ir.regions import regions_of
from samebits.layers import UNBOUNDED, Bounds
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph import dequantized
from samebits.tools.diagnose.graph.dequantized import ConstantOperand
from samebits.tools.diagnose.graph.integer_products import IntegerProduct
from samebits.tools.diagnose.graph.nodes import (
    EditableNode,
    Observer,
    run_nodes,
    with_edit,
    with_inner,
)


class Lowering(NamedTuple):
    """A TOSA graph, and the names that lowering it `read` from the profile, in order."""

    graph: Graph
    read: tuple[str, ...]


Lowerings = dict[tuple[tuple[Value, ...], Value, Profile], Lowering]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The nodes that compute `output` from `inputs`: usually one layer, and none for an input.

    A network's subgraphs share `loops`, since a recurrent layer is slower to lower than to run.
    """

    inputs: tuple[Value, ...]
    output: Value
    nodes: tuple[EditableNode, ...]
    profile: Profile
    loops: Lowerings = field(default_factory=dict, repr=False)

    @property
    def results(self) -> list[Value]:
        return [y for node in self.nodes for y in node.original.outputs]

    @functools.cached_property
    def all_nodes(self) -> list[EditableNode]:
        """The nodes, and those in their bodies."""
        return list(with_inner(self.nodes))

    @functools.cached_property
    def anchors(self) -> list[EditableNode]:
        return [node for node in self.nodes if node.is_anchor]

    @property
    def anchor_names(self) -> list[str]:
        return [node.op.name for node in self.anchors]

    @functools.cached_property
    def work(self) -> float:
        """An estimate of the seconds that `evaluate` takes. It is the same on every machine."""
        return sum(node.work for node in self.nodes) + 1e-5

    @property
    def main(self) -> EditableNode | None:
        """The node that names the subgraph in a report: its last anchor, if it has one."""
        working = self.anchors or [node for node in self.nodes if node.is_fusable] or self.nodes
        return working[-1] if working else None

    @property
    def is_float(self) -> bool:
        """Whether it has no quantised operand and no integer result."""
        exact = (node for node in self.nodes if not isinstance(node.op, IntegerProduct))
        quantized = any(x.quantization for node in exact for x in node.inputs)
        looks_up = any(node.is_lookup for node in self.nodes)  # its integers are only indices
        results = [self.output] if looks_up else self.results
        return not quantized and all(y.dtype.is_float for y in results)

    @property
    def uses_raw_integers(self) -> bool:
        """Whether it computes on a quantised tensor's stored integers, ignoring their scale."""
        relabelled = (node.output for node in self.nodes if isinstance(node.op, tosa.Annotate))
        return any(y.quantization is None for y in relabelled)

    @property
    def relabellings(self) -> list[tuple[Quantization, Quantization]]:
        """For integers that are read with other parameters: those written, and those read."""
        ends = ((x.inputs[0].quantization, x.output.quantization) for x in self.nodes if x.relabels)
        return [(written, read) for written, read in ends if written and read]

    @functools.cached_property
    def quantizes_dynamically(self) -> bool:
        """Whether floats are cast to unscaled bytes, where one ulp can change the result."""
        narrow = any(y.dtype.bits == 8 and not y.quantization for y in self.results)
        casts = (x for x in self.nodes if isinstance(x.op, tosa.Cast) and x.output.dtype.is_integer)
        return narrow and any(node.inputs[0].dtype.is_float for node in casts)

    @functools.cached_property
    def _groups(self) -> dict[object, dict[Hashable, list[EditableNode]]]:
        return {}

    def alike(
        self, node: EditableNode, key: Callable[[EditableNode], Hashable]
    ) -> list[EditableNode]:
        """The nodes that have the same `key` as `node`. An unrolled loop has thousands."""
        if key not in self._groups:
            groups = self._groups[key] = {}
            for x in self.all_nodes:
                groups.setdefault(key(x), []).append(x)
        return self._groups[key].get(key(node), [])

    def node_for(self, original: Node) -> EditableNode:
        return next(node for node in self.all_nodes if node.original is original)

    @functools.cached_property
    def _outermost(self) -> dict[Node, EditableNode]:
        return {y.original: x for x in self.nodes for y in with_inner([x.expansion or x])}

    def contains(self, node: EditableNode) -> bool:
        return node.original in self._outermost

    def outermost(self, node: EditableNode) -> EditableNode:
        """`node` without its edits, or the node whose body it is in."""
        return self._outermost[node.original]

    def expanded(self) -> Subgraph:
        """A copy whose recurrent layers are spelled out in floats."""
        if not any(node.expansion for node in self.nodes):
            return self
        return replace(self, nodes=tuple(node.expansion or node for node in self.nodes))

    def edited(self, node: EditableNode, new: EditableNode | None = None, **edits: Any) -> Subgraph:
        """A copy with `edits` made to the fields of `node`, or of `new` if that replaces it."""
        nodes = with_edit(self.nodes, node.original, lambda x: replace(new or x, **edits))
        return replace(self, nodes=nodes)

    def with_constants(
        self, change: Callable[[EditableNode, ConstantOperand], Array | None]
    ) -> Subgraph:
        """A copy with other values in each constant for which `change` returns some."""
        subgraph = self
        for node in self.all_nodes:
            new = node
            for at, constant in node.constants.items():
                if (values := change(node, constant)) is not None:
                    new = new.with_constant(at, values)
            subgraph = subgraph if new is node else subgraph.edited(node, new)
        return subgraph

    def producer_names(self, node: EditableNode) -> list[str]:
        """The operators that compute the node's variable operands, sorted. "" for an input."""
        producers = {y: x for x in self.all_nodes for y in x.original.outputs}

        def name(value: Value) -> str:
            if (producer := producers.get(value)) is None:
                return ""
            return producer.op.name if producer.computes else name(producer.variables[0])

        return sorted(map(name, node.variables))

    def fusable_chain(self, node: EditableNode) -> list[EditableNode]:
        """`node`, and then the views and fusable nodes that its result goes through."""
        chain = [node]
        for later in self.all_nodes:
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
        run_nodes(self.nodes, arrays, [self.output], self.profile, saturating, observe)
        return arrays[self.output]

    def operand(self, node: EditableNode, inputs: Sequence[Array]) -> Array:
        """The first operand that `node` gets when the subgraph is evaluated on `inputs`."""
        if node not in self.nodes:
            raise ValueError("a node in a loop has no one operand")
        if 0 in node.constants:
            return node.constants[0].values
        return self.up_to(node.inputs[0]).evaluate(inputs)

    def up_to(self, value: Value) -> Subgraph:
        """The nodes that `value` depends on. It takes the same inputs."""
        needed, kept = {value}, list[EditableNode]()
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.original.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(kept[::-1]), output=value)

    def lowered(self, profile: Profile) -> Lowering:
        """The layers as they are in the file, with the rules of `profile`. Edits are ignored."""
        if kept := self.loops.get(key := (self.inputs, self.output, profile)):
            return kept
        read: dict[str, None] = {}

        class Recording(Profile):
            def __getattribute__(self, name: str) -> Any:
                read[name] = None
                return super().__getattribute__(name)

        recording = Recording(**{f.name: getattr(profile, f.name) for f in fields(Profile)})
        graph = layers.lower(Graph.of(self.inputs, [self.output]), recording)
        if any(regions_of(node.op) for node in graph.nodes):
            self.loops[key] = Lowering(graph, tuple(read))
        return Lowering(graph, tuple(read))

    def run_exact(self, stored: Sequence[Array], profile: Profile | None = None) -> Array:
        """The exact bits that the file's layers give for stored values."""
        return interpret(self.lowered(profile or self.profile).graph, stored)[0]

    def evaluate_exactly(self, inputs: Sequence[Array]) -> Array:
        """As `evaluate`, but quantises the inputs and uses `run_exact`."""
        stored = [dequantized.quantize(x, value.type) for x, value in zip(inputs, self.inputs)]
        return dequantized.dequantize(self.run_exact(stored), self.output.type)


def tensor_name(value: Value, subgraph: Subgraph | None = None) -> str | None:
    """The file's name for `value`, or else for the nearest tensor after or before it."""
    later = subgraph.results if subgraph else ()
    for candidate in (value, *(y for y in later if y.serial > value.serial)):
        if candidate.label:
            return candidate.label.name
    return tensor_name(value.operands[0]) if value.operands else None
