"""Fusion: which nodes share a kernel.

A group computes one tensor. Its other nodes are never stored: they are recomputed wherever they
are read. At most one node, the anchor, has loops of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from samebits import tosa
from samebits.codegen.loop_ir.index import Position
from samebits.codegen.loop_ir.loops import Builder
from samebits.ir import Graph, Node, Value
from samebits.ir.rewrite import rewrite
from samebits.ir.sizes import may_be_zero, surely_same, typical
from samebits.numerics.scalar import Expr

MAX_GROUP = 48  # nodes; keeps expressions shallow, and compile time linear
MAX_JOINED = 64  # operands of one CONCAT

Layout = Callable[[Builder, Position], Expr]
"""Reads one element of a constant that the target stores in another order or type."""

Absorbs = Callable[[Node, Node], bool]
"""Whether an anchor's kernel should compute this producer of its first operand as it reads it."""


@dataclass(eq=False)
class Group:
    """The nodes of one kernel, in order of execution. Only `root`, the last, stores its results."""

    root: Node
    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    sole_reader: Node | None = None  # the one node that needs the result, if that is so
    is_result: bool = False  # of the graph
    fused_producer: Group | None = None  # computes the anchor's input here, without storing it
    in_place: bool = False  # the result shares its memory with the root's first operand
    layouts: dict[Value, Layout] = field(default_factory=dict)

    @property
    def all_nodes(self) -> list[Node]:
        return [*(self.fused_producer.nodes if self.fused_producer else ()), *self.nodes]

    @property
    def size(self) -> int:
        """The elements of the tensor that its work grows with."""
        return max((x.type.size for x in (*self.root.outputs, *self.root.inputs[:1])), key=typical)

    @property
    def operands(self) -> list[Value]:
        return [x for node in self.nodes for x in node.inputs if x.node not in self.nodes]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.all_nodes for name in node.sources))

    @property
    def title(self) -> str:
        return "+".join(dict.fromkeys(node.op.name for node in self.all_nodes))


def may_join_nothing(node: Node) -> bool:
    """Whether the node is a CONCAT with an operand that may be empty.

    It then has a kernel for each operand, since no load from an empty one is safe.
    """
    axis = node.op.axis if isinstance(node.op, tosa.Concat) else None
    return axis is not None and any(may_be_zero(x.shape[axis]) for x in node.inputs)


def is_loop_free(node: Node) -> bool:
    kinds = tosa.Elementwise | tosa.Movement | tosa.Sizes | tosa.Iota
    return isinstance(node.op, kinds) and not may_join_nothing(node)


def split_wide_joins(graph: Graph) -> Graph:
    """Split a CONCAT of very many tensors, since each of its elements tests every operand."""

    def in_chunks(node: Node) -> Value | None:
        assert isinstance(node.op, tosa.Concat)
        if len(node.inputs) <= MAX_JOINED:
            return None
        runs = (node.inputs[at : at + MAX_JOINED] for at in range(0, len(node.inputs), MAX_JOINED))
        return node.op(*(tosa.concat(run, node.op.axis) for run in runs))

    return rewrite(graph, {tosa.Concat: [in_chunks]})


def fuse(
    graph: Graph, can_anchor: Callable[[Node], bool], absorbs: Absorbs, given: Iterable[Group] = ()
) -> list[Group]:
    """The groups in order of execution. A group of one RESHAPE is an alias, and needs no kernel.

    The `given` groups stay as they are. One of their nodes that is needed elsewhere is in two.
    """
    fusion = _Fusion(graph, can_anchor, absorbs, {group.root: group for group in given})
    groups = {node: fusion.assign(node) for node in reversed(fusion.nodes)}
    return [groups[node] for node in fusion.nodes if groups[node].root is node]


class _Fusion:
    """Groups nodes from the last to the first, so that a node's readers already have a group."""

    def __init__(
        self,
        graph: Graph,
        can_anchor: Callable[[Node], bool],
        absorbs: Absorbs,
        given: dict[Node, Group],
    ):
        self.absorbs, self.results, self.given = absorbs, set(graph.results), given
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.nodes: list[Node] = []  # without those that only the given groups need
        for node in reversed(graph.nodes):
            if any(y in self.results or y in self.readers for y in node.outputs):
                self.nodes.append(node)
                for value in dict.fromkeys(given[node].operands if node in given else node.inputs):
                    self.readers[value].append(node)
        for found in (self.nodes, *self.readers.values()):
            found.reverse()
        others = [node for node in self.nodes if node not in given]
        self.anchors = {node for node in others if not is_loop_free(node) and can_anchor(node)}
        self.after_anchor = set(self.anchors)  # and the nodes that could be in their epilogues
        for node in others:
            read_once = (x for x in node.inputs if self.readers[x] == [node])
            if any(x.node in self.after_anchor and _same_positions(node, x) for x in read_once):
                self.after_anchor.add(node)
        self.group_of: dict[Node, Group] = {}
        self.same_index: set[Node] = set()  # read only at the position being written
        self.feeds_anchor: set[Node] = set()
        self.repeated: set[Node] = set()  # each of their elements is computed several times

    def assign(self, node: Node) -> Group:
        if node in self.given:
            return self.group_of.setdefault(node, self.given[node])
        group = self.readers_group(node)
        if group is None or not self.joins(node, group):
            group = Group(node, anchor=node if node in self.anchors else None)
            self.same_index.add(node)
            group.is_result = not self.results.isdisjoint(node.outputs)
            if not group.is_result and len(self.readers[node.outputs[0]]) == 1:
                (group.sole_reader,) = self.readers[node.outputs[0]]
        group.nodes.insert(0, node)
        self.group_of[node] = group
        return group

    def readers_group(self, node: Node) -> Group | None:
        """The one group that reads the node's result, if nothing else needs that to be stored."""
        if len(node.outputs) > 1 or node.output in self.results:
            return None
        group, *others = {self.group_of[reader] for reader in self.readers[node.output]}
        is_closed = isinstance(group.root.op, tosa.Reshape) or group.root in self.given
        return None if others or is_closed or len(group.nodes) >= MAX_GROUP else group

    def joins(self, node: Node, group: Group) -> bool:
        readers = self.readers[node.output]
        aligned = all(_same_positions(reader, node.output) for reader in readers)
        same_index = aligned and self.same_index.issuperset(readers)
        if (group.anchor or not same_index) and self.belongs_in_an_epilogue(node):
            return False
        if same_index:
            if not is_loop_free(node):
                if group.anchor or node not in self.anchors:
                    return False
                group.anchor = node
            self.same_index.add(node)
            return True
        # The bounds tests inside CONCAT and PAD fold away only if they are read at the position
        # that the group is writing.
        if not is_loop_free(node) or isinstance(node.op, tosa.Concat | tosa.Pad):
            return False
        if (len(readers) > 1 and not aligned) or not self.repeated.isdisjoint(readers):
            return False
        if _repeats(readers[0], node.output) and not _only_widens(node):
            return False
        if group.anchor and (group.anchor in readers or not self.feeds_anchor.isdisjoint(readers)):
            if node.output in group.anchor.inputs[1:] or not self.absorbs(group.anchor, node):
                return False
            self.feeds_anchor.add(node)
        elif not all(map(is_loop_free, readers)):
            return False
        if _repeats(readers[0], node.output):
            self.repeated.add(node)
        return True

    def belongs_in_an_epilogue(self, node: Node) -> bool:
        """Whether the node should join the anchor before it, which saves a pass over memory."""
        sizes = [x.dtype.size for x in node.inputs if x.node in self.after_anchor]
        return node in self.after_anchor and node.output.dtype.size <= min(sizes, default=0)


def _same_positions(reader: Node, x: Value) -> bool:
    return isinstance(reader.op, tosa.Elementwise) and surely_same(reader.output.shape, x.shape)


def _repeats(reader: Node, x: Value) -> bool:
    """Whether the reader takes each element of `x` several times."""
    broadcasts = isinstance(reader.op, tosa.Elementwise | tosa.Tile | tosa.Gather)
    return broadcasts and typical(reader.output.type.size) > typical(x.type.size)


def _only_widens(node: Node) -> bool:
    """Whether the node converts to a wider type.

    That is cheap to recompute, and fusing it shows range analysis the narrow type.
    """
    converts = isinstance(node.op, tosa.Cast | tosa.Rescale)
    return converts and node.output.dtype.size > node.inputs[0].dtype.size
