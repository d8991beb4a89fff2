"""`--for micro` writes other forms for those that TFLite Micro runs wrongly."""

import pytest

from samebits import VerificationError, convert
from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import operators
from samebits.formats.tflite.writer import movement
from samebits.ir import constant
from tests.formats.tflite.test_micro import FORM_CASES
from tests.support.tflite_models import op, tensor, tflite_model

pytest.importorskip("tflite_micro")

FAULTY = ["padded-batches", "narrow-bias", "rescaling-relu6", "rescaling-tanh", "int16-greater"]


@pytest.mark.parametrize("name", [*FAULTY, "activated-ADD", "channel-scales"])
def test_a_faulty_form_is_mended(name, tmp_path):
    model = tflite_model(*FORM_CASES[name].operators)
    assert any(map(micro.faults, operators(model)))
    report = convert(model, tmp_path / "out.tflite", target="micro")
    assert {c.runner for c in report.verification.comparisons} >= {"micro"}


def test_a_failure_names_the_first_tensor_that_differs(monkeypatch, tmp_path):
    x, padded, y = (tensor("float32", [n], name=name) for n, name in ((2, "x"), (3, "p"), (3, "y")))
    model = tflite_model(op("PAD", [x, [[1, 0]]], padded), op("NEG", [padded], y))
    builtin = movement.builtin
    monkeypatch.setattr(
        movement,
        "builtin",
        lambda code, y, x, pads: builtin(code, y, x, constant(pads.data[:, ::-1])),
    )
    with pytest.raises(VerificationError, match="'p' differs"):
        convert(model, tmp_path / "out.tflite", target="micro")
