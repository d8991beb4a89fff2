"""From MLIR's objects to plain data, in the child process that `parsing` starts."""

from __future__ import annotations

import math
import pickle
import re
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _stablehlo

from samebits.errors import InvalidModelError, SamebitsError
from samebits.formats.names import Names
from samebits.formats.stablehlo import naming
from samebits.formats.stablehlo.module import (
    ELEMENTS,
    NARROW,
    HloBlock,
    HloModule,
    HloOperation,
    Uniform,
    Variable,
)
from samebits.formats.stablehlo.program import InlinedProgram, body_of
from samebits.ir import Array

_STRUCTURES = {
    "#stablehlo.conv": _stablehlo.ConvDimensionNumbers,
    "#stablehlo.dot<": _stablehlo.DotDimensionNumbers,
    "#stablehlo.gather": _stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter": _stablehlo.ScatterDimensionNumbers,
}
_UNIFORM = re.compile(r"!quant\.uniform<([iu])(\d+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?, (.*)>")
_HELPERS = ("broadcast_in_dim", "concatenate", "convert", "get_dimension_size", "reshape")
_MAX_ATTRIBUTE_ELEMENTS = 64  # other than a constant's
_NOT_TEXT = "conversion error"  # from nanobind, which has no exception of its own for it


def _element(type: Any) -> tuple[str, Uniform | None]:
    if not (found := _UNIFORM.fullmatch(text := str(type))):
        return text[:80], None
    sign, bits, low, high, expressed, axis, parameters = found.groups()
    least = -(1 << int(bits) - 1) if sign == "i" else 0
    pairs = [pair.partition(":") for pair in parameters.strip("{}").split(",")]
    return f"{'ui' if sign == 'u' else 'i'}{bits}", Uniform(
        int(low or least),
        int(high or least + (1 << int(bits)) - 1),
        expressed,
        tuple(_number(scale.strip(), ELEMENTS["f64"]) for scale, _, _ in pairs),
        tuple(int(zero_point or 0) for _, _, zero_point in pairs),
        int(axis) if axis else None,
    )


def _number(text: str, dtype: np.dtype[Any]) -> float:
    """MLIR prints the bits of a float whose decimal form would lose some."""
    if text.startswith("0x"):
        return float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype))
    return float(text)


def _array(dense: Any) -> Array | None:
    element = str(dense.type.element_type)
    if (dtype := ELEMENTS.get(NARROW.get(element, element))) is None:
        return None
    if element != "bf16" and element not in NARROW:
        return np.array(dense, dtype)
    # The bindings give these types only as text.
    shape, text = dense.type.shape, str(dense).partition("> :")[0].removeprefix("dense<")
    if text.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        flat = np.array([_number(x, dtype) for x in re.findall(r"[^][, ]+", text)]).astype(dtype)
    if element in NARROW:
        unused = 8 - int(element[-1])
        flat = flat << unused >> unused
    return np.resize(flat, shape)


def constant_of(dense: Any) -> Array | None:
    """One number stands for a tensor of equal ones, which may be huge."""
    if not isinstance(dense, ir.DenseElementsAttr):
        return None
    if dense.is_splat:
        scalar = ir.RankedTensorType.get([], dense.type.element_type)
        dense = ir.DenseElementsAttr.get_splat(scalar, dense.get_splat_value())
    return _array(dense)


def _attribute(found: Any) -> Any:
    if isinstance(found, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        return found.value
    if isinstance(found, ir.StringAttr):
        return found.value_bytes.decode(errors="replace")
    if isinstance(found, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(found)
    if isinstance(found, ir.ArrayAttr):
        return tuple(map(_attribute, found))
    if isinstance(found, ir.DictAttr):
        return {each.name: _attribute(each.attr) for each in found}
    if isinstance(found, ir.DenseElementsAttr):
        return _array(found) if math.prod(found.type.shape) <= _MAX_ATTRIBUTE_ELEMENTS else None
    text = str(found)
    for start, kind in _STRUCTURES.items():
        if text.startswith(start):
            fields = (name for name, x in vars(kind).items() if isinstance(x, property))
            return {name: getattr(kind(found), name) for name in fields}
    choice = re.fullmatch(r"#stablehlo<\w+ (\w+)>", text)
    return choice[1] if choice else text[:200]


class Extraction:
    """`variables` has the plain form of each of the program's values, and so its name."""

    def __init__(self, program: InlinedProgram):
        self._program, self._lines = program, dict[str, str]()
        self._names = Names([*program.inputs, *program.outputs])
        self._line_of = naming.SourceLines()
        self._returned = dict(reversed([*zip(program.results, program.outputs)]))
        self._types: dict[Any, Variable] = {}
        self.variables: dict[Any, Variable] = {}
        with program.context, ir.Location.unknown():
            block = body_of(program.main)
            for at, (x, name) in enumerate(zip(block.arguments, program.inputs)):
                typed = self._typed(x.type, name)
                sizes = enumerate(typed.shape or ())
                shape = tuple(
                    program.dimensions.get((at, axis), n) if n == "?" else n for axis, n in sizes
                )
                self.variables[x] = replace(typed, shape=typed.shape and shape)
            main = self._block(block)
        main = replace(main, results=[self.variables[y] for y in program.results])
        outputs = [replace(y, name=name) for y, name in zip(main.results, program.outputs)]
        self.module = HloModule(main, outputs, self._lines)

    def _typed(self, type: Any, name: str) -> Variable:
        if type not in self._types:
            is_tensor = isinstance(type, ir.RankedTensorType | ir.UnrankedTensorType)
            element, uniform = _element(type.element_type if is_tensor else type)
            is_ranked = isinstance(type, ir.RankedTensorType)
            shape = tuple("?" if n < 0 else n for n in type.shape) if is_ranked else None
            self._types[type] = Variable("", element, shape, uniform)
        known = self._types[type]
        return Variable(name, known.element, known.shape, known.uniform)

    def _block(self, block: Any) -> HloBlock:
        parameters = [
            self.variables.setdefault(x, self._typed(x.type, "")) for x in block.arguments
        ]
        *inner, end = (view.operation for view in block.operations)
        found = [self._operation(op) for op in inner]
        # A tuple that matters is refused where it is used.
        used = [op for op in found if op.kind != "tuple"]
        return HloBlock(parameters, used, [self.variables[y] for y in end.operands])

    def _operation(self, op: Any) -> HloOperation:
        kind, given = op.name.removeprefix("stablehlo."), op.attributes
        regions = [block for region in op.regions for block in region.blocks]
        if kind == "constant":
            name, attributes = "constant", {"value": constant_of(given["value"])}
        else:
            name = naming.scope(op.location) or kind
            # These come with the name of the operation that they prepare, which should keep it.
            is_helper = kind.removeprefix("dynamic_") in _HELPERS and not name.endswith(kind)
            name = self._names.unique(f"{name}/{kind}" if is_helper else name)
            if line := self._line_of(op.location):
                self._lines[name] = line
            # Other dialects' attributes are hints, except for the options of their custom calls.
            attributes = {x: _attribute(given[x]) for x in given if "." not in x}
        if kind == "custom_call":
            kind = f"@{attributes['call_target_name']}"
            called = naming.attribute(given, "called_computations") or ()
            regions = [body_of(self._program.functions[symbol.value]) for symbol in called]
            options = naming.attribute(given, "mhlo.attributes")
            message = {x: attributes[x] for x in attributes if x == "error_message"}
            attributes = _attribute(options) if isinstance(options, ir.DictAttr) else message
        results = []
        for at, y in enumerate(op.results):
            label = self._returned.get(y) or (self._names.unique(f"{name}:{at}") if at else name)
            results.append(self.variables.setdefault(y, self._typed(y.type, label)))
        operands = [self.variables[x] for x in op.operands]
        return HloOperation(kind, name, operands, results, attributes, [*map(self._block, regions)])


def extract(content: bytes) -> HloModule:
    try:
        return Extraction(InlinedProgram(content)).module
    except RecursionError:
        raise InvalidModelError("its calls or regions are nested too deeply") from None
    except (UnicodeDecodeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and _NOT_TEXT not in str(error):
            raise
        raise InvalidModelError("a name is not UTF-8") from None


def serve() -> None:
    answer: HloModule | SamebitsError
    try:
        answer = extract(sys.stdin.buffer.read())
    except SamebitsError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
