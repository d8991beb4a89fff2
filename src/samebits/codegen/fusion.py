"""Fusion: which nodes share a kernel.

A group computes one tensor. Its other nodes are never stored: they are recomputed wherever they
are read. At most one node, the anchor, has loops of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from samebits import tosa
from samebits.ir import Graph, Node, Value

MAX_GROUP = 48  # nodes; keeps expressions shallow, and compile time linear

Absorbs = Callable[[Node, Node], bool]
"""Whether an anchor's kernel should compute the given producer of its first operand in place."""


@dataclass(eq=False)
class Group:
    """`root` makes the stored results. `nodes` is in order of execution, and ends with it."""

    root: Node
    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.sources))

    @property
    def title(self) -> str:
        return "+".join(dict.fromkeys(node.op.name for node in self.nodes))


def is_loop_free(node: Node) -> bool:
    return isinstance(node.op, tosa.Elementwise | tosa.Movement)


def fuse(graph: Graph, can_anchor: Callable[[Node], bool], absorbs: Absorbs) -> list[Group]:
    """The groups in order of execution. A RESHAPE left alone needs no kernel: it is an alias."""
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            readers[value].append(node)
    results = set(graph.results)
    group_of: dict[Node, Group] = {}
    in_step: set[Node] = set()  # nodes read only at the position that their group is writing
    feeds_anchor: set[Node] = set()

    trailing: set[Node] = set()  # anchors, and nodes that could be in an anchor's epilogue
    for node in graph.nodes:
        follows = isinstance(node.op, tosa.Elementwise) and any(
            x.node in trailing and len(readers[x]) == 1 and x.shape == node.output.shape
            for x in node.inputs
        )
        if follows or (not is_loop_free(node) and can_anchor(node)):
            trailing.add(node)

    def better_with_its_anchor(node: Node) -> bool:
        """Storing this node's result costs no more than storing its operand, and saves a pass."""
        sizes = [x.dtype.size for x in node.inputs if x.node in trailing]
        return node in trailing and node.output.dtype.size <= min(sizes, default=0)

    def join(node: Node) -> Group | None:
        if len(node.outputs) > 1 or node.output in results:
            return None
        users = readers[node.output]
        group = group_of[users[0]]
        if any(group_of[user] is not group for user in users) or len(group.nodes) >= MAX_GROUP:
            return None
        if isinstance(group.root.op, tosa.Reshape) and len(group.nodes) == 1:
            return None
        elementwise = all(
            isinstance(user.op, tosa.Elementwise) and user.output.shape == node.output.shape
            for user in users
        )
        stays_in_step = elementwise and in_step.issuperset(users)
        if (group.anchor or not stays_in_step) and better_with_its_anchor(node):
            return None
        if stays_in_step:
            if not is_loop_free(node):
                if group.anchor or not can_anchor(node):
                    return None
                group.anchor = node
            in_step.add(node)
            return group
        if not is_loop_free(node) or (len(users) > 1 and not elementwise):
            return None
        if isinstance(node.op, tosa.Concat | tosa.Pad):  # its tests only fold away in step
            return None
        if group.anchor and (group.anchor in users or not feeds_anchor.isdisjoint(users)):
            if node.output in group.anchor.inputs[1:] or not absorbs(group.anchor, node):
                return None
            feeds_anchor.add(node)
        elif not all(map(is_loop_free, users)):
            return None
        repeats = isinstance(users[0].op, tosa.Elementwise | tosa.Tile | tosa.Gather)
        if repeats and users[0].output.type.size > node.output.type.size:
            return None
        return group

    groups = []
    for node in reversed(graph.nodes):
        if (group := join(node)) is None:
            groups.append(group := Group(node))
            in_step.add(node)
            if not is_loop_free(node) and can_anchor(node):
                group.anchor = node
        group.nodes.insert(0, node)
        group_of[node] = group
    return groups[::-1]
