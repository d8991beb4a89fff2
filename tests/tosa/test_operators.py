"""The less common operators on every back end, and against their plainest definition."""

import itertools

import numpy as np
import pytest

from samebits import tosa
from samebits.errors import SamebitsError
from samebits.ir import DType, constant
from tests.formats.tosa.graphs import graph_of, noise
from tests.support.checks import assert_floats_agree, assert_same_bits, run_everywhere


def run(function, *arrays):
    return run_everywhere(graph_of(function, arrays), arrays)


@pytest.mark.parametrize(("dtype", "total", "zero"), [("i1", "i4", 3), ("f4", "f4", 0)])
@pytest.mark.parametrize(
    ("stride", "kernel", "padding", "groups"),
    [((2, 3), (3, 2), ((-1, 2), (1, -1)), 1), ((1, 2), (2, 4), ((0, 0), (-2, 0)), 2)],
)
def test_transpose_conv_adds_copies_of_its_kernel(
    dtype, total, zero, stride, kernel, padding, groups
):
    x, weights, bias = (
        noise(dtype, 2, 3, 4, 6),
        noise(dtype, 4, *kernel, 6 // groups),
        noise(total, 4, reach=99),
    )
    op = tosa.TransposeConv(stride, padding, zero, -zero, groups)
    (found,) = run(op.apply, x, weights, bias)
    canvas = np.zeros((2, 32, 32, 4))
    for row, column, out in itertools.product(range(3), range(4), range(4)):
        inputs = np.split(x[:, row, column] - np.float64(zero), groups, 1)[out * groups // 4]
        top, left = (8 + at * s + pair[0] for at, s, pair in zip((row, column), stride, padding))
        patch = np.einsum("nc,hwc->nhw", inputs, weights[out] + np.float64(zero))
        canvas[:, top : top + kernel[0], left : left + kernel[1], out] += patch
    expected = (canvas[:, 8 : 8 + found.shape[1], 8 : 8 + found.shape[2]] + bias).astype(total)
    (assert_same_bits if zero else assert_floats_agree)([found], [expected])


@pytest.mark.parametrize("dtype", ["i1", "i2", "f2", "f4"])
def test_resize_follows_a_ramp(dtype):
    ramp = np.arange(0, 60, 12).astype(dtype).reshape(1, 1, 5, 1).repeat(3, 1)
    rows, columns = tosa.Sampling(4, 3, 2), tosa.Sampling(10, 4, 2, -1)
    nearest, bilinear = run(
        lambda x: [tosa.Resize(rows, columns, b)(x) for b in (False, True)], ramp
    )
    assert nearest[0, 1, :, 0].tolist() == [0, 0, 12, 12, 24, 24, 36, 36, 48, 48]
    gain = 12 if dtype[0] == "i" else 1
    assert (bilinear[0, 0, :, 0] / gain).tolist() == [0, 3, 9, 15, 21, 27, 33, 39, 45, 48]


def test_scatter_updates_in_order_and_stays_inside():
    values, updates = np.zeros((1, 3, 2), "f4"), np.arange(1, 9, dtype="f4").reshape(1, 4, 2)
    indices = np.array([[0, 99, 0, -5]], "i4")
    operators = [tosa.Scatter(), tosa.Scatter("SUM")]
    last, total = run(lambda *xs: [op(*xs) for op in operators], values, indices, updates)
    assert last.tolist() == [[[7, 8], [0, 0], [3, 4]]]
    assert total.tolist() == [[[13, 16], [0, 0], [3, 4]]]


def test_dynamic_slice_moves_its_start_to_fit():
    x = noise("i1", 4, 5, 6)
    found = run(tosa.DynamicSlice((2, 3, 4)).apply, x, np.array([1, 9, -1], "i4"))
    assert_same_bits(found, [x[1:3, 2:5, :4]])


def test_cumulative_sums_of_halves_are_kept_in_float32():
    x = np.ones((3000, 2), "f2")
    down, across = run(lambda x: [tosa.CumSum(0)(x), tosa.CumSum(1)(x)], x)
    assert down[-1].tolist() == [3000, 3000] and across[-1].tolist() == [1, 2]


@pytest.mark.parametrize(("kind", "sign"), [("MAX", -1), ("MIN", 1)])
def test_a_long_reduction_picks_the_same_zero_everywhere(kind, sign):
    x = sign * np.random.default_rng(0).choice(np.float32([0.0, -0.0, 1, 2]), (203, 40))
    (found,) = run(lambda x: [tosa.Reduce(kind, 0)(x)], x)
    assert not found.any() and 0 < np.signbit(found).sum() < found.size


@pytest.mark.parametrize("k", [1, 4, 7])
def test_top_k_is_stable_and_puts_nan_above_numbers(k):
    x = np.array([[2, 0.0, np.nan, 2, -0.0, 9, np.nan]] * 2, "f4").T
    found = run(lambda x: [*tosa.TopK(k, 0).apply(x), *tosa.TopK(k, 0, False).apply(x)], x)
    assert found[1][:, 1].tolist() == [2, 6, 5, 0, 3, 1, 4][:k]
    assert found[3][:, 0].tolist() == [1, 4, 0, 3, 5, 2, 6][:k]


@pytest.mark.parametrize("shape", [(2, 4, 16), (3, 1, 1)])
def test_fourier_transforms_agree_with_numpy(shape):
    real, imaginary = noise("f4", 2, *shape)
    found = run(lambda a, b: [*tosa.Fft(True).apply(a, b), *tosa.real_fft(a)], real, imaginary)
    spectra = np.fft.ifft2(real + 1j * imaginary, norm="forward"), np.fft.rfft2(real)
    assert_floats_agree(found, [part for z in spectra for part in (z.real, z.imag)], 1e-6)


def test_edge_cases_have_one_result_everywhere():
    flags, image = np.array([[[0], [1], [1]]], bool), noise("i1", 1, 1, 1, 2)
    weights, bias = constant(np.ones((1, 2, 2, 2), "i1")), constant(np.zeros(1, "i4"))

    def results(flags, image, real, bright):
        return {
            "first true": tosa.ArgMax(1)(flags),
            "sum of bools": tosa.Scatter("SUM")(flags, constant([[0, 1, 1]], DType.INT32), flags),
            "bounds beyond the type": tosa.Clamp(-300, 300)(image),
            "infinite lower bound": tosa.Clamp(np.inf, np.inf)(real),
            "stride beyond the result": tosa.TransposeConv((2**29, 2**29))(image, weights, bias),
            "sum that wraps": tosa.AvgPool((257, 257))(bright),
        }.values()

    bright = np.full((1, 257, 257, 1), 2**15 - 1, "i2")
    found = run(results, flags, image, noise("f4", 1), bright)
    expected = [[1], [False, True, True], image.ravel().tolist(), [np.inf], [image.sum()] * 4]
    assert [y.ravel().tolist() for y in found[:-1]] == expected


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (tosa.MaxPool((2, 2), tosa.Window(padding=((1, 1),) * 2)), [(1, 0, 2, 1)], "not be empty"),
        (tosa.Conv(), [(1, 3, 3, 0), (2, 1, 1, 0), (2,)], "without channels"),
        (tosa.Conv(), [(1, 3, 3, 1), (2, 0, 1, 1), (2,)], "not be empty"),
        (tosa.Conv(groups=-1), [(1, 3, 3, 1), (2, 1, 1, 1), (2,)], "-1 group"),
        (
            tosa.Conv(tosa.Window((2**30, 1), padding=((2**30, 2**30), (0, 0)))),
            [(1, 1, 1, 1), (1, 1, 1, 1), (1,)],
            "padding to",
        ),
        (
            tosa.TransposeConv((2**30, 1), ((-(2**30), -(2**30)), (0, 0))),
            [(1, 3, 1, 1), (1, 1, 1, 1), (1,)],
            "beyond 31 bits",
        ),
    ],
)
def test_what_no_back_end_could_index_is_refused(op, shapes, message):
    with pytest.raises(SamebitsError, match=message):
        graph_of(op, [np.zeros(shape, "f4") for shape in shapes])
