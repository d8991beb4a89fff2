"""Layers that apply a function to each element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from samebits import tosa
from samebits.ir import Op, Shape, TensorType, Value
from samebits.layers.layer import Activated, Layer
from samebits.layers.quantize import Requantize, through_float
from samebits.layers.scaling import activate, in_float32, tabulated
from samebits.numerics.profiles import Profile


def _hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return tosa.Clamp(0.0, 1.0)(tosa.add(tosa.mul(x, slope), offset))


def _elu(x: Value, alpha: float = 1.0) -> Value:
    below = tosa.sub(tosa.exp(x), 1)
    return tosa.select(tosa.greater(0, x), below if alpha == 1 else tosa.mul(below, alpha), x)


def _sign(x: Value) -> Value:
    ones = tosa.select(tosa.greater(x, 0), 1, x)
    return ones if x.dtype.numpy.kind == "u" else tosa.select(tosa.greater(0, x), -1, ones)


UNARY_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": tosa.absolute,
    "neg": tosa.negate,
    "sign": _sign,
    "floor": tosa.floor,
    "ceil": tosa.ceil,
    "round": tosa.rint,  # ties to even
    "square": lambda x: tosa.cast(tosa.mul(x, x), x.dtype),
    "reciprocal": tosa.reciprocal,
    "exp": tosa.exp,
    "elu": _elu,
    "sqrt": tosa.sqrt,
    "rsqrt": tosa.rsqrt,
    "sigmoid": tosa.sigmoid,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: tosa.mul(x, _hard_sigmoid(x, 1 / 6, 0.5)),
    "leaky_relu": lambda x, slope: tosa.select(tosa.greater(0, x), tosa.mul(x, slope), x),
}
"""What each kind of `Unary` means without quantisation, given its operand and parameters."""


@dataclass(frozen=True)
class Unary(Layer):
    """`function` is a key of `UNARY_FUNCTIONS`."""

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.function.title().replace("_", "")

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output is None:
            return in_float32(lambda x: UNARY_FUNCTIONS[self.function](x, *self.parameters), x)
        return tabulated(lambda q: through_float(self, profile, q), x)


@dataclass(frozen=True)
class Clip(Activated):
    """An activation on its own."""

    def infer(self, x: TensorType) -> TensorType:
        return self.result(x.shape, x)

    def permuted(self, perm: Shape) -> Op | None:
        return self

    def lower(self, profile: Profile, x: Value) -> Value:
        if self.output:
            x = Requantize(output=self.output).lower(profile, x)
        return activate(x, self.activation, self.output, profile)
