"""Comparisons of quantised tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from samebits import tosa
from samebits.ir import DType, PerElement, TensorType, Value
from samebits.layers.layer import Layer, quantization_of
from samebits.layers.scaling import centred, scaled
from samebits.numerics.profiles import Profile

RELATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "equal": tosa.equal,
    "not_equal": lambda a, b: tosa.logical_not(tosa.equal(a, b)),
    "greater": tosa.greater,
    "greater_equal": tosa.greater_equal,
    "less": lambda a, b: tosa.greater(b, a),
    "less_equal": lambda a, b: tosa.greater_equal(b, a),
}


@dataclass(frozen=True)
class QuantizedComparison(PerElement, Layer):
    """`relation` is a key of `RELATIONS`.

    TFLite compares the real values rounded to 1/256, except that <, <=, > and >= of int16
    compare the stored values.
    """

    relation: str

    @property
    def name(self) -> str:
        return self.relation.title().replace("_", "")

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(DType.BOOL, tosa.broadcast_shape(a.shape, b.shape))

    def lower(self, profile: Profile, a: Value, b: Value) -> Value:
        is_ordering = self.relation not in ("equal", "not_equal")
        stored_will_do = profile.legalize or a.quantization == b.quantization
        if a.dtype is b.dtype is DType.INT16 and is_ordering and stored_will_do:
            return RELATIONS[self.relation](*(tosa.cast(x, DType.INT32) for x in (a, b)))

        def in_256ths(x: Value) -> Value:
            return scaled(tosa.mul(centred(x), 256), profile.rescale, quantization_of(x).scale)

        return RELATIONS[self.relation](in_256ths(a), in_256ths(b))
