"""ATen operators against eager PyTorch. Each line is one output of its family's program."""

import math
import re

import pytest

from samebits.formats.pytorch.registry import COMPLEX_READERS, IGNORED, READERS, parameters_of
from tests.formats.pytorch.families import FAMILIES, expressions_of
from tests.formats.pytorch.programs import Function, check, randn, saved, torch

F, nn = torch.nn.functional, torch.nn
X = randn(2, 4, 6, 7)
N = (randn(2, 4, 6, 7).roll(1) * 4).long()

SLOW = ("complex", "functions", "products")  # the other tests in CI use the commonest of these


def family(name):
    return program_of(expressions_of(name))


def program_of(lines):
    scope = {"torch": torch, "F": F, "math": math}
    scope |= {"sdpa": F.scaled_dot_product_attention, "resize": F.interpolate}
    scope |= {"fft": torch.fft, "real": torch.view_as_real}

    def function(self, x, n):
        names = {"x": x, "n": n, "w": self.w, "k": self.k}
        if any(re.search(r"\bz\b", line) for line in lines):
            names["z"] = torch.complex(x, x.flip(0))
        return {x: torch.utils._pytree.tree_leaves(eval(x, scope, names)) for x in lines}

    return Function(function, w=randn(4, 4, 6, 7), k=randn(4, 4, 2, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in FAMILIES]
)
def test_as_exported(name):
    check(family(name), X, N)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "complex"])
def test_as_core_aten_on_cpu(name):
    program = torch.export.export(family(name), (X, N)).run_decompositions()
    check(family(name), X, N, content=saved(program), backend="cpu")


def test_sines_in_float64_keep_their_digits():
    x = torch.cat([randn(50).double() * 10.0**n for n in (-3, 0, 2, 6)])
    check(Function(lambda _, x: (x.sin(), x.cos())), x, tolerance=1e-15)


@pytest.mark.slow
def test_recurrent_layers():
    torch.manual_seed(0)
    layers = {
        "lstm": nn.LSTM(7, 3, 2, batch_first=True, bidirectional=True),
        "gru": nn.GRU(7, 3, bidirectional=True),
        "rnn": nn.RNN(7, 3, 2, nonlinearity="relu", bias=False),
        "lstm_cell": nn.LSTMCell(7, 3),
        "gru_cell": nn.GRUCell(7, 3),
    }

    def function(self, x):
        cells = self.lstm_cell(x[0], (x[1, :, :3], x[1, :, 3:6])), self.gru_cell(x[0], x[1, :, :3])
        return self.lstm(x), self.gru(x, x[:2, :, :3].contiguous()), self.rnn(x), cells

    check(Function(function, **layers), randn(3, 2, 7))


def test_the_defaults_are_those_of_the_schemas():
    """A file leaves out the arguments that have their default."""
    import torch.ao.quantization.fx._decomposed

    wrong = []
    for name, reader in (*READERS.items(), *COMPLEX_READERS.items()):
        library, operator, *only = name.split(".")
        packet, own = getattr(getattr(torch.ops, library), operator), parameters_of(reader.function)
        for overload in only or packet.overloads():
            for x in getattr(packet, overload)._schema.arguments[1:]:
                if x.name in own.keys() - IGNORED - {"dtype"} and x.has_default_value():
                    mine, theirs = own[x.name].default, x.default_value
                    if isinstance(theirs, list) and len({*theirs}) < 2:  # the same for each axis
                        theirs = theirs[0] if theirs else None if mine is None else ()
                    if mine != (0 if theirs == "valid" else theirs):
                        wrong.append(f"{name}.{overload}: {x.name} is {theirs!r}, not {mine!r}")
    assert not wrong, "\n".join(wrong)
