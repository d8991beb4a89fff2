"""Turning scalar statements into vector ones.

A schedule writes what one lane does, inside `with vectors.over(count) as lane`. Each lane then does
exactly that, so vectorising can never change a bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from samebits.codegen.loop_ir.index import Computed, Counter, Derived, Index
from samebits.codegen.loop_ir.lane_indices import LaneIndices, plane_of
from samebits.codegen.loop_ir.loops import (
    Assign,
    Buffer,
    Builder,
    Load,
    LocalVariable,
    Loop,
    Prefetch,
    Statement,
    Store,
    When,
    expressions,
    walk,
)
from samebits.codegen.loop_ir.printer import short_name
from samebits.codegen.loop_ir.ranges import Ranges
from samebits.codegen.loop_ir.vector_ops import call, shuffle
from samebits.ir import DType
from samebits.numerics.functions import as_ldexp
from samebits.numerics.scalar import Expr, clamp, const, leaf, postorder

_MAX_WINDOWS = 4  # loads shuffled into one vector; beyond this, scalar loads are faster
_LONG_CHAIN = 6  # multiply-adds; several registers take turns along a polynomial of so many
_LIGHT_BODY = 12  # operations; a shorter body that needs scalar loads stays scalar


class _NoVectorFormError(Exception):
    pass


def _lanes_of(vector: Expr, start: int, count: int) -> Expr:
    """The smallest vector that begins with these lanes."""
    lanes = max(1 << (count - 1).bit_length(), 2)
    picks = [min(start + at, vector.lanes - 1) for at in range(lanes)]
    if lanes == vector.lanes and not start:
        return vector
    return shuffle(picks, vector)


class Vectors:
    """Vectorises for registers of `register_bytes`, using the target header's `intrinsics`."""

    def __init__(self, builder: Builder, register_bytes: int, intrinsics: Collection[str] = ()):
        self.builder, self.register_bytes, self.intrinsics = builder, register_bytes, intrinsics
        self.lanes = register_bytes // 4  # of 32 bits

    @contextmanager
    def over(self, count: int) -> Iterator[Index]:
        """Run the block for `count` independent lanes, in as many registers as that takes."""
        lane = Counter(0, max(count - 1, 1))
        with self.builder.aside() as body:
            yield Index.of(lane)
        try:
            self.builder.extend(_Vectorizer(self, lane, count, body).block(body))
        except _NoVectorFormError:
            self.builder.extend([Loop(lane, Index.of(0), Index.of(count), body)])


class Scalars(Vectors):
    """The same interface for a processor without vectors."""

    @contextmanager
    def over(self, count: int) -> Iterator[Index]:
        with self.builder.loop(count) as lane:
            yield lane


class _Vectorizer:
    """Rewrites one block. Its `count` lanes are cut into `pieces`, which each fill a register."""

    def __init__(self, target: Vectors, lane: Counter, count: int, body: list[Statement]):
        self.target, self.lane, self.count, self.ranges = target, lane, count, Ranges()
        self.varying: set[object] = set()  # variables and local buffers that differ between lanes
        self._varies: dict[Expr, bool] = {}
        self.indices = LaneIndices(lane)
        while self._find_varying(body):
            self._varies.clear()
        for expr in expressions(body):
            self.varies(expr)
        wide = [expr for expr, found in self._varies.items() if found]  # those in indices too
        self.light = len(wide) < _LIGHT_BODY and not any(expr.op == "call" for expr in wide)
        self.bare = len(wide) < _LIGHT_BODY // 2  # too short to pay for taking indices from lanes
        widest = max((4 if e.dtype is DType.BOOL else e.dtype.size for e in wide), default=1)
        self.width = max(target.register_bytes // widest, 2)
        if widest < 4:  # narrow data may not fill a register, and half of one loads as cheaply
            self.width = min(self.width, max(1 << (count - 1).bit_length(), 4))
        self.pieces = [range(at, min(at + self.width, count)) for at in range(0, count, self.width)]
        self._wide: dict[tuple[Expr, range], Expr] = {}
        self._private: dict[tuple[Buffer, range], Buffer] = {}

    def _find_varying(self, body: list[Statement]) -> bool:
        before = len(self.varying)
        for statement in walk(body):
            if isinstance(statement, Assign) and self.varies(statement.value):
                self.varying.add(statement.variable.value)
            elif isinstance(statement, Store) and not self.index_varies(statement.index):
                self.varying.add(statement.buffer)
        return len(self.varying) > before

    def index_varies(self, index: Index) -> bool:
        return self.is_scattered(index) or self.lane in index.atoms

    def is_scattered(self, index: Index) -> bool:
        """Whether it depends on data that differs between lanes."""
        # It asks about every atom. Their order is arbitrary, and `light` counts what was asked.
        return True in [self.varies(x.expr) for x in index.atoms if isinstance(x, Computed)]

    def in_arithmetic(self, index: Index) -> Expr:
        """A scattered index as an expression of that data."""
        scattered = [term for term in index.terms if self.is_scattered(Index((term,)))]
        total = (index - Index(tuple(scattered))).expr
        for atom, n in scattered:
            if isinstance(atom, Derived):
                x, amount = self.in_arithmetic(atom.operand), Index.of(atom.amount).expr
                term = x - x / amount * amount if atom.op == "mod" else x.apply(atom.op, amount)
            else:
                term = cast(Computed, atom).expr
            total += term * Index.of(n).expr
        return total

    def varies(self, root: Expr) -> bool:
        for expr in postorder([root], self._varies) if root not in self._varies else ():
            match expr.value:
                case Index() as index:
                    found = self.index_varies(index)
                case Load(buffer, index):
                    found = self.index_varies(index) or buffer in self.varying
                case LocalVariable() as variable:
                    found = variable in self.varying
                case _ if expr.op == "call" and expr.lanes == 1:  # it has only a vector form
                    found = True
                case _:
                    found = any(self._varies[arg] for arg in expr.args)
            self._varies[expr] = found
        return self._varies[root]

    # Statements

    def block(self, statements: Sequence[Statement]) -> list[Statement]:
        return [new for statement in statements for new in self.interleaved(statement)]

    def interleaved(self, statement: Statement) -> Iterator[Statement]:
        """Vectorise a statement. Along a polynomial, the pieces alternate at each multiply-add.

        Otherwise one piece's chain of dependent instructions would fill the processor's scheduler.
        """
        parts = postorder([statement.value]) if isinstance(statement, Assign | Store) else []
        steps = [x for x in parts if x.op == "fma" and self.varies(x)]
        if len(steps) < _LONG_CHAIN or len(self.pieces) == 1:
            yield from self.statement(statement)
            return
        for step, piece in itertools.product(steps, self.pieces):
            variable = leaf(LocalVariable(), step.dtype, self.width)
            yield Assign(variable, self.widen(step, piece), declares=True)
            self._wide[step, piece] = variable
        yield from self.statement(statement)
        self._wide = {key: x for key, x in self._wide.items() if not key[0].args}  # out of scope

    def statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Loop(_, start, stop, body):
                if any(bound and self.index_varies(bound) for bound in (start, stop)):
                    raise _NoVectorFormError
                yield replace(statement, body=self.block(body))
            case When(condition, body):
                if self.varies(condition):
                    raise _NoVectorFormError
                yield When(condition, self.block(body))
            case Assign(variable, value, declares) if variable.value in self.varying:
                for piece in self.pieces:
                    yield Assign(self.widen(variable, piece), self.widen(value, piece), declares)
            case Assign() | Prefetch():
                yield statement
            case Store():
                yield from self.store(statement)

    def private(self, buffer: Buffer, piece: range) -> Buffer:
        """A local buffer that each lane has to itself, with the lanes side by side."""
        if buffer.kind != "local":
            raise _NoVectorFormError
        if (buffer, piece) not in self._private:
            copy = self.target.builder.local(buffer.dtype, buffer.size * self.width)
            self.target.builder.kernel.written.add(copy)
            self._private[buffer, piece] = copy
        return self._private[buffer, piece]

    def store(self, store: Store) -> Iterator[Statement]:
        buffer, index, value = store.buffer, store.index, store.value
        value = value.cast(DType.UINT8) if value.dtype is DType.BOOL else value
        if self.is_scattered(index) or (buffer in self.varying and self.index_varies(index)):
            raise _NoVectorFormError
        if buffer in self.varying:
            for piece in self.pieces:
                wide = self.widen(value, piece)
                yield Store(self.private(buffer, piece), index * self.width, wide, self.width)
            return
        offsets = self.indices.offsets(index, range(self.count))
        if offsets is None:
            raise _NoVectorFormError
        breaks = [at for at in range(1, self.count) if offsets[at] != offsets[at - 1] + 1]
        if len(breaks) > _MAX_WINDOWS * len(self.pieces):
            raise _NoVectorFormError
        pieces = list(self.pieces)
        while pieces:
            taken = min(len(pieces), 4)
            if (stored := self.narrowed(value, pieces[:taken])) is None:
                taken, stored = 1, self.widen(value, pieces[0])
            first, stop = pieces[0].start, pieces[taken - 1].stop
            edges = [first, *(at for at in breaks if first < at < stop), stop]
            if len(edges) > 2:
                whole, stored = stored, leaf(LocalVariable(), stored.dtype, stored.lanes)
                yield Assign(stored, whole, declares=True)
            for low, high in itertools.pairwise(edges):
                lanes = _lanes_of(stored, low - first, high - low)
                yield Store(buffer, self.indices.at(index, low), lanes, high - low)
            del pieces[:taken]

    def narrowed(self, value: Expr, pieces: list[range]) -> Expr | None:
        """An int8 result of 32-bit lanes, with several registers narrowed into one."""
        if value.dtype is not DType.INT8 or self.width != self.target.lanes:
            return None
        lanes = self.width << (len(pieces) - 1).bit_length()
        if value.op == "lookup" and f"sb_table_i8x{lanes}" in self.target.intrinsics:
            return self.looked_up(value, pieces, lanes)
        if value.op != "cast" or value.args[0].dtype is not DType.INT32:
            return None
        has_pack = f"sb_pack_i8x{lanes}" in self.target.intrinsics
        fits = has_pack and self.ranges[value.args[0]].fits(DType.INT8)
        return self.packed(value.args[0], pieces, lanes) if fits else None

    def looked_up(self, lookup: Expr, pieces: list[range], lanes: int) -> Expr | None:
        """The intrinsic for a table of 256 bytes takes each position 128 lower, as an int8."""
        (position,) = lookup.args
        if lookup.value.size != 256 or not self.ranges[position].fits(DType.UINT8):
            return None
        is_raised = position.op == "add" and self.ranges[position.args[1]][:2] == (128, 128)
        signed = position.args[0] if is_raised else position - 128
        if (operand := self.narrowed(signed.cast(DType.INT8), pieces)) is None:
            return None
        return Expr("call", DType.INT8, (operand,), (f"sb_table_i8x{lanes}", lookup.value), lanes)

    def packed(self, x: Expr, pieces: list[range], lanes: int) -> Expr:
        """An int32 that fits int8, by a saturating intrinsic.

        So the clamps can follow it, on fewer registers. x86 can also add a zero point on the way.
        """
        bounds, offset = self.ranges[x], 0
        can_add = f"sb_offset_pack_i8x{lanes}" in self.target.intrinsics
        while x.op in ("min", "max", "add") and x.args[1].op == "constant":
            if x.op == "add":
                term, may_wrap = int(x.args[1].value), self.ranges[x].magnitude >= 2**30
                if offset or may_wrap or abs(term) > 255 or not can_add:
                    break
                offset = term
            x = x.args[0]
        parts = [self.widen(x, piece) for piece in pieces]
        parts += parts[-1:] * (lanes // self.width - len(parts))
        name = "offset_pack" if offset else "pack"
        parts += [const(offset, DType.INT16)] if offset else []
        reach = self.ranges[x]
        low = bounds.low if bounds.low > max(reach.low + offset, DType.INT8.min) else None
        high = bounds.high if bounds.high < min(reach.high + offset, DType.INT8.max) else None
        return clamp(call(f"{name}_i8x{lanes}", DType.INT8, *parts, lanes=lanes), low, high)

    # Expressions

    def widen(self, expr: Expr, piece: range) -> Expr:
        if (expr, piece) not in self._wide:
            for part in postorder([expr]):
                if (part, piece) not in self._wide and (part is expr or self.varies(part)):
                    self._wide[part, piece] = self._widened(part, piece)
        return self._wide[expr, piece]

    def _widened(self, expr: Expr, piece: range) -> Expr:
        if not self.varies(expr):
            return expr if expr.lanes > 1 else self.vector_of([expr])
        match expr.value:
            case LocalVariable(bounds):
                return leaf(LocalVariable(bounds), expr.dtype, self.width)
            case Index() as index if self.is_scattered(index):
                return self.widen(self.in_arithmetic(index), piece)
            case Index() as index:
                steps = self.indices.offsets(index, piece)
                if steps is None or any(map(plane_of, steps)):
                    return self.vector_of([self.indices.at(index, lane).expr for lane in piece])
                first = self.vector_of([self.indices.at(index, 0).expr])
                return first + self.vector_of([const(n, DType.INT32) for n in steps])
            case Load() as load if expr.dtype is DType.BOOL:
                return ~self.load(load, DType.UINT8, piece).eq(0)
            case Load() as load:
                return self.load(load, expr.dtype, piece)
        args, value = list(expr.args), expr.value
        if expr.op == "lookup" and expr.dtype is DType.BOOL:
            raise _NoVectorFormError
        nearest = f"sb_nearest_{short_name(expr.dtype, self.width)}"
        if expr.op == "cast" and args[0].op == "rint" and args[0].dtype is DType.FLOAT32:
            if nearest in self.target.intrinsics:
                operand = self.widen(args[0].args[0], piece)
                return Expr("call", expr.dtype, (operand,), nearest, self.width)
        ldexp = f"sb_ldexp_{short_name(expr.dtype, self.width)}"
        if ldexp in self.target.intrinsics and (operands := as_ldexp(expr)):
            wide = tuple(self.widen(x, piece) for x in operands)
            return Expr("call", expr.dtype, wide, ldexp, self.width)
        if expr.op == "call":
            value = f"{value}_{short_name(expr.dtype, self.width)}"
        one_condition = expr.op == "select" and not self.varies(args[0])
        args[one_condition:] = (self.widen(arg, piece) for arg in args[one_condition:])
        may_fault = expr.op == "lookup" or (expr.op == "div" and expr.dtype.is_integer)
        if may_fault:
            args[-1] = self.without_spare_lanes(args[-1], piece)
        return Expr(expr.op, expr.dtype, tuple(args), value, self.width)

    def without_spare_lanes(self, x: Expr, piece: range) -> Expr:
        """The unused lanes could hold anything, so they repeat the last."""
        if len(piece) == self.width:
            return x
        picks = [min(at, len(piece) - 1) for at in range(self.width)]
        return shuffle(picks, x)

    def vector_of(self, scalars: Sequence[Expr]) -> Expr:
        """One scalar fills every lane. Otherwise, missing lanes repeat the last."""
        first = scalars[0]
        if len(scalars) == 1 and first.op == "constant":
            return const(first.value, first.dtype, self.width)
        if first.dtype is DType.BOOL:
            return ~self.vector_of([scalar.cast(DType.INT32) for scalar in scalars]).eq(0)
        if len(scalars) > 1:
            scalars = [*scalars, *[scalars[-1]] * (self.width - len(scalars))]
        return Expr("vector", first.dtype, tuple(scalars), lanes=self.width)

    def blend(self, scalars: Sequence[Expr], choices: Sequence[int]) -> Expr:
        """Each lane has its choice of one or two scalars, whose loads also broadcast them."""
        vectors, width = tuple(self.vector_of([x]) for x in scalars), self.width
        dtype, choices = scalars[0].dtype, [*choices, *[0] * (width - len(choices))]
        if len(vectors) == 1:
            return vectors[0]
        if (name := f"sb_blend_{short_name(dtype, width)}") in self.target.intrinsics:
            mask = const(sum(bit << at for at, bit in enumerate(choices)), DType.INT32, width)
            return Expr("call", dtype, (*vectors, mask), name, width)
        picks = [at + width * choice for at, choice in enumerate(choices)]
        return shuffle(picks, *vectors)

    # Loads

    def load(self, load: Load, dtype: DType, piece: range) -> Expr:
        """The cheapest of one load, two broadcasts, a few loads shuffled, and one for each lane."""
        buffer, width, indices = load.buffer, self.width, self.indices
        if self.is_scattered(load.index):
            return self.gathered(load, dtype, piece)
        if buffer in self.varying:
            return self.private(buffer, piece).load(load.index * width, width, dtype)
        base, wanted = indices.at(load.index, 0), indices.offsets(load.index, piece)
        stride = dtype.size // buffer.dtype.size
        if wanted and wanted == list(range(wanted[0], wanted[0] + len(piece) * stride, stride)):
            start = base + indices.distance(wanted[0])
            return self.window(Load(buffer, start, len(piece)), dtype, piece)
        everything = indices.offsets(load.index, range(self.count)) if stride else None
        if wanted and len(ends := sorted(set(wanted))) <= 2:
            is_far = ends[-1] - ends[0] >= width * stride // 2
            if is_far or (self.count > width and len(set(everything or ())) == 2):
                scalars = [buffer.load(base + indices.distance(end), 1, dtype) for end in ends]
                return self.blend(scalars, [ends.index(offset) for offset in wanted])
        if everything and (found := self.from_windows(load, dtype, piece, everything)) is not None:
            return found
        if self.light and len(piece) > 1:
            raise _NoVectorFormError
        return self.vector_of([buffer.load(indices.at(load.index, n), 1, dtype) for n in piece])

    def gathered(self, load: Load, dtype: DType, piece: range) -> Expr:
        buffer, index = load.buffer, load.index
        if self.bare or buffer in self.varying or dtype is not buffer.dtype:
            raise _NoVectorFormError
        moving = Index(tuple(term for term in index.terms if self.index_varies(Index((term,)))))
        offsets = self.without_spare_lanes(self.widen(moving.expr, piece), piece)
        return Expr("gather", dtype, (offsets,), Load(buffer, index - moving, 1), self.width)

    def window(self, needed: Load, dtype: DType, piece: range) -> Expr:
        """A vector that starts with the `needed` elements. It reads more where that is cheaper."""
        count, width = needed.count, self.width
        if needed.buffer.kind in ("tensor", "local"):  # constants and scratch are padded
            loaded = count
        elif dtype.size == 1 and count < len(piece):
            # LLVM 22 may never end if it must cut a load of 64 bytes down to those that repeat.
            loaded = 1 << (count - 1).bit_length()
        else:  # half a load splits fewer cache lines
            loaded = width >> (dtype.size == 4 and count <= width // 2 < len(piece))
        return leaf(replace(needed, count=loaded), dtype, width)

    def from_windows(
        self, load: Load, dtype: DType, piece: range, offsets: list[int]
    ) -> Expr | None:
        """Cover the `offsets` of all the pieces with whole vectors, and shuffle this piece's lanes.

        The pieces then share those loads. None if this piece would need too many of them.
        """
        width, stride = self.width, dtype.size // load.buffer.dtype.size
        if stride > 1:  # count in lanes, and not in the buffer's elements
            if any(offset % stride or plane_of(offset) for offset in offsets):
                return None
            offsets = [offset // stride for offset in offsets]
        starts: list[int] = []
        for offset in sorted(offsets):
            if not starts or offset >= starts[-1] + width:
                starts.append(offset)
        wanted = offsets[piece.start : piece.stop]
        homes = [max(start for start in starts if start <= offset) for offset in wanted]
        if len(set(homes)) > min(_MAX_WINDOWS, len(piece) - 1):
            return None
        result = None
        for home in dict.fromkeys(homes):
            stop = max(offset for offset in offsets if offset < home + width) + 1
            lowest = min(offset for offset in offsets if plane_of(offset) == plane_of(home))
            start = max(stop - width, lowest)
            first = self.indices.at(load.index, 0) + self.indices.distance(start) * stride
            vector = self.window(Load(load.buffer, first, stop - start), dtype, piece)
            picks = [width + wanted[n] - start if h == home else n for n, h in enumerate(homes)]
            picks += range(len(picks), width)
            result = shuffle(picks, vector if result is None else result, vector)
        return result
