"""Vectorised loops over every position of a shape, whatever its sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from samebits.codegen.loop_ir.cover import cover, items_span
from samebits.codegen.loop_ir.index import Computed, Counter, Derived, Index, Position, unflatten
from samebits.codegen.loop_ir.loops import Statement, expressions, indices
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.ir.sizes import (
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
MAX_CUTS = 16


def sweep(
    vectors: Vectors, shape: Sequence[int], visit: Visit, as_work: bool = False, unrolled: int = 4
) -> None:
    """With `as_work`, the outer axes become the kernel's work items.

    An iteration takes up to `unrolled` registers.
    """
    builder, lanes = vectors.builder, vectors.register_bytes // 4
    if not structure(math.prod(shape)):
        return
    counters = [Counter(0, size - 1) for size in shape]
    with builder.aside() as probe:
        visit(tuple(map(Index.of, counters)))
    runs = Runs(counters, probe)
    sizes = runs.sizes
    stride = lanes * min(2 if len(postorder(expressions(probe))) > _HEAVY_BODY else 4, unrolled)

    # A short last axis cannot fill a vector, so a vector also spans the axis before it.
    is_short = not varies(sizes[-1]) and sizes[-1] < lanes and sizes[-1] <= 4 + lanes // 2
    is_narrow = not varies(sizes[-1]) and sizes[-1] in (lanes, 2 * lanes)
    spans = len(sizes) > 1 and (is_short or (is_narrow and _pads_pixels(runs, counters, probe)))
    inner = int(sizes[-1]) if spans else 0
    along = len(sizes) - 1 - bool(inner)
    if inner:
        unit = lanes // math.gcd(lanes, inner)
        stride = max(stride // inner // unit, 1) * unit
    elif runs.axes[-1]:  # where it is divided, as by a pixel shuffle, take whole periods
        unit = math.lcm(lanes, *runs.periods[counters[runs.axes[-1][-1]]])
        stride = max(stride // unit, 1) * unit if 0 < unit <= lanes * unrolled else stride
    length = sizes[along]
    edges = cuts(counters[runs.axes[along][0]], probe) if len(runs.axes[along]) == 1 else []
    chunk = _ITEM_ELEMENTS // stride * stride
    is_split = as_work and not edges and (typical(length) >= chunk or not along)
    chunks = maximum(length // chunk, 1) if is_split else 1

    def lanes_from(outer: Position, start: Index, count: int) -> None:
        with vectors.over(count * (inner or 1)) as lane:
            if inner:
                visit(runs.position(*outer, start + lane // inner, lane % inner))
            else:
                visit(runs.position(*outer, start + lane))

    with ExitStack() as stack:
        if as_work:
            item = stack.enter_context(builder.work(math.prod(sizes[:along]) * chunks))
            *outer, number = unflatten(item, [*sizes[:along], chunks])
        else:
            outer, number = [stack.enter_context(builder.loop(n)) for n in sizes[:along]], Index()
        for low, high in itertools.pairwise([0, *edges, length]):
            if varies(high - low):
                first, stop = Index.of(low), Index.of(high)
                if is_split:
                    first, stop = items_span(number, 1, chunks, chunk, length)
                widths = [stride, max(lanes // inner, 1), 1] if inner else [stride, lanes, 4, 1]
                for start, count in cover(
                    builder, first, stop, _up_to_a_divisor(widths, high - low)
                ):
                    lanes_from(tuple(outer), start, count)
                continue
            iterations, rest = divmod(int(high - low), stride)
            each = -(-iterations // chunks)
            stop = ((number + 1) * each).at_most(iterations)
            with builder.loop(stop, number * each, unroll=False) as at:
                start = (at * stride + low).at_most(maximum(high - stride, low))
                lanes_from(tuple(outer), start, stride)
            if rest:
                with builder.when(number.expr.eq(chunks - 1)):
                    lanes_from(tuple(outer), Index.of(high - rest), rest)


def _pads_pixels(runs: Runs, counters: Sequence[Counter], probe: list[Statement]) -> bool:
    """Whether a loop along the run before the last reads in order, and can be cut at its tests."""
    before, last = (counters[run[-1]] for run in runs.axes[-2:])
    gathers = any(isinstance(atom, Computed) for index in indices(probe) for atom in index.atoms)
    is_in_order = not (gathers or runs.periods[before] or runs.periods[last])
    return is_in_order and bool(cuts(before, probe)) and not cuts(last, probe)


def _up_to_a_divisor(widths: Sequence[int], length: int) -> Sequence[int]:
    divides = [exact_quotient(length, width) is not None for width in widths]
    return widths[: divides.index(True) + 1]


class Runs:
    """The axes longer than one, merged into runs where every access is contiguous across them."""

    def __init__(self, counters: Sequence[Counter], probe: list[Statement]):
        used = indices(probe)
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

        self.shape = [counter.high + 1 for counter in counters]
        self.axes: list[list[int]] = [[]]
        for axis in (axis for axis, size in enumerate(self.shape) if not surely_equal(size, 1)):
            if self.axes[-1] and not continues(counters[self.axes[-1][-1]], counters[axis]):
                self.axes.append([])
            self.axes[-1].append(axis)
        self.sizes = [math.prod(self.shape[axis] for axis in run) for run in self.axes]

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
