"""The TFLite schema, as the Python classes that LiteRT generates from it."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ai_edge_litert import schema_py_generated

from samebits.content import Content
from samebits.errors import InvalidModelError
from samebits.ir import DType, Shape

schema: Any = schema_py_generated

T = TypeVar("T")


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OPERATORS = _names(schema.BuiltinOperator)
ACTIVATIONS = _names(schema.ActivationFunctionType)
TYPE_NAMES = _names(schema.TensorType)
DTYPES = {code: DType[name] for code, name in TYPE_NAMES.items() if name in DType.__members__}


def unpack(content: Content, name: str) -> Any:
    """The file as a `ModelT`. Its buffers are views of `content`."""
    try:
        return schema.ModelT.InitFromPackedBuf(content, 0)
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        raise InvalidModelError(
            f"{name} is a truncated or damaged TFLite file. Copy or download it again."
        ) from None


def item(items: Sequence[T] | None, index: int, kind: str) -> T:
    if items is None or not 0 <= index < len(items):
        raise InvalidModelError(f"the file refers to {kind} {index}, which it does not have")
    return items[index]


def integers(vector: Any) -> Shape:
    return () if vector is None else tuple(map(int, vector))


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def distinct_names(names: Iterable[bytes | None]) -> list[str]:
    """What we call a subgraph's tensors. One without a name of its own gets its index."""
    taken = {"": None}
    for index, name in enumerate(map(text, names)):
        while name in taken:
            name = f"{name or 'tensor'}#{index}"
        taken[name] = None
    return list(taken)[1:]


def buffer_content(buffer: Any, content: Content) -> memoryview:
    """The bytes of a `BufferT`, which a large file keeps after the flatbuffer."""
    if buffer.offset > 1:
        return memoryview(content)[buffer.offset : buffer.offset + buffer.size]
    return memoryview(b"" if buffer.data is None else buffer.data)


_LITERT_CUSTOM = ("AudioSpectrogram", "Mfcc", "TFLite_Detection_PostProcess")


def operator_name(code: Any) -> str:
    """A built-in operator's name in the schema, or a custom operator's own."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)  # old files set only the second
    if number == schema.BuiltinOperator.CUSTOM:
        return "custom operator " + text(code.customCode)
    return OPERATORS.get(number, f"built-in operator {number}")


def is_in_litert(name: str) -> bool:
    """Whether LiteRT's reference kernels include the operator of that `operator_name`."""
    return name in OPERATORS.values() or name.removeprefix("custom operator ") in _LITERT_CUSTOM
