"""Complex tensors inside a model, as in spectrograms and rotary embeddings: pairs of real ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from samebits import tosa
from samebits.errors import support
from samebits.formats.ops import arrays, signal
from samebits.formats.ops.arithmetic import add, binary, div, mul, scaled, sub, unary
from samebits.formats.ops.operands import normalized_axis
from samebits.formats.pytorch.operators import (  # noqa: F401  (their readers are used too)
    creation,
    indexing,
    pointwise,
    reductions,
    shapes,
)
from samebits.formats.pytorch.registry import (
    COMPLEX_READERS,
    READERS,
    Operand,
    Sizes,
    as_type,
    reads,
)
from samebits.ir import DType, Shape, Value, constant

reads_complex = partial(reads, table=COMPLEX_READERS)


@dataclass(frozen=True)
class ComplexPair:
    real: Value
    imag: Value

    @staticmethod
    def of(x: ComplexPair | Operand) -> ComplexPair:
        if isinstance(x, ComplexPair):
            return x
        real = as_type(x, DType.FLOAT32)
        return ComplexPair(real, arrays.zeros(real.shape, real.dtype))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def map(self, function: Callable[[Value], Value]) -> ComplexPair:
        return ComplexPair(function(self.real), function(self.imag))


def _part_by_part(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that is linear in its first argument, and takes no other complex one."""

    def part(x: Any, name: str) -> Any:
        return (
            [part(y, name) for y in x] if isinstance(x, list) else getattr(ComplexPair.of(x), name)
        )

    @wraps(function)
    def reader(x: Any, /, **keywords: Any) -> Any:
        real, imag = (function(part(x, name), **keywords) for name in ("real", "imag"))
        return (
            list(map(ComplexPair, real, imag))
            if isinstance(real, list)
            else ComplexPair(real, imag)
        )

    return reader


_LINEAR = """alias cat chunk clone contiguous detach expand flatten flip index.Tensor index_select
lift_fresh mean narrow neg permute repeat reshape resolve_conj roll select slice split
split_with_sizes squeeze stack sum transpose unbind unflatten unsqueeze view _unsafe_view"""
for _name in _LINEAR.split():
    _real = READERS[f"aten.{_name}"]
    reads_complex(_name, _real.aliasing)(_part_by_part(_real.function))
for _name in ("to", "_to_copy", "type_as", "sym_size.int", "zeros"):
    COMPLEX_READERS[f"aten.{_name}"] = READERS[f"aten.{_name}"]


@reads_complex("view_as_complex", "always")
def from_pairs(x: Value, /) -> ComplexPair:
    return ComplexPair(*shapes.unbind(x, -1))


@reads_complex("view_as_real", "always")
def as_pairs(x: ComplexPair, /) -> Value:
    return shapes.stack([x.real, x.imag], x.real.dtype, -1)


def _squared(x: ComplexPair) -> Value:
    return add(unary("square", x.real), unary("square", x.imag))


def _conjugate(x: ComplexPair) -> ComplexPair:
    return ComplexPair(x.real, unary("neg", x.imag))


@reads_complex("polar")
def polar(size: Value, /, angle: Value) -> ComplexPair:
    return ComplexPair(mul(size, unary("cos", angle)), mul(size, unary("sin", angle)))


reads_complex("copy")(lambda x, src: ComplexPair.of(src).map(partial(shapes.copy, x.real)))
reads_complex("complex")(lambda x, imag: ComplexPair(*shapes.broadcast_tensors([x, imag])))
reads_complex("real", "always")(lambda x: x.real)
reads_complex("imag", "always")(lambda x: x.imag)
reads_complex("conj _conj")(_conjugate)
reads_complex("abs")(lambda x: unary("sqrt", _squared(x)))
reads_complex("angle")(lambda x: binary("atan2", x.imag, x.real))
reads_complex("exp")(lambda x: polar(unary("exp", x.real), x.imag))


def _sum(function: Callable[..., Value], x: ComplexPair | Value, /, other: Any) -> ComplexPair:
    a, b = ComplexPair.of(x), ComplexPair.of(other)
    return ComplexPair(function(a.real, b.real), function(a.imag, b.imag))


reads_complex("add")(partial(_sum, add))
reads_complex("sub")(partial(_sum, sub))


@reads_complex("mul")
def product(x: ComplexPair | Value, /, other: ComplexPair | Operand) -> ComplexPair:
    a, b = ComplexPair.of(x), ComplexPair.of(other)
    if not isinstance(other, ComplexPair):
        return a.map(lambda part: mul(part, b.real))
    real = sub(mul(a.real, b.real), mul(a.imag, b.imag))
    return ComplexPair(real, add(mul(a.real, b.imag), mul(a.imag, b.real)))


@reads_complex("div")
def quotient(x: ComplexPair | Value, /, other: ComplexPair | Operand) -> ComplexPair:
    if isinstance(other, ComplexPair):
        x, other = product(x, _conjugate(other)), _squared(other)
    divisor = as_type(other, DType.FLOAT32)
    return ComplexPair.of(x).map(lambda part: div(part, divisor))


def _fourier(
    inverse: bool,
    onesided: bool,
    x: ComplexPair | Value,
    /,
    s: Sizes | None = None,
    dim: Sizes | None = None,
    norm: str | None = None,
) -> ComplexPair | Value:
    """Only the last of the axes is one-sided."""
    y = (
        as_pairs(x)
        if isinstance(x, ComplexPair)
        else shapes.unsqueeze(as_type(x, DType.FLOAT32), -1)
    )
    rank = y.rank - 1
    axes = [normalized_axis(at, rank) for at in dim or range(-len(s) if s else -rank, 0)]
    steps = list(zip(axes, s or [-1] * len(axes), strict=True))
    for axis, given in steps if inverse else reversed(steps):
        old, is_half = y.shape[axis], onesided and axis == axes[-1]
        length = None if given == -1 else given
        y = signal.fourier_transform(y, axis, length, inverse, is_half)
        count = int(y.shape[axis] if inverse else length or old)
        factor = {"ortho": math.sqrt(count), "forward": count}.get(norm or "", 1)
        y = scaled(y, factor if inverse else 1 / factor)
    return shapes.select(y, -1, 0) if inverse and onesided else from_pairs(y)


def _along_one(
    function: Callable[..., Any], x: Any, /, n: int | None = None, dim: int = -1, norm: Any = None
) -> Any:
    return function(x, s=None if n is None else [n], dim=[dim], norm=norm)


for _name in ("", "i", "r", "ir"):
    _transform = partial(_fourier, "i" in _name, "r" in _name)
    reads_complex(f"fft_{_name}fft")(partial(_along_one, _transform))
    reads_complex(f"fft_{_name}fft2")(partial(_transform, dim=[-2, -1]))
    reads_complex(f"fft_{_name}fftn")(_transform)


@reads("stft.default")
@reads_complex("stft.default")
def stft(
    x: Value,
    /,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> ComplexPair | Value:
    """`torch.stft` has padded the signal already, if it centres the frames."""
    support(isinstance(x, Value) and not align_to_window, "a complex signal, or align_to_window")
    width = win_length or n_fft
    left = (n_fft - width) // 2
    window = window or tosa.broadcast_to(as_type(1, x.dtype), (width,))
    window = tosa.pad(window, [(left, n_fft - width - left)])
    rows = tosa.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1], 1))
    step = hop_length or n_fft // 4
    y = signal.short_time_transform(rows, n_fft, step, window, onesided is not False)
    y = scaled(shapes.transpose(y, 1, 2), 1 / math.sqrt(n_fft) if normalized else 1)
    y = tosa.reshape(y, (*x.shape[:-1], *y.shape[1:]))
    return from_pairs(y) if return_complex else y


def _window(
    coefficients: Sequence[float], size: int, /, dtype: DType, periodic: bool = True
) -> Value:
    angles = constant(2 * math.pi * np.arange(size) / max(size - (not periodic), 1), DType.FLOAT32)
    terms = (mul(tosa.cos(mul(angles, at)), weight) for at, weight in enumerate(coefficients))
    return reduce(add, terms) if size > 1 else add(angles, 1)


reads("hann_window")(partial(_window, (0.5, -0.5)))
reads("hamming_window")(partial(_window, (0.54, -0.46)))
reads("blackman_window")(partial(_window, (0.42, -0.5, 0.08)))
