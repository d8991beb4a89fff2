"""A reduction's partial results, which lie side by side in the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable

from samebits.codegen.loop_ir.index import Index
from samebits.codegen.loop_ir.vector_ops import shuffle
from samebits.codegen.loop_ir.vectorize import Scalars, Vectors
from samebits.numerics.scalar import Expr
from samebits.tosa.reduction import PARTIALS, join_partials

Combine = Callable[[Expr, Expr], Expr]


class Partials:
    """The `PARTIALS` running results that `tosa.Reduce` defines."""

    def __init__(self, vectors: Vectors, identity: Expr, combine: Combine):
        b = self.builder = vectors.builder
        self.vectors, self.combine = vectors, combine
        self.lanes = b.local(identity.dtype, PARTIALS)
        with vectors.over(PARTIALS) as lane:
            b.store(self.lanes, lane, identity)

    def add(self, x: Expr, lane: Index) -> None:
        self.builder.store(self.lanes, lane, self.combine(self.lanes.load(lane), x))

    def result(self) -> Expr:
        """The tree of `join_partials`: first between registers, and then within one."""
        b, lanes = self.builder, self.lanes
        width = min(self.vectors.register_bytes // lanes.dtype.size, PARTIALS)
        if isinstance(self.vectors, Scalars) or width < 2:
            return b.let(join_partials([lanes.load(n) for n in range(PARTIALS)], self.combine))
        registers = [lanes.load(n, width) for n in range(0, PARTIALS, width)]
        total = b.let(join_partials(registers, self.combine))
        for half in (width >> n for n in range(1, width.bit_length())):
            upper = shuffle([n ^ half for n in range(width)], total)
            b.assign(total, self.combine(total, upper))
        b.store(first := b.local(lanes.dtype, width), 0, total)
        return b.let(first.load(0))
