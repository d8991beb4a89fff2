"""The loop IR: statements over scalar expressions, and the builder that makes a kernel of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from samebits.codegen.constants.packing import Constant, data_of
from samebits.codegen.loop_ir.index import Computed, Counter, Index
from samebits.ir import Array, DType, Node, Value
from samebits.ir.sizes import ceil_div, minimum, surely_equal, surely_le, typical
from samebits.numerics.scalar import Expr, leaf, postorder

ALIGNMENT = 64  # of every buffer: one cache line, and the widest vector
PARALLEL_COST = 10_000  # cycles; a cheaper kernel ends before other threads could help


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel uses.

    A "tensor" holds a value of the graph, and a "constant" holds `data`. "scratch" is private to
    the thread, and "local" lives on its stack. The items of a work group share "group" memory.
    """

    kind: Literal["tensor", "constant", "scratch", "local", "group"]
    dtype: DType
    size: int
    value: Value | None = None
    data: Array | None = None
    constant: Constant | None = None  # what `data` was made from
    is_shared: bool = False  # a constant that several programs use, outside their own weights

    def load(self, index: Index | int, lanes: int = 1, dtype: DType | None = None) -> Expr:
        """`lanes` elements from `index` on. With `dtype`, the bytes there are read as that type."""
        return leaf(Load(self, Index.of(index), lanes), dtype or self.dtype, lanes)


@dataclass(frozen=True)
class Load:
    """A leaf that reads `count` elements. Any further lanes of the expression are zero."""

    buffer: Buffer
    index: Index
    count: int


@dataclass(frozen=True, eq=False)
class LocalVariable:
    """A leaf that names a variable. Every value that it takes must lie within `bounds`."""

    bounds: tuple[int, int] | None = None


@dataclass(frozen=True)
class Loop:
    """A `for` loop, whose `step` may depend on the counter.

    `start` and `stop` are None in the loop over the kernel's work items, whose range is an
    argument.
    """

    counter: Counter
    start: Index | None
    stop: Index | None
    body: list[Statement]
    unroll: bool | None = None  # None leaves it to the compiler
    step: Index | None = None


@dataclass(frozen=True)
class When:
    condition: Expr
    body: list[Statement]


@dataclass(frozen=True)
class Assign:
    variable: Expr
    value: Expr
    declares: bool


@dataclass(frozen=True)
class Store:
    """Writes the first `count` lanes of `value`, whose type need not be the buffer's."""

    buffer: Buffer
    index: Index
    value: Expr
    count: int


@dataclass(frozen=True)
class Prefetch:
    """A hint that an element will soon be read. It may lie outside the buffer."""

    buffer: Buffer
    index: Index
    is_near: bool  # so soon that it should go to the first-level cache


@dataclass(frozen=True)
class Barrier:
    """Every item of a work group must reach it. Each then sees what the others have stored."""


Statement = Loop | When | Assign | Store | Prefetch | Barrier


@dataclass(frozen=True)
class WorkGroups:
    """`count` groups of `size` items on a GPU. Each item runs the body, and knows both counters."""

    name: str
    count: int
    size: int
    group: Counter
    item: Counter
    body: list[Statement]


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Loop | When):
            yield from walk(statement.body)


def expressions(statements: Iterable[Statement]) -> list[Expr]:
    found = (s for s in walk(statements) if isinstance(s, When | Assign | Store))
    return [s.condition if isinstance(s, When) else s.value for s in found]


def indices(statements: Sequence[Statement]) -> list[Index]:
    """Every index that the statements load from, store to or compute with."""
    found = [statement.index for statement in walk(statements) if isinstance(statement, Store)]
    pending = expressions(statements)
    while pending:
        leaves = (expr.value for expr in postorder(pending) if expr.op == "leaf")
        new = [x.index if isinstance(x, Load) else x for x in leaves if isinstance(x, Load | Index)]
        pending = [atom.expr for index in new for atom in index.atoms if isinstance(atom, Computed)]
        found += new
    return found


@dataclass(eq=False)
class Kernel:
    """A loop over `work` independent items, any range of which one thread may run.

    `cost` estimates the cycles that all the items take together, at typical sizes. `sizes` are
    those that a launch passes after the operands, and printing finds them.

    The code may suit any weights and bias of its anchor. Then `refills` has, for each constant that
    holds those, a function that makes the same constant for another anchor.

    On a GPU, each of the `candidates` stores the same bytes as the body, and may run in its place.
    """

    body: list[Statement] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)
    work: int = 1
    end: Counter | None = None  # the end of the caller's range of items, if the body uses it
    cost: float = 0
    sizes: list[int] = field(default_factory=list)
    refills: dict[Buffer, Callable[[Node], Constant]] = field(default_factory=dict)
    candidates: list[WorkGroups] = field(default_factory=list)
    is_last_resort: bool = False  # the body suits a CPU, so a GPU prefers any of the candidates

    @property
    def is_parallel(self) -> bool:
        return typical(self.work) > 1 and self.cost >= PARALLEL_COST

    @property
    def operands(self) -> list[Buffer]:
        """The buffers whose addresses a launch passes to the kernel, in order."""
        return [buffer for buffer in self.buffers if buffer.kind in ("tensor", "constant")]

    @property
    def scratch(self) -> dict[Buffer, tuple[int, int]]:
        """Where each scratch buffer starts and stops in the thread's scratch memory."""
        spans, start = {}, 0
        for buffer in self.buffers:
            if buffer.kind == "scratch":
                spans[buffer] = start, start + aligned(buffer.size * buffer.dtype.size)
                start = spans[buffer][1]
        return spans


class RowBlock(NamedTuple):
    """`size` consecutive rows of one image, from row `first` on."""

    image: Index
    first: Index
    size: Index


class Builder:
    """Appends statements to a kernel. Blocks are `with` statements."""

    def __init__(self) -> None:
        self.kernel = Kernel()
        self._block = self.kernel.body
        self._known: dict[Value | int, Buffer] = {}

    @contextmanager
    def aside(self) -> Iterator[list[Statement]]:
        """Collect the block's statements in a list, and leave them out of the kernel."""
        outer, self._block = self._block, []
        yield self._block
        self._block = outer

    def extend(self, statements: Iterable[Statement]) -> None:
        self._block += statements

    def _add(self, buffer: Buffer) -> Buffer:
        self.kernel.buffers.append(buffer)
        return buffer

    def tensor(self, value: Value) -> Buffer:
        if value.data is not None:
            return self.constant(value.data)
        if value not in self._known:
            buffer = Buffer("tensor", value.dtype.storage, value.type.size, value)
            self._known[value] = self._add(buffer)
        return self._known[value]

    def constant(self, constant: Constant, dtype: DType | None = None) -> Buffer:
        """Constants are padded, so a whole vector may be loaded from any element, even the last.

        With `dtype`, its bytes are elements of that type.
        """
        if id(constant) not in self._known:
            data = data_of(constant)
            data = data.reshape(-1).view(dtype.numpy) if dtype else data
            buffer = Buffer("constant", DType.of(data.dtype), data.size, None, data, constant)
            self._known[id(constant)] = self._add(buffer)
        return self._known[id(constant)]

    def scratch(self, dtype: DType, size: int) -> Buffer:
        """Padded, so that a whole vector may be loaded from its last element."""
        return self._add(Buffer("scratch", dtype.storage, size + ALIGNMENT // dtype.size))

    def local(self, dtype: DType, size: int) -> Buffer:
        return self._add(Buffer("local", dtype.storage, size))

    def group_memory(self, dtype: DType, size: int) -> Buffer:
        return self._add(Buffer("group", dtype.storage, size))

    @contextmanager
    def _inside(self, statement: Loop | When) -> Iterator[None]:
        with self.aside() as body:
            yield
        statement.body.extend(body)
        self._block.append(statement)

    @contextmanager
    def work(self, items: int) -> Iterator[Index]:
        """The kernel's one loop over its range of items."""
        self.kernel.work, counter = items, Counter(0, items - 1)
        with self._inside(Loop(counter, None, None, [])):
            yield Index.of(counter)

    @contextmanager
    def work_groups(self, name: str, count: int, size: int) -> Iterator[tuple[Index, Index]]:
        """Add a candidate to the kernel. Yields the number of the group, and of the item in it."""
        counters = Counter(0, count - 1), Counter(0, size - 1)
        with self.aside() as body:
            yield Index.of(counters[0]), Index.of(counters[1])
        self.kernel.candidates.append(WorkGroups(name, count, size, *counters, body))

    @contextmanager
    def work_in_row_blocks(self, images: int, rows: int, most: int) -> Iterator[RowBlock]:
        """Like `work`, where an item is a row of an image, and an iteration takes up to `most`."""
        items = self.kernel.work = images * rows
        counter, self.kernel.end = Counter(0, items - 1), Counter(1, items)
        image, first = divmod(Index.of(counter), rows)
        in_range = Index.of(self.kernel.end) - Index.of(counter)
        beyond = (in_range - (rows - first)).at_least(0) if not surely_equal(images, 1) else 0
        count = (in_range - beyond).at_least(1).at_most(minimum(most, rows))
        with self._inside(Loop(counter, None, None, [], False, count)):
            yield RowBlock(image, first, count)

    @contextmanager
    def loop(
        self, stop: Index | int, start: Index | int = 0, unroll: bool | None = None, step: int = 1
    ) -> Iterator[Index]:
        start, stop = Index.of(start), Index.of(stop)
        if stop - start == Index.of(1):
            yield start
        elif surely_le(stop.high, start.low):
            with self.aside():
                yield start
        else:
            counter = Counter(start.low, stop.high - 1)
            with self._inside(
                Loop(counter, start, stop, [], unroll, Index.of(step) if step > 1 else None)
            ):
                yield Index.of(counter)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._inside(When(condition, [])):
            yield

    def let(self, value: Expr, bounds: tuple[int, int] | None = None) -> Expr:
        """A new variable that starts as `value`."""
        variable = leaf(LocalVariable(bounds), value.dtype, value.lanes)
        self._block.append(Assign(variable, value, declares=True))
        return variable

    def named(self, value: Expr, low: int, high: int) -> Index:
        """An int32 as an index, which the caller knows to lie from `low` to `high` here."""
        return Index.of(Computed(self.let(value), low, high))

    def assign(self, variable: Expr, value: Expr) -> None:
        self._block.append(Assign(variable, variable.like(value), declares=False))

    def barrier(self) -> None:
        self._block.append(Barrier())

    def prefetch(self, buffer: Buffer, index: Index, is_near: bool = False) -> None:
        self._block.append(Prefetch(buffer, index, is_near))

    def store(
        self, buffer: Buffer, index: Index | int, value: Expr, count: int | None = None
    ) -> None:
        self.kernel.written.add(buffer)
        self._block.append(Store(buffer, Index.of(index), value, count or value.lanes))
