"""Vectorised loops over every position of a shape, whatever its sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.loop_ir.cover import cover, items_span
from samebits.codegen.loop_ir.index import Computed, Counter, Derived, Index, Position, unflatten
from samebits.codegen.loop_ir.loops import Builder, Statement, expressions, indices
from samebits.codegen.loop_ir.vectorize import Scalars, Vectors
from samebits.ir.sizes import (
    ceil_div,
    exact_quotient,
    maximum,
    structure,
    surely_equal,
    surely_le,
    typical,
    varies,
)
from samebits.numerics.scalar import postorder

Visit = Callable[[Position], None]
"""Adds the statements for one position. It may be called several times."""

_ITEM_ELEMENTS = 4096  # a longer run is split into several work items
_HEAVY_BODY = 40  # operations; such a body is unrolled over two registers, not four
_SHORT_AXIS = 4  # a last axis that exceeds half a register by more than this fills enough of it
MAX_CUTS = 16  # of one loop, since each part has its own code


def vectors_for(builder: Builder, isa: Isa) -> Vectors:
    return (Vectors if isa.lanes > 1 else Scalars)(builder, 4 * isa.lanes, isa.intrinsics)


def sweep(
    vectors: Vectors, shape: Sequence[int], visit: Visit, as_work: bool = False, unrolled: int = 4
) -> None:
    """With `as_work`, the outer axes become the kernel's work items.

    An iteration takes up to `unrolled` registers.
    """
    if not structure(math.prod(shape)):
        return
    b, lanes = vectors.builder, vectors.lanes
    runs = Runs(b, shape, visit)
    inner, stride = _iteration_shape(runs, lanes, unrolled)
    along = len(runs.sizes) - 1 - bool(inner)
    outer_sizes, length = runs.sizes[:along], runs.sizes[along]
    edges = cuts(runs.innermost(along), runs.probe) if len(runs.axes[along]) == 1 else []
    chunk = _ITEM_ELEMENTS // stride * stride
    is_split = as_work and not edges and (typical(length) >= chunk or not along)
    chunks = maximum(length // chunk, 1) if is_split else 1

    def iteration(start: Index, count: int) -> None:
        with vectors.over(count * (inner or 1)) as lane:
            within = (start + lane // inner, lane % inner) if inner else (start + lane,)
            visit(runs.position(*outer, *within))

    with ExitStack() as stack:
        if as_work:
            item = stack.enter_context(b.work(math.prod(outer_sizes) * chunks))
            *outer, number = unflatten(item, [*outer_sizes, chunks])
        else:
            outer, number = [stack.enter_context(b.loop(n)) for n in outer_sizes], Index()
        for low, high in itertools.pairwise([0, *edges, length]):
            if varies(high - low):
                first, stop = Index.of(low), Index.of(high)
                if is_split:
                    first, stop = items_span(number, 1, chunks, chunk, length)
                widths = [stride, max(lanes // inner, 1), 1] if inner else [stride, lanes, 4, 1]
                tiles = cover(b, first, stop, _up_to_a_divisor(widths, high - low))
            else:
                tiles = _fixed_tiles(b, low, high, stride, number, chunks)
            for start, count in tiles:
                iteration(start, count)


def _iteration_shape(runs: Runs, lanes: int, unrolled: int) -> tuple[int, int]:
    """What one iteration takes: the size of the last run or 0, and a count along the swept run.

    A short last run cannot fill a vector. An iteration then takes all of it, and the run before it
    is the one that is swept.
    """
    last, is_heavy = runs.sizes[-1], len(postorder(expressions(runs.probe))) > _HEAVY_BODY
    stride = lanes * min(2 if is_heavy else 4, unrolled)
    if len(runs.sizes) > 1 and not varies(last):
        is_short = last < lanes and last <= _SHORT_AXIS + lanes // 2
        if is_short or (last in (lanes, 2 * lanes) and _pads_pixels(runs)):
            unit = lanes // math.gcd(lanes, inner := int(last))
            return inner, max(stride // inner // unit, 1) * unit
    if runs.axes[-1]:  # where it is divided, as by a pixel shuffle, take whole periods
        unit = math.lcm(lanes, *runs.periods[runs.innermost(-1)])
        stride = max(stride // unit, 1) * unit if 0 < unit <= lanes * unrolled else stride
    return 0, stride


def _fixed_tiles(
    b: Builder, low: int, high: int, stride: int, number: Index, chunks: int
) -> Iterator[tuple[Index, int]]:
    """Like `cover`, for chunk `number` of a fixed length. The last chunk takes what is left."""
    iterations, rest = divmod(int(high - low), stride)
    each = ceil_div(iterations, chunks)
    with b.loop(((number + 1) * each).at_most(iterations), number * each, unroll=False) as at:
        yield (at * stride + low).at_most(maximum(high - stride, low)), stride
    if rest:
        with b.when(number.expr.eq(chunks - 1)):
            yield Index.of(high - rest), rest


def _pads_pixels(runs: Runs) -> bool:
    """Whether a loop along the run before the last reads in order, and can be cut at its tests."""
    before, last, probe = runs.innermost(-2), runs.innermost(-1), runs.probe
    gathers = any(isinstance(atom, Computed) for index in indices(probe) for atom in index.atoms)
    is_in_order = not (gathers or runs.periods[before] or runs.periods[last])
    return is_in_order and bool(cuts(before, probe)) and not cuts(last, probe)


def _up_to_a_divisor(widths: Sequence[int], length: int) -> Sequence[int]:
    divides = [exact_quotient(length, width) is not None for width in widths]
    return widths[: divides.index(True) + 1]


class Runs:
    """The axes longer than one, merged into runs where every access is contiguous across them.

    `probe` has the statements for one position, in terms of a counter for each axis. `periods` has
    the numbers by which those statements divide each counter.
    """

    def __init__(self, builder: Builder, shape: Sequence[int], visit: Visit):
        counters = self._counters = [Counter(0, size - 1) for size in shape]
        with builder.aside() as self.probe:
            visit(tuple(map(Index.of, counters)))
        used = indices(self.probe)
        derived = [atom for index in used for atom, _ in index.terms if isinstance(atom, Derived)]
        tangled = {counter for atom in derived for counter in atom.operand.atoms}
        fixed = [atom for atom in derived if atom.op in ("div", "mod") and not varies(atom.amount)]
        self.periods = {
            counter: [int(atom.amount) for atom in fixed if counter in atom.operand.atoms]
            for counter in counters
        }

        def continues(outer: Counter, inner: Counter) -> bool:
            size = inner.high + 1
            contiguous = (surely_equal(x.factor(outer), x.factor(inner) * size) for x in used)
            return tangled.isdisjoint((outer, inner)) and all(contiguous)

        self.shape = shape
        self.axes: list[list[int]] = [[]]
        for axis in (axis for axis, size in enumerate(self.shape) if not surely_equal(size, 1)):
            if self.axes[-1] and not continues(counters[self.axes[-1][-1]], counters[axis]):
                self.axes.append([])
            self.axes[-1].append(axis)
        self.sizes = [math.prod(self.shape[axis] for axis in run) for run in self.axes]

    def innermost(self, run: int) -> Counter:
        """The counter of a run's last axis."""
        return self._counters[self.axes[run][-1]]

    def position(self, *at: Index) -> Position:
        """From an index into each run to one into each axis."""
        position = [Index()] * len(self.shape)
        for run, index in zip(self.axes, at, strict=True):
            for axis, along in zip(run, unflatten(index, [self.shape[axis] for axis in run])):
                position[axis] = along
        return tuple(position)


def cuts(counter: Counter, probe: list[Statement]) -> list[int]:
    """The values at which a test of `counter` changes. A loop between two of them needs no test."""
    found = {}
    for expr in postorder(expressions(probe)):
        if expr.op in ("lt", "le"):
            for side, (moving, fixed) in enumerate((expr.args, expr.args[::-1])):
                index = moving.value
                is_counter = isinstance(index, Index) and Index(index.terms) == Index.of(counter)
                if is_counter and fixed.op == "constant":
                    cut = int(fixed.value) - index.offset + ((expr.op == "le") != side)
                    found[structure(cut)] = cut
    edges = [0]
    for cut in sorted(found.values(), key=typical):
        if surely_le(edges[-1] + 1, cut) and surely_le(cut, counter.high):
            edges.append(cut)
    return edges[1:] if len(edges) <= MAX_CUTS + 1 else []
