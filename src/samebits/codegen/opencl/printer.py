"""Kernels as OpenCL C, where that differs from C. `runtime/gpu/arithmetic.cl` is their header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.codegen.loop_ir.index import Atom
from samebits.codegen.loop_ir.loops import (
    Barrier,
    Buffer,
    Kernel,
    Load,
    Loop,
    Statement,
    Store,
    WorkGroups,
)
from samebits.codegen.loop_ir.printer import CPrinter, lane_type, short_name
from samebits.codegen.opencl.capabilities import (
    Capability,
    is_wide_integer,
    needs_of_call,
    needs_of_operation,
)
from samebits.codegen.opencl.denormals import LeastExponents
from samebits.ir import DType
from samebits.ir.floats import is_portable
from samebits.ir.sizes import varies
from samebits.numerics.scalar import Expr

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<="}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_BUILT_IN = {name: name for name in ("min", "max", "clz", "fma", "floor", "ceil", "rint")}
_BUILT_IN |= {"mul_high": "mul_hi"}
_INTRINSICS = {f"sb_cast_{way}x{lanes}" for way in ("f16_to_f32", "f32_to_f16") for lanes in (4, 8)}
_SIGN_BLIND = ("add", "sub", "mul", "neg", "shl", "eq", "clz")


@dataclass(frozen=True)
class PrintedCandidate:
    """One way to run a kernel: an `sb_gpu_candidate`, which describes the fields."""

    name: str
    text: str  # what follows the name of the function
    group_size: int = 0
    group_bytes: int = 0
    groups: int = 0
    groups_size: int = -1


class OpenClPrinter(CPrinter):
    """Prints a kernel as `candidates`, the default first, and finds the capabilities it `needs`.

    They all take the same arguments. The kernel's first `size_count` sizes are among those.
    64-bit values are never in vectors, since a device may hold each of them in two words.
    """

    def __init__(self, kernel: Kernel, exponents: LeastExponents):
        assert not kernel.scratch
        super().__init__(kernel, _INTRINSICS)
        self.needs, self.exponents = Capability.NONE, exponents
        self._used: set[Buffer] = set()  # by the candidate being printed
        bodies = [self._statements(x) for x in (None, *kernel.candidates)]
        operands, self.size_count = enumerate(kernel.operands), len(kernel.sizes)
        parameters = [f"SB_{'OUT' if x in kernel.written else 'IN'}({n})" for n, x in operands]
        parameters += [f"int SB_SIZE({len(parameters) + n})" for n in range(self.size_count)]
        texts, memory = [], []
        for lines, self._used in bodies:
            texts.append(f"({', '.join(parameters)}) {{\n{self.after_declarations(lines)}\n}}")
            memory.append(sum(x.size * x.dtype.size for x in self._used if x.kind == "group"))
        found = [
            PrintedCandidate(x.name, text, x.size, size, *self._count(x.count))
            for x, text, size in zip(kernel.candidates, texts[1:], memory[1:])
        ]
        if kernel.is_last_resort:
            alone = PrintedCandidate("plain", texts[0], 1, 0, *self._count(kernel.work))
            self.candidates = [*found, alone]
        else:
            self.candidates = [PrintedCandidate("plain", texts[0]), *found]
        self.needs |= needs_of_call(len(kernel.operands), self.size_count)

    def _statements(self, groups: WorkGroups | None) -> tuple[list[str], set[Buffer]]:
        self.lines, self._used = [], set()
        if groups:
            self.line(f"const sb_index {self.name(groups.group, 'group')} = get_group_id(0);")
            self.line(f"const sb_index {self.name(groups.item, 'item')} = get_local_id(0);")
        self.block(groups.body if groups else self.kernel.body)
        return self.lines, self._used

    def _count(self, groups: int) -> tuple[int, int]:
        """The number, or else which of the kernel's sizes has it."""
        if not varies(groups):
            return int(groups), -1
        self.kernel.sizes.append(groups)
        return 0, len(self.kernel.sizes) - 1

    def buffer(self, buffer: Buffer) -> str:
        self._used.add(buffer)
        return self.name(buffer, "shared") if buffer.kind == "group" else super().buffer(buffer)

    def declarations(self) -> Iterator[str]:
        for buffer in (buffer for buffer in self.kernel.buffers if buffer in self._used):
            name, element = self.names[buffer], self.type(buffer.dtype)
            if buffer.kind == "local":
                yield f"{element} {name}[{buffer.size}];"
            elif buffer.kind == "group":
                yield f"__local {element} {name}[{buffer.size}] __attribute__((aligned(16)));"
            else:
                pointer = f"__global {'' if buffer in self.kernel.written else 'const '}{element} *"
                operand = self.kernel.operands.index(buffer)
                yield f"{pointer}{name} = ({pointer})SB_OPERAND({operand});"

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop) and statement.start is None:
                item = self.name(statement.counter, "i")
                self.line(f"const sb_index {item} = get_global_id(0);")
                self.line(f"if ({item} >= {self.size(self.kernel.work)}) return;")
                super().block(statement.body)
            elif isinstance(statement, Barrier):
                self.line("barrier(CLK_LOCAL_MEM_FENCE);")
            else:
                super().block([statement])

    # Memory

    def atom(self, atom: Atom, in_place: bool) -> str:
        return super().atom(atom, in_place=True)  # the candidates share no scope

    def leaf(self, expr: Expr) -> str:
        if not isinstance(load := expr.value, Load):
            return super().leaf(expr)
        name, kind = self.buffer(load.buffer), self.type(expr.dtype, expr.lanes)
        if load.count < expr.lanes:
            elements = (f"{name}[{self.index(load.index + n)}]" for n in range(load.count))
            return self.pack(kind, [*elements, *"0" * (expr.lanes - load.count)])
        element = f"{name}[{self.index(load.index)}]"
        count = expr.lanes * expr.dtype.size // load.buffer.dtype.size
        text = element if count == 1 else f"vload{count}(0, &{element})"
        return text if expr.dtype is load.buffer.dtype else f"as_{kind}({text})"

    def store(self, store: Store) -> None:
        value, text, name = store.value, self.expression(store.value), self.buffer(store.buffer)
        assert self.type(value.dtype) == self.type(store.buffer.dtype)
        if value.lanes == 1:
            self.line(f"{name}[{self.index(store.index)}] = {text};")
        elif store.count == value.lanes:
            self.line(f"vstore{value.lanes}({text}, 0, &{name}[{self.index(store.index)}]);")
        else:
            vector = self.temporary(value, text)
            for n in range(store.count):
                self.line(f"{name}[{self.index(store.index + n)}] = {self.lane(vector, n)};")

    # Expressions

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if is_wide_integer(dtype):
            return "sb_wide"
        if dtype is DType.BOOL and lanes > 1:
            return f"int{lanes}"
        floats = {DType.FLOAT32: "float", DType.FLOAT64: "double"}
        name = floats.get(dtype) or "u" * (not dtype.is_signed) + _INTEGERS[dtype.size]
        return f"{name}{lanes}" if lanes > 1 else name

    def literal(self, value: np.generic, dtype: DType) -> str:
        bits = int(value.view(f"u{dtype.size}"))
        if is_wide_integer(dtype):
            return f"sb_wide_of({bits >> 32:#x}u, {bits & 0xFFFFFFFF:#x}u)"
        if dtype.is_half or (dtype.is_signed and value == dtype.min):
            return f"({self.type(dtype)}){bits:#x}u"
        if dtype is DType.FLOAT32 and value == 0:
            return "SB_MINUS_ZERO" if bits else "SB_ZERO"
        if dtype.is_float and not np.isfinite(value):
            return f"as_{self.type(dtype)}({bits:#x}u)"
        return super().literal(value, dtype)

    def lane(self, vector: str, at: int) -> str:
        return f"{vector}.s{at:x}"

    def pack(self, kind: str, lanes: Iterable[str]) -> str:
        return f"(({kind})({', '.join(lanes)}))"

    def operation(self, expr: Expr, args: list[str]) -> str:
        self.needs |= needs_of_operation(expr, self.exponents)
        kind = self.type(expr.dtype, expr.lanes)
        match expr.op:
            case "constant" if expr.lanes > 1:
                return self.pack(kind, [self.lane_literal(expr)])
            case "vector":
                return self.pack(kind, args)
            case "shuffle":
                named = [self.temporary(arg, text) for arg, text in zip(expr.args, args)]
                picks = (divmod(at, expr.args[0].lanes) for at in expr.value)
                lanes = [self.lane(named[-which], at) for which, at in picks]
                return self.pack(kind, lanes[:1] if len(set(lanes)) == 1 else lanes)
            case "select" if expr.args[0].lanes == 1 and expr.lanes == 1 and expr.dtype.size < 4:
                # Both are computed first, since rusticl loses a byte that comes out of a branch.
                then, otherwise = map(self.temporary, expr.args[1:], args[1:])
                return f"({kind})({args[0]} ? {then} : {otherwise})"
        return super().operation(expr, args)

    def built_in(self, expr: Expr, args: list[str]) -> str | None:
        """The operations that OpenCL spells alike for scalars and vectors."""
        op, kind, operands = expr.op, self.type(expr.dtype, expr.lanes), ", ".join(args)
        match op:
            case "fma" if expr.dtype is DType.FLOAT32 and is_portable():
                return f"sb_fma{expr.lanes}({operands})"
            case "flush":
                x, bits = self.temporary(expr.args[0], args[0]), self.type(DType.INT32, expr.lanes)
                is_small = f"{'-' * (expr.lanes == 1)}(fabs({x}) < {args[1]})"
                return f"as_{kind}(as_{bits}({x}) & ~{is_small})"
            case _ if op in _BUILT_IN:
                if expr.lanes == 1 and expr.dtype.is_integer:  # C would promote the operands
                    operands = ", ".join(f"({kind}){arg}" for arg in args)
                return f"{_BUILT_IN[op]}({operands})"
            case "abs" if expr.dtype.is_float:
                return f"fabs({operands})"
            case "abs" if expr.dtype.size == 4 and expr.dtype.is_signed:
                # PoCL's `abs` is C's, which is undefined for the least int.
                x = self.temporary(expr.args[0], args[0])
                return f"max({x}, as_{kind}(-as_u{kind}({x})))"
            case "abs":
                return f"as_{kind}(abs({operands}))"
            case "bitcast":
                source = self.type(expr.args[0].dtype)  # C may have promoted a narrow scalar
                is_narrow = expr.lanes == 1 and expr.dtype.size < 4
                return f"as_{kind}({f'({source})' * is_narrow}{operands})"
        return None

    def scalar(self, expr: Expr, args: list[str]) -> str:
        op, dtype, source = expr.op, expr.dtype, expr.args[0].dtype
        if op == "lookup":
            index = f"sb_wide_low({args[0]})" if is_wide_integer(source) else args[0]
            return super().scalar(expr, [index])
        if is_wide_integer(dtype) or is_wide_integer(source):
            return self.wide(expr, args)
        if op == "sqrt" and dtype is DType.FLOAT64:
            return f"sqrt({args[0]})"
        if op == "div" and dtype is DType.FLOAT32:
            return f"sb_div_f32({args[0]}, {args[1]})"
        return self.built_in(expr, args) or super().scalar(expr, args)

    def wide(self, expr: Expr, args: list[str]) -> str:
        """An operation on 64-bit integers, which are all of one type."""
        op, dtype, source = expr.op, expr.dtype, expr.args[0].dtype
        kind, x = self.type(dtype), args[0]
        match op:
            case "cast" | "bitcast" if is_wide_integer(dtype) and is_wide_integer(source):
                return x
            case "bitcast":
                return f"as_{'double' if dtype.is_float else 'ulong'}({x})"
            case "cast" if source.is_float:
                return f"(ulong){'(long)' * dtype.is_signed}{x}"
            case "cast" if dtype.is_float:
                return f"({kind}){'(long)' * source.is_signed}{x}"
            case "cast" if is_wide_integer(source):
                return f"({kind})sb_wide_low({x})"
            case "cast":
                return f"sb_wide_from_int({x})" if source.is_signed else f"sb_wide_of(0, {x})"
            case "and" | "or" | "xor" | "not":
                return super().scalar(expr, args)
        return f"sb_{'wide' if op in _SIGN_BLIND else short_name(source)}_{op}({', '.join(args)})"

    def vector(self, expr: Expr, args: list[str]) -> str | None:
        op, dtype, source, lanes = expr.op, expr.dtype, expr.args[0].dtype, expr.lanes
        kind, lane = self.type(dtype, lanes), lane_type(dtype)
        signed, unsigned = self.integer_vectors(dtype, lanes)
        match op:
            case _ if op in _COMPARISONS:
                comparison = f"({args[0]} {_COMPARISONS[op]} {args[1]})"
                return comparison if source.size == 4 else f"convert_{kind}{comparison}"
            case _ if op in _WRAPPING and dtype.is_signed:
                a, b = (f"as_{unsigned}({arg})" for arg in args)
                return f"as_{kind}({a} {_WRAPPING[op]} {b})"
            case "neg" if dtype.is_integer:
                return f"as_{kind}(-as_{unsigned}({args[0]}))"
            case "shl":  # OpenCL defines this on the bits, whatever the sign
                return f"({args[0]} << {args[1]})"
            case "select":
                mask = args[0] if lane.size == 4 else f"convert_{signed}({args[0]})"
                return f"select({args[2]}, {args[1]}, {mask})"
            case "cast" if DType.FLOAT16 not in (dtype, source):
                return f"convert_{kind}({'-' * (source is DType.BOOL)}{args[0]})"
            case "div" if dtype.is_float:
                return None
        return self.built_in(expr, args) or super().vector(expr, args)
