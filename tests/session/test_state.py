"""A session has one state, whatever the shapes of its inputs."""

import numpy as np
import pytest

from samebits import InputError, Session, UnsupportedError
from samebits.formats.tflite.call import READERS
from samebits.runners.litert import LiteRt
from tests.support.stateful_models import last_input, running_total, sequence, summing_rnn
from tests.support.tflite_models import op, tensor, tflite_model

pytestmark = pytest.mark.filterwarnings("ignore:LiteRT runs these nodes")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_state_follows_the_shapes_even_of_code_that_was_dropped(backend, monkeypatch):
    monkeypatch.setattr("samebits.session.executables.MAX_SPECIALIZATIONS", 2)
    ours = Session(running_total(), backend=backend)
    for _ in range(2):
        litert = LiteRt(running_total(), 1, "reference")
        for length in (2, 3, 3, 2, 1, 3, 2):
            inputs = {"x": np.arange(1, length + 1, dtype="i4")}
            assert ours.run(inputs)["y"].tolist() == litert.run(inputs)[0].tolist()
        ours.reset()


def test_a_shape_that_cannot_share_the_state_is_refused_until_a_reset():
    ours = Session(last_input(), backend="reference")
    assert ours.run({"x": [1, 2, 3]})["y"].tolist() == [2, 4, 6]
    for _ in range(2):
        with pytest.raises(InputError, match=r"'last' int32\[3\], and would .* int32\[2\].*reset"):
            ours.run({"x": np.ones(2, "i4")})
    assert ours.run({"x": [3, 2, 1]})["y"].tolist() == [6, 4, 2]
    ours.reset()
    assert ours.run({"x": [1, 2]})["y"].tolist() == [2, 4]


def test_a_shape_that_depends_on_state_is_refused():
    with pytest.raises(UnsupportedError, match="changes as it runs"):
        Session(running_total("TILE"), backend="reference").run({"x": [1, 2]})


def sums(ours, length):
    return ours.run({"x": np.ones((1, length, 1), "f4")})["y"].ravel().tolist()


def split_at(operator, monkeypatch, *operators):
    Session(running_total(), backend="reference")  # fills the table of operators
    monkeypatch.delitem(READERS, operator)
    return Session(tflite_model(*operators), backend="reference", fallback=True)


def rnn_of_magnitudes():
    return op("ABS", [sequence("x")], inner := sequence()), summing_rnn(inner, sequence("y"))


def test_our_part_of_a_split_model_keeps_its_state(monkeypatch):
    ours = split_at("ABS", monkeypatch, *rnn_of_magnitudes())
    assert [sums(ours, length) for length in (2, 1, 2)] == [[1, 2], [3], [4, 5]]


def test_litert_is_not_left_to_clear_its_part(monkeypatch):
    ours = split_at("UNIDIRECTIONAL_SEQUENCE_RNN", monkeypatch, *rnn_of_magnitudes())
    assert sums(ours, 2) == [1, 2]
    with pytest.raises(InputError, match="LiteRT holds it"):
        sums(ours, 1)
    assert sums(ours, 2) == [3, 4]
    ours.reset()
    assert sums(ours, 1) == [1]


def test_state_is_not_left_behind_when_a_later_shape_falls_back(monkeypatch):
    ours = Session(tflite_model(*rnn_of_magnitudes()), backend="reference", fallback=True)
    assert sums(ours, 2) == [1, 2]
    monkeypatch.delitem(READERS, "ABS")
    with pytest.raises(InputError, match="another runtime"):
        sums(ours, 1)
    assert sums(ours, 2) == [3, 4]


def picking_after(*operators):
    """The operators, which end in a float sequence, and then a GATHER from it."""
    picks = tensor("int32", [1], name="pick")
    return *operators, op("GATHER", [operators[-1].outputs[0], picks], sequence("picked"), axis=1)


def pick(ours, index):
    return ours.run({"x": np.ones((1, 2, 1), "f4"), "pick": [index]})["picked"].item()


def test_a_failed_check_undoes_the_parts_before_it(monkeypatch):
    rnn = summing_rnn(sequence("x"), inner := sequence())
    ours = split_at("ABS", monkeypatch, *picking_after(rnn, op("ABS", [inner], sequence())))
    for total in (2, 4, 6):
        with pytest.raises(InputError, match="node 'picked' got 2"):
            pick(ours, 2)
        assert pick(ours, 1) == total


def test_a_run_that_litert_cannot_undo_needs_a_reset(monkeypatch):
    operators = picking_after(*rnn_of_magnitudes())
    ours = split_at("UNIDIRECTIONAL_SEQUENCE_RNN", monkeypatch, *operators)
    assert pick(ours, 1) == 2
    with pytest.raises(InputError, match="node 'picked' got 2"):
        pick(ours, 2)
    with pytest.raises(InputError, match=r"cannot be undone. Call reset\(\)"):
        pick(ours, 1)
    ours.reset()
    assert pick(ours, 1) == 2


def test_one_variable_is_not_split_in_two(monkeypatch):
    state, a, b = tensor("float32", [1, 1], isVariable=True), sequence(), sequence()
    first, last = summing_rnn(sequence("x"), a, state), summing_rnn(b, sequence("y"), state)
    with pytest.raises(UnsupportedError, match="would need the state"):
        split_at("ABS", monkeypatch, first, op("ABS", [a], b), last)
