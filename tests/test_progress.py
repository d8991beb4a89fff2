"""Long work reports its progress to a callback, and the command line shows it on a terminal."""

import os
import re
import subprocess
import sys

import pytest

import samebits
from samebits.progress import activity, tracked
from tests.support.onnx_models import onnx_model

RELU = "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"


class Recorder(list):
    def __call__(self, *report):
        self.append(report)

    def activities(self):
        """Their names, once it is checked that each begins at 0, grows, and ends at its total."""
        under_way = []
        for name, done, total in self:
            if not done:
                under_way.append((name, done, total))
            else:
                before = under_way.pop()
                assert (name, total) == before[::2] and before[1] < done <= total
                under_way += [(name, done, total)] * (done < total)
        assert not under_way
        return {name for name, _, _ in self}


def test_an_activity_ends_even_if_it_stops_early():
    with samebits.reporting_progress(heard := Recorder()), pytest.raises(KeyError), activity("all"):
        for item in tracked("items", "abc"):
            if item == "b":
                break
        raise KeyError
    assert heard == [
        ("all", 0, 1),
        ("items", 0, 3),
        ("items", 1, 3),
        ("items", 3, 3),
        ("all", 1, 1),
    ]
    with activity("unheard"):
        assert len(heard) == 5


def test_a_function_reports_the_work_of_the_layers_below_it(tmp_path):
    samebits.convert(onnx_model(RELU), tmp_path / "out.tflite", progress=(heard := Recorder()))
    assert heard.activities() >= {"converting", "reading the model", "verifying"}


@pytest.mark.parametrize("kind", [KeyError, TimeoutError, BrokenPipeError])
def test_a_callback_cancels_the_work_and_the_cache_is_not_blamed(kind, caplog):
    def cancel(name, *_):
        if name == "lowering to TOSA":  # which happens while an entry of the cache is written
            raise kind

    graph = f"(float[1] x) => (float[1] y) <float c = {{{os.getpid()}.25}}> {{ y = Add(x, c) }}"
    with pytest.raises(kind):
        samebits.run(onnx_model(graph), progress=cancel)
    with pytest.raises(kind), samebits.reporting_progress(cancel):
        samebits.Session(onnx_model(graph))
    assert not caplog.records


def test_a_session_reports_its_compilation():
    graph = f"(float[1] x) => (float[1] y) <float c = {{{os.getpid()}.5}}> {{ y = Add(x, c) }}"
    with samebits.reporting_progress(heard := Recorder()):  # no cache has this model
        samebits.Session(onnx_model(graph))
    assert heard.activities() >= {"lowering to TOSA", "generating code", "compiling code"}


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_a_terminal_shows_progress_and_standard_output_stays_clean(tmp_path):
    (model := tmp_path / "relu.onnx").write_bytes(onnx_model(RELU))
    ours, theirs = os.openpty()
    done = subprocess.run(
        [sys.executable, "-m", "samebits", "check", model, "--json"],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(theirs)
    os.close(ours)
    assert done.stdout.startswith(b"{") and b"\x1b" not in done.stdout
    assert re.search(r"checking .*\x1b\[2K$", shown, re.DOTALL)  # the last code erases the line
