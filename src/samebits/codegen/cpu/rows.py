"""A reduction and the passes around it, such as a softmax or a normalisation, as one kernel.

All the passes run on a few rows before they go on to the next. So what lies between them stays in
the first-level cache.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import sweep, vectors_for
from samebits.codegen.graph.fusion import Group, Layout
from samebits.codegen.loop_ir.index import Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Builder, Kernel
from samebits.codegen.operators.elements import Elements
from samebits.codegen.operators.plain import operations
from samebits.ir import Node, Shape, Value
from samebits.ir.sizes import surely_equal, surely_same, typical, varies
from samebits.numerics.scalar import Expr
from samebits.tosa.reduction import PARTIALS

_BLOCK_BYTES = 12 << 10  # of each tensor, so that a few fit in the first-level cache
_LEAST_BYTES = 512 << 10  # the passes over a smaller tensor stay in the second-level cache
_LEAST_ROWS, _LEAST_LENGTH = 8, 64  # to share between threads, and to fill vectors
_MOST_PASSES = 8  # keeps the search linear, and the kernel short


@dataclass(eq=False, kw_only=True)
class RowGroup(Group):
    """The leading axes of each pass's result make `rows` rows. Only the last result is stored."""

    passes: list[Group]
    rows: int


def reduces_last_axis(anchor: Node | None) -> bool:
    """Whether the anchor reduces the last axis, and that is long enough to fill the lanes."""
    if not (anchor and isinstance(anchor.op, tosa.Reduce | tosa.ArgMax)):
        return False
    length, *others = anchor.inputs[0].shape[anchor.op.axis :]
    return surely_equal(math.prod(others), 1) and typical(length) >= PARTIALS


def with_row_groups(groups: Sequence[Group]) -> list[Group]:
    readers: defaultdict[Value, list[Group]] = defaultdict(list)
    for group in groups:
        for x in (x for node in group.all_nodes for x in node.inputs):
            readers[x].append(group)
    producers = {x.root.output: x for x in groups if _is_pass(x) and not x.is_result}

    def passes_before(last: Group, rows: int | None) -> list[Group]:
        passes, pending = [last], set(last.operands)
        while len(passes) < _MOST_PASSES and (pending := {x for x in pending if x in producers}):
            pending.remove(x := max(pending, key=lambda x: x.serial))
            if all(y in passes and (rows is None or _keeps_rows(y, x, rows)) for y in readers[x]):
                passes.insert(0, producers[x])
                pending |= set(producers[x].operands)
        return passes

    merged: dict[Group, Group | None] = {}
    for last in filter(_is_pass, reversed(groups)):
        if last in merged or isinstance(last.root.op, tosa.Reshape):
            continue
        if (rows := _rows_of(passes_before(last, None))) is not None:
            passes = passes_before(last, rows)
            if len(passes) > 1 and _rows_of(passes) is not None:
                nodes = [node for part in passes for node in part.nodes]
                merged |= dict.fromkeys(passes)
                merged[last] = RowGroup(last.root, nodes, passes=passes, rows=rows)
    return list(filter(None, (merged.get(group, group) for group in groups)))


def _is_pass(group: Group) -> bool:
    """Whether a `RowGroup` can take the group.

    A large RESHAPE stays out. By itself it costs nothing, but as a pass it would be a copy.
    """
    if isinstance(group.root.op, tosa.Reshape) and typical(group.size) > _BLOCK_BYTES:
        return False
    kinds = tosa.Elementwise | tosa.Reshape | tosa.Reduce
    return all(isinstance(node.op, kinds) for node in group.nodes)


def _rows_of(passes: Iterable[Group]) -> int | None:
    """The count of rows of the first reduction that is large enough to gain from merging."""
    for node in (part.anchor for part in passes if part.anchor):
        assert isinstance(node.op, tosa.Reduce)
        x, axis = node.inputs[0], node.op.axis
        rows, length = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
        is_large = typical(x.type.nbytes) >= _LEAST_BYTES and typical(rows) >= _LEAST_ROWS
        if is_large and not varies(length) and length >= _LEAST_LENGTH:
            return rows
    return None


def _leading(x: Value, rows: int) -> Shape | None:
    """The axes that make the rows, if a row has a fixed size."""
    for axis in range(x.rank + 1):
        if surely_equal(math.prod(x.shape[:axis]), rows) and not varies(x.shape[axis:]):
            return x.shape[:axis]
    return None


def _keeps_rows(group: Group, x: Value, rows: int) -> bool:
    """Whether each row of the group's result reads only that row of `x`."""
    reached = {x}
    for node in group.nodes:
        for operand in reached.intersection(node.inputs):
            before, after = _leading(operand, rows), _leading(node.output, rows)
            if before is None or after is None:
                return False
            if not (isinstance(node.op, tosa.Reshape) or surely_same(before, after)):
                return False
            reached.add(node.output)
    return True


def row_kernel(group: RowGroup, isa: Isa) -> Kernel:
    b, layouts, (*earlier, last) = Builder(), dict[Value, Layout](), group.passes
    vectors, result = vectors_for(b, isa), group.root.output
    largest = max(typical(x.type.size) for node in group.nodes for x in node.inputs)
    widest = largest // max(typical(group.rows), 1)
    most = max(_BLOCK_BYTES // 4 // max(widest, _LEAST_LENGTH), 1)
    # One pass may keep its result in the output's memory. Its arithmetic then hides those misses.
    in_result = [x for x in earlier if not last.anchor and _same_bytes(x.root.output, result)][-1:]

    def store(tensors: Elements, buffer: Buffer, start: Index, row: Position, at: Position) -> None:
        offset = flatten((*row, *at), tensors.group.root.output.shape)
        b.store(buffer, offset - start, tensors.result((*row, *at)))

    with b.work_in_row_blocks(1, group.rows, most) as block:
        for part in group.passes:
            y, tensors = part.root.output, Elements(b, replace(part, layouts=dict(layouts)))
            outer = _leading(y, group.rows) or ()
            buffer, start, inner = b.tensor(result), Index(), y.shape[len(outer) :]
            if part is not last and part not in in_result:
                length = math.prod(inner)
                buffer, start = b.scratch(y.dtype, most * length), block.first * length
            with b.loop(block.size, unroll=False) as slot:
                row = b.named((block.first + slot).expr, 0, group.rows - 1)
                visit = partial(store, tensors, buffer, start, unflatten(row, outer))
                if reduces_last_axis(part.anchor):
                    tensors.along_reduction = vectors
                    with tensors.loops(inner) as at:
                        visit(at)
                else:
                    sweep(vectors, inner, visit)
            layouts[y] = partial(_stored, buffer, start, y.shape)
    b.kernel.cost = operations(group) / isa.lanes
    return b.kernel


def _same_bytes(x: Value, y: Value) -> bool:
    return x.dtype is y.dtype and surely_equal(x.type.size, y.type.size)


def _stored(buffer: Buffer, start: Index, shape: Shape, b: Builder, at: Position) -> Expr:
    return buffer.load(flatten(at, shape) - start)
