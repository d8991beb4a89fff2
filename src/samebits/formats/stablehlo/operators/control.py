"""Control flow, assertions, and operators that only instruct a compiler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from samebits import tosa
from samebits.errors import SizesError, require
from samebits.formats.ops.operands import size_value
from samebits.formats.stablehlo.module import HloBlock
from samebits.formats.stablehlo.tensor import HloCall, Tensor, reads
from samebits.ir import Value
from samebits.ir.sizes import hint


@reads(
    "optimization_barrier",
    "sdy.sharding_constraint",
    "@LayoutConstraint",
    "@Sharding",
    "@annotate_device_placement",
)
def identity(call: HloCall, *operands: Tensor) -> Sequence[Tensor]:
    return operands


@reads("@shape_assertion")
def shape_assertion(
    call: HloCall, holds: Tensor, *sizes: Tensor, error_message: str = "an assertion fails"
) -> list[Value]:
    if not all(size_value(holds.value, "an assertion").flat):
        numbers = {str(at): hint(size.integers("a size")[0]) for at, size in enumerate(sizes)}
        message = re.sub(r"\{(\d+)\}", lambda found: str(numbers.get(found[1])), error_message)
        raise SizesError(message.partition(" Please see")[0].rstrip(". "))
    return []


def _branch(call: HloCall, region: HloBlock) -> list[Value]:
    return [y.value for y in call.run(region, [])]


@reads("if")
def if_(call: HloCall, condition: Tensor) -> Sequence[Value]:
    return tosa.cond_if(condition.value, *(partial(_branch, call, x) for x in call.regions))


@reads("case")
def case(call: HloCall, index: Tensor) -> Sequence[Value]:
    """An index that is out of range chooses the last branch."""

    def chosen(first: int, end: int) -> Sequence[Value]:
        if end - first == 1:
            return _branch(call, call.regions[first])
        middle = (first + end) // 2
        is_early = tosa.logical_and(tosa.greater_equal(number, 0), tosa.greater(middle, number))
        return tosa.cond_if(is_early, partial(chosen, first, middle), partial(chosen, middle, end))

    number = index.value
    return chosen(0, len(call.regions))


@reads("while")
def while_(call: HloCall, *operands: Tensor) -> list[Tensor]:
    test, body = call.regions
    # Operands that the body returns unchanged, like weights, are not carried, so stay constant.
    carried = [at for at, x in enumerate(body.parameters) if x is not body.results[at]]
    require(carried, "nothing changes from one iteration to the next")

    def arguments(values: Sequence[Value]) -> list[Tensor]:
        given = dict(zip(carried, map(Tensor.of, values)))
        return [given.get(at, x) for at, x in enumerate(operands)]

    def condition(*values: Value) -> list[Value]:
        return [y.value for y in call.run(test, arguments(values))]

    def iteration(*values: Value) -> list[Value]:
        results = call.run(body, arguments(values))
        return [results[at].value for at in carried]

    return arguments(tosa.while_loop(condition, iteration, [operands[at].value for at in carried]))
