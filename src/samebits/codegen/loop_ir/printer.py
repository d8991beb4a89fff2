"""Kernels as C. Only this module makes their text: names, brackets, casts and literals.

Vectors use the extension that gcc and clang share. A vector of bool is a mask in int32 lanes.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter as Tally
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from samebits.codegen.loop_ir.index import Atom, Computed, Counter, Derived, Index
from samebits.codegen.loop_ir.loops import (
    ALIGNMENT,
    Assign,
    Buffer,
    Kernel,
    Load,
    Loop,
    Prefetch,
    Statement,
    Store,
    When,
    walk,
)
from samebits.codegen.loop_ir.ranges import Ranges
from samebits.ir import Array, DType
from samebits.ir.sizes import Symbolic, structure, varies
from samebits.numerics.scalar import Expr, is_flushed, postorder

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "eq": "==", "lt": "<", "le": "<="}
_MAY_OVERFLOW = ("add", "sub", "mul", "shl")
_MAX_INLINE = 72  # characters; a longer subexpression gets a name
_LONG_BODY = 8  # statements; a shorter loop compiles quickly without opaque bases


def comment(text: str) -> str:
    """A one-line comment that no `text` can end, continue or turn into a trigraph."""
    safe = "".join(
        c if c.isascii() and (c.isalnum() or c in " _.,:;+-=()[]#") else "_" for c in text
    )
    return f"/* {safe[:200]} */"


@functools.cache
def short_name(dtype: DType, lanes: int = 1) -> str:
    """`f32`, or `i8x16` for a vector."""
    return f"{dtype.numpy.kind}{8 * dtype.size}" + (f"x{lanes}" if lanes > 1 else "")


@functools.cache
def integer_like(dtype: DType, signed: bool) -> DType:
    return DType(f"{'int' if signed else 'uint'}{8 * dtype.size}")


def lane_type(dtype: DType) -> DType:
    return DType.INT32 if dtype is DType.BOOL else dtype


def _is_movable(atom: Atom, moving: Collection[Counter] = ()) -> bool:
    """Whether it never divides by zero, and keeps its value in a block whose `moving` change."""
    if not isinstance(atom, Derived):
        return isinstance(atom, Counter) and atom not in moving
    is_total = atom.op in ("min", "max") or not varies(atom.amount)
    return is_total and all(_is_movable(part, moving) for part, _ in atom.operand.terms)


def _is_long_innermost(loop: Loop) -> bool:
    """Whether the loop has a long body, and no loops inside but short ones that may be unrolled."""
    inner = (x for x in walk(loop.body) if isinstance(x, Loop))
    is_innermost = loop.unroll is False and all(x.unroll is None for x in inner)
    return is_innermost and len(list(walk(loop.body))) >= _LONG_BODY


def _may_be_signalling(x: Expr) -> bool:
    """Arithmetic gives only quiet NaNs, unless it is optimised away, as `x * 1` may be."""
    if x.op in ("add", "sub", "mul", "div", "fma") and all(y.op != "constant" for y in x.args):
        return False
    return x.dtype.is_float and x.op != "constant"


class CPrinter:
    """Prints one kernel. Equal kernels print equally, whatever tensors they are given.

    `intrinsics` are the functions in the target's header, such as `sb_fma_f32x8`. A vector
    operation is done lane by lane if the header has only its scalar form, or C has no operator for
    it.
    """

    def __init__(self, kernel: Kernel, intrinsics: Collection[str] = ()):
        self.kernel, self.intrinsics, self.ranges = kernel, intrinsics, Ranges()
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[object, str] = {kernel.end: "end"}
        self.numbers = itertools.count()
        self.in_scope: dict[Derived, str] = {}  # the parts of indices that have variables
        self.tables: dict[int, Buffer] = {}
        self.moving: set[Counter] = set()  # the counters of a loop whose addresses have `bases`
        self.bases: dict[Index, str] = {}

    def body(self) -> str:
        """Everything between the function's braces. Call it before asking for the operands."""
        self.block(self.kernel.body)
        return self.after_declarations(self.lines)

    def after_declarations(self, statements: list[str]) -> str:
        self.lines = []
        declarations = list(self.declarations())  # these may use more sizes
        for at, size in enumerate(self.kernel.sizes, len(self.kernel.operands)):
            self.line(f"const sb_index {self.names[structure(size)]} = SB_SIZE({at});")
        for declaration in declarations:
            self.line(declaration)
        return "\n".join(self.lines + statements)

    def declarations(self) -> Iterator[str]:
        operands, scratch = self.kernel.operands, self.kernel.scratch
        for buffer in (buffer for buffer in self.kernel.buffers if buffer in self.names):
            name, element = self.names[buffer], self.type(buffer.dtype)
            if buffer.kind == "local":
                yield f"SB_ALIGNED({ALIGNMENT}) {element} {name}[{buffer.size}];"
                continue
            pointer = f"{'' if buffer in self.kernel.written else 'const '}{element} *"
            if buffer in scratch:
                start = f"(scratch + {self.size(scratch[buffer][0])})"
            else:
                is_own = buffer.kind == "constant" and not buffer.is_shared
                macro = "SB_CONSTANT" if is_own else "SB_OPERAND"
                start = f"{macro}({operands.index(buffer)})"
            yield f"{pointer}restrict {name} = ({pointer}){start};"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def name(self, thing: object, prefix: str) -> str:
        if thing not in self.names:
            self.names[thing] = f"{prefix}{next(self.numbers)}"
        return self.names[thing]

    def buffer(self, buffer: Buffer) -> str:
        is_result = buffer.kind == "tensor" and buffer in self.kernel.written
        return self.name(buffer, "out" if is_result else buffer.kind)

    # Statements

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Loop():
                    self.loop(statement)
                case When(condition, body):
                    if (condition := self.ranges.simplify(condition)).op != "constant":
                        self.braces(f"if ({self.expression(condition)})", body)
                    elif condition.value:
                        self.block(body)
                case Assign(variable, value, declares):
                    kind = f"{self.type(variable.dtype, variable.lanes)} " if declares else ""
                    self.line(f"{kind}{self.name(variable.value, 'v')} = {self.expression(value)};")
                case Store():
                    self.store(statement)
                case Prefetch(buffer, index, is_near):
                    element = f"{self.buffer(buffer)}, {self.address(buffer, index)}"
                    self.line(f"SB_PREFETCH({element}, {1 if is_near else 2});")

    def braces(self, header: str, body: Sequence[Statement]) -> None:
        self.line(header + " {")
        self.depth += 1
        outer = self.in_scope.copy()
        self.block(body)
        self.in_scope = outer
        self.depth -= 1
        self.line("}")

    def loop(self, loop: Loop) -> None:
        """A long innermost loop gets the fixed part of each address as an opaque base.

        Otherwise LLVM spends a quarter of its time on ways to regroup the outer loops' terms.
        """
        if "sb_index_opaque" not in self.intrinsics or not _is_long_innermost(loop):
            self.braces(self.loop_header(loop), loop.body)
            return
        before, scope, self.lines = self.lines, self.in_scope.copy(), []
        self.moving = {x.counter for x in walk([loop]) if isinstance(x, Loop)}
        self.braces(self.loop_header(loop), loop.body)
        lines, self.lines, self.in_scope = self.lines, before, scope
        for base, name in self.bases.items():
            self.line(f"const sb_index {name} = sb_index_opaque({self.index(base)});")
        self.lines += lines
        self.moving, self.bases = set(), {}

    def loop_header(self, loop: Loop) -> str:
        start = "begin" if loop.start is None else self.index(loop.start)
        stop = "end" if loop.stop is None else self.index(loop.stop)
        if loop.unroll is not None:
            self.line("SB_UNROLL" if loop.unroll else "SB_NO_UNROLL")
        i = self.name(loop.counter, "i")
        step = f"{i} += {self.index(loop.step, in_place=True)}" if loop.step else f"++{i}"
        return f"for (sb_index {i} = {start}; {i} < {stop}; {step})"

    def store(self, store: Store) -> None:
        value, text = store.value, self.expression(store.value)
        element = f"{self.buffer(store.buffer)}[{self.address(store.buffer, store.index)}]"
        if value.lanes == 1 and value.dtype is store.buffer.dtype:
            self.line(f"{element} = {text};")
        elif store.count == value.lanes and value.dtype is store.buffer.dtype is not DType.BOOL:
            self.line(f"SB_WRITE({self.type(value.dtype, value.lanes)}, {element}, {text});")
        else:
            named = self.temporary(value, text)
            self.line(f"SB_COPY(&{element}, &{named}, {store.count * value.dtype.size});")

    # Indices

    def index(self, index: Index, in_place: bool = False) -> str:
        """Unless it must be computed `in_place`, this may declare variables for its parts."""
        terms = (f"{self.atom(x, in_place)} * {self.size(n)}" for x, n in index.terms)
        parts = [term.removesuffix(" * 1") for term in terms]
        if structure(index.offset) or not parts:
            parts.append(self.size(index.offset))
        return " + ".join(parts).replace("+ -", "- ")

    def address(self, buffer: Buffer, index: Index) -> str:
        """An index into `buffer`. A local one stays plain, so that it can live in registers."""
        if not self.moving or buffer.kind == "local":
            return self.index(index)
        fixed = tuple(term for term in index.terms if _is_movable(term[0], self.moving))
        if not fixed:
            return self.index(index)
        if (base := Index(fixed)) not in self.bases:
            self.bases[base] = f"b{next(self.numbers)}"
        rest = tuple(term for term in index.terms if not _is_movable(term[0], self.moving))
        text = f"{self.bases[base]} + {self.index(Index(rest, index.offset))}"
        return text.removesuffix(" + 0")

    def size(self, size: int) -> str:
        """The kernel is passed each factor of a size, so the compiler sees how sizes relate."""
        if not (isinstance(size, Symbolic) and varies(size)):
            return str(size)

        def name_of(factor: int) -> str:
            if structure(factor) not in self.names:
                self.kernel.sizes.append(factor)
            return self.name(structure(factor), "n")

        text = size.format(name_of)
        return text if text.isidentifier() else f"({text})"

    def atom(self, atom: Atom, in_place: bool) -> str:
        if isinstance(atom, Counter):
            return self.names[atom]
        if isinstance(atom, Computed):
            return f"(sb_index){self.expression(atom.expr)}"
        if atom in self.in_scope:
            return self.in_scope[atom]
        operands = self.index(atom.operand, in_place), self.size(atom.amount)
        text = f"sb_index_{atom.op}({', '.join(operands)})"
        if in_place or not _is_movable(atom):
            return text
        name = self.in_scope[atom] = f"j{next(self.numbers)}"
        self.line(f"const sb_index {name} = {text};")
        return name

    # Expressions

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if lanes > 1:
            stored = DType.UINT16 if dtype.is_half else lane_type(dtype)
            return f"sb_{short_name(stored, lanes)}"
        if dtype.is_half:
            return "sb_f16"
        special = {DType.BOOL: "uint8_t", DType.FLOAT32: "float"}
        return special.get(dtype, "double" if dtype.is_float else f"{dtype}_t")

    def literal(self, value: np.generic, dtype: DType) -> str:
        if dtype.is_half:
            return f"(sb_f16){value.view(np.uint16):#x}"
        number = value.item()
        assert isinstance(number, int | float)
        if isinstance(number, float):
            if not np.isfinite(number):
                bits = value.view(integer_like(dtype, False).numpy)
                return f"sb_bitcast_{short_name(dtype)}({bits:#x}u)"
            mantissa, exponent = number.hex().split("p")
            return f"({mantissa.rstrip('0')}p{exponent}{'f' * (dtype is DType.FLOAT32)})"
        if dtype.is_signed and number == dtype.min:
            return f"INT{dtype.bits}_MIN"
        text = f"{number:d}{'' if dtype.is_signed else 'u'}"
        text = f"({text})" if number < 0 else text
        return text if dtype is DType.INT32 else f"({self.type(dtype)}){text}"

    def lane_literal(self, x: Expr) -> str:
        """One lane of a constant vector. In a mask, true has all its bits set."""
        return str(-int(x.value)) if x.dtype is DType.BOOL else self.literal(x.value, x.dtype)

    def temporary(self, expr: Expr, text: str) -> str:
        if text.isidentifier() and expr.op != "constant":
            return text
        name = f"t{next(self.numbers)}"
        self.line(f"const {self.type(expr.dtype, expr.lanes)} {name} = {text};")
        return name

    def expression(self, root: Expr) -> str:
        if not (root := self.ranges.simplify(root)).args:
            return self.operation(root, [])
        order = postorder([root])
        uses = Tally(arg for expr in order for arg in expr.args)
        texts: dict[Expr, str] = {}
        for expr in order:
            text = self.operation(expr, [texts[arg] for arg in expr.args])
            needs_name = uses[expr] > 1 or (uses[expr] and len(text) > _MAX_INLINE)
            texts[expr] = self.temporary(expr, text) if needs_name else text
        return texts[order[-1]]

    def operation(self, expr: Expr, args: list[str]) -> str:
        kind = self.type(expr.dtype, expr.lanes)
        match expr.op:
            case "constant":
                if expr.lanes == 1:
                    return self.literal(expr.value, expr.dtype)
                return f"SB_SPLAT({kind}, {expr.lanes}, {self.lane_literal(expr)})"
            case "leaf" if expr.dtype is DType.BOOL and isinstance(expr.value, Load):
                return f"({self.leaf(expr)} != 0)"  # a caller may pass any nonzero byte as true
            case "leaf":
                return self.leaf(expr)
            case "vector" if len(args) == 1:
                return f"SB_SPLAT({kind}, {expr.lanes}, {self.temporary(expr.args[0], args[0])})"
            case "vector":
                return self.pack(kind, args)
            case "shuffle":
                lanes = ", ".join(map(str, expr.value))
                return f"__builtin_shufflevector({args[0]}, {args[-1]}, {lanes})"
            case "gather":
                offsets = self.temporary(expr.args[0], args[0])
                first = f"{self.buffer(expr.value.buffer)}[{self.index(expr.value.index)}"
                return self.pack(kind, (f"{first} + {offsets}[{n}]]" for n in range(expr.lanes)))
            case "call" if isinstance(expr.value, tuple):  # a name, and a table to pass first
                return f"{expr.value[0]}({self.table(expr.value[1])}, {', '.join(args)})"
            case "select" if expr.args[0].lanes == 1:
                return f"({args[0]} ? {args[1]} : {args[2]})"
            case "call":
                return f"{expr.value}({', '.join(args)})"
        return self.arithmetic(expr, args)

    def arithmetic(self, expr: Expr, args: list[str]) -> str:
        """By an intrinsic, or else by an operator of C, or else lane by lane."""
        if expr.op in ("lt", "le") and self.differs_from_extremum(*expr.args):
            args = self.with_hidden_zero(expr, args)
        elif expr.op == "div" and self.may_be_float_zero(expr.args[1]):
            args = [args[0], f"SB_DIVISOR({args[1]})"]
        if (intrinsic := self.function(expr, expr.lanes)) in self.intrinsics:
            table = [self.table(expr.value)] if expr.op == "lookup" else []
            return f"{intrinsic}({', '.join(table + args)})"
        if expr.lanes == 1:
            return self.scalar(expr, args)
        is_infix = expr.op in _INFIX and expr.op != "div"  # which prints each operand once
        named = [
            text if is_infix and arg.op == "constant" else self.temporary(arg, text)
            for arg, text in zip(expr.args, args)
        ]
        if self.function(expr) not in self.intrinsics and (text := self.vector(expr, named)):
            return text
        by_lane = ([self.lane(x, at) for x in named] for at in range(expr.lanes))
        lanes = (self.scalar(expr, operands) for operands in by_lane)
        return self.pack(self.type(expr.dtype, expr.lanes), lanes)

    def differs_from_extremum(self, *sides: Expr) -> bool:
        """Whether a choice between them may differ from an instruction for the lesser or greater.

        Those order the two zeros, and on Arm give NaN for a constant and a signalling NaN.
        """
        if any(x.op == "constant" for x in sides) and any(map(_may_be_signalling, sides)):
            return True
        are_flushed = all(x.dtype is DType.FLOAT32 and is_flushed(x) for x in sides)
        return all(map(self.may_be_float_zero, sides)) and not are_flushed

    def may_be_float_zero(self, x: Expr) -> bool:
        return x.dtype.is_float and (x.op != "constant" or x.value == 0)

    def with_hidden_zero(self, comparison: Expr, args: list[str]) -> list[str]:
        """The same comparison, in a form that no compiler takes for a minimum or a maximum.

        The zero goes to a constant operand if there is one, where it costs nothing in a loop.
        """
        at = int(comparison.args[0].op != "constant")
        hidden = f"({args[at]} + SB_HIDDEN_ZERO)"
        return [hidden if position == at else arg for position, arg in enumerate(args)]

    def lane(self, vector: str, at: int) -> str:
        return f"{vector}[{at}]"

    def pack(self, kind: str, lanes: Iterable[str]) -> str:
        return f"(({kind}){{{', '.join(lanes)}}})"

    def leaf(self, expr: Expr) -> str:
        match expr.value:
            case Index() as index:
                return f"(int32_t)({self.index(index)})"
            case Load(buffer, index, count):
                element = f"{self.buffer(buffer)}[{self.address(buffer, index)}]"
                if expr.lanes == 1 and expr.dtype is buffer.dtype:
                    return element
                kind = self.type(expr.dtype, expr.lanes)
                if count == expr.lanes and expr.dtype is buffer.dtype is not DType.BOOL:
                    return self.temporary(expr, f"SB_READ({kind}, {element})")
                name = f"t{next(self.numbers)}"
                self.line(f"SB_LOAD({kind}, {name}, &{element}, {count * expr.dtype.size});")
                return name
        return self.names[expr.value]

    def table(self, entries: Array) -> str:
        if (key := id(entries)) not in self.tables:
            dtype = DType.of(entries.dtype)
            self.tables[key] = Buffer("constant", dtype, entries.size, data=entries)
            self.kernel.buffers.append(self.tables[key])
        return self.buffer(self.tables[key])

    def function(self, expr: Expr, lanes: int = 1) -> str:
        """The name that a header gives this operation."""
        source = f"{short_name(expr.args[0].dtype)}_to_" if expr.op == "cast" else ""
        dtype = expr.args[0].dtype if expr.dtype is DType.BOOL and lanes > 1 else expr.dtype
        return f"sb_{expr.op}_{source}{short_name(dtype, lanes)}"

    def scalar(self, expr: Expr, args: list[str]) -> str:
        op, dtype, kind = expr.op, expr.dtype, self.type(expr.dtype)
        # Unsigned arithmetic wraps where signed would be undefined, and is not promoted to int.
        wrapping = f"(uint{max(32, dtype.bits)}_t)" if dtype.is_integer else ""
        match op:
            case _ if self.function(expr) in self.intrinsics:
                return f"{self.function(expr)}({', '.join(args)})"
            case _ if op in _MAY_OVERFLOW and dtype.is_integer:
                return f"({kind})({wrapping}{args[0]} {_INFIX[op]} {wrapping}{args[1]})"
            case _ if op in _INFIX:
                return f"{f'({kind})' * (dtype.size < 4)}({args[0]} {_INFIX[op]} {args[1]})"
            case "neg":
                return f"({kind})(0u - {wrapping}{args[0]})" if wrapping else f"(-{args[0]})"
            case "not":
                return f"(!{args[0]})" if dtype is DType.BOOL else f"({kind})~{args[0]}"
            case "cast" if DType.FLOAT16 not in (dtype, expr.args[0].dtype):
                return f"({kind}){args[0]}"
            case "bitcast" if all(x.is_integer or x.is_half for x in (dtype, expr.args[0].dtype)):
                return f"({kind}){args[0]}"
            case "bitcast" if dtype.is_integer:
                return f"({kind})sb_bits_of_{short_name(expr.args[0].dtype)}({args[0]})"
            case "lookup":
                return f"{self.table(expr.value)}[{args[0]}]"
        return f"{self.function(expr)}({', '.join(args)})"

    def integer_vectors(self, dtype: DType, lanes: int) -> list[str]:
        """The signed and the unsigned vector type whose lanes are as wide as `dtype`."""
        return [self.type(integer_like(lane_type(dtype), sign), lanes) for sign in (True, False)]

    def vector(self, expr: Expr, args: list[str]) -> str | None:
        """The operation on whole vectors, if C has an operator for it."""
        op, dtype, lanes = expr.op, expr.dtype, expr.lanes
        kind, source = self.type(dtype, lanes), expr.args[0].dtype
        signed, unsigned = self.integer_vectors(dtype, lanes)

        def blend(mask: str, then: str, otherwise: str) -> str:
            return f"SB_BLEND({kind}, {signed}, {mask}, {then}, {otherwise})"

        match op:
            case "eq" | "lt" | "le":
                # clang gives byte comparisons lanes of plain char, which is unsigned on Arm.
                mask, _ = self.integer_vectors(source, lanes)
                comparison = f"({mask})({args[0]} {_INFIX[op]} {args[1]})"
                return f"__builtin_convertvector({comparison}, {kind})"
            case _ if op in _MAY_OVERFLOW and dtype.is_signed:
                return f"({kind})(({unsigned}){args[0]} {_INFIX[op]} ({unsigned}){args[1]})"
            case _ if op in _INFIX:
                return f"({args[0]} {_INFIX[op]} {args[1]})"
            case "neg":
                return f"(-{args[0]})" if dtype.is_float else f"({kind})-({unsigned}){args[0]}"
            case "abs" if dtype.is_float:
                return f"({kind})(({unsigned}){args[0]} << 1 >> 1)"
            case "flush":
                return f"SB_FLUSH({kind}, {signed}, {args[0]}, {args[1]})"
            case "not":
                return f"(~{args[0]})"
            case "select":
                return blend(*args)
            case "min" | "max":
                return blend(f"{args[0]} {'<' if op == 'min' else '>'} {args[1]}", *args)
            case "cast" if DType.FLOAT16 not in (dtype, source):
                return f"__builtin_convertvector({'-' * (source is DType.BOOL)}{args[0]}, {kind})"
            case "bitcast":
                return f"({kind}){args[0]}"
        return None
