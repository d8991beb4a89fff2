"""`scan`: a loop over the first axis of some tensors, which carries state between iterations."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import tosa
from samebits.errors import require
from samebits.ir import DType, TensorType, Value, constant
from samebits.ir.regions import Body, trace_regions
from samebits.ir.rewrite import inline


def scan(
    body: Body, states: Sequence[Value], sequences: Sequence[Value], steps: int | None = None
) -> tuple[list[Value], list[Value]]:
    """Repeat `*states, *items = body(*states, *rows)` for the rows of `sequences`, as one loop.

    Returns the last states, and each item stacked along a new first axis.
    """
    return numbered_scan(lambda _, *values: body(*values), states, sequences, steps)


def numbered_scan(
    body: Body, states: Sequence[Value], sequences: Sequence[Value], steps: int | None = None
) -> tuple[list[Value], list[Value]]:
    """As `scan`, but `body` takes the number of the iteration first."""
    count = sequences[0].shape[0] if steps is None else steps
    require(all(x.shape[:1] == (count,) for x in sequences), "the sequences differ in length")
    rows = [x.type.with_shape(x.shape[1:]) for x in sequences]
    types = [TensorType(DType.INT32, ()), *(state.type for state in states), *rows]
    (region,), captures = trace_regions([body], types)
    carried, items = len(states), region.results[len(states) :]

    def iterate(position: Value, *values: Value) -> list[Value]:
        at = tosa.reshape(position, (1, 1))
        with tosa.in_any_form():
            current = [
                tosa.reshape(tosa.Gather()(tosa.reshape(x, (1, count, row.size)), at), row.shape)
                for x, row in zip(sequences, rows)
            ]
        results = inline(region, [position, *values[:carried], *current, *captures])
        stacks = [tosa.reshape(item, (1, 1, item.type.size)) for item in results[carried:]]
        if count > 1:
            stacks = [tosa.Scatter()(old, at, new) for old, new in zip(values[carried:], stacks)]
        return [tosa.add(position, 1), *results[:carried], *stacks]

    empty = (
        tosa.broadcast_to(constant(0, y.dtype, y.quantization), (1, count, y.type.size))
        for y in items
    )
    values: Sequence[Value] = [constant(0, DType.INT32), *states, *empty]
    if count > 1:
        values = tosa.while_loop(
            lambda position, *_: [tosa.greater(count, position)], iterate, values
        )
    elif count:
        values = iterate(*values)
    stacked = [tosa.reshape(y, (count, *x.shape)) for x, y in zip(items, values[1 + carried :])]
    return list(values[1 : 1 + carried]), stacked
