"""TFLite's fused LSTM, in floats, in hybrid form and in integers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from samebits import tosa
from samebits.errors import require, support
from samebits.ir import Array, DType, Quantization, TensorType, Value, constant
from samebits.layers import fixed_point as fixed
from samebits.layers.arranging import look_up
from samebits.layers.layer import Bounds, Layer, data_of, quantization_of
from samebits.layers.linear import FullyConnected, convolve, zero_bias
from samebits.layers.quantize import dequantize
from samebits.layers.scaling import centred, move_zero_point, narrowed, scale_ratio, scaled
from samebits.layers.scanning import scan
from samebits.numerics.profiles import LITERT_REF, MICRO, Profile
from samebits.tosa import Window

GATES = ("input", "forget", "cell", "output")
PARAMETERS = (
    *(f"{kind} {gate}" for kind in ("weights", "recurrent") for gate in GATES),
    *(f"peephole {gate}" for gate in GATES if gate != "cell"),
    *(f"bias {gate}" for gate in GATES),
    "projection",
    "projection bias",
    *(f"norm {gate}" for gate in GATES),
)
"""Every parameter that an LSTM may have, in TFLite's order."""

_BASIC = tuple(name for name in PARAMETERS if name.startswith(("weights", "recurrent", "bias")))
_GATE_SCALE, _UNIT_SCALE = 2.0**-12, 2.0**-15  # before and after a gate's function


@dataclass(frozen=True)
class Lstm(Layer):
    """Takes `x[T, B, I]`, `hidden[B, O]`, `cell[B, C]` and the parameters listed in `names`.

    Gives `y[T, B, O]` and the last `hidden` and `cell`. Without an input gate, that gate is
    `1 - forget`. A clip of zero means no clipping. `activation` is a clamp, or None for tanh.
    `intermediates` quantise the sums of the four gates and the value before projection.
    """

    names: tuple[str, ...]
    activation: Bounds | None = None
    cell_clip: float = 0.0
    projection_clip: float = 0.0
    asymmetric: bool = False
    intermediates: tuple[Quantization | None, ...] = ()
    sequence: bool = True
    """False for TFLite's operator for a single time step, which Micro lacks."""

    @property
    def gates(self) -> Sequence[str]:
        return GATES if "weights input" in self.names else GATES[1:]

    def infer(
        self, x: TensorType, hidden: TensorType, cell: TensorType, *parameters: TensorType
    ) -> list[TensorType]:
        require(x.rank == 3 and x.size, "the input must have rank 3, and not be empty")
        require(hidden.rank == cell.rank == 2, "the states must have rank 2")
        require(x.shape[1] == hidden.shape[0] == cell.shape[0], "the batch sizes differ")
        inputs, outputs, cells = x.shape[2], hidden.shape[1], cell.shape[1]
        shapes = {
            "weights": (cells, inputs),
            "recurrent": (cells, outputs),
            "projection": (outputs, cells),
            "projection bias": (outputs,),
        }
        for name, parameter in zip(self.names, parameters, strict=True):
            shape = shapes.get(name) or shapes.get(name.split()[0], (cells,))
            require(parameter.shape == shape, f"its {name} must have the shape {list(shape)}")
            if "bias" not in name:
                support(parameter.quantization or not self.output, "unquantised weights")
        for kind in ("weights", "recurrent", "bias", "norm"):
            found = [gate for gate in self.gates if f"{kind} {gate}" in self.names]
            require(found == list(self.gates) or (kind == "norm" and not found), f"it lacks {kind}")
        require("projection" in self.names or outputs == cells, "it lacks a projection")
        if self.output:
            support(x.quantization and hidden.quantization and cell.quantization, "a float state")
            support(cell.dtype is DType.INT16 and self.activation is None, "this integer form")
        return [self.result((*x.shape[:2], outputs), x, hidden), hidden, cell]

    def lower(
        self, profile: Profile, x: Value, hidden: Value, cell: Value, *parameters: Value
    ) -> list[Value]:
        named = dict(zip(self.names, parameters))
        kind = _IntegerCell if self.output else _FloatCell
        unit = kind(self, profile, named, hidden.quantization, cell.quantization)

        def time_step(hidden: Value, cell: Value, from_input: Value) -> list[Value]:
            hidden, cell = unit.time_step(from_input, hidden, cell)
            return [hidden, cell, hidden]

        # The input's share of the gates needs no state, so one product covers all time steps.
        states = [tosa.annotate(state, None) for state in (hidden, cell)]
        states, (y,) = scan(time_step, states, [unit.from_input(x)])
        return [y, *states]


@dataclass
class _Cell:
    """One time step. The gates are concatenated on the last axis, to share matrix products."""

    layer: Lstm
    profile: Profile
    parameters: Mapping[str, Value]
    hidden: Quantization | None
    cell: Quantization | None

    def stacked(self, kind: str) -> Value:
        parts = [self.parameters[f"{kind} {gate}"] for gate in self.layer.gates]
        joined = tosa.concat([tosa.annotate(part, None) for part in parts], 0)
        if kind == "bias" or not all(part.quantization for part in parts):
            return joined
        scales = [np.broadcast_to(quantization_of(w).arrays(2)[0], (w.shape[0], 1)) for w in parts]
        return tosa.annotate(joined, Quantization.of(joined.dtype, np.concatenate(scales), 0, 0))

    def by_gate(self, sums: Value) -> dict[str, Value]:
        size = sums.shape[1] // len(self.layer.gates)
        return {
            gate: tosa.slice_axis(sums, 1, at * size, (at + 1) * size)
            for at, gate in enumerate(self.layer.gates)
        }

    def early_bias(self) -> Value | None:
        """The bias of the input's product. With layer normalisation it is added after that."""
        return None if "norm forget" in self.parameters else self.stacked("bias")


class _FloatCell(_Cell):
    def product(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        layer = FullyConnected(self.layer.asymmetric)
        bias = bias or zero_bias(x, weights.shape[0])
        layer.infer(x.type, weights.type, bias.type)
        return layer.lower(self.profile, x, weights, bias)

    def from_input(self, x: Value) -> Value:
        return self.product(x, self.stacked("weights"), self.early_bias())

    def gate(self, name: str, total: Value, cell: Value) -> Value:
        if peephole := self.parameters.get(f"peephole {name}"):
            peephole = dequantize(peephole) if peephole.quantization else peephole
            total = tosa.add(total, tosa.mul(peephole, cell))
        if gain := self.parameters.get(f"norm {name}"):
            size = total.shape[1]
            offset = tosa.sub(total, tosa.divide(tosa.Reduce("SUM", 1)(total), size))
            variance = tosa.divide(tosa.Reduce("SUM", 1)(tosa.mul(offset, offset)), size)
            normal = tosa.mul(offset, tosa.rsqrt(tosa.add(variance, 1e-8)))
            total = tosa.add(tosa.mul(normal, gain), self.parameters[f"bias {name}"])
        return self.activated(total) if name == "cell" else tosa.sigmoid(total)

    def activated(self, x: Value) -> Value:
        return tosa.Clamp(*self.layer.activation)(x) if self.layer.activation else tosa.tanh(x)

    def time_step(self, from_input: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        sums = self.by_gate(tosa.add(from_input, self.product(hidden, self.stacked("recurrent"))))
        forget, candidate = (self.gate(name, sums[name], cell) for name in ("forget", "cell"))
        in_gate = (
            self.gate("input", sums["input"], cell) if "input" in sums else tosa.sub(1, forget)
        )
        cell = tosa.add(tosa.mul(forget, cell), tosa.mul(in_gate, candidate))
        cell = _clipped(cell, self.layer.cell_clip)
        hidden = tosa.mul(self.gate("output", sums["output"], cell), self.activated(cell))
        if projection := self.parameters.get("projection"):
            hidden = self.product(hidden, projection, self.parameters.get("projection bias"))
            hidden = _clipped(hidden, self.layer.projection_clip)
        return hidden, cell


def _clipped(x: Value, limit: float) -> Value:
    return tosa.Clamp(-limit, limit)(x) if limit > 0 else x


def _saturated(x: Value) -> Value:
    """An int32 saturated to the range of int16."""
    return tosa.cast(move_zero_point(x, DType.INT16), DType.INT32)


def _quantized_clip(limit: float, q: Quantization) -> int:
    return int(min(float(np.float32(limit / q.scale)), q.dtype.max)) if limit > 0 else 0


def _log2(scale: float) -> int:
    """The exponent of the nearest power of two."""
    return math.frexp(scale * math.sqrt(0.5))[1]


@cache
def _gemmlowp_table(integer_bits: int | None) -> Array:
    """The sigmoid, or the tanh of a number with `integer_bits`, for every int16."""
    x = constant(np.arange(-(2**15), 2**15), DType.INT32)
    y = fixed.sigmoid(x, 3, 15) if integer_bits is None else fixed.tanh(x, integer_bits, 15)
    return data_of(y).astype(np.int16)


class _IntegerCell(_Cell):
    """Gates are Q3.12 before their activation function and Q0.15 after it, both kept in int32."""

    @cached_property
    def rules(self) -> Profile:
        """The profile, or the other TFLite runtime's if this one has no kernel for this LSTM."""
        assert self.hidden is not None
        is_basic = self.layer.names == _BASIC
        if self.hidden.dtype is DType.INT16:
            support(is_basic, "16-bit activations and more than the four gates")
            other = MICRO
        elif self.profile.kernels == "micro" and not (self.layer.sequence and is_basic):
            other = LITERT_REF
        else:
            return self.profile
        return replace(other, rescale=self.profile.rescale)

    @property
    def like_litert(self) -> bool:
        return self.rules.lstm_functions == "gemmlowp"

    @cached_property
    def cell_power(self) -> int:
        assert self.cell is not None
        power = _log2(self.cell.scale)
        support(-15 <= power <= (-9 if self.like_litert else -1), f"a cell state of {self.cell}")
        return power

    def intermediate(self, position: int) -> Quantization:
        found = self.layer.intermediates[position:][:1]
        require(found and found[0], "it lacks the scales of its intermediate tensors")
        assert found[0] is not None
        return found[0]

    def sum_scale(self, gate: str) -> float:
        normalized = "norm forget" in self.parameters
        return self.intermediate(GATES.index(gate)).scale if normalized else _GATE_SCALE

    def scaled(self, x: Value, a: ArrayLike, b: ArrayLike, divisor: ArrayLike) -> Value:
        ratio = scale_ratio("fp32" if self.like_litert else "fp64", a, b, divisor)
        return scaled(x, "single" if self.rules.rescale == "single" else "double", ratio)

    def product(self, x: Value, weights: Value, bias: Value | None, steps: ArrayLike) -> Value:
        """A matrix product, rescaled to int32 with the quantisation step `steps`."""
        outputs, inputs = weights.shape
        total = convolve(
            tosa.reshape(x, (1, 1, -1, inputs)),
            tosa.reshape(weights, (outputs, 1, 1, inputs)),
            bias or zero_bias(x, outputs),
            Window(),
        )
        y = self.scaled(total, quantization_of(x).scale, quantization_of(weights).scales, steps)
        return tosa.reshape(y, (*x.shape[:-1], outputs))

    def to_gates(self, x: Value, kind: str, bias: Value | None) -> Value:
        weights, gates = self.stacked(kind), self.layer.gates
        steps = np.repeat([self.sum_scale(gate) for gate in gates], weights.shape[0] // len(gates))
        return self.product(x, weights, bias, steps)

    def from_input(self, x: Value) -> Value:
        return _saturated(self.to_gates(x, "weights", self.early_bias()))

    def function(self, x: Value, power: int | None) -> Value:
        """The sigmoid of a Q3.12, or else the tanh of a number with the scale `2^power`."""
        if self.like_litert:
            table = _gemmlowp_table(None if power is None else 15 + power)
            y = look_up(table, tosa.add(x, 2**15))
        elif power is None:
            y = fixed.interpolated_sigmoid(tosa.mul(x, 3))
        elif power >= -12:
            y = fixed.interpolated_tanh(tosa.mul(x, 3 << power + 12))
        else:
            y = fixed.interpolated_tanh(fixed.round_right(tosa.mul(x, 3), -12 - power))
        return tosa.cast(y, DType.INT32)

    def gate(self, name: str, total: Value, cell: Value) -> Value:
        if peephole := self.parameters.get(f"peephole {name}"):
            scales = 2.0**self.cell_power, quantization_of(peephole).scale, self.sum_scale(name)
            seen = self.scaled(tosa.mul(tosa.cast(peephole, DType.INT32), cell), *scales)
            total = _saturated(tosa.add(total, seen))
        if gain := self.parameters.get(f"norm {name}"):
            total = _normalized(total, gain, self.parameters[f"bias {name}"])
        return self.function(total, -12 if name == "cell" else None)

    def at_cell_scale(self, gate: Value, x: Value, scale: float) -> Value:
        """`gate * x`, where `x` has `scale`."""
        assert self.cell is not None
        if self.like_litert:
            return fixed.shift_away(tosa.mul(gate, x), 15 + self.cell_power - _log2(scale))
        return _saturated(self.scaled(tosa.mul(gate, x), _UNIT_SCALE, scale, self.cell.scale))

    def time_step(self, from_input: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
        assert self.hidden is not None and self.cell is not None
        from_hidden = self.to_gates(tosa.annotate(hidden, self.hidden), "recurrent", None)
        if self.rules.lstm_sum == "saturated":
            from_hidden = _saturated(from_hidden)
        sums = self.by_gate(_saturated(tosa.add(from_input, from_hidden)))
        cell = tosa.cast(cell, DType.INT32)
        forget, candidate = (self.gate(name, sums[name], cell) for name in ("forget", "cell"))
        in_gate = (
            self.gate("input", sums["input"], cell) if "input" in sums else tosa.sub(32767, forget)
        )
        kept = self.at_cell_scale(forget, cell, self.cell.scale)
        stored = move_zero_point(
            tosa.add(kept, self.at_cell_scale(in_gate, candidate, _UNIT_SCALE)), DType.INT16
        )
        stored = _clipped(stored, _quantized_clip(self.layer.cell_clip, self.cell))

        cell = tosa.cast(stored, DType.INT32)
        y = tosa.mul(
            self.gate("output", sums["output"], cell), self.function(cell, self.cell_power)
        )
        q = self.intermediate(4) if self.like_litert else self.hidden
        y = self.scaled(y, _UNIT_SCALE, _UNIT_SCALE, q.scale)
        projection = self.parameters.get("projection")
        if projection is None:
            return narrowed(y, replace(q, dtype=self.hidden.dtype)), stored
        # LiteRT stores this value with its zero point negated, which moves where it saturates.
        y = move_zero_point(tosa.sub(y, q.zero_point), DType.INT8)
        y = tosa.annotate(y, Quantization.of(DType.INT8, q.scale))
        bias = tosa.mul(
            tosa.reshape(tosa.Reduce("SUM", 1)(centred(projection)), [-1]), q.zero_point
        )
        if given := self.parameters.get("projection bias"):
            bias = tosa.add(bias, tosa.annotate(given, None))
        hidden = narrowed(self.product(y, projection, bias, self.hidden.scale), self.hidden)
        return _clipped(hidden, _quantized_clip(self.layer.projection_clip, self.hidden)), stored


def _normalized(x: Value, gain: Value, bias: Value) -> Value:
    """LiteRT's integer layer normalisation, which gives each value ten more bits."""
    size, scale, wide = x.shape[1], quantization_of(gain).scale, tosa.cast(x, DType.INT64)
    mean = tosa.intdiv(tosa.mul(tosa.Reduce("SUM", 1)(wide), 1024), size)
    squares = tosa.mul(tosa.Reduce("SUM", 1)(tosa.mul(wide, wide)), 2**20 // size)
    variance = tosa.cast(tosa.intdiv(tosa.sub(squares, tosa.mul(mean, mean)), 2**20), DType.INT32)
    guard = min(max(int(np.float32(10000) * np.float32(scale)), 1), 2**30)
    root, right = fixed.inverse_sqrt(tosa.select(tosa.greater(1, variance), guard, variance))
    offset = tosa.sub(tosa.mul(x, 1024), tosa.cast(mean, DType.INT32))
    normal = fixed.shift_away(fixed.high_multiply(offset, root), right)
    fine = tosa.add(tosa.mul(normal, tosa.cast(gain, DType.INT32)), tosa.annotate(bias, None))
    return _saturated(scaled(fixed.shift_away(fine, 10), "double", scale / _GATE_SCALE))
