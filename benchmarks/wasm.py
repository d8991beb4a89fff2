"""WebAssembly libraries against onnxruntime-web, in Node, on one thread and in turns."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.models import model_path, prepared
from benchmarks.tables import Table
from samebits.ir.floats import CONTRACTS, PORTABLE
from samebits.tools.reports import duration

MODELS = ["mobilenet_v2_224_float", "mobilenet_v2_224_qdq_int8"]


def measured(path: Path, work: Path, options: argparse.Namespace) -> list[str]:
    _, inputs, _ = prepared(path)
    shapes = [f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in inputs.items()]
    build = ["--target=wasm", "--name=net", f"--floats={options.floats}", f"--output={work}"]
    command = [sys.executable, "-m", "samebits", "compile", path, *shapes, *build]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    files = [work / f"input{at}" for at in range(len(inputs))]
    for file, x in zip(files, inputs.values()):
        x.tofile(file)
    script, packages = Path(__file__).with_suffix(".mjs"), options.packages.absolute()
    command = ["node", script, packages, work, path, str(options.seconds), *files]
    found = json.loads(subprocess.check_output(command))
    medians = {key: float(np.median(times)) for key, times in found["times"].items()}
    ours, theirs = medians.pop("samebits"), min(medians.values())
    a, b = np.array(found["outputs"])
    cells = duration(ours), f"{duration(theirs)} ({found['version']})", f"{theirs / ours:.2f}×"
    return [*cells, f"{abs(a - b).max() / np.ptp(b):.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or paths of ONNX files")
    parser.add_argument("--packages", type=Path, required=True, help="has npm's node_modules")
    parser.add_argument("--floats", choices=CONTRACTS, default=PORTABLE)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    table = Table(
        "Model", ">samebits", ">onnxruntime-web", ">Speed-up", ">Difference, of the range"
    )
    for path in map(model_path, options.models):
        with tempfile.TemporaryDirectory() as work:
            table.row(f"`{path.stem}`", *measured(path, Path(work), options))


if __name__ == "__main__":
    main()
