"""Large float matrices: the weights of fully connected layers, and the tables that GATHER reads.

Weights lie in panels whose layout depends on nothing else. So equal bytes serve every instruction
set of a library, and a table that is also a layer's weights, as a tied embedding is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import LARGE, narrowest
from samebits.codegen.constants.packing import Packing, gathered, padded
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Position
from samebits.codegen.loop_ir.loops import Builder
from samebits.content import row_slices
from samebits.ir import Array, DType, Node
from samebits.ir.sizes import surely_equal
from samebits.numerics.scalar import Expr

PANEL = 16  # rows: the lanes of the widest vector


def stored_type(weights: Array, isa: Isa) -> DType:
    """float16 is widened in advance if the vectors have no instruction for that."""
    dtype = narrowest(weights)
    widens = isa.lanes == 1 or isa.has("cast_f16_to_f32")
    return DType.FLOAT32 if dtype is DType.FLOAT16 and not widens else dtype


def matrix_of(node: Node | None) -> Array | None:
    """The `[outputs, depth]` weights, if the node is a large float product, and not of an image."""
    if node is None or not isinstance(node.op, tosa.Conv | tosa.MatMul):
        return None
    x, weights = node.inputs[0], node.inputs[1].literal
    if weights is None or weights.size < LARGE or not x.dtype.is_float or x.dtype.bits > 32:
        return None
    if isinstance(node.op, tosa.MatMul):
        return weights[0].T if len(weights) == 1 else None
    is_plain = node.op == tosa.Conv() and weights.shape[1:3] == (1, 1)
    return weights[:, 0, 0] if is_plain and surely_equal(x.shape[1], 1) else None


def in_panels(matrix: Array) -> Array:
    """Panel, column, and row within the panel. The last panel is filled with zeros."""
    bits = matrix.view(f"u{matrix.itemsize}")  # NumPy moves integers most quickly
    blocks = (padded(bits[part], -len(bits[part]) % PANEL) for part in row_slices(bits, PANEL))
    panels = (rows.reshape(-1, PANEL, matrix.shape[1]).swapaxes(1, 2) for rows in blocks)
    return gathered(panels, matrix)


@dataclass
class _StoredMatrix:
    """A matrix as a plain kernel reads it. `axes` are its own two, among those of `tensor`."""

    tensor: Array
    axes: tuple[int, int]
    isa: Isa
    has_panels: bool

    @cached_property
    def packing(self) -> Packing:
        dtype = stored_type(self.tensor, self.isa) if self.has_panels else narrowest(self.tensor)
        rows = Packing(self.tensor, dtype).then(self._matrix)
        return rows.then(in_panels) if self.has_panels else rows

    def _matrix(self, tensor: Array) -> Array:
        return np.moveaxis(tensor, self.axes, (0, 1)).reshape(tensor.shape[self.axes[0]], -1)

    def __call__(self, b: Builder, at: Position) -> Expr:
        width = PANEL if self.has_panels else 1
        (panel, row), column = divmod(at[self.axes[0]], width), at[self.axes[1]]
        index = (panel * self.tensor.shape[self.axes[1]] + column) * width + row
        return b.constant(self.packing).load(index).cast(DType.of(self.tensor.dtype))


def lay_out(groups: Sequence[Group], isa: Isa, has_panels: bool) -> None:
    """Fill the groups' `layouts`."""
    weights = [w for group in groups if (w := matrix_of(group.anchor)) is not None]
    for group, node in ((each, node) for each in groups for node in each.nodes):
        if matrix_of(node) is not None:
            x, axes = node.inputs[1], (2, 1) if isinstance(node.op, tosa.MatMul) else (0, 3)
            group.layouts[x] = _StoredMatrix(np.asarray(x.literal), axes, isa, has_panels)
        elif (table := _table_of(node)) is not None:
            is_tied = has_panels and any(_are_equal(table, other) for other in weights)
            group.layouts[node.inputs[0]] = _StoredMatrix(table[None], (1, 2), isa, is_tied)


def _table_of(node: Node) -> Array | None:
    table = node.inputs[0].literal if isinstance(node.op, tosa.Gather) else None
    if table is None or len(table) > 1 or table.size < LARGE:
        return None
    return table[0] if node.output.dtype.is_float and table.itemsize <= 4 else None


def _are_equal(a: Array, b: Array) -> bool:
    """Only the layout depends on this, so it need not tell 0 from -0."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    is_same_view = a.strides == b.strides and a.ctypes.data == b.ctypes.data
    return is_same_view or all(np.array_equal(a[part], b[part]) for part in row_slices(a))
