"""The portable float contract: its rules, its option, and real models on a device like a phone's.

`make portable-floats` runs all of it. The generated graphs are in tests/generated.
"""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from samebits import InputError, Session, convert, diff, tosa
from samebits.backends.gpu import GpuExecutable
from samebits.backends.native import host_isas
from samebits.backends.reference import ReferenceExecutable
from samebits.inputs.checking import unfrozen_inputs
from samebits.inputs.files import random_inputs
from samebits.ir import DType, Graph, constant
from samebits.ir.floats import portable_floats
from samebits.loader import Source
from samebits.runners import tosa_tools
from samebits.runners.litert import LiteRt, Micro
from samebits.runners.onnxruntime import NO_PAIR_SATURATION, OnnxRuntime
from tests.backends.gpu.devices import run_on_gpu, sides, tensor
from tests.support import corpus
from tests.support.checks import assert_floats_agree, assert_same_bits, run_everywhere
from tests.support.command import samebits
from tests.support.marks import slow_except
from tests.support.random_values import Draws

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NORMAL = 2.0**-126


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_what_counts_as_zero():
    a, b = tensor(DType.FLOAT32, 6), tensor(DType.FLOAT32, 6)
    with portable_floats():
        results = tosa.add(a, b), tosa.mul(a, b), tosa.greater(a, b), tosa.Reverse(0)(a)
        graph = Graph.of([a, b], results)
    x = floats(NORMAL / 2, NORMAL, 1.5 * NORMAL, -0.0, NORMAL, 2 * NORMAL)
    y = floats(0, NORMAL / 2, -NORMAL, -0.0, 1, -1)
    assert_same_bits(
        run_everywhere(graph, [x, y], host_isas()[-1:]),
        [
            floats(0, NORMAL, 0, 0, 1, -1),
            floats(0, 0, 0, 0, 0, -2 * NORMAL),
            np.array([False, True, True, False, False, True]),
            x[::-1],
        ],
    )


def test_a_dot_product_rounds_twice_and_drops_small_operands():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 9, 20), np.float32)
    x[0], x[1], weights[0] = x[0] * 2.0**-50, x[1] * 2.0**40, weights[0] * 2.0**-50
    expected = np.zeros((9, 9), np.float32)
    for a, b in zip(*(np.where(abs(each) < 2.0**-50, 0, each).T for each in (x, weights))):
        expected += np.outer(a, b)
    with portable_floats():
        rows, columns = tensor(DType.FLOAT32, 1, 9, 20), constant(weights.T[None])
        folded = tosa.MatMul()(constant(x[None]), columns)
        graph = Graph.of([rows], [tosa.MatMul()(rows, columns), folded])
    assert_same_bits(run_everywhere(graph, [x[None]], host_isas()[-1:]), [expected[None]] * 2)


def test_a_device_without_fma_or_float16_computes_them_exactly(like_a_phone):
    draws, halves = Draws(0), np.arange(1 << 16, dtype="u2").view("f2")
    a, b, c = draws.made_small(draws.extreme((3, 1 << 16), DType.FLOAT32))
    short = (halves.astype("f4") + np.roll(halves, 1).astype("f4")) / 2  # ties, for both
    x, y, z, half = *(tensor(DType.FLOAT32, 1 << 16) for _ in "xyz"), tensor(DType.FLOAT16, 1 << 16)
    with portable_floats():
        casts = tosa.cast(x, DType.FLOAT16), tosa.cast(half, DType.FLOAT32)
        graph = Graph.of([x, y, z, half], [tosa.fma(x, y, z), *casts])
    runs = [a, b, c], [a, b, -a * b], [short, short + 1, c], [short, b, short * b * 2**20]
    assert sides(run_on_gpu(graph, *([*run, halves] for run in runs))) == ["gpu"]


def product_model(weights):
    """`x @ weights`, and sines that are constants unless the count of rows varies."""
    nodes = [
        helper.make_node("MatMul", ["x", "weights"], ["y"]),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "zero"], ["rows"]),
        helper.make_node("Range", ["zero", "rows", "one"], ["positions"]),
        helper.make_node("Cast", ["positions"], ["angles"], to=TensorProto.FLOAT),
        helper.make_node("Sin", ["angles"], ["sines"]),
    ]
    shapes = {"x": ["n", len(weights)], "y": None, "sines": None}
    x, *results = (helper.make_tensor_value_info(k, 1, shape) for k, shape in shapes.items())
    data = {"weights": weights, "zero": np.array(0), "one": np.array(1)}
    initializers = [numpy_helper.from_array(array, name) for name, array in data.items()]
    graph = helper.make_graph(nodes, "product", [x], results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_the_option_decides_the_bits_and_nothing_else_does(tmp_path):
    x, weights = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
    (path := tmp_path / "product.onnx").write_bytes(product_model(weights).SerializeToString())

    def run(**options):
        return list(Session(path, **options).run({"x": x}).values())

    default, portable = run(), run(floats="portable")
    assert all((a != b).any() for a, b in zip(default, portable))
    assert_same_bits(run(floats="portable", backend="reference"), portable)
    with pytest.raises(InputError, match="default or portable"):
        run(floats="fast")

    np.save(tmp_path / "x.npy", x)
    options = "--floats", "portable", "--input", tmp_path / "x.npy"
    samebits("run", path, *options, "-o", tmp_path / "y.npz")
    assert_same_bits(np.load(tmp_path / "y.npz").values(), portable)
    done = samebits("diff", f"{path}@reference", "@cpu", *options, "--json")
    assert done.json["verdict"] == "identical"

    hashes = set()
    for contract in "default", "portable":
        options = "--target", "c", "--shape", "x=4x40", "--floats", contract, "--json"
        done = samebits("compile", path, *options, "-o", tmp_path / "library")
        assert json.loads((tmp_path / "library/samebits.json").read_text())["floats"] == contract
        hashes.add(done.json["models"][0]["self_test_hash"])
    assert len(hashes) == 2


@pytest.fixture
def small_weights(tmp_path):
    """A product whose weights count as zero under portable floats, and an input that shows it."""
    x, weights = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    path = tmp_path / "small.onnx"
    path.write_bytes(product_model(weights * 2.0**-60).SerializeToString())
    return path, {"x": x * 2.0**60}


def test_our_own_back_end_verifies_under_the_contract(small_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(tosa_tools, "is_installed", lambda: False)
    path, inputs = small_weights
    report = convert(path, tmp_path / "small.tosa", inputs=inputs, floats="portable")
    assert {x.error for x in report.verification.comparisons} == {0}


def test_diff_says_that_only_one_side_follows_the_contract(small_weights):
    path, inputs = small_weights
    report = diff(f"{path}@onnxruntime", "@reference", inputs=inputs, floats="portable")
    assert report.verdict == "diverged"
    assert any(x.startswith("Only B follows portable floats") for x in report.notes)


@pytest.mark.parametrize("name", ["micro_kws_qop_int8", "micro_kws_qdq_int8"])
def test_quantised_layers_keep_their_bits(name):
    default, portable = (
        Session(corpus.model(name), backend="reference", floats=contract)
        for contract in ("default", "portable")
    )
    inputs = random_inputs(default.inputs)
    assert_same_bits(portable.run(inputs).values(), default.run(inputs).values())


# Each float model, with the factor within which docs/numerics.md says that it agrees.
FACTORS = dict.fromkeys(
    [
        *("mnist_opset8", "micro_kws_float", "ad_float", "mnist_lstm_float", "resnet8_float"),
        *("silero_vad", "super_resolution_opset10", "vww_float", "blazeface_short_fp16"),
        *("ultraface_rfb_320_opset9", "yunet_n_320", "yunet_n_dynamic", "mobilenet_v2_224_float"),
        *("selfie_segmentation_fp16", "ppocr_v2_cls", "ppocr_v4_det", "minilm"),
    ],
    1e-4,
) | {"squeezenet_fp16_opset7": 1e-2, "kws_hybrid": 1e-2, "mnist_dynamic_uint8": 2e-2}
FACTORS |= {"esrgan_hybrid": 1e-2}


def home_runtime(path, source):
    if path.suffix == ".onnx":
        return OnnxRuntime(path, config=NO_PAIR_SATURATION)
    if source.profile.name == "micro":
        return Micro(source.content)
    return LiteRt(source.content, kernels="xnnpack" if "selfie" in path.name else "reference")


@pytest.mark.parametrize("name", slow_except(["mnist_opset8"], FACTORS))
def test_a_model_runs_wholly_on_the_device_and_agrees(name, like_a_phone):
    path = corpus.exported(name) if name == "minilm" else corpus.model(name)
    source, constants = Source(path, floats="portable"), corpus.CONSTANTS.get(name, {})
    shapes = dict.fromkeys(source.model.input_names, (1, 16)) if name == "minilm" else {}
    inputs = random_inputs(
        unfrozen_inputs(source.model, corpus.SHAPES.get(name, shapes), constants)
    )
    if name == "minilm":
        inputs["input_ids"] = np.random.default_rng(0).integers(1000, 9000, (1, 16))
        inputs["attention_mask"] = (np.arange(16) < 13).astype(np.int64)[None]
    recipe = source.recipe({key: x.shape for key, x in inputs.items()}, constants)
    device, arrays = GpuExecutable(recipe), list(inputs.values())
    assert sides(device) == ["gpu"]
    assert_same_bits(found := device.run(arrays), ReferenceExecutable(recipe).run(arrays))
    assert_floats_agree(found, home_runtime(path, source).run(inputs | constants), FACTORS[name])
