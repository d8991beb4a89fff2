"""Large initialisers are read where they lie in the file."""

import numpy as np
import onnx
import pytest

from samebits import InvalidModelError, Session, formats
from samebits.formats.onnx import surgery
from samebits.formats.onnx.embedded import parse_in_place
from tests.support.onnx_models import onnx_model

TABLE = np.arange(1 << 15, dtype="f4")
MODEL = onnx_model("(int64[1] i) => (y) {a = Gather(w, i) y = Add(a, b)}", w=TABLE, b=TABLE[:1])


def test_no_copy_is_made_and_nothing_else_changes():
    model = formats.parse(MODEL)
    array = model.tensors.array(model.proto.graph.initializer[0])
    assert np.shares_memory(array, np.frombuffer(MODEL, "u1")) and np.array_equal(array, TABLE)
    assert surgery.serialized(*surgery.opened(MODEL, None)) == MODEL


def test_nor_of_a_constant_in_a_branch_or_of_a_list_of_floats():
    table = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, TABLE.shape, TABLE.tolist())
    branch = "g () => (float[n] z) {z = Constant<value = float[1] {0}>()}"
    graph = f"(bool c) => (y) {{y = If<then_branch = {branch}, else_branch = {branch}>(c)}}"
    proto = onnx.load_from_string(onnx_model(graph))
    for each in proto.graph.node[0].attribute:
        each.g.node[0].attribute[0].t.CopyFrom(table)
    assert parse_in_place(content := proto.SerializeToString()).ByteSize() < 1000
    assert np.array_equal(Session(content, backend="reference").run({"c": True})["y"], TABLE)


@pytest.mark.parametrize("length", [TABLE.size - 1, TABLE.size + 1])
def test_data_must_fit_its_shape(length):
    proto = onnx.load_from_string(MODEL)
    proto.graph.initializer[0].dims[0] = length
    with pytest.raises(InvalidModelError, match="does not hold what its shape needs"):
        Session(proto, backend="reference")


@pytest.mark.parametrize("length", [3, 1000, len(MODEL) - 70])
def test_a_truncated_file_is_refused(length):
    with pytest.raises(InvalidModelError, match="truncated"):
        Session(MODEL[:length])
