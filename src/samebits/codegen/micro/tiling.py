"""What the convolution schedules share: they sum all channels of a pixel, then run the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits.codegen.cpu.filters import Filter
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.microkernels import FLOATS, Microkernel
from samebits.codegen.cpu.tiling import TiledKernel
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Index, flatten, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Kernel
from samebits.codegen.loop_ir.vector_ops import call
from samebits.codegen.memory.tight_plan import TrailingKernel
from samebits.codegen.operators.elements import under_window
from samebits.ir import DType
from samebits.numerics.scalar import Expr, add_term


def intrinsic(name: str, *operands: Expr, lanes: int = 1) -> Expr:
    """A function of `runtime/kernels/cortex_m.h`."""
    return call(name, DType.INT32, *operands, lanes=lanes)


class MicroTiledKernel(TiledKernel):
    """Finished sums go to scratch memory, so that the inner loop has every register."""

    def __init__(self, group: Group, isa: Isa, filter: Filter):
        assert group.anchor is not None and filter.weights is not None
        is_float = group.anchor.inputs[0].dtype.is_float
        ukernel = FLOATS if is_float else Microkernel(DType.INT8, DType.INT8)
        super().__init__(group, isa, filter, ukernel)
        self.weights, self.channels = filter.weights, len(filter.weights)
        self.row_count = self.output.type.size // self.channels
        self.source = self.builder.tensor(self.x)

    def tap(self, pixel: Sequence[Index], ky: Index, kx: Index) -> tuple[Index, Index]:
        """The row and column of the input, which may lie in the padding."""
        y, x = under_window(self.filter.window, (*pixel, Index()), (ky, kx))
        return y, x

    def store_results(self, sums: Buffer, first: Index, tile_rows: int) -> None:
        """Run the epilogue on `sums`, which has all the channels of each pixel from `first` on."""
        b, lanes, row = self.builder, self.isa.lanes, sums.size // tile_rows

        def store(channel: Index) -> None:
            results = {}  # stored together, so that the pixels share their parameters' loads
            for pixel in range(tile_rows):
                at = (*unflatten(first + pixel, self.output.shape[:-1]), channel)
                total = b.let(sums.load(pixel * row + channel), self.bounds)
                if self.late_bias is not None:
                    total = add_term(total, self.tensors.constant(self.late_bias, at[-1:]))
                results[flatten(at, self.output.shape)] = self.tensors.result(at, total)
            for offset, value in {x: b.let(y) for x, y in results.items()}.items():
                b.store(b.tensor(self.output), offset, value)

        whole = self.channels // lanes * lanes if lanes > 1 else 0
        if whole:
            with b.loop(whole // lanes, unroll=False) as block, self.vectors.over(lanes) as lane:
                store(block * lanes + lane)
        with b.loop(self.channels, whole, unroll=False) as channel:
            store(channel)

    def finished(self, tile_rows: int) -> Kernel:
        """The kernel, with how far its result may overlap its input. A tile reads, then writes."""
        kernel, nodes = self.builder.kernel, self.tensors.group.nodes
        if any(self.x in node.inputs for node in nodes if node is not self.node):
            return kernel
        # The first input pixel that each output pixel, or any after it, reads.
        image, *corner = np.indices(self.output.shape[:-1]).reshape(self.x.rank - 1, -1)
        window, lowest = self.filter.window, image
        axes = zip(corner, self.x.shape[1:-1], window.stride, window.padding)
        for at, size, stride, (before, _) in axes:
            lowest = lowest * size + np.maximum(at * stride - before, 0)
        needed = np.minimum.accumulate(lowest[::-1])[::-1] * self.x.shape[-1] * self.x.dtype.size
        starts = np.minimum(np.arange(0, self.row_count, tile_rows), self.row_count - tile_rows)
        written = (starts + tile_rows) * self.channels * self.output.dtype.size
        lead = int((written[:-1] - needed[starts[1:]]).max(initial=0))
        return TrailingKernel(**vars(kernel), source=self.source, lead=lead)

    def exact_scratch(self, dtype: DType, size: int) -> Buffer:
        """Scratch memory without the padding that `Builder.scratch` adds for vector loads."""
        self.builder.kernel.buffers.append(buffer := Buffer("scratch", dtype, size))
        return buffer
