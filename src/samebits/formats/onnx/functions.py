"""Operators that ONNX itself defines as a function of other operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from samebits.errors import InvalidModelError, support
from samebits.ir import Value


def standard_schema(domain: str, operator: str, opset: int) -> OpSchema | None:
    """The operator's schema, if ONNX gives it a body."""
    try:
        schema: Any = onnx.defs.get_schema(operator, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def standard_body(
    schema: Any, opset: int, node: NodeProto, operands: Sequence[Value | None]
) -> FunctionProto:
    """The body for this node, with the schema's defaults as its own."""
    for attribute in node.attribute:
        support(attribute.name in schema.attributes, f"the attribute {attribute.name}")

    def version(versions: Sequence[int]) -> int:
        return max((since for since in versions if since <= opset), default=min(versions))

    try:
        if schema.has_function:
            content = schema.get_function_with_opset_version(
                version(schema.function_opset_versions)
            )
        else:
            content = schema.get_context_dependent_function_with_opset_version(
                version(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [_type_proto(x).SerializeToString() for x in operands],
            )
    except (RuntimeError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError) as error:
        raise InvalidModelError(str(error)) from None
    body = FunctionProto.FromString(content)
    support(body.node, "these inputs and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body


def _type_proto(x: Value | None) -> TypeProto:
    if x is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype.numpy), x.shape)
