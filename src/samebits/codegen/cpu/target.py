"""Which schedule a CPU gives each group."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.codegen.constants.narrow import LARGE
from samebits.codegen.cpu import winograd
from samebits.codegen.cpu.attention import AttentionKernel
from samebits.codegen.cpu.depthwise import DepthwiseKernel, DirectKernel
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.lanes import paired
from samebits.codegen.cpu.lines import line_kernel
from samebits.codegen.cpu.matrices import lay_out, matrix_of, stored_type
from samebits.codegen.cpu.microkernels import choose_microkernel, microkernel_for_computed
from samebits.codegen.cpu.packed import packed_kernel
from samebits.codegen.cpu.pointwise import MatrixKernel, PointwiseKernel, ProductKernel
from samebits.codegen.cpu.prologues import with_prologues
from samebits.codegen.cpu.rows import RowGroup, reduces_last_axis, row_kernel, with_row_groups
from samebits.codegen.cpu.sweep import MAX_CUTS, sweep
from samebits.codegen.cpu.tied import lay_out_tied
from samebits.codegen.cpu.tiling import Filter
from samebits.codegen.cpu.transpose import transposing_kernel
from samebits.codegen.cpu.windows import WindowKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Kernel
from samebits.codegen.loop_ir.printer import Printer
from samebits.codegen.loop_ir.vectorize import Vectors
from samebits.codegen.operators.attention import AttentionGroup, attention_groups
from samebits.codegen.operators.elements import Elements, has_element
from samebits.codegen.operators.plain import element_kernel, operations, whole_kernels
from samebits.codegen.program import Target
from samebits.ir import DType, Graph, Node, Shape
from samebits.ir.sizes import is_zero, surely_equal, surely_same, typical, varies

_UNCACHED_BYTES = 256 << 10  # a tensor this large would leave the second-level cache
_BYTES_PER_CYCLE = 8
_REUSED = 100  # rows; weights that serve fewer are quicker to widen than to store wide


class CpuTarget(Target):
    """With `shares_weights`, they are packed in layouts that depend on no size of an input.

    Scalar code that `is_fallback` for vectors, in the same library, reads their large matrices.
    With `expands_weights`, speed counts for more than their size, as it does outside a library.
    """

    repeats_kernels = True

    def __init__(
        self,
        isa: Isa,
        shares_weights: bool = False,
        is_fallback: bool = False,
        expands_weights: bool = False,
    ):
        self.isa, self.shares_weights, self.expands_weights = isa, shares_weights, expands_weights
        self.has_panels = is_fallback or isa.lanes > 1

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

    def ordered(self, groups: list[Group]) -> list[Group]:
        lay_out(groups, self.isa, self.has_panels)
        lay_out_tied(groups)
        producers = {group.root.outputs[0]: group for group in groups}
        has_float_vectors = f"sb_fma_f32x{self.isa.lanes}" in self.isa.intrinsics
        for group in groups if has_float_vectors else ():
            producer = producers.get(group.anchor.inputs[0]) if group.anchor else None
            if producer and _can_fuse_producer(producer, group, self.isa):
                group.fused_producer = producer
        absorbed = {group.fused_producer for group in groups}
        groups = [group for group in groups if group not in absorbed]
        return with_prologues(with_row_groups(groups), self.isa) if has_float_vectors else groups

    def own_groups(self, graph: Graph) -> Iterable[Group]:
        return attention_groups(graph)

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
        return self.swept(group)

    def swept(self, group: Group) -> list[Kernel]:
        return [self._vectorized(group, *box) for box in _boxes(group)]

    def code(self, kernel: Kernel) -> str:
        return Printer(kernel, self.isa.intrinsics).body()

    def _tiled(self, group: Group) -> Kernel | None:
        node = group.anchor
        if node is None or not isinstance(node.op, tosa.Conv | tosa.DepthwiseConv | tosa.MatMul):
            return None
        if (filter := Filter.of(node)) is None:
            return None
        x = node.inputs[0].dtype
        is_shared = self.shares_weights and filter.weights is not None
        filter = replace(filter, is_shared=is_shared, may_expand=self.expands_weights)
        if filter.weights is None:
            ukernel = microkernel_for_computed(self.isa, x)
            return ProductKernel(group, self.isa, filter, ukernel).build() if ukernel else None
        depthwise = filter.is_depthwise
        *rows, _ = node.output.shape
        if filter.is_shared:  # only an image is sure to have many rows, whatever the batch
            rows = [] if len(rows) < 3 or surely_equal(rows[1], 1) else rows[1:]
        reused = typical(math.prod(rows)) >= _REUSED
        stored = None if depthwise else stored_type(filter.weights, self.isa)
        widened = reused and stored is not DType.INT4
        ukernel = choose_microkernel(self.isa, x, filter.weights, depthwise, widened)
        if ukernel is None or (node.output.dtype is DType.INT48 and not filter.fits_32_bits(x)):
            return None
        if winograd.suits(node, filter, self.isa, ukernel):
            return winograd.WinogradKernel(group, self.isa, filter).build()
        if depthwise:
            schedule = (
                DirectKernel if DirectKernel.suits(group, self.isa, filter) else DepthwiseKernel
            )
            return schedule(group, self.isa, filter, ukernel).build()
        is_large = filter.weights.size >= LARGE
        if stored and is_large and (stored.is_half or stored is DType.INT4):
            filter = replace(filter, stored=stored, is_reused=reused)
        pointwise = PointwiseKernel if matrix_of(node) is None else MatrixKernel
        kind = pointwise if filter.is_pointwise else WindowKernel
        if kind is PointwiseKernel:
            filter = paired(filter, math.prod(node.output.shape[:-1]), self.isa, ukernel)
        dense = kind(group, self.isa, filter, ukernel)
        return replace(dense.build(), refills=dense.refills())

    def _vectorized(self, group: Group, origin: Shape, shape: Shape) -> Kernel:
        """The portable form, with lanes across outputs, or else along a reduced last axis."""
        builder, output, anchor = Builder(), group.root.output, group.anchor
        tensors = Elements(builder, group, self.isa.intrinsics)
        vectors = Vectors(builder, 4 * self.isa.lanes, self.isa.intrinsics)

        def store(inside: Position) -> None:
            at = tuple(index + start for index, start in zip(inside, origin))
            builder.store(builder.tensor(output), flatten(at, output.shape), tensors.result(at))

        if reduces_last_axis(anchor):
            tensors.along_reduction = vectors
            with builder.work(math.prod(shape)) as item:
                store(unflatten(item, shape))
        else:
            sweep(vectors, shape, store, as_work=True)
        # Even a light pass is worth sharing, if each thread then keeps its part in its own cache.
        largest = max(
            typical(x.type.nbytes) for x in (output, *(anchor.inputs[:1] if anchor else ()))
        )
        cycles = operations(group) / self.isa.lanes + largest / _BYTES_PER_CYCLE
        builder.kernel.cost = cycles * typical(math.prod(shape)) / typical(output.type.size)
        return builder.kernel


def _can_fuse_producer(producer: Group, group: Group, isa: Isa) -> bool:
    """Whether a pointwise convolution has a large result that only a depthwise one reads."""
    first, second = producer.anchor, group.anchor
    if not (first and second and producer.sole_reader is second):
        return False
    if not (isinstance(first.op, tosa.Conv) and isinstance(second.op, tosa.DepthwiseConv)):
        return False
    (x, weights, _), between = first.inputs, second.inputs[0]
    has_bytes = isa.dot_bytes and weights.dtype is second.inputs[1].dtype is x.dtype is DType.INT8
    least = _UNCACHED_BYTES * (2 if has_bytes else 1)  # bytes are still packed, so they gain less
    return (
        x.dtype is between.dtype
        and (x.dtype is DType.FLOAT32 or bool(has_bytes and second.op.window.dilation[0] == 1))
        and typical(between.type.nbytes) >= least
        and first.op == tosa.Conv(input_zp=first.op.input_zp)
        and not second.op.weight_zp
        and weights.shape[1:3] == (1, 1)
        and x.node not in producer.nodes
        and second.op.window.dilation[1] == second.inputs[1].shape[3] == 1
        and second.inputs[1].shape[1] > 1
        and between.shape[3] > 1
        and all(Filter.of(node) for node in (first, second))
    )


def _boxes(group: Group) -> Iterator[tuple[Shape, Shape]]:
    """The origin and shape of each part of the result that gets a kernel of its own.

    Where a CONCAT joins whole rows, the parts need no test for which operand to read.
    """
    shape = group.root.output.shape
    for node in group.nodes:
        if (
            isinstance(node.op, tosa.Concat)
            and surely_same(node.output.shape, shape)
            and not group.anchor
        ):
            has_rows = typical(math.prod(shape[(axis := node.op.axis) + 1 :])) > 1
            if has_rows or len(node.inputs) > MAX_CUTS:
                origin = [0] * len(shape)
                for part in node.inputs:
                    if not is_zero(part.type.size):
                        yield tuple(origin), part.shape
                    origin[axis] += part.shape[axis]
                return
    yield (0,) * len(shape), shape
