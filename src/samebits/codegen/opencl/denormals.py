"""Proving that float32 values are never denormal, so that a device may flush denormals.

A value's least exponent is an `e` such that the value, if finite, is a whole multiple of `2^e`.
Rounding keeps that true, and a value whose `e` is at least -126 is not denormal. Integers and
float16 have such large least exponents that results a few operations from them are safe.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from samebits.codegen.loop_ir.loops import Assign, Kernel, Load, Store, walk
from samebits.codegen.loop_ir.ranges import Ranges
from samebits.ir import Array, DType, Value
from samebits.numerics.scalar import Expr, postorder

_LOWEST, _NORMAL, _HIGHEST = -149, -126, 128  # the least denormal and normal, and infinity
_DIGITS = 24  # binary ones, in a float32
_FLOAT16 = -24  # its least denormal
_MAX_ROUNDS = 3  # a variable whose exponent still falls after these rounds gets the lowest


def _exponent_of_data(data: Array) -> int:
    sizes = abs(data[np.isfinite(data) & (data != 0)])
    return math.frexp(sizes.min())[1] - _DIGITS if sizes.size else _HIGHEST


class LeastExponents:
    """The least exponents of one kernel's expressions, given those of the tensors that it reads."""

    def __init__(self, kernel: Kernel, tensors: Mapping[Value, int]):
        self._kernel, self._tensors, self._ranges = kernel, tensors, Ranges()
        self._known: dict[Expr, int] = {}
        self._held: dict[object, int] = {}  # by variables and buffers
        writes = [
            (s.variable.value if isinstance(s, Assign) else s.buffer, s.value)
            for s in walk(kernel.body)
            if isinstance(s, Assign | Store) and s.value.dtype is DType.FLOAT32
        ]
        rounds, changed = 0, True
        while changed:
            rounds, changed = rounds + 1, False
            self._known.clear()
            for target, value in writes:
                if (exponent := self[value]) < self._held.get(target, _HIGHEST):
                    self._held[target] = exponent if rounds <= _MAX_ROUNDS else _LOWEST
                    changed = True

    @property
    def stored(self) -> dict[Value, int]:
        """The least exponent of what the kernel writes to each tensor."""
        return {x.value: self._held.get(x, _HIGHEST) for x in self._kernel.written if x.value}

    def may_meet_denormal(self, expr: Expr) -> bool:
        """Whether an operand or the result of this one operation may be a float32 denormal."""
        return min(self[x] for x in (expr, *expr.args)) < _NORMAL

    def __getitem__(self, root: Expr) -> int:
        for expr in postorder([root]) if root not in self._known else ():
            if expr not in self._known:
                exponent = self._exponent(expr) if expr.dtype is DType.FLOAT32 else _HIGHEST
                self._known[expr] = min(max(exponent, _LOWEST), _HIGHEST)
        return self._known[root]

    def _exponent(self, expr: Expr) -> int:
        args = [self._known[arg] for arg in expr.args]
        match expr.op, expr.value:
            case (("constant" | "lookup"), data):
                return _exponent_of_data(np.asarray(data))
            case "leaf", Load(buffer) if buffer.data is not None:
                if buffer not in self._held:
                    self._held[buffer] = _exponent_of_data(buffer.data)
                return self._held[buffer]
            case "leaf", Load(buffer):
                if buffer.value is None:
                    return self._held.get(buffer, _HIGHEST)
                is_operand = buffer not in self._kernel.written
                return self._tensors.get(buffer.value, _LOWEST) if is_operand else _LOWEST
            case "leaf", variable:
                return self._held.get(variable, _HIGHEST)
            case (("add" | "sub" | "neg" | "abs" | "select" | "vector" | "shuffle"), _):
                return min(args)
            case "mul", _:
                return sum(args)
            case "fma", _:
                return min(args[0] + args[1], args[2])
            case "div", _ if math.isfinite(largest := self._ranges[expr.args[1]].magnitude):
                return args[0] - math.frexp(largest)[1] - _DIGITS
            case (("rint" | "floor" | "ceil"), _):
                return 0
            case "cast", _ if expr.args[0].dtype is not DType.FLOAT64:
                return _FLOAT16 if expr.args[0].dtype is DType.FLOAT16 else 0
        return _LOWEST
