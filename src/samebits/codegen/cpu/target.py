"""Which schedule a CPU gives each group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from samebits import tosa
from samebits.codegen.constants.narrow import LARGE
from samebits.codegen.cpu import winograd
from samebits.codegen.cpu.attention import AttentionKernel
from samebits.codegen.cpu.depthwise import DepthwiseKernel, DirectKernel
from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.lanes import paired
from samebits.codegen.cpu.lines import line_kernel
from samebits.codegen.cpu.matrices import lay_out, matrix_of, stored_type
from samebits.codegen.cpu.microkernels import (
    Microkernel,
    choose_microkernel,
    microkernel_for_computed,
)
from samebits.codegen.cpu.packed import packed_kernel
from samebits.codegen.cpu.pointwise import MatrixKernel, PointwiseKernel, ProductKernel
from samebits.codegen.cpu.prologues import with_fused_producers, with_prologues
from samebits.codegen.cpu.rows import RowGroup, row_kernel, with_row_groups
from samebits.codegen.cpu.tied import lay_out_tied
from samebits.codegen.cpu.transpose import transposing_kernel
from samebits.codegen.cpu.vectorized import vectorized_kernels
from samebits.codegen.cpu.windows import WindowKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.loops import Kernel
from samebits.codegen.loop_ir.printer import CPrinter
from samebits.codegen.operators.attention import AttentionGroup
from samebits.codegen.operators.elements import has_element
from samebits.codegen.operators.plain import Contraction, element_kernel, whole_kernels
from samebits.codegen.program import Target
from samebits.ir import DType, Node
from samebits.ir.sizes import surely_equal, typical, varies

_REUSED = 100  # rows; weights that serve fewer are quicker to widen than to store wide


class CpuTarget(Target):
    """Gives each group the best schedule that suits it, or else its plain form in vectors.

    Args:
        shares_weights: pack the weights in layouts that depend on no size of an input.
        is_fallback: this scalar code is in a library beside vector code, and reads its matrices.
        expands_weights: some weights may be stored in a larger form that is quicker, as they are
            outside a library. Such a target serves one program.
    """

    repeats_kernels = True

    def __init__(
        self,
        isa: Isa,
        shares_weights: bool = False,
        is_fallback: bool = False,
        expands_weights: bool = False,
    ):
        self.isa, self.shares_weights = isa, shares_weights
        self.has_panels = is_fallback or isa.lanes > 1
        self._room = winograd.MOST_STORED if expands_weights else 0  # bytes left for larger forms

    @property
    def headers(self) -> list[str]:
        return [self.isa.main_header]

    def absorbs(self, anchor: Node, producer: Node) -> bool:
        if isinstance(anchor.op, tosa.ArgMax):
            # Along the last axis it reads each element twice.
            return self.isa.lanes == 1 or anchor.op.axis < anchor.inputs[0].rank - 1
        if isinstance(anchor.op, tosa.Conv) and isinstance(producer.op, tosa.Transpose):
            # Packing the input can transpose an image of a few channels as it copies it.
            x, weights = anchor.inputs[:2]
            return x is producer.output and x.shape[-1] < self.isa.lanes and weights.shape[1] > 1
        return isinstance(anchor.op, tosa.Reduce) or isinstance(producer.op, tosa.Slice)

    def regroup(self, groups: list[Group]) -> list[Group]:
        lay_out(groups, self.isa, self.has_panels)
        lay_out_tied(groups)
        if not self.isa.has("fma_f32"):  # the schedules of merged groups need float vectors
            return groups
        groups = with_row_groups(with_fused_producers(groups, self.isa))
        return with_prologues(groups, self.isa)

    def kernels(self, group: Group) -> Sequence[Kernel]:
        if isinstance(group, AttentionGroup):
            return [AttentionKernel(group, self.isa).build()]
        if isinstance(group, RowGroup):
            return [row_kernel(group, self.isa)]
        if not has_element(group.root):
            own = line_kernel(group, self.isa)
            return [own] if own else whole_kernels(group.root.op, group)
        if packed := packed_kernel(group, self.isa):
            return [packed]
        if self.isa.lanes == 1:
            return [element_kernel(group, inner_axes=1)]
        if tiled := self._tiled(group):
            return [tiled]
        if found := transposing_kernel(group, self.isa):
            squares, fits = found
            if not varies(fits):
                return [squares]
            small = element_kernel(group, inner_axes=1)  # a launch without work is skipped
            squares.work, small.work = squares.work * fits, small.work * (1 - fits)
            return [squares, small]
        return vectorized_kernels(group, self.isa)

    def code(self, kernel: Kernel) -> str:
        return CPrinter(kernel, self.isa.intrinsics).body()

    def _tiled(self, group: Group) -> Kernel | None:
        node, isa = group.anchor, self.isa
        if not (node and isinstance(node.op, Contraction) and (filter := Filter.of(node))):
            return None
        x = node.inputs[0].dtype
        filter = replace(filter, is_shared=self.shares_weights and filter.packing is not None)
        if (weights := filter.weights) is None:
            ukernel = microkernel_for_computed(isa, x)
            return ProductKernel(group, isa, filter, ukernel).build() if ukernel else None
        depthwise, reused = filter.is_depthwise, self._is_reused(node)
        stored = None if depthwise else stored_type(weights, isa)
        widened = reused and stored is not DType.INT4
        ukernel = choose_microkernel(isa, x, weights, depthwise, widened)
        if ukernel is None or (node.output.dtype is DType.INT48 and not filter.fits_32_bits(x)):
            return None
        if depthwise:
            is_direct = DirectKernel.suits(group, isa, filter)
            schedule = DirectKernel if is_direct else DepthwiseKernel
            return schedule(group, isa, filter, ukernel).build()
        transformed = winograd.stored_bytes(filter, self._room)
        if winograd.suits(node, filter, isa, ukernel, ahead=transformed > 0):
            self._room -= transformed
            return winograd.WinogradKernel(group, isa, filter, ahead=transformed > 0).build()
        if stored and weights.size >= LARGE and (stored.is_half or stored is DType.INT4):
            filter = replace(filter, stored=stored, is_reused=reused)
        return self._dense(group, node, filter, ukernel)

    def _is_reused(self, node: Node) -> bool:
        """Whether the weights serve many rows."""
        *rows, _ = node.output.shape
        if self.shares_weights:  # only an image is sure to have many rows, whatever the batch
            rows = [] if len(rows) < 3 or surely_equal(rows[1], 1) else rows[1:]
        return typical(math.prod(rows)) >= _REUSED

    def _dense(self, group: Group, node: Node, filter: Filter, ukernel: Microkernel) -> Kernel:
        schedule: WindowKernel | PointwiseKernel
        if not filter.is_pointwise:
            schedule = WindowKernel(group, self.isa, filter, ukernel)
        elif matrix_of(node) is not None:
            schedule = MatrixKernel(group, self.isa, filter, ukernel)
        else:
            filter = paired(filter, math.prod(node.output.shape[:-1]), self.isa, ukernel)
            schedule = PointwiseKernel(group, self.isa, filter, ukernel)
        return replace(schedule.build(), refills=schedule.refills())
