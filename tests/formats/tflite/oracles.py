"""Comparing samebits with the TFLite runtimes."""

import numpy as np
import pytest

from samebits import Session
from samebits.runners import Job, RunFailure, execute, runner_named
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.tflite_models import tensor, tflite_model


def f(*shape, **fields):
    return tensor("float32", shape, **fields)


def noise(shape, dtype="float32", seed=0):
    """Small floats, or integers that take every value if there are enough of them."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    low, high = (-9, 9) if dtype.itemsize > 2 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.resize(rng.permutation(np.arange(low, high + 1)), int(np.prod(shape)))
    return rng.permutation(values).reshape(shape).astype(dtype)


def feeds(model, runs=1, given=()):
    """Inputs for some runs. `given` holds arrays to use instead of the last ones."""
    inputs = Session(model, backend="reference").inputs
    return [
        {x.name: noise(x.shape, x.dtype, 100 * run + at) for at, x in enumerate(inputs)}
        | {x.name: np.asarray(array, x.dtype) for x, array in zip(inputs[::-1], given[::-1])}
        for run in range(runs)
    ]


def ours(model, runs, **options):
    session = Session(model, **{"backend": "reference"} | options)
    return [y for inputs in runs for y in session.run(inputs).values()]


def theirs(runtime, model, runs):
    results = execute(runner_named(runtime, "tflite"), Job(model), runs)
    if isinstance(results, RunFailure):
        if results.kind == "missing":
            pytest.skip(results.message)
        pytest.fail(f"{runtime}: {results.message}")
    return [y for result in results for y in result.outputs]


def assert_agree(found, expected, factor=1e-4):
    for a, b in zip(found, expected, strict=True):
        b = b.reshape(a.shape) if a.size == b.size == 1 else b  # Micro has no scalars
        if a.dtype.kind == "f":
            assert_floats_agree([a], [b], factor)
        else:
            assert_same_bits([a], [b])


def assert_like_home(model, runs, home, factor=1e-4):
    """`home` is "micro", "litert-ref", or "both". Each has a profile of the same name."""
    for runtime in ("litert-ref", "micro") if home == "both" else [home]:
        numerics = runtime if home == "both" else None
        assert_agree(ours(model, runs, numerics=numerics), theirs(runtime, model, runs), factor)


class Case:
    """Operators, the runtime that judges them, and values for the last inputs."""

    def __init__(self, home, *operators, given=(), runs=1, factor=1e-4, **structure):
        self.home, self.operators, self.given = home, operators, given
        self.runs, self.factor, self.structure = runs, factor, structure

    def check(self):
        model = tflite_model(*self.operators, **self.structure)
        assert_like_home(model, feeds(model, self.runs, self.given), self.home, self.factor)


def assert_compiled_like_reference(cases):
    """All the cases side by side in one model, so that the C compiler runs only once."""
    model = tflite_model(*(operator for case in cases for operator in case.operators))
    own = [feeds(tflite_model(*case.operators), 2, case.given) for case in cases]
    names = [x.name for x in Session(model, backend="reference").inputs]
    arrays = ([x for feed in run for x in feed.values()] for run in zip(*own))
    runs = [dict(zip(names, run, strict=True)) for run in arrays]
    assert_same_bits(ours(model, runs, backend="cpu"), ours(model, runs))
