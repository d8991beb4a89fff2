"""Functions for filling tables at compile time, with the same result on every host.

The platform's maths library differs between hosts in the last bit, so these use `decimal`.
"""

from decimal import Context, Decimal

_PRECISE = Context(prec=40, traps=[])


def exp(x: float) -> float:
    return float(_PRECISE.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_PRECISE.ln(Decimal(x)))
