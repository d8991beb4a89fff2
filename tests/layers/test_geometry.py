"""Layers with windows and coordinates, against their definitions written as plain loops."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from samebits import layers
from samebits.errors import UnsupportedError
from samebits.ir import DType, Quantization
from samebits.tosa import Window
from tests.layers.running import lowered, run_layer


def whole_numbers(rng, *shape):
    """Floats whose sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def scattered(layer, x, weights, bias):
    sizes = layer.sizes(x.shape[1:-1], weights.shape[1:-1])
    y = np.zeros((len(x), *sizes, len(weights)), np.float32) + bias
    grouped = weights.reshape(layer.groups, -1, *weights.shape[1:])
    for at, tap in itertools.product(np.ndindex(x.shape[1:-1]), np.ndindex(weights.shape[1:-1])):
        to = np.multiply(at, layer.stride) + np.multiply(tap, layer.dilation)
        to -= [before for before, _ in layer.crop]
        if np.all((to >= 0) & (to < sizes)):
            pixel = x[:, *at].reshape(len(x), layer.groups, -1)
            y[:, *to] += np.einsum("ngc,goc->ngo", pixel, grouped[:, :, *tap]).reshape(len(x), -1)
    return y


def test_transposed_convolution_scatters():
    rng = np.random.default_rng(0)
    for _ in range(150):
        axes, groups = rng.choice([2, 2, 3]), int(rng.integers(1, 3))
        spatial, kernel, stride, dilation = (
            tuple(rng.integers(1, limit, axes).tolist()) for limit in (4, 5, 4, 3)
        )
        crop = tuple(map(tuple, rng.integers(-3, 5, (axes, 2)).tolist()))
        layer = layers.TransposeConvolution(stride, dilation, crop, groups)
        if min(layer.sizes(spatial, kernel)) < 1:
            continue
        x = whole_numbers(rng, 2, *spatial, groups * 2)
        weights, bias = whole_numbers(rng, groups * 3, *kernel, 2), whole_numbers(rng, groups * 3)
        expected = scattered(layer, x, weights, bias)
        np.testing.assert_array_equal(run_layer(layer, x, weights, bias), expected, str(layer))


@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        ((2, 3), Window((1, 2), (2, 2), ((1, 0), (2, 2)))),
        ((2, 2), Window((3, 3), (1, 1), ((1, 2), (0, 2)))),
        ((20, 9), Window((2, 3), (1, 1), ((11, 9), (8, 1)))),
        ((2, 1, 3), Window((1, 2, 2), (1, 1, 1), ((1, 1), (0, 0), (1, 0)))),
    ],
)
def test_pools_of_any_geometry(kernel, window):
    x = whole_numbers(np.random.default_rng(0), 2, *(6, 7, 5)[: len(kernel)], 3)
    padded = np.pad(x, [(0, 0), *window.padding, (0, 0)], constant_values=np.nan)
    views = sliding_window_view(padded, window.spans(kernel), tuple(range(1, x.ndim - 1)))
    steps = (1, *window.stride, 1, *window.dilation)
    views = views[*(slice(None, None, step) for step in steps)]
    taps = np.moveaxis(views.reshape(*views.shape[: x.ndim], -1), -1, 0)
    counts = np.maximum((~np.isnan(taps)).sum(0), 1).astype(np.float32)
    largest = np.fmax.reduce(taps, initial=-np.inf)
    np.testing.assert_array_equal(run_layer(layers.MaxPooling(kernel, window), x), largest)
    found = run_layer(layers.AveragePooling(kernel, window), x)
    np.testing.assert_array_equal(found, np.nansum(taps, 0) / counts)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("size", [(12, 10), (31, 7), (3, 4)])
def test_tosa_profile_resizes_with_one_operator_and_exact_positions(mode, flags, size):
    q = Quantization.of(DType.INT8, 0.1, 7)
    x = np.random.default_rng(0).integers(-128, 128, (2, 6, 5, 3)).astype(np.int8)
    layer = layers.ImageResize(size, mode, *flags, output=q)
    assert "RESIZE" in [node.op.name for node in lowered(layer, [x], [q], "tosa").nodes]
    ideal = run_layer(layers.ImageResize(size, mode, *flags), x.astype(np.float32))
    found = run_layer(layer, x, quantizations=[q], numerics="tosa")
    assert abs(found - ideal).max() <= 0.501


def test_a_pool_far_larger_than_its_image_costs_only_the_image():
    x, kernel = whole_numbers(np.random.default_rng(0), 1, 3, 3, 1), (2**28, 3)
    found = run_layer(layers.MaxPooling(kernel, Window().same((3, 3), kernel)), x)
    assert found[0, :, 1, 0].tolist() == [x.max()] * 3


def test_a_transposed_convolution_with_absurd_strides_is_refused():
    x, weights = np.zeros((2, 1, 1, 1, 1), np.float32)
    with pytest.raises(UnsupportedError, match="strides"):
        run_layer(layers.TransposeConvolution((20000, 20000)), x, weights, x.ravel())
