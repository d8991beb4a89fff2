import re
from pathlib import Path

import numpy as np
import pytest

from samebits import InputError, Session, UnsupportedError, custom_operator
from samebits.formats.onnx.custom import CUSTOM_OPERATORS
from tests.support.command import samebits
from tests.support.paths import ROOT

X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def forget_operators():
    yield
    CUSTOM_OPERATORS.clear()


def model(node):
    header = '<ir_version: 10, opset_import: ["": 13, "my": 1]>'
    return f"{header} test (float[4] x) => (y) {{ {node} }}".encode()


def test_attributes_constants_and_several_outputs():
    @custom_operator("my", "Halves")
    def halves(op, x, *, gain=1.0):
        low, high = op.Split(op.Mul(x, gain), outputs=2, num_outputs=2)
        return op.Gather(low, [1, 0]), op.Add(high, np.ones(high.shape))

    session = Session(
        model("a, b = my.Halves<gain=2.0>(x) y = Concat<axis=0>(a, b)"), backend="reference"
    )
    assert session.run({"x": X})["y"].tolist() == [2, 0, 5, 7]
    with pytest.raises(UnsupportedError, match=r"my\.Halves with the attribute other"):
        Session(model("y, b = my.Halves<other=1>(x)"))


def test_a_new_definition_is_compiled_anew():
    for factor in (2, 3):
        custom_operator("my", "Scale")(lambda op, x, factor=factor: op.Mul(x, factor))
        assert Session(model("y = my.Scale(x)")).run({"x": X})["y"][1] == factor


def test_mistakes_in_a_definition():
    custom_operator("my", "Broken")(lambda op, x: op.Ad(x, x))
    with pytest.raises(InputError, match=r"my\.Broken failed .* no operator Ad"):
        Session(model("y = my.Broken(x)"))
    with pytest.raises(InputError, match="domain of your own"):
        custom_operator("", "Relu")


def test_a_broken_plugin(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("import samebits\nsamebits.missing\n")
    outcome = samebits("run", "model.onnx", "--plugin", plugin)
    assert outcome.status == 2 and "at line 2" in outcome.stderr


def test_the_worked_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/onnx.md").read_text()
    for name, text in re.findall(r"```\w*\n(# (?:\S+))\n(.*?)```", page, re.DOTALL):
        Path(name[2:]).write_text(text)
    commands = re.findall(r"^samebits (.*--plugin add_eye_like.py)$", page, re.MULTILINE)
    assert len(commands) == 3
    assert "my.domain.AddEyeLike" in samebits("run", "custom.onnxtxt").stderr
    for command in commands:
        outcome = samebits(*command.split())
        assert outcome.status == 0, outcome.stdout + outcome.stderr
