"""The forms that keep a file inside a delegate. `convert` compares each with ONNX Runtime."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from samebits import convert
from tests.support.onnx_models import onnx_model

GENERATOR = np.random.default_rng(0)


def weights(*shape):
    return GENERATOR.standard_normal(shape, np.float32) / 2


@pytest.fixture
def written(tmp_path):
    def operators(model, inputs=None):
        report = convert(model, tmp_path / "out.tflite", inputs=inputs, io_layout="nhwc")
        assert not any("is now" in notice for notice in report.notices)
        return report.operators

    return operators


def shuffling(blocks, end, batch=1, channels=8):
    """As in ShuffleNet, half of the channels go through a convolution, and all are mixed."""
    half, lines, given = channels // 2, ["t0 = Conv(x, w)"], {"w": weights(channels, 3, 1, 1)}
    for n in range(blocks):
        given |= {f"w{n}": weights(half, half, 1, 1), f"bias{n}": weights(half)}
        lines.append(f"""a{n}, b{n} = Split<axis = 1, num_outputs = 2>(t{n})
            c{n} = Conv(b{n}, w{n}, bias{n}) d{n} = Concat<axis = 1>(a{n}, c{n})
            e{n} = Reshape(d{n}, groups) f{n} = Transpose<perm = [0, 2, 1, 3, 4]>(e{n})
            t{n + 1} = Reshape(f{n}, whole)""")
    return onnx_model(
        f"(float[{batch}, 3, 4, 5] x) => (y) {{ {' '.join(lines)} t = Identity(t{blocks}) {end} }}",
        groups=np.int64([-1, 2, half, 4, 5]),
        whole=np.int64([-1, channels, 4, 5]),
        dense=weights(6, channels, 1, 1),
        grouped=weights(6, half, 1, 1),
        each=weights(channels, 1, 3, 3),
        **given,
    )


ENDS = {
    "y = Conv(t, dense)": True,
    "u = Conv<group = 8>(t, each) v = MaxPool<kernel_shape = [2, 2]>(u) y = Conv(v, dense)": True,
    "y = Conv<group = 2>(t, grouped)": False,
    "y = Relu(t)": False,
    "u = Conv(t, dense) v = ReduceMean(c1) y = Add(u, v)": True,
}


@pytest.mark.parametrize("end", ENDS)
def test_a_shuffle_goes_into_the_weights_if_every_reader_has_some(end, written):
    assert ("TRANSPOSE" not in written(shuffling(3, end))) == ENDS[end]


def test_so_it_does_with_a_free_batch(written):
    assert "TRANSPOSE" not in written(shuffling(2, "y = Conv(t, dense)", "N"))


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 5, 12])
@pytest.mark.parametrize("channels", [2, 6, 58])
def test_shuffles_of_any_width_and_depth(blocks, channels, written):
    written(shuffling(blocks, "y = Conv(t, dense)", 2, channels))


NUMBERS = {"one": 1, "half": 0.5, "three": 3, "six": 6, "zero": 0, "root": 2**0.5, "near": 1.42}
NUMBERS |= {"cubic": 0.044715, "gain": 0.7978845608}
GATE = "e = Erf(d) g = Add(e, one)"


@pytest.mark.parametrize(
    ("formula", "kernel"),
    [
        (f"d = Div(x, root) {GATE} m = Mul(x, g) y = Mul(m, half)", "GELU"),
        (f"d = Div(x, near) {GATE} m = Mul(x, g) y = Mul(m, half)", None),
        (
            """p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) z = Mul(s, gain) t = Tanh(z)
            g = Add(t, one) h = Mul(x, half) y = Mul(h, g)""",
            "GELU",
        ),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "HARD_SWISH"),
    ],
    ids=["gelu", "nearly-gelu", "gelu-tanh", "hard-swish"],
)
def test_a_spelled_out_activation_is_one_kernel(formula, kernel, written):
    numbers = {name: np.float32(x) for name, x in NUMBERS.items()}
    operators = written(onnx_model(f"(float[4, 50] x) => (y) {{ {formula} }}", **numbers))
    assert operators == {kernel: 1} if kernel else "GELU" not in operators


@pytest.mark.parametrize("epsilon", [0, 1e-12])
def test_only_a_normalisation_multiplies_by_its_root(epsilon, written):
    model = onnx_model(
        "(float[3, 3] x, float[3, 1] v) => (y) { s = Add(v, e) r = Sqrt(s) y = Div(x, r) }",
        e=np.float32(epsilon),
    )
    inputs = {"x": np.float32([[0, 1, -2]] * 3), "v": np.float32([[0], [-1], [4]])}
    assert ("RSQRT" in written(model, inputs)) == bool(epsilon)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    "masking", ["m = Where(seen, zero, fill) t = Add(s, m)", "t = Where(seen, s, fill)"]
)
def test_attention_selects_only_in_its_mask(masking, fill, written, tmp_path):
    model = onnx_model(
        f"""(float[2, 3, 4] q, float[2, 4, 3] k, bool[1, 3, 3] seen) => (y) {{
            s = MatMul(q, k) {masking} p = Softmax(t) n = IsNaN(p) y = Where(n, zero, p) }}""",
        zero=np.float32(0),
        fill=np.float32(fill),
    )
    seen = np.tri(3, k=-1, dtype=bool)[None]  # the first row sees nothing
    written(model, {"q": weights(2, 3, 4), "k": weights(2, 4, 3), "seen": seen})
    tensors = Interpreter(str(tmp_path / "out.tflite")).get_tensor_details()
    assert all(x["shape"][0] == 1 for x in tensors if x["dtype"] == np.bool_)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("{cosines} y = Where(seen, s, fill)", [[1, -1e4], [-1e4, -1e4]]),
        ("{cosines} p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)", [[0, 0], [0, 0]]),
        (
            "a = Sub(x, one) b = Add(a, one) r = Sqrt(b) y = Div(one, r)",
            [[1, np.inf], [np.inf] * 2],
        ),
        (
            "c = Greater(x, zero) m = Where(c, fill, zero) y = Div(fill, m)",
            [[1, -np.inf], [-np.inf] * 2],
        ),
    ],
    ids=["mask", "guard", "root", "sign-of-zero"],
)
def test_zeros_that_random_samples_lack(formula, expected, tmp_path):
    cosines = "r = ReduceL2(x, last) u = Div(x, r) t = Transpose(u) s = MatMul(u, t)"
    model = onnx_model(
        f"(float[2, 2] x) => (y) {{ {formula.format(cosines=cosines)} }}",
        seen=np.array([[True, False], [False, False]]),
        last=np.int64([1]),
        **{name: np.float32(x) for name, x in {"fill": -1e4, "zero": 0, "one": 1}.items()},
    )
    convert(model, tmp_path / "out.tflite")
    run = Interpreter(str(tmp_path / "out.tflite")).get_signature_runner()
    # LiteRT rounds to float32 at every operator.
    np.testing.assert_allclose(run(x=np.float32([[1, 0], [0, 0]]))["y"], expected, rtol=1e-6)


def test_an_embedding_is_checked_by_its_own_lookup(written, tmp_path):
    model = onnx_model("(int64[2] at) => (y) { y = Gather(table, at) }", table=weights(5, 3))
    assert written(model, {"at": np.int64([-5, 4])}).keys().isdisjoint(["GATHER", "REDUCE_ALL"])
    run = Interpreter(str(tmp_path / "out.tflite")).get_signature_runner()
    for index in (5, -6, 1 << 32):
        with pytest.raises(RuntimeError):
            run(at=np.int64([0, index]))


@pytest.mark.parametrize(("least", "is_hybrid"), [(-127, True), (-128, False)])
def test_a_dynamically_quantised_product_runs_in_int8(least, is_hybrid, written):
    matrix = GENERATOR.integers(-127, 128, (70, 9), np.int8)
    matrix[0, 0] = least
    model = onnx_model(
        """(float[1, L, 70] x) => (y) {
            q, scale, zero = DynamicQuantizeLinear(x) t = MatMulInteger(q, w, zero)
            f = Cast<to = 1>(t) y = Mul(f, scale) }""",
        w=matrix,
    )
    assert ("FULLY_CONNECTED" in written(model, {"x": weights(1, 6, 70)})) == is_hybrid


@pytest.mark.parametrize(("steps", "is_unrolled"), [(6, True), (300, False)])
def test_a_small_recurrent_layer_is_unrolled(steps, is_unrolled, written):
    model = onnx_model(
        f"(float[{steps}, 1, 3] x) => (y, h) {{ y, h = GRU<hidden_size = 4>(x, w, r) }}",
        w=weights(1, 12, 3),
        r=weights(1, 12, 4),
    )
    assert ("WHILE" not in written(model)) == is_unrolled


def test_statistics_of_groups_leave_the_large_tensor_in_its_shape(written, tmp_path):
    model = onnx_model(
        """(float[2, 8, 8, 6] x) => (y) {
            g = Reshape(x, groups) m = ReduceMean(g, axes) d = Sub(g, m) y = Reshape(d, whole) }""",
        groups=np.int64([2, 8, 8, 2, 3]),
        axes=np.int64([1, 2, 4]),
        whole=np.int64([2, 8, 8, 6]),
    )
    written(model)
    tensors = Interpreter(str(tmp_path / "out.tflite")).get_tensor_details()
    assert [x["name"] for x in tensors if x["shape"].prod() == 768] == ["x", "y"]
