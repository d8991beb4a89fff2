"""Dumps as devices write them. The forms are made here with NumPy alone."""

from functools import cache

import numpy as np
import pytest

from samebits import InputError, UnsupportedError, diff
from samebits.formats.tflite.serialization import opened
from samebits.formats.tflite.surgery import tensor_names
from samebits.runners.litert import LiteRt
from tests.support.onnx_models import onnx_model
from tests.tools.diagnose import networks
from tests.tools.diagnose.test_command import without_bias

LAYERS = [f"t_{name}" for name in ("stem", "dw", "mix", "joined", "large", "head", "scores")]


@cache
def model(kind):
    return networks.as_int8() if kind == "int8" else networks.as_tflite()


def tensors_of(content):
    runtime = LiteRt(content, kernels="optimized", watch=LAYERS)
    runtime.run({"x": networks.PIXELS})
    return runtime.watched()


def dequantised(name, x):
    content = model("int8")
    q = opened(content).subgraphs[0].tensors[tensor_names(content).index(name)].quantization
    return (x.astype(np.float32) - np.float32(q.zeroPoint[0])) * q.scale[0]


def first(x):
    return np.moveaxis(x, -1, 1)


def padded(x, multiple):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)], constant_values=77)


def blocks(x, lanes):
    return np.moveaxis(padded(x, lanes).reshape(*x.shape[:-1], -1, lanes), -2, 1)


def unsigned(x):
    return (x.astype(np.int16) + 128).astype(np.uint8)


def raw(path, x):
    x.tofile(f"{path}.bin")


def npy(path, x):
    np.save(f"{path}.npy", x)


def printed(format):
    return lambda path, x: np.savetxt(f"{path}.txt", x.ravel(), format)


@pytest.fixture
def judged(saved, tmp_path):
    def judge(content, tensors, write=raw, x=networks.PIXELS, **options):
        (folder := tmp_path / f"dump{len([*tmp_path.iterdir()])}").mkdir()
        for name, tensor in tensors.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write(folder / name, tensor)
        name = "t_pixels" if content == model("int8") else "t_image"
        inputs = None if x is None else x if isinstance(x, dict) else {name: x}
        return diff(f"{saved('model', content)}@dump:{folder}", inputs=inputs, **options)

    return judge


def causes(report):
    return [(x.cause, x.b_tensor) for x in report.faults]


FORMS = [
    ("float", lambda _, x: x.astype("f2"), raw, "float16 for float32"),
    ("float", lambda _, x: x.astype("f2").astype("f4"), npy, "all float16 values"),
    ("float", lambda _, x: x.astype("f2"), printed("%f"), "all float16 values"),
    ("float", lambda _, x: padded(x, 16).astype("f2"), raw, "padded-to-16"),
    ("float", lambda _, x: first(x), raw, "channels-first"),
    ("float", lambda _, x: x, printed("%.3f"), ""),
    ("float", lambda _, x: x, printed("%.4g"), ""),
    ("int8", dequantised, raw, "dequantised"),
    ("int8", lambda *x: first(dequantised(*x)).astype("f2"), npy, "dequantised float16"),
    ("int8", dequantised, printed("%g"), "dequantised"),
    ("int8", lambda _, x: unsigned(x), raw, "uint8 for int8"),
    ("int8", lambda _, x: unsigned(first(x)), printed("%d"), "uint8 for int8"),
    ("int8", lambda _, x: x.view("u1"), npy, ""),
    ("int8", lambda _, x: x.astype("f4"), raw, ""),
    ("int8", lambda _, x: first(padded(x, 32)), raw, "channels-first,padded-to-32"),
    ("int8", lambda _, x: blocks(x, 4), raw, "blocks-of-4"),
]


@pytest.mark.parametrize(("kind", "form", "write", "said"), FORMS)
def test_a_form_is_named_and_hides_no_fault(judged, kind, form, write, said):
    def spoil(content):
        if kind == "int8":
            return without_bias(content)
        return content.replace(networks.BIASES["dw"].tobytes(), bytes(32))

    for device, expected in ((model(kind), []), (spoil(model(kind)), [("bias-missing", "t_dw")])):
        dump = {name: form(name, x) for name, x in tensors_of(device).items()}
        report = judged(model(kind), dump, write)
        assert causes(report) == expected
        assert expected or report.verdict in ("identical", "rounding")
        assert said in " ".join(report.notes) if said else "read as" not in str(report)


def test_the_input_may_be_in_the_form_too(judged):
    tensors = tensors_of(model("float")) | {"t_image": networks.PIXELS}
    dump = {name: first(x).astype("f2") for name, x in tensors.items()}
    assert causes(judged(model("float"), dump, x=None)) == []


def test_a_layer_that_keeps_any_form_does_not_settle_the_inputs(judged):
    runtime = LiteRt(model("int8"), watch=["t_image", *LAYERS])
    runtime.run({"x": networks.PIXELS})
    dump = {k: first(x) for k, x in (runtime.watched() | {"t_pixels": networks.PIXELS}).items()}
    assert causes(judged(model("int8"), dump, x=None)) == []


def test_a_float16_dump_against_another_file(saved, tmp_path):
    np.savez(
        tmp_path / "dump.npz", **{k: x.astype("f2") for k, x in tensors_of(model("float")).items()}
    )
    b = f"{saved('b.tflite', model('float'))}@dump:{tmp_path}/dump.npz"
    assert diff(networks.as_onnx(), b, inputs={"image": networks.IMAGE}).verdict == "rounding"


class TestAFaultThatLooksLikeAForm:
    MODEL = onnx_model(
        """(float[1, 4, 5, 5] x) => (float[1, 4, 5, 5] y) {
            a = Conv(x, w) b = Conv(a, w) c = Tanh(b) y = Conv(c, w)
        }""",
        w=(W := np.random.default_rng(0).normal(0, 0.5, (4, 4)).astype("f4"))[..., None, None],
    )
    X = np.random.default_rng(1).normal(size=(1, 4, 5, 5)).astype("f4")

    def device(self, transposed=None):
        """The layer that is `transposed` writes its result with the channels last."""
        x, found = self.X, {}
        for name in "abcy":
            x = np.tanh(x) if name == "c" else np.einsum("oi,nihw->nohw", self.W, x)
            x = found[name] = np.moveaxis(x, 1, -1).reshape(x.shape) if name == transposed else x
        return found

    @pytest.mark.parametrize("layer", "abcy")
    @pytest.mark.parametrize("axis", [1, -1])
    def test_is_reported(self, judged, layer, axis):
        dump = {name: np.moveaxis(x, 1, axis) for name, x in self.device(layer).items()}
        assert {x.b_tensor for x in judged(self.MODEL, dump, x={"x": self.X}).faults} == {layer}

    def test_one_file_in_another_form_is_no_fault(self, judged):
        dump = self.device()
        dump["b"] = np.moveaxis(dump["b"], 1, -1)
        report = judged(self.MODEL, dump, x={"x": self.X})
        assert not report.faults and "channels-last, in b." in str(report)

    def test_a_lone_output_is_asked_about(self, judged):
        arguments = self.MODEL, {"y": self.device("y")["y"]}, raw, {"x": self.X}
        with pytest.raises(InputError, match="--dump-form channels-last or --dump-form model-layo"):
            judged(*arguments)
        assert not judged(*arguments, dump_form="channels-last").faults
        assert judged(*arguments, dump_form="model-layout").faults
        with pytest.raises(InputError, match="not the form of a dump"):
            judged(*arguments, dump_form="sideways")


def test_scores_that_agree_by_chance_do_not_settle_an_input(judged):
    graph = "(float[1, 2, 3] x) => (float[1, 6] y) { f = Flatten(x) y = Sign(f) }"
    x = np.float32([1, 2, 3, -4, -5, -6])
    report = judged(onnx_model(graph), {"x": x, "y": np.sign(x.reshape(3, 2).T.ravel())}, x=None)
    assert report.faults and "or --dump-form model-layout" in " ".join(report.notes)


def test_two_wrong_scores_are_not_taken_for_unsigned_ones(judged):
    model, x = onnx_model("(int8[1, 2] x) => (int8[1, 2] y) { y = Neg(x) }"), np.int8([[120, -120]])
    assert judged(model, {"y": np.int8([30, -30])}, raw, {"x": x}).faults
    with pytest.raises(InputError, match="--dump-form uint8"):
        judged(model, {"y": unsigned(-x)}, raw, {"x": x})


TWO_OUTPUTS = onnx_model(
    "(float[2, 3] x) => (float[2, 3] Y1, float[2, 3] z) { Y1 = Neg(x) z = Add(x, x) }"
)
X = np.float32([[0.5, -1.25, 3], [40, 0.125, -6]])


@pytest.mark.parametrize(
    "names",
    [
        ("input_0", "output_0", "output_1"),
        ("input", "net_Output_1", "net_Output_2"),
        ("x", "0", "1"),
        ("x", "Result_0/y1", "Result_0/z_native"),
    ],
)
def test_files_are_named_as_vendors_name_them(judged, names):
    report = judged(TWO_OUTPUTS, dict(zip(names, (X, -X, X + X))), x=None)
    assert (report.verdict, len(report.outputs)) == ("identical", 2)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1,-2.5,6\r\n80,0.25,-12\r\n", "utf-8-sig"),
        ("1;-2,5;6\n\n80;0,25;-12\n", "utf-16"),
        ("Output z, 2 rows\n# run 7\n1\t-2.5\t6\n80\t2.5E-1\t-12\nDone.\n", "ascii"),
        ("2 3\n1 -2.5 6 80 .25 -12", "ascii"),
        (',0,1,2\n0,1,-2.5,6\n1,"80",0.25,-12\n', "ascii"),
        ("z[0] = 1\nz[1] = -2.5\nz[2] = 6\nz[3] = 80\nz[4] = 0.25\nz[5] = -12\n", "ascii"),
        ("float z[6] = {1.f, -2.5f, 6.f,\n 80.f, 0.25f, -12.f};", "ascii"),
        ("[[  1.    -2.5    6.  ]\n [ 80.     0.25 -12.  ]]", "ascii"),
    ],
)
def test_text_as_it_is_printed_or_saved(judged, text, encoding):
    def write(path, content):
        path.with_suffix(".CSV").write_bytes(content.encode(encoding))

    assert judged(TWO_OUTPUTS, {"z": text}, write, {"x": X}).verdict == "identical"
    assert causes(judged(TWO_OUTPUTS, {"z": text.replace("80", "81")}, write, {"x": X}))
    for cell in ("lost", "(80)"):
        with pytest.raises(InputError, match=r"holds \d+ numbers \(line \d has something else"):
            judged(TWO_OUTPUTS, {"z": text.replace("80", cell)}, write, {"x": X})


def test_an_array_with_its_axes_in_an_unknown_order_is_refused(judged):
    with pytest.raises(InputError, match="Transpose it"):
        judged(TWO_OUTPUTS, {"z": (X + X).T}, npy, {"x": X})


def test_a_device_that_adds_up_in_float16_has_no_fault(judged):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(0, 6, (64, 1152)).astype("f4"), rng.normal(0, 0.05, (1152, 16)).astype("f4")
    graph = "(float[64, 1152] x) => (float[64, 16] y) { y = MatMul(x, w) }"
    y = np.zeros((64, 16), "f2")
    for column, row in zip(x.astype("f2").T, w.astype("f2")):
        y += column[:, None] * row
    assert not judged(onnx_model(graph, w=w), {"y": y}, raw, {"x": x}).faults
    assert judged(onnx_model(graph, w=w), {"y": y + np.float16(0.5)}, raw, {"x": x}).faults


def test_a_form_applies_to_the_shape_in_the_file(judged):
    graph = """(float[1, 6] x) => (float[1, 6] y) {
        a = Neg(x) b = Reshape(a, image) c = Flatten(b) y = Abs(c)
    }"""
    x = X.reshape(1, 6)
    dump = {"b": padded(-x.reshape(1, 2, 3), 4), "a": padded(-x, 4), "y": padded(abs(x), 4)}
    report = judged(onnx_model(graph, image=np.int64([1, 2, 3])), dump, raw, {"x": x})
    assert report.verdict == "identical"


def test_a_model_that_samebits_cannot_read_is_refused(saved, tmp_path):
    graph = "(float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Inverse(x) }"
    np.savez(tmp_path / "dump.npz", x=np.eye(2, dtype="f4"), y=np.eye(2, dtype="f4"))
    with pytest.raises(UnsupportedError, match="Inverse"):
        diff(saved("m.onnx", onnx_model(graph)), f"@dump:{tmp_path}/dump.npz")


def test_scores_near_zero_agree(judged):
    graph = "(float[16] x) => (float[16] y) { a = Neg(x) y = Sigmoid(a) }"
    x = np.linspace(13, 16, 16, dtype="f4")
    y = np.float32(1 / (1 + np.exp(x)) + 1e-7)
    assert judged(onnx_model(graph), {"y": y}, raw, {"x": x}).verdict == "rounding"


@pytest.mark.parametrize("name", ["t_image", "t_dw"])
def test_half_of_a_float32_file_is_not_taken_for_float16(judged, name):
    tensors = tensors_of(model("float")) | {"t_image": networks.PIXELS}
    tensors[name] = tensors[name].ravel()[: tensors[name].size // 2]
    with pytest.raises(InputError, match=f"{name}.bin has .* cut short"):
        judged(model("float"), tensors, x=None)
