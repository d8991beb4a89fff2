"""`make generated`: whether generated graphs give the reference's bytes on every target."""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from samebits.backends.toolchain.zig import usable_cores
from samebits.ir import format_graph
from samebits.ir.floats import CONTRACTS, DEFAULT, PORTABLE
from tests.generated.cases import case_named, layers
from tests.generated.targets import BACK_ENDS, differences, missing
from tests.support.caches import keep_caches_in
from tests.tools.compile.machines import MACHINES

USUAL = [
    *("cortex-a53", "cortex-a76", "i8mm", "cortex-m4", "cortex-m55", "riscv64", "hexagon"),
    *("wasm", "gpu", "gpu-candidates", "gcc", "clang"),
]
_CHAINS_IN_A_BATCH = 125
_LAYER_GRAPHS_IN_A_BATCH = 12


def batches(kind, seeds, size):
    return [[f"{kind}:{n}" for n in seeds[at : at + size]] for at in range(0, len(seeds), size)]


def seeds_for_layers(first, count):
    """Enough graphs to hold `count` layers. Data movement does not count."""
    stop = first
    while count > 0:
        count, stop = count - layers(stop).layer_count, stop + 1
    return range(first, stop)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="show and run only these, such as chain:17")
    parser.add_argument("--chains", type=int, default=5000)
    parser.add_argument("--layers", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--on", nargs="+", choices=[*MACHINES, *BACK_ENDS], default=USUAL)
    parser.add_argument("--floats", choices=CONTRACTS, default=DEFAULT)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()

    if options.cases:
        work, summary = [options.cases], ", ".join(options.cases)
        for name in options.cases:
            print(name, format_graph(case_named(name).graph))
    else:
        chains = range(options.first, options.first + options.chains)
        graphs = seeds_for_layers(options.first, options.layers)
        work = batches("layers", graphs, _LAYER_GRAPHS_IN_A_BATCH)
        work += batches("chain", chains, _CHAINS_IN_A_BATCH)
        if options.floats == PORTABLE:
            work = [[f"portable:{name}" for name in names] for names in work]
        summary = f"{options.chains} chains, and {options.layers} layers in {len(graphs)} graphs"

    failures = 0
    spawning = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        keep_caches_in(folder)
        if lacks := sorted(set(map(missing, options.on)) - {None}):
            sys.exit(f"cannot find {', '.join(lacks)}. Install it, or choose targets with --on.")
        with ProcessPoolExecutor(options.jobs, spawning) as pool:
            for names, lines in zip(work, pool.map(partial(differences, targets=options.on), work)):
                print(*lines or [f"{names[0]} to {names[-1]}: same"], sep="\n", flush=True)
                failures += len(lines)
    print(f"{summary}, on {', '.join(options.on)}: {failures} differences")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
