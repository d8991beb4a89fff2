"""Apps that know only TensorFlow Lite's C API."""

import numpy as np
import pytest

from samebits import InputError, SamebitsWarning
from samebits.inputs.files import random_inputs
from samebits.runners.litert import LiteRt, Micro
from samebits.tools.compile.platforms import platform_named
from tests.support import corpus
from tests.support.command import samebits
from tests.support.requests import requested_models
from tests.support.signature_models import STORY, accumulator, told_by
from tests.support.stateful_models import last_input, running_total, sequence, summing_rnn
from tests.support.tflite_models import op, subgraph, tensor, tflite_model
from tests.tools.compile.building import (
    MEMORY_SANITIZERS,
    STRICT,
    compile_sources,
    tool,
    write_sources,
)
from tests.tools.compile.machines import PROGRAMS, execute

STATEFUL = {
    "resource": (running_total(), "{}"),
    "tensor": (tflite_model(summing_rnn(sequence("x"), sequence("y"))), "1x{}x1"),
    "shaped": (last_input(), "{}"),
}
UNSUPPORTED = subgraph(op("FlexSave", [tensor("float32", [2])], tensor("float32", [2])))


def compiled(model, folder):
    outcome = samebits("compile", model, "--name", "tensorflowlite_c", "-o", folder)
    assert outcome.status == 0, outcome.stderr
    return folder


@pytest.fixture(scope="module")
def library(classifier, tmp_path_factory):
    return compiled(classifier, tmp_path_factory.mktemp("with space"))


def assert_gives_micros_bytes(app, model, work):
    pytest.importorskip("tflite_micro")
    inputs = random_inputs(requested_models([model])[0].inputs)
    (expected,) = Micro(model.read_bytes()).run(inputs)
    (work / "input").write_bytes(next(iter(inputs.values())).tobytes())
    execute(app, model, work / "input", work / "output")
    assert (work / "output").read_bytes() == expected.tobytes()
    assert len(np.unique(expected)) > 1


def build_app(compiler, library, work, *flags):
    links = f"-L{library}/lib", "-ltensorflowlite_c", f"-Wl,-rpath,{library}/lib"
    sources = f"-I{library}/include", PROGRAMS / "tflite_app.c"
    execute(tool(compiler), *STRICT, *flags, *sources, *links, "-o", work / "app")
    return work / "app"


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "-std=c99"), ("c++", "-std=c++11")])
def test_with_a_plain_compiler(compiler, standard, library, classifier, tmp_path):
    app = build_app(compiler, library, tmp_path, standard, "-include", "samebits_models.h")
    assert_gives_micros_bytes(app, classifier, tmp_path)


@pytest.mark.parametrize(
    ("line", "target"),
    [
        ("find_package(tensorflowlite_c REQUIRED)", "tensorflowlite_c"),
        ("find_package(tensorflowlite_c REQUIRED)", "static"),
        ('add_subdirectory("${CMAKE_PREFIX_PATH}" built)', "tensorflowlite_c"),
    ],
    ids=["shared", "static", "source"],
)
def test_with_cmake(line, target, library, classifier, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(app C)
        {line}
        add_executable(app "{PROGRAMS}/tflite_app.c")
        target_link_libraries(app PRIVATE tensorflowlite_c::{target})
    """)
    execute(tool("cmake"), "-S", tmp_path, "-B", tmp_path / "b", f"-DCMAKE_PREFIX_PATH={library}")
    execute("cmake", "--build", tmp_path / "b")
    assert_gives_micros_bytes(tmp_path / "b/app", classifier, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kws_int8", "vww_int8", "resnet8_int8", "ad_int8"])
def test_real_models(name, tmp_path):
    model = corpus.model(name)
    app = build_app("cc", compiled(model, tmp_path / "library"), tmp_path)
    assert_gives_micros_bytes(app, model, tmp_path)


def test_errors_and_resizing(classifier, tmp_path):
    models = requested_models([classifier], ["image=1x12x12x3", "image=3x12x12x3"])
    write_sources(models, platform_named("c"), tmp_path)
    sources = f"-I{tmp_path}/include", PROGRAMS / "tflite_edges.c", *tmp_path.glob("src/*.c")
    execute(tool("gcc"), *STRICT, *MEMORY_SANITIZERS, *sources, "-lm", "-o", tmp_path / "app")
    execute(tmp_path / "app", classifier)


def history():
    """Adds to its input the sum of every input so far, if `present` is fed back to `past`."""
    x, past, present, y = (
        tensor("int32", [1], name=name, shapeSignature=[-1])
        for name in ("x", "past", "present", "y")
    )
    total = tensor("int32", [])
    return tflite_model(
        op("CONCATENATION", [past, x], present),
        op("SUM", [present, np.int32([0])], total),
        op("ADD", [x, total], y),
        inputs=[x, past],
        outputs=[y, present],
    )


def endless():
    """Counts for ever if its input is 123456789, which the self-test does not draw."""

    def pair():
        return [tensor("int32", []), tensor("int32", [])]

    tested, (kept, count), following = pair(), pair(), tensor("int32", [])
    test = subgraph(op("EQUAL", [tested[0], 123456789], tensor("bool", [])), inputs=tested)
    step = op("ADD", [count, 1], following)
    body = subgraph(step, inputs=[kept, count], outputs=[kept, following])
    loop = op("WHILE", pair(), pair(), condSubgraphIndex=1, bodySubgraphIndex=2)
    return tflite_model(loop, subgraphs=[test, body])


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    """Builds a program with sanitizers, and gives a function that runs it on one of the models."""
    folder = tmp_path_factory.mktemp("apps")
    (folder / "endless").write_bytes(endless())
    (folder / "all").write_bytes(accumulator())
    (folder / "part").write_bytes(accumulator(UNSUPPORTED))
    models = requested_models([folder / "endless", folder / "all"])
    models += requested_models([folder / "part"], signatures=["add"])
    (folder / "history").write_bytes(history())
    shapes = "x=1..3", "x=5", "past=0..12"
    models += requested_models([folder / "history"], shapes, state=["past=present"])
    for name, (content, shape) in STATEFUL.items():
        (folder / name).write_bytes(content)
        models += requested_models([folder / name], [f"x={shape.format(n)}" for n in (2, 3)])
    write_sources(models, platform_named("c"), folder)
    objects = compile_sources("gcc", folder, folder, *MEMORY_SANITIZERS)

    def build(program):
        sources, app = (f"-I{folder}/include", PROGRAMS / f"{program}.c"), folder / program
        execute(
            "gcc", *STRICT, *MEMORY_SANITIZERS, *sources, *objects, "-lm", "-pthread", "-o", app
        )
        return lambda name, *steps: execute(app, folder / name, *steps).splitlines()

    return build


@pytest.fixture(scope="module")
def resizing(apps):
    """Runs one of three stateful models on ones of each length in turn."""
    return apps("tflite_resizing")


def test_signatures_share_variables(apps):
    expected = list(map(str, told_by()))
    run = apps("tflite_signatures")
    assert run("all", *STORY, "reset", *STORY) == ["read add double, and 1 inputs", *expected * 2]
    assert run("part", "add", "add") == ["add, and 0 inputs", "[[3.0, 6.0]]", "[[4.0, 8.0]]"]


def test_a_signature_that_cannot_be_compiled(tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(accumulator(UNSUPPORTED))
    with pytest.warns(SamebitsWarning, match="(?s)net_extra is left out.*FlexSave"):
        models = requested_models([path])
    assert [x.name for x in models] == ["net", "net_add", "net_double"]
    assert "'extra' was not compiled" in models[0].origin.obstacle
    assert "FlexSave" in samebits("compile", path, "--signature", "extra", "-o", tmp_path).stderr
    with pytest.raises(InputError, match="no model has the signature 'sub'"):
        requested_models([path], signatures=["sub"])


def test_cancellation(apps):
    assert apps("tflite_cancel")("endless") == []


@pytest.mark.parametrize("name", ["resource", "tensor"])
def test_resizing_treats_state_as_litert_does(name, resizing):
    litert, lengths = LiteRt(STATEFUL[name][0], 1, "reference"), (2, 2, 3, 3, 2)
    ones = (np.ones((1, n, 1), "f4") if name == "tensor" else np.ones(n, "i4") for n in lengths)
    expected = [" ".join(f"{y:g}" for y in litert.run({"x": x})[0].flat) for x in ones]
    assert resizing(name, *lengths) == expected


def test_a_variable_that_cannot_be_resized_is_reported(resizing):
    first, refused, again, _, after_a_reset = resizing("shaped", 3, 2, 3, 2, "reset", 2)
    assert "the variable 'last' is int32[3], and cannot carry over" in refused
    assert [first, again, after_a_reset] == ["2 2 2", "2 2 2", "2 2"]


def test_a_state_that_grows_starts_empty_and_outlasts_a_resize(resizing):
    *sums, other_shape, _, _, full = resizing("history", 1, 1, 3, 2, 5, 3, 2, 1)
    assert sums == ["2", "3", "6 6 6", "8 8"]
    assert "one range that holds both" in other_shape
    assert "at most 12 positions" in full
    assert resizing("history", 2, "reset", 5) == ["3 3", "6 6 6 6 6"]
