"""A message names only options that exist where it is printed, and that can help."""

import ast
import functools
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest

import samebits as package
from samebits.cli import COMMANDS, command_group
from samebits.errors.advice import OPTION, SESSION
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.support.paths import ROOT
from tests.support.tflite_models import op, tensor, tflite_model

SOURCE = Path(package.__file__).parent
MODEL_COMMANDS = [name for name in COMMANDS if name not in ("demo", "generate")]
# The commands that can print a file's messages. Any that takes a model may print those of others.
READERS = {
    **{f"cli/commands/{name}.py": [name] for name in COMMANDS},
    "cli/groups.py": ["run"],  # each message there is about an option of its own group
    "cli/parsing.py": ["run"],
    "tools/quantize/": ["quantize"],
    "tools/convert/": ["convert"],
    "tools/diagnose/check/": ["check"],
    "tools/diagnose/capture/instrument.py": ["instrument"],
    "tools/diagnose/": ["diff"],
    "tools/evaluate/": ["eval"],
    "tools/generate/": ["generate"],
    "tools/compile/": ["compile"],
    "tools/bench/": ["bench"],
    "inputs/state.py": ["run", "bench", "inspect", "compile", "eval"],
    "tools/workers.py": ["quantize", "eval"],
}
# These name the options of other programs, or are the table of ours.
NOT_OURS = ("errors/advice.py", "backends/toolchain/", "tools/compile/binaries.py", "runners/")
QUOTED_COMMAND = re.compile(r"`([a-z][\w-]*) (\S+)([^`]*)`")


@functools.cache
def options_of(command):
    parameters = command_group([command]).commands[command].params
    return {name for x in parameters for name in (*x.opts, *x.secondary_opts)}


def texts(node):
    """Each string that is no docstring, and whether it goes through `advice`."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield text, False
        case ast.JoinedStr(values=parts):
            yield "".join(x.value if isinstance(x, ast.Constant) else "X" for x in parts), False
        case _:
            is_advice = isinstance(node, ast.Call) and ast.unparse(node.func) == "advice"
            for child in ast.iter_child_nodes(node):
                yield from ((text, is_advice or inner) for text, inner in texts(child))


def wrong_options(file, code):
    readers = next(
        (found for start, found in READERS.items() if file.startswith(start)), MODEL_COMMANDS
    )
    everywhere = set.intersection(*map(options_of, readers))
    for text, is_advice in texts(ast.parse(code)):
        for program, command, rest in QUOTED_COMMAND.findall(text):
            if program == "samebits":
                yield from set(OPTION.findall(rest)) - options_of(command)
        if " " in text:  # or else it declares an option
            named = set(OPTION.findall(QUOTED_COMMAND.sub("", text)))
            yield from named - (set.union(*map(options_of, readers)) if is_advice else everywhere)


def test_no_message_names_an_option_that_its_command_lacks():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    wrong = [
        (file, option)
        for file, path in files.items()
        if not file.startswith(NOT_OURS) and "--" in (code := path.read_text("utf-8"))
        for option in wrong_options(file, code)
    ]
    assert not wrong, wrong


def test_the_commands_extras_and_variables_that_messages_name_exist():
    code = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(re.findall(r"`samebits ([a-z]+)", code)) <= set(COMMANDS)
    assert set(re.findall(r"samebits\[(\w+)\]", code)) == project["optional-dependencies"].keys()
    read = re.findall(r'environ(?:\.get\(|\[)"(SAMEBITS_\w+)', code)
    assert set(re.findall(r"(SAMEBITS_\w+) (?:is|has|to) ", code)) <= set(read)


def test_an_option_in_a_functions_error_is_given_as_its_keyword():
    with pytest.raises(package.InputError, match="--io-type cannot be") as raised:
        package.convert("standard.onnx", "out.tflite", io_type="int4")
    assert raised.value.__notes__ == ["In Python, --io-type is `io_type=...`."]


def test_an_open_shape_is_answered_with_the_option_to_pass():
    graph = '(float[B, 3, W] "in put") => (float[B, 3, W] y) {y = Relu("in put")}'
    Path("open.onnx").write_bytes(onnx_model(graph))
    option = re.search("(--shape .*) with", samebits("run", "open.onnx").stderr)[1]
    assert option == "--shape 'in put=Nx3xN'"
    assert samebits("inspect", "open.onnx", *shlex.split(option.replace("N", "2")), "--json").json[
        "kernels"
    ]


def test_ragged_data_is_refused():
    with pytest.raises(package.InputError, match="pass a folder"):
        package.evaluate("standard.onnx", {"x": [[1.0], [1.0, 2.0]]})


def test_that_check_finds_wrong_advice():
    code = 'f"{x}: pass --input, or try `samebits convert {y} --fallback`."'
    assert list(wrong_options("formats/model.py", code)) == ["--fallback", "--input"]


def test_a_session_is_advised_only_its_own_keywords():
    assert SESSION.options <= inspect.signature(package.Session).parameters.keys()


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphs = {
        "standard": "text = Cast<to=8>(x) y = Cast<to=1>(text)",
        "custom": "y = my.domain.Bend(x)",
    }
    for name, nodes in graphs.items():
        Path(f"{name}.onnx").write_bytes(onnx_model(f"(float[2] x) => (float[2] y) {{{nodes}}}"))
    x, y = tensor("float32", [2]), tensor("float32", [2])
    for name, operator in (("standard", "STABLEHLO_ADD"), ("custom", "Bend")):
        Path(f"{name}.tflite").write_bytes(tflite_model(op(operator, [x, x], y)))
    np.save("x.npy", np.ones((1, 2), "f4"))


@pytest.mark.parametrize("model", ["standard.onnx", "standard.tflite"])
def test_fallback_is_advised_where_it_works(model):
    assert OPTION.findall(samebits("run", model).stderr)[-1:] == ["--fallback"]
    assert samebits("run", model, "--fallback", "--backend", "reference").status == 0
    with pytest.raises(package.UnsupportedError, match="fallback=True"):
        package.Session(model)


@pytest.mark.parametrize(
    "line",
    [
        "run custom.onnx",
        "run custom.tflite",
        "inspect standard.onnx",
        "inspect standard.tflite",
        "bench standard.onnx",
        "convert standard.onnx -o out.tflite",
        "compile standard.onnx -o out",
        "diff standard.onnx standard.onnx@reference",
        "check standard.onnx --for reference",
        "quantize standard.onnx --data x.npy -o out.tflite",
        "eval standard.onnx@reference --data x.npy",
        "eval standard.onnx@reference --data x.npy --jobs 2",
    ],
)
def test_fallback_is_not_advised_elsewhere(line):
    done = samebits(*line.split())
    said = done.stdout + done.stderr
    assert "unsupported parts" in said and "fallback" not in said
    assert ("--plugin" in said) == ("custom.onnx" in line)


def test_a_function_is_advised_its_own_keywords():
    with pytest.raises(package.UnsupportedError) as refusal:
        package.evaluate("standard.onnx@reference", "x.npy")
    assert "fallback" not in str(refusal.value)
    with pytest.raises(package.InputError, match=r"`shapes=.*`inputs="):
        package.convert(onnx_model("(float[1,N] x) => (float[1,N] y) {y = Relu(x)}"), "out.tflite")


@pytest.mark.parametrize(
    ("line", "named"), [("run", ["--input"]), ("inspect", []), ("eval --data .", ["--data"])]
)
def test_data_in_place_of_the_model(line, named):
    assert OPTION.findall(samebits(*line.split(), "x.npy").stderr) == named
