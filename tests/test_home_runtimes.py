"""Real networks against the runtimes that they were made for."""

import numpy as np
import onnx
import pytest

from samebits import Session
from samebits.inputs.files import random_inputs
from samebits.runners.litert import LiteRt, Micro
from samebits.runners.onnxruntime import NO_PAIR_SATURATION, OnnxRuntime
from samebits.runners.runtime import import_runtime
from tests.support import corpus
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.marks import slow_case
from tests.support.onnx_models import FUSE_INT8

IMAGENET = ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]


def compare(session, runtime, check, seeds=range(3)):
    for seed in seeds:
        inputs = random_inputs(session.inputs, seed)
        check(list(session.run(inputs).values()), runtime.run(inputs))


@pytest.mark.parametrize(
    "name",
    [
        *("kws_int8", "resnet8_int8", "ad_int8", "micro_speech_int8"),
        *(
            slow_case("vww_int8"),
            slow_case("person_detect_int8"),
            slow_case("mobilenet_v2_224_torch_int8"),
        ),
    ],
)
def test_int8_tflite_gives_the_bytes_of_tflite_micro(name):
    path = corpus.model(name)
    compare(Session(path), Micro(path.read_bytes()), assert_same_bits)


@pytest.mark.slow
def test_so_does_the_whole_keyword_data_set():
    path, data = (
        corpus.model("kws_int8"),
        np.load(corpus.shared("models/inputs/kws_mlperf_1000.npz")),
    )
    session, micro = Session(path), Micro(path.read_bytes())
    for x in data["x"]:
        assert_same_bits(
            session.run({"input_1": x[None]}).values(), micro.run({"input_1": x[None]})
        )


@pytest.mark.slow
def test_uint8_edges_give_the_bytes_of_the_reference_kernels():
    path = corpus.model("mobilenet_v2_224_int8")
    compare(Session(path), LiteRt(path.read_bytes(), kernels="reference"), assert_same_bits)


@pytest.mark.parametrize(
    "name",
    [
        *("micro_kws_qdq_int8", "micro_kws_qop_int8"),
        *map(slow_case, ["mobilenet_v2_224_qdq_int8", "resnet18_224_qdq_int8"]),
    ],
)
def test_int8_onnx_gives_the_bytes_of_the_fused_kernels(name, tmp_path):
    """Equal to the last output, which asks more than that each layer agrees."""
    path, ort = corpus.model(name), import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.add_session_config_entry(*next(iter(FUSE_INT8.items())))
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    ort.InferenceSession(path, options)
    kinds = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert "QLinearConv" in kinds and kinds.isdisjoint(
        ["Conv", "FusedConv", "Add", "Gemm", "MatMul"]
    )
    compare(Session(path), OnnxRuntime(path, config=FUSE_INT8), assert_same_bits)


@pytest.mark.slow
def test_shufflenet_does_too_on_both_sides_of_its_float_mean():
    whole = onnx.shape_inference.infer_shapes(onnx.load(corpus.model("shufflenet_v2_qop_int8")))
    nodes = list(whole.graph.node)
    at = [node.op_type for node in nodes].index("ReduceMean")
    before, after = nodes[at - 1].input[0], nodes[at + 1].output[0]
    typed = onnx.helper.make_tensor_value_info
    features = typed(before, onnx.TensorProto.UINT8, [1, 1024, 7, 7])
    means = typed(after, onnx.TensorProto.UINT8, [1, 1024])
    ends = [
        (nodes[: at - 1], whole.graph.input[0], features),
        (nodes[at + 2 :], means, whole.graph.output[0]),
    ]
    for part, x, y in ends:
        graph = onnx.helper.make_graph(part, "part", [x], [y], whole.graph.initializer)
        model = onnx.helper.make_model(graph, opset_imports=whole.opset_import, ir_version=8)
        runtime = OnnxRuntime(model.SerializeToString(), config=NO_PAIR_SATURATION)
        compare(Session(model), runtime, assert_same_bits)


@pytest.mark.parametrize(
    "name",
    [
        *("mnist_opset8", "micro_kws_float", "resnet8_float", "ad_float"),
        *map(slow_case, ["vww_float", "mobilenet_v2_224_float"]),
    ],
)
def test_floats_agree(name):
    path = corpus.model(name)
    home = OnnxRuntime(path) if path.suffix == ".onnx" else Micro(path.read_bytes())
    compare(Session(path), home, assert_floats_agree)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mobilenet_v2_224_qdq_int8", IMAGENET),
        ("resnet18_224_qdq_int8", IMAGENET),
        ("shufflenet_v2_qop_int8", IMAGENET),
        ("mobilenet_v2_224_torch_int8", IMAGENET),
        ("mobilenet_v2_224_int8", []),
    ],
)
def test_the_cat_is_a_cat(name, options):
    inputs = corpus.shared("models/inputs")
    files = "--input", inputs / "chelsea.png", "--labels", inputs / "imagenet_labels.txt"
    done = samebits("run", corpus.model(name), *files, *options, "--backend", "reference", "--json")
    assert " cat" in done.json["outputs"][0]["top"][0]["label"]
