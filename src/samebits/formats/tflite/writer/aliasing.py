"""Keeping clear of a fault in LiteRT's memory planner.

It lets a reshape share its operand's memory, and lets some operators overwrite an operand that
nothing else reads. But in a chain of tensors that share memory, it counts the readers of only the
first and the last. So it may overwrite one in the middle that is still needed.
"""

from __future__ import annotations

from collections.abc import Sequence

from samebits.formats.tflite.writer.builtin import builtin, int32
from samebits.ir import Node, Value

_VIEWS = ("Annotate", "BITCAST", "RESHAPE")
_OVERWRITING = ("ADD", "DIV", "DYNAMIC_UPDATE_SLICE", "MUL", "SOFTMAX", "SUB")


def _hides_readers(x: Value) -> bool:
    """Whether only `x` seems to need its memory, although a tensor that it is a view of does."""
    if x.shared:
        return False
    while x.op and x.op.name in _VIEWS:
        x = x.operands[0]
        if x.shared and x.op and x.op.name in _VIEWS + _OVERWRITING:
            return True
    return False


def copy_before_overwriting(node: Node) -> Sequence[Value] | None:
    if node.op.name not in _OVERWRITING:
        return None
    size = node.output.type.size
    copies = {
        x: builtin("SLICE", x.type, x, int32([0] * x.rank), int32(x.shape))
        for x in node.inputs[:2]
        if 1 < x.type.size == size and _hides_readers(x)
    }
    return node.op.apply(*(copies.get(x, x) for x in node.inputs)) if copies else None
