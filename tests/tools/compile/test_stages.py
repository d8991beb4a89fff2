"""Libraries of models whose data decides a size, against sessions on `reference`."""

import subprocess

import numpy as np
import pytest

from samebits import Session
from tests.session.test_stages import ABOVE, CONSTANTS, COUNT, PICKED, with_positives
from tests.support.command import samebits
from tests.support.marks import skip_if_missing
from tests.support.onnx_models import onnx_model
from tests.support.requests import requested_models
from tests.support.tflite_models import op, tensor, tflite_model
from tests.tools.compile.machines import MACHINES, execute, run_at_sizes
from tests.tools.compile.test_ranges import built

LENGTH = "top = ReduceMax(x) length = Cast<to=7>(top)"
MODELS = {
    "coordinates": f"{ABOVE} square = Reshape(above, pairs) y = NonZero(square)",
    "assignment": f"{PICKED} squares = Mul(picked, picked) y = ScatterND(x, rows, squares)",
    "best": f"""{PICKED} n = Shape(picked) both = Concat<axis=0>(n, three) k = ReduceMin(both)
        best, where = TopK(picked, k) y = Concat<axis=0>(best, x, picked)""",
    "two_counts": f"""{PICKED} u, at_first, back, often = Unique(picked)
        f = Cast<to=1>(often) product = Mul(u, f) y = Gather(product, back)""",
    "slice": f"{COUNT} y = Slice(x, first, n)",
    "clipped_range": f"{LENGTH} n = Clip(length, i0, i2) end = Squeeze(n) y = Range(i0, end, i1)",
    "pairs": f"{PICKED} y = Reshape(picked, pairs)",
    "without_stages": "y = Neg(x)",
}
# The end of a YOLO export: a row of the box, the class and the score for each detection.
DETECTOR = """(float[1, 20, 4] boxes, float[1, 3, 20] scores) => (float[?, 6] y, int64[?, 3] kept) {
    kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    label = Gather<axis=1>(kept, second)
    box = Gather<axis=1>(kept, i2)
    all = Squeeze(boxes, first)
    corners = Gather(all, box)
    flat = GatherND(scores, kept)
    score = Unsqueeze(flat, second)
    class = Cast<to=1>(label)
    y = Concat<axis=1>(corners, class, score)
}"""
LIMITS = {"most": [5], "overlap": np.float32([0.5]), "least": np.float32([0.5]), "second": [1]}


def saved(nodes, folder, name="model", inputs="float[12] x"):
    graph = nodes if nodes.startswith("(") else f"({inputs}) => (y) {{ {nodes} }}"
    (path := folder / f"{name}.onnx").write_bytes(onnx_model(graph, **CONSTANTS, **LIMITS))
    return path


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example program of a library of all the `MODELS`, built with sanitizers."""
    folder = tmp_path_factory.mktemp("stages")
    models = requested_models([saved(nodes, folder, name) for name, nodes in MODELS.items()])
    return built(models, folder / "examples/main.c", folder)


def run(example, name, x):
    given, found = example.with_name("x"), example.with_name("y")
    given.write_bytes(x.tobytes())
    done = subprocess.run([example, "--model", name, given, found], capture_output=True, text=True)
    return done.stderr if done.returncode else found.read_bytes()


@pytest.mark.parametrize("name", MODELS)
def test_every_count_gives_the_bytes_of_a_session(name, example):
    session = Session(example.with_name(f"{name}.onnx"), backend="reference")
    for x in map(with_positives, (0, 2, 12) if name == "pairs" else (0, 1, 2, 5, 12)):
        assert run(example, name, x) == session.run({"x": x})["y"].tobytes()


def test_the_self_tests_pass(example):
    assert execute(example).count("same bits") == len(MODELS)


def test_a_count_that_the_model_does_not_take_is_a_status(example):
    said = run(example, "pairs", with_positives(5))
    assert said == "node 'at' got 5, but the nodes that follow do not take that at.shape[1]\n"


def test_tensorflow_lite_has_the_output_sizes_after_each_run(tmp_path):
    x, above, at = tensor("float32", [3], name="x"), tensor("bool", [3]), tensor("int64", [1, 1])
    nodes = op("GREATER", [x, 0.0], above), op("WHERE", [above], at)
    path = tmp_path / "model.tflite"
    path.write_bytes(tflite_model(*nodes, op("GATHER_ND", [x, at], tensor("float32", [1]))))
    app = built(requested_models([path]), "tflite_counts.c", tmp_path)
    assert execute(app, path, 1, 3, 0, 2).splitlines() == ["1: 1", "3: 1 2 3", "0:", "2: 1 2"]


@pytest.mark.parametrize(
    "name", ["wasm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("host", "cortex-a53"))]
)
def test_a_detector(name, tmp_path):
    machine, path = MACHINES[name], saved(DETECTOR, tmp_path)
    skip_if_missing(machine.missing)
    isa = ["--isa", machine.isa] if machine.isa else []
    outcome = samebits("compile", path, "--target", machine.target, *isa, "-o", tmp_path)
    assert "y, float32[0..15,6]" in outcome.stdout, outcome.stderr
    rng, session = np.random.default_rng(0), Session(path, backend="reference")
    boxes, noise = rng.random((1, 20, 4), np.float32), rng.random((1, 3, 20), np.float32)
    runs = [[boxes, x] for x in (noise / 2, np.float32(noise == noise.max()), noise + 1)]
    found = run_at_sizes(machine, tmp_path, runs, 2, tmp_path, self_test=True)
    for inputs, outputs, count in zip(runs, found, (0, 1, 15), strict=True):
        expected = session.run(dict(zip(("boxes", "scores"), inputs)))
        assert len(expected["y"]) == count
        assert outputs == [y.tobytes() for y in expected.values()]


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (
            f"{LENGTH} y = ConstantOfShape(length)",
            [],
            "'length' decides a size, and nothing bounds",
        ),
        (f"{PICKED} y = RandomUniformLike(picked)", [], "random numbers"),
        (f"{PICKED} y = Squeeze(picked)", [], "whose rank the data decides"),
        (
            f"""top = ReduceMax(x) c = Greater(top, zero) y = If(c) <
            then_branch = g () => (u) {{ {PICKED} u = Neg(picked) }},
            else_branch = h () => (v) {{ v = Neg(x) }}>""",
            [],
            "whose branches decide a size",
        ),
        (MODELS["slice"], ["--target", "cortex-m4"], "The data decides a size"),
        (MODELS["slice"], ["--trace"], "Leave out --trace"),
        (MODELS["slice"], ["--gpu"], "Leave out --gpu"),
        (MODELS["slice"], ["--shape", "x=70..90"], "Repeat --shape"),
    ],
)
def test_refusals(nodes, options, message, tmp_path):
    path, shape = saved(nodes, tmp_path, inputs="float[n] x"), ["--shape", "x=100"]
    outcome = samebits("compile", path, "-o", tmp_path / "o", *shape, *options)
    assert outcome.status == 2 and message in " ".join(outcome.stderr.split())
    assert not (tmp_path / "o").exists()
