"""The CPU time and the peak memory that long graphs and large weights take. It needs Linux."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.tables import Table
from samebits.files import SETTLED_NS
from samebits.formats import write_model
from samebits.formats.onnx import surgery
from samebits.formats.onnx.embedded import place
from samebits.formats.tflite.writer import write_tflite
from samebits.loader import Source
from tests.support.long_models import SHAPES, long_model

IMPORT = "import sys, samebits.loader as c; c.Source(sys.argv[1]).model.read()"
OPEN = """import sys, time
start = time.perf_counter()
import samebits
samebits.Session(sys.argv[1])
print(f"{time.perf_counter() - start:.2f} s")"""
COMMANDS = {
    "open": ["-c", OPEN],
    "import": ["-c", IMPORT],
    "reference": ["-m", "samebits", "run", "--backend", "reference"],
    "cpu": ["-m", "samebits", "run"],
    "inspect": ["-m", "samebits", "inspect"],
    "to-tflite": ["-m", "samebits", "convert", "-o", "out.tflite"],
    "to-tosa": ["-m", "samebits", "convert", "-o", "out.tosa"],
    "to-onnx": ["-m", "samebits", "convert", "-o", "out.onnx"],
    "compile": ["-m", "samebits", "compile", "-o", "library"],
    "compile-micro": ["-m", "samebits", "compile", "--target", "cortex-m4", "-o", "library"],
    "quantize": ["-m", "samebits", "quantize", "--data", "data.npz", "-o", "int8.tflite"],
    "quantize-onnx": ["-m", "samebits", "quantize", "--data", "data.npz", "-o", "int8.onnx"],
}
FORMS = ["onnx", "onnx-external", "tflite"]
WIDTH = 2048  # of a layer in the large model


@dataclass
class Cost:
    """Of a process and its descendants: CPU seconds, and the peaks of their MiB added up."""

    seconds: float = 0
    resident: int = 0
    anonymous: int = 0
    printed: str = ""


def memory_of_tree(process: int) -> dict[int, dict[str, int]]:
    """The KiB in each process's status. A page that two of them share counts in both."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
        tasks = Path(f"/proc/{process}/task").iterdir()
        children = [int(x) for task in tasks for x in (task / "children").read_text().split()]
    except OSError:  # it has ended
        return {}
    found = {process: {x.split(":")[0]: int(x.split()[1]) for x in lines if x.endswith(" kB")}}
    return found | {at: x for child in children for at, x in memory_of_tree(child).items()}


def measured(command: str, model: Path) -> Cost:
    """Runs the command in the model's folder, which also holds its cache."""
    environment = os.environ | {"SAMEBITS_CACHE": str(model.parent / "cache")}
    arguments, cost = [sys.executable, *COMMANDS[command], str(model)], Cost()
    before, known = os.times(), {}
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            arguments, cwd=model.parent, env=environment, stdout=log, stderr=log
        )
        while child.poll() is None:
            # Until a new process has started its program, it reports its parent's memory.
            earlier, known = known, memory_of_tree(child.pid)
            sizes = [Counter(x) for process, x in known.items() if process in earlier]
            peaks = sum(x["VmRSS"] for x in sizes), *(x["VmHWM"] for x in sizes)
            cost.resident = max(cost.resident, max(peaks) >> 10)
            cost.anonymous = max(cost.anonymous, sum(x["RssAnon"] for x in sizes) >> 10)
            time.sleep(0.02)
        log.seek(0)
        cost.printed = log.read()
    if child.returncode:
        sys.exit(f"{command} failed on {model.name}:\n{cost.printed[-2000:]}")
    cost.seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return cost


def long_graphs(options: argparse.Namespace) -> None:
    table = Table("Format", "Shape", "Command", *(f">{count:,} nodes" for count in options.nodes))
    for format in options.formats:
        for shape in options.shapes:
            models = [long_model(format, shape, count) for count in options.nodes]
            for command in options.commands or ["import", "cpu"]:
                cells = []
                for content in models:
                    with tempfile.TemporaryDirectory() as folder:
                        (model := Path(folder, f"{shape}.{format}")).write_bytes(content)
                        cost = measured(command, model)
                    cells.append(f"{cost.seconds:.1f} s, {cost.resident} MiB")
                table.row(format, shape, command, *cells)


def large_graph(width: int, layers: int, dtype: str) -> onnx.ModelProto:
    """A chain of matrix products, without its weights. In int8 it has the QDQ form."""

    def layer(at: int) -> str:
        if dtype == "float32":
            return f"x{at + 1} = MatMul(x{at}, w{at})"
        return (
            f"q{at} = QuantizeLinear(x{at}, step, zero) "
            f"r{at} = DequantizeLinear(q{at}, step, zero) "
            f"v{at} = DequantizeLinear(w{at}, small, zero) p{at} = MatMul(r{at}, v{at}) "
            f"s{at} = QuantizeLinear(p{at}, step, zero) "
            f"x{at + 1} = DequantizeLinear(s{at}, step, zero)"
        )

    scales = f"<float step = {{0.04}}, float small = {{{width**-0.5 / 74:.9f}}}, int8 zero = {{0}}>"
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 19]> large (float[1,{width}] x0) '
        f"=> (float[1,{width}] x{layers}) {scales * (dtype == 'int8')} "
        f"{{{' '.join(map(layer, range(layers)))}}}"
    )


def write_large_model(folder: Path, form: str, width: int, layers: int, dtype: str) -> Path:
    """`form` is one of `FORMS`."""
    model, random = large_graph(width, layers, dtype), np.random.default_rng(0)
    with (folder / "weights").open("wb") as file:
        for at in range(layers):
            tensor = model.graph.initializer.add(name=f"w{at}", dims=(width, width))
            tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            place(tensor, "weights", file.tell(), width * width * np.dtype(dtype).itemsize)
            for rows in np.diff([*range(0, width, 256), width]):
                if dtype == "int8":
                    random.integers(-127, 128, (rows, width), np.int8).tofile(file)
                else:
                    centred = random.random((rows, width), np.float32) - 0.5
                    (centred * (12 / width) ** 0.5).tofile(file)
    (path := folder / "large.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "data.npz", x0=random.standard_normal((8, 1, width), np.float32))
    if form == "onnx-external":
        return path
    if form == "onnx":
        content = surgery.serialized(*surgery.opened(path.read_bytes(), path))
    else:
        source = Source(path)
        content = write_tflite(source.legalized(source.model.read())).content
    for old in path, folder / "weights":
        old.unlink()
    write_model(path := path.with_suffix(f".{form}"), content)
    return path


def large_weights(options: argparse.Namespace) -> None:
    costs = ">CPU time", ">Peak MiB", ">Anonymous", ">Peak ÷ size"
    table = Table("Model", ">MiB", "Command", *costs)
    for size, form in itertools.product(options.mebibytes, options.forms):
        elements = (size << 20) // np.dtype(options.dtype).itemsize
        layers = options.layers or max(elements // WIDTH**2, 1)
        width = round((elements / layers) ** 0.5 / 64) * 64
        with tempfile.TemporaryDirectory() as folder:
            model = write_large_model(Path(folder), form, width, layers, options.dtype)
            size = layers * width**2 * np.dtype(options.dtype).itemsize >> 20
            time.sleep(SETTLED_NS / 1e9)  # the hash of a file that was just written is not kept
            for command in options.commands or ["cpu", "open", "cpu"]:
                cost = measured(command, model)
                note = f", in {cost.printed.strip()}" * (command == "open")
                title = f"{form}, {layers} × {width}² {options.dtype}"
                peaks = f"{cost.resident:,}", f"{cost.anonymous:,}", f"{cost.resident / size:.2f}"
                table.row(title, f"{size:,}", command + note, f"{cost.seconds:.1f} s", *peaks)


def main() -> None:
    parts = {"graphs": long_graphs, "weights": large_weights}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--nodes", nargs="+", type=int, default=[10, 1000, 10000])
    parser.add_argument("--formats", nargs="+", default=["onnx", "tflite"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS)
    parser.add_argument("--mebibytes", nargs="+", type=int, default=[100, 1024])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--dtype", choices=["float32", "int8"], default="float32")
    parser.add_argument("--layers", type=int, help=f"by default, each is about {WIDTH} wide")
    chosen = parser.parse_args()
    for part in chosen.parts or parts:
        parts[part](chosen)


if __name__ == "__main__":
    main()
