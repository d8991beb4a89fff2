"""Sizes that data decides, against ONNX Runtime and LiteRT."""

import logging

import numpy as np
import pytest

from samebits import InputError, InvalidModelError, Session, UnsupportedError
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support.checks import assert_outputs_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, subgraph, tensor, tflite_model

CONSTANTS = {
    "zero": np.float32(0),
    "first": [0],
    "three": [3],
    "pairs": [-1, 2],
    "i0": 0,
    "i1": 1,
    "i2": 2,
}
COUNTS = [5, 0, 1, 12, 2, 3, 7]
ABOVE = "above = Greater(x, zero)"
COUNT = f"{ABOVE} ones = Cast<to=7>(above) n = ReduceSum(ones)"
PICKED = f"{ABOVE} at = NonZero(above) rows = Transpose(at) picked = GatherND(x, rows)"
slow = pytest.mark.slow


def model_of(nodes, inputs="float[12] x"):
    return onnx_model(f"({inputs}) => (y) {{ {nodes} }}", **CONSTANTS)


def with_positives(count):
    """Twelve numbers with repeats, of which `count` are positive."""
    rng = np.random.default_rng(count)
    signs = rng.permutation(np.where(np.arange(12) < count, 1, -1))
    return (signs * rng.integers(1, 6, 12) / 2).astype(np.float32)


@pytest.fixture
def recompilations(caplog):
    caplog.set_level(logging.INFO, "samebits")
    return lambda: [x.getMessage() for x in caplog.records if x.msg.startswith("specialising")]


def check(model, calls, oracle=OnnxRuntime, backends=("cpu", "reference")):
    sessions, other = [Session(model, backend=name) for name in backends], oracle(model)
    for inputs in calls:
        first, *others = (list(session.run(inputs).values()) for session in sessions)
        assert_outputs_agree(first, other.run(inputs))
        for found in others:
            assert_same_bits(found, first)


def check_one_compilation(model, calls, recompilations, oracle=OnnxRuntime):
    check(model, calls, oracle, ["cpu"])
    assert recompilations() == []
    check(model, calls, oracle)


@pytest.mark.parametrize("counts", [COUNTS, pytest.param(COUNTS[1:], marks=slow)])
@pytest.mark.parametrize(
    "nodes",
    [
        f"{ABOVE} y = NonZero(above)",
        f"{ABOVE} kept = Compress(x, above) y = Exp(kept)",
        f"{PICKED} squares = Mul(picked, picked) y = ScatterND(x, rows, squares)",
        f"""{PICKED} n = Shape(picked) both = Concat<axis=0>(n, three) k = ReduceMin(both)
        best, where = TopK(picked, k) y = Concat<axis=0>(best, x, picked)""",
        f"{PICKED} y = Slice(picked, first, three)",
    ],
)
def test_one_compilation_serves_every_count(nodes, counts, recompilations):
    calls = [{"x": with_positives(count)} for count in counts]
    check_one_compilation(model_of(nodes), calls, recompilations)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{COUNT} end = Squeeze(n) y = Range(i0, end, i1)",
        f"{COUNT} y = Slice(x, first, n)",
        f"{COUNT} s = Concat<axis=0>(n, three) y = Expand(zero, s)",
        pytest.param(f"{COUNT} y = ConstantOfShape(n)", marks=slow),
        pytest.param(f"{COUNT} y, i = TopK(x, n)", marks=slow),
        pytest.param(f"{PICKED} y = ReduceSum(picked)", marks=slow),
        pytest.param(
            f"{PICKED} two = Concat<axis=0>(picked, picked) y = Reshape(two, pairs)", marks=slow
        ),
        f"""{PICKED} s = SequenceConstruct(x, picked) i = ArgMax<keepdims=0>(x)
        odd = Mod(i, i2) y = SequenceAt(s, odd)""",
        f"""top = ReduceMax(x) c = Greater(top, zero) y = If(c) <
            then_branch = g () => (u) {{ {PICKED} distinct = Unique(picked) u = Neg(distinct) }},
            else_branch = h () => (v) {{ v = Reshape(x, pairs) }}>""",
    ],
)
def test_computed_lengths(nodes):
    check(model_of(nodes), [{"x": with_positives(count)} for count in COUNTS])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, first, n)",
        "end = Squeeze(n) at = Range(i1, end, i1) e = Exp(x) y = Gather(e, at)",
        "end = Squeeze(n) at = Range(i0, end, i2) e = Exp(x) y = Gather(e, at)",
        pytest.param("y = OneHot(first, n, pairs)", marks=slow),
        pytest.param("part = Slice(x, first, n) y = Unique(part)", marks=slow),
    ],
)
def test_a_small_input_is_not_compiled_for_its_values(nodes, recompilations):
    calls = [{"x": with_positives(count)} for count in (5, 4, 7, 3)]
    check_one_compilation(model_of(f"{COUNT} {nodes}"), calls, recompilations)


def test_a_range_that_passes_the_end_is_an_error():
    nodes = "at = Range(i0, n, i1) y = Gather(x, at)"
    session = Session(model_of(nodes, "float[12] x, int64 n"))
    assert session.run({"x": with_positives(3), "n": 12})["y"].shape == (12,)
    with pytest.raises(InputError, match="an index must be from -12 to 11"):
        session.run({"x": with_positives(3), "n": 13})


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis=0", ", axis=-1"])
def test_unique(axis, is_sorted):
    nodes = f"a, b, c, d = Unique<sorted={is_sorted}{axis}>(x)"
    model, rng = (
        onnx_model(f"(int64[n,m] x) => (a, b, c, d) {{ {nodes} }}"),
        np.random.default_rng(0),
    )
    calls = [{"x": rng.integers(2, size=shape)} for shape in [(9, 3), (3, 9), (8, 2)]]
    check(model, calls, backends=["reference"] + ["cpu"] * (axis == ", axis=0"))


@pytest.mark.parametrize("centred", [0, pytest.param(1, marks=slow)])
def test_non_max_suppression(centred):
    model = model_of(
        f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least)",
        "float[2,n,4] boxes, float[2,3,n] scores, int64[1] most, float[1] overlap, float[1] least",
    )
    rng, calls = np.random.default_rng(0), []
    for n, most, overlap, least in [
        (40, 99, 0.3, 0.2),
        (17, 2, 0.5, -1),
        (9, 0, 0, 0),
        (9, 5, 0, 2),
    ]:
        boxes, scores = (
            rng.random((2, n, 4), np.float32),
            rng.random((2, 3, n), np.float32).round(1),
        )
        limits = {"overlap": np.float32([overlap]), "least": np.float32([least])}
        calls.append({"boxes": boxes, "scores": scores, "most": np.array([most]), **limits})
    check(model, calls)
    with pytest.raises(InputError, match="iou_threshold must be from 0 to 1"):
        Session(model).run(calls[0] | {"overlap": np.float32([2])})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_computed_size_that_is_wrong(backend):
    nodes = "n = Cast<to=7>(x) s = Concat<axis=0>(n, n) y = Expand(x, s)"
    session = Session(model_of(nodes, "float[1] x"), backend=backend)
    for size in (-3, 1e6, 1e12):
        assert session.run({"x": np.float32([2])})["y"].tolist() == [[2, 2], [2, 2]]
        with pytest.raises(InputError):
            session.run({"x": np.float32([size])})


def test_a_later_stage_that_is_invalid():
    with pytest.raises(InvalidModelError, match="nothing computes the tensor 'typo'"):
        Session(model_of(f"{PICKED} y = Add(picked, typo)"), backend="reference")


def test_an_index_into_nothing_is_an_error():
    nodes = f"{PICKED} y = Gather(picked, i)"
    session = Session(model_of(nodes, "float[12] x, int64[2] i"))
    assert session.run({"x": with_positives(3), "i": [0, 2]})["y"].shape == (2,)
    for count in (2, 0):
        with pytest.raises(InputError):
            session.run({"x": with_positives(count), "i": [0, 2]})


def test_stages_draw_their_own_random_numbers():
    nodes = """a = RandomUniformLike(x) above = Greater(a, zero) kept = Compress(a, above)
        b = RandomUniformLike(kept) y = Sub(kept, b)"""
    session, inputs = Session(model_of(nodes), backend="reference"), {"x": with_positives(0)}
    one, two = (session.run(inputs)["y"] for _ in range(2))
    assert one.all() and (one != two).all()
    session.reset()
    assert_same_bits([session.run(inputs)["y"]], [one])


def test_a_stage_that_was_skipped_draws_the_numbers_of_its_run():
    nodes = """top = ReduceMax(x) c = Greater(top, zero) y = If(c) <
        then_branch = g () => (u) { u = RandomUniformLike(x) },
        else_branch = h () => (v) { v = Reshape(x, pairs) }>"""

    def second_run(first_count, backend):
        session = Session(model_of(nodes), backend=backend)
        return [session.run({"x": with_positives(n)})["y"] for n in (first_count, 3)][1:]

    assert_same_bits(second_run(0, "cpu"), second_run(3, "reference"))


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *((line, 0) for line in ("run MODEL", "inspect MODEL", "bench MODEL --seconds 0.01")),
        ("eval MODEL@onnxruntime MODEL@reference --data x.npy", 0),
        ("compile MODEL -o out --target c", 0),
        ("convert MODEL -o out.tflite", 2),
        ("quantize MODEL --data x.npy -o out.tflite", 2),
    ],
)
def test_a_command_runs_them_or_says_what_does(line, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = f"{PICKED} y = Neg(picked)"
    model = onnx_model(f"(float[1,12] x) => (float[n] y) {{ {nodes} }}", **CONSTANTS)
    (tmp_path / "m.onnx").write_bytes(model)
    np.save("x.npy", np.stack([with_positives(count) for count in COUNTS]))
    done = samebits(*line.replace("MODEL", "m.onnx").split())
    assert done.status == status, done.stderr
    assert ("can run and compile such a model" in done.stderr) == bool(status)


def test_diff_compares_the_outputs(tmp_path):
    for name in ("Neg", "Abs"):
        model = model_of(f"{PICKED} y = {name}(picked)", "float[100] x")  # too large to freeze
        (tmp_path / f"{name}.onnx").write_bytes(model)
    ours = f"{tmp_path}/Neg.onnx@reference"
    same = samebits("diff", ours, "@onnxruntime")
    assert same.status == 0 and "IDENTICAL" in same.stdout
    assert "The data decides a size" in " ".join(same.stdout.split())
    other = samebits("diff", tmp_path / "Abs.onnx", ours)
    assert other.status == 1 and "DIVERGED" in other.stdout


def test_a_count_in_a_loop_is_refused():
    nodes = f"""y = Loop(i1, , zero) <body = g (int64 i, bool c, float t) => (bool d, float u) {{
        d = Identity(c) {PICKED} u = ReduceSum<keepdims=0>(picked) }}>"""
    with pytest.raises(UnsupportedError, match=r"(?s)NonZero.*--fallback"):
        Session(model_of(nodes), backend="reference").run({"x": with_positives(3)})
    session = Session(model_of(nodes), backend="reference", fallback=True)
    with pytest.warns(match="Loop"):
        assert session.run({"x": np.ones(12, np.float32)})["y"] == 12


def _picking(x):
    above, at, picked = tensor("bool", [12]), tensor("int64", [1, 1]), tensor("float32", [1])
    nodes = op("GREATER", [x, 0.0], above), op("WHERE", [above], at)
    return [*nodes, op("GATHER_ND", [x, at], picked)], picked


def test_tflite_where_and_unique():
    nodes, picked = _picking(tensor("float32", [12], name="x"))
    unique = op("UNIQUE", [picked], [tensor("float32", [1]), tensor("int32", [1])])
    check(tflite_model(*nodes, unique), [{"x": with_positives(n)} for n in (5, 1, 12)], LiteRt)


def tflite_range_and_if(otherwise=2):
    x, ones = tensor("float32", [12], name="x"), tensor("int32", [12])
    count, nodes = tensor("int32", []), _picking(tensor("float32", [12]))[0]
    other = subgraph(op("NEG", [tensor("float32", [12])], tensor("float32", [12])))
    return tflite_model(
        op("RELU", [x], positive := tensor("float32", [12])),
        op("CAST", [positive], ones),
        op("SUM", [ones, 0], count),
        op("RANGE", [0, count, 1], tensor("int32", [1])),
        op("GREATER", [count, 5], is_many := tensor("bool", [])),
        op(
            "IF",
            [is_many, x],
            tensor("float32", [1]),
            thenSubgraphIndex=1,
            elseSubgraphIndex=otherwise,
        ),
        subgraphs=[subgraph(*nodes), other],
    )


def test_tflite_range_and_if():
    calls = [{"x": with_positives(n)} for n in (12, 2, 7, 3)]  # LiteRT cannot return an empty one
    check(tflite_range_and_if(), calls, LiteRt)
    with pytest.raises(InvalidModelError, match="subgraph 0 calls itself"):
        Session(tflite_range_and_if(0), backend="reference").run(calls[1])
