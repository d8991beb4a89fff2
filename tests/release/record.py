"""Runs one page's examples with whichever samebits is on the path, and saves what each gave.

Usage: python -m tests.release.record PAGE NAMES.npz RESULTS, in a folder of example files.
"""

import contextlib
import io
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np

import samebits
from samebits.numerics.hashing import tensor_hash
from tests.support import command
from tests.support.examples import examples, execute

MODEL_SUFFIXES = ".onnx", ".tflite", ".tosa"


def run_command(line, shown=""):
    program, *arguments = shlex.split(line, comments=True)
    if program == "samebits":
        done = command.samebits(*arguments, "--json")
        return {"status": done.status, "json": done.json}
    if program != "make" and shutil.which(program):
        execute(program, *arguments)
    return {}


def hashes(value):
    """Of every array in a Python value, with the structure around them."""
    match value:
        case np.ndarray():
            return f"{value.dtype}{list(value.shape)} {tensor_hash(value)}"
        case dict():
            return {str(key): hashes(x) for key, x in value.items()}
        case list() | tuple():
            return [hashes(x) for x in value]
    return None


def record(page, names, results):
    """A model that an example writes is kept in `results`, since a later one may replace it."""
    found = []
    with contextlib.ExitStack() as undo:
        for start, run in examples(page, names, undo, run_command):
            before = {path: path.stat().st_mtime_ns for path in Path().iterdir()}
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                result = run()
            result = result if isinstance(result, dict) else {}
            result |= {"example": start, "printed": printed.getvalue(), "files": {}, "models": {}}
            result["variables"] = hashes({k: x for k, x in names.items() if k != "__builtins__"})
            for path in sorted(Path().iterdir()):
                if path.stat().st_mtime_ns == before.get(path):
                    continue
                if path.suffix in MODEL_SUFFIXES:
                    copy = shutil.copy(path, results / f"{len(found)}-{path.name}")
                    result["models"][path.name] = str(copy)
                result["files"][path.name] = path.suffix != ".npz" or hashes(dict(np.load(path)))
            found.append(result)
    (results / "results.json").write_text(json.dumps(found))


if __name__ == "__main__":
    page, arrays, results = map(Path, sys.argv[1:])
    record(page, {"np": np, "samebits": samebits, **np.load(arrays)}, results)
