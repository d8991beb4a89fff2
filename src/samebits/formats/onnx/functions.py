"""Operators that are functions of other operators: a model's own, and those that ONNX defines."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from samebits.errors import InvalidModelError, support
from samebits.formats.onnx.protos import FunctionProto, NodeProto, TypeProto
from samebits.formats.onnx.registry import find_reader
from samebits.formats.onnx.structure import domain_of, nested_nodes, qualified
from samebits.ir import Value

MAX_NESTED_NODES = 200_000  # read in function calls and subgraphs, counting each repetition
TOO_MANY_NODES = f"functions or loops that expand to more than {MAX_NESTED_NODES} nodes"

Functions = dict[tuple[str, str], FunctionProto]
"""A model's own functions, by qualified name and overload."""


def local_functions(functions: Iterable[FunctionProto], opset: int) -> Functions:
    """The functions that nodes can call. One that is named like a standard operator is ignored."""
    found = {
        (qualified(f.domain, f.name), f.overload): f
        for f in functions
        if domain_of(f.domain)
        or not (find_reader(f.name, opset) or standard_function("", f.name, opset))
    }
    calls = {
        key: [(qualified(x.domain, x.op_type), x.overload) for x in nested_nodes(function.node)]
        for key, function in found.items()
    }
    # Nested calls can expand exponentially. Counting the nodes is far quicker than reading them.
    sizes: dict[tuple[str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[callee] for callee in calls.get(key, ()))
            support(sizes[key] <= MAX_NESTED_NODES, f"the model has {TOO_MANY_NODES}")
    except graphlib.CycleError as error:
        raise InvalidModelError(f"the function {error.args[1][0][0]!r} calls itself") from None
    return found


@dataclass(frozen=True)
class StandardFunction:
    """An operator that ONNX defines by a body, with its `OpSchema`."""

    schema: Any


def standard_function(domain: str, operator: str, opset: int) -> StandardFunction | None:
    from onnx import defs

    try:
        schema: Any = defs.get_schema(operator, opset, domain)
    except (defs.SchemaError, TypeError):
        return None
    has_body = schema.has_function or schema.has_context_dependent_function
    return StandardFunction(schema) if has_body else None


def standard_body(
    schema: Any, opset: int, node: NodeProto, operands: Sequence[Value | None]
) -> FunctionProto:
    """The function that ONNX defines for this node, with the schema's default attributes."""
    from onnx import defs, shape_inference

    schema_errors = RuntimeError, shape_inference.InferenceError, defs.SchemaError
    for attribute in node.attribute:
        support(attribute.name in schema.attributes, f"the attribute {attribute.name}")

    def version(versions: Sequence[int]) -> int:
        return max((since for since in versions if since <= opset), default=min(versions))

    def for_shapes(size_of: Callable[[int], int | None]) -> Any:
        return schema.get_context_dependent_function_with_opset_version(
            version(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_proto(x, size_of).SerializeToString() for x in operands],
        )

    try:
        if schema.has_function:
            content = schema.get_function_with_opset_version(
                version(schema.function_opset_versions)
            )
        else:  # most bodies depend on no size, so ask first without sizes, which would be fixed
            content = b""
            with suppress(*schema_errors):
                content = for_shapes(lambda size: None)
            content = content if FunctionProto.FromString(content).node else for_shapes(int)
    except schema_errors as error:
        raise InvalidModelError(str(error)) from None
    body = FunctionProto.FromString(content)
    support(body.node, "these inputs and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body


def _type_proto(x: Value | None, size_of: Callable[[int], int | None]) -> TypeProto:
    from onnx import helper

    if x is None:
        return TypeProto()
    shape = list(map(size_of, x.shape))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype.numpy), shape)
