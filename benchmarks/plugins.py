"""Every corpus model through its home runtime's Python package, with our library as the plug-in.

It fails if any output byte differs from a session's. Times are for one call from Python, with the
inputs passed in and the outputs copied out.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from benchmarks.models import corpus_models, model_path, prepared
from benchmarks.tables import Table, first_line
from samebits import SamebitsError, Session
from samebits.backends.native import chosen_isa
from samebits.ir import Array
from samebits.loader import Source
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.requests import requested_models
from samebits.tools.reports import duration
from tests.support.plugins import as_bytes, interpreter, library_of, provider_options

RUNS = 3  # that are compared, so that state counts


def build(path: Path, inputs: Mapping[str, Array], frozen: Mapping[str, Array], out: Path) -> str:
    """A library with only the instruction set that a session uses."""
    shapes = {name: x.shape for name, x in inputs.items()}
    models = requested_models([Source(path)], shapes, frozen, {})
    isa = chosen_isa()
    cpu = next((x.removeprefix("-mcpu=") for x in isa.flags), "baseline")
    return library_of(models, out, replace(platform_named("host"), isas=(isa,), cpu=cpu))


def plugged(path: Path, library: str, inputs: Mapping[str, Array], threads: int) -> Callable:
    if path.suffix == ".onnx":
        onnxruntime.register_execution_provider_library(path.stem, library)
        options = provider_options(path.stem, threads=str(threads))
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, inputs)
    litert = interpreter(library, path, num_threads=threads)
    litert.allocate_tensors()
    given = [(x["index"], y) for x, y in zip(litert.get_input_details(), inputs.values())]
    outputs = [y["index"] for y in litert.get_output_details()]

    def run() -> list[Array]:
        for index, x in given:
            litert.set_tensor(index, x)
        litert.invoke()
        return list(map(litert.get_tensor, outputs))

    return run


def refusal_of_runtime(path: Path) -> str | None:
    try:
        onnxruntime.InferenceSession(path) if path.suffix == ".onnx" else Interpreter(str(path))
    except Exception as error:  # each runtime has its own exception classes
        return first_line(error)
    return None


def compare(path: Path, library: str, threads: int, seconds: float) -> tuple[bool, list[float]]:
    """Whether the bytes are the same, and the times of a session and of the plug-in."""
    source, inputs, frozen = prepared(path)
    session = Session(source, constants=frozen, threads=threads)
    calls = lambda: session.run(inputs), plugged(path, library, inputs | frozen, threads)
    is_same = all(as_bytes(calls[0]().values()) == as_bytes(calls[1]()) for _ in range(RUNS))
    return is_same, interleaved_medians(calls, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names or paths; by default the whole corpus")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)
    table = Table("Model", "Bytes", ">Session", ">Plug-in", ">Ratio")
    ratios, failed = [], []
    for path in map(model_path, arguments.models or corpus_models()):
        if refusal := refusal_of_runtime(path):
            table.row(f"`{path.name}`", f"Its runtime does not open it: {refusal}")
            continue
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                library = build(path, *prepared(path)[1:], Path(folder))
            except SamebitsError as error:
                table.row(f"`{path.name}`", first_line(error))
                failed.append(path.name)
                continue
            is_same, times = compare(path, library, arguments.threads, arguments.seconds)
        ratios.append(times[1] / times[0])
        failed += [path.name] * (not is_same)
        cells = "same" if is_same else "DIFFERENT", *map(duration, times), f"{ratios[-1]:.2f}"
        table.row(f"`{path.name}`", *cells)
    if ratios:
        table.summary("Geometric mean", f"{statistics.geometric_mean(ratios):.2f}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
