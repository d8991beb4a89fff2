"""Threefry-2x32 with 20 rounds, the counter-based generator behind the random operators.

It is defined by Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC11).
"""

from samebits.ir import DType
from samebits.numerics.scalar import Expr

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def _words(x: Expr) -> tuple[Expr, Expr]:
    return x.cast(DType.UINT32), (x >> 32).cast(DType.UINT32)


def threefry(key: Expr, counter: Expr) -> Expr:
    """64 random bits. Each 64-bit value holds the paper's first word in its low half."""
    low, high = _words(key)
    keys = low, high, low ^ high ^ _KEY_PARITY
    a, b = _words(counter)
    a, b = a + low, b + high
    for group in range(1, 6):
        for count in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = (b << count | b >> 32 - count) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return b.cast(key.dtype) << 32 | a.cast(key.dtype)
