"""Pools."""

from __future__ import annotations

from dataclasses import replace

from samebits import layers, tosa
from samebits.errors import support
from samebits.formats.onnx.operators.windows import at_least_2d, window_of, with_channels_last
from samebits.formats.onnx.registry import reads
from samebits.ir import Shape, Value
from samebits.tosa import Window


def _rounded_up(window: Window, x: Value, kernel: Shape) -> Window:
    """Padded for ceil_mode, which adds a last window unless it would start beyond the input."""
    padding = []
    axes = zip(at_least_2d(x.shape[2:]), window.spans(kernel), window.stride, window.padding)
    for size, span, stride, (before, after) in axes:
        last_start = -((span - size - before - after) // stride) * stride
        fits = last_start < before + size
        padding.append((before, last_start + span - size - before if fits else after))
    return replace(window, padding=tuple(padding))


@reads("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Shape = (),
    pads: Shape = (),
    storage_order: int = 0,  # concerns only the second output
    strides: Shape = (),
) -> Value:
    support(x.rank <= 4, "three spatial axes")
    window, kernel = (
        window_of(x, kernel_shape, auto_pad, strides, dilations, pads),
        at_least_2d(kernel_shape),
    )
    window = _rounded_up(window, x, kernel) if ceil_mode else window
    return with_channels_last(layers.MaxPooling(kernel, window, output=x.quantization), x)


@reads("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Value:
    support(x.rank <= 4, "three spatial axes")
    declared, kernel = (
        window_of(x, kernel_shape, auto_pad, strides, dilations, pads),
        at_least_2d(kernel_shape),
    )
    window = _rounded_up(declared, x, kernel) if ceil_mode else declared

    def pool(x: Value) -> Value:
        if not count_include_pad:
            return layers.AveragePooling(kernel, window)(x)
        # Declared padding counts, so it becomes data. What ceil_mode adds does not.
        extra = tuple((0, b - a) for (_, a), (_, b) in zip(declared.padding, window.padding))
        padded = tosa.pad(x, ((0, 0), *declared.padding, (0, 0)))
        return layers.AveragePooling(kernel, replace(window, padding=extra))(padded)

    return with_channels_last(pool, x)


@reads("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    if x.rank > 4:
        return layers.Mean(tuple(range(2, x.rank)))(x)
    return average_pool(x, kernel_shape=x.shape[2:])
