"""Aliases, names and values at which a reader is easily wrong without any error."""

import math

import pytest

import samebits
from tests.formats.pytorch.programs import Function, check, exported, feed, randn, torch

F = torch.nn.functional


def test_views_from_a_list_of_tensors_share_their_memory():
    def function(_, x):
        row, square, other = x[0] + 1, x + 1, x + 2
        grid, _ = torch.meshgrid(row, x[1], indexing="ij")
        _, spread = torch.broadcast_tensors(x, row)
        turned, total = torch.einsum("ij->ji", square), torch.einsum("ij->i", square)
        row.mul_(2)
        square.add_(1)
        torch.einsum("ii->i", other).zero_()
        torch.einsum("...j->j...", other)[0].neg_()
        return grid + 0, spread + 0, turned + 0, total, other

    check(Function(function), randn(3, 3))


def test_an_output_keeps_a_name_that_a_node_has_too():
    model = Function(lambda _, x: {"softmax": x.softmax(0), "add": x + 1})
    session = samebits.Session(exported(model, randn(3)), backend="reference")
    assert [y.name for y in session.outputs] == ["softmax", "add"]


def test_logarithms_of_powers_are_whole():
    x = torch.cat([2.0 ** torch.arange(-60, 60), 10.0 ** torch.arange(11)])
    check(Function(lambda _, x: (x.log2().floor(), x.log2().ceil(), x.log10().floor())), x)


def test_special_values():
    def function(_, x):
        a, b = x[:, None], x[None]
        return torch.hypot(a, b)[1:, 1:], a // b, F.hardshrink(x), F.softshrink(x)

    check(Function(function), torch.tensor([math.nan, 0, 3, -5, 1e30, math.inf, -math.inf]))


def test_a_scale_factor_counts_even_if_the_size_stays():
    check(
        Function(lambda _, x: F.interpolate(x, None, 1.2, "nearest-exact")),
        randn(1, 2, 4),
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: F.interpolate(x, scale_factor=2.2), "the scale factor 2.2"),
        (lambda _, x: x + torch.arange(0.5, 6, 1.5, dtype=torch.int32), "fractions"),
    ],
)
def test_what_depends_on_pytorchs_choice_of_kernel_is_refused(function, reason):
    content = exported(Function(function), x := randn(1, 1, 4, 4))
    with pytest.raises(samebits.UnsupportedError, match=reason):
        (session := samebits.Session(content, backend="reference")).run(feed(session, [x]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_arguments_that_choose_the_type_of_the_result(dtype):
    import torch.ao.quantization.fx._decomposed

    def function(m, x, q):
        ops, options = torch.ops.quantized_decomposed, {"out_dtype": getattr(torch, dtype)}
        return (
            ops.dequantize_per_tensor(q, 0.1, 3, -128, 127, torch.int8, **options),
            ops.dequantize_per_channel(q, m.scales, m.zeros, 0, -128, 127, torch.int8, **options),
            *(torch.bucketize(x, m.scales, out_int32=narrow) for narrow in (False, True)),
            *(torch.searchsorted(m.scales, x, out_int32=narrow) for narrow in (False, True)),
        )

    scales = torch.tensor([0.1, 0.7], dtype=torch.float64 if dtype == "float64" else None)
    model = Function(function, scales=scales, zeros=torch.tensor([3, -5]))
    q = torch.arange(-128, 128).to(torch.int8).reshape(2, -1)
    check(model, randn(9), q, tolerance=0)
