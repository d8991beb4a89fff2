"""Samples whose sizes differ, for a model with free ones."""

import numpy as np
import pytest
from PIL import Image

from samebits import convert, diff, evaluate, quantize
from samebits.errors import SamebitsError, SamebitsWarning
from samebits.loader import Source
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import normal

slow = pytest.mark.slow
GOOD = 28  # as in test_quantize.py
ATTENTION = onnx_model(
    """(float[B, T, 8] x) => (float[B, T, 8] y) {
        q = MatMul(x, wq)  k = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(q, k)
        weights = Softmax(scores)  mixed = MatMul(weights, x)  y = MatMul(mixed, wo) }""",
    wq=normal(8, 8, spread=0.02),
    wo=normal(8, 8, seed=1),
)
FILTER = onnx_model(
    """(float[N, 3, H, W] x) => (float[N, 4, ?, ?] y) {
        a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w1)
        b = Relu(a)  y = Conv(b, w2) }""",
    w1=normal(8, 3, 3, 3),
    w2=normal(4, 8, 1, 1),
)

POOLED = onnx_model(
    """(float[N, 3, H, W] x) => (float[N, 32, 1, 1] y) {
        a = Conv(x, w1)  b = Relu(a)  c = Conv(b, w2)  y = GlobalMaxPool(c) }""",
    w1=normal(32, 3, 1, 1),
    w2=normal(32, 32, 1, 1),
)
EVEN_SIZES = onnx_model(
    """(float[N, 3, H, W] x) => (float[N, 4, H, W] y) {
        a = Conv(x, w1)  b = Conv<strides = [2, 2]>(a, w2)
        c = ConvTranspose<strides = [2, 2]>(b, w2)  y = Add(a, c) }""",
    w1=normal(4, 3, 1, 1),
    w2=normal(4, 4, 2, 2),
)


def folder_of(folder, arrays):
    (folder := folder / "data").mkdir()
    for at, x in enumerate(arrays):
        np.save(folder / f"{at}.npy", x)
    return folder


def images(folder, *sizes):
    (folder := folder / "data").mkdir()
    for at, size in enumerate(sizes):
        pixels = np.random.default_rng(at).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{at}.png")
    return folder


def sequences(folder):
    """Only those that are longer than the first have large values."""
    lengths = 5, 9, 3, 12, 7, 5, 8, 20
    return folder_of(folder, (normal(n, 8, seed=n, spread=1 + 2 * (n > 5)) for n in lengths))


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("tflite", marks=slow)])
def test_every_length_calibrates_and_the_file_takes_them_all(tmp_path, suffix):
    data = sequences(tmp_path)
    report = quantize(ATTENTION, tmp_path / f"q.{suffix}", data, activations="int8")
    assert (report.samples, report.judged, report.unreadable) == (8, 2, ())
    assert "stay free" in report.notices[0] and "'T'" in report.notices[0]
    compared = evaluate([ATTENTION, report.path], data)
    assert compared.samples == 8 and compared.results[1].agreement.sqnr["y"] > 22


@slow
def test_the_sensitive_layers_are_found_at_any_length_and_on_any_worker(tmp_path):
    data = sequences(tmp_path)
    alone, shared = (
        quantize(ATTENTION, tmp_path / f"{jobs}.onnx", data, min_sqnr=34, jobs=jobs)
        for jobs in (1, 2)
    )
    assert alone.integer_sqnr < 34 < alone.errors[0].sqnr
    assert alone.path.read_bytes() == shared.path.read_bytes()


@slow
def test_images_keep_their_own_sizes_if_the_file_can_take_them(tmp_path):
    data = images(tmp_path, (8, 10), (9, 7), (16, 12), (6, 6))
    report = quantize(FILTER, tmp_path / "q.tflite", data)
    assert report.samples == 4 and report.errors[0].sqnr > GOOD
    measured = evaluate([FILTER, report.path], data).results[1].agreement.sqnr["y"]
    assert measured == pytest.approx(report.errors[0].sqnr, abs=0.01)
    fixed = quantize(FILTER, tmp_path / "q.tosa", data)
    assert fixed.samples == 4 and Source(fixed.path).model.inputs[0].shape == (1, 3, 8, 10)
    assert "TOSA has static shapes" in fixed.notices[0]


@slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_images_are_resized_if_the_model_takes_only_some_sizes(tmp_path, jobs):
    data = images(tmp_path, (8, 10), (9, 7), (16, 12), (7, 6))
    report = quantize(EVEN_SIZES, tmp_path / "q.onnx", data, jobs=jobs)
    assert (report.samples, report.unreadable) == (4, ())
    assert "stay free: 'N'" in report.notices[0] and "'W'" in report.notices[0]
    assert "Images were resized" in report.notices[-1]


def test_an_image_of_a_size_that_the_model_does_not_take_asks_for_a_shape(tmp_path):
    data = images(tmp_path, (9, 7), (8, 10))
    (path := tmp_path / "a.onnx").write_bytes(EVEN_SIZES)
    for attempt in (
        lambda: evaluate(EVEN_SIZES, data),
        lambda: diff(path, "@onnxruntime-plain", data=data),
        lambda: quantize(EVEN_SIZES, tmp_path / "q.onnx", data),
    ):
        with pytest.raises(SamebitsError, match="resize the images to one with --shape") as caught:
            attempt()
        assert "another runner" not in str(caught.value)
    assert evaluate(EVEN_SIZES, data, shapes={"x": (1, 3, 8, 8)}).samples == 2


@slow
def test_models_that_are_compared_get_the_same_pixels(tmp_path):
    data, fixed = images(tmp_path, (8, 10), (19, 7), (16, 32)), tmp_path / "fixed.tflite"
    convert(POOLED, fixed, shapes={"x": (1, 3, 5, 6)}, io_layout="nhwc")
    (source := tmp_path / "free.onnx").write_bytes(POOLED)
    # Other pixels give under 25 dB. Float rounding and int8 weights leave far more.
    assert evaluate([source, fixed], data).results[1].agreement.sqnr["y"] > 100
    assert diff(source, fixed, data=data).verdict in ("identical", "rounding")
    assert quantize(source, tmp_path / "q.tflite", data, weights="int8").errors[0].sqnr > 35


@slow
def test_a_tflite_size_of_one_that_may_vary_is_not_an_images_size(tmp_path):
    data, source = images(tmp_path, (8, 10), (9, 7)), tmp_path / "free.tflite"
    model = onnx_model("(float[1, 3, H, W] x) => (y) { y = Conv(x, w) }", w=normal(8, 3, 1, 1))
    convert(model, source, inputs={"x": normal(1, 3, 1, 1)}, io_layout="nhwc")
    assert Source(source).model.inputs[0].shape == (1, 1, 1, 3)
    assert quantize(source, tmp_path / "q.tflite", data).inputs[0].shape == (1, 8, 10, 3)


def test_a_photograph_at_its_own_size_gets_a_warning_first(tmp_path):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (2000, 1500), "red").save(data / "photo.jpg")
    source = onnx_model("(float[1, 3, H, W] x) => (y) { y = GlobalMaxPool(x) }")
    with pytest.warns(SamebitsWarning, match="2000x1500 pixels.*--shape"):
        evaluate(source, data)


@slow
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsampling_in_int8_leaves_the_image_size_free(tmp_path, mode):
    source = onnx_model(
        f"""(float[1, 3, H, W] x) => (float[1, 4, ?, ?] y) {{
            a = Conv(x, w1)  b = Resize<mode = "{mode}">(a, , scales)  y = Conv(b, w2) }}""",
        w1=normal(4, 3, 1, 1),
        w2=normal(4, 4, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    data = images(tmp_path, (8, 10), (9, 7), (16, 12))
    report = quantize(source, tmp_path / "q.tflite", data, activations="int8")
    assert len(report.notices) == 1 and "stay free: 'H'" in report.notices[0]
    assert report.samples == 3 and report.errors[0].sqnr > GOOD


@slow
def test_if_the_length_cannot_stay_free_the_other_samples_are_named(tmp_path):
    source = onnx_model(
        "(float[1, T, 8] x) => (y) { a = MatMul(x, w) y = CumProd(a, one) }",
        opset=26,
        w=normal(8, 8, spread=0.1),
        one=np.int64(1),
    )
    data = folder_of(tmp_path, (normal(n, 8) for n in (3, 9, 3)))
    report = quantize(source, tmp_path / "q.onnx", data)
    assert "'T' is now 3" in report.notices[0]
    assert [x.index for x in report.unreadable] == [1]


@slow
def test_a_constant_that_follows_the_length_does_not_fix_it(tmp_path):
    source = onnx_model(
        """(float[1, T, 8] x) => (float[1, T, 8] y) {
            size = Shape<start = 1, end = 2>(x)  count = Cast<to = 1>(size)
            waves = Slice(table, zero, size)  a = MatMul(x, w)  [rotary] b = Mul(a, waves)
            c = MatMul(b, w)  d = Abs(c)  [mean] y = Div(d, count) }""",
        table=np.cos(normal(50, 8) * 9),
        zero=np.int64([0]),
        w=normal(8, 8),
    )
    report = quantize(source, tmp_path / "q.onnx", sequences(tmp_path))
    assert report.samples == 8 and report.integer_share == 1 and report.errors[0].sqnr > 24
    assert [x.name for x in report.layers if x.reason] == ["rotary", "mean"]


def test_axes_of_one_name_may_be_unequal(tmp_path):
    source = onnx_model("(float[1, N, N, 8] x) => (y) { y = MatMul(x, w) }", w=normal(8, 8))
    report = quantize(source, tmp_path / "q.onnx", {"x": normal(4, 2, 3, 8)})
    assert report.samples == 4 and "its axes differ" in report.notices[0]


def test_weights_alone_need_no_sizes_and_are_named_after_their_layers(tmp_path):
    source = onnx_model(
        "(float[B, T, 32] x) => (float[B, T, 32] y) { hidden = MatMul(x, w) y = Tanh(hidden) }",
        w=normal(32, 32),
    )
    report = quantize(source, tmp_path / "q.tflite", weights="int8")
    assert [x.name for x in report.weights] == ["hidden"]
    assert set(Source(report.path).model.resizable["x"]) == {0, 1}
