"""The `.tosa` file format."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from samebits.content import Content, Piece
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.formats.tosa import tables
from samebits.formats.tosa.module import (
    ELEMENT_TYPES,
    SHAPE,
    Module,
    TosaBlock,
    TosaOperator,
    TosaTensor,
    pack,
    unpack,
)
from samebits.formats.tosa.specification import ENUMERATIONS, INTEGER_ARRAYS, LEVELS, SIGNATURES
from samebits.formats.tosa.tables import BOOL, BYTES, INT32, INT32S, STRING, UINT32, Vector
from samebits.ir import DType

IDENTIFIER = b"TOSA"
VERSION = {"major": 1, "minor": 0, "patch": 0, "draft": False}
MAX_NESTING = 40  # of regions: far above level 8K's, and far below what Python's stack takes
_MAX_WEIGHTS = 2_000_000_000  # a FlatBuffer's offsets have 31 bits
_STATIC_SHAPES = "Export the model with static shapes."
Fields = Mapping[str, Any]

# Enumerations are numbered from 1.
_OPERATORS = tuple(SIGNATURES)
_TYPES = ("bool", "int4", "int8", "int16", "int32", "int48", "float32", "float16", "bfloat16")
_LATER_TYPES = ("float8e4m3", "float8e5m2", "float6e2m3", "float6e3m2", "float4e2m1", "float8ue8m0")
_ENUMERATIONS = ENUMERATIONS | {"acc_type": (*_TYPES, SHAPE, *_LATER_TYPES, "int64", "mxint8")}
_REGIONS = ("then_graph", "else_graph", "cond_graph", "body_graph")
_BOUNDS = ("min_val", "max_val")  # one element each, of the operand's type
_VARIABLE_ACCESSES = ("VARIABLE_READ", "VARIABLE_WRITE")
_ATTRIBUTE_KINDS: dict[str, tables.Kind] = {
    "axis": INT32,
    **dict.fromkeys(INTEGER_ARRAYS, INT32S),
    **dict.fromkeys(_BOUNDS, BYTES),
    **dict.fromkeys([*_REGIONS, "operator_name", "domain_name"], STRING),
    **dict.fromkeys(_ENUMERATIONS, UINT32),
}
_ATTRIBUTES = {
    number: {name: _ATTRIBUTE_KINDS.get(name, BOOL) for name in signature.attributes}
    for number, signature in enumerate(SIGNATURES.values(), start=1)
}
_ATTRIBUTES[_OPERATORS.index("CAST") + 1] = {"input_unsigned": BOOL}  # of a later version

_OPERATOR = {
    "op": UINT32,
    "attribute_type": tables.UINT8,
    "attribute": tables.Union("attribute_type", _ATTRIBUTES),
    "inputs": Vector(STRING),
    "outputs": Vector(STRING),
}
_TENSOR = {
    "name": STRING,
    "shape": INT32S,
    "type": UINT32,
    "data": BYTES,
    "variable": BOOL,
    "is_unranked": BOOL,
    "variable_name": STRING,
    "offset": tables.UINT64,
    "size": tables.UINT64,
}
_BLOCK = {
    "name": STRING,
    "operators": Vector(_OPERATOR),
    "tensors": Vector(_TENSOR),
    "inputs": Vector(STRING),
    "outputs": Vector(STRING),
    "shapes": Vector({"name": STRING, "rank": UINT32, "data": BYTES}),
}
_VERSION = dict.fromkeys(["major", "minor", "patch"], INT32._replace(default=-1))
_HEADER = {"version": _VERSION | {"draft": BOOL._replace(default=True)}}
_FILE = _HEADER | {"regions": Vector({"name": STRING, "blocks": Vector(_BLOCK)})}


def decode(content: Content, name: str) -> Module:
    try:
        major, minor, _, draft = tables.decode(content, _HEADER)["version"].values()
        if major != 1 or minor > (1 if draft else 0):  # Arm's tools stamp 1.0 graphs as 1.1 draft
            raise UnsupportedError(
                f"{name} is TOSA {major}.{minor}, and samebits reads 1.0. Export it for 1.0."
            )
        return _Decoder(content).module()
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise InvalidModelError(
            f"{name} is a truncated or damaged TOSA file. Copy or download it again."
        ) from None


def _member(enumeration: str, number: int) -> str:
    if enumeration == "nan_mode" and not number:  # other tools leave it out for integers
        return "PROPAGATE"
    require(0 < number <= len(_ENUMERATIONS[enumeration]), f"{number} is not a valid {enumeration}")
    return _ENUMERATIONS[enumeration][number - 1]


class _Decoder:
    def __init__(self, content: Content):
        self.content = np.frombuffer(content, np.uint8)
        regions = tables.decode(content, _FILE)["regions"]
        self.blocks = {block["name"]: block for region in regions for block in region["blocks"]}
        self.blocks |= {region["name"]: region["blocks"][0] for region in regions}
        self.variables: dict[str, TosaTensor] = {}
        self.open: list[str] = []
        self.seen: set[str] = set()

    def module(self) -> Module:
        require(self.blocks, "the file has no graph")
        main = self.block("main" if "main" in self.blocks else next(iter(self.blocks)))
        return Module(main, list(self.variables.values()))

    def tensor(self, fields: Fields) -> TosaTensor:
        tensor = TosaTensor(fields["name"], _member("acc_type", fields["type"]), fields["shape"])
        support(not fields["is_unranked"], f"{tensor.name!r} has no rank. {_STATIC_SHAPES}")
        require(len(tensor.shape) <= LEVELS[-1].rank, f"{tensor.name!r} has too many axes")
        require(tensor.dtype != SHAPE, f"{tensor.name!r} is a shape, and not a tensor")
        outside = self.content[fields["offset"] :][: fields["size"]]
        raw = outside if fields["size"] else fields["data"]
        if raw.size and min(tensor.shape, default=1) > 0:
            runs = tensor.dtype in ELEMENT_TYPES
            tensor.data = unpack(raw, tensor.dtype, tensor.shape) if runs else raw
        if not fields["variable"]:
            return tensor
        tensor.name = fields["variable_name"] or tensor.name
        return self.variables.setdefault(tensor.name, tensor)

    def is_variable(self, tensor: TosaTensor) -> bool:
        return self.variables.get(tensor.name) is tensor

    def block(self, name: str) -> TosaBlock:
        require(name in self.blocks, f"the region {name!r} does not exist")
        require(name not in self.open, f"the region {name!r} contains itself")
        support(name not in self.seen, f"the region {name!r} is used twice. Give each use a copy.")
        support(len(self.open) <= MAX_NESTING, f"regions are nested more than {MAX_NESTING} deep")
        self.seen.add(name)
        self.open.append(name)
        block = self.new_block(self.blocks[name])
        self.open.pop()
        return block

    def new_block(self, fields: Fields) -> TosaBlock:
        tensors = {entry["name"]: self.tensor(entry) for entry in fields["tensors"]}
        for entry in fields["shapes"]:
            known = entry["data"].size or not entry["rank"]
            data = unpack(entry["data"], SHAPE, (entry["rank"],)) if known else None
            tensors[entry["name"]] = TosaTensor(entry["name"], SHAPE, (entry["rank"],), data)

        def declared(holder: Fields, title: str) -> list[list[TosaTensor]]:
            for name in (*holder["inputs"], *holder["outputs"]):
                require(name in tensors, f"{title} uses {name!r}, which is not declared")
            return [[tensors[name] for name in holder[side]] for side in ("inputs", "outputs")]

        operators = []
        for entry in fields["operators"]:
            number = entry["op"]
            name = _OPERATORS[number - 1] if 0 < number <= len(_OPERATORS) else f"operator {number}"
            operators.append(self.operator(name, entry, *declared(entry, name)))
        inputs, outputs = declared(fields, "the graph")
        for tensor in inputs:
            support(-1 not in tensor.shape, f"input {tensor.name!r} is {tensor}. {_STATIC_SHAPES}")
            tensor.data = None
        ordered = list(_in_order(operators, {*inputs, *self.variables.values()}))
        return TosaBlock(fields["name"], inputs, outputs, ordered)

    def operator(
        self, name: str, entry: Fields, inputs: list[TosaTensor], outputs: list[TosaTensor]
    ) -> TosaOperator:
        if name == "IDENTITY" and any(map(self.is_variable, inputs + outputs)):
            name = "VARIABLE_WRITE" if any(map(self.is_variable, outputs)) else "VARIABLE_READ"
        operator = TosaOperator(name, inputs, outputs)
        has_flag = name == "CAST" and any(entry["attribute"].values())
        support(not has_flag, "CAST with input_unsigned, from after TOSA 1.0")
        for key in SIGNATURES[name].attributes if name in SIGNATURES else ():
            require(key in entry["attribute"], f"{name} node {operator.location!r} has no {key}")
            value = entry["attribute"][key]
            if key in _ENUMERATIONS:
                value = _member(key, value)
            elif key in _REGIONS:
                value = self.block(value)
            elif key in _BOUNDS and inputs and inputs[0].dtype in ELEMENT_TYPES:
                value = unpack(np.pad(value, (0, 8)), inputs[0].dtype, ()).item()
            operator.attributes[key] = value
        return operator


def _in_order(operators: list[TosaOperator], ready: set[TosaTensor]) -> Iterator[TosaOperator]:
    """The file's order, except that an operator waits until its inputs have been computed."""
    awaited = {y for operator in operators for y in operator.outputs} - ready
    waiting: dict[TosaTensor, list[TosaOperator]] = {}
    pending = operators[::-1]
    while pending:
        operator = pending.pop()
        if missing := next((x for x in operator.inputs if x in awaited), None):
            waiting.setdefault(missing, []).append(operator)
            continue
        yield operator
        awaited.difference_update(operator.outputs)
        for y in operator.outputs:
            pending += waiting.pop(y, [])[::-1]
    for tensor in waiting:
        raise InvalidModelError(f"{tensor.name!r} depends on a cycle")


def encode(module: Module) -> Content:
    weights = (y.data for op, _ in module.main.walk() for y in op.outputs if y.data is not None)
    support(sum(data.nbytes for data in weights) < _MAX_WEIGHTS, "2 GB of weights in a .tosa file")
    regions = [{"name": b.name, "blocks": [_block_fields(b, module)]} for b in module.blocks]
    return tables.encode({"version": VERSION, "regions": regions}, _FILE, IDENTIFIER)


def _block_fields(block: TosaBlock, module: Module) -> Fields:
    used = (x for op in block.operators for x in (*op.inputs, *op.outputs))
    tensors = dict.fromkeys([*block.inputs, *used])
    return {
        "name": block.name,
        "operators": [_operator_fields(operator) for operator in block.operators],
        "tensors": [_tensor_fields(x, x in module.variables) for x in tensors if x.dtype != SHAPE],
        "inputs": [x.name for x in block.inputs],
        "outputs": [y.name for y in block.outputs],
        "shapes": [
            {"name": x.name, "rank": x.size, "data": _packed(x)}
            for x in tensors
            if x.dtype == SHAPE
        ],
    }


def _packed(tensor: TosaTensor) -> Piece:
    return b"" if tensor.data is None else pack(tensor.data, tensor.dtype)


def _tensor_fields(tensor: TosaTensor, variable: bool) -> Fields:
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "type": _ENUMERATIONS["acc_type"].index(tensor.dtype) + 1,
        "data": _packed(tensor),
        "variable": variable,
        "variable_name": tensor.name if variable else "",
    }


def _operator_fields(operator: TosaOperator) -> Fields:
    attribute = {}
    for key, value in operator.attributes.items():
        if key in _ENUMERATIONS:
            value = _ENUMERATIONS[key].index(value) + 1
        elif key in _REGIONS:
            value = value.name
        elif key in _BOUNDS:
            dtype = DType(operator.inputs[0].dtype)
            value = pack(np.array(value, dtype.numpy), dtype.value).tobytes().ljust(8, b"\0")
        attribute[key] = value
    # Arm's tools take an IDENTITY for a variable's read or write, and refuse the proper opcodes.
    opcode = "IDENTITY" if operator.name in _VARIABLE_ACCESSES else operator.name
    return {
        "op": _OPERATORS.index(opcode) + 1,
        "attribute_type": _OPERATORS.index(operator.name) + 1,
        "attribute": attribute,
        "inputs": [x.name for x in operator.inputs],
        "outputs": [y.name for y in operator.outputs],
    }
