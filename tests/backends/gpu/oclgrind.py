"""Runs a model, a case of `candidates.py` or the random graph of a seed, for Oclgrind to watch."""

import sys
from dataclasses import replace

from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.target import OpenClTarget
from samebits.codegen.program import groups_of
from samebits.inputs.files import random_inputs
from samebits.ir import DType
from samebits.ir.floats import PORTABLE, portable_floats
from samebits.loader import Source
from tests.backends.gpu import candidates
from tests.backends.gpu.devices import run_on_gpu, sides
from tests.support.random_graphs import RandomGraph


def with_every_tensor_an_output(graph):
    """Each then has a buffer of its own size, so no stray access can hide in the arena."""
    groups = groups_of(graph, OpenClTarget(Capability.NONE))
    stored = [*graph.outputs.values(), *(y for group in groups for y in group.root.outputs)]
    return replace(graph, outputs={str(at): y for at, y in enumerate(dict.fromkeys(stored))})


def main(what, candidate):
    if what in candidates.CASES:
        graph, inputs = candidates.CASES[what]()
    elif what.isdigit():
        dtype = [DType.INT8, DType.FLOAT32, DType.FLOAT16, DType.UINT8][int(what) % 4]
        case = RandomGraph(int(what), dtype, sizes=(1, 2, 3, 5, 7))
        graph, inputs = case.graph, case.inputs
    else:
        source = Source(what, floats=PORTABLE)
        arrays = random_inputs(source.model.inputs)
        graph = source.recipe({name: x.shape for name, x in arrays.items()}, {}).lower()
        inputs = list(arrays.values())
    for variant in (graph, with_every_tensor_an_output(graph)):
        executable = run_on_gpu(variant, inputs, candidate=candidate)
        print(executable.placement.device.name, *sides(executable))


if __name__ == "__main__":
    with portable_floats(True):  # Oclgrind claims no fma, so other floats would go to the CPU
        main(sys.argv[1], int(sys.argv[2]))
