"""Generated inputs that pass a model's checks.

Random data may hold a zero divisor or an index out of range. The inputs at fault are then drawn
again from narrower ranges of whole numbers. Each attempt runs the model, so it does not matter
what lies between an input and the check.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from samebits.errors import CheckError, InputError, Requirement, SamebitsError
from samebits.errors.advice import advice
from samebits.ir import Array, DType, Graph, Node, Value, interpret, kind_of
from samebits.numerics.profiles import Profile

T = TypeVar("T")
Feed = dict[str, Array]
Ranges = dict[str, range]
"""The integers to draw from, for some inputs by name."""

_USUAL_RANGES = range(2, 10), range(2), range(1, 2), range(1), range(-1, 0)
_EXACT_IN_FLOAT16, _EXACT_IN_BFLOAT16 = 2048, 256
_MAX_MULTIPLY_ADDS = 50_000_000  # after this much work, the inputs barely control a value


def find_ranges(attempt: Callable[[Ranges], T], dtypes: Mapping[str, DType]) -> T:
    """The result of the first `attempt` to pass every check, beginning with no ranges at all.

    A change of ranges is kept if a new check fails instead. If none does, the failure is raised.
    """
    ranges, failed = Ranges(), set[Requirement]()
    try:
        return attempt(ranges)
    except CheckError as error:
        failure = error
    while failure.requirement not in failed:
        failed.add(failure.requirement)
        for change in _changes(failure.requirement, dtypes):
            try:
                return attempt(ranges | change)
            except CheckError as error:
                if error.requirement not in failed:
                    ranges, failure = ranges | change, error
                    break
            except SamebitsError:  # the input also decides a shape
                continue
    raise failure


def _changes(requirement: Requirement, dtypes: Mapping[str, DType]) -> Iterator[Ranges]:
    """Ranges to try: one input and then several, integers first, and wide before narrow."""
    integers = [name for name, dtype in dtypes.items() if not dtype.is_float]
    floats = [name for name, dtype in dtypes.items() if dtype.is_float]
    groups = [*zip(integers), tuple(integers), *zip(floats), tuple(dtypes)]
    for group in filter(None, dict.fromkeys(groups)):
        for numbers in dict.fromkeys([_passing(requirement), *_USUAL_RANGES]):
            if all((change := {name: _within(numbers, dtypes[name]) for name in group}).values()):
                yield change


def _passing(requirement: Requirement) -> range:
    """Numbers that the check takes. Where it sets no limit, they stay small."""
    *_, low, high, excluded = requirement
    if excluded is not None:
        low, high = (excluded + 1, high) if excluded < high else (low, excluded - 1)
    low = low if low > DType.INT32.min else min(high, 0)
    return range(low, high + 1 if high < DType.INT32.max else low + 9)


def _within(numbers: range, dtype: DType) -> range:
    exact = _EXACT_IN_BFLOAT16 if dtype is DType.BFLOAT16 else _EXACT_IN_FLOAT16
    low, high = (-exact, exact) if dtype.is_float else (dtype.min, dtype.max)
    return range(max(numbers.start, low), min(numbers.stop, high + 1))


def run_on_accepted(run: Callable[[Feed], T], feed: Mapping[str, Array], seed: int = 0) -> T:
    """`run(feed)`, where `feed` is random data whose inputs may be drawn again."""

    def attempt(ranges: Ranges) -> T:
        generator, arrays = np.random.default_rng(seed), dict(feed)
        for name, numbers in ranges.items():
            drawn = generator.integers(numbers.start, numbers.stop, feed[name].shape)
            arrays[name] = np.asarray(drawn, feed[name].dtype)
        return run(arrays)

    numeric = {name: DType.of(x.dtype) for name, x in feed.items() if kind_of(x.dtype) in "biuf"}
    try:
        return find_ranges(attempt, numeric)
    except CheckError as error:
        step = advice("pass real data with --input")
        raise InputError(
            f"random data does not suit this model: {error.finding} {step}".rstrip()
        ) from None


def accepted(graph: Graph, profile: Profile, feed: Mapping[str, Array], seed: int = 0) -> Feed:
    """The random `feed`, changed as little as it takes to pass the model graph's checks."""
    checks = _only_checks(graph, profile)
    used = {x for node in checks.nodes for x in node.inputs}
    parameters = dict(zip(graph.inputs, checks.parameters))

    def run(changed: Feed) -> Feed:
        arrays = dict(feed) | changed
        interpret(checks, _arguments(graph, arrays))
        return arrays

    return run_on_accepted(
        run, {name: feed[name] for name, x in parameters.items() if x in used}, seed
    )


def check_given(graph: Graph, profile: Profile, feed: Mapping[str, Array]) -> None:
    """Raise for a user's input that the model rejects, before some runtime gets the blame."""
    interpret(_only_checks(graph, profile), _arguments(graph, feed))


def _arguments(graph: Graph, feed: Mapping[str, Array]) -> list[Array]:
    return [*(feed[name] for name in graph.inputs), *(state.initial for state in graph.states)]


def _only_checks(graph: Graph, profile: Profile) -> Graph:
    """A TOSA graph with the same inputs, which computes little more than the checks need."""
    from samebits import layers, tosa
    from samebits.codegen.operators.plain import multiply_adds

    def results(node: Node) -> tuple[Value, ...]:
        if isinstance(node.op, tosa.Check):
            return node.op.apply(node.inputs[1], node.inputs[1])
        return node.outputs if tosa.may_fail(node) else ()

    needed = [y for node in graph.nodes for y in results(node)]
    lowered = layers.lower(Graph.of(graph.parameters, needed), profile)
    work: dict[Value, int] = {}
    for node in lowered.nodes:
        before = max(work.get(x, 0) for x in node.inputs)
        work |= dict.fromkeys(node.outputs, before + multiply_adds(node))
    near = (y for y in lowered.results if work.get(y, 0) <= _MAX_MULTIPLY_ADDS)
    return Graph.of(lowered.parameters, near)
