"""Whole models to ONNX: their interface, state and storage, and the way back to TFLite."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

from samebits import VerificationError, convert, layers, tosa
from samebits.formats.onnx import writer
from samebits.formats.onnx.writer import forms, layout, qdq
from samebits.inputs.files import random_inputs
from samebits.runners import RUNNERS, Job, execute
from samebits.runners.onnxruntime import OnnxRuntime, _session
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.signature_models import accumulator
from tests.support.tflite_models import const, op, tensor, tflite_model
from tests.tools.convert.models import IMAGE, quantised, random

FORMS = {"int8": (1, -3), "uint8": (1, 125), "int16": (1 / 256, 0), "float32": ()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def network(form="int8", stored=None):
    """A residual block, a pool and a classifier. `stored` is the type of float weights."""
    operators, seeds = [], iter(range(99))

    def activation(shape, scale, name=None, **fields):
        parameters = (scale * FORMS[form][0], FORMS[form][1]) if FORMS[form] else ()
        return tensor(form, shape, *parameters, name=name, **fields)

    def parameters(x, *shape):
        steps, offsets = (random("int8", *n, seed=next(seeds)) for n in (shape, shape[:1]))
        if form == "uint8":
            return const(steps.view(form), 0.002, 120), const(offsets.astype("i4"), x.scale * 0.002)
        scales = np.linspace(0.001, 0.003, shape[0], dtype="f4")
        if FORMS[form]:
            bias = offsets.astype("i8" if form == "int16" else "i4")
            return const(steps, scales), const(bias, scales * np.float32(x.scale))
        weights, bias = const(steps / np.float32(511)), const(offsets / np.float32(99))
        if stored == "float16":
            halves, weights = const((steps / 511).astype(stored)), tensor(form, shape)
            operators.append(op("DEQUANTIZE", [halves], weights))
        return const(steps, scales) if stored == "int8" else weights, bias

    x = activation((1, 6, 5, 16), 0.03, "image", shapeSignature=[-1, 6, 5, 16])
    a, b, total = (activation(x.shape, scale) for scale in (0.05, 0.07, 0.09))
    pooled, logits = activation((1, 1, 1, 16), 0.09), activation((1, 5), 0.04)
    fixed = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (2**-15, 0)}.get(form, ())
    for source, y, function in ((x, a, "RELU6"), (a, b, "NONE")):
        operands = [source, *parameters(source, 16, 3, 3, 16)]
        operators.append(op("CONV_2D", operands, y, fusedActivationFunction=function))
    operators += [
        op("ADD", [a, b], total, potScaleInt16=False),
        op("AVERAGE_POOL_2D", [total], pooled, padding="VALID", filterHeight=6, filterWidth=5),
        op("FULLY_CONNECTED", [pooled, *parameters(pooled, 5, 16)], logits),
        op("SOFTMAX", [logits], scores := tensor(form, (1, 5), *fixed, name="scores")),
    ]
    return tflite_model(*operators, outputs=[scores, total])


def in_litert(content, inputs, runner="litert"):
    return execute(RUNNERS[runner], Job(content), [inputs])[0].outputs


def test_a_float_model_keeps_its_interface_and_its_free_batch(out):
    report = convert(model := network("float32"), out)
    onnx.checker.check_model(out, full_check=True)
    assert [x.name for x in report.inputs + report.outputs][:2] == ["image", "scores"]
    assert report.operators["Transpose"] == 2  # of the input and of the second output
    inputs = {"image": np.random.default_rng(0).random((3, 6, 5, 16), "f4")}
    assert_floats_agree(OnnxRuntime(out).run(inputs), in_litert(model, inputs))


def test_nchw_leaves_no_transpose(out, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model := network("float32"))
    outcome = samebits("convert", path, "-o", out, "--io-layout", "nchw", "--json")
    assert outcome.status == 0 and "Transpose" not in outcome.json["operators"]
    x = np.random.default_rng(0).random((2, 6, 5, 16), "f4")
    scores, total = OnnxRuntime(out).run({"image": x.transpose(0, 3, 1, 2).copy()})
    assert_floats_agree([scores, total.transpose(0, 2, 3, 1)], in_litert(model, {"image": x}))


@pytest.mark.parametrize("stored", ["float16", "int8"])
def test_the_weights_of_float_layers_keep_their_type(stored, out):
    convert(network("float32", stored), out, shapes={"image": (1, 6, 5, 16)})
    arrays = map(onnx.numpy_helper.to_array, onnx.load(out).graph.initializer)
    assert [x.dtype for x in arrays if x.ndim == 4] == [stored] * 2


@pytest.mark.parametrize("form", ["int8", "uint8"])
def test_onnx_runtime_fuses_every_quantised_layer(form, out, tmp_path):
    convert(network(form), out, shapes={"image": (1, 6, 5, 16)})
    _session(out, 1, None, "ORT_ENABLE_EXTENDED", fused := tmp_path / "fused.onnx")
    kinds = Counter(node.op_type for node in onnx.load(fused).graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QGemm"]) == (2, 1, 1)


@pytest.mark.parametrize("form", ["int8", "uint8", "int16"])
def test_an_integer_model_comes_back_with_the_same_bytes(form, out, tmp_path):
    convert(model := network(form), out, shapes={"image": (1, 6, 5, 16)})
    report = convert(out, back := tmp_path / "back.tflite")
    for runner in ("litert", "litert-ref"):
        inputs = random_inputs(report.inputs)
        assert_same_bits(*(in_litert(x, inputs, runner) for x in (back.read_bytes(), model)))


def test_other_signatures_are_named_and_variables_become_pairs(out):
    report = convert(accumulator(), out)
    assert sum("'add'" in x or "'double'" in x for x in report.notices) == 2
    report = convert(accumulator(), out, signature="add")
    total = next(pair for pair in report.state if "total" in pair.input)
    assert total.initial.tolist() == [3, 5] and "over 4 runs" in report.verification.method

    runtime, names = OnnxRuntime(out), [y.name for y in report.outputs]
    state, sums = {pair.input: pair.initial for pair in report.state}, []
    for _ in range(3):
        outputs = dict(zip(names, runtime.run({"x": np.float32([1, 2]), **state})))
        state = {pair.input: outputs[pair.output] for pair in report.state}
        sums.append(outputs["sum"].tolist())
    assert sums == [[4, 7], [5, 9], [6, 11]] and outputs[total.initial_output].tolist() == [3, 5]


def test_a_check_and_the_metadata_are_kept(out):
    graph = "(float[4] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }"
    model = onnx.load_from_string(onnx_model(graph))
    onnx.helper.set_model_props(model, {"labels": "cat dog"})
    convert(model, out)
    assert onnx.load(out).metadata_props == model.metadata_props
    x = np.float32([1, 2, 3, 4])
    assert OnnxRuntime(out).run({"x": x, "at": np.int64([-2])}) == [3]
    with pytest.raises(Exception, match="out of data bounds"):
        OnnxRuntime(out).run({"x": x, "at": np.int64([4])})


OPTIMISED_WRONGLY = {
    "float weights between conversions": "r = Conv(a, w)",
    "a transpose that only a branch reads": """
        t = Transpose<perm = [0, 1, 3, 2]>(a)  m = ReduceMax<keepdims = 0>(b)  c = Greater(m, half)
        r = If(c) <
            then_branch = yes () => (u) { u = Sin(t) },
            else_branch = no () => (v) { v = Cos(t) }>""",
}


@pytest.mark.parametrize("body", OPTIMISED_WRONGLY.values(), ids=OPTIMISED_WRONGLY)
def test_the_file_is_right_with_onnx_runtimes_optimisations(body, out):
    weights = random("int8", 4, 4, 3, 3) / np.float32(3000)
    weights[0] *= 3000  # beside it, the others would round to zero
    report = convert(quantised(body, IMAGE, w=weights, half=np.float32(0.5)), out)
    assert "without optimisations" not in report.verification.method


def test_an_input_that_is_an_output_has_one_layout(out):
    graph = "(float[1,3,4,5] x) => (float[1,3,4,5] x, float[1,2,4,5] y) { y = Conv(x, w) }"
    report = convert(onnx_model(graph, w=np.ones((2, 3, 1, 1), "f")), out, io_layout="nhwc")
    assert [y.shape for y in report.outputs] == [(1, 4, 5, 3), (1, 4, 5, 2)]


def flips_the_kernel(monkeypatch):
    transpose = tosa.transpose

    def careless(x, perm):
        return transpose(x, (0, 3, 2, 1) if x.shape == (16, 3, 3, 16) else perm)

    monkeypatch.setattr(tosa, "transpose", careless)


def loses_the_activation(monkeypatch):
    for module in (forms, qdq):
        monkeypatch.setattr(module, "needs_clamp", lambda op: False)


def softens_the_softmax(monkeypatch):
    wrapped = layout._wrapped

    def wrong(node):
        if isinstance(node.op, layers.Softmax) and node.op.beta == 1:
            return replace(node.op, beta=0.8)(*node.inputs)
        return wrapped(node)

    monkeypatch.setattr(layout, "_wrapped", wrong)


@pytest.mark.parametrize("form", ["int8", "float32"])
@pytest.mark.parametrize("sabotage", [flips_the_kernel, loses_the_activation, softens_the_softmax])
def test_a_fault_of_the_writer_fails_verification(sabotage, form, out, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match="differs by") as failure:
        convert(network(form), out, shapes={"image": (1, 6, 5, 16)})
    assert not out.exists()
    sent = pickle.loads(pickle.dumps(failure.value))  # as from a pool's worker
    assert (str(sent), sent.report.to_json()) == (
        str(failure.value),
        failure.value.report.to_json(),
    )


def test_state_that_is_not_passed_on_fails_verification(out, monkeypatch):
    as_pairs = writer.with_state_as_pairs

    def stuck(graph):
        return as_pairs(
            replace(graph, states=tuple(replace(x, update=x.value) for x in graph.states))
        )

    monkeypatch.setattr(writer, "with_state_as_pairs", stuck)
    with pytest.raises(VerificationError, match="'sum' differs by"):
        convert(accumulator(), out, signature="add")
