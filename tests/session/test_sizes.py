"""One compilation for many sizes: what is compiled, shared, cached and refused."""

import logging
import shutil

import numpy as np
import pytest

from samebits import InputError, Session
from samebits.backends import cpu, native
from samebits.backends.toolchain import cache
from samebits.codegen.cpu.pointwise import PointwiseKernel
from samebits.codegen.cpu.winograd import WinogradKernel
from samebits.formats.model import Model
from samebits.ir.sizes import varies
from samebits.loader import Source
from samebits.session.specialization import Specialization
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((96, 80), np.float32)
# A table of 40 positions limits the length. Its slice, and the mask, are computed from sizes.
ENCODER = onnx_model(
    """(float[n,t,96] x) => (float[n,t,80] y) {
        length = Shape<start=1, end=2>(x)  positions = Slice(table, zero, length, zero)
        a = Add(x, positions)  h = MatMul(a, w)  k = Transpose<perm=[0,2,1]>(h)
        scores = MatMul(h, k)  masked = Trilu<upper=0>(scores)  y = MatMul(masked, h)
    }""",
    w=WEIGHTS,
    table=RANDOM.standard_normal((40, 96), np.float32),
    zero=[0],
)
# The number of rows is a setting, and only 1 takes the branch.
CHOICE = onnx_model(
    """(float[n,96] x, int64[1] rows) => (float[?,80] y) {
        some = Slice(x, zero, rows, zero)  h = MatMul(some, w)  is_one = Equal(rows, one)
        y = If(is_one) <then_branch = a () => (p) {p = Neg(h)},
                        else_branch = b () => (q) {q = Relu(h)}>
    }""",
    w=WEIGHTS,
    zero=[0],
    one=[1],
)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "samebits")
    return lambda: sum(record.msg.startswith("compiling") for record in caplog.records)


def check(session, model, **inputs):
    expected = Session(model, backend="reference").run(inputs)
    assert_same_bits(session.run(inputs).values(), expected.values())


def test_one_program_serves_every_batch_and_length(compilations, monkeypatch):
    monkeypatch.setattr(cpu, "THREADED_COST", 0)
    session = Session(ENCODER, threads=2)
    for batch, length in [(1, 5), (3, 40), (1, 2), (2, 17), (1, 5), (9, 33)]:
        check(session, ENCODER, x=floats(batch, length, 96))
    assert compilations() <= 1
    for batch, length in [(0, 3), (2, 0)]:
        assert session.run({"x": floats(batch, length, 96)})["y"].shape == (batch, length, 80)
    with pytest.raises(InputError, match=r"do not broadcast.*'x' \[1, 41, 96\]"):
        session.run({"x": floats(1, 41, 96)})
    check(session, ENCODER, x=floats(2, 17, 96))


def test_programs_share_their_weights_and_are_found_without_reading_the_model(
    compilations, caplog, monkeypatch, tmp_path
):
    def run_all(session):
        for length, rows in [(9, 4), (8, 7), (5, 1), (30, 23), (8, 1)]:
            x = np.ones((length, 96), "f4")
            assert session.run({"x": x, "rows": [rows]})["y"].shape == (rows, 80)
        return {id(executable._shared.memory) for executable in session.plan.cache.executables}

    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    assert len(run_all(Session(CHOICE))) == 1 and compilations() == 2
    assert "assumes rows[0] >= 2" in caplog.text
    (stored,) = cache.directory().glob("*/shared_weights")
    with monkeypatch.context() as patch:
        patch.delattr(Model, "read")
        assert len(run_all(Session(CHOICE))) == 1 and compilations() == 2

    shutil.rmtree(stored.parent)  # as the cache's sweep might
    monkeypatch.setattr("samebits.backends.weights._loaded", {})
    check(Session(CHOICE), CHOICE, x=floats(6, 96), rows=np.array([1]))


def test_a_constant_that_follows_from_a_size_is_merged_as_it_is_for_fixed_sizes():
    graph = """(float[n,96] x) => (float[n,80] y) {
        h = MatMul(x, w)  count = Size(x)  real = Cast<to=1>(count)  y = Mul(h, real)
    }"""
    session = Session(model := onnx_model(graph, w=WEIGHTS))
    for rows in (3, 7):
        check(session, model, x=floats(rows, 96))


def test_an_index_is_checked_against_the_size_of_the_call():
    session = Session(onnx_model("(float[n] x, int64[2] i) => (float[2] y) {y = Gather(x, i)}"))
    assert session.run({"x": np.arange(9, dtype="f4"), "i": [8, -9]})["y"].tolist() == [8, 0]
    with pytest.raises(InputError, match=r"got 8, but .* where x.shape\[0\] is 5"):
        session.run({"x": floats(5), "i": [0, 8]})


@pytest.mark.parametrize(
    ("graph", "shapes", "cause"),
    [
        ("(float[n] a, float[n] b) => (y) {y = Add(a, b)}", [(3,), (4,)], "do not broadcast"),
        (
            "(float[1,1,h,w] a) => (y) {y = MaxPool<kernel_shape=[3,3]>(a)}",
            [(1, 1, 2, 9)],
            "larger",
        ),
        ("(float[n,1] a, float[m] b) => (y) {y = Add(a, b)}", [(70000, 1), (70000,)], "the limit"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sizes_that_do_not_fit_are_named(graph, shapes, cause, backend):
    inputs = {name: floats(*shape) for name, shape in zip("ab", shapes)}
    with pytest.raises(InputError, match=cause) as caught:
        Session(onnx_model(graph), backend=backend).run(inputs)
    assert all(f"{name!r} {list(x.shape)}" in str(caught.value) for name, x in inputs.items())


@pytest.mark.parametrize("factor", [2**40, 2**62])
def test_arithmetic_on_sizes_may_near_the_end_of_int64_or_wrap(factor):
    graph = """(float[n] x) => (float[?] y) {
        n = Shape(x)  square = Mul(n, n)  cube = Mul(square, n)  large = Mul(cube, factor)
        count = Mod(large, seven)  y = Tile(x, count)
    }"""
    session = Session(model := onnx_model(graph, factor=[factor], seven=[7]))
    for length in (3, 300):
        check(session, model, x=floats(length))


def test_a_quantised_global_pool_takes_any_image(compilations):
    graph = """(int8[1,8,h,w] x) => (int8[1,8,1,1] y) {
        a = DequantizeLinear(x, coarse, zero)  b = GlobalAveragePool(a)
        y = QuantizeLinear(b, fine, zero)
    }"""
    model = onnx_model(graph, coarse=np.float32(0.1), fine=np.float32(0.03), zero=np.int8(3))
    session = Session(model)
    for size in [(5, 6), (2, 1), (31, 17), (3, 2)]:
        check(session, model, x=RANDOM.integers(-128, 128, (1, 8, *size), np.int8))
    assert compilations() <= 1


def test_attention_takes_a_length_and_a_batch_of_one_like_any_other(compilations):
    graph = """(float[n,t,96] x) => (float[n,t,80] y) {
        split = Reshape(x, heads)  q = Transpose<perm=[0,2,1,3]>(split)
        k = Transpose<perm=[0,2,3,1]>(split)  scores = MatMul(q, k)  mixed = MatMul(scores, q)
        back = Transpose<perm=[0,2,1,3]>(mixed)  joined = Reshape(back, rows)  y = MatMul(joined, w)
    }"""
    session = Session(model := onnx_model(graph, w=WEIGHTS, heads=[0, 0, 3, 32], rows=[0, 0, 96]))
    for batch, length in [(1, 1), (1, 7), (3, 1), (2, 20)]:
        check(session, model, x=floats(batch, length, 96))
    assert compilations() <= 1


@pytest.mark.parametrize(
    "nodes",
    [
        "y = RotaryEmbedding(x, cos, cos)",
        "none = Slice(x, end, end, last)  y = Concat<axis=3>(x, none)",
        "y = MeanVarianceNormalization<axes=[3]>(x)",
        "flat = Flatten<axis=3>(x)  y = EyeLike<k=-1>(flat)",
    ],
)
def test_operators_leave_the_length_free(nodes, compilations):
    graph = f"(float[2,3,t,8] x, float[2,t,4] cos) => (y) {{ {nodes} }}"
    session = Session(model := onnx_model(graph, opset=23, end=[8], last=[3]))
    for length in (11, 12, 20):
        check(session, model, x=floats(2, 3, length, 8), cos=floats(2, length, 4))
    assert compilations() <= 1


@pytest.mark.parametrize(
    "nodes",
    [
        "over = Mod(t, six)  short = Sub(six, over)  extra = Mod(short, six)",
        """real = Cast<to=1>(t)  part = Div(real, real_six)  count = Ceil(part)
           length = Mul(count, real_six)  whole = Cast<to=7>(length)  extra = Sub(whole, t)""",
    ],
)
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_padding_to_a_multiple_leaves_the_length_free(nodes, mode, compilations):
    graph = f"""(float[2,t] x) => (y) {{
        t = Shape<start=1>(x)  {nodes}  pads = Concat<axis=0>(none, extra)
        y = Pad<mode="{mode}">(x, pads)
    }}"""
    model = onnx_model(graph, six=[6], real_six=np.float32(6), none=[0, 0, 0])
    session = Session(model)
    for length in (13, 11, 20, 97):
        x = floats(2, length)
        expected = np.pad(x, [(0, 0), (0, -length % 6)], mode)
        assert_same_bits(session.run({"x": x}).values(), [expected])
    assert compilations() <= 1


@pytest.mark.parametrize(
    "nodes",
    [
        "rows = Slice(w, zero, t, zero)  keys = Transpose(rows)  y = MatMul(x, keys)",
        """end = Sub(t, two)  last = Squeeze(end)  starts = Range(first, last, step)
           windows = Add(starts, offsets)  y = Gather(x, windows)""",
    ],
    ids=["relative positions", "unfold"],
)
def test_constants_as_long_as_the_input_leave_its_length_free(nodes, compilations):
    graph = f"(float[t,80] x) => (y) {{ t = Shape<end=1>(x)  {nodes} }}"
    model = onnx_model(
        graph, w=WEIGHTS, zero=[0], two=[2], first=0, step=1, offsets=[[0], [1], [2]]
    )
    session = Session(model)
    for length in (13, 5, 20, 67):
        check(session, model, x=floats(length, 80))
    assert compilations() <= 1


@pytest.mark.parametrize("axes", [([1], [0]), ([0], [1])], ids=["in order", "transposed"])
def test_indexing_a_flattened_mask_leaves_its_sizes_free(axes, compilations):
    """As the transformers library exports `mask[rows, columns]`."""
    graph = """(float[n,t] x) => (y) {
        shape = Shape(x)  n = Gather(shape, zero)  t = Gather(shape, one)
        down = Range(zero, n, one)  rows = Unsqueeze(down, first)  starts = Mul(rows, t)
        across = Range(zero, t, one)  columns = Unsqueeze(across, second)
        positions = Add(columns, starts)  flat = Reshape(x, all)  y = Gather(flat, positions)
    }"""
    session = Session(onnx_model(graph, zero=0, one=1, all=[-1], first=axes[0], second=axes[1]))
    for shape in (2, 7), (3, 5), (5, 31):
        x = floats(*shape)
        assert_same_bits(session.run({"x": x}).values(), [x if axes[0] == [1] else x.T])
    assert compilations() <= (1 if axes[0] == [1] else 3)


@pytest.mark.parametrize(
    ("mode", "transformation", "scale"),
    [
        ("linear", "align_corners", 3),
        ("linear", "half_pixel", 0.5),
        ("linear", "pytorch_half_pixel", None),
        ("linear", "asymmetric", 1.5),
        ("nearest", "asymmetric", None),
    ],
)
def test_resizing_a_sequence_leaves_its_length_free(mode, transformation, scale, compilations):
    graph = f"""(float[2,3,t] x) => (y) {{
        shape = Shape(x)  sizes = Add(shape, more)
        y = Resize<mode="{mode}", coordinate_transformation_mode="{transformation}",
                   nearest_mode="floor">(x, "", {"scales" if scale else '"", sizes'})
    }}"""
    session = Session(model := onnx_model(graph, more=[0, 0, 5], scales=np.float32([1, 1, scale])))
    for length in (13, 6, 7, 20, 97, 1000, 4099):
        x = floats(2, 3, length)
        x[0, 0, ::5], x[0, 1, ::3] = np.inf, -0.0  # these show a tap whose weight is 0
        check(session, model, x=x)
    assert compilations() <= 1


def test_a_strided_pool_stays_valid_when_a_later_layer_fixes_its_length():
    graph = """(float[n,2,h,w] x) => (pooled, y) {
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        stored = QuantizeLinear(x, scale, zero)  real = DequantizeLinear(stored, scale, zero)
        soft = Softmax(real)  y = QuantizeLinear(soft, fine, zero)
    }"""
    model = onnx_model(graph, scale=np.float32(0.1), fine=np.float32(1 / 256), zero=np.uint8(0))
    source = Source(model)
    call = Specialization(source.interface.inputs, {"x": (2, 2, 6, 7)}, {}, free=True)
    batch, *_, width = call.recipe(source, {}).lower().inputs["x"].shape
    assert varies(batch) and not varies(width)
    check(Session(model), model, x=floats(2, 2, 6, 7))


def test_a_pool_with_one_window_that_starts_in_the_padding_leaves_the_image_free(compilations):
    model = onnx_model(
        """(float[1,2,h,w] x) => (float[1,2,?] y) {
        p = AveragePool<kernel_shape=[2,3], strides=[3,1], pads=[1,1,1,1], ceil_mode=1>(x)
        y = Squeeze(p, rows)
    }""",
        rows=[2],
    )
    session = Session(model)
    for width in (5, 9, 14):
        check(session, model, x=floats(1, 2, 2, width))
    assert compilations() <= 1


def test_large_shared_weights_are_mapped_and_outlive_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    monkeypatch.setattr("samebits.backends.weights._READ_SHARED_BYTES", 0)
    check(session := Session(ENCODER), ENCODER, x=floats(2, 5, 96))
    assert not session.plan.last_run._shared.memory.flags.writeable  # it is mapped
    shutil.rmtree(cache.directory(), ignore_errors=True)
    check(session, ENCODER, x=floats(3, 9, 96))


def test_a_dequantised_table_leaves_a_batch_of_one_free(compilations):
    graph = """(int64[n,t] ids) => (y) {
        rows = Gather(table, ids)  x = DequantizeLinear(rows, scale)  split = Reshape(x, heads)
        q = Transpose<perm=[0,2,1,3]>(split)  k = Transpose<perm=[0,2,3,1]>(split)  y = MatMul(q, k)
    }"""
    table = RANDOM.integers(-128, 128, (5, 8), np.int8)
    model = onnx_model(graph, table=table, scale=np.float32(0.1), heads=[0, 0, 2, 4])
    session = Session(model)
    for shape in [(1, 7), (3, 1), (2, 20)]:
        check(session, model, ids=RANDOM.integers(5, size=shape))
    assert compilations() <= 1


@pytest.mark.parametrize("shapes", [{}, {"x": (5, 96)}])
def test_layers_that_differ_only_in_their_weights_are_scheduled_once(shapes, monkeypatch, tmp_path):
    built, build = [], PointwiseKernel.build
    monkeypatch.setattr(PointwiseKernel, "build", lambda self: built.append(self) or build(self))
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    biases = [floats(96), floats(96), np.full(96, 2, "f4"), np.full(96, 3, "f4"), floats(96)]
    nodes = "".join(f"x{at + 1} = Gemm(x{at or ''}, w{at}, b{at}) " for at in range(5))
    constants = {f"w{at}": floats(96, 96) for at in range(5)}
    constants |= {f"b{at}": bias for at, bias in enumerate(biases)}
    model = onnx_model(f"(float[n,96] x) => (float[n,96] x5) {{ {nodes} }}", **constants)
    check(Session(model, shapes=shapes), model, x=floats(5, 96))
    assert len(built) == 3  # a bias that is one number is part of the code


def test_a_large_file_leaves_memory_and_still_compiles_once_it_is_deleted(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    monkeypatch.setattr("samebits.content.HELD_BYTES", 0)
    (path := tmp_path / "model.onnx").write_bytes(CHOICE)
    session = Session(path)
    path.unlink()
    for rows in (4, 1):
        check(session, CHOICE, x=floats(6, 96), rows=np.array([rows]))
        assert not isinstance(session._planner.model.source._content, bytes)


@pytest.mark.parametrize("shape", ["n,32,10,13", "n,32,h,w"])
def test_an_int8_convolution_keeps_winograds_form(shape, compilations, monkeypatch, tmp_path):
    if "avx2" not in [isa.name for isa in native.host_isas()]:
        pytest.skip("other processors have a faster product of bytes")
    built, build = [], WinogradKernel.build
    monkeypatch.setattr(WinogradKernel, "build", lambda self: built.append(self) or build(self))
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    graph = f"""(int8[{shape}] x) => (int8[?,24,?,?] y) {{
        y = QLinearConv<pads=[1,1,1,1]>(x, scale, zero, w, scale, zero, scale, zero)
    }}"""
    weights = RANDOM.integers(-100, 100, (24, 32, 3, 3), np.int8)
    model = onnx_model(graph, w=weights, scale=np.float32(0.001), zero=np.int8(0))
    monkeypatch.setenv("SAMEBITS_ISA", "avx2")
    session, others = Session(model), [(1, 5, 2), (2, 9, 16), (1, 3, 7), (1, 40, 33)]
    for batch, *size in [(1, 10, 13), (7, 10, 13), *others * ("h" in shape)]:
        check(session, model, x=RANDOM.integers(-128, 128, (batch, 32, *size), np.int8))
    assert compilations() == len(built) == 1
