"""Values that a model's format or home runtime calls errors."""

import pickle
import re
import secrets

import numpy as np
import pytest

from samebits import InputError, InvalidModelError, SamebitsWarning, Session, convert, tosa
from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.formats.onnx.writer import onnx_file
from samebits.formats.ops import checks
from samebits.formats.tflite.writer import write_tflite
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.writer import write_module
from samebits.inputs.accepted import accepted
from samebits.inputs.files import random_inputs
from samebits.ir import DType, Graph, TensorType, Value, constant, sources
from samebits.loader import Source
from samebits.runners import RUNNERS, Job, execute
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from tests.support import checked_models
from tests.support.checked_models import WRAPS_TO_ONE, i32, i64
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.tflite_models import op, tensor, tflite_model

CASES = checked_models.ONNX + checked_models.TFLITE


def rejects(node, value):
    return pytest.raises(InputError, match=re.escape(f"node {node!r} got {value}, but"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_same_values_are_errors_as_in_the_home_runtime(case):
    if case in checked_models.ONNX:
        home, numerics = OnnxRuntime(case.model, level="ORT_DISABLE_ALL"), None
    else:
        home, numerics = LiteRt(case.model, 1, "reference"), "litert-ref"
    session = Session(case.model, backend="reference", numerics=numerics)
    for value in case.bad:
        with pytest.raises(Exception, match=r"ONNXRuntimeError|failed to invoke"):
            home.run(case.with_value(value))
    for value in case.bad + case.unjudged:
        with rejects("y0", value):
            session.run(case.with_value(value))
    for value in case.good:
        inputs = case.with_value(value)
        found, expected = session.run(inputs)["y0"], home.run(inputs)[0]
        if expected.dtype.kind == "f":
            finite = np.isfinite(found)  # all but a float divided by zero, which LiteRT saturates
            assert finite.flat[0] and not np.any(abs(expected[~finite]) < np.finfo(np.float32).max)
            assert_floats_agree([found[finite]], [expected[finite]])
        else:
            assert_same_bits([found], [expected])


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    if request.param == "gpu":
        request.getfixturevalue("device")
    return request.param


def executable(backend, graph, threads=1):
    return backend_named(backend)(Recipe(secrets.token_hex(), lambda: graph), threads)


@pytest.mark.parametrize("backend", ["reference", "cpu", "gpu", "auto"], indirect=True)
def test_an_index_out_of_range_stops_the_run_and_not_the_session(backend):
    table = np.arange(1000, dtype=np.float32)
    model = onnx_model("(int64[2] ids) => (float[2] y) { y = Gather(table, ids) }", table=table)
    for _ in ("compiled", "cached"):
        session = Session(model, backend=backend)
        for bad in (30000, WRAPS_TO_ONE, -1001, -(2**63)):
            with rejects("y", bad) as raised:
                session.run({"ids": i64(3, bad)})
            assert session.run({"ids": i64(999, -1000)})["y"].tolist() == [999, 0]
    assert "an index must be from -1000 to 999" in str(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_the_first_bad_element_of_the_first_check_is_reported(backend):
    """The largest tensor is searched in blocks, by several threads."""
    sizes = {"int8": 7, "uint8": 1024, "int16": 1025, "uint32": 2, "int64": 5000, "int32": 700_001}
    parameters = [Value(TensorType(DType(dtype), (size,))) for dtype, size in sizes.items()]
    results = []
    for x in parameters:
        with sources(str(x.dtype)):
            results.append(checks.within(x, 1, 9, "a digit"))
    run = executable(backend, Graph.of(parameters, results[::-1]), threads=3).run
    good = [np.resize(np.arange(1, 10), size).astype(dtype) for dtype, size in sizes.items()]
    inputs = [x.copy() for x in good]
    for x in inputs[::-1]:
        limits = np.iinfo(x.dtype)
        for at, bad in ((-1, limits.max), (len(x) // 2, limits.min), (0, 10)):
            x[at] = bad
            with rejects(x.dtype.name, bad):
                run(inputs)
    assert_same_bits(run(good)[::-1], good)


def test_a_failed_run_leaves_the_state_as_it_was(backend):
    run = executable(backend, checked_models.accumulator()).run
    assert run([i64(1), i32(2)]) == [41]
    with rejects("quotient", 0):
        run([i64(3), i32(0)])
    with rejects('100% "odd"\\', 3):
        run([i64(3), i32(2)])
    assert run([i64(2), i32(60)]) == [62]


GUARDED = onnx_model(
    """(int64 count, float gate, int64 d) => (int64 total, int64 z) {
        zero = Constant<value = int64 {0}>()
        total = Loop(count, "", zero) <body = f (int64 i, bool on, int64 t) => (bool o, int64 s) {
            o = Identity(on)
            row = Gather(table, i)
            s = Add(t, row)
        }>
        open = Cast<to = 9>(gate)
        z = If(open) <
            then_branch = a () => (int64 r) { quotient = Div(total, d) r = Div(quotient, zero) },
            else_branch = b () => (int64 r) { r = Identity(d) }
        >
    }""",
    table=i64(1, 2, 4),
)


def test_a_check_fails_only_when_its_branch_or_iteration_runs(backend):
    session = Session(GUARDED, backend=backend)

    def run(count, gate, d):
        inputs = {"count": np.int64(count), "gate": np.float32(gate), "d": np.int64(d)}
        return list(session.run(inputs).values())

    with rejects("row", 3):
        run(1000, 0, 0)
    with rejects("quotient", 0):
        run(3, 1, 0)
    with rejects("r", 0):
        run(3, 1, 1)
    assert run(3, 0, 0) == [7, 0]


def test_a_bad_constant_is_refused_before_any_run():
    graph = "(int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }"
    with pytest.raises(InvalidModelError, match="node 'y' got 0, but a divisor must not be zero"):
        Session(onnx_model(graph, b=i64(0)), backend="reference")
    with rejects("y", 0):
        Session(onnx_model(graph), backend="reference", constants={"b": [0]})
    shaping = "(float[2] x, int64[1] i) => (float[?] y) { s = Gather(sizes, i) y = Reshape(x, s) }"
    with rejects("s", 1):
        Session(onnx_model(shaping, sizes=i64(2)), backend="reference").run(
            {"x": np.ones(2, "f"), "i": i64(1)}
        )


def test_segment_ids_must_rise_one_at_a_time():
    ids, y = tensor("int32", [3], name="ids"), tensor("float32", [2], name="y")
    model = tflite_model(op("SEGMENT_SUM", [[1.0, 2.0, 4.0], ids], y))
    session = Session(model, backend="reference")
    with pytest.raises(RuntimeError):
        LiteRt(model, 1, "reference").run({"ids": i32(0, 1, 0)})
    with rejects("y", -1):
        session.run({"ids": i32(0, 1, 0)})
    assert session.run({"ids": i32(0, 1, 1)})["y"].tolist() == [1, 6]


def test_a_tosa_file_checks_its_indices_and_divisors():
    table, updates = (Value(TensorType(DType.INT32, (1, rows, 1))) for rows in (3, 1))
    picks, places, divisors = (Value(TensorType(DType.INT32, (1, 1))) for _ in range(3))
    results = {
        "picked": tosa.Gather()(table, picks),
        "placed": tosa.Scatter()(table, places, updates),
        "quotient": tosa.intdiv(picks, divisors),
    }
    given = {"table": table, "updates": updates, "picks": picks, "places": places, "by": divisors}
    session = Session(flatbuffer.encode(write_module(Graph(given, results))), backend="reference")
    good = {name: np.ones(x.shape, np.int32) for name, x in given.items()}
    for name, bad, node in (
        ("picks", -1, "picked"),
        ("places", 3, "placed"),
        ("by", 0, "quotient"),
    ):
        with rejects(node, bad):
            session.run(good | {name: i32([bad])})
    assert session.run(good)["quotient"] == 1


def test_a_part_of_a_split_model_checks_too():
    model = onnx_model(
        """(float[4] x) => (float[1, ?] y) {
            half = Cast<to=17>(x) back = Cast<to=1>(half) at = NonZero(back) y = Gather(table, at)
        }""",
        table=np.float32([5, 6, 7]),
    )
    with pytest.warns(SamebitsWarning, match="Cast"):
        session = Session(model, backend="reference", fallback=True)
    with rejects("y", 3):
        session.run({"x": np.float32([0, 1, 0, 1])})
    assert session.run({"x": np.float32([0, 1, 1, 0])})["y"].tolist() == [[6, 7]]


FUSSY = {
    "divisor": "(int64[64] a, int64[64] b) => (int64[64] y) { y = Div(a, b) }",
    "narrow divisor": "(uint8[900] a, uint8[900] b) => (uint8[900] y) { y = Mod(a, b) }",
    "difference": "(int32[64] a, int32[64] b) => (int32[64] y) { d = Sub(a, b) y = Div(a, d) }",
    "joined": """(int32[32] a, int32[32] b) => (int32[64] y) {
        d = Concat<axis = 0>(a, b) y = Div(d, d) }""",
    "one row": "(float[1, 2] t, int64[64] i) => (float[64, 2] y) { y = Gather(t, i) }",
    "float index": """(float[2] t, float[900] x) => (float[900] y) {
        i = Cast<to = 6>(x) y = Gather(t, i) }""",
    "both": """(int32[5] t, uint8[64] x) => (int32[64] y) {
        i = Cast<to = 6>(x) row = Gather(t, i) y = Div(row, i) }""",
}


@pytest.mark.parametrize("name", FUSSY)
def test_generated_inputs_pass_the_checks(name):
    source = Source(onnx_model(FUSSY[name]))
    home, drawn = OnnxRuntime(source.content), random_inputs(source.model.inputs)
    with pytest.raises(InputError, match=r"node '.*' got"):
        Session(source, backend="reference").run(drawn)
    inputs = accepted(source.model.read(), source.profile, drawn)
    assert_same_bits(Session(source, backend="reference").run(inputs).values(), home.run(inputs))


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--backend", "reference"),
        ("bench", "--backend", "reference", "--seconds", 0),
        ("convert", "-o", "out.tflite"),
        ("convert", "-o", "out.tosa"),
        ("diff", "model.onnx@onnxruntime"),
        ("check",),
    ],
    ids=lambda command: "-".join(map(str, command)),
)
def test_commands_that_draw_inputs_draw_valid_ones(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(onnx_model(FUSSY["both"]))
    first = "model.onnx@reference" if command[0] == "diff" else "model.onnx"
    outcome = samebits(command[0], first, *command[1:])
    assert outcome.status == 0, outcome.stdout + outcome.stderr


def test_a_model_that_no_random_data_suits_asks_for_real_data(tmp_path):
    graph = "(int32[2] a) => (int32[2] y) { zero = Sub(a, a) y = Div(a, zero) }"
    with pytest.raises(InputError, match=r"random data does not suit.*node 'y' got 0.*--input"):
        convert(onnx_model(graph), tmp_path / "out.tflite")


def test_an_export_holds_nothing_for_what_a_kernel_checks(tmp_path):
    x, y = tensor("int8", [64], 0.25, 3), tensor("int8", [64], 0.02, -128)
    report = convert(tflite_model(op("RSQRT", [x], y)), tmp_path / "out.tflite")
    assert report.operators == {"RSQRT": 1}


@pytest.mark.parametrize("case", [x for x in CASES if x.bad], ids=lambda case: case.name)
def test_a_converted_file_stops_at_the_same_values(case):
    numerics = None if case in checked_models.ONNX else "litert-ref"
    source = Session(case.model, backend="reference", numerics=numerics)
    file = write_tflite(Source(case.model).model.read({}, {})).content
    for runtime in (LiteRt(file, 1, "reference"), LiteRt(file, 1, "xnnpack")):
        for value in case.bad:
            with pytest.raises(RuntimeError, match="failed to invoke"):
                runtime.run(case.with_value(value))
        for inputs in map(case.with_value, case.good):
            assert_floats_agree(runtime.run(inputs)[:1], [source.run(inputs)["y0"]])


@pytest.mark.parametrize("runner", ["micro", "onnxruntime"])
def test_so_do_files_for_micro_and_in_onnx(runner):
    ids, table = Value(TensorType(DType.INT32, (1, 2))), constant([[[5], [6]]], DType.FLOAT32)
    graph = Graph({"ids": ids}, {"y": tosa.Gather()(table, checks.indices(ids, 2))})
    if runner == "micro":
        pytest.importorskip("tflite_micro")
    job = Job(write_tflite(graph).content if runner == "micro" else onnx_file(graph).content)
    (result,) = execute(RUNNERS[runner], job, [{"ids": i32([1, 0])}])
    assert result.outputs[0].ravel().tolist() == [6, 5]
    for bad in (-1, 2):
        assert execute(RUNNERS[runner], job, [{"ids": i32([0, bad])}]).kind == "refused"


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_command_blames_the_given_input_and_no_runtime(command, tmp_path):
    model = onnx_model("(int32[2] n) => (int32[2] y) { y = Div(n, n) }")
    (path := tmp_path / "model.onnx").write_bytes(model)
    np.save(given := tmp_path / "n.npy", i32(1, 0))
    output = ["-o", tmp_path / "out.tflite"] * (command == "convert")
    outcome = samebits(command, path, "--input", given, *output)
    assert outcome.status == 2 and "node 'y' got 0, but a divisor" in outcome.stderr


@pytest.mark.parametrize(
    ("index", "is_needed"),
    [
        ("ArgMax(four)", False),
        ("ArgMax(five)", True),
        ("Clip(n, zero, three)", False),
        ("Min(n, three)", True),
    ],
)
def test_a_check_that_cannot_fail_is_not_compiled(index, is_needed):
    model = onnx_model(
        f"(float[4] four, float[5] five, int64[1] n) => (y) {{ i = {index} y = Gather(four, i) }}",
        zero=np.int64(0),
        three=np.int64(3),
    )
    assert any(map(tosa.may_fail, Source(model).recipe({}, {}).lower().nodes)) == is_needed


def test_eval_names_the_sample_that_fails_a_check(tmp_path):
    graph = "(int64[1] ids) => (float[1, 2] y) { y = Gather(table, ids) }"
    (tmp_path / "model.onnx").write_bytes(onnx_model(graph, table=np.eye(2, dtype=np.float32)))
    np.savez(tmp_path / "data.npz", x=i64([0], [1], [7], [0]), y=i64(0, 1, 1, 0))
    outcome = samebits("eval", tmp_path / "model.onnx@reference", "--data", tmp_path / "data.npz")
    assert outcome.status != 0
    assert re.search(r"cannot take .*2\S*: node 'y' got 7", " ".join(outcome.stderr.split()))


def test_quantising_leaves_out_a_sample_that_fails_a_check(tmp_path):
    generator = np.random.default_rng(0)
    model = onnx_model(
        "(int64[1, 3] ids) => (float[1, 3, 4] y) { e = Gather(table, ids) y = MatMul(e, w) }",
        **{
            name: generator.random((rows, 4), np.float32) for name, rows in (("table", 9), ("w", 4))
        },
    )
    (tmp_path / "model.onnx").write_bytes(model)
    ids = generator.integers(0, 9, (12, 3))
    ids[5, 1] = 9
    np.save(tmp_path / "ids.npy", ids)
    arguments = tmp_path / "model.onnx", "--data", tmp_path / "ids.npy", "-o", tmp_path / "q.onnx"
    outcome = samebits("quantize", *arguments)
    assert outcome.status == 0, outcome.stderr
    assert "node 'e' got 9" in " ".join((outcome.stdout + outcome.stderr).split())
