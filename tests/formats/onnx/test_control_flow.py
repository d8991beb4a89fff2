import numpy as np
import pytest

from samebits import InvalidModelError, Session, UnsupportedError
from samebits.formats.onnx import scope
from samebits.loader import Source
from samebits.tools.inspect.driver import operator_counts
from tests.formats.onnx.nodes import assert_agrees, floats
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

CONSTANTS = {"zero": np.float32(0), "limit": np.float32(40), "first": [0], "one": [1], "three": 3}
CONSTANTS |= {"yes": True, "w": floats(3, 3)}

NESTED = """(float[2,3] x) => (float[2,3] y, float[3,2,3] all) {
    y, all = Loop(three, yes, x) <body = g (int64 i, bool c, h) => (d, next, item) {
        d = Identity(c)
        total = ReduceSum<keepdims=0>(h)
        up = Greater(total, zero)
        next = If(up) <
            then_branch = t () => (float[2,3] a) { p = MatMul(h, w)  a = Sub(p, x) },
            else_branch = e () => (float[2,3] b) {
                b = Loop(i, "", h) <body = k (int64 j, bool f, v) => (o, u) {
                    o = Identity(f)  u = Add(v, x)
                }>
            }>
        item = Neg(next)
    }>
}"""
UNTIL = """(float[2,3] x) => (float[2,3] y) {
    y = Loop("", yes, x) <body = g (int64 i, bool c, float[2,3] h) => (bool d, float[2,3] next) {
        next = Add(h, h)  size = ReduceL1<keepdims=0>(next)  d = Less(size, limit)
    }>
}"""
SCAN = """(float[2,3] x) => (float[2] y, float[2,3] z) {
    start = ReduceMax<keepdims=0>(x, one)
    y, z = Scan(start, x, x) <num_scan_inputs=2, scan_input_axes=[1,-1],
        scan_input_directions=[1,0], scan_output_axes=[1], scan_output_directions=[1],
        body = g (s, a, b) => (t, u) { t = Mul(s, a)  u = Sub(t, b) }>
}"""
GROWING = """(float[2,3] x) => (float[N,3] y) {
    y = Loop(three, yes, x) <body = g (int64 i, bool c, float[N,3] h) => (d, next) {
        d = Identity(c)  end = Unsqueeze(i, first)
        part = Slice(x, first, end)  next = Concat<axis=0>(h, part)
    }>
}"""


@pytest.mark.parametrize(
    ("graph", "regions"),
    [(NESTED, (2, 1)), (UNTIL, (1, 0)), (SCAN, (1, 0)), (GROWING, (0, 0))],
    ids=["nested", "until", "scan", "unrolled"],
)
def test_loops_and_branches(graph, regions):
    model = onnx_model(graph, **CONSTANTS)
    counts = operator_counts(Source(model).model.read())
    assert (counts.get("WHILE_LOOP", 0), counts.get("COND_IF", 0)) == regions
    for sign in (1, -1):
        inputs = {"x": abs(floats(2, 3)) * sign}
        assert_same_bits(assert_agrees(model, inputs, "cpu"), assert_agrees(model, inputs))


LISTS = """(float[2,3] x) => (y, joined, last) {
    each = Constant<value_int=1>()
    columns = SplitToSequence<axis=1, keepdims=0>(x, each)
    count = SequenceLength(columns)
    empty = SequenceEmpty()
    all = Loop(count, yes, empty) <body = g (int64 i, bool c, seq(float[2]) old) => (d, new) {
        d = Identity(c)  column = SequenceAt(columns, i)  e = Exp(column)
        new = SequenceInsert(old, e)
    }>
    y = ConcatFromSequence<axis=-1, new_axis=1>(all)
    two = Constant<value_int=2>()  back = Constant<value_int=-1>()
    uneven = SplitToSequence<axis=-1>(x, two)
    longer = SequenceInsert(uneven, x, back)
    shorter = SequenceErase(longer)
    mapped = SequenceMap(shorter) <body = m (float[2,N] a) => (float[2,N] b) { b = Neg(a) }>
    joined = ConcatFromSequence<axis=1>(mapped)
    pair = SequenceConstruct(y, x)
    last = SequenceAt(pair, back)
}"""


def test_sequences_of_known_length_leave_no_trace():
    assert_agrees(onnx_model(LISTS, **CONSTANTS), {"x": floats(2, 3)})


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("y = SequenceAt(s, three)", InvalidModelError, "2 items have no position 3"),
        ("y = Neg(s)", InvalidModelError, "operand x has the wrong type"),
        ("y = SequenceLength(x)", InvalidModelError, "operand sequence has the wrong type"),
        ("y = Identity(s)", UnsupportedError, "an output with a sequence"),
    ],
)
def test_misused_sequences(nodes, error, message):
    graph = f"(float[99] x) => (y) {{ s = SequenceConstruct(x, x) {nodes} }}"
    with pytest.raises(error, match=message):
        Session(onnx_model(graph, **CONSTANTS))


def branching(condition, otherwise, inputs="float[4] x"):
    graph = f"""({inputs}) => (float[N] y) {{ {condition}
        y = If(c) <then_branch = t () => (float[N] a) {{ a = Neg(x) }},
                   else_branch = e () => (float[N] b) {{ {otherwise} }}> }}"""
    return onnx_model(graph, **CONSTANTS)


def test_a_dead_branch_is_never_read():
    assert_agrees(branching("c = Identity(yes)", "b = Unique(x)"), {"x": floats(4)})


def test_a_setting_that_decides_a_shape_is_specialised_on():
    model = branching(
        "c = Equal(mode, three)", "b = Concat<axis=0>(x, x)", "float[4] x, int64 mode"
    )
    session = Session(model, backend="reference")
    assert [session.run({"x": floats(4), "mode": n})["y"].size for n in (3, 0, 3)] == [4, 8, 4]


def test_the_data_may_choose_between_shapes():
    model = branching("top = ReduceMax(x) c = Less(top, zero)", "b = Concat<axis=0>(x, x)")
    session = Session(model, backend="reference")
    assert [session.run({"x": np.full(4, n, "f4")})["y"].size for n in (-1, 1, -1)] == [4, 8, 4]


def test_a_loop_whose_data_decides_a_length_is_refused():
    collecting = UNTIL.replace("y) {", "y, float[N] z) {").replace("y = Loop", "y, z = Loop")
    with pytest.raises(UnsupportedError, match="Loop with scan outputs whose length depends"):
        Session(onnx_model(collecting.replace("next) {", "next, float size) {"), **CONSTANTS))


def with_functions(nodes, functions):
    header = '<ir_version: 10, opset_import: ["": 19, "my": 1]>'
    body = "".join(f'<domain: "my", opset_import: ["": 19, "my": 1]> {f}\n' for f in functions)
    return f"{header} test (float[3] x) => (float[3] y) {{ {nodes} }}\n{body}".encode()


def test_functions_pass_attributes_and_defaults_on():
    functions = [
        "Relu <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }",
        'Outer <s> (a, high) => (b) { t = my.Relu<slope: float = @s>(a)  b = Clip(t, "", high) }',
    ]
    model = with_functions("t = my.Outer<s = 0.25>(x)  y = my.Outer(t)", functions)
    assert Session(model, backend="reference").run({"x": [-8, 0, 2]})["y"].tolist() == [-1, 0, 2]


def test_a_function_that_calls_itself():
    with pytest.raises(InvalidModelError, match="calls itself"):
        Session(with_functions("y = my.F(x)", ["F (a) => (b) { t = my.F(a)  b = my.F(t) }"]))


def test_functions_that_double_at_each_level():
    doubling = [f"F{n} (a) => (b) {{ t = my.F{n + 1}(a)  b = my.F{n + 1}(t) }}" for n in range(35)]
    model = with_functions("y = my.F0(x)", [*doubling, "F35 (a) => (b) { b = Neg(a) }"])
    with pytest.raises(UnsupportedError, match="expand to more than 200000 nodes"):
        Session(model)


def test_unrolled_loops_within_each_other(monkeypatch):
    monkeypatch.setattr(scope, "MAX_NESTED_NODES", 300)
    body = "r = Concat<axis=0>(h, x)"
    for _ in range(12):
        body = f"r = Loop(three, yes, h) <body = g (i, c, h) => (c, r) {{ {body} }}>"
    model = onnx_model(f"(float[1] x) => (r) {{ h = Neg(x) {body} }}", **CONSTANTS)
    with pytest.raises(UnsupportedError, match="loops that expand to more than"):
        Session(model)
