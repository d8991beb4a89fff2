"""If, Loop and Scan, as TOSA's control flow wherever the shapes allow it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.formats.onnx.operands import Operand, tensor_of
from samebits.formats.onnx.registry import OnnxGraph, reads
from samebits.formats.ops import arrays
from samebits.formats.ops.loops import Iteration
from samebits.formats.ops.operands import constant_integer, constant_value, normalized_axis
from samebits.formats.refusals import RefusedError
from samebits.formats.staging import DataSizeError
from samebits.ir import DType, Shape, Value, constant
from samebits.ir.graph import nodes_between
from samebits.ir.regions import trace_regions
from samebits.layers.scanning import numbered_scan, scan

MAX_UNROLLED = 1024  # iterations of a loop whose shapes change from one to the next


def _flag(operand: Operand) -> Value:
    x = tensor_of(operand)
    require(x.dtype is DType.BOOL and x.type.size == 1, "a condition must be one bool value")
    return tosa.reshape(x, ())


def _is_setting(x: Value) -> bool:
    """Whether only integer and bool inputs decide `x`, as a sample rate or a mode does."""
    ancestors = [x, *(value for node in nodes_between([], [x]) for value in node.inputs)]
    return not any(v.dtype.is_float for v in ancestors if v.node is None and not v.is_constant)


@reads("If")
def if_node(
    condition: Value, *, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> Sequence[Operand]:
    condition = _flag(condition)
    if condition.data is None:
        try:
            return _both_branches(condition, then_branch, else_branch)
        except (InvalidModelError, UnsupportedError) as error:
            # One branch may be invalid for these shapes. Then compile for each setting separately.
            if not _is_setting(condition):
                raise
            try:
                constant_value(condition, "a condition")
            except UnsupportedError:
                raise error from None
    branch = then_branch if constant_value(condition, "a condition").item() else else_branch
    return branch.read([])


def _both_branches(condition: Value, then: OnnxGraph, otherwise: OnnxGraph) -> Sequence[Value]:
    regions, captures = trace_regions([then, otherwise], [])
    shapes = [[y.shape for y in region.results] for region in regions]
    if shapes[0] != shapes[1]:
        raise DataSizeError("branches whose shapes differ")
    return tosa.CondIf(*regions).apply(condition, *captures)


@reads("Loop")
def loop(
    limit: Value | None = None, condition: Value | None = None, *initial: Operand, body: OnnxGraph
) -> Sequence[Operand]:
    require(limit or condition, "it has neither a trip count nor a condition, and so never ends")
    require(
        limit is None or (limit.dtype, limit.type.size) == (DType.INT64, 1),
        "the trip count must be one int64 value",
    )
    require(body.outputs > len(initial), "its body has too few outputs")
    rolled = _while_loop if body.outputs == 1 + len(initial) else _counted_loop
    trips = int(limit.literal.item()) if limit and limit.literal is not None else 0
    try:
        with body.budget.within_loop(int(0 < trips <= MAX_UNROLLED)):
            return rolled(limit, condition, list(map(tensor_of, initial)), body)
    except (InvalidModelError, UnsupportedError) as error:
        # Shapes and sequences that depend on the iteration are static once the loop is unrolled.
        try:
            return _unrolled(limit, condition, initial, body)
        except RefusedError:
            raise
        except UnsupportedError as unrolling:
            if isinstance(error, InvalidModelError | RefusedError) or error.args == unrolling.args:
                raise error from None
            raise UnsupportedError(f"{error} and {unrolling}") from None


def _check_carried(before: Sequence[Value], after: Sequence[Value]) -> None:
    shapes = [[x.shape for x in values] for values in (before, after[: len(before)])]
    support(shapes[0] == shapes[1], "values whose shapes change from one iteration to the next")


def _while_loop(
    limit: Value | None, condition: Value | None, initial: Sequence[Value], body: OnnxGraph
) -> Sequence[Value]:
    def goes_on(count: Value, flag: Value, *_: Value) -> list[Value]:
        tests = [tosa.greater(tosa.reshape(limit, ()), count)] if limit else []
        tests += [_flag(flag)] if condition else []
        return [tests[0] if len(tests) == 1 else tosa.logical_and(*tests)]

    def iteration(count: Value, flag: Value, *carried: Value) -> list[Value]:
        next_flag, *results = body.at(count)(count, flag, *carried)
        _check_carried(carried, results)
        return [tosa.add(count, 1), tosa.reshape(_flag(next_flag), flag.shape), *results]

    start = [constant(0, DType.INT64), condition or constant(True), *initial]
    return tosa.while_loop(goes_on, iteration, start)[2:]


def _counted_loop(
    limit: Value | None, condition: Value | None, initial: Sequence[Value], body: OnnxGraph
) -> Sequence[Value]:
    """Scan outputs have a static shape only if nothing can end the loop early."""
    varies = "scan outputs whose length depends on the data"
    support(limit, varies)
    assert limit is not None
    start = constant(constant_value(condition, "a condition")) if condition else constant(True)
    trips = max(constant_integer(limit, "a trip count"), 0)
    trips *= bool(constant_value(_flag(start), "a condition"))

    def iteration(count: Value, *carried: Value) -> list[Value]:
        flag, *results = body.at(count)(count, start, *carried)
        support(not condition or (flag.data is not None and flag.data.all()), varies)
        _check_carried(carried, results)
        return [tosa.add(count, 1), *results]

    (_, *last), stacked = scan(iteration, [constant(0, DType.INT64), *initial], [], trips)
    return [*last, *stacked]


def _holds(flag: Value) -> bool:
    support(flag.data is not None or _is_setting(flag), "a computed condition")
    return bool(constant_value(_flag(flag), "a condition").item())


def _unrolled(
    limit: Value | None, condition: Value | None, initial: Sequence[Operand], body: OnnxGraph
) -> Sequence[Operand]:
    trips = max(constant_integer(limit, "a trip count"), 0) if limit else None
    too_many = f"more than {MAX_UNROLLED} iterations to unroll"
    support(condition or (trips or 0) <= MAX_UNROLLED, too_many)
    rows: list[list[Value]] = []

    def iteration(
        body: OnnxGraph, rows: list[list[Value]], count: int, carried: Sequence[Operand]
    ) -> Sequence[Operand] | None:
        flag = tensor_of(carried[0])
        if count == trips or (condition and not _holds(flag)):
            return None
        number = constant(count, DType.INT64)
        results = body.at(number).read([number, *carried])
        items = map(tensor_of, results[len(carried) :])
        rows.append([tosa.reshape(y, (1, *y.shape)) for y in items])
        return results[: len(carried)]

    def condition_only() -> Iteration[Sequence[Operand]] | None:
        part = body.condition_slice()
        return partial(iteration, part, []) if part else None

    start: Sequence[Operand] = [condition or constant(True), *initial]
    known = trips if trips is not None and trips <= MAX_UNROLLED else None
    whole = partial(iteration, body, rows)
    _, *carried = body.budget.unroll(whole, start, MAX_UNROLLED, known, condition_only)
    support(rows or body.outputs == 1 + len(initial), "no iteration")
    return [*carried, *(tosa.concat(column, 0) for column in zip(*rows))]


@reads("Scan", since=9)
def scan_9(
    *operands: Value,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: Shape = (),
    scan_input_directions: Shape = (),
    scan_output_axes: Shape = (),
    scan_output_directions: Shape = (),
) -> list[Value]:
    require(0 < num_scan_inputs <= len(operands), "num_scan_inputs does not fit the inputs")
    states, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]

    def settings(values: Sequence[Value], axes: Shape, ways: Shape) -> list[tuple[Value, int, int]]:
        default = (0,) * len(values)
        require({len(axes), len(ways)} <= {0, len(values)}, "an axis or a direction is missing")
        axes = tuple(normalized_axis(axis, x.rank) for x, axis in zip(values, axes or default))
        return list(zip(values, axes, ways or default))

    def iteration(position: Value, *values: Value) -> list[Value]:
        results = body.at(position)(*values)
        _check_carried(states, results)
        return results

    def flipped(x: Value, backward: int) -> Value:
        return tosa.Reverse(0)(x) if backward else x

    sequences = [
        flipped(arrays.move_axis(x, axis, 0), backward)
        for x, axis, backward in settings(scanned, scan_input_axes, scan_input_directions)
    ]
    last, stacked = numbered_scan(iteration, states, sequences)
    return last + [
        arrays.move_axis(flipped(y, backward), 0, axis)
        for y, axis, backward in settings(stacked, scan_output_axes, scan_output_directions)
    ]


@reads("Scan")
def scan_8(
    lengths: Value | None,
    *operands: Value,
    body: OnnxGraph,
    num_scan_inputs: int,
    directions: Shape = (),
) -> list[Value]:
    """In opset 8 every operand has a batch axis in front."""
    if lengths is not None:
        full = np.all(constant_value(lengths, "sequence_lens") == operands[-1].shape[1])
        support(full, "sequences of different lengths")

    def one(position: Value, *rows: Value) -> list[Value]:
        return scan_9(
            *rows,
            body=body.at(position),
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )

    return numbered_scan(one, [], operands)[1]
