"""Runs the fenced examples of a page of the manual, from top to bottom, in the current folder.

A block whose first line is `# NAME.EXT` is saved as that file, and one that starts with `# In PATH`
runs inside that module. Only documented names are used, so this works with any release.
"""

import functools
import importlib
import json
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.support.command import samebits

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)
C_PROGRAM = """#include <stdio.h>
#include "samebits_models.h"
#include "tensorflow/lite/c/c_api.h"
{includes}
int main(void) {{
  {context}
  {{ {statements} }}
  return 0;
}}
"""
OUR_CONTEXT = """int8_t features[490] = {0}, scores[12];
  const samebits_model *model = samebits_model_named("kws");
  samebits_instance *net;"""
TFLITE_CONTEXT = """TfLiteModel *model = TfLiteModelCreateFromFile("kws.tflite");
  TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();"""
INSTANCE = """samebits_instance *net;
  if (samebits_create(samebits_model_named("{name}"), NULL, &net)) return 1;"""
# By a word of the C example: the model that it needs, its options, and the variables that it uses.
OTHER_MODELS = {
    "samebits_resize": ("minilm", ["--shape", "input_ids=1x1..512"], "const int length = 7;"),
    "detections": ("finder", [], "float detections[300][6];"),
}
CMAKE_PROJECT = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n"
FETCH = """import { readFileSync } from "node:fs";
globalThis.fetch = async (name) => new Response(readFileSync(name));
"""


def execute(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def library(folder, *options, model="kws.tflite"):
    if not Path(folder).exists():
        assert samebits("compile", model, "-o", folder, *options).status == 0
    return Path(folder).absolute()


def run_c(code):
    on_gpu = "gpu" in code.lower()
    includes = re.findall("^#include.*", code, re.M) + ['#include "samebits_gpu.h"'] * on_gpu
    if word := next((word for word in OTHER_MODELS if word in code), None):
        name, options, variables = OTHER_MODELS[word]
        context = variables + INSTANCE.format(name=name)
        built = library(name, "--isa", "generic", *options, model=f"{name}.onnx")
    else:
        name, context = "kws", TFLITE_CONTEXT if "TfLite" in code else OUR_CONTEXT
        built = library("for-c", "--isa", "generic", *["--gpu"] * on_gpu)
    Path("app.c").write_text(
        C_PROGRAM.format(
            includes="\n".join(includes), context=context, statements=re.sub("#include.*", "", code)
        )
    )
    links = built / f"lib/lib{name}.a", "-lm", "-ldl", "-lpthread"
    execute("cc", f"-I{built}/include", "app.c", *links, "-o", "app")
    assert not execute("./app") or "printf" in code  # the others print only their errors


def run_cmake(code):
    Path("CMakeLists.txt").write_text(CMAKE_PROJECT + code)
    execute("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={library('for-c', '--isa', 'generic')}")
    execute("cmake", "--build", "build")


def run_js(code):
    shutil.copytree(library("for-js", "--target", "wasm") / "lib", ".", dirs_exist_ok=True)
    Path("app.mjs").write_text(FETCH + code)
    execute("node", "app.mjs")


def run_in_module(path, code, undo):
    """`undo` restores the module, and the tables in it."""
    names = vars(importlib.import_module(path.removeprefix("src/").replace("/", ".")))
    tables = {name: x.copy() for name, x in names.items() if name.isupper() and type(x) is dict}
    undo.enter_context(mock.patch.dict(names, tables))
    exec(code, names)


def examples(page, names, undo, run_command):
    """The start of each example, and a function that runs it.

    `run_command` gets each command line, and in a `console` block the output that is shown.
    """
    programs = {"python": lambda code: exec(code, names), "json": json.loads}
    programs |= {"c": run_c, "cmake": run_cmake, "js": run_js}
    for language, text in FENCE.findall(page.read_text()):
        text = text.replace("\\\n", "")
        if file := re.match(r"# (\w+\.\w+)\n", text):
            yield file[1], functools.partial(Path(file[1]).write_text, text)
        elif module := re.match(r"# In (\S+)\.py\n", text):
            yield module[1], functools.partial(run_in_module, module[1], text, undo)
        elif language == "sh":
            for line in filter(str.strip, text.splitlines()):
                yield line, functools.partial(run_command, line)
        elif language == "console":
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                yield line, functools.partial(run_command, line, shown)
        elif language:  # without one it is a drawing
            yield text.splitlines()[0], functools.partial(programs[language], text)
