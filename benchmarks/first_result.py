"""How soon a new process has its first result, against OpenVINO and another checkout."""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import samebits
from benchmarks.models import HEADLINE, model_path, prepared
from benchmarks.tables import Table
from samebits.tools.reports import duration

LARGE_BYTES = 1_000_000
TIMED = """
import sys, time
start = time.perf_counter()
import numpy
model, inputs = sys.argv[1], dict(numpy.load(sys.argv[2]))
{}
print(time.perf_counter() - start)
"""
SAMEBITS = """
import samebits
samebits.Session(model).run(inputs)
"""
OPENVINO = """
sys.modules["openvino_telemetry"] = None
import openvino
openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
"""


def seconds(script: str, model: Path, inputs: Path, **environment: Path) -> float:
    command = [sys.executable, "-P", "-c", TIMED.format(script), model, inputs]
    variables = os.environ | {name: str(path) for name, path in environment.items()}
    return float(subprocess.check_output(command, env=variables).split()[-1])


def medians(path: Path, ours: Path, other: Path | None, runs: int) -> dict[str, float]:
    """The contenders take turns. Each cold start of samebits gets a new, empty cache."""
    found = defaultdict(list)
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            inputs, cache = Path(folder, "inputs.npz"), Path(folder, "cache")
            np.savez(inputs, **prepared(path)[1])
            for kind in ("cold", "cached"):
                variables = {"PYTHONPATH": ours, "SAMEBITS_CACHE": cache}
                found[kind].append(seconds(SAMEBITS, path, inputs, **variables))
            found["openvino"].append(seconds(OPENVINO, path, inputs))
            if other:
                variables = {"PYTHONPATH": other, "SAMEBITS_CACHE": Path(folder, "other")}
                found["other"].append(seconds(SAMEBITS, path, inputs, **variables))
    return {kind: statistics.median(times) for kind, times in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names or paths")
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    large = (x for x in map(model_path, HEADLINE) if x.stat().st_size > LARGE_BYTES)
    paths = list(map(model_path, arguments.models)) or list(large)
    ours, other = Path(samebits.__path__[0]).parent, arguments.against and arguments.against / "src"
    if other and not (other / "samebits").is_dir():
        parser.error(f"{arguments.against} is not a checkout of samebits")
    for source in filter(None, (ours, other)):
        compileall.compile_dir(source, quiet=2)  # as an installation does

    columns = ["From the cache", "From an empty cache", "OpenVINO", "Ours over that"]
    columns += ["The other checkout", "That over ours"] if other else []
    table = Table("Model", *(f">{column}" for column in columns))
    for path in paths:
        times = medians(path, ours, other, arguments.runs)
        cold = times["cold"]
        cells = [duration(times[kind]) for kind in ("cached", "cold", "openvino")]
        cells.append(f"{cold / times['openvino']:.1f}×")
        cells += [duration(times["other"]), f"{times['other'] / cold:.1f}×"] if other else []
        table.row(f"`{path.stem}`", *cells)


if __name__ == "__main__":
    main()
