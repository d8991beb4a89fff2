"""What docs/limits.md promises: sizes and counts, bounds, and Ctrl-C."""

import contextlib
import itertools
import re
import signal

import numpy as np
import onnx
import pytest

from samebits import Session, UnsupportedError
from samebits.backends.native import chosen_isa
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.loop_ir.index import Index
from samebits.formats.onnx import scope
from samebits.formats.onnx.operators import control as onnx_control
from samebits.formats.ops import loops
from samebits.formats.tflite import subgraph as tflite_subgraph
from samebits.formats.tflite.operators import control as tflite_control
from samebits.ir import interpret
from samebits.loader import Source
from samebits.tosa import without_checks
from tests.support.guarded import GuardedProgram, hostile_values, joined
from tests.support.onnx_models import onnx_model
from tests.support.paths import ROOT
from tests.support.tflite_models import op, subgraph, tensor, tflite_model

PAGE = (ROOT / "docs/limits.md").read_text()


def documented(what):
    (row,) = re.findall(rf"^\| {what}[^|]*\| ([\d,]+)", PAGE, re.M)
    return int(row.replace(",", ""))


def of_shape(*shape):
    sizes = ",".join(map(str, shape))
    return onnx_model(f"(bool[{sizes}] x) => (bool[{sizes}] y) {{ y = Not(x) }}")


def with_functions(depth, calls=1):
    """Each function calls the next."""
    graph = "(float[1] x) => (float[1] y) { y = com.microsoft.F1(x) }"
    model = onnx.ModelProto.FromString(onnx_model(graph))
    for level in range(1, depth + 1):
        inner = f"com.microsoft.F{level + 1}" if level < depth else "Neg"
        nodes = " ".join(f"v{at + 1} = {inner}(v{at})" for at in range(calls))
        header = '<domain: "com.microsoft", opset_import: ["": 19, "com.microsoft": 1]>'
        text = f"{header} F{level} (v0) => (v{calls}) {{ {nodes} }}"
        model.functions.append(onnx.parser.parse_function(text))
    return model.SerializeToString()


def growing_loops(turns, depth=1, nodes=0):
    chain = " ".join(f"x{at + 1} = Neg(x{at})" for at in range(nodes))
    nodes = f"x0 = Identity(x) {chain} y{depth} = Concat<axis = 0>(h{depth}, x{nodes})"
    for n in range(depth, 0, -1):
        nodes = f"""y{n - 1} = Loop(turns, , h{n - 1}) <
            body = g (i{n}, c{n}, h{n}) => (d{n}, y{n}) {{ d{n} = Identity(c{n})  {nodes} }}>"""
    return onnx_model(
        f"(float[1] x) => (float[N] y0) {{ h0 = Identity(x)  {nodes} }}", turns=np.int64(turns)
    )


def nested_subgraphs(depth, calls=1):
    def level(index):
        values = [tensor("float32", [1]) for _ in range(calls + 1)]
        options = {"name": "next", "decompositionSubgraphIndex": index + 1}
        kind, options = ("STABLEHLO_COMPOSITE", options) if index < depth else ("NEG", {})
        return [op(kind, [x], y, **options) for x, y in itertools.pairwise(values)]

    return tflite_model(*level(0), subgraphs=[subgraph(*level(n + 1)) for n in range(depth)])


def growing_until(turns, nodes):
    """A counter ends it, which is carried through a second value."""
    chain = " ".join(f"x{at + 1} = Neg(x{at})" for at in range(nodes))
    graph = f"""(float[1] x0) => (float[N] y) {{ y, n, m = Loop(, yes, x0, one, one) <
        body = g (i, c, h, a, b) => (d, grown, a1, b1) {{ {chain}
            grown = Concat<axis = 0>(h, x{nodes})  a1 = Add(b, one)  b1 = Add(b, one)
            d = Less(a, turns) }}> }}"""
    return onnx_model(graph, yes=True, one=np.int64(1), turns=np.int64(turns))


def growing_while(turns, depth=1, nodes=0):
    def scalar():
        return tensor("int32", [])

    def growing():
        return tensor("float32", [1], shapeSignature=[-1])

    def loop(level, x, result):
        indices = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2 + level}
        return op("WHILE", [0, x], [scalar(), result], **indices)

    def body(level):
        count, following, x, y = scalar(), scalar(), growing(), growing()
        *_, last = values = [x, *(growing() for _ in range(nodes))]
        chain = [op("NEG", [a], b) for a, b in itertools.pairwise(values)]
        grow = loop(level, last, y) if level < depth else op("PAD", [last, [[0, 1]]], y)
        step = op("ADD", [count, 1], following)
        return subgraph(step, *chain, grow, inputs=[count, x], outputs=[following, y])

    count, x, result = scalar(), growing(), growing()
    test = subgraph(op("LESS", [count, turns], tensor("bool", [])), inputs=[count, x])
    bodies = map(body, range(1, depth + 1))
    return tflite_model(loop(0, x, result), outputs=[result], subgraphs=[test, *bodies])


LIMITS = {
    "Rank of a tensor": lambda n: of_shape(*[1] * n),
    "Elements in a tensor": of_shape,
    "Nesting of ONNX": with_functions,
    "Nesting of TFLite": nested_subgraphs,
    "Iterations of an ONNX loop": growing_loops,
    "Iterations of a TFLite loop": growing_while,
}


@pytest.mark.parametrize(
    "what", [pytest.param(x, marks=[pytest.mark.slow] * ("TFLite loop" in x)) for x in LIMITS]
)
def test_a_limit_lies_where_the_manual_says(what):
    limit = documented(what)
    Source(LIMITS[what](limit)).model.read()
    with pytest.raises(UnsupportedError, match=f"{limit}|{limit:,}"):
        Source(LIMITS[what](limit + 1)).model.read()


def test_functions_that_multiply_are_refused_without_being_read():
    with pytest.raises(UnsupportedError, match=str(documented("Nodes inside ONNX"))):
        Source(with_functions(30, calls=2)).model.read()


def test_so_are_subgraphs_that_multiply(monkeypatch):
    monkeypatch.setattr(loops.NodeBudget, "spend", None)
    with pytest.raises(UnsupportedError, match=str(documented("Operators inside TFLite"))):
        Source(nested_subgraphs(8, calls=20)).model.read()


@pytest.mark.parametrize(
    "make",
    [
        lambda: growing_loops(1000, depth=2),
        lambda: growing_loops(2, depth=20),
        lambda: growing_loops(1000, nodes=250),
    ],
)
def test_loops_that_would_pass_the_limit_are_refused_long_before_it(make, monkeypatch):
    spend, read = loops.NodeBudget.spend, []
    monkeypatch.setattr(loops, "EXTRAPOLATE_AFTER", 500)
    monkeypatch.setattr(loops.NodeBudget, "spend", lambda *x: (spend(*x), read.append(x[1])))
    with pytest.raises(UnsupportedError, match="expand to more than"):
        Source(make()).model.read()
    assert sum(read) < 4000


@pytest.mark.parametrize("make", [growing_until, lambda n, nodes: growing_while(n, nodes=nodes)])
def test_a_counter_that_ends_a_loop_is_run_ahead_of_the_body(make, monkeypatch):
    spend, read = loops.NodeBudget.spend, []
    monkeypatch.setattr(loops, "COUNT_TRIPS_AFTER", 100)
    monkeypatch.setattr(loops, "EXTRAPOLATE_AFTER", 100)
    monkeypatch.setattr(loops.NodeBudget, "spend", lambda *x: (spend(*x), read.append(x[1])))
    for control in (onnx_control, tflite_control):
        monkeypatch.setattr(control, "MAX_UNROLLED", 30)
    assert Source(make(30, 20)).model.read().results[0].shape == (31,)
    for turns, nodes, refusal in ((31, 20, "more than 30 iterations"), (30, 300, "expand to")):
        read.clear()
        monkeypatch.setattr(scope, "MAX_NESTED_NODES", 5000)
        monkeypatch.setattr(tflite_subgraph, "MAX_INNER_OPERATORS", 5000)
        with pytest.raises(UnsupportedError, match=refusal):
            Source(make(turns, nodes)).model.read()
        assert sum(count >= nodes for count in read) < 10


def test_a_list_of_sizes_is_held_to_the_limit_on_items():
    items = documented("Items from one") + 1
    graph = f"""(float[{items}] x) => (y) {{
        s = SplitToSequence(x, sizes)  y = SequenceLength(s) }}"""
    with pytest.raises(UnsupportedError, match=f"more than {items - 1} items"):
        Source(onnx_model(graph, sizes=np.ones(items, np.int64))).model.read()


@pytest.mark.parametrize("make", [growing_loops, growing_while])
def test_nested_loops_inside_the_limit_are_read(make, monkeypatch):
    monkeypatch.setattr(loops, "EXTRAPOLATE_AFTER", 100)
    assert Source(make(12, depth=2)).model.read().results[0].shape == (145,)


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """Of processor time, so that a busy machine cannot make it come too early."""
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def test_ctrl_c_stops_an_import():
    model = growing_while(documented("Iterations of a TFLite loop"))
    Session(growing_while(1), backend="reference")
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.02):
        Session(model, backend="reference")


@pytest.mark.parametrize("backend", ["reference", "cpu", "gpu"])
def test_ctrl_c_stops_a_runaway_loop_and_the_session_lives_on(backend, request):
    if backend == "gpu":
        request.getfixturevalue("device")
    graph = """(int64 turns, float[1] x) => (float[1] y) {
        y = Loop(turns, , x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
            on = Identity(go)  b = Neg(a) }> }"""
    session = Session(onnx_model(graph), backend=backend)
    assert session.run({"turns": 1, "x": [2]})["y"] == -2
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.1):
        session.run({"turns": 2**62, "x": [2]})
    assert session.run({"turns": 3, "x": [5]})["y"] == -5


def indexed(node, operands):
    return onnx_model(f"(float[3,5] x, {operands}) => (y) {{ y = {node} }}", opset=21)


def tflite_indexed(kind, *operands, shape, **options):
    inputs = [tensor(*x) if isinstance(x, tuple) else x for x in operands]
    return tflite_model(op(kind, inputs, tensor("float32", shape), **options))


TABLE, PATCH = ("float32", [3, 5]), ("float32", [2, 2])
DRIVEN_BY_INDICES = [
    indexed("Gather<axis = 1>(x, i)", "int64[9] i"),
    indexed("GatherElements(x, i)", "int32[4,5] i"),
    indexed("GatherND(x, i)", "int64[9,2] i"),
    indexed('ScatterElements<reduction = "max">(x, i, u)', "int64[2,5] i, float[2,5] u"),
    indexed("ScatterND(x, i, u)", "int64[9,2] i, float[9] u"),
    indexed("ReverseSequence(x, i)", "int64[5] i"),
    indexed('NegativeLogLikelihoodLoss<reduction = "none">(x, i)', "int64[3] i"),
    indexed("GridSample(image, grid)", "float[1,2,3,4] image, float[1,3,3,2] grid"),
    indexed("RoiAlign<sampling_ratio = 1>(m, r, i)", "float[2,1,4,4] m, float[5,4] r, int64[5] i"),
    indexed("MaxUnpool<kernel_shape = [2]>(m, i)", "float[1,2,4] m, int64[1,2,4] i"),
    tflite_indexed("EMBEDDING_LOOKUP", ("int32", [9]), TABLE, shape=[9, 5]),
    tflite_indexed("SLICE", TABLE, ("int32", [2]), [2, 2], shape=[2, 2]),
    tflite_indexed("DYNAMIC_UPDATE_SLICE", TABLE, PATCH, ("int32", [2]), shape=[3, 5]),
]


def faults_on_hostile_inputs(models):
    """Without the checks, since a kernel must be safe whatever a reader forgets."""
    sources = map(Source, models)
    graph = without_checks(joined([source.to_tosa(source.model.read()) for source in sources]))
    program, rng = GuardedProgram(graph, CpuTarget(chosen_isa())), np.random.default_rng(0)
    for _ in range(12):
        inputs = [hostile_values(x.shape, x.dtype.numpy, rng) for x in graph.parameters]
        yield program.fault(inputs, interpret(graph, inputs))


def test_no_index_leads_outside_a_tensor():
    assert not any(faults_on_hostile_inputs(DRIVEN_BY_INDICES))


def test_the_guard_pages_notice_an_index_that_is_one_too_large(monkeypatch):
    within = Index.within
    monkeypatch.setattr(Index, "within", lambda x, size: within(x, size) + 1)
    assert f"signal {signal.SIGSEGV}" in faults_on_hostile_inputs(DRIVEN_BY_INDICES[:1])
