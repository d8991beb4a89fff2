"""`compile --state` gives the bytes of passing each output back by hand."""

import numpy as np
import pytest

from samebits import Session
from samebits.tools.compile.platforms import platform_named
from tests.support.command import samebits
from tests.support.fed_back_models import CASES, CONCAT, GROUP_QUERY, RECURRENT, STRIDED
from tests.support.marks import skip_if_missing
from tests.support.requests import requested_models
from tests.tools.compile.building import MEMORY_SANITIZERS, STRICT, tool, write_sources
from tests.tools.compile.machines import MACHINES, PROGRAMS, execute, linux_example

COUNTS = (3, 1, 1, 4, 1)
TOKENS = ["ids=1..2x1..6", "mask=1..2x1..10"]
SHAPES = {
    "group query": TOKENS,
    "recurrent": ["x=1..2x1..6x4"],
    "window": ["x=1..2x1..6x4", "window=1..2x0..5x4"],
    "scatter": ["x=1..6x4"],
}


def saved(case, folder):
    (path := folder / "model.onnx").write_bytes(case.model)
    return path


def pairs(case):
    return [f"{x}={y}" for x, y in case.state.items()]


def app_for(case, shapes, folder):
    models = requested_models([saved(case, folder)], shapes, state=pairs(case))
    write_sources(models, platform_named("c"), folder)
    sources = f"-I{folder}/include", PROGRAMS / "steps.c", *folder.glob("src/*.c")
    flags = "-std=c99", *STRICT, *MEMORY_SANITIZERS
    execute(tool("gcc"), *flags, *sources, "-lm", "-o", folder / "app")
    return [folder / "app"]


def answers(command, lines, folder, env=None):
    (folder / "script").write_text("\n".join(lines))
    return execute(*command, folder / "script", env=env).splitlines()


def line(inputs):
    words = ([x.ndim, *x.shape, x.nbytes, x.tobytes().hex()] for x in inputs.values())
    return "run " + " ".join(str(word) for each in words for word in each)


def expected(case, batch, counts=COUNTS, floats=None):
    session = Session(case.model, backend="reference", floats=floats)
    results, _ = case.by_hand(session.run, batch, counts)
    return [b"".join(y.tobytes() for y in outputs.values()).hex() for outputs in results]


def check_batches(case, command, folder, env=None, floats=None):
    one, two = ([*map(line, case.runs(batch, COUNTS))] for batch in (1, 2))
    found = answers(command, [*two, "reset", *one, "test", *two], folder, env)
    assert found == [y for batch in (2, 1, 2) for y in expected(case, batch, floats=floats)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_a_library_holds_the_state(name, tmp_path):
    check_batches(CASES[name], app_for(CASES[name], SHAPES[name], tmp_path), tmp_path)


def test_a_refused_or_failed_run_leaves_the_state(tmp_path):
    command, steps = app_for(CONCAT, TOKENS, tmp_path), CONCAT.runs(2, COUNTS)
    check_batches(CONCAT, command, tmp_path)
    wrong = [
        line(CONCAT.step(1, 3, 1)),
        line(CONCAT.step(2, 4, 1)),
        "again",
        line(steps[1] | {"ids": np.full((2, 1), 99)}),
    ]
    lines = [line(steps[0]), *wrong, *map(line, steps[1:]), "again"]
    first, batch, mask, stale, index, *rest, full = answers(command, lines, tmp_path)
    assert [first, *rest] == expected(CONCAT, 2)
    assert "the state has another size" in batch and "an index must be" in index
    assert all("at most 10 positions" in text for text in (mask, stale, full))


def test_outputs_are_described_at_the_top_of_the_inputs(tmp_path):
    (model,) = requested_models([saved(CONCAT, tmp_path)], TOKENS, state=pairs(CONCAT))
    assert [x.shape for x in model.tensors] == [(2, 6), (2, 10), (2, 2, 6, 16)]


def test_outputs_are_described_for_a_state_that_is_not_overfilled(tmp_path):
    shapes = ["x=1..6x16", "past=0..8x16"]
    (model,) = requested_models([saved(STRIDED, tmp_path)], shapes, state=pairs(STRIDED))
    assert [y.shape for y in model.outputs] == [(3, 8)]


@pytest.mark.slow
def test_fixed_shapes_need_no_resizing(tmp_path):
    steps = RECURRENT.runs(1, (2, 2))
    command = app_for(RECURRENT, ["x=1x2x4"], tmp_path)
    assert answers(command, ["test", *map(line, steps)], tmp_path) == expected(RECURRENT, 1, (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "floats"),
    [("cortex-a53", None), *((name, "portable") for name in ("host", "wasm", "cortex-a53"))],
)
def test_a_decoder_on_each_kind_of_target(name, floats, tmp_path):
    machine, out = MACHINES[name], tmp_path / "out"
    skip_if_missing(machine.missing)
    options = ["--state=past.*=present.*", *(f"--shape={x}" for x in TOKENS)]
    options += (f"--{key}={x}" for key, x in (("isa", machine.isa), ("floats", floats)) if x)
    model = saved(GROUP_QUERY, tmp_path)
    outcome = samebits("compile", model, "--target", machine.target, *options, "-o", out)
    assert "state: 2 tensors of up to 10 positions" in outcome.stdout, outcome.stderr
    if name == "wasm":
        app, env = (PROGRAMS / "steps.mjs", out / "lib/samebits.mjs", out / "lib/model.wasm"), None
    else:
        *app, env = linux_example(machine.platform, out, tmp_path, PROGRAMS / "steps.c")
    check_batches(GROUP_QUERY, [*machine.command, *app], tmp_path, env, floats)
    assert expected(GROUP_QUERY, 1, floats="portable") != expected(GROUP_QUERY, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--state past.key --shape ids=1x1", "Write it as INPUT=OUTPUT"),
        ("--state cache=y", "has no input 'cache'"),
        ("--state past.*=present.* --shape ids=1x1 --shape mask=1x1", "past.key=1x2x0..512x16"),
        ("--state past.*=present.* --shape ids=1x1..9 --shape mask=1x1..8", "would overfill"),
    ],
)
def test_refusals(options, message, tmp_path):
    outcome = samebits("compile", saved(CONCAT, tmp_path), "-o", tmp_path / "o", *options.split())
    assert outcome.status and message in " ".join(outcome.stderr.split())
