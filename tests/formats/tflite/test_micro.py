"""The table of what TFLite Micro runs, against the real one, and the default that it decides."""

import copy
import faulthandler
import multiprocessing
import signal
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import numpy as np
import pytest

from samebits import SamebitsError, Session
from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import operators
from samebits.loader import Source
from samebits.runners import Job, runner_named
from tests.formats.tflite import test_operators, test_recurrent
from tests.formats.tflite.oracles import Case, assert_agree, f, feeds, noise, ours, theirs
from tests.formats.tflite.test_operators import FORMS, t
from tests.support.checks import assert_same_bits
from tests.support.command import samebits
from tests.support.tflite_models import const, op, subgraph, tensor, tflite_model

BROADCASTING = "ADD SUB MUL DIV MAXIMUM SQUARED_DIFFERENCE PRELU FLOOR_DIV EQUAL LESS"
COMPARISONS = ("EQUAL", "LESS", "GREATER")


def q(*shape):
    return t("int8", *shape)


def case(kind, inputs, outputs, given=(), **options):
    return Case(None, op(kind, inputs, outputs, **options), given=given)


def dense(x, y, zero_point=0, dtype="int8"):
    weights = const(noise((y.shape[1], x.shape[1]), dtype), 0.001, zero_point)
    return case("FULLY_CONNECTED", [x, weights, None], y)


def transposed(bias):
    weights, offsets = const(noise((2, 2, 2, 3), "int8"), 0.001), const(bias, 0.00037 * 0.001)
    operands = [[1, 4, 4, 2], weights, t("int16", 1, 2, 2, 3), offsets]
    return case("TRANSPOSE_CONV", operands, t("int16", 1, 4, 4, 2), strideH=2, strideW=2)


def to_batches(padding):
    rows = (4 + padding) // 2
    return case(
        "SPACE_TO_BATCH_ND", [q(1, 4, 2, 3), [2, 1], [[padding, 0], [0, 0]]], q(2, rows, 2, 3)
    )


def joined(count):
    return case("CONCATENATION", [q(2) for _ in range(count)], q(2 * count))


def pair():
    return t("int32", 2)


FORM_CASES = {
    "stored-fill": case("FILL", [[2, 3], f()], f(2, 3)),
    "computed-fill": case("FILL", [pair(), f()], f(2, 3), given=[[2, 3], 1]),
    "computed-transpose": case("TRANSPOSE", [f(2, 3), pair()], f(3, 2), given=[[1, 0]]),
    "computed-size": case("RESIZE_BILINEAR", [f(1, 2, 2, 1), pair()], f(1, 3, 3, 1), [[3, 3]]),
    "int64-indices": case("GATHER", [f(5, 3), np.int64([3, 1])], f(2, 3)),
    "int64-padding": case("PAD", [f(2, 3), np.int64([[1, 0], [0, 2]])], f(3, 5)),
    "int64-mirror": case("MIRROR_PAD", [f(2, 3), np.int64([[1, 0], [0, 2]])], f(3, 5)),
    "int64-slice": case("SLICE", [f(4), np.int64([1]), np.int64([2])], f(2)),
    "int64-arg-max": case("ARG_MAX", [f(2, 5), 1], t("int64", 2), outputType="INT64"),
    "int64-shape": case("SHAPE", [f(2, 5)], t("int64", 2), outType="INT64"),
    "ten-joined": joined(10),
    "eleven-joined": joined(11),
    "distant-axes": case("REVERSE_V2", [f(2, 3, 4), [0, 2]], f(2, 3, 4)),
    "negative-axis": case("REVERSE_V2", [f(2, 3, 4), [-1]], f(2, 3, 4)),
    "symmetric-weights": dense(q(9, 8), q(9, 4)),
    "offset-weights": dense(q(9, 8), q(9, 4), 3),
    "hybrid": dense(f(9, 8), f(9, 4)),
    "widening": dense(q(9, 8), t("int16", 9, 4)),
    "int16-weights": dense(t("int16", 9, 8), tensor("int16", [9, 4], 0.1), dtype="int16"),
    "near-softmax": case("SOFTMAX", [q(9, 8)], tensor("int8", [9, 8], 0.003907, -128)),
    "channel-scales": case("DEQUANTIZE", [tensor("int8", [2, 9], [0.1, 0.2])], f(2, 9)),
    "to-channel-scales": case("QUANTIZE", [f(2, 9)], tensor("int8", [2, 9], [0.1, 0.2])),
    "to-uint8": case("QUANTIZE", [f(9)], t("uint8", 9)),
    "from-uint8": case("QUANTIZE", [t("uint8", 9)], q(9)),
    "padded-batches": to_batches(2),
    "unpadded-batches": to_batches(0),
    "narrow-bias": transposed(np.int32([9000, -7000])),
    "wide-bias": transposed(np.int64([9000, -7000])),
    "rescaling-relu6": case("RELU6", [q(256)], tensor("int8", [256], 0.03, -128)),
    "rescaling-tanh": case("TANH", [q(256)], tensor("int8", [256], 0.01, 3)),
    "int16-rsqrt": case("RSQRT", [t("int16", 2**15)], t("int16", 2**15), [np.arange(2**15)]),
    "int16-greater": case("GREATER", [t("int16", 99), t("int16", 99)], t("bool", 99)),
}
for kind in ("ADD", "SUB", "MUL", "DIV"):
    operands = [t("int32", 19), const(np.full(19, 2, np.int32))]
    FORM_CASES[f"activated-{kind}"] = case(
        kind, operands, t("int32", 19), fusedActivationFunction="RELU"
    )


def of_rank(rank):
    shape, every = (2,) * rank, list(range(rank))
    for kind in BROADCASTING.split():
        y = t("bool", *shape) if kind in COMPARISONS else f(*shape)
        yield kind, case(kind, [f(*shape), f(*shape[1:], 1)], y)
        yield f"{kind}-alike", case(kind, [f(*shape), f(*shape)], y)
    for kind in ("TANH", "SOFTMAX", "L2_NORMALIZATION", "ABS"):
        yield kind, case(kind, [f(*shape)], f(*shape))
    for kind, operands, result in (
        ("TRANSPOSE", [every[::-1]], shape),
        ("RESHAPE", [[-1]], (2**rank,)),
        ("SLICE", [[0] * rank, [1] * rank], (1,) * rank),
        ("STRIDED_SLICE", [[0] * rank, [1] * rank, [1] * rank], (1,) * rank),
        ("PAD", [[[1, 0]] * rank], (3,) * rank),
        ("MEAN", [[1]], shape[1:]),
        ("SUM", [every[1:]], (2,)),
        ("REDUCE_MAX", [[1]], shape[1:]),
        ("CONCATENATION", [f(*shape)], (4, *shape[1:])),
        ("BATCH_MATMUL", [f(*shape)], shape),
        ("SELECT_V2", [f(*shape[1:], 1)], shape),
    ):
        condition = [t("bool", *shape)] * (kind == "SELECT_V2")
        yield kind, case(kind, [*condition, f(*shape), *operands], f(*result))


def retyped(original, form):
    """A float case with another type in place of float32, unless it has float constants."""
    (operator,) = twin = copy.deepcopy(original.operators)
    floats = [x for x in operator.inputs + operator.outputs if x and x.dtype == "FLOAT32"]
    for x in floats:
        x.dtype, (x.scale, x.zero_point) = form.upper(), FORMS[form] or (None, 0)
    return None if any(x.data for x in floats) else Case(None, *twin, given=original.given)


def further_cases():
    yield from (test_operators.CASES | test_recurrent.CASES).items()
    for rank in (5, 6, 7):
        yield from ((f"{name}-rank{rank}", found) for name, found in of_rank(rank))
    plain = dict(of_rank(2)) | {n: c for n, c in test_operators.CASES.items() if "float32" in n}
    for name, original in plain.items():
        for form in list(FORMS)[1:]:
            if twin := retyped(original, form):
                yield f"{name}-as-{form}", twin


def outputs_unless_refused(runtime, model, runs):
    faulthandler.disable()
    signal.alarm(60)  # which ends a kernel that never would
    try:
        loaded = runner_named(runtime, "tflite").load(Job(model))
        return [y for inputs in runs for y in loaded.run(inputs)]
    except (RuntimeError, ValueError):
        return None


def outputs_in(runtime, model, runs):
    """None if the runtime refuses the model or dies of it.

    Many cases end so, and `execute` would start a new Python after each. A fork has its imports.
    """
    pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    pytest.importorskip("ai_edge_litert.interpreter")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            return child.submit(outputs_unless_refused, runtime, model, runs).result()
        except BrokenProcessPool:
            return None


def gives(runtime, model, runs, factor):
    """Whether the runtime runs the model, and agrees with the profile of its name."""
    if (found := outputs_in(runtime, model, runs)) is None:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            assert_agree(ours(model, runs, numerics=runtime), found, factor)
    except AssertionError:
        return False
    return True


def check(case):
    model = tflite_model(*case.operators, **case.structure)
    try:
        runs = feeds(model, case.runs, case.given)
        ours(model, runs)
    except (SamebitsError, OverflowError):
        pytest.skip("samebits refuses this type, or the case's values do not fit it")
    listed = not any(micro.lacks(x) or micro.faults(x) for x in operators(model))
    if gives("micro", model, runs, case.factor):
        assert listed, "Micro runs it"
    elif listed:
        assert not gives("litert-ref", model, runs, case.factor), "only LiteRT runs it"


@pytest.mark.parametrize("name", FORM_CASES)
def test_the_table_knows_this_form(name):
    check(FORM_CASES[name])


@pytest.mark.parametrize(
    ("name", "lacks", "message"),
    [("ten-joined", True, "Micro runs it"), ("eleven-joined", False, "only LiteRT runs it")],
)
def test_a_wrong_table_is_noticed(name, lacks, message, monkeypatch):
    monkeypatch.setattr(micro, "lacks", lambda operator: lacks)
    with pytest.raises(AssertionError, match=message):
        check(FORM_CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("case", [pytest.param(c, id=name) for name, c in further_cases()])
def test_the_table_knows_each_operator_type_and_rank(case):
    check(case)


def classifier(computed_shape):
    """The two runtimes round a fully connected layer differently. FILL makes a zero to add."""
    x, hidden, y, zeros = tensor("int8", [200, 8], 0.25), q(200, 4), q(200, 4), q(200, 4)
    weights = const(noise((4, 8), "int8") // 32, 0.0473 * 1.3)
    shape = pair() if computed_shape else const([200, 4])
    return tflite_model(
        op("FULLY_CONNECTED", [x, weights, None], hidden),
        *[op("SHAPE", [hidden], shape, outType="INT32")] * computed_shape,
        op("FILL", [shape, const(np.int8(-7), *FORMS["int8"])], zeros),
        op("ADD", [hidden, zeros], y),
    )


@pytest.mark.parametrize(
    ("computed_shape", "home", "other"),
    [(False, "micro", "litert-ref"), (True, "litert-ref", "micro")],
)
def test_the_default_gives_the_bytes_of_the_home_runtime(computed_shape, home, other, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model := classifier(computed_shape))
    runs = feeds(model)
    expected = theirs(home, model, runs)
    assert not np.array_equal(ours(model, runs, numerics=other), expected)
    for _ in range(2):  # the second time, the interface comes from the cache
        assert_same_bits(Session(path, backend="reference").run(runs[0]).values(), expected)
    assert samebits("inspect", path, "--json").json["numerics"] == home


def test_an_operator_in_a_branch_counts():
    for kind, home in (("TANH", "micro"), ("GELU", "litert-ref")):
        branches = [subgraph(op(name, [f(3)], f(3))) for name in ("ABS", kind)]
        choice = op("IF", [t("bool"), f(3)], f(3), thenSubgraphIndex=1, elseSubgraphIndex=2)
        assert Source(tflite_model(choice, subgraphs=branches)).profile.name == home
