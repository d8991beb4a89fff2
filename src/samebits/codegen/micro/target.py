"""Which schedule a microcontroller gives each group."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import tosa
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import DSP, GENERIC, Isa
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.cpu.vectorized import vectorized_kernels
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.loops import Kernel
from samebits.codegen.memory.tight_plan import TrailingKernel
from samebits.codegen.micro.dense import MicroDenseKernel
from samebits.codegen.micro.depthwise import MicroDepthwiseKernel
from samebits.codegen.operators.attention import AttentionGroup
from samebits.codegen.operators.plain import Contraction
from samebits.ir import DType, Node
from samebits.ir.floats import is_portable


class MicroTarget(CpuTarget):
    """Only convolutions and matrix products have schedules of their own here."""

    def __init__(self, isa: Isa):
        super().__init__(isa)
        self.alignment = 16 if isa.lanes > 1 else 8

    def absorbs(self, anchor: Node, producer: Node) -> bool:
        return not isinstance(anchor.op, Contraction) and super().absorbs(anchor, producer)

    def kernels(self, group: Group) -> Sequence[Kernel]:
        isa = self.isa if _suits_vectors(group) else DSP
        if not (group.anchor and isinstance(group.anchor.op, Contraction)):
            return CpuTarget(isa).kernels(group)
        if kernel := _product_kernel(group, group.anchor, isa):
            return [kernel]
        if isa.lanes > 1 and group.anchor.output.dtype.is_float:
            return vectorized_kernels(group, isa)
        return CpuTarget(GENERIC).kernels(group)

    def code(self, kernel: Kernel) -> str:
        """The result of a trailing kernel may overlap its operand, so neither is `restrict`."""
        text = super().code(kernel)
        return text.replace("*restrict ", "*") if isinstance(kernel, TrailingKernel) else text


def _suits_vectors(group: Group) -> bool:
    """MVE has no 64-bit arithmetic to speak of, and its floats flush denormals."""
    dtypes = {x.dtype for node in group.nodes for x in (*node.inputs, *node.outputs)}
    is_packed = any(isinstance(node.op, tosa.PackedMatMul) for node in group.nodes)
    if is_portable() and not (is_packed or isinstance(group, AttentionGroup)):  # too much scratch
        dtypes.discard(DType.FLOAT32)
    return all(x.size <= 4 and not x.is_float for x in dtypes)


def _product_kernel(group: Group, node: Node, isa: Isa) -> Kernel | None:
    x, filter = node.inputs[0], Filter.of(node)
    if filter is None or (weights := filter.weights) is None or x.rank > 4:
        return None
    narrow = x.dtype is DType.INT8 and weights.min() >= -128 and weights.max() <= 127
    if filter.groups == 1 and (narrow or x.dtype is DType.FLOAT32):
        return MicroDenseKernel(group, isa, filter).build()
    if x.dtype is DType.INT8 and filter.groups == len(weights) == x.shape[-1]:
        if len(weights) % 4 == 0 and node.inputs[1].dtype.bits <= 8:
            return MicroDepthwiseKernel(group, isa, filter).build()
    return None
