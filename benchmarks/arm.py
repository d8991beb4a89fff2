"""Arm64's inner loops on llvm-mca's models of three cores. Nothing here runs on a processor."""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.tables import Table
from samebits import layers, runtime
from samebits.backends.toolchain.zig import EXACT_FLAGS, zig
from samebits.codegen.cpu.isa import DOTPROD, I8MM, Isa
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.codegen.source import program_source
from samebits.ir import DType, Graph, Quantization, TensorType, Value
from samebits.loader import to_tosa
from samebits.numerics.profiles import MICRO
from samebits.tosa import Window

CORES = {"cortex-a55": DOTPROD, "cortex-a510": I8MM, "neoverse-n1": DOTPROD}
# The side of the image, the channels in and out, the side of the window, and the groups.
LAYERS = {
    "1×1, 192 to 64": (28, 192, 64, 1, 1),
    "3×3, 32 to 32": (16, 32, 32, 3, 1),
    "3×3 depthwise, 192": (28, 192, 192, 3, 192),
}
MULTIPLY_ADD = re.compile(r"\s+(sdot|smmla|smlal2?|fmla|mla)\s")
ITERATIONS = 200


def layer(dtype: DType, side: int, depth: int, channels: int, taps: int, groups: int) -> Graph:
    rng, shape = np.random.default_rng(0), (channels, taps, taps, depth // groups)
    q = None if dtype.is_float else Quantization.of(dtype, 0.004)
    x = Value(TensorType(dtype, (1, side, side, depth), q))
    data = rng.standard_normal(shape) if dtype.is_float else rng.integers(-127, 128, shape)
    weights = Value(TensorType(dtype, shape, q), data=data.astype(dtype.numpy))
    op = layers.Convolution(Window(padding=((taps // 2,) * 2,) * 2), groups, output=q)
    return to_tosa(Graph.of([x], [op(x, weights, layers.zero_bias(x, channels))]), MICRO)


def assembly(graph: Graph, isa: Isa, folder: Path) -> list[str]:
    source, listing = folder / "layer.c", folder / "layer.s"
    source.write_text(program_source(build_program(graph, CpuTarget(isa)), "layer", ["neon.h"]))
    flags = "-target", "aarch64-linux-gnu", *isa.flags, *EXACT_FLAGS, "-g0"
    zig(["cc", *flags, *runtime.INCLUDE_FLAGS, "-S", source, "-o", listing], folder)
    return [line.partition("//")[0].rstrip() for line in listing.read_text().splitlines()]


def innermost_loops(lines: list[str]) -> Iterator[list[str]]:
    labels, last_end = dict[str, int](), -1
    for at, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = at
        elif line and (start := labels.get(line.split()[-1], -1)) >= 0 and ".LBB" in line:
            if start > last_end:
                yield [x for x in lines[start : at + 1] if re.match(r"\s+\w", x)]
            last_end = at


def modelled(loop: list[str], core: str, mca: str, figure: str) -> float:
    command = mca, "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+i8mm", f"-iterations={ITERATIONS}"
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return float(report.partition(figure)[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="version 19 or later")
    mca = parser.parse_args().mca
    table = Table("Layer", *(f">{core}" for core in CORES))
    for dtype in (DType.INT8, DType.FLOAT32):
        for name, sizes in LAYERS.items():
            cells = []
            for core, isa in CORES.items():
                with tempfile.TemporaryDirectory() as folder:
                    loops = innermost_loops(assembly(layer(dtype, *sizes), isa, Path(folder)))
                loop = max(loops, key=lambda x: sum(map(bool, map(MULTIPLY_ADD.match, x))))
                products = list(filter(MULTIPLY_ADD.match, loop))
                cycles = modelled(loop, core, mca, "Total Cycles:") / ITERATIONS
                cells.append(f"{modelled(products, core, mca, 'RThroughput:') / cycles:.0%}")
            table.row(f"{dtype} {name}", *cells)


if __name__ == "__main__":
    main()
