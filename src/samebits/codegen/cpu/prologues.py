"""A light pass that only a convolution reads, computed as that packs its input.

Such a prologue is a concatenation, a scaling, an activation or a change of layout. Its result goes
straight to the cache from which the tiles read, and never to memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import MAX_CUTS
from samebits.codegen.cpu.tiling import Filter
from samebits.codegen.graph.fusion import Group, is_loop_free
from samebits.codegen.loop_ir.index import Counter, Index
from samebits.codegen.loop_ir.loops import Builder, expressions, indices
from samebits.codegen.operators.elements import Elements
from samebits.ir import DType, Node, Value
from samebits.ir.sizes import is_zero, surely_equal, typical, varies
from samebits.numerics.scalar import postorder

_LEAST_BYTES = 32 << 10  # a smaller tensor stays in the first-level cache anyway
_MOST_OPERATIONS = 8  # since neighbouring row blocks both pack the rows between them
_MOST_CHOICES = 3  # operands of a CONCAT of pixels, all of which each pixel loads


def with_prologues(groups: Sequence[Group], isa: Isa) -> list[Group]:
    producers = {group.root.outputs[0]: group for group in groups}
    merged: dict[Group, Group | None] = {}
    for group in groups:
        if _packs_vectors(group, isa) and (prologue := _prologue(group, producers)):
            parts = [*prologue, group]
            nodes = [node for part in parts for node in part.nodes]
            layouts = {x: layout for part in parts for x, layout in part.layouts.items()}
            if _is_light(longer := replace(group, nodes=nodes, layouts=layouts), isa):
                merged |= {**dict.fromkeys(prologue), group: longer}
    return list(filter(None, (merged.get(group, group) for group in groups)))


def _packs_vectors(group: Group, isa: Isa) -> bool:
    node = group.anchor
    if not (node and isinstance(node.op, tosa.Conv)):
        return False
    x = node.inputs[0]
    if x.dtype is not DType.FLOAT32 or varies(x.shape[-1]) or x.shape[-1] < isa.lanes:
        return False
    if typical(x.type.nbytes) < _LEAST_BYTES or (filter := Filter.of(node)) is None:
        return False
    # Fully connected layers share their code, which a prologue's own constants would prevent.
    return not (filter.is_pointwise and surely_equal(x.shape[1], 1))


def _prologue(group: Group, producers: Mapping[Value, Group]) -> list[Group]:
    """The pass before the anchor, and any RESHAPE between the two."""
    reader, found = group.anchor, list[Group]()
    while reader and (node := reader.inputs[0].node) in group.nodes:
        reader = node
    while reader and (producer := producers.get(reader.inputs[0])):
        if producer.sole_reader is not reader or not all(map(_may_join, producer.nodes)):
            break
        found.insert(0, producer)
        if not isinstance((reader := producer.root).op, tosa.Reshape):
            return found
    return []


def _may_join(node: Node) -> bool:
    if isinstance(node.op, tosa.Concat):
        joins_channels = node.op.axis == node.output.rank - 1
        if len(node.inputs) > (MAX_CUTS if joins_channels else _MOST_CHOICES):
            return False
    return is_loop_free(node)


def _is_light(group: Group, isa: Isa) -> bool:
    """Whether a vector of the anchor's channels takes only whole loads and a few operations."""
    assert group.anchor
    b, x = Builder(), group.anchor.inputs[0]
    counters = [Counter(0, size - 1) for size in x.shape]
    b.let(Elements(b, group).read(x, [*map(Index.of, counters)]))

    def is_in_order(index: Index) -> bool:
        if (offsets := index.distances(counters[-1], range(x.shape[-1]))) is None:
            return False
        steps = (after - before for before, after in itertools.pairwise(offsets))
        jumps = sum(not (surely_equal(step, 1) or is_zero(step)) for step in steps)
        return jumps < len(offsets) // isa.lanes

    parts = postorder(expressions(b.kernel.body))
    operations = sum(part.dtype.is_float for part in parts if part.args and part.op != "select")
    return operations <= _MOST_OPERATIONS and all(map(is_in_order, set(indices(b.kernel.body))))
