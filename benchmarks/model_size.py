"""The CPU time and the peak memory that long graphs and large weights take. It needs Linux."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tests.support.long_models import SHAPES, long_model

IMPORT = "import sys, samebits.loader as c; c.Source(sys.argv[1]).model.read()"
COMMANDS = {
    "import": ["-c", IMPORT],
    "reference": ["-m", "samebits", "run", "--backend", "reference"],
    "cpu": ["-m", "samebits", "run"],
    "inspect": ["-m", "samebits", "inspect"],
    "to-tflite": ["-m", "samebits", "convert", "-o", "out.tflite"],
    "to-tosa": ["-m", "samebits", "convert", "-o", "out.tosa"],
    "compile": ["-m", "samebits", "compile", "--target", "cortex-m4", "-o", "library"],
}
WIDTH = 4096  # of a layer in the large model, whose weights then take 64 MiB


@dataclass
class Cost:
    """Seconds with the C compiler's, and the peak MiB of the Python process by kind of page."""

    seconds: float = 0
    resident: int = 0
    anonymous: int = 0
    file_backed: int = 0


def measured(command: str, model: Path) -> Cost:
    """Runs the command in the model's folder, which also holds its cache."""
    environment = os.environ | {"SAMEBITS_CACHE": str(model.parent / "cache")}
    arguments, cost = [sys.executable, *COMMANDS[command], str(model)], Cost()
    before = os.times()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            arguments, cwd=model.parent, env=environment, stdout=log, stderr=log
        )
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            sizes = {x.split(":")[0]: int(x.split()[1]) >> 10 for x in lines if x.endswith(" kB")}
            cost.resident = sizes.get("VmHWM", cost.resident)
            cost.anonymous = max(cost.anonymous, sizes.get("RssAnon", 0))
            cost.file_backed = max(cost.file_backed, sizes.get("RssFile", 0))
            time.sleep(0.02)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{command} failed on {model.name}:\n{log.read()[-2000:]}")
    after = os.times()
    cost.seconds = sum(after[2:4]) - sum(before[2:4])
    return cost


def long_graphs(options: argparse.Namespace) -> None:
    counts = " | ".join(f"{count:,} nodes" for count in options.nodes)
    print(f"| Format | Shape | Command | {counts} |\n|---|---|---|{'--:|' * len(options.nodes)}")
    for format in options.formats:
        for shape in options.shapes:
            models = [long_model(format, shape, count) for count in options.nodes]
            for command in options.commands:
                cells = []
                for content in models:
                    with tempfile.TemporaryDirectory() as folder:
                        (model := Path(folder, f"{shape}.{format}")).write_bytes(content)
                        cost = measured(command, model)
                    cells.append(f"{cost.seconds:.1f} s, {cost.resident} MiB")
                print(f"| {format} | {shape} | {command} | {' | '.join(cells)} |", flush=True)


def write_large_model(path: Path, layers: int) -> None:
    """A chain of float matrix products, whose weights are in a file beside it."""
    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    body = " ".join(f"x{at + 1} = MatMul(x{at}, w{at})" for at in range(layers))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 19]> large (float[1,{WIDTH}] x0) '
        f"=> (float[1,{WIDTH}] x{layers}) {{{body}}}"
    )
    with path.with_name("weights").open("wb") as file:
        for at in range(layers):
            tensor = model.graph.initializer.add(name=f"w{at}", dims=weights.shape)
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": weights.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weights[0, 0] = at / layers  # or equal tensors would be stored once
            weights.tofile(file)
    path.write_bytes(model.SerializeToString())


def large_weights(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_large_model(model := Path(folder, "large.onnx"), options.layers)
        print(f"\n{model.with_name('weights').stat().st_size >> 20:,} MiB of weights\n")
        print("| Run | CPU time | Resident | Anonymous | File-backed |\n|---|--:|--:|--:|--:|")
        for command, note in (("reference", ""), ("cpu", ", cold"), ("cpu", ", cached")):
            cost = measured(command, model)
            sizes = (f"{x:,} MiB" for x in (cost.resident, cost.anonymous, cost.file_backed))
            print(f"| `{command}`{note} | {cost.seconds:.1f} s | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    parts = {"graphs": long_graphs, "weights": large_weights}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--nodes", nargs="+", type=int, default=[10, 1000, 10000])
    parser.add_argument("--formats", nargs="+", default=["onnx", "tflite"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=["import", "cpu"])
    parser.add_argument("--layers", type=int, default=36, help="of 64 MiB each")
    chosen = parser.parse_args()
    for part in chosen.parts or parts:
        parts[part](chosen)
