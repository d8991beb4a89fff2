"""An embedding table that is also a packed product's weights is gathered from that one's panels.

Equal constants are stored once, so the model's largest tensor is then not held twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samebits import tosa
from samebits.codegen.constants.packing import Parts
from samebits.codegen.cpu.panels import Panels
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Position
from samebits.codegen.loop_ir.loops import Builder
from samebits.ir import Node, Value
from samebits.numerics.scalar import Expr


@dataclass
class _InPanels:
    """A product's weights and its scales, each as a table `[1, channels, columns]`."""

    product: Node
    panels: Panels

    @cached_property
    def packed(self) -> Parts:
        return self.panels.pack(self.product)

    def weight(self, b: Builder, at: Position) -> Expr:
        panel, channel = divmod(at[1], self.panels.width)
        block, byte = divmod(at[2], self.product.inputs[1].shape[2])
        start = self.panels.start(panel, block)
        return b.constant(self.packed).load(self.panels.place(start, channel, byte))

    def scale(self, b: Builder, at: Position) -> Expr:
        panel, channel = divmod(at[1], self.panels.width)
        scale = self.panels.scale(b.constant(self.packed), self.panels.start(panel, at[2]), channel)
        return scale.cast(self.product.inputs[2].dtype)


def lay_out_tied(groups: Sequence[Group]) -> None:
    """Add such tables to the groups' `layouts`."""
    nodes = [(group, node) for group in groups for node in group.nodes]
    gathers = [(group, node.inputs[0]) for group, node in nodes if isinstance(node.op, tosa.Gather)]
    tables = [(group, table) for group, table in gathers if table.literal is not None]
    for product in (node for _, node in nodes if isinstance(node.op, tosa.PackedMatMul)):
        weights, scales = product.inputs[1:3]
        tied = [(group, x) for group, x in tables if _has_rows_of(x, weights)]
        if tied and (panels := Panels.of(product)):
            stored = _InPanels(product, panels)
            for group, x in tied:
                group.layouts[x] = stored.weight
            for group, x in tables:
                if _has_rows_of(x, scales):
                    group.layouts[x] = stored.scale


def _has_rows_of(table: Value, x: Value) -> bool:
    if x.literal is None or table.dtype is not x.dtype or table.shape[:2] != (1, len(x.literal)):
        return False
    a, b = (np.asarray(y.literal).ravel().view(np.uint8) for y in (table, x))
    return np.array_equal(a, b)
