"""The hash that `samebits_self_test` must reproduce. `runtime/self_test.c` is the other half."""

from __future__ import annotations

import hashlib

import numpy as np

from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.codegen.portable import multiply_adds
from samebits.ir import Array, DType, Graph, TensorType
from samebits.numerics.hashing import canonical_bytes

ROUNDS = 2
_REFERENCE_LIMIT = 50_000_000  # multiply-adds; for more, compiling is quicker than NumPy


def self_test_hash(graph: Graph, key: str) -> bytes:
    """`key` is that of the graph's recipe, so that a session and each target share one build."""
    small = sum(map(multiply_adds, graph.nodes)) <= _REFERENCE_LIMIT
    backend = backend_named("reference" if small else "cpu")
    executable = backend(Recipe(key, lambda: graph), 1)
    digest, counter = hashlib.sha256(), 1
    for _ in range(ROUNDS):
        inputs = []
        for x in graph.inputs.values():
            inputs.append(_generated(x.type, counter))
            counter += x.type.size
        for y in executable.run(inputs):
            digest.update(canonical_bytes(y))
    return digest.digest()


def _generated(tensor: TensorType, counter: int) -> Array:
    x = np.arange(counter, counter + tensor.size).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    values: Array = x ^ x >> 16
    if tensor.dtype.is_float:
        values = (values >> 8) * 2.0**-23 - 1
    elif tensor.dtype is DType.BOOL or tensor.dtype.size > 2:
        values &= 1
    return values.astype(tensor.dtype.numpy).reshape(tensor.shape)
