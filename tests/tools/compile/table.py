"""`make targets`: whether each model gives the reference's bytes on each processor."""

import argparse
import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from samebits.cli import display
from samebits.codegen.cpu.isa import GENERIC
from samebits.ir import DType
from samebits.numerics.hashing import canonical_bytes
from samebits.tools.compile.package import write_package
from samebits.tools.compile.platforms import platform_named
from tests.support import corpus
from tests.support.precompiled import precompile_intrinsics_in
from tests.support.requests import requested_models
from tests.tools.compile import samples
from tests.tools.compile.building import write_sources
from tests.tools.compile.cmsis_nn import CmsisNn
from tests.tools.compile.machines import (
    MACHINES,
    USUAL,
    Result,
    platform_for,
    run_on,
    sharing_a_library,
)
from tests.tools.compile.samples import Sample

TINY = ["kws_int8", "vww_int8", "resnet8_int8", "ad_int8", "resnet8_float"]
LARGE = ["mobilenet_v2_224_int8", "mobilenet_v2_224_float"]
_SILERO = {"shapes": ["input=1x576", "state=2x1x128"], "constants": ["sr=16000"]}


def from_file(path, floats=None):
    options = _SILERO if path.stem == "silero_vad" else {}
    (model,) = requested_models([path], floats=floats, **options)
    return Sample.of_model(model)


def built_in(work):
    (path := work / "classifier.tflite").write_bytes(samples.classifier())
    layers = (samples.random_layers(1, dtype) for dtype in (DType.INT8, DType.FLOAT32))
    return [samples.arithmetic(), samples.counter(), from_file(path), *layers]


def is_wanted(name, target):
    if name in LARGE:
        return target == "linux-arm64"
    return name != "silero_vad" or not target.startswith("cortex-m")


def verdict(sample, result):
    if [*map(canonical_bytes, result.outputs)] != [*map(canonical_bytes, sample.expected)]:
        return "DIFFERENT"
    return "same" if result.passed_self_test else "SELF-TEST"


def run(machines, platform, group):
    """Yields a machine, a sample, its result and the library's footprint."""
    models, inputs = [x.model for x in group], [x.inputs for x in group]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "library"
        if machines[0].compiler:
            footprint, _ = None, write_sources(models, platform, folder)
        else:
            footprint = write_package(models, platform, "models", folder).footprint
        for machine in machines:
            (work := Path(name) / machine.name).mkdir()
            for sample, result in zip(group, run_on(machine, folder, models, inputs, work)):
                yield machine, sample, result, footprint


def show_bits(machines, everything):
    cells = {}
    for users in sharing_a_library(machines):
        target = users[0].target
        display.note(f"building and running for {', '.join(x.name for x in users)}")
        wanted = [x for x in everything if is_wanted(x.model.name, target)]
        # A board's memory holds only one of the real models at a time.
        alone = [x for x in wanted if target.startswith("cortex-m") and x.model.name in TINY]
        together = [x for x in wanted if not any(x is other for other in alone)]
        for group in filter(None, (together, *([x] for x in alone))):
            for machine, sample, result, _ in run(users, platform_for(users), group):
                cells[sample.model.name, machine.name] = verdict(sample, result)
    names = [x.model.name for x in everything]
    rows = ([name, *(cells.get((name, x.name), "") for x in machines)] for name in names)
    display.table(["", *(machine.name for machine in machines)], rows)
    return set(cells.values()) == {"same"}


def show_costs(machines, everything, checkout, work):
    rows, peers = [], {}
    for sample, machine in itertools.product(everything, (x for x in machines if x.tick)):
        tuned = platform_named(machine.target)
        ((_, _, ours, size),) = run([machine], tuned, [sample])
        portable = replace(tuned, isas=(GENERIC,), options=())  # with all of the vectorisers
        ((_, _, plain, _),) = run([machine], portable, [sample])
        bits = [verdict(sample, ours), verdict(sample, plain)]
        figures = [f"{n:,}" for n in (size.flash, size.ram, ours.instructions, plain.instructions)]
        beside = ["", ""]
        if checkout and sample.inputs[0].dtype == np.int8:
            if machine not in peers:
                peers[machine] = CmsisNn(checkout, machine, Path(tempfile.mkdtemp(dir=work)))
            count, output = peers[machine].run(corpus.model(sample.model.name), *sample.inputs)
            bits.append(verdict(sample, Result([np.frombuffer(output, np.int8)], True)))
            beside = [f"{count:,}", f"{count / ours.instructions:.2f}×"]
        # Failures are upper case.
        rows.append([sample.model.name, machine.name, *figures, *beside, min(bits)])
    costs = ">flash", ">RAM", ">instructions", ">portable C", ">CMSIS-NN", ">over ours"
    display.table(["model", "core", *costs, "bits"], rows)
    return all(row[-1] == "same" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="from the corpus, instead of the usual ones")
    parser.add_argument("--small", action="store_true", help="only the built-in models")
    parser.add_argument("--costs", action="store_true", help="Cortex-M's memory and instructions")
    parser.add_argument("--cmsis-nn", help="a checkout, whose instructions --costs then counts")
    parser.add_argument("--floats", help="the contract for the models of the corpus")
    parser.add_argument("--on", action="append", choices=MACHINES, help="only this processor")
    options = parser.parse_args()
    machines = [MACHINES[name] for name in options.on or USUAL]
    if missing := sorted({machine.missing for machine in machines} - {None}):
        sys.exit(f"cannot find {', '.join(missing)}. Install those in .ci/packages/targets.txt.")
    names = options.models or (TINY if options.costs else [*TINY, "silero_vad", *LARGE])
    if options.small or not corpus.SHARED.is_dir():
        display.note(f"leaving out the corpus in {corpus.SHARED}")
        names = []
    with tempfile.TemporaryDirectory() as work:
        everything = [] if names and (options.models or options.costs) else built_in(Path(work))
        everything += (from_file(corpus.model(name), options.floats) for name in names)
        precompile_intrinsics_in(work)
        if options.costs:
            sys.exit(not show_costs(machines, everything, options.cmsis_nn, work))
        sys.exit(not show_bits(machines, everything))


if __name__ == "__main__":
    main()
