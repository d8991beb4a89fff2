"""The judge must not flatter."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.tools.diagnose.pairs.measure import Usage
from tests.tools.diagnose.pairs.score import MB, Result, targets

FAULT = {"fault": {"place": ["conv2"], "causes": ["padding"], "moves_output": True}}


def finding(cause="padding", layer="conv2", proved=True, fault=True):
    return {"cause": cause, "b_tensor": "t", "b_layer": layer, "proved": proved, "fault": fault}


def result(pair, verdict, *findings, size=MB, **usage):
    status = int(verdict in ("diverged", "inconclusive"))
    return Result(
        "", pair, {"verdict": verdict, "findings": findings}, Usage(status, **usage), size
    )


@pytest.mark.parametrize(
    ("judged", "misses"),
    [
        (result({}, "rounding"), []),
        (result({}, "diverged"), ["false alarm"]),
        (result({}, "inconclusive"), ["inconclusive"]),
        (Result("", {}, {}, Usage(2), MB), ["false alarm"]),
        (result({}, "rounding", cpu_seconds=31, total_bytes=306 * MB), ["slow", "memory"]),
        (result({}, "rounding", size=40 * MB, cpu_seconds=31, total_bytes=500 * MB), []),
        (result(FAULT, "diverged", finding(layer="conv1", fault=False), finding()), []),
        (result(FAULT, "diverged", finding(layer="conv2, relu2")), []),
        (result(FAULT, "rounding"), ["passed", "not located", "not named"]),
        (result(FAULT, "diverged", finding("unknown", proved=False)), ["not named"]),
        (result(FAULT, "diverged", finding("activation")), ["proved wrongly", "not named"]),
        (result(FAULT, "diverged", finding(), finding(layer="conv3")), ["proved wrongly"]),
        (
            result(FAULT, "diverged", finding(layer="conv21", proved=False), finding()),
            ["not located", "not named"],
        ),
    ],
)
def test_misses(judged, misses):
    assert judged.misses == misses


@pytest.mark.parametrize(
    ("sure", "unsure", "missed"),
    [(78, 2, []), (77, 3, ["Inconclusive"]), (79, 0, ["Healthy pairs"])],
)
def test_targets(sure, unsure, missed):
    results = [result({}, "rounding")] * sure + [result({}, "inconclusive")] * unsure
    assert [label for label, *_, met in targets(results, complete=True) if not met] == missed


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_worker_that_outlives_the_command_is_measured():
    worker = (
        "import os, time\n"
        "if os.fork(): raise SystemExit(3)\n"
        "block = b'x' * 100_000_000\n"
        "while time.process_time() < 0.3: pass"
    )
    # In a process of its own, since `measure` waits for every child.
    script = (
        "import sys; from tests.tools.diagnose.pairs.measure import measure\n"
        f"print(*vars(measure([sys.executable, '-c', {worker!r}], 60)).values())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    status, seconds, largest, total = map(float, printed.split())
    assert status == 3
    assert seconds >= 0.3
    assert 100 * MB < largest <= total
