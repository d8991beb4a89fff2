"""Random tensors, as pure functions of a state that holds the seed and a count of runs."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import DType, Graph, Shape, State, TensorType, Value, constant
from samebits.ir.graph import RANDOM_STATE, nodes_between

STATE_TYPE = TensorType(DType.INT64, (2,))


def advanced(state: Value) -> Value:
    return tosa.add(state, [0, 1])


class Generator:
    """The state of one graph's random numbers, which advances once in a run."""

    def __init__(self, state: Value | None = None):
        self.value = state or Value(STATE_TYPE)
        self.is_used = False

    def state(self) -> State:
        return State(RANDOM_STATE, np.zeros(2, np.int64), self.value, advanced(self.value))


@dataclass(frozen=True)
class Stream:
    """The numbers of one node. `path` has its name, and the calls and iterations around it.

    Names, unlike the order of reading, are the same however much of a model is folded or unrolled.
    """

    generator: Generator
    path: tuple[str | Value, ...] = ()

    def within(self, *steps: str | Value) -> Stream:
        return Stream(self.generator, self.path + steps)

    def bits(self, shape: Shape) -> Value:
        """64 bits for each element, which depend on its position in row-major order."""
        require(all(size >= 0 for size in shape), "a size must not be negative")
        self.generator.is_used = True
        key, count = (tosa.Slice((at,), (1,))(self.generator.value) for at in range(2))
        for step in (count, *self.path):
            key = tosa.threefry(key, _number_of(step))
        positions = tosa.reshape(tosa.arange(math.prod(shape), DType.INT64), shape)
        return tosa.threefry(tosa.reshape(key, ()), positions)

    def uniform(self, shape: Shape, dtype: DType, low: float = 0, high: float = 1) -> Value:
        """From `low` up to, but without, `high`."""
        require(dtype.is_float, f"the result must be floats, not {dtype}")
        y = _fraction(self.bits(shape), 0, 24)
        if (low, high, dtype) == (0, 1, DType.FLOAT32):
            return y
        y = _scaled(y, dtype, high - low, low)
        with np.errstate(over="ignore"):
            last = np.nextafter(*np.array([high, low], dtype.numpy))
        return tosa.minimum(y, last) if low < high else y  # rounding may have reached `high`

    def normal(self, shape: Shape, dtype: DType, mean: float = 0, deviation: float = 1) -> Value:
        """The Box-Muller transform."""
        require(dtype.is_float, f"the result must be floats, not {dtype}")
        bits = self.bits(shape)
        above_zero = tosa.add(_fraction(bits, 32, 31), 2.0**-32)
        radius = tosa.sqrt(tosa.mul(tosa.log(above_zero), -2))
        angle = tosa.mul(_fraction(bits, 0, 24), math.tau)
        return _scaled(tosa.mul(radius, tosa.cos(angle)), dtype, deviation, mean)

    def bernoulli(self, probabilities: Value, shape: Shape) -> Value:
        draws = self.uniform(shape, DType.FLOAT32)
        return tosa.greater(tosa.cast(probabilities, DType.FLOAT32), draws)

    def multinomial(self, logits: Value, count: int, dtype: DType) -> Value:
        """`count` classes for each row of unnormalised log-probabilities."""
        require(logits.rank == 2 and logits.dtype.is_float, "the logits must be a float matrix")
        require(dtype in (DType.INT32, DType.INT64), "the result must be int32 or int64")
        rows, classes = logits.shape
        require(classes > 0, "there must be at least one class")
        x = tosa.reshape(tosa.cast(logits, DType.FLOAT32), (rows, 1, classes))
        sums = tosa.CumSum(2)(tosa.exp(tosa.sub(x, tosa.Reduce("MAX", 2)(x))))
        total = tosa.Slice((0, 0, classes - 1), (rows, 1, 1))(sums)
        drawn = tosa.mul(self.uniform((rows, count, 1), DType.FLOAT32), total)
        passed = tosa.cast(tosa.greater_equal(drawn, sums), DType.INT32)
        return tosa.cast(tosa.reshape(tosa.Reduce("SUM", 2)(passed), (rows, count)), dtype)


def _number_of(step: str | Value) -> Value:
    if isinstance(step, Value):
        return tosa.reshape(tosa.cast(step, DType.INT64), (1,))
    return constant(np.frombuffer(hashlib.sha256(step.encode()).digest(), "<i8", 1), DType.INT64)


def _fraction(bits: Value, first: int, count: int) -> Value:
    """`count` bits as a float32 between 0 and 1. With more than 24, it may round up to 1."""
    field = tosa.bitwise_and(tosa.logical_right_shift(bits, first), (1 << count) - 1)
    return tosa.mul(tosa.cast(tosa.cast(field, DType.INT32), DType.FLOAT32), 2.0**-count)


def _scaled(x: Value, dtype: DType, factor: float, offset: float) -> Value:
    x = tosa.cast(x, DType.FLOAT64) if dtype is DType.FLOAT64 else x
    return tosa.cast(tosa.add(tosa.mul(x, factor), offset), dtype)


def without_randomness(graph: Graph) -> Graph:
    """For a command that compares runtimes, each of which draws other numbers."""
    if not graph.states or graph.states[0].name != RANDOM_STATE:
        return graph
    generator, rest = graph.states[0].value, replace(graph, states=graph.states[1:])
    nodes = nodes_between([], rest.results)
    names = (name for node in nodes if generator in node.inputs for name in node.sources)
    place = "".join(f" at {name!r}" for name in list(names)[:1])
    support(
        not any(generator in node.inputs for node in nodes),
        f"the model draws random numbers{place}. Every runtime draws its own, so their results "
        "cannot be compared. Export the model with those numbers as an input.",
    )
    return rest
