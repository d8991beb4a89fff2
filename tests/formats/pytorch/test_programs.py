"""Whole programs: names, sizes that vary, writes in place, state, control flow and narrow types."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import samebits
from tests.formats.pytorch.programs import (
    Function,
    array,
    assert_close,
    check,
    eager,
    exported,
    feed,
    randn,
    saved,
    torch,
)
from tests.support.command import samebits as command

F, nn, Dim = torch.nn.functional, torch.nn, torch.export.Dim
Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


def small_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*layers, nn.ReLU6(), nn.Flatten(), nn.Linear(32, 5)).eval()


def test_nested_and_keyword_arguments_get_their_own_names():
    class Model(nn.Module):
        def forward(self, X, pair, rest, flag, *, scale):
            return {"sum": X + pair.left, "parts": [pair.right * scale, None, rest["a"][0], 3]}

    x = [randn(2 + at)[:2].clone() for at in range(5)]
    arguments = x[0], Pair(x[1], x[2]), {"a": [x[3]]}, True
    session = samebits.Session(
        torch.export.export(Model(), arguments, {"scale": x[4]}), backend="reference"
    )
    assert [x.name for x in session.inputs] == ["X", "pair_left", "pair_right", "rest_a_0", "scale"]
    found = session.run(feed(session, x))
    assert list(found) == ["sum", "parts_0", "parts_2", "parts_3"]
    assert_close(found, list(map(array, (x[0] + x[1], x[2] * x[4], x[3], 3))))


def test_a_module_is_told_to_be_exported():
    with pytest.raises(samebits.InputError, match=r"not Linear\. Pass torch\.export\.export"):
        samebits.Session(nn.Linear(1, 1))


def varying(self, x, y):
    batch, length, _ = x.shape
    heads = self.project(x).view(batch, length, 2, 4).transpose(1, 2)
    seen = (y[:, :length] > -1)[torch.arange(batch)[:, None, None, None], torch.arange(length)]
    mixed = F.scaled_dot_product_attention(heads, heads, heads, seen)
    at = torch.arange(length)[:, None] / length
    return mixed.transpose(1, 2).reshape(batch, length, -1) + at + y[:, 1::2, None], length + 1


@pytest.fixture(scope="module")
def dynamic():
    model = Function(varying, project=nn.Linear(3, 8))
    batch, length = Dim("batch"), Dim("length", min=3, max=40)
    shapes = (({0: batch, 1: length}, {0: batch, 1: 2 * length}),)
    return model, exported(model, randn(2, 5, 3), randn(2, 10), dynamic_shapes=shapes)


def test_one_program_serves_every_size(dynamic, monkeypatch):
    model, content = dynamic
    session, read = samebits.Session(content), samebits.formats.model.Model.read
    readings = []
    monkeypatch.setattr(
        "samebits.formats.model.Model.read", lambda *x: readings.append(x) or read(*x)
    )
    for batch, length in (3, 7), (2, 40), (5, 4):
        inputs = randn(batch, length, 3), randn(batch, 2 * length)
        assert_close(session.run(feed(session, inputs)), eager(model, *inputs))
    assert len(readings) == 1


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((2, 41, 3), (2, 82), "axis 1 of 'inputs_0' is 41, but .* exported for 3 to 40"),
        ((2, 5, 3), (2, 11), "axis 1 of 'inputs_1' is 11, where the program expects 10"),
    ],
)
def test_sizes_that_pytorch_refuses_are_refused(dynamic, x, y, message):
    session = samebits.Session(dynamic[1], backend="reference")
    with pytest.raises(samebits.InputError, match=message):
        session.run(feed(session, (randn(*x), randn(*y))))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_branch_on_a_size_holds_only_where_it_was_traced(strict):
    class Model(nn.Module):
        def forward(self, flag, x, more):
            return x + more["y"].sum() if x.shape[0] % 3 == 0 and more["y"].shape[0] != 7 else -x

    shapes = {"flag": None, "x": {0: Dim.AUTO}, "more": {"y": {0: Dim.AUTO}}}
    program = torch.export.export(
        Model(), (3, randn(6), {"y": randn(4)}), dynamic_shapes=shapes, strict=strict
    )
    session = samebits.Session(program, backend="reference")
    assert session.run(feed(session, (torch.ones(9), torch.ones(2))))["output"].tolist() == [3] * 9
    for sizes in (8, 2), (9, 7):
        with pytest.raises(samebits.InputError, match="was exported for inputs with"):
            session.run(feed(session, map(randn, sizes)))


def writes(self, x, at):
    y = x.clone()
    row, flat, copied = y[1], y.view(-1), y.t().reshape(-1)
    same, cast, dropped = y.reshape(2, 12), y.to(torch.float32), F.dropout(y, training=False)
    before = row * 1
    y[:, 1:3] += 1
    y.t()[0].mul_(2)
    y[::3, ::2] = x[:2, :3]
    y.diagonal().zero_()
    y[y > 1] = -5
    y[at, 4] = 7.0
    y.chunk(2, 1)[1].relu_()
    flat[5:9].clamp_(max=0.1)
    copied.fill_(3)
    with torch.no_grad():
        same[1, -1] = 9
    mask = x > 0
    mask &= y > 0
    x.add_(1)
    row = row.clone().unsqueeze_(0)
    return y, row, before, flat, copied, cast, dropped, mask, x * 2


def test_a_write_reaches_every_view():
    check(Function(writes), randn(4, 6), torch.tensor([3, -4]))


def remembers(self, x, at):
    self.total += x.sum()
    self.cache[:, at] = x
    self.recent.copy_(torch.cat([self.recent[1:], x[0, :1]]))
    return self.cache.cumsum(1) + self.total + self.fixed, self.recent * 1


def stateful():
    buffers = {"total": torch.tensor(2.0), "cache": randn(2, 5), "recent": randn(3)}
    return Function(remembers, **buffers, fixed=randn(5))


@pytest.mark.parametrize("functional", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_written_buffers_are_state(functional):
    calls = [(randn(2, 1) + at, torch.tensor([at])) for at in (0, 3, 1)]
    program = torch.export.export(stateful(), calls[0])
    session = samebits.Session(
        program.run_decompositions() if functional else program, backend="reference"
    )
    for model in stateful(), stateful():
        for inputs in calls:
            assert_close(session.run(feed(session, inputs)), eager(model, *inputs))
        session.reset()


def decides(self, x, n):
    y = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: x.cos(), (x,))
    count, z = torch.while_loop(
        lambda i, z: i < n, lambda i, z: (i + 1, z * 0.5 + x), (torch.tensor(0), y)
    )
    torch._check((length := n.item()) >= 0)
    torch._check(length <= 3)
    return z * count.item(), x[:length]


@pytest.mark.slow
def test_control_flow_and_numbers_from_tensors():
    model = Function(decides, layer=nn.Linear(3, 3))
    content = exported(model, randn(3), torch.tensor(2))
    for x, n in (randn(3).abs(), 3), (-randn(3).abs(), 1):
        check(model, x, torch.tensor(n), content=content, backend="cpu")


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_narrow_floats_round_where_pytorch_rounds(dtype):
    """Each operator computes in float32 and rounds once, so single ones give PyTorch's bits."""

    def function(self, x):
        return x * 0.1, x + x.flip(0), F.silu(x), self.norm(x), self.layer(x), x.softmax(1)

    torch.manual_seed(0)
    model = Function(function, layer=nn.Linear(8, 4), norm=nn.LayerNorm(8)).to(dtype)
    check(model, randn(3, 8).to(dtype), tolerance=0)


def quantised(**options):
    quantize_pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(**options))
    x = randn(2, 3, 8, 8)
    model = quantize_pt2e.prepare_pt2e(
        torch.export.export(small_network(), (x,)).module(), quantizer
    )
    model(x)
    model = quantize_pt2e.convert_pt2e(model)
    return saved(torch.export.export(model, (x,))), x, array(model(x))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"reduce_range": True}, {"is_dynamic": True}])
def test_pt2e(options, tmp_path):
    content, x, expected = quantised(**options)
    session = samebits.Session(content)
    # No value of this input lies so near a tie that the two quantise it apart.
    assert_close(session.run(feed(session, [x])), [expected], 1e-3)
    assert samebits.diff(content, "@reference").verdict in ("identical", "rounding")
    report = samebits.convert(content, tmp_path / "model.tflite")
    assert "against PyTorch" in report.verification.method
    if not options.get("is_dynamic"):
        assert "layer by layer" in report.verification.method
        assert not any("conv2d" in name for name in report.float_parts)


@pytest.mark.slow
def test_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = ({0: Dim("batch")},)
    path = tmp_path / "model.pt2"
    path.write_bytes(exported(small_network(), randn(2, 3, 8, 8), dynamic_shapes=shapes))
    np.savez("data.npz", input=array(randn(16, 3, 8, 8)))
    for line in (
        "run model.pt2",
        "inspect model.pt2",
        "check model.pt2 --for litert",
        "convert model.pt2 -o model.tflite",
        "convert model.pt2 -o model.tosa",
        "quantize model.pt2 --data data.npz -o int8.tflite",
        "diff model.pt2",
        "diff model.pt2 model.tflite",
        "diff int8.tflite model.pt2",
        "eval model.pt2 model.pt2@cpu --data data.npz",
        "compile model.pt2 -o library --shape input=1..4x3x8x8",
        "bench model.pt2 --vs",
    ):
        result = command(*line.split())
        assert result.status == 0, (line, result)


@pytest.mark.slow
def test_state_converts_and_is_compared(tmp_path):
    content = exported(stateful(), randn(2, 1), torch.tensor([1]))
    report = samebits.convert(content, tmp_path / "model.tflite")
    assert samebits.diff(content, report.path).verdict in ("identical", "rounding")


@pytest.mark.slow
def test_only_the_runner_needs_pytorch(tmp_path):
    (tmp_path / "model.pt2").write_bytes(exported(small_network(), randn(1, 3, 8, 8)))
    script = "import sys; sys.modules['torch'] = None; from samebits.cli import main; main()"

    def without_torch(line):
        arguments = [sys.executable, "-c", script, *line.split()]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)

    assert without_torch("run model.pt2").returncode == 0
    converted = without_torch("convert model.pt2 -o model.tflite")
    assert converted.returncode == 0
    assert "PyTorch did not verify it" in converted.stdout + converted.stderr
    refused = without_torch("diff model.pt2 model.tflite")
    assert 'PyTorch is not installed. Run `pip install "samebits[torch]"`.' in refused.stderr
