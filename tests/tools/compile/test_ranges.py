"""Libraries that are compiled for ranges of sizes."""

import itertools
import re

import numpy as np
import pytest

from samebits import InputError, Session
from samebits.codegen.binding import SizeTable
from samebits.ir.sizes import symbol
from samebits.ir.symbols import Symbols
from samebits.tools.compile.boxes import Boxes, upper_bounds
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.sources import library_sources
from tests.support import corpus
from tests.support.checks import assert_same_bits
from tests.support.command import samebits
from tests.support.marks import skip_if_missing
from tests.support.onnx_models import onnx_model
from tests.support.requests import requested_models
from tests.support.stateful_models import running_total
from tests.tools.compile.building import MEMORY_SANITIZERS, STRICT, tool, write_sources
from tests.tools.compile.machines import MACHINES, PROGRAMS, execute, run_at_sizes

SUM = """(float[batch, n, 3] a, float[batch, n, 3] b) => (float[?, ?, ?] y, float[?, ?, ?] half) {
    sum = Add(a, b)
    y = Softmax<axis = 1>(sum)
    half = Slice(sum, zero, end, one, two)
}"""
JOINED = """(float[p] past, float[m] mask) => (float[?] y) {
    joined = Concat<axis = 0>(past, pair)
    y = Mul(joined, mask)
}"""
WINDOW = "(float[1, 1, n] x) => (float[?, ?, ?] y) { y = Conv(x, w) }"
TABLE = """(float[n] x) => (float[?] y) {
    n = Shape(x)
    positions = Slice(table, zero, n)
    y = Add(x, positions)
}"""
UNNAMED = "(float[?] a, float[?] b, float[?] c) => (float[?] y, float[?] z) {y=Add(a,b) z=Neg(c)}"
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "end": [2**40], "pair": np.float32([1, 2])}
CONSTANTS |= {"w": np.ones((1, 1, 5), "f4"), "table": np.arange(50, dtype="f4")}


def saved(graph, folder):
    (path := folder / "model.onnx").write_bytes(onnx_model(graph, **CONSTANTS))
    return path


def built(models, program, folder):
    write_sources(models, platform_named("c"), folder)
    sources = f"-I{folder}/include", PROGRAMS / program, *folder.glob("src/*.c")
    flags = "-std=c99", *STRICT, *MEMORY_SANITIZERS
    execute(tool("gcc"), *flags, *sources, "-lm", "-o", folder / "app")
    return folder / "app"


def test_the_c_api(tmp_path):
    models = requested_models([saved(SUM, tmp_path)], ["a=1..2x0..20x3"])
    models += requested_models([saved(JOINED, tmp_path)], ["past=0..8", "mask=2..10"])
    execute(built(models, "ranges.c", tmp_path))


def test_tensorflow_lite_resizes_and_keeps_the_state(tmp_path):
    (path := tmp_path / "total").write_bytes(running_total())
    app = built(requested_models([path], ["x=1..6", "x=9"]), "tflite_resizing.c", tmp_path)
    session, lengths = Session(path, backend="reference"), (2, 6, 1, 9, 5)
    results = (session.run({"x": np.ones(n, "i4")}).popitem()[1] for n in lengths)
    assert execute(app, path, *lengths).splitlines() == [" ".join(map(str, y)) for y in results]
    refused = execute(app, path, 7)
    assert refused.endswith('--shape "x=1..9"\n')


def test_the_javascript_wrapper(tmp_path):
    arguments = "--shape", "a=1x1..20x3", "--target", "wasm", "-o", tmp_path
    node, outcome = tool("node"), samebits("compile", saved(SUM, tmp_path), *arguments)
    assert "b, float32[1,1..20,3]" in outcome.stdout, outcome.stderr
    execute(
        node, PROGRAMS / "ranges.mjs", tmp_path / "lib/samebits.mjs", tmp_path / "lib/model.wasm"
    )


@pytest.mark.parametrize(
    ("graph", "given", "works"),
    [(WINDOW, "x=1x1x1..100000", "x=1x1x5..100000"), (TABLE, "x=2..80", "x=2..50")],
)
def test_a_refusal_names_a_range_that_works(graph, given, works, tmp_path):
    with pytest.raises(InputError, match=f"does not take .* use --shape {re.escape(works)}$"):
        requested_models([saved(graph, tmp_path)], [given])
    assert not len(requested_models([saved(graph, tmp_path)], [works])[0].ranged.misfits)


def test_unnamed_axes_have_one_size_if_the_model_needs_that(tmp_path):
    (model,) = requested_models([saved(UNNAMED, tmp_path)], [f"{x}=1..9" for x in "abc"])
    assert [x.axes for x in model.ranged.free] == [(("a", 0), ("b", 0)), (("c", 0),)]


def test_a_guard_from_code_generation_gets_another_program(tmp_path):
    (model,) = requested_models([saved(WINDOW, tmp_path)], ["x=1x1x10..40"])
    (piece,) = model.ranged.pieces
    assert piece.graph.inputs["x"].shape[2] > 20
    assert "src/model0_1.c" in library_sources([model], platform_named("c"), "models").files
    assert model.ranged.pieces[1].boxes.largest == (20,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["x=1x1x9..5"], "lowest size first"),
        (["x=1x1x5.."], "NAME=1x1..512"),
        (["x=1x1x5..9999999999"], "none over"),
        (["x=1..2x1x5..9"], "was given the shape [2, 1, 9]"),
        (["x=1x1x1..4"], "Give ranges of sizes that it takes"),
        (["x=1x1x5..9", "--target", "cortex-m4"], "takes no ranges"),
        (["x=1x1x5..9", "--trace"], "does not take ranges"),
    ],
)
def test_refusals(options, message, tmp_path):
    outcome = samebits(
        "compile", saved(WINDOW, tmp_path), "-o", tmp_path / "o", "--shape", *options
    )
    assert outcome.status and message in " ".join(outcome.stderr.split())
    assert not (tmp_path / "o").exists()


def test_boxes_agree_with_enumeration():
    symbols, ranges = Symbols(), (range(1, 30), range(41))
    a, b = (symbol(symbols, "n", 12, x[0], x[-1]) for x in ranges)
    assert a % 3 == 0 and a * b > 50 - a and b // a < 4
    expected = {(a, b) for a, b in itertools.product(*ranges) if a % 3 == 0 and a * b > 50 - a}
    expected = {(a, b) for a, b in expected if b // a < 4}

    def points(boxes):
        ends = zip(boxes.low, boxes.high + 1)
        return sorted(x for low, stop in ends for x in itertools.product(*map(range, low, stop)))

    passed, failed = Boxes.of(ranges).split(symbols)
    assert points(passed) == sorted(expected)
    assert points(passed + failed) == list(itertools.product(*ranges))
    slot = (table := SizeTable(symbols)).slot(b % 8 * 100 + a)  # which is not largest at the top
    assert upper_bounds(table, symbols)[slot] >= max(b % 8 * 100 + a for a, b in expected)


@pytest.mark.slow
def test_one_minilm_embeds_sentences_of_several_lengths_on_arm64(tmp_path):
    machine, path = MACHINES["cortex-a53"], corpus.exported("minilm")
    skip_if_missing(machine.missing)
    options = "--shape", "input_ids=1x1..512", "--target", "linux-arm64", "--isa", "neon"
    assert samebits("compile", path, *options, "-o", tmp_path).status == 0
    words = [7592, 2088, 1010, 2023, 2003, 1037, 3231, 6251, 1012]
    sentences = [np.array([x]) for x in ([101], *([101, *words[:n], 102] for n in (0, 3, 9)))]
    names = "input_ids", "attention_mask", "token_type_ids"
    runs = [[x, np.ones_like(x), np.zeros_like(x)] for x in sentences]
    for inputs, found in zip(runs, run_at_sizes(machine, tmp_path, runs, 1, tmp_path), strict=True):
        (expected,) = Session(path).run(dict(zip(names, inputs))).values()
        assert_same_bits([np.frombuffer(found[0], "f4").reshape(expected.shape)], [expected])
