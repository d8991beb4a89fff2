"""Plants the faults. One that is already in the folder is not planted again.

A fault moves an output if, in the file's own runtime and on realistic inputs, the edit changes some
output by more than the healthy pair's files differ, and by more than float32's rounding could.
"""

import json
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from .. import build
from . import in_onnx, in_tflite  # noqa: F401, for they fill FAULTS
from .causes import CAUSES
from .editing import FAULTS
from .onnx_editor import OnnxEditor
from .tflite_editor import TfliteEditor

EDITORS = {".onnx": OnnxEditor, ".tflite": TfliteEditor}
ROUNDING_DECIBELS = 90


def plant(name, folder):
    fault = FAULTS[name]
    healthy = folder / "healthy" / fault.pair
    record = json.loads((healthy / "pair.json").read_text())
    a, b = healthy / record["a"], healthy / record["b"]
    file = EDITORS[b.suffix](b)
    fault.edit(file)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        edited = Path(temporary, b.name)
        file.save(edited)
        samples = build.samples_of(fault.pair, folder, build.CHECK)
        change = build.agreement(fault.pair, b, edited, samples)["decibels"]
        record["arguments"] += ["--input", "input.npz"] if fault.needs_input else []
        record["fault"] = {
            "pair": fault.pair,
            "decibels": change,
            "moves_output": change < min(record["agreement"]["decibels"], ROUNDING_DECIBELS),
            "place": file.place(),
            "causes": CAUSES[name].split(),
        }
        with np.load(healthy / "input.npz") as inputs:
            build.write_pair(folder / "faulty" / name, a, edited, inputs, record)
    return record["fault"]


def main():
    arguments = build.options(__doc__)
    folder = arguments.folder
    for name, fault in FAULTS.items():
        wanted = any(fnmatch(name, pattern) for pattern in arguments.patterns)
        if wanted and not (folder / f"faulty/{name}/pair.json").exists():
            if not (folder / f"healthy/{fault.pair}/pair.json").exists():
                print(f"{name} is left out: there is no healthy {fault.pair}")
                continue
            planted = plant(name, folder)
            effect = "moves an output" if planted["moves_output"] else "moves no output"
            print(f"{name} in {fault.pair} {effect} ({planted['decibels']} dB)", flush=True)


if __name__ == "__main__":
    main()
