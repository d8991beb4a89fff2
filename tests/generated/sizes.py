"""Runs generated models at many sizes, between guard pages, and compares every byte.

`reference` reads the model again for each size, so it also tests the readers and the passes. One
size of each model is also compiled with fixed shapes.
"""

import argparse
import warnings
from collections import Counter

import numpy as np

from samebits import InputError, Session
from samebits.backends.native import host_isas
from samebits.codegen.cpu.target import CpuTarget
from samebits.loader import Source
from samebits.session.specialization import Specialization
from tests.support.guarded import GuardedProgram
from tests.support.random_sized import RandomSized

# Primes, and each side of the edges of tiles and vectors.
LENGTHS = [*range(10), 11, 12, 13, 15, 16, 17, 23, 31, 32, 33, 47, 63, 64, 65, 131]
_MOST_PIXELS = 700


def shapes_for(seed, channels, count):
    """The first is of a middling size, so that its program should serve most of the others."""
    rng = np.random.default_rng(seed)
    shapes = [(2, channels, 14, 19)]
    while len(shapes) < count:
        batch, (height, width) = int(rng.choice([1, 1, 2, 3])), rng.choice(LENGTHS, 2).tolist()
        if batch * height * width <= _MOST_PIXELS:
            shapes.append((batch, channels, height, width))
    return shapes


def check_model(seed, isa, count):
    """A tally of what happened. Every size is either run, or refused as `reference` refuses it."""
    model, tally, programs = RandomSized(seed), Counter(), []
    source, reference = Source(model.content), Session(model.content, backend="reference")
    for shape in shapes_for(seed, model.channels, count):
        x = np.random.default_rng(shape).standard_normal(shape).astype("f4")
        call = Specialization(source.interface.inputs, {"x": shape}, {}, free=True)
        served = (p for key, p in programs if key == call.key and p.bind(call.sizes))
        program, where = next(served, None), f"model {seed} on {isa.name} at {shape}"
        try:
            expected = list(reference.run({"x": x}).values())
        except InputError:
            assert program is None, f"{where}: the guards pass, but the sizes do not fit"
            tally["refused"] += 1
            continue
        if program is None:
            recipe = call.recipe(source, {})
            program = GuardedProgram(recipe.lower(), CpuTarget(isa, True), recipe.symbols)
            assert program.bind(call.sizes), where
            programs.append((call.key, program))
            tally["programs"] += 1
        assert (fault := program.fault([x], expected)) is None, f"{where}: {fault}"
        tally["sizes"] += 1
        if tally["sizes"] == 2:
            fixed = GuardedProgram(source.recipe({"x": shape}, {}).lower(), CpuTarget(isa))
            assert (fault := fixed.fault([x], expected)) is None, f"{where}, fixed: {fault}"
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--sizes", type=int, default=40, help="for each model")
    arguments, isas, total = parser.parse_args(), host_isas(), Counter()
    warnings.simplefilter("error")
    for seed in range(arguments.first, arguments.first + arguments.models):
        tally = check_model(seed, isas[seed % len(isas)], arguments.sizes)
        print(seed, dict(tally), flush=True)
        total += tally
    print("in all:", dict(total))


if __name__ == "__main__":
    main()
