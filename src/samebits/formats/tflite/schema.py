"""The TFLite schema, as the Python classes that LiteRT generates from it."""

import struct
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from samebits.errors import InvalidModelError
from samebits.ir import DType

__all__ = ["ACTIVATIONS", "DTYPES", "OPERATORS", "TYPE_NAMES", "operator_name", "schema", "unpack"]


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OPERATORS = _names(schema.BuiltinOperator)
ACTIVATIONS = _names(schema.ActivationFunctionType)
TYPE_NAMES = _names(schema.TensorType)
DTYPES = {code: DType[name] for code, name in TYPE_NAMES.items() if name in DType.__members__}


def unpack(content: bytes, name: str) -> Any:
    """The file as a `ModelT`. Its buffers are views of `content`."""
    try:
        return schema.ModelT.InitFromPackedBuf(content, 0)
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise InvalidModelError(
            f"{name} is a truncated or damaged TFLite file. Copy or download it again."
        ) from None


def operator_name(code: Any) -> str:
    """A built-in operator's name in the schema, or a custom operator's own."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)  # old files set only the second
    if number == schema.BuiltinOperator.CUSTOM:
        return "custom operator " + (code.customCode or b"").decode(errors="replace")
    return OPERATORS.get(number, f"built-in operator {number}")
