"""An option has one name and one meaning, in every command and in Python."""

import functools
import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import samebits as package
from samebits.cli import COMMANDS, command_group
from samebits.errors.advice import keyword_of
from samebits.runners import RUNNERS
from samebits.tools.compile.platforms import PLATFORMS
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.paths import ROOT
from tests.support.signature_models import accumulator
from tests.support.tflite_models import const, op, tensor, tflite_model

WITH_FUNCTIONS = [name for name in COMMANDS if name != "demo"]
# These choose what is shown, or stand for what a Python program does itself.
ONLY_IN_COMMANDS = {"--json", "--plugin", "--html", "--repro", "--layers", "--exact"}
ONLY_IN_FUNCTIONS = {"progress", "on_text"}
# Each command says what it writes and which targets it has.
WITH_THEIR_OWN_HELP = {"--output", "--for"}
DEFAULTS_THAT_DIFFER = {("generate", "backend"), ("run", "seed")}  # None stands for the usual one

TEXT = """(int64[B, N] ids, int64[B, N] mask, float[1] gain) => (float[B, N] y) {
    kept = Mul(ids, mask)  real = Cast<to = 1>(kept)  y = Mul(real, gain) }"""
LAYER = "(float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }"
ROWS = np.random.default_rng(0).standard_normal((8, 32)).astype("f4")


@functools.cache
def command(name):
    return command_group([name]).commands[name]


def options_of(name):
    return {x.opts[0]: x for x in command(name).params if x.param_type_name == "option"}


def signature_of(name):
    return inspect.signature(getattr(package, {"eval": "evaluate"}.get(name, name)))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.onnx").write_bytes(onnx_model(TEXT))
    Path("layer.onnx").write_bytes(onnx_model(LAYER, w=np.eye(32, dtype="f4")))
    Path("counter.tflite").write_bytes(accumulator())
    np.save("rows.npy", ROWS)


@pytest.mark.parametrize("name", WITH_FUNCTIONS)
def test_a_function_takes_the_options_of_its_command(name):
    keywords, options = signature_of(name).parameters, options_of(name)
    wanted = {keyword_of(x) for x in options.keys() - ONLY_IN_COMMANDS}
    wanted |= {x.name for x in command(name).params if x.param_type_name == "argument"}
    wanted -= set() if "data" in wanted else {"preprocessing"}  # `inputs` are arrays already
    if name == "check":  # the released manual shows `check(model, runner, fix=path)`
        wanted = wanted - {"output", "target"} | {"runner"}
    assert wanted == keywords.keys() - ONLY_IN_FUNCTIONS and "progress" in keywords
    for option, declared in options.items():
        keyword = keywords.get(keyword_of(option))
        if keyword and keyword.default is not keyword.empty and keyword.name != "preprocessing":
            is_same = (declared.default or None) == (keyword.default or None)
            assert is_same or (name, keyword.name) in DEFAULTS_THAT_DIFFER, option


@pytest.mark.parametrize("name", WITH_FUNCTIONS)
def test_a_function_returns_a_public_report(name):
    report = getattr(package, signature_of(name).return_annotation)
    assert report.__name__ in package.__all__ and callable(report.to_json)
    assert report.__str__ is not object.__str__


def test_an_option_is_spelled_and_explained_in_one_way():
    found = defaultdict(set)
    for name in COMMANDS:
        for option, declared in options_of(name).items():
            found[option].add((*declared.opts, option in WITH_THEIR_OWN_HELP or declared.help))
    assert [option for option, ways in found.items() if len(ways) > 1] == []


def test_the_manual_lists_each_shared_option_with_its_commands():
    users = defaultdict(set)
    for name in WITH_FUNCTIONS:
        for option in options_of(name):
            users[option].add(name)
    listed = {}
    for row in re.findall(r"^\| `--.*", (ROOT / "docs/commands.md").read_text(), re.M):
        first, *_, last = row.strip("| ").split(" | ")
        named = set(re.findall("`(.*?)`", last))
        for option in users.keys() & re.findall("--[a-z-]+", first):
            listed[option] = {*WITH_FUNCTIONS} - named if last.startswith("All but") else named
    shared = {x for x in users if len(users[x]) > 1 and keyword_of(x) != "preprocessing"}
    assert listed == {x: users[x] for x in {*listed, *shared} - {"--json"}}


def test_the_help_lists_every_runner_and_platform():
    assert RUNNERS.keys() <= set(re.findall(r"[\w-]+", command("diff").help))
    assert PLATFORMS.keys() <= set(re.findall(r"[\w-]+", options_of("compile")["--for"].help))


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("inspect layer.onnx --ir", lambda: package.inspect("layer.onnx", ir=True)),
        (
            "run text.onnx --shape ids=2x5 --const gain=2 --backend reference",
            lambda: package.run(
                "text.onnx", shapes={"ids": (2, 5)}, constants={"gain": 2}, backend="reference"
            ),
        ),
        (
            "compile text.onnx -o lib --for c --shape ids=1x1..4 --shape ids=1x9",
            lambda: package.compile(
                "text.onnx", "lib", target="c", shapes={"ids": [(1, range(1, 5)), (1, 9)]}
            ),
        ),
        (
            "convert text.onnx -o out.onnx --shape ids=2x5",
            lambda: package.convert("text.onnx", "out.onnx", shapes={"ids": (2, 5)}),
        ),
        (
            "quantize layer.onnx -o out.onnx --weights int8",
            lambda: package.quantize("layer.onnx", "out.onnx", weights="int8"),
        ),
        (
            "eval layer.onnx@reference --data rows.npy",
            lambda: package.evaluate("layer.onnx@reference", "rows.npy"),
        ),
        (
            "check counter.tflite --target reference --signature add",
            lambda: package.check("counter.tflite", runner="reference", signature="add"),
        ),
        ("instrument text.onnx -o out.onnx", lambda: package.instrument("text.onnx", "out.onnx")),
    ],
    ids=lambda x: x.split()[0] if isinstance(x, str) else "",
)
def test_a_report_has_the_json_and_the_text_that_its_command_prints(line, call):
    done = samebits(*line.split(), "--json")
    assert done.status == 0, done.stderr
    report = call()
    assert report.to_json() == done.json
    assert f"{report}\n" == samebits(*line.split()).stdout


def test_bench_prints_its_report(monkeypatch):
    report = package.bench("layer.onnx", backend="reference", seconds=0)
    monkeypatch.setattr(package, "bench", lambda *_, **__: report)  # no two timings are equal
    assert f"{report}\n" == samebits("bench", "layer.onnx").stdout
    assert "samebits (reference)" in str(report)


@pytest.mark.parametrize("function", ["inspect", "evaluate", "check"])
def test_a_reports_text_spells_out_control_characters(function, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    path = Path("layer.onnx").rename("[red]\x1b[2J.onnx")
    arguments = [f"{path}@reference", "rows.npy"] if function == "evaluate" else [path]
    text = str(getattr(package, function)(*arguments))
    assert r"[red]\x1b[2J.onnx" in text and "\x1b" not in text


def test_bench_and_compile_take_a_model_in_memory():
    model = Path("text.onnx").read_bytes()
    report = package.bench(model, shapes={"ids": (1, 4)}, backend="reference", seconds=0)
    assert json.loads(json.dumps(report.to_json()))["seconds"] == report.seconds > 0
    (compiled,) = package.compile(model, "lib", target="c", shapes={"ids": (1, 4)}).models
    assert compiled.name == "model" and [x.shape for x in compiled.inputs] == [(1, 4), (1, 4), (1,)]


@pytest.mark.parametrize("shape", [(1, range(9, 1)), (1, range(1, 9, 2)), "1x4", 4, [(1, 2.5)]])
def test_compile_refuses_what_is_no_shape(shape):
    with pytest.raises(package.InputError, match=r"Pass one like \(1, range"):
        package.compile("text.onnx", "lib", target="c", shapes={"ids": shape})


@pytest.mark.parametrize(
    ("options", "message"),
    [("--shape ids=1x1..4", "only `compile`"), ("--shape ids=1x2 --shape ids=1x3", "given twice")],
)
def test_only_compile_takes_several_shapes(options, message):
    assert message in samebits("run", "text.onnx", *options.split()).stderr


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "message"),
    [
        ("run", [{"x": ROWS}], {}, "Pass a path, and give the inputs as `inputs=`"),
        ("convert", [None], {}, "`output` cannot be None"),
        ("compile", ["lib"], {"constants": ["x"]}, "Pass a dict"),
        ("compile", ["lib"], {"target": ["c", "wasm"]}, "Pass a string"),
        ("bench", [], {"seconds": "1"}, "Pass a number"),
        ("inspect", [], {"progress": True}, "Pass a function"),
        ("inspect", [], {"signature": ["a"]}, "has no signature"),
        ("inspect", [], {"shapes": {"x": (32,)}}, "Give a size .* for each of its axes"),
        ("run", [], {"inputs": {"x": "rows.npy"}}, "np.load"),
        ("run", [], {"labels": dict(enumerate("ab" * 16)), "backend": "reference"}, "in order"),
        ("evaluate", ["rows.npy"], {"labels": range(32)}, "a list of names"),
    ],
)
def test_a_wrong_argument_gets_a_next_step(function, arguments, keywords, message):
    with pytest.raises(package.InputError, match=message):
        getattr(package, function)("layer.onnx", *arguments, **keywords)


def test_arrays_stand_for_lists():
    labels, x = np.array([f"class {at}" for at in range(32)]), ROWS[:1]
    (y,) = package.run("layer.onnx", inputs={"x": x}, labels=labels, backend="reference").outputs
    assert y.top[0].label == f"class {x.argmax()}"
    data = {"x": x, "y": [y.top[0].label]}
    found = [
        package.evaluate("layer.onnx@reference", data, labels=f(labels)) for f in (list, np.array)
    ]
    assert found[0].results[0].accuracy == found[1].results[0].accuracy is not None
    (model,) = package.compile(
        "text.onnx", "c", target="c", shapes={"ids": np.array([2, 3])}
    ).models
    assert model.inputs[0].shape == (2, 3)


def test_bench_takes_the_threads_that_a_session_takes():
    assert package.bench("layer.onnx", threads=None, backend="reference", seconds=0).threads >= 1


def test_python_reads_an_image_as_the_command_line_does():
    Path("id.onnx").write_bytes(onnx_model("(float[1,3,4,3] x) => (float[1,3,4,3] y) {y = Neg(x)}"))
    Image.fromarray(np.arange(90, dtype="u1").reshape(5, 6, 3)).save("a.png")
    (x,) = package.Session("id.onnx", backend="reference").inputs
    with pytest.raises(package.InputError, match=r"Preprocessing\(layout="):
        package.Preprocessing().read("a.png", x)
    pixels = package.Preprocessing(mean=0.5, layout="nchw").read("a.png", x)
    line = "run id.onnx --backend reference --input a.png --mean 0.5 --layout nchw --json"
    report = package.run("id.onnx", inputs={"x": pixels}, backend="reference")
    assert report.to_json() == samebits(*line.split()).json


def test_inspect_describes_a_model_that_cannot_run():
    report = package.inspect(onnx_model("(float[2] x) => (float[2] y) {y = my.domain.Bend(x)}"))
    assert [x.name for x in report.inputs] == ["x"] and "Bend" in report.unsupported
    assert report.to_json()["error"] == report.unsupported


def test_eval_starts_a_converted_files_state_as_its_source_does():
    weights = ROWS[:4], ROWS[4:, :4], ROWS[0, :4]
    state, y = tensor("float32", [1, 4], isVariable=True), tensor("float32", [1, 4], name="y")
    rnn = op("RNN", [tensor("float32", [1, 32], name="x"), *weights, state], y)
    Path("rnn.tflite").write_bytes(tflite_model(rnn))
    package.convert("rnn.tflite", "rnn.onnx")
    line = "eval", "rnn.tflite@reference", "rnn.onnx@reference", "--data", "rows.npy", "--json"
    assert "--state" in samebits(*line).stderr
    agreement = samebits(*line, "--state", "*=*.next").json["results"][1]["agreement"]
    assert agreement["identical"] == len(ROWS)


def test_eval_and_instrument_take_a_signature():
    models = "counter.tflite@litert-ref", "counter.tflite@reference"
    report = package.evaluate(models, {"x": ROWS[:, :2]}, signature="add")
    assert report.results[1].agreement.sqnr.keys() == {"sum"}
    assert report.results[1].agreement.identical == len(ROWS)
    package.instrument("counter.tflite", "more.tflite", signature="add")
    assert package.inspect("more.tflite").outputs[0].name == "sum"


@pytest.mark.parametrize("tool", ["eval", "diff"])
def test_numerics_reach_our_own_runners(tool):
    """TFLite Micro's fully connected layer rounds twice, and LiteRT's reference kernel once."""
    operands = tensor("int8", [256, 1], 1.0, name="x"), const(np.int8([[1]]), 1.0), None
    model = tflite_model(op("FULLY_CONNECTED", operands, tensor("int8", [256, 1], 4.1)))
    Path("fc.tflite").write_bytes(model)
    x, sides = (
        np.arange(-128, 128, dtype="i1")[:, None],
        ["fc.tflite@reference", "fc.tflite@litert-ref"],
    )

    def is_identical(numerics):
        if tool == "diff":
            return package.diff(*sides, inputs={"x": x}, numerics=numerics).verdict == "identical"
        return (
            package.evaluate(sides, {"x": x[None]}, numerics=numerics)
            .results[1]
            .agreement.identical
        )

    assert is_identical("litert-ref") and not is_identical("micro")
