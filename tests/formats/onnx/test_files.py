"""The forms in which an ONNX model arrives, sound and damaged."""

import gc
import mmap
import weakref

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from samebits import (
    InputError,
    InvalidModelError,
    Session,
    UnsupportedError,
    onnx_backend,
)
from samebits.formats.onnx import surgery
from samebits.formats.onnx.for_onnxruntime import with_unsigned_activations
from samebits.loader import Source
from tests.formats.onnx.nodes import assert_agrees
from tests.support.onnx_models import onnx_model

ADD = "(float[4] x) => (float[4] y) { y = Add(x, w) }"
X, W = np.zeros(4, np.float32), np.arange(4, dtype=np.float32)


def proto(graph=ADD, **options):
    return onnx.load_from_string(onnx_model(graph, **(options or {"w": W})))


def run(model, backend="reference"):
    return Session(model, backend=backend).run({"x": X})["y"].tolist()


@pytest.mark.parametrize(("prefix", "newline"), [("", "\n"), ("\ufeff# a comment\n", "\r\n")])
def test_text(prefix, newline):
    text = (prefix + onnx.printer.to_text(proto())).replace("\n", newline)
    assert run(text.encode()) == W.tolist()
    with pytest.raises(InvalidModelError, match=r"not valid ONNX text.*line"):
        run(text.replace("=>", "").encode())


@pytest.mark.parametrize("depth", [50, 5000])
def test_text_that_is_nested_too_deeply(depth):
    nodes = "y = If(c) <then_branch = g () => (y) {" * depth + "y = Not(c)" + "}>" * depth
    with pytest.raises(InvalidModelError, match="not valid ONNX text"):
        Session(f'<opset_import: ["": 19]> test (bool c) => (y) {{ {nodes} }}'.encode())


def test_a_sparse_initializer():
    for indices in ([1, 3], [[1], [3]]):
        model = proto(unused=0)
        parts = numpy_helper.from_array(W[1::2], "w"), numpy_helper.from_array(np.array(indices))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
        assert run(model) == [0, 1, 0, 3]


def test_narrow_constants_are_dequantised():
    model = proto("(float[4] x) => (float[4] y) { y = DequantizeLinear(w, s) }", opset=21, s=W[2])
    model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [4], [-8, 7, 0, 1]))
    assert run(model) == [-16, 14, 0, 2]


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4])
def test_activations_of_four_bits(code):
    nodes = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    model = proto(f"(float[50] x) => (float[50] y) {{ {nodes} }}", opset=21, s=W[2])
    model.graph.initializer.append(helper.make_tensor("z", code, [], [3]))
    assert_agrees(model.SerializeToString(), {"x": np.arange(-25, 25, dtype="f4")}, factor=0)
    model.graph.node[1].CopyFrom(helper.make_node("Neg", ["q"], ["y"]))
    with pytest.raises(UnsupportedError, match=r"Neg with tensors of type u?int4"):
        Session(model)


@pytest.fixture
def external(tmp_path):
    (path := tmp_path / "model" / "model.onnx").parent.mkdir()
    onnx.save(proto(), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_large_external_data_is_mapped_while_its_model_lives(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.content.HELD_BYTES", 1 << 19)
    model = proto("(float[1] x) => (y) { y = Add(x, w) }", w=np.ones(1 << 18, np.float32))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    source = Source(tmp_path / "model.onnx")
    owner = source.model.read().nodes[0].inputs[1].data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    mapped, owner, source = weakref.ref(owner.obj), None, None
    gc.collect()
    assert mapped() is None


def test_external_data_is_part_of_the_cache_key(external):
    assert run(external, "cpu") == W.tolist()
    external.with_name("data").write_bytes((2 * W).tobytes())
    assert run(external, "cpu") == (2 * W).tolist()


def test_external_data_in_a_download_cache(external, tmp_path):
    for name in ("model.onnx", "data"):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        (snapshot / name).symlink_to(external.with_name(name))
    assert run(snapshot / "model.onnx") == W.tolist()
    whole = surgery.serialized(*surgery.opened(external.read_bytes(), snapshot / "model.onnx"))
    assert run(whole) == W.tolist()


def test_external_data_stays_inside_the_folder(external, tmp_path):
    (secret := tmp_path / "other").write_bytes(W.tobytes())
    external.with_name("link").symlink_to(secret)
    for location in ("../other", str(secret), "link"):
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        external.write_bytes(model.SerializeToString())
        with pytest.raises(InvalidModelError, match="outside the model's folder"):
            run(external)


def test_external_data_that_is_not_there(external):
    with pytest.raises(InputError, match="Pass the model's path"):
        run(external.read_bytes())
    external.with_name("data").write_bytes(b"short")
    with pytest.raises(InvalidModelError, match="beyond the end"):
        run(external)
    external.with_name("data").unlink()
    with pytest.raises(InvalidModelError, match="'data', which is missing"):
        run(external)


@pytest.mark.parametrize(
    ("key", "value"),
    [("location", "loop"), ("location", "n" * 5000), ("location", ""), ("offset", "0x")],
    ids=["a loop of links", "a long name", "no name", "no number"],
)
def test_external_data_with_a_damaged_place(external, key, value):
    external.with_name("loop").symlink_to("loop")
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data.add(key=key, value=value)
    external.write_bytes(content := model.SerializeToString())
    with pytest.raises(InvalidModelError):
        run(external)
    with pytest.raises(InvalidModelError):
        surgery.serialized(*surgery.opened(content, external))


def test_files_that_the_checker_rejects():
    graph = "(float[4] x, float[4] w) => (y) { y = Neg(a)  dead = Unique(x)  a = Add(x, w) }"
    assert run(proto(graph)) == (-W).tolist()
    with pytest.raises(InvalidModelError, match="depends on its own result"):
        run(proto("(float[4] x) => (y) { y = Neg(a)  a = Add(x, y) }"))


@pytest.mark.parametrize("name", [b"Unheard", b"acme"])
def test_an_operator_whose_name_is_not_text(name):
    content = proto("(float[2] x) => (float[2] y) { y = acme.Unheard(x) }").SerializeToString()
    with pytest.raises(InvalidModelError, match=r"name of an operator .* is damaged"):
        Session(content.replace(name, b"\xff" + name[1:]), backend="reference")


def test_an_attribute_without_a_type_is_not_dropped():
    model = proto("(float[4] x) => (y) { y = Softmax<axis=0>(x) }")
    model.graph.node[0].attribute[0].ClearField("type")
    with pytest.raises(InvalidModelError, match="attribute axis has no type"):
        run(model)


def test_everything_unsupported_is_in_one_message():
    nodes = "a = Relu<new=1>(x)  u = Optional(a)  b = Bend(u)  c = Cast<to=17>(x)  y = Sum(b, c)"
    graph = f"(float[4] x) => (y) {{ {nodes} }}"
    with pytest.raises(
        UnsupportedError, match=r"(?s)Relu with the attribute new.*Optional.*Bend.*float8"
    ):
        run(proto(graph))
    with pytest.raises(UnsupportedError, match="opset 99"):
        run(proto(opset=99, w=W))


def test_a_file_that_was_optimised_for_one_processor():
    model = proto("(float[4] x) => (float[4] y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(UnsupportedError, match="Use the original file, or one that ONNX Runtime"):
        run(model)


def test_a_long_chain_in_reverse_order():
    nodes = " ".join(f"t{n + 1} = Identity(t{n})" for n in reversed(range(3000)))
    assert (
        run(proto(f"(float[4] x) => (y) {{ y = Add(t3000, w) {nodes} t0 = Neg(x) }}")) == W.tolist()
    )


def test_a_layer_is_cut_out_of_unsorted_nodes_with_a_sparse_constant():
    nodes = "z = Neg(y) y = Add(s, w) s = Abs(t) t = Exp(x)"
    model = proto(f"(float[4] x) => (z) {{ {nodes} }}", unused=0)
    parts = numpy_helper.from_array(W[1::2], "w"), numpy_helper.from_array(np.array([1, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    layer = Source(model).model.extract({"t": X}, {"z": X})
    assert assert_agrees(layer, {"t": -W})[0].tolist() == [0, -2, -2, -6]


def test_integer_edges_carry_their_scales():
    graph = """(int8[1,4] x) => (uint8[4] y, int32[1,4] z) {
        t = Transpose(x)  real = DequantizeLinear(t, a, b)  r = Relu(real)
        q = QuantizeLinear(r, c)  y = Squeeze(q)  z = Cast<to=6>(x)
    }"""
    model = onnx_model(graph, a=np.float32(0.5), b=np.int8(3), c=np.float32(0.25))
    session = Session(model, backend="reference")
    found = [x.quantization for x in (*session.inputs, *session.outputs)]
    assert [q and (q.scale, q.zero_point) for q in found] == [(0.5, 3), (0.25, 0), None]
    assert_agrees(model, {"x": np.int8([[-128, 3, 4, 100]])})


def test_onnx_backend_runs_a_node():
    outputs = onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [X, W])
    assert outputs["c"].tolist() == outputs[0].tolist() == (-W).tolist()
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")


def test_the_uint8_form_has_the_external_data_inside_it(tmp_path):
    nodes = "q = QuantizeLinear(x, s, z) r = DequantizeLinear(q, s, z) y = Add(r, w)"
    model = proto(f"(float[4] x) => (float[4] y) {{ {nodes} }}", s=W[2], z=np.int8(-3), w=W)
    for tensor in model.graph.initializer:  # only raw data can be external
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    unsigned = with_unsigned_activations(path.read_bytes(), path)
    assert assert_agrees(unsigned, {"x": -2 * W})[0].tolist() == (-W).tolist()
