"""Sizes that stay free in what `convert` and `quantize` write, and that `inspect` shows."""

import itertools

import numpy as np
import onnx
import pytest

from samebits import InputError, Session, convert, quantize
from samebits.formats.tflite.writer import sizes as tflite_sizes
from samebits.loader import Source
from samebits.runners import RUNNERS, Job, execute
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.runners.runtime import Feedback
from samebits.tools.convert.report import TensorDifference
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.inspect.output_sizes import output_sizes
from tests.support.onnx_models import onnx_model
from tests.support.random_sized import RandomSized
from tests.support.stateful_models import last_input, running_total, sequence, summing_rnn
from tests.support.tflite_models import tflite_model


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


IMAGE = onnx_model(
    """(float[n,3,h,w] x) => (float[n,?,4] y) {
    c = Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(x, filters)
    r = Relu(c)
    t = Transpose<perm = [0,2,3,1]>(r)
    rows = Reshape(t, shape)
    y = MatMul(rows, weights) }""",
    filters=floats(8, 3, 3, 3),
    weights=floats(8, 4),
    shape=np.int64([0, -1, 8]),
)


def free_axes(path):
    return {axis for axes in Source(path).model.resizable.values() for axis in axes}


def assert_as_the_source(path, source, *shapes):
    file, home = LiteRt(path.read_bytes()), OnnxRuntime(source)
    for feed in ({"x": floats(*shape)} for shape in shapes):
        for found, expected in zip(file.run(feed), home.run(feed), strict=True):
            assert TensorDifference.of("y", "litert", found, expected).agrees


def test_convert_keeps_the_batch_and_the_image_size(tmp_path):
    report = convert(IMAGE, path := tmp_path / "a.tflite", inputs={"x": floats(1, 3, 8, 6)})
    assert report.inputs[0].shape == Source(path).model.inputs[0].shape == (1, 3, 8, 6)
    assert report.outputs[0].shape == Source(path).model.outputs[0].shape == (1, 12, 4)
    assert free_axes(path) == {0, 2, 3}
    assert_as_the_source(path, IMAGE, (5, 3, 17, 4), (1, 3, 1, 1), (2, 3, 2, 31))


@pytest.mark.parametrize("option", [{"shapes": {"x": [2, 3, 8, 6]}}, {"target": "micro"}])
def test_sizes_can_be_fixed(tmp_path, option):
    convert(IMAGE, path := tmp_path / "a.tflite", inputs={"x": floats(2, 3, 8, 6)}, **option)
    assert free_axes(path) == set()


def branching(test):
    """`test` computes `taken` from the sizes `n`, `h` and `w`."""
    return onnx_model(
        """(float[n,h,w] x) => (float[n,h,?] y) {
        n = Shape<end = 1>(x)
        h = Shape<start = 1, end = 2>(x)
        w = Shape<start = 2>(x)
        %s
        z = If<then_branch = a () => (float[n,h,w] p) { p = Neg(x) },
               else_branch = b () => (float[n,h,w] q) { q = Relu(x) }>(taken)
        rows = Unsqueeze(z, one)
        image = Conv(rows, filters)
        y = Squeeze(image, one) }""".replace("%s", test),
        one=np.int64([1]),
        limit=np.int64([100]),
        filters=floats(1, 1, 1, 1),
    )


BOTH_LARGE = "least = Min(h, w) taken = Greater(least, limit)"


@pytest.mark.parametrize(
    ("test", "taken", "refused"),
    [
        (BOTH_LARGE, (2, 300, 100), (1, 101, 101)),  # no change of one size shows the branch
        ("taken = Equal(h, w)", (2, 3, 70), (1, 70, 70)),
        ("taken = Less(h, one)", (1, 1, 1), (1, 0, 3)),
    ],
)
def test_a_file_stops_where_the_source_would_take_another_branch(tmp_path, test, taken, refused):
    model = branching(test)
    if 0 in refused:  # an empty result needs no check
        model = onnx.load_from_string(model)
        model.graph.node.append(onnx.helper.make_node("ReduceSum", ["z"], ["total"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info("total", 1, [1, 1, 1]))
        model = model.SerializeToString()
    report = convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(1, 8, 6)})
    assert "A run fails unless" in report.notices[0] and free_axes(path) == {0, 1, 2}
    assert_as_the_source(path, model, taken)
    for kernels in "xnnpack", "reference":
        with pytest.raises(RuntimeError):
            LiteRt(path.read_bytes(), kernels=kernels).run({"x": floats(*refused)})
    with pytest.raises(InputError):
        Session(path, backend="reference").run({"x": floats(*refused)})


def test_so_does_a_quantised_onnx_file(tmp_path):
    quantize(branching(BOTH_LARGE), path := tmp_path / "a.onnx", {"x": floats(4, 8, 6)})
    file = OnnxRuntime(path.read_bytes())
    assert file.run({"x": floats(2, 300, 100)})[0].shape == (2, 300, 100)
    with pytest.raises(Exception, match=r"the sizes fit and 100 >= min\("):
        file.run({"x": floats(1, 101, 101)})
    with pytest.raises(InputError):
        Session(path, backend="reference").run({"x": floats(1, 101, 101)})


def test_a_batch_of_one_with_its_own_branch_is_fixed(tmp_path):
    model = branching("taken = Equal(n, one)")
    report = convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(1, 8, 6)})
    assert "'n' is now 1" in report.notices[0] and free_axes(path) == {1, 2}
    assert_as_the_source(path, model, (1, 3, 9))


def test_sizes_that_were_taken_as_equal_are_checked(tmp_path):
    model = onnx_model(
        """(float[n,2,h,w] x, float[m,2,h,w] z) => (float[?,2,h,w] y) {
        s = Add(z, x)
        y = Conv(s, k) }""",
        k=floats(2, 2, 1, 1),
    )
    inputs = dict.fromkeys("xz", floats(1, 2, 4, 5))
    report = convert(model, path := tmp_path / "a.tflite", inputs=inputs, io_layout="nhwc")
    assert "m == n" in report.notices[0]
    file = LiteRt(path.read_bytes())
    assert file.run(dict.fromkeys("xz", floats(3, 7, 9, 2)))[0].shape == (3, 7, 9, 2)
    with pytest.raises(RuntimeError):
        file.run({"x": floats(1, 7, 9, 2), "z": floats(3, 7, 9, 2)})


def test_a_free_batch_alone_adds_no_operator(tmp_path):
    model = onnx_model(
        "(float[n,3,4,4] x) => (float[n,?] y) { c = Conv(x, k) y = Flatten(c) }",
        k=floats(2, 3, 1, 1),
    )
    fixed = convert(model, tmp_path / "a.tflite", shapes={"x": [1, 3, 4, 4]})
    free = convert(model, path := tmp_path / "b.tflite")
    assert free.operators == fixed.operators
    assert_as_the_source(path, model, (5, 3, 4, 4))


def test_a_wrong_size_in_the_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(
        tflite_sizes.TfliteSizes, "size_of", lambda self, x, axis: self.number((1, 3, 8, 6)[axis])
    )
    report = convert(IMAGE, path := tmp_path / "a.tflite", inputs={"x": floats(1, 3, 8, 6)})
    assert "'h' is now 8 (axis 2 of 'x') and 'w' is now 6" in report.notices[0]
    assert "since with other values" in report.notices[0]
    assert free_axes(path) == {0}


def test_a_fault_of_ours_is_not_taken_for_a_size_that_cannot_stay_free(tmp_path, monkeypatch):
    monkeypatch.setattr(tflite_sizes.TfliteSizes, "size_of", None)
    with pytest.raises(TypeError):
        convert(IMAGE, tmp_path / "a.tflite", inputs={"x": floats(1, 3, 8, 6)})


def test_a_format_with_static_shapes_says_what_it_fixed(tmp_path):
    report = convert(running_total(), tmp_path / "a.tosa")
    assert "'x.shape[0]' is now 2, since TOSA has static shapes" in report.notices[0]


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_sizes_stay_free_beside_state(suffix, tmp_path):
    convert(running_total(), path := tmp_path / f"a{suffix}")
    feedback = [Feedback("total", 1, "total.next", 1, np.int32([0]))] if suffix == ".onnx" else []
    runner = RUNNERS["onnxruntime" if feedback else "litert"]
    runs = [{"x": np.int32(x)} for x in ([1, 2, 3], [10], [0, 1, 2, 3, 4])]
    results = execute(runner, Job(path.read_bytes(), feedback=feedback), runs)
    assert [x.outputs[0].tolist() for x in results] == [[1, 2, 3], [16], [16, 17, 18, 19, 20]]


def test_sizes_stay_free_beside_state_that_litert_resets_on_a_resize(tmp_path):
    model = tflite_model(summing_rnn(sequence("x"), sequence("y")))
    assert "stay free: 'x.shape[1]'" in convert(model, tmp_path / "a.onnx").notices[0]


def test_a_size_that_can_have_only_one_value_is_fixed(tmp_path):
    model = onnx_model(
        "(float[n, h, h] x) => (float[?, ?] y) { rows = Flatten(x)  y = Add(rows, bias) }",
        bias=floats(16),
    )
    report = convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(2, 4, 4)})
    fixed, free = report.notices[:2]
    assert "'h' is now 4" in fixed and "stay free: 'n' (axis 0 of 'x')." in free
    assert free_axes(path) == {0}


@pytest.mark.slow
def test_sizes_that_can_change_only_together_stay_free(tmp_path):
    model = onnx_model(
        "(float[1, h, w] x) => (float[?, ?] y) { rows = Flatten(x)  y = Add(rows, bias) }",
        bias=floats(16),
    )
    report = convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(1, 4, 4)})
    assert "stay free: 'h' (axis 1 of 'x'), 'w'" in report.notices[0]
    assert_as_the_source(path, model, (1, 2, 8))


def test_a_size_that_the_state_has_is_fixed(tmp_path):
    report = convert(last_input(), path := tmp_path / "a.tflite")
    assert "'x.shape[0]' is now 2" in report.notices[0] and free_axes(path) == set()


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_sizes_stay_free_where_only_samebits_can_run_the_source(suffix, tmp_path):
    model = onnx_model(
        """(float[n,3] x) => (float[n,3] y) {
        b = Cast<to = 16>(x) s = Add(b, b) y = Cast<to = 1>(s) }"""
    )
    report = convert(model, tmp_path / f"a{suffix}")
    assert "reference back end" in report.verification.method
    assert "stay free: 'n'" in report.notices[0]


# Every fourth model is quantised, and runtimes round those differently.
@pytest.mark.slow
@pytest.mark.parametrize("seed", [n for n in range(1, 30) if n % 4 != 3])
def test_generated_models_are_right_or_stop_at_sizes_that_were_not_verified(tmp_path, seed):
    model = RandomSized(seed, steps=2)
    nominal = 1, model.channels, 40, 36
    report = convert(model.content, path := tmp_path / "a.tflite", inputs={"x": floats(*nominal)})
    source = Session(model.content, backend="reference")
    for n, h, w in (4, 53, 47), (1, 41, 36), *itertools.product((2,), (1, 3, 36), (1, 2, 7, 41)):
        sizes = enumerate(zip((n, model.channels, h, w), nominal))
        feed = {"x": floats(*(new if at in free_axes(path) else old for at, (new, old) in sizes))}
        try:
            outputs = LiteRt(path.read_bytes()).run(feed)
        except RuntimeError:
            assert "A run fails unless" in str(report.notices)
            continue
        for found, expected in zip(outputs, source.run(feed).values(), strict=True):
            assert TensorDifference.of("y", "litert", found, expected).agrees


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("tflite", marks=pytest.mark.slow)])
def test_quantize_keeps_sizes_free(tmp_path, suffix):
    report = quantize(IMAGE, path := tmp_path / f"a.{suffix}", {"x": floats(8, 3, 8, 6)})
    if suffix == "onnx":
        onnx.checker.check_model(path, full_check=True)
        assert Source(path).model.inputs[0].shape == ("n", 3, "h", "w")
    file = Source(path)
    runner = RUNNERS["onnxruntime-plain" if suffix == "onnx" else "litert"].load(Job.of(file))
    feed = {"x": floats(5, 3, 11, 4).clip(-2, 2)}  # within the range that was calibrated
    noise = Deviation.of(*runner.run(feed), *OnnxRuntime(IMAGE).run(feed))
    assert noise.sqnr > report.errors[0].sqnr - 6  # at most twice the noise


def test_positions_that_are_looked_up_stay_free_and_checked(tmp_path):
    model = onnx_model(
        """(float[n,length,4] x) => (float[n,length,4] y) {
        s = Shape<start = 1, end = 2>(x)
        count = Squeeze(s)
        positions = Range(zero, count, one)
        rows = Gather(table, positions)
        y = Add(x, rows) }""",
        zero=np.int64(0),
        one=np.int64(1),
        table=floats(100, 4),
    )
    convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(1, 6, 4)})
    assert_as_the_source(path, model, (3, 100, 4), (1, 1, 4))
    with pytest.raises(RuntimeError):
        LiteRt(path.read_bytes()).run({"x": floats(1, 101, 4)})


def test_quantised_positions_stay_free(tmp_path):
    model = onnx_model(
        """(float[n,length,4] x) => (float[n,length,4] y) {
        count = Shape<start = 1, end = 2>(x)
        stored = Slice(table, start, count)
        rows = DequantizeLinear(stored, scale, zero)
        y = Add(x, rows) }""",
        start=np.int64([0]),
        table=np.arange(200, dtype="u1").reshape(50, 4),
        scale=np.float32(0.1),
        zero=np.uint8(90),
    )
    convert(model, path := tmp_path / "a.tflite", inputs={"x": floats(1, 6, 4)})
    assert_as_the_source(path, model, (3, 50, 4))


def test_inspect_gives_expressions_and_their_conditions():
    image, other = Source(IMAGE).model, Source(branching(BOTH_LARGE)).model
    sizes = output_sizes(image, image.inputs, {}, {})
    assert sizes.conditions == []
    for n, h, w in (1, 1, 1), (2, 7, 10):
        (y,) = OnnxRuntime(IMAGE).run({"x": floats(n, 3, h, w)})
        assert (
            tuple(eval(str(size), {"n": n, "h": h, "w": w}) for size in sizes.shapes["y"])
            == y.shape
        )
    assert output_sizes(other, other.inputs, {}, {}).conditions == ["100 >= min(w, h)"]


def test_inspect_follows_a_cache_and_padding_to_a_multiple():
    graph = """(float[n,total] mask, float[n,past] cache, float[n,new] x) => (y, padded) {
        joined = Concat<axis=1>(cache, x)  y = Add(joined, mask)
        length = Shape<start=1>(x)  over = Mod(length, eight)  short = Sub(eight, over)
        extra = Mod(short, eight)  pads = Concat<axis=0>(none, extra)  padded = Pad(x, pads)
    }"""
    model = Source(onnx_model(graph, eight=[8], none=[0, 0, 0])).model
    sizes = output_sizes(model, model.inputs, {}, {})
    for new, padded in (1, 8), (8, 8), (19, 24):
        names = {"n": 2, "past": 5, "new": new, "total": 5 + new}
        assert all(eval(condition, names) for condition in sizes.conditions)
        found = [[eval(size, names) for size in shape] for shape in sizes.shapes.values()]
        assert found == [[2, 5 + new], [2, padded]]
