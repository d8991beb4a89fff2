"""Which schedule a CPU gives each group."""

from __future__ import annotations

from collections.abc import Sequence

from samebits import tosa
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.elements import has_element
from samebits.codegen.fusion import Group
from samebits.codegen.loops import Kernel
from samebits.codegen.portable import element_kernel, whole_kernels
from samebits.codegen.printer import Printer
from samebits.codegen.program import Target
from samebits.ir import Node


class CpuTarget(Target):
    def __init__(self, isa: Isa):
        self.isa = isa

    @property
    def headers(self) -> list[str]:
        return ["arithmetic.h", *(["vector.h", self.isa.header] if self.isa.header else [])]

    def absorbs(self, anchor: Node, producer: Node) -> bool:
        return isinstance(anchor.op, tosa.Reduce | tosa.ArgMax) or isinstance(
            producer.op, tosa.Slice
        )

    def kernels(self, group: Group) -> Sequence[Kernel]:
        if not has_element(group.root):
            return whole_kernels(group.root.op, group)
        return [element_kernel(group, inner_axes=1)]

    def code(self, kernel: Kernel) -> str:
        return Printer(kernel, self.isa.natives).body()
