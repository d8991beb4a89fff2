"""The hash that `samebits_self_test` must reproduce. `runtime/self_test.c` is the other half."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from samebits.backends import backend_named
from samebits.backends.executable import Executable, Recipe
from samebits.codegen.portable import multiply_adds
from samebits.errors import CheckError
from samebits.inputs.accepted import Ranges, find_ranges
from samebits.ir import Array, DType, Graph, TensorType
from samebits.numerics.hashing import canonical_bytes

ROUNDS = 2
_REFERENCE_LIMIT = 50_000_000  # multiply-adds; for more, compiling is quicker than NumPy


@dataclass(frozen=True)
class SelfTest:
    """`ranges` are for the inputs whose usual values would fail one of the model's checks."""

    digest: bytes
    ranges: Ranges


def record_self_test(graph: Graph, key: str) -> SelfTest:
    """`key` is that of the graph's recipe, so that a session and each target share one build."""
    small = sum(map(multiply_adds, graph.nodes)) <= _REFERENCE_LIMIT
    backend = backend_named("reference" if small else "cpu")
    record = partial(_record, graph, backend(Recipe(key, lambda: graph), 1))
    try:
        return find_ranges(record, {name: x.dtype for name, x in graph.inputs.items()})
    except CheckError:
        return record({}, may_fail=True)


def _record(
    graph: Graph, executable: Executable, ranges: Ranges, may_fail: bool = False
) -> SelfTest:
    """With `may_fail`, the value that fails a check is hashed in place of the outputs."""
    digest, counter = hashlib.sha256(), 1
    executable.reset()
    for _ in range(ROUNDS):
        inputs = []
        for name, x in graph.inputs.items():
            inputs.append(_generated(x.type, counter, ranges.get(name)))
            counter += x.type.size
        try:
            outputs = executable.run(inputs)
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
