"""A converted TFLite file has its source's signatures, and stores its weights as compactly."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from samebits import SamebitsError, VerificationError, convert
from samebits.formats.tflite import merging
from samebits.tools.convert import tflite as exporter
from tests.support import signature_models
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import const, edited, op, subgraph, tensor, tflite_model

WEIGHTS = np.random.default_rng(0).standard_normal((200, 100), np.float32)


def two_signatures(first="prefill", second="decode", last="NEG"):
    """They share their weights, and each has one key for an input and an output."""

    def layer(rows, function):
        x = tensor("float32", [rows, 100], name="x", shapeSignature=[-1, 100])
        hidden, y = (tensor("float32", [rows, 200], name=name) for name in "hy")
        return op("FULLY_CONNECTED", [x, const(WEIGHTS), None], hidden), op(function, [hidden], y)

    def sign(model):
        model.signatureDefs = []
        for key, at in filter(lambda x: x[0], ((second, 1), (first, 0))):
            sides = model.subgraphs[at].inputs, model.subgraphs[at].outputs
            keys = ([schema.TensorMapT("state", int(side[0]))] for side in sides)
            model.signatureDefs.append(schema.SignatureDefT(*keys, key, at))

    return edited(tflite_model(*layer(4, "RELU"), subgraphs=[subgraph(*layer(1, last))]), sign)


@pytest.mark.parametrize("keys", [("prefill", "decode"), (None, "serving_default")])
def test_signatures_keep_their_keys_their_free_sizes_and_one_copy_of_the_weights(keys, tmp_path):
    report = convert(model := two_signatures(*keys), out := tmp_path / "out.tflite")
    before, after = Interpreter(model_content=model), Interpreter(str(out))
    assert after.get_signature_list() == before.get_signature_list()
    for key in filter(None, keys):
        a, b = (x.get_signature_runner(key)(state=WEIGHTS[:7])["state"] for x in (before, after))
        np.testing.assert_array_equal(a, b)
    assert report.size < 1.1 * WEIGHTS.nbytes


def test_a_note_on_another_signature_says_how_options_reach_it(tmp_path):
    report = convert(two_signatures(), tmp_path / "out.tflite", shapes={"x": (2, 100)})
    (note,) = (x for x in report.notices if "stay free" in x)
    assert note.startswith("in the signature 'decode'") and "alone with --signature" in note


def test_signatures_share_their_variables(tmp_path):
    convert(signature_models.accumulator(), out := tmp_path / "out.tflite")
    litert = Interpreter(str(out), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    assert signature_models.told_by(litert) == signature_models.told_by()


def test_a_signature_without_outputs_is_not_passed_off_as_compared(tmp_path):
    report = convert(signature_models.accumulator(), tmp_path / "out.tflite", signature="double")
    assert "only that the file runs" in report.notices[-1]


def test_variables_that_are_no_longer_shared_fail_verification(monkeypatch, tmp_path):
    def rename(model):
        for at, graph in enumerate(model.subgraphs[:2]):
            options = (x.builtinOptions for x in graph.operators)
            for handle in (x for x in options if isinstance(x, schema.VarHandleOptionsT)):
                swapped = {b"total": b"count", b"count": b"total"}
                handle.sharedName = swapped[handle.sharedName] if at else handle.sharedName

    monkeypatch.setattr(exporter, "merged", lambda *x: edited(merging.merged(*x), rename))
    with pytest.raises(VerificationError, match="differs"):
        convert(signature_models.accumulator(), tmp_path / "out.tflite")


def test_a_refusal_names_the_signature(tmp_path):
    with pytest.raises(SamebitsError, match="in the signature 'decode'"):
        convert(two_signatures(last="HASHTABLE_SIZE"), tmp_path / "out.tflite")


def test_float16_weights_of_a_tflite_file_stay_so(tmp_path):
    x, weights, y = (tensor("float32", shape) for shape in ([1, 100], [200, 100], [1, 200]))
    model = tflite_model(
        op("DEQUANTIZE", [const(WEIGHTS.astype(np.float16))], weights),
        op("FULLY_CONNECTED", [x, weights, None], y),
    )
    assert convert(model, tmp_path / "out.tflite").size < 0.55 * WEIGHTS.nbytes


@pytest.mark.parametrize(("stored", "computed"), [(1, 1), (10, 1), (10, 10)])
def test_a_tied_table_is_stored_once_in_its_own_type(stored, computed, tmp_path):
    table = WEIGHTS.astype(np.float32 if stored == 1 else np.float16)
    model = onnx_model(
        f"""(int64[1, 3] ids) => (y) {{
            t = Cast<to = {computed}>(table)
            e = Gather(t, ids) w = Transpose(t) y = MatMul(e, w) }}""",
        table=table,
    )
    assert convert(model, tmp_path / "out.tflite").size < 1.25 * table.nbytes
