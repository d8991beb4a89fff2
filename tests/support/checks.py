"""The two ways in which tests compare results."""

import secrets

import numpy as np

from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.backends.native import host_isas
from samebits.backends.reference import ReferenceExecutable
from samebits.ir import kind_of
from samebits.numerics.hashing import canonical_bytes


def assert_same_bits(found, expected):
    """Between our own back ends, and against an integer oracle. Both are lists of arrays."""
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if canonical_bytes(a) != canonical_bytes(b):
            np.testing.assert_array_equal(a, b)
            raise AssertionError("the arrays differ in the sign of a zero")


def assert_floats_agree(found, expected, factor=1e-4):
    """Against another runtime, which adds in another order. docs/numerics.md gives the bound."""
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        b = b.astype(np.float64)
        finite = b[np.isfinite(b)]  # an infinite bound would accept anything
        reach = max(np.ptp(finite), abs(finite).max()) if finite.size else 0
        np.testing.assert_allclose(a, b, rtol=0, atol=factor * reach + 1e-6, equal_nan=False)


def assert_outputs_agree(found, expected):
    """Integers are equal, and floats agree and have NaN in the same places."""
    for a, b in zip(found, expected, strict=True):
        if kind_of(b.dtype) == "f":
            assert_same_bits([np.isnan(a)], [np.isnan(b)])
            assert_floats_agree([a[~np.isnan(a)]], [b[~np.isnan(b)]])
        else:
            assert_same_bits([a], [b])


def run_everywhere(graph, inputs, isas=None, threads=(1,)):
    """The reference's outputs for a TOSA graph, once each instruction set has given the same."""
    recipe = Recipe(secrets.token_hex(), lambda: graph)
    expected = ReferenceExecutable(recipe).run(inputs)
    for isa in isas or host_isas():
        for count in threads:
            try:
                assert_same_bits(CpuExecutable(recipe, count, isa).run(inputs), expected)
            except AssertionError as error:
                error.add_note(f"with {isa.name} on {count} threads")
                raise
    return expected
