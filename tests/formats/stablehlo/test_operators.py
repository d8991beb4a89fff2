"""What JAX exports, against JAX. `testdata.py` has the breadth, and these cover what it lacks."""

from functools import partial

import numpy as np
import pytest

from samebits import InputError, Session
from samebits.ir.regions import all_nodes
from samebits.loader import Source
from tests.formats.stablehlo.exports import in_jax, jax_modules, normal, run, serialized
from tests.support.checks import assert_floats_agree, assert_same_bits

pytestmark = pytest.mark.usefixtures("in_process")

SPECIAL = np.array([0.0, -0.0, 1.5, -1.5, np.inf, -np.inf, np.nan, 1.5, 65504, 1e-7], np.float32)
INTEGERS = np.array([0, 1, -1, 7, -7, 31, 32, 100, 2**31 - 1, -(2**31)], np.int32)
IMAGE = normal(2, 7, 6, 4)
NHWC = ("NHWC", "HWIO", "NHWC")


def integer_edges(jax, jnp, lax):
    def function(a, b):
        pairs = a[:, None], b[None, :]
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        small = a.astype(np.int8)
        results = [each(*pairs) for each in (lax.div, lax.rem, *shifts)]
        return *results, -small, abs(small), small * small, lax.clz(small), lax.population_count(a)

    return function, INTEGERS, INTEGERS


def bits_of_floats(jax, jnp, lax):
    def function(x, n):
        cast, x = lax.bitcast_convert_type, jnp.nan_to_num(x, posinf=np.inf, neginf=-np.inf)
        halves = [cast(x.astype(dtype), np.uint16) for dtype in (np.float16, jnp.bfloat16)]
        floats = cast(halves[0], np.float16), cast(cast(x, np.int8), np.float32)
        return *halves, *floats, cast(n, np.uint8), lax.reduce_precision(x, 4, 2), x.astype(np.int8)

    return function, SPECIAL, INTEGERS


def indices_outside(jax, jnp, lax):
    def function(x, at):
        return (
            x.at[at].get(mode="clip"),
            x.at[:, at].get(mode="fill", fill_value=-1),
            x.at[at[:4]].set(x[:4] + 1),
            x.at[:, at].max(0.5),
            x.at[at % 3].apply(lambda y: y * 2),
            jnp.take_along_axis(x, at[:7, None] % 6, 1),
            jax.vmap(lambda row, n: lax.dynamic_slice(row, [n], [3]))(x, at[:7]),
            lax.dynamic_slice(x, at[2:4], (2, 3)),
            lax.dynamic_update_slice(x, x[:2, :3], at[7:9]),
        )

    return function, normal(7, 6), INTEGERS[[1, 4, 7, 2, 0, 3, 5, 8, 9]]


def sorting(jax, jnp, lax):
    def function(x, n):
        rows = jnp.stack([x, x[::-1]])
        return (
            jnp.sort(rows),
            jnp.argsort(rows, descending=True),
            jnp.argsort(rows, 0),
            lax.top_k(jnp.where(rows == rows, rows, 2), 8),
            lax.sort((n % 3, x, n), num_keys=2),
            jnp.argmax(rows, 1),
            jnp.argmin(n),
        )

    return function, SPECIAL, INTEGERS


def any_body(jax, jnp, lax):
    def last_positive(a, b):
        return lax.select(b > 0, b, a)

    def function(x, n):
        return (
            lax.reduce(n, np.int32(0), lax.bitwise_xor, (0,)),
            lax.reduce(x.reshape(2, -1), np.float32(0), last_positive, (1,)),
            lax.reduce_window(x, np.float32(0), last_positive, (1, 2, 3, 1), (1, 2, 1, 2), "SAME"),
            lax.reduce_window(x, np.inf, lax.min, (2, 2, 1, 1), (1,) * 4, "VALID", (1, 2, 1, 1)),
            lax.cummax(x, 1, reverse=True),
            lax.pad(x, 1.0, [(0, 0, 0), (-1, 2, 1), (1, -2, 2), (0, 0, 0)]),
        )

    return function, IMAGE, INTEGERS


def control_flow(jax, jnp, lax):
    def function(x, n):
        branches = [jnp.negative, jnp.abs, jnp.floor]
        halved = lax.while_loop(lambda y: y.max() > 0.1, lambda y: y / 2, x)
        return (
            [lax.switch(n[at], branches, x) for at in range(4)],
            lax.cond(n[1] > 0, lambda: x + 1, lambda: halved),
            lax.scan(lambda best, row: (jnp.maximum(best, row),) * 2, x[0], x, reverse=True),
            jax.random.bits(jax.random.key(n[3]), (5,)),
        )

    return function, normal(3, 4), INTEGERS


def integer_products(jax, jnp, lax):
    def function(x, w):
        wide = {"preferred_element_type": np.int32}
        return (
            lax.conv_general_dilated(x, w, (1, 2), "SAME", dimension_numbers=NHWC, **wide),
            jnp.einsum("abcd,abed->abce", x, x, **wide),
            jnp.einsum("abcd,efdg->gaebfc", x, w),
        )

    return function, (IMAGE * 50).astype(np.int8), (normal(3, 2, 4, 5) * 50).astype(np.int8)


def convolutions(jax, jnp, lax):
    def function(x, w):
        conv = partial(lax.conv_general_dilated, dimension_numbers=NHWC)
        return (
            conv(x, w, (1, 1), [(2, 1), (0, 3)], (2, 3), (2, 1)),
            conv(x, w, (2, 1), [(-1, 1), (1, 1)], (2, 1)),
            conv(x, w[:, :, :2], (2, 2), "SAME", feature_group_count=2),
            conv(x, w, (1, 1), "VALID", batch_group_count=2),
            lax.conv(x[0], w[0].T[:, :1].repeat(6, 1), (2,), "SAME"),
            jax.grad(
                lambda x: lax.reduce_window(x, -np.inf, lax.max, *[(1, 3, 2, 1)] * 2, "SAME").sum()
            )(x),
        )

    return function, IMAGE, normal(3, 2, 4, 6)


def special_functions(jax, jnp, lax):
    def function(x):
        each = lax.erf, lax.erfc, lax.lgamma, jnp.arctan, jnp.sinh, jnp.cbrt, jnp.tan, jnp.expm1
        return [function(x) for function in each], lax.cumlogsumexp(x), jnp.cumprod(x)

    return function, normal(20)


def layers(jax, jnp, lax):
    weights, channel, heads = normal(3, 3, 4, 4), normal(4), normal(4, 2, 3)

    def function(x):
        x = lax.conv_general_dilated(x, weights, (1, 1), "SAME", dimension_numbers=NHWC) + channel
        x = jax.nn.relu6((x - channel) * lax.rsqrt(channel**2 + 1) + channel)
        pool = partial(lax.reduce_window, window_dimensions=(1, 3, 3, 1), padding="SAME")
        pool = partial(pool, window_strides=(1, 2, 2, 1))
        x = pool(jax.nn.hard_swish(x), 0.0, lax.add) / pool(jnp.ones_like(x), 0.0, lax.add)
        x = pool(jax.nn.gelu(x, approximate=False), -np.inf, lax.max)
        x = jax.nn.leaky_relu(jax.nn.elu(jax.nn.gelu(x))).mean(1)
        x = jnp.einsum("btc,chd->bthd", jax.nn.sigmoid(x), heads) + heads[0]
        x = jax.nn.dot_product_attention(x, x, x, is_causal=True)
        return jax.nn.dot_product_attention(x, x[:, :, :1], x[:, :, 1:])

    return function, IMAGE


def recurrence(jax, jnp, lax):
    inward, onward = normal(4, 6), normal(6, 6)

    def function(x):
        def step(h, row):
            return (jnp.tanh(row @ inward + h @ onward),) * 2

        return lax.scan(step, jnp.zeros((2, 6)), x, reverse=True)

    return function, normal(5, 2, 4)


def gates(jax, jnp, lax):
    root = float(np.sqrt(2 / np.pi))

    def function(x):
        return (
            0.5 * x * (1 + lax.erf(x / 2**0.5)),
            0.5 * x * (1 + jnp.tanh(root * (x + 0.044715 * lax.pow(x, 3.0)))),
            x * 0.5 * (1 + jnp.tanh(x * root * (1 + 0.044715 * x * x))),
            x * lax.clamp(0.0, x / 6 + 0.5, 1.0),
            x * (jax.nn.relu6(x + 3) * (1 / 6)),
        )

    return function, np.linspace(-9, 9, 99, dtype=np.float32)


def symbolic(jax, jnp, lax):
    weights = normal(4, 4)

    def function(x, y):
        _, steps = lax.scan(lambda h, row: (jnp.tanh(h @ weights + row),) * 2, y, x.swapaxes(0, 1))
        scores = jax.nn.softmax(jnp.tril(x @ x.swapaxes(1, 2)))
        joined = jnp.concatenate([scores @ x, jnp.cumsum(x, 1)], 1)
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")
        return steps, pooled, joined.mean(1) + y, jnp.pad(x[:, 1:], 1).reshape(-1, 6)

    return function, normal(2, 5, 4), normal(2, 4)


SYMBOLIC_SHAPES = {"symbolic": ["b, t, 4", "b, 4"]}
EXACT = [integer_edges, bits_of_floats, indices_outside, sorting, any_body, control_flow]
EXACT += [integer_products]
EVERY_CASE = [*EXACT, convolutions, special_functions, layers, recurrence, gates, symbolic]


@pytest.mark.parametrize("case", EXACT)
def test_exact_operators_give_jax_s_bits(case):
    function, *arrays = case(*jax_modules())
    session = Session(serialized(function, *arrays), backend="reference")
    assert_same_bits(run(session, *arrays), in_jax(function, *arrays))


@pytest.mark.parametrize(
    "case", [convolutions, pytest.param(special_functions, marks=pytest.mark.slow)]
)
def test_operators_that_round_agree_with_jax(case):
    function, *arrays = case(*jax_modules())
    session = Session(serialized(function, *arrays), backend="reference")
    assert_floats_agree(run(session, *arrays), in_jax(function, *arrays), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*EXACT, convolutions, special_functions])
def test_cpu_has_the_bytes_of_reference(case):
    function, *arrays = case(*jax_modules())
    model = serialized(function, *arrays)
    assert_same_bits(*(run(Session(model, backend=x), *arrays) for x in ("cpu", "reference")))


def layers_of(model):
    nodes = all_nodes(Source(model).model.read())
    return [node.op.name for node in nodes if node.op.name not in ("RESHAPE", "TRANSPOSE")]


def test_layers_are_recovered():
    function, _ = layers(*jax_modules())
    model = serialized(function, IMAGE)
    assert layers_of(model) == [
        *("Convolution", "HardSwish", "AveragePooling", "Gelu", "MaxPooling", "GeluTanh", "Elu"),
        *("LeakyRelu", "Mean", "Sigmoid", "FullyConnected"),
        *("BatchMatMul", "Mul", "SELECT", "Softmax", "BatchMatMul"),
        *("SLICE", "SLICE", "BatchMatMul", "Mul", "Softmax", "BatchMatMul"),
    ]
    found = run(Session(model, backend="reference"), IMAGE)
    assert_floats_agree(found, in_jax(function, IMAGE), 1e-6)


def test_a_scan_projects_its_inputs_ahead_of_the_loop():
    function, x = recurrence(*jax_modules())
    model = serialized(function, x)
    assert layers_of(model)[:2] == ["FullyConnected", "WHILE_LOOP"]
    assert layers_of(model).count("FullyConnected") == 2
    assert_floats_agree(run(Session(model, backend="reference"), x), in_jax(function, x), 1e-6)


def test_every_spelling_of_a_gate_is_recovered():
    function, x = gates(*jax_modules())
    model = serialized(function, x)
    assert {"Gelu", "GeluTanh", "HardSwish"} <= {*layers_of(model)}
    assert not {"Tanh", "Clip", "MAXIMUM", "Maximum"} & {*layers_of(model)}
    assert_floats_agree(run(Session(model, backend="reference"), x), in_jax(function, x), 1e-6)


def test_a_gate_that_departs_anywhere_stays_as_it_is():
    jax, jnp, _ = jax_modules()

    def gate(x):
        return 0.5 * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    def function(x):
        return (
            x * jnp.where(abs(3 * x - 1) < 1e-5, 0, gate(x)),
            x * (gate(x) + jnp.exp(-((3e5 * x - 1e5) ** 2))),
            x * jnp.maximum(gate(x), 1e-7),
            x * (gate(x) + 1e-7),
            x * jnp.where(x > 1e32, 0, gate(x)),
            x * jax.nn.hard_sigmoid(x + 2.0**23 - 2.0**23),
        )

    x = np.float32([1 / 3, -1e9, 1e33, 2.25])
    session = Session(model := serialized(function, x), backend="reference")
    assert not {"GeluTanh", "HardSwish"} & {*layers_of(model)}
    notch, bump, floor, raised, far, rounded = run(session, x)
    # The first three are rounded to float32, and 0.5435 is written to four digits.
    assert (notch[0], far[2], rounded[3]) == pytest.approx((0, 0, 2.25 * 5 / 6))
    assert (bump[0], floor[1], raised[1]) == pytest.approx((0.5435, -100, -100), 1e-3)


def test_a_nan_whose_sign_would_decide_the_order_is_an_error():
    *_, lax = jax_modules()
    x = np.float32([1, 3, 2])
    session = Session(serialized(lambda x: lax.top_k(x, 1), x), backend="reference")
    assert run(session, x)[1] == [1]
    with pytest.raises(InputError, match="must not be NaN"):
        run(session, np.float32([1, -np.nan, 2]))


def test_what_only_resembles_a_layer_stays_as_it_is():
    jax, jnp, lax = jax_modules()

    def function(x):
        powers = jnp.exp(x - x.max(0))
        cubic = jnp.tanh(0.7978846 * (x + 0.0447 * x**3))
        notched = jnp.where(abs(x - 0.3333) < 1e-6, 0, jax.nn.hard_sigmoid(x))
        total = lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME")
        transposed = powers / powers.sum(1)  # its sums are broadcast along the other axis
        return x * (0.5 * (1 + cubic)), x * notched, total / 3, x.sum(0) / 3, transposed

    x = normal(4, 4)
    x[0, 0] = 0.3333
    model = serialized(function, x)
    assert not {"GeluTanh", "HardSwish", "AveragePooling", "Mean", "Softmax"} & {*layers_of(model)}
    assert_floats_agree(run(Session(model, backend="reference"), x), in_jax(function, x), 1e-6)


@pytest.mark.slow
def test_symbolic_dimensions_share_one_program(caplog):
    function, *_ = symbolic(*jax_modules())
    sizes = [(2, 5), (3, 8), (5, 3)]
    calls = [(normal(batch, length, 4), normal(batch, 4)) for batch, length in sizes]
    session = Session(serialized(function, *calls[0], shapes=SYMBOLIC_SHAPES["symbolic"]))
    assert [x.shape for x in session.inputs] == [("b", "t", 4), ("b", 4)]
    for arrays in calls[:1]:
        assert_floats_agree(run(session, *arrays), in_jax(function, *arrays), 1e-6)
    with caplog.at_level("INFO", "samebits"):
        for arrays in calls[1:]:
            assert_floats_agree(run(session, *arrays), in_jax(function, *arrays), 1e-6)
    assert not caplog.records
    with pytest.raises(InputError, match="'b'"):
        run(session, calls[0][0], calls[1][1])
