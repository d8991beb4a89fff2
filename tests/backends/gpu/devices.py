"""Running on the device, and on worse ones."""

import secrets
from pathlib import Path

from samebits import tosa
from samebits.backends.executable import Recipe
from samebits.backends.gpu import GpuExecutable
from samebits.backends.opencl import USUAL
from samebits.backends.reference import ReferenceExecutable
from samebits.backends.toolchain.opencl_host import DIRECTORY
from samebits.backends.toolchain.zig import build_host_library
from samebits.codegen.loop_ir.literals import c_string
from samebits.ir import TensorType, Value
from tests.support.checks import assert_same_bits

CANDIDATES = range(5)  # as many as any kernel has


def tensor(dtype, *shape):
    return Value(TensorType(dtype, shape))


def square(x):
    """A kernel of its own, which nothing before it fuses into."""
    return tosa.MatMul()(x, x)


def recipe_of(graph):
    return Recipe(secrets.token_hex(), lambda: graph)


def run_on_gpu(graph, *runs, threads=1, candidate=USUAL):
    """The executable, once it has given the reference's bytes for each list of inputs in turn."""
    recipe = recipe_of(graph)
    executable, reference = GpuExecutable(recipe, threads, candidate), ReferenceExecutable(recipe)
    for inputs in runs:
        assert_same_bits(executable.run(inputs), reference.run(inputs))
    return executable


def sides(executable):
    return [part.where for part in executable.placement.partitions]


def faulty_driver(folder, prelude="", options="", extension="", group_bytes=0, fastest=0, skips=0):
    """The path of an OpenCL library with the faults that driver.c describes."""
    faults = {"PRELUDE": prelude, "OPTIONS": options, "EXTENSION": extension}
    flags = [f"-D{name}={c_string(text)}" for name, text in faults.items()]
    flags += [f"-DGROUP_BYTES={group_bytes}", f"-DFASTEST={fastest}", f"-DSKIPS={skips}"]
    library = folder / "driver.so"
    build_host_library([Path(__file__).with_name("driver.c")], [*flags, f"-I{DIRECTORY}"], library)
    return library
