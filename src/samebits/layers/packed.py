"""The fully connected layer of a language model, whose weights have a few bits each."""

from __future__ import annotations

from dataclasses import dataclass

from samebits import tosa
from samebits.errors import support
from samebits.ir import TensorType, Value
from samebits.layers.layer import Layer
from samebits.numerics.profiles import Profile

INT8_ACTIVATIONS = 4
"""The `accuracy_level` of ONNX's MatMulNBits that stands for `integer`. The others take floats."""


@dataclass(frozen=True)
class PackedFullyConnected(Layer):
    """A float layer with the operands and attributes of `tosa.PackedMatMul`, in every profile.

    It is not a `Linear`, since no pass may fold a constant into its weights.
    """

    bits: int = 4
    integer: bool = False

    @property
    def product(self) -> tosa.PackedMatMul:
        return tosa.PackedMatMul(self.bits, self.integer)

    def infer(self, *operands: TensorType) -> TensorType:
        support(self.output is None, f"a quantised {self.name}")
        return self.product.infer(*operands)

    def lower(self, profile: Profile, *operands: Value) -> Value:
        return self.product(*operands)
