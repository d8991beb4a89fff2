"""The models of `sizes.py` on the GPU, and as libraries on Arm64 and in WebAssembly.

A library is asked for wide ranges, and then for those that its refusal offers. `reference` reads
the model again for each size, and every byte is compared. There are no guard pages here.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from samebits import InputError, Session
from samebits.backends.gpu import GpuExecutable
from samebits.loader import Source
from samebits.session.specialization import Specialization
from samebits.tools.compile.package import write_package
from tests.backends.gpu.devices import CANDIDATES
from tests.generated.sizes import LENGTHS, shapes_for
from tests.support.checks import assert_same_bits
from tests.support.random_sized import RandomSized
from tests.support.requests import requested_models
from tests.tools.compile.machines import MACHINES, platform_for, run_at_sizes

TARGETS = "cortex-a53", "cortex-a76", "i8mm", "wasm", "gpu"


def _input(shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def check_on_gpu(seed, count, most_programs):
    model, tally, programs = RandomSized(seed), Counter(), []
    source, reference = Source(model.content), Session(model.content, backend="reference")
    for shape in shapes_for(seed, model.channels, count):
        call = Specialization(source.interface.inputs, {"x": shape}, {}, free=True)
        gpu = next((x for key, x in programs if key == call.key and not x.bind(call.sizes)), None)
        if gpu is None and len(programs) >= most_programs:
            tally["left out"] += 1
            continue
        try:
            expected = reference.run({"x": _input(shape)})
        except InputError:
            assert gpu is None
            tally["refused"] += 1
            continue
        if gpu is None:
            candidate = (seed + len(programs)) % len(CANDIDATES)
            programs.append((call.key, gpu := GpuExecutable(call.recipe(source, {}), 1, candidate)))
        assert_same_bits(gpu.run([_input(shape)]), expected.values())
        tally["sizes"] += 1
    return tally + Counter(programs=len(programs))


def check_library(seed, machine, count):
    model, tally = RandomSized(seed), Counter()
    reference = Session(model.content, backend="reference")
    with tempfile.TemporaryDirectory() as temporary:
        (path := (folder := Path(temporary)) / "model.onnx").write_bytes(model.content)
        shape = f"x=1..2x{model.channels}x1..33x1..65"
        while True:
            try:
                (found,) = requested_models([path], [shape])
                if not found.ranged:
                    return Counter(["no range"])
                write_package([found], platform_for([machine]), "model", folder / "library")
                break
            except InputError as error:
                if not (offer := re.search(r"or use --shape (\S+)$", str(error))):
                    assert "does not take" in str(error)
                    return Counter(["no range"])
                assert offer[1] != shape
                shape = offer[1]
        rng, runs, expected = np.random.default_rng(seed), [], []
        ranges = [x.values for x in found.ranged.free]
        choices = [[n for n in (*LENGTHS, x[-1]) if n in x] for x in ranges]
        for sizes in dict.fromkeys(tuple(rng.choice(x) for x in choices) for _ in range(count)):
            x = _input(found.ranged.shapes_at(map(int, sizes))["x"])
            try:
                expected.append(list(reference.run({"x": x}).values()))
                runs.append([x])
            except InputError:
                assert len(found.ranged.misfits)
                tally["refused"] += 1
        results = run_at_sizes(machine, folder / "library", runs, len(found.outputs), folder, True)
        for outputs, wanted in zip(results, expected, strict=True):
            arrays = [np.frombuffer(a, b.dtype).reshape(b.shape) for a, b in zip(outputs, wanted)]
            assert_same_bits(arrays, wanted)
    return tally + Counter(sizes=len(runs), programs=len(found.ranged.pieces))


def check_on(target, seed, count):
    """A tally of what happened at each size."""
    if target == "gpu":
        return check_on_gpu(seed, count, most_programs=2)
    return check_library(seed, MACHINES[target], count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--models", type=int, default=20, help="for each target")
    parser.add_argument("--sizes", type=int, default=20, help="for each model")
    parser.add_argument("--on", nargs="+", choices=TARGETS, default=TARGETS)
    arguments = parser.parse_args()
    for target in arguments.on:
        total = Counter()
        for seed in range(arguments.first, arguments.first + arguments.models):
            tally = check_on(target, seed, arguments.sizes)
            print(target, seed, dict(tally), flush=True)
            total += tally
        print(target, "in all:", dict(total))


if __name__ == "__main__":
    main()
