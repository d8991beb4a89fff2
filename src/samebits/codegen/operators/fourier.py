"""FFT2D: a kernel for each stage."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.operators.plain import whole_kernels
from samebits.ir import Value
from samebits.ir.sizes import typical
from samebits.tosa.fourier import FftStage, butterfly


def _stage(op: tosa.Fft, stage: FftStage, old: Sequence[Value], new: Sequence[Value]) -> Kernel:
    b, (outer, length, inner) = Builder(), stage
    with b.work(outer * 2 * length) as item, b.loop(inner) as column:
        row, half, k = unflatten(item, (outer, 2, length))
        even, odd = (flatten((row, k, n, column), (outer, length, 2, inner)) for n in (0, 1))
        cos, sin = (b.constant(part).load(half * length + k) for part in op.twiddles(length))
        real, imaginary = map(b.tensor, old)
        for part, result, first, second in zip((real, imaginary), new, (cos, sin), (-sin, cos)):
            total = butterfly(part.load(even), real.load(odd), first, imaginary.load(odd), second)
            b.store(b.tensor(result), item * inner + column, total)
    b.kernel.cost = 4 * typical(old[0].type.size)
    return b.kernel


def _copy(source: Value, destination: Value) -> Kernel:
    b = Builder()
    with b.work(source.type.size) as item:
        b.store(b.tensor(destination), item, b.tensor(source).load(item))
    return b.kernel


@whole_kernels.register
def _fft(op: tosa.Fft, group: Group) -> list[Kernel]:
    node = group.root
    if not (stages := list(op.stages(node.inputs[0].shape))):
        return list(map(_copy, node.inputs, node.outputs))
    between = [[Value(part.type) for part in node.inputs] for _ in stages[1:]]
    sources, results = [node.inputs, *between], [*between, node.outputs]
    return [_stage(op, stage, old, new) for stage, old, new in zip(stages, sources, results)]
