"""The hash that `samebits_self_test` must reproduce. `self_test.c` is the other half."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.codegen.operators.plain import multiply_adds
from samebits.errors import CheckError, InputError, Requirement, UnsupportedError
from samebits.inputs.accepted import Ranges, find_ranges
from samebits.ir import Array, DType, Graph, Shape, TensorType
from samebits.ir.sizes import hint
from samebits.numerics.hashing import canonical_bytes
from samebits.session import Session

ROUNDS = 2
_REFERENCE_LIMIT = 50_000_000  # multiply-adds; for more, compiling is quicker than NumPy
_WIDENED_LIMIT = 4 << 20  # elements of a constant, which `reference` may widen to 64 bits
_ANY_COUNT = Requirement("", "a count must suit the model", 0, DType.INT32.max)
_Run = Callable[[Sequence[Array]], list[Array]]
_Rounds = Sequence[Mapping[str, TensorType]]


@dataclass(frozen=True)
class SelfTest:
    """`ranges` are for the inputs whose usual values would fail one of the model's checks."""

    digest: bytes
    ranges: Ranges


def record_self_test(graph: Graph, key: str) -> SelfTest:
    """`key` is that of the graph's recipe, so that a session and each target share one build."""
    executable = backend_named(quickest_backend([graph]))(Recipe(key, lambda: graph), 1)
    types = {name: x.type for name, x in graph.inputs.items()}
    return _recorded([types] * ROUNDS, executable.run, executable.reset)


def record_staged_self_test(session: Session) -> SelfTest:
    """A session and a library report a wrong count differently, so any failure is hashed as 0."""
    types = {x.name: TensorType(DType.of(x.dtype), x.static_shape or ()) for x in session.inputs}

    def run(arrays: Sequence[Array]) -> list[Array]:
        try:
            return list(session.run(dict(zip(types, arrays))).values())
        except InputError as error:
            found = error.requirement if isinstance(error, CheckError) else _ANY_COUNT
            raise CheckError(found, 0) from None

    return _recorded([types] * ROUNDS, run, session.reset)


def record_stateful_self_test(session: Session, rounds: Sequence[Mapping[str, Shape]]) -> SelfTest:
    """Each round has its own shapes, since they may have to follow the length of the state."""
    dtypes = {x.name: DType.of(x.dtype) for x in session.inputs}
    types = [{name: TensorType(x, shapes[name]) for name, x in dtypes.items()} for shapes in rounds]

    def run(arrays: Sequence[Array]) -> list[Array]:
        return list(session.run(dict(zip(dtypes, arrays))).values())

    try:
        return find_ranges(partial(_record, types, run, session.reset), dtypes)
    except CheckError as error:  # a run that fails would leave the next with other sizes
        raise UnsupportedError(
            f"no generated inputs suit this model, so it can have no self-test: {error.finding} "
            "Compile it without --state."
        ) from None


def quickest_backend(graphs: Sequence[Graph]) -> str:
    work = sum(hint(multiply_adds(node)) for graph in graphs for node in graph.nodes)
    operands = (x for graph in graphs for node in graph.nodes for x in node.inputs)
    largest = max((x.literal.size for x in operands if x.literal is not None), default=0)
    return "reference" if work <= _REFERENCE_LIMIT and largest <= _WIDENED_LIMIT else "cpu"


def _recorded(types: _Rounds, run: _Run, reset: Callable[[], None]) -> SelfTest:
    record = partial(_record, types, run, reset)
    try:
        return find_ranges(record, {name: x.dtype for name, x in types[0].items()})
    except CheckError:
        return record({}, may_fail=True)


def _record(
    rounds: _Rounds,
    run: _Run,
    reset: Callable[[], None],
    ranges: Ranges,
    may_fail: bool = False,
) -> SelfTest:
    """With `may_fail`, the value that fails a check is hashed in place of the outputs."""
    digest, counter = hashlib.sha256(), 1
    reset()
    for types in rounds:
        inputs = []
        for name, x in types.items():
            inputs.append(_generated(x, counter, ranges.get(name)))
            counter += x.size
        try:
            outputs = run(inputs)
        except CheckError as error:
            if not may_fail:
                raise
            outputs = [np.array(error.value, np.int64)]
        for y in outputs:
            digest.update(canonical_bytes(y))
    return SelfTest(digest.digest(), ranges)


def _generated(tensor: TensorType, counter: int, numbers: range | None) -> Array:
    x = np.arange(counter, counter + tensor.size).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    values: Array = x ^ x >> 16
    if numbers:
        values = values.astype(np.int64) % len(numbers) + numbers.start
    elif tensor.dtype.is_float:
        values = (values >> 8) * 2.0**-23 - 1
    elif tensor.dtype is DType.BOOL or tensor.dtype.size > 2:
        values &= 1
    return values.astype(tensor.dtype.numpy).reshape(tensor.shape)
