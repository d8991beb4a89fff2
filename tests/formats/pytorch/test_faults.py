"""Export faults, planted in the ONNX or TFLite file, are traced to their module and line."""

import copy
import inspect

import numpy as np
import onnx
import pytest

import samebits
from tests.formats.pytorch.programs import exported, randn, torch
from tests.support.marks import slow_except

F, nn = torch.nn.functional, torch.nn
X = randn(1, 3, 12, 12)


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8, eps=1e-3)
        self.act, self.pool = nn.ReLU6(), nn.AvgPool2d(3, 2, 1, count_include_pad=False)
        self.refine, self.up = nn.Conv2d(8, 8, 3, padding=1), nn.Upsample(4, mode="bilinear")
        self.norm.running_var.uniform_(0.002, 0.02)

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)
        x = self.act(x)
        x = self.pool(x)
        x = self.refine(x)
        return self.up(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.expand, self.act, self.shrink = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)
        self.scale = 0.7

    def forward(self, x):
        y = self.norm(x)
        query = self.query(y)
        key = self.key(y)
        mixed = F.scaled_dot_product_attention(query[None], key[None], y[None], scale=self.scale)
        y = self.expand(x := x + mixed[0])
        y = self.act(y)
        return x + self.shrink(y)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = Stem(), nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 6)

    def forward(self, x):
        x = self.blocks(self.stem(x).flatten(2).transpose(1, 2))
        x = self.head(x)
        return x.softmax(-1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Network().eval()


@pytest.fixture(scope="module")
def pt2(model):
    return exported(model, X)


def to_onnx(model, **options):
    return torch.onnx.export(model, (X,), verbose=False, **options).model_proto


@pytest.fixture(scope="module")
def sound_onnx(model):
    return to_onnx(model)


def assert_traced(report, module, kind, statement, cause):
    """The first fault blames the one module, or at most a convolution and its batch norm."""
    assert report.verdict == "diverged", report
    lines, first = inspect.getsourcelines(kind.forward)
    (number,) = (first + at for at, line in enumerate(lines) if statement in line)
    fault = report.faults[0]
    source = fault.a_source or fault.b_source
    places = {(node.rpartition("/")[0], line) for node, line in source.items()}
    assert (module, f"{__file__}:{number}") in places, report
    assert {name for name, _ in places} <= {module, "stem.norm" * (module == "stem.conv")}, report
    assert f"{__file__}:{number}" in str(report)
    assert (fault.cause, fault.proved) == (cause, True), report


def _attribute(operator, which, **values):
    def plant(graph):
        node = [x for x in graph.node if x.op_type == operator][which]
        kept = [x for x in node.attribute if x.name not in values]
        del node.attribute[:]
        node.attribute.extend([*kept, *map(onnx.helper.make_attribute, values, values.values())])

    return plant


def _weights(name, change):
    def plant(graph):
        (tensor,) = (x for x in graph.initializer if x.name == name)
        values = np.ascontiguousarray(change(onnx.numpy_helper.to_array(tensor)))
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))

    return plant


IN_ONNX = {
    "pads": (_attribute("Conv", 0, pads=[0, 0, 1, 1]), "stem.conv", Stem, "self.conv(", "padding"),
    "pool": (
        _attribute("AveragePool", 0, count_include_pad=1),
        *("stem.pool", Stem, "self.pool(", "padding"),
    ),
    "corners": (
        _attribute("Resize", 0, coordinate_transformation_mode="align_corners"),
        *("stem.up", Stem, "self.up(", "resize-mode"),
    ),
    "epsilon": (
        _attribute("LayerNormalization", 1, epsilon=0.1),
        *("blocks.1.norm", Block, "self.norm(", "parameter"),
    ),
    "axis": (_attribute("Softmax", -1, axis=1), "", Network, "softmax", "axis"),
    "kernel": (
        _weights("stem.refine.weight", lambda x: x[..., ::-1, ::-1]),
        *("stem.refine", Stem, "self.refine(", "weight-layout"),
    ),
    "bias": (
        _weights("blocks.1.expand.bias", np.zeros_like),
        *("blocks.1.expand", Block, "self.expand(", "bias-missing"),
    ),
}


@pytest.mark.slow
def test_a_sound_export_passes(pt2, sound_onnx):
    assert samebits.diff(pt2, sound_onnx).verdict == "rounding"


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_ONNX)
def test_in_onnx(pt2, sound_onnx, name):
    plant, *place = IN_ONNX[name]
    plant((faulty := copy.deepcopy(sound_onnx)).graph)
    assert_traced(samebits.diff(pt2, faulty), *place)


@pytest.mark.slow
def test_in_the_exporter_itself(model, pt2):
    from onnxscript import opset18

    def gelu(x, approximate="none"):
        return opset18.Relu(x)

    faulty = to_onnx(model, custom_translation_table={torch.ops.aten.gelu.default: gelu})
    assert_traced(samebits.diff(faulty, pt2), "blocks.0.act", Block, "self.act(", "activation")


def _transposed(model):
    model.blocks[1].key.weight.data = model.blocks[1].key.weight.data.t().contiguous()


IN_TFLITE = {
    "clamp": (
        lambda model: setattr(model.stem, "act", nn.ReLU()),
        *("stem.act", Stem, "self.act(", "activation"),
    ),
    "norm": (
        lambda model: setattr(model.stem.norm, "eps", 1e-5),
        *("stem.norm", Stem, "self.norm(", "parameter"),
    ),
    "scale": (
        lambda model: setattr(model.blocks[0], "scale", 1.4),
        *("blocks.0", Block, "scaled_dot", "parameter"),
    ),
    "transposed": (_transposed, "blocks.1.key", Block, "self.key(", "weight-layout"),
}


@pytest.mark.parametrize("name", slow_except(["clamp"], IN_TFLITE))
def test_in_tflite(model, pt2, tmp_path, name):
    plant, *place = IN_TFLITE[name]
    plant(twin := copy.deepcopy(model))
    report = samebits.convert(exported(twin, X), tmp_path / "model.tflite")
    assert "against PyTorch" in report.verification.method
    assert_traced(samebits.diff(pt2, report.path), *place)


@pytest.mark.slow
def test_pytorch_is_the_oracle_and_not_our_reading(pt2, tmp_path, monkeypatch):
    readers = samebits.formats.pytorch.registry.READERS
    monkeypatch.setitem(readers, "aten.gelu", readers["aten.silu"])
    with pytest.raises(samebits.VerificationError, match=r"blocks.0.act/gelu.* PyTorch"):
        samebits.convert(pt2, tmp_path / "model.tflite", keep_failed=True)
    assert samebits.diff(pt2, tmp_path / "model.tflite").verdict == "diverged"
