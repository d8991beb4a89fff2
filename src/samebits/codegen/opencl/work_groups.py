"""Sharing out work among the items of a work group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from samebits.codegen.loop_ir.index import Index, Position, unflatten
from samebits.codegen.loop_ir.loops import Buffer, Builder
from samebits.ir import DType, sizes
from samebits.numerics.scalar import Expr, maximum

SKEW = 4  # elements added to a row of group memory, so that a column lies in several banks


@dataclass(frozen=True)
class WorkGroup:
    """A work group as its `item` sees it. A group of one is plain code, which a CPU can run too."""

    builder: Builder
    size: int
    item: Index

    def memory(self, dtype: DType, size: int) -> Buffer:
        return (self.builder.group_memory if self.size > 1 else self.builder.local)(dtype, size)

    def barrier(self) -> None:
        """No condition or loop bound around it may depend on the item."""
        if self.size > 1:
            self.builder.barrier()

    @contextmanager
    def barrier_loop(self, stop: Expr, most: int, step: int) -> Iterator[Index]:
        """A loop that may hold barriers. It runs at least once, even if `stop` is 0.

        PoCL copies all the code after a barrier that may be skipped, and takes seconds over it.
        """
        bound = self.builder.named(maximum(stop, 1), 1, sizes.maximum(most, 1))
        with self.builder.loop(bound, unroll=False, step=step) as at:
            yield at

    @contextmanager
    def share(self, outer: Index | int, inner: int) -> Iterator[Position]:
        """Run the block once for each pair. Neighbouring items differ in the inner index."""
        b, tasks = self.builder, Index.of(outer) * inner
        if self.size == 1:
            with b.loop(outer, unroll=False) as first, b.loop(inner, unroll=False) as second:
                yield first, second
        elif isinstance(outer, int) and outer * inner % self.size == 0:
            with b.loop(outer * inner // self.size) as iteration:
                yield unflatten(iteration * self.size + self.item, (outer, inner))
        else:
            with b.loop(tasks, self.item, unroll=False, step=self.size) as task:
                yield divmod(task, inner)
