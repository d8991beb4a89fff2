"""Verification must fail when any stage of our own pipeline is broken."""

from dataclasses import replace

import numpy as np
import pytest

from samebits import VerificationError, convert, layers, tosa
from samebits.formats.onnx import reader
from samebits.formats.tflite.writer import flatbuffer, products
from samebits.ir import DType, Quantization, constant
from samebits.ir.rewrite import rebuild
from samebits.passes import legalize
from samebits.tools.convert import interface
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.convert.models import IMAGE, conv, float_network, quantised


def misreading(change):
    """The reader passes each convolution's operands through `change`."""

    def sabotage(monkeypatch):
        def translate(node, inputs):
            wrong = isinstance(node.op, layers.Convolution)
            return node.op.apply(*(change(*inputs) if wrong else inputs))

        canonicalize = reader.canonicalize
        monkeypatch.setattr(
            reader, "canonicalize", lambda *a, **k: rebuild(canonicalize(*a, **k), translate)
        )

    return sabotage


def _changed(x, data):
    return constant(data, x.dtype, x.quantization)


reader_flips_the_kernel = misreading(lambda x, w, b: (x, _changed(w, w.data[:, ::-1]), b))
reader_rolls_the_bias = misreading(lambda x, w, b: (x, w, _changed(b, np.roll(b.data, 1))))


def layout_swaps_rows_and_columns(monkeypatch):
    """Transposes cancel where they should not. The labels then believe the same error."""
    transpose = tosa.transpose

    def careless(x, perm):
        perm = tuple(perm)
        square = x.data is None and perm == (0, 2, 3, 1) and x.shape[2] == x.shape[3]
        return transpose(x, (0, 3, 2, 1) if square else perm)

    monkeypatch.setattr(tosa, "transpose", careless)


def layout_forgets_an_axis(monkeypatch):
    monkeypatch.setattr(layers.Softmax, "permuted", lambda self, perm: self)


def writer_pads_the_wrong_side(monkeypatch):
    padded = products.padded

    def shifted(window, *rest):
        return padded(replace(window, padding=tuple((0, sum(p)) for p in window.padding)), *rest)

    monkeypatch.setattr(products, "padded", shifted)


def writer_loses_the_activation(monkeypatch):
    monkeypatch.setattr(products, "activated", lambda layer, *_: layer("NONE"))


def writer_shifts_zero_points(monkeypatch):
    written = flatbuffer._quantization

    def shifted(q):
        return written(replace(q, zero_points=(5,)) if q.zero_points == (3,) else q)

    monkeypatch.setattr(flatbuffer, "_quantization", shifted)


def writer_makes_a_file_that_does_not_load(monkeypatch):
    monkeypatch.setattr(flatbuffer, "version", lambda node: 99)


def legalisation_ignores_scales(monkeypatch):
    monkeypatch.setattr(legalize, "_pool", lambda op, node: None)


SOFTMAX = onnx_model(
    "(float[1, 4, 4, 4] x) => (y) { c = Conv(x, w) y = Softmax<axis = 1>(c) }",
    w=np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1),
)
SQUARE = quantised("r = MaxPool<kernel_shape = [1, 2], pads = [0, 0, 0, 1]>(a)", (1, 4, 4, 4))
POOL = quantised("r = AveragePool<kernel_shape = [2, 2]>(a)", IMAGE, (0.027, -7))


@pytest.mark.parametrize(
    ("sabotage", "model", "blamed"),
    [
        (reader_flips_the_kernel, float_network(), "'r'"),
        (reader_flips_the_kernel, conv(), "'y_q'"),
        (reader_rolls_the_bias, conv(), "'y_q'"),
        (layout_swaps_rows_and_columns, float_network(), "differs"),
        (layout_swaps_rows_and_columns, SQUARE, "differs"),
        (layout_forgets_an_axis, SOFTMAX, "'y'"),
        (writer_pads_the_wrong_side, conv(), "'y_q'"),
        (writer_loses_the_activation, float_network(), "'r'"),
        (writer_shifts_zero_points, conv(), "'y_q' differs by 2 steps"),
        (writer_makes_a_file_that_does_not_load, conv(), "cannot run the converted model"),
        (legalisation_ignores_scales, POOL, "'y_q'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_stage_fails_verification(sabotage, model, blamed, monkeypatch, tmp_path):
    convert(model, tmp_path / "sound.tflite")
    sabotage(monkeypatch)
    with pytest.raises(VerificationError, match=blamed):
        convert(model, tmp_path / "broken.tflite")
    assert not (tmp_path / "broken.tflite").exists()


@pytest.mark.parametrize(
    ("sabotage", "is_disputed"),
    [(reader_flips_the_kernel, True), (writer_loses_the_activation, False)],
)
def test_a_failure_says_if_the_source_is_disputed(sabotage, is_disputed, monkeypatch, tmp_path):
    sabotage(monkeypatch)
    with pytest.raises(VerificationError) as raised:
        convert(float_network(), tmp_path / "broken.tflite")
    assert ("samebits and ONNX Runtime that disagree" in str(raised.value)) == is_disputed


def test_a_wrong_interface_fails_verification(monkeypatch, tmp_path):
    wrong = Quantization.of(DType.INT8, 0.05, 3)
    monkeypatch.setattr(interface, "_requantized", lambda x, q: tosa.annotate(x, wrong))
    with pytest.raises(VerificationError):
        convert(conv(), tmp_path / "broken.tflite", io_type="int8")


def test_the_command_exits_1_and_keeps_the_file_only_if_asked(monkeypatch, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(conv())
    (out := tmp_path / "out.tflite").write_bytes(b"an earlier result")
    reader_rolls_the_bias(monkeypatch)
    outcome = samebits("convert", model, "-o", out)
    assert (outcome.status, out.read_bytes()) == (1, b"an earlier result")
    assert "Verification failed: 'y_q'" in outcome.stdout
    outcome = samebits("convert", model, "-o", out, "--keep-failed", "--json")
    assert (outcome.status, out.read_bytes()[4:8]) == (1, b"TFL3")
    assert outcome.json["written"] and not outcome.json["verification"]["passed"]


def test_a_tie_in_floats_is_not_a_failure(tmp_path):
    """Equal sums in two orders differ in their last bit, which decides the comparison."""
    weights = np.random.default_rng(0).standard_normal((300, 200), np.float32)
    model = onnx_model(
        """(float[1, 300] x) => (y) {
            a = MatMul(x, w) g = Gather<axis = 1>(x, order) b = MatMul(g, v) y = Greater(a, b) }""",
        w=weights,
        v=weights[::-1].copy(),
        order=np.arange(300)[::-1].copy(),
    )
    assert "layer by layer" in convert(model, tmp_path / "out.tflite").verification.method
