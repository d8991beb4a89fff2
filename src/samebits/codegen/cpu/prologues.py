"""Groups that only a convolution reads, and that it computes as it packs its input.

Their results go straight to the cache from which the tiles read, and never to memory. A *prologue*
is a light pass: a concatenation, a scaling, an activation or a change of layout. A *fused producer*
is a whole pointwise convolution before a depthwise one.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import MAX_CUTS
from samebits.codegen.graph.fusion import Group, is_loop_free
from samebits.codegen.loop_ir.index import Counter, Index
from samebits.codegen.loop_ir.loops import Builder, expressions, indices
from samebits.codegen.operators.elements import Elements
from samebits.ir import DType, Node, Value
from samebits.ir.sizes import is_zero, surely_equal, typical, varies
from samebits.numerics.scalar import postorder

_UNCACHED_BYTES = 256 << 10  # a tensor this large would leave the second-level cache
_LEAST_BYTES = 32 << 10  # a smaller tensor stays in the first-level cache anyway
_MOST_OPERATIONS = 8  # since neighbouring row blocks both pack the rows between them
_MOST_CHOICES = 3  # operands of a CONCAT of pixels, all of which each pixel loads


def with_fused_producers(groups: Sequence[Group], isa: Isa) -> list[Group]:
    producers = {group.root.outputs[0]: group for group in groups}
    for group in groups:
        producer = producers.get(group.anchor.inputs[0]) if group.anchor else None
        if producer and _can_fuse_producer(producer, group, isa):
            group.fused_producer = producer
    absorbed = {group.fused_producer for group in groups}
    return [group for group in groups if group not in absorbed]


def _can_fuse_producer(producer: Group, group: Group, isa: Isa) -> bool:
    """Whether a pointwise convolution has a large result that only a depthwise one reads."""
    first, second = producer.anchor, group.anchor
    if not (first and second and producer.sole_reader is second):
        return False
    if not (isinstance(first.op, tosa.Conv) and isinstance(second.op, tosa.DepthwiseConv)):
        return False
    (x, weights, _), between = first.inputs, second.inputs[0]
    has_bytes = isa.dot_bytes and weights.dtype is second.inputs[1].dtype is x.dtype is DType.INT8
    least = _UNCACHED_BYTES * (2 if has_bytes else 1)  # bytes are still packed, so they gain less
    return (
        x.dtype is between.dtype
        and (x.dtype is DType.FLOAT32 or bool(has_bytes and second.op.window.dilation[0] == 1))
        and typical(between.type.nbytes) >= least
        and first.op == tosa.Conv(input_zp=first.op.input_zp)
        and not second.op.weight_zp
        and weights.shape[1:3] == (1, 1)
        and x.node not in producer.nodes
        and second.op.window.dilation[1] == second.inputs[1].shape[3] == 1
        and second.inputs[1].shape[1] > 1
        and between.shape[3] > 1
        and all(Filter.of(node) for node in (first, second))
    )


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
