"""Groups that read along one axis and write along another.

A square tile is computed with its lanes along the axis that is contiguous in the operands,
transposed in registers, and stored with its lanes along the last axis. Every access is then a whole
vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.sweep import Runs, vectors_for
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import (
    Atom,
    Computed,
    Index,
    Position,
    flatten,
    unflatten,
)
from samebits.codegen.loop_ir.loops import ALIGNMENT, Builder, Kernel, Load, expressions
from samebits.codegen.loop_ir.vector_ops import shuffle
from samebits.codegen.operators.elements import Elements
from samebits.codegen.operators.plain import operations
from samebits.ir import DType
from samebits.ir.sizes import at_least, ceil_div, is_zero, maximum, surely_equal, surely_le, typical
from samebits.numerics.scalar import Expr, postorder

_MAX_SIDE = 16  # of a square, which then fits the registers


def transposing_kernel(group: Group, isa: Isa) -> tuple[Kernel, int] | None:
    """None unless the group's tensors are mostly contiguous along some other axis than its last.

    The size that comes with the kernel is 1 where its squares fit, and elsewhere 0.
    """
    b, output = Builder(), group.root.output
    tensors, vectors = Elements(b, group), vectors_for(b, isa)
    side = min(4 * isa.lanes // output.dtype.size, _MAX_SIDE)
    joins = any(isinstance(node.op, tosa.Concat) for node in group.nodes)
    if group.anchor or joins or output.dtype is DType.BOOL or is_zero(output.type.size):
        return None
    result = b.tensor(output)
    runs = Runs(
        b, output.shape, lambda at: b.store(result, flatten(at, output.shape), tensors.result(at))
    )
    if (read := _run_to_read(runs, side)) is None:
        return None

    def square(outer: Sequence[Index], row: Index, column: Index) -> None:
        def position(down: Index | int, across: Index | int) -> Position:
            return runs.position(*outer[:read], row + down, *outer[read:], column + across)

        tile = b.local(output.dtype, side * side)
        with b.loop(side) as across, vectors.over(side) as lane:
            b.store(tile, across * side + lane, tensors.result(position(lane, across)))
        vectors_down = [tile.load(n * side, side) for n in range(side)]
        for down, vector in enumerate(transposed(b, vectors_down)):
            b.store(result, flatten(position(down, 0), output.shape), vector)

    def start_of(number: Index, size: int) -> Index:
        start = (number * side).at_most(size - side)
        return start if surely_le(side, size) else b.named(start.expr, 0, size - side)

    # An item reads whole cache lines. The last one of a run also takes what is left over.
    rows, columns = runs.sizes[read], runs.sizes[-1]
    each = max(ALIGNMENT // output.dtype.size // side, 1)
    strips, squares = maximum(rows // side // each, 1), ceil_div(rows, side)
    others = [size for run, size in enumerate(runs.sizes[:-1]) if run != read]
    with b.work(math.prod(others) * strips) as item:
        *outer, strip = unflatten(item, (*others, strips))
        count = (strip + 2 - strips).clamped(2) * (squares - strips * each) + each
        with b.loop(ceil_div(columns, side), unroll=False) as x, b.loop(count, unroll=False) as y:
            square(outer, start_of(strip * each + y, rows), start_of(x, columns))
    b.kernel.cost = 2 * operations(group) / isa.lanes
    fits = at_least(rows, side) * at_least(columns, side)
    return None if surely_equal(fits, 0) else (b.kernel, fits)  # guards may keep a run short


def _run_to_read(runs: Runs, side: int) -> int | None:
    """The run along which the most loads are contiguous, unless that is the last one."""
    loads = [x.value for x in postorder(expressions(runs.probe)) if isinstance(x.value, Load)]

    def gain(run: int) -> int:
        """Loads that become whole vectors. One that either form broadcasts does not count."""
        own, usual = runs.innermost(run), runs.innermost(-1)
        found = (x.index for x in loads if x.buffer.kind == "tensor")
        crossing = (index for index in found if {own, usual} <= _sources(index))
        return sum(
            surely_equal(x.factor(own), 1) - surely_equal(x.factor(usual), 1) for x in crossing
        )

    long_runs = [run for run, size in enumerate(runs.sizes) if typical(size) >= side]
    last = len(runs.sizes) - 1
    if last not in long_runs or (best := max(reversed(long_runs), key=gain)) == last:
        return None
    return best


def _sources(index: Index) -> frozenset[Atom]:
    """What it depends on, even through the data that it is computed from."""
    data = (x.value for x in postorder(a.expr for a in index.atoms if isinstance(a, Computed)))
    inner = (x.index if isinstance(x, Load) else x for x in data if isinstance(x, Load | Index))
    return index.atoms.union(*map(_sources, inner))


def transposed(b: Builder, rows: list[Expr]) -> list[Expr]:
    """Swap the two off-diagonal quarters of the square, then those of each quarter, and so on."""
    side, rows = len(rows), [b.let(row) for row in rows]
    for half in (side >> n for n in range(1, side.bit_length())):
        firsts = [side + at - half if at & half else at for at in range(side)]
        for upper in (at for at in range(side) if not at & half):
            pair = rows[upper], rows[upper + half]
            rows[upper], rows[upper + half] = (
                b.let(shuffle([at + n for at in firsts], *pair)) for n in (0, half)
            )
    return rows
