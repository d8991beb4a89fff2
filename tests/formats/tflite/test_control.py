"""WHILE, IF and resource variables."""

import numpy as np
import pytest

from samebits import InvalidModelError, SamebitsWarning, Session, UnsupportedError, tosa
from samebits.formats.tflite.subgraph import READERS
from samebits.loader import Source
from tests.formats.tflite.oracles import assert_like_home, f, feeds, noise, ours
from tests.support.checks import assert_same_bits
from tests.support.tflite_models import const, op, subgraph, tensor, tflite_model


def i(*shape):
    return tensor("int32", shape)


def handle(name):
    result = tensor("resource", [])
    return op("VAR_HANDLE", [], result, sharedName=name, container=""), result


def counting_to(limit, *others):
    """A condition whose first input is a counter."""
    count, going = i(), tensor("bool", [])
    return subgraph(op("LESS", [count, limit], going), inputs=[count, *others])


def loop(operands, results):
    return op("WHILE", operands, results, condSubgraphIndex=1, bodySubgraphIndex=2)


def operators_of(model):
    return [type(node.op) for node in Source(model).model.read().nodes]


def check(model, home, given=(), runs=3):
    runs = feeds(model, runs, given)
    assert_like_home(model, runs, home)
    assert_same_bits(ours(model, runs, backend="cpu"), ours(model, runs))


def test_a_loop_with_weights_among_its_operands_stays_a_loop():
    count, x, weights, next_count, y = i(), f(2, 3), f(3, 3), i(), f(2, 3)
    body = subgraph(
        op("ADD", [count, 1], next_count),
        op("FULLY_CONNECTED", [x, weights, None], y),
        inputs=[count, x, weights],
        outputs=[next_count, y, weights],
    )
    results = [i(), f(2, 3), f(3, 3)]
    model = tflite_model(
        loop([i(), f(2, 3), noise((3, 3))], results),
        outputs=results[:2],
        subgraphs=[counting_to(5, f(2, 3), f(3, 3)), body],
    )
    assert operators_of(model) == [tosa.WhileLoop]
    check(model, "litert-ref", runs=6)


def tensor_list_model(steps):
    """What TensorFlow makes of a recurrent layer: row `n` of a buffer is replaced by slicing."""
    count, xs, ys, total = i(), f(steps, 3), f(steps, 3), f(3)
    next_count, row, next_total, item = i(), f(3), f(3), f(1, 3)
    head_size, tail_start = i(2), i(2)
    head, tail, joined = (tensor("float32", [1, 3], shapeSignature=[-1, 3]) for _ in range(3))
    body = subgraph(
        op("ADD", [count, 1], next_count),
        op("GATHER", [xs, count], row),
        op("ADD", [row, total], next_total),
        op("EXPAND_DIMS", [next_total, 0], item),
        op("PACK", [count, -1], head_size, valuesCount=2),
        op("PACK", [next_count, 0], tail_start, valuesCount=2),
        op("SLICE", [ys, [0, 0], head_size], head),
        op("SLICE", [ys, tail_start, [-1, -1]], tail),
        op("CONCATENATION", [head, item, tail], joined),
        inputs=[count, xs, ys, total],
        outputs=[next_count, xs, joined, next_total],
    )
    results = [i(), f(steps, 3), f(steps, 3), f(3)]
    return tflite_model(
        loop([0, f(steps, 3), np.zeros((steps, 3), np.float32), [0.0] * 3], results),
        outputs=results[2:],
        subgraphs=[counting_to(steps, f(steps, 3), f(steps, 3), f(3)), body],
    )


def test_a_loop_that_fills_a_tensor_list_stays_a_loop():
    model = tensor_list_model(6)
    assert operators_of(model) == [tosa.WhileLoop]
    check(model, "litert-ref")


def test_a_loop_whose_tensors_grow_is_unrolled():
    def growing():
        return tensor("float32", [2], shapeSignature=[-1])

    count, x, next_count, y, result = i(), growing(), i(), growing(), growing()
    body = subgraph(op("ADD", [count, 1], next_count), op("CONCATENATION", [x, x], y))
    model = tflite_model(
        loop([0, growing()], [i(), result]),
        outputs=[result],
        subgraphs=[counting_to(3, growing()), body],
    )
    assert Session(model, backend="reference").outputs[0].shape == (16,)
    check(model, "litert-ref")


def accumulate(name, amount):
    """Operators that add `amount` to a variable."""
    (find, variable), before, after = handle(name), f(4), f(4)
    read, write = (
        op("READ_VARIABLE", [variable], before),
        op("ASSIGN_VARIABLE", [variable, after], []),
    )
    return [find, read, op("ADD", [before, amount], after), write]


def initializer(**values):
    operators = []
    for name, value in values.items():
        find, variable = handle(name)
        operators += [find, op("ASSIGN_VARIABLE", [variable, value], [])]
    return subgraph(*operators, outputs=[])


def reading(name, result):
    find, variable = handle(name)
    return [find, op("READ_VARIABLE", [variable], result)]


def test_a_variable_keeps_its_value_between_runs_until_a_reset():
    x, gain, total, y = f(4), f(4), f(4), f(4)
    model = tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=1),
        *accumulate("total", x),
        *reading("total", total),
        *reading("gain", gain),
        op("MUL", [total, gain], y),
        subgraphs=[initializer(total=[1.0, 2.0, 3.0, 4.0], gain=[2.0] * 4)],
    )
    assert [state.name for state in Source(model).model.read().states] == ["total"]
    check(model, "both")
    session, ones = Session(model), {"t0": np.ones(4, np.float32)}
    firsts = [session.run(ones)[session.outputs[0].name][0] for _ in range(3)]
    session.reset()
    assert [*firsts, session.run(ones)[session.outputs[0].name][0]] == [4, 6, 8, 4]


def test_a_quantised_variable_starts_from_a_value_that_is_computed_once():
    def q():
        return tensor("int8", [4], 0.1, -5)

    (find, variable), start, old, new = handle("v"), q(), q(), q()
    first_run = initializer(v=start)
    first_run.operators.insert(0, op("QUANTIZE", [[0.5, -1.0, 3.33, 0.0]], start))
    first_run.inputs = []
    model = tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=1),
        find,
        op("READ_VARIABLE", [variable], old),
        op("ADD", [old, q()], new),
        op("ASSIGN_VARIABLE", [variable, new], []),
        outputs=[new],
        subgraphs=[first_run],
    )
    check(model, "both")


def test_variables_are_written_inside_a_branch_inside_a_loop():
    def branch(name):
        x, y = f(4), f(4)
        return subgraph(*accumulate(name, x), op("NEG", [x], y), inputs=[x], outputs=[y])

    count, x, next_count, early, y = i(), f(4), i(), tensor("bool", []), f(4)
    body = subgraph(
        op("ADD", [count, 1], next_count),
        op("LESS", [count, 1], early),
        op("IF", [early, x], y, thenSubgraphIndex=3, elseSubgraphIndex=4),
        inputs=[count, x],
        outputs=[next_count, y],
    )
    a, b = f(4), f(4)
    first_run = initializer(a=[1.0] * 4, b=[2.0] * 4)
    model = tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=5),
        loop([0, f(4)], [i(), f(4)]),
        *reading("a", a),
        *reading("b", b),
        outputs=[a, b],
        subgraphs=[counting_to(4, f(4)), body, branch("a"), branch("b"), first_run],
    )
    check(model, "litert-ref")


def test_a_loop_s_condition_may_read_a_variable_that_its_body_writes_or_nobody_does():
    now, limit, first, going = f(4), f(4), f(), tensor("bool", [])
    gap, count, result = f(4), i(), i()
    condition = subgraph(
        *reading("total", now),
        *reading("limit", limit),
        op("SUB", [limit, now], gap),
        op("REDUCE_MIN", [gap, 0], first),
        op("GREATER", [first, -7.0], going),
        inputs=[i()],
    )
    body = subgraph(*accumulate("total", [2.0] * 4), op("ADD", [count, 1], i()))
    model = tflite_model(loop([i()], [result]), subgraphs=[condition, body])
    counts = ours(model, [{"t0": np.array(10, np.int32)}] * 2)
    assert counts == [14, 10]


def branching(condition, then, otherwise, form=("float32",)):
    def t():
        return tensor(form[0], [5], *form[1:])

    choice = op("IF", [condition, t()], t(), thenSubgraphIndex=1, elseSubgraphIndex=2)
    return tflite_model(choice, subgraphs=[subgraph(op(k, [t()], t())) for k in (then, otherwise)])


@pytest.mark.parametrize(
    ("form", "home"), [(("float32",), "both"), (("uint8", 0.1, 100), "litert-ref")]
)
def test_a_branch_is_chosen_by_data(form, home):
    check(branching(tensor("bool", [1]), "RELU", "RELU6", form), home, runs=8)


def test_a_dead_branch_is_never_entered():
    model = branching(const([False]), "NoSuchOperator", "NEG")
    x = noise(5)
    assert_same_bits(ours(model, [{"t0": x}]), [-x])


def test_what_is_unsupported_in_a_branch_is_named():
    with pytest.raises(UnsupportedError, match="NoSuchOperator"):
        Session(branching(tensor("bool", [1]), "NoSuchOperator", "NEG"))


def test_what_is_unsupported_in_a_loop_is_named():
    body = subgraph(op("NoSuchOperator", [i()], i()))
    with pytest.raises(UnsupportedError, match="NoSuchOperator"):
        Session(tflite_model(loop([i()], [i()]), subgraphs=[counting_to(3), body]))


def test_a_branch_with_something_unsupported_falls_back_whole(monkeypatch):
    monkeypatch.delitem(READERS, "UNIQUE")
    x, found, count = f(5), f(5), f()
    then = subgraph(op("UNIQUE", [x], [found, i(5)]), op("SUM", [found, 0], count), outputs=[count])
    choice = op("IF", [tensor("bool", [1]), f(5)], f(), thenSubgraphIndex=1, elseSubgraphIndex=2)
    model = tflite_model(choice, subgraphs=[then, subgraph(op("SUM", [f(5), 0], f()))])
    inputs = {"t0": np.array([True]), "t1": np.float32([1, 1, 2, 2, 4])}
    with pytest.warns(SamebitsWarning, match="IF"):
        assert ours(model, [inputs], fallback=True) == [7]


def test_a_subgraph_that_calls_itself_is_refused():
    body = subgraph(loop([i()], [i()]))
    with pytest.raises(InvalidModelError, match="calls itself"):
        Session(tflite_model(loop([i()], [i()]), subgraphs=[counting_to(3), body]))


def test_a_composite_is_its_decomposition():
    composite = op("STABLEHLO_COMPOSITE", [f(5)], f(5), name="odml.x", decompositionSubgraphIndex=1)
    model, x = tflite_model(composite, subgraphs=[subgraph(op("NEG", [f(5)], f(5)))]), noise(5)
    assert_same_bits(ours(model, [{"t0": x}]), [-x])
