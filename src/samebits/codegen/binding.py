"""The table from which the runtime computes a program's sizes for one call.

`runtime/binding.h` is the same thing in C. Row `i` of the table computes *slot* `i`, from earlier
slots. The guards come first, then whatever depends on the sizes: the counts of work items, the
kernels' own sizes, and the offsets in the arena.
"""

from __future__ import annotations

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from samebits import tosa
from samebits.codegen.loop_ir.loops import PARALLEL_COST, aligned
from samebits.codegen.memory import ARENA, MemoryBlock
from samebits.codegen.program import Instruction, Launch, Program
from samebits.errors import support
from samebits.ir.polynomials import Polynomial
from samebits.ir.sizes import at_least, may_be_zero, polynomial_of
from samebits.ir.symbols import OPERATIONS, Symbols

Row = tuple[str, int, int]


class SizeTable:
    """Equal rows are stored once, so layers of the same shape add none."""

    def __init__(self, symbols: Symbols):
        self._symbols = symbols
        self.rows: dict[Row, int] = {}
        self._slots: dict[Polynomial, int] = {}
        self._hints: list[int] = []  # of the slots, none of which may overflow in the first call

    def _row(self, op: str, a: int, b: int = 0) -> int:
        if (op, a, b) not in self.rows:
            self._hints.append(value := self._hint_of(op, a, b))
            support(abs(value) < 2**63, "arithmetic on sizes beyond 63 bits")
        return self.rows.setdefault((op, a, b), len(self.rows))

    def _hint_of(self, op: str, a: int, b: int) -> int:
        if op in ("constant", "symbol"):
            return self._symbols.hints[a] if op == "symbol" else a
        return self._hints[a] if op == "guard" else OPERATIONS[op](self._hints[a], self._hints[b])

    def guard(self, p: Polynomial) -> int:
        return self._row("guard", self.slot(p))

    def slot(self, size: Polynomial | int) -> int:
        p = size if isinstance(size, Polynomial) else polynomial_of(size)
        if p not in self._slots:
            terms = (
                self.join("mul", [*map(self._factor, monomial), *self._scale(n, bool(monomial))])
                for monomial, n in p.ordered
            )
            self._slots[p] = self.join("add", terms)
        return self._slots[p]

    def _scale(self, n: int, is_optional: bool) -> list[int]:
        return [] if n == 1 and is_optional else [self._row("constant", n)]

    def _factor(self, number: int) -> int:
        factors = self._symbols.factors
        if (op := factors[number].op) is not None:
            return self._row(op, *map(self.slot, factors[number].operands))
        return self._row("symbol", sum(factor.op is None for factor in factors[:number]))

    def join(self, op: str, slots: Iterable[int]) -> int:
        """One slot that combines these by `op`, or that holds 0 if there are none."""
        ordered = list(slots) or [self._row("constant", 0)]
        return functools.reduce(functools.partial(self._row, op), ordered)


class Binding:
    """What varies in a program, as slots. Ask `table` for any other sizes before printing it."""

    def __init__(self, program: Program, symbols: Symbols, alignment: int):
        self.program, self.symbols, self.alignment = program, symbols, alignment
        self.table = table = SizeTable(symbols)
        self.guards: dict[int, str] = {}  # what each guard's slot assumes
        self.guard_count = len(symbols.guards)
        for guard in symbols.guards:
            self.guards[table.guard(guard)] = symbols.guard_text(guard)
        self.zero = table.slot(0)
        self._offsets, self.arena = self._plan_arena()
        launches = program.launches
        ends = {table.slot(stop): 0 for x in launches for _, stop in x.kernel.scratch.values()}
        self.scratch = table.join("max", ends)
        self.refs = [slot for x in program.instructions for slot in self._ref_slots(x)]
        self.launches = [self._launch_slots(x) for x in program.instructions]
        self.shared_cost = table.slot(sum(x.cost for x in launches if x.kernel.is_parallel))

    def _plan_arena(self) -> tuple[dict[MemoryBlock, int], int]:
        """Blocks keep the order that was planned for typical sizes. Each rests on those below."""
        used = [x for x in self.program.arena if x.first >= 0 and x.region == ARENA]
        edges, tops = [0], [self.zero]  # the skyline: its top from each of these instructions on
        offsets, ends = {}, {}
        for block in sorted(used, key=lambda block: block.offset):
            low, high = bisect_right(edges, block.first) - 1, bisect_right(edges, block.last)
            offsets[block] = self.table.join("max", sorted(set(tops[low:high])))
            size = self.table.slot(aligned(block.size, self.alignment))
            end = self.table.join("add", [offsets[block], size])
            low, high = bisect_left(edges, block.first), bisect_right(edges, block.last + 1)
            edges[low:high], tops[low:high] = (block.first, block.last + 1), (end, tops[high - 1])
            ends[end] = 0
        return offsets, self.table.join("max", ends)

    def _ref_slots(self, instruction: Instruction) -> Sequence[int]:
        sizes = instruction.kernel.sizes if isinstance(instruction, Launch) else []
        offsets = (self._offsets.get(block, self.zero) for block in instruction.operands)
        return [*offsets, *map(self.table.slot, sizes)]

    def _launch_slots(self, instruction: Instruction) -> tuple[int, int]:
        """The count of work items, and whether threads should share them."""
        if not isinstance(instruction, Launch):
            return self.zero, self.zero
        work, root = instruction.kernel.work, instruction.group.root
        if may_be_zero(size := root.outputs[0].type.size) and not isinstance(root.op, tosa.Check):
            work *= at_least(size, 1)
        is_shared = at_least(work, 2) * at_least(instruction.cost, PARALLEL_COST)
        return self.table.slot(work), self.table.slot(is_shared)

    def tables(self) -> Iterator[tuple[str, str, list[str]]]:
        """The type, the name and the rows of each C table."""
        rows = (f"{{SB_SIZE_{op.upper()}, {a}, {b}}}," for op, a, b in self.table.rows)
        yield "sb_size_row", "size_rows", list(rows)
        yield "uint32_t", "ref_slots", [f"{slot}," for slot in (*self.refs, 0)]
        pairs = *self.launches, (0, 0)
        yield "sb_launch_slots", "launch_slots", [f"{{{a}, {b}}}," for a, b in pairs]
