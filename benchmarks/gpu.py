"""Checks the bits and measures the speed of the gpu back end, on whatever device is present."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from collections.abc import Iterator

from benchmarks.models import corpus_models, model_path, prepared
from benchmarks.tables import Table, first_line
from samebits import SamebitsError
from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.backends.gpu import GpuExecutable
from samebits.backends.opencl import USUAL, chosen_device
from samebits.ir import Array, DType
from samebits.ir.floats import CONTRACTS, DEFAULT, PORTABLE, portable_floats
from samebits.numerics.hashing import canonical_bytes
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.reports import duration
from tests.support.corpus import SHARED
from tests.support.random_graphs import RandomGraph

DTYPES = [DType.INT8, DType.FLOAT32, DType.UINT8, DType.FLOAT16]
TIMES = ">Start", ">cpu", ">gpu", ">Ratio", ">Copy", ">Launch", ">Compute"

Case = tuple[str, Recipe, list[Array]]


def generated_cases(count: int, floats: str) -> Iterator[Case]:
    """Graphs with odd sizes, ties, denormals and extremes, which real inputs seldom have."""
    for seed in range(count):
        with portable_floats(floats == PORTABLE):
            case = RandomGraph(seed, dtype := DTYPES[seed % len(DTYPES)])
        recipe = Recipe(f"gpu check {time.time_ns()}", lambda graph=case.graph: graph)
        yield f"random {dtype} {seed}", recipe, case.inputs


def model_cases(names: list[str], floats: str) -> Iterator[Case]:
    for name in names or (corpus_models() if SHARED.is_dir() else []):
        source, inputs, constants = prepared(model_path(name), floats)
        shapes = {key: x.shape for key, x in inputs.items()}
        yield f"`{name}`", source.recipe(shapes, constants), list(inputs.values())


def check(recipe: Recipe, inputs: list[Array], options: argparse.Namespace) -> list[str]:
    threads, seconds = options.threads, options.seconds
    cpu, start = CpuExecutable(recipe, threads), time.perf_counter()
    gpu = GpuExecutable(recipe, threads, options.candidate)
    found = gpu.run(inputs)
    started = time.perf_counter() - start
    found += gpu.run(inputs)  # a second run shows the state
    expected = cpu.run(inputs) + cpu.run(inputs)
    same = all(
        canonical_bytes(a) == canonical_bytes(b) for a, b in zip(found, expected, strict=True)
    )
    parts = gpu.placement.partitions
    placed = sum(part.kernels for part in parts if part.where == "gpu")
    on_cpu, on_gpu = interleaved_medians(
        [lambda: cpu.run(inputs), lambda: gpu.run(inputs)], seconds
    )
    times = gpu.times(inputs, runs=3)
    return [
        "same" if same else "DIFFERENT",
        f"{placed} of {sum(part.kernels for part in parts)}",
        *map(duration, (started, on_cpu, on_gpu)),
        f"{on_gpu / on_cpu:.1f}×",
        *map(duration, (times.copy, times.launch, times.compute)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names or paths; by default the whole corpus")
    parser.add_argument("--generated", type=int, default=8, help="how many random graphs to add")
    parser.add_argument("--threads", type=int, default=1, help="for the cpu back end")
    parser.add_argument("--floats", choices=CONTRACTS, default=DEFAULT)
    parser.add_argument("--candidate", type=int, default=USUAL, help="force it on every kernel")
    parser.add_argument("--seconds", type=float, default=0.5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    device, failures = chosen_device(), 0
    print(f"{device.name} (driver {device.driver}), {'a' if device.is_gpu else 'not a'} GPU")
    print(f"It lacks: {', '.join(device.lacks) or 'nothing'}\n")
    table = Table("Model", "Bits", ">Kernels on gpu", *TIMES)
    generated = generated_cases(arguments.generated, arguments.floats)
    for cases in (generated, model_cases(arguments.models, arguments.floats)):
        for name, recipe, inputs in cases:
            try:
                row = check(recipe, inputs, arguments)
            except SamebitsError as error:
                row = [first_line(error)]
            failures += row[0] != "same"
            table.row(name, *row)
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SamebitsError as error:
        sys.exit(f"error: {error}")
