"""A TOSA module as MLIR.

Operators are in MLIR's generic syntax, which changes less between releases than the dialect's own.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from samebits.formats.mlir.literals import SPELLINGS
from samebits.formats.tosa.module import SHAPE, Module, TosaBlock, TosaOperator, TosaTensor, pack
from samebits.formats.tosa.validator import validate
from samebits.ir import DType

_ENUMERATIONS = {"nan_mode": "nan_mode", "rounding_mode": "rounding_mode", "mode": "resize_mode"}
_MAX_LISTED = 16  # elements of a constant; a larger one is written as its bytes


def write_mlir(module: Module) -> str:
    return "\n".join(_Printer().module(module)) + "\n"


def _string(text: str) -> str:
    """Any byte that could end or break the literal is written by its number."""
    raw = text.encode(errors="replace")
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in raw)
    return '"' + "".join(escaped) + '"'


def _element_type(dtype: str) -> str:
    if dtype == SHAPE:
        return "index"
    if dtype == "bfloat16":
        return "bf16"
    return f"{'f' if DType(dtype).is_float else 'i'}{DType(dtype).bits}"


def _tensor_type(tensor: TosaTensor) -> str:
    return f"tensor<{'x'.join([*map(str, tensor.shape), _element_type(tensor.dtype)])}>"


def _type(tensor: TosaTensor) -> str:
    return f"!tosa.shape<{tensor.size}>" if tensor.dtype == SHAPE else _tensor_type(tensor)


def _types(tensors: Iterable[TosaTensor]) -> str:
    return f"({', '.join(map(_type, tensors))})"


def _values(tensor: TosaTensor) -> str:
    data = np.asarray(tensor.data)
    has_own_packing = tensor.dtype in ("bool", "int4", "int48", SHAPE)
    if has_own_packing or (data.dtype.kind == "i" and data.size <= _MAX_LISTED):
        text = json.dumps(data.tolist()) if data.size else ""
    else:
        text = f'"0x{pack(data, tensor.dtype).tobytes().hex().upper()}"'
    return f"dense<{text}> : {_tensor_type(tensor)}"


def _attribute(name: str, value: Any, operator: TosaOperator) -> str:
    if name in _ENUMERATIONS:
        return f"#tosa.{_ENUMERATIONS[name]}<{SPELLINGS.get(value, value)}>"
    if name in ("min_val", "max_val"):
        dtype = DType(operator.inputs[0].dtype)
        bits = np.array(value, dtype.numpy).view(f"u{dtype.size}")
        return f"{f'0x{bits:X}' if dtype.is_float else value} : {_element_type(dtype.value)}"
    if name == "acc_type":
        return _element_type(value)
    if isinstance(value, tuple):
        return f"array<{'i32' if name == 'perms' else 'i64'}: {', '.join(map(str, value))}>"
    return f"{value} : i32" if name == "axis" else json.dumps(bool(value))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[TosaTensor, str] = {}
        self.numbers = itertools.count()

    def define(self, tensor: TosaTensor) -> str:
        self.names[tensor] = f"%{next(self.numbers)}"
        return self.names[tensor]

    def uses(self, tensors: Iterable[TosaTensor]) -> str:
        return f"({', '.join(self.names[tensor] for tensor in tensors)})"

    def module(self, module: Module) -> Iterator[str]:
        needs, main = validate(module), module.main
        profiles = ", ".join(name.lower().replace("-", "_") for name in needs.profiles)
        extensions = ", ".join(name.removeprefix("EXT-").lower() for name in needs.extensions)
        target = f'specification_version = "1.0", level = "{needs.level.lower()}", '
        target += f"profiles = [{profiles}], extensions = [{extensions or 'none'}]"
        yield f"module attributes {{tosa.target_env = #tosa.target_env<{target}>}} {{"
        yield from _indented(map(self.variable, module.variables))

        def named(tensor: TosaTensor) -> str:
            return f"{_type(tensor)} {{tosa.tensor_name = {_string(tensor.name)}}}"

        inputs = ", ".join(f"{self.define(x)}: {named(x)}" for x in main.inputs)
        yield f"  func.func @main({inputs}) -> ({', '.join(map(named, main.outputs))}) {{"
        yield from _indented(_indented(self.body(main, "func.return")))
        yield "  }"
        yield "}"

    def variable(self, variable: TosaTensor) -> str:
        sizes = TosaTensor("", SHAPE, (len(variable.shape),), np.array(variable.shape, np.int64))
        return (
            f'"tosa.variable"() <{{sym_name = {_string(variable.name)}, '
            f"type = {_element_type(variable.dtype)}, var_shape = {_values(sizes)}, "
            f"initial_value = {_values(variable)}}}> : () -> ()"
        )

    def body(self, block: TosaBlock, terminator: str) -> Iterator[str]:
        for operator in block.operators:
            yield from self.operator(operator)
        yield f'"{terminator}"{self.uses(block.outputs)} : {_types(block.outputs)} -> ()'

    def operator(self, operator: TosaOperator) -> Iterator[str]:
        inputs, outputs = operator.inputs, operator.outputs
        plain = operator.attributes.items() if not operator.regions else ()
        attributes = [f"{name} = {_attribute(name, value, operator)}" for name, value in plain]
        match operator.name:
            case "CONST" | "CONST_SHAPE":
                attributes = [f"values = {_values(outputs[0])}"]
            case "VARIABLE_READ":
                attributes, inputs = [f"name = {_string(inputs[0].name)}"], []
            case "VARIABLE_WRITE":
                attributes, outputs = [f"name = {_string(outputs[0].name)}"], []
        line = f'"tosa.{operator.name.lower()}"{self.uses(inputs)}'
        line = f"{', '.join(map(self.define, outputs))} = {line}" if outputs else line
        line += f" <{{{', '.join(attributes)}}}>" if attributes else ""
        for number, region in enumerate(operator.regions):
            yield "}, {" if number else line + " ({"
            yield f"^bb0({', '.join(f'{self.define(x)}: {_type(x)}' for x in region.inputs)}):"
            yield from _indented(self.body(region, "tosa.yield"))
            line = "})"
        location = f" loc({_string(operator.location)})" if operator.sources else ""
        yield f"{line} : {_types(inputs)} -> {_types(outputs)}{location}"
