"""What a reader needs as Python values: shapes, axes, modes and other constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from samebits.errors import ConstantCheckError, InputError, InvalidModelError, require, support
from samebits.errors.advice import advice
from samebits.formats.staging import DataSizeError, is_staged
from samebits.ir import Array, Node, PerElement, Shape, Value
from samebits.ir.graph import MAX_SHAPE_ELEMENTS, nodes_between

T = TypeVar("T")


class NeedsValuesError(InputError):
    """The graph cannot be built until the values of these inputs are known."""

    def __init__(self, names: Sequence[str]):
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model's shapes depend on {listed}. " + advice("freeze with --const NAME=VALUE")


def refuse_failing_constants(nodes: Iterable[Node]) -> None:
    """A check that a constant fails would end every run, so say so at once."""
    from samebits.tosa import Check  # a cached program starts without the operators

    for node in nodes:
        if isinstance(node.op, Check) and (data := node.inputs[1].literal) is not None:
            if data.size and not node.op.passes(data) and (error := node.op.failure(data)):
                raise ConstantCheckError(
                    f"{error.finding} The value is a constant, or follows from the inputs' shapes "
                    "or from a frozen input. Correct those, or else the model."
                )


def constant_value(value: Value, role: str) -> Array:
    """The contents of an operand that must be known before the model runs."""
    if value.data is not None:
        return value.data
    refuse_failing_constants(nodes := nodes_between([], [value]))
    ancestors = [value, *(x for node in nodes for x in node.inputs)]
    roots = dict.fromkeys(x for x in ancestors if x.node is None and not x.is_constant)
    names = [x.label.name for x in roots if x.label and x.type.size <= MAX_SHAPE_ELEMENTS]
    if not names or len(names) != len(roots):
        raise DataSizeError(f"{role} computed from the input's data")
    raise NeedsValuesError(names)


def size_value(value: Value, role: str) -> Array:
    """Like `constant_value`, for numbers that may be sizes that vary.

    If they follow from small inputs by integer arithmetic, a session makes symbols of those inputs.
    Symbols cannot follow any other computation, so that must run in an earlier stage.
    """
    # A cached program starts without the operators.
    from samebits.numerics.on_sizes import Ratio
    from samebits.tosa import Check, Movement

    if (sizes := value.sizes) is not None and not any(isinstance(x, Ratio) for x in sizes.flat):
        return sizes
    if is_staged() and not value.is_constant:
        refuse_failing_constants(nodes := nodes_between([], [value]))
        for node in (node for node in nodes if not isinstance(node.op, Movement | Check)):
            if not (isinstance(node.op, PerElement) and node.inputs[-1].dtype.is_integer):
                raise DataSizeError(f"{role} computed from the input's data")
    return constant_value(value, role)


def constant_integers(value: Value, role: str) -> Shape:
    """They may be sizes that vary."""
    require(value.dtype.is_integer, f"{role} must be integers, not {value.dtype}")
    return tuple(size_value(value, role).ravel().tolist())


def constant_integer(value: Value, role: str) -> int:
    require(value.type.size == 1, f"{role} must be one value")
    return constant_integers(value, role)[0]


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return int(axis) % rank


def normalized_axes(axes: Iterable[int], rank: int) -> Shape:
    found = tuple(normalized_axis(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"the axes {list(found)} repeat")
    return found


def chosen(options: Mapping[str, T], attribute: str, choice: str) -> T:
    """What a string attribute selects. Any other value is refused."""
    support(choice in options, f"{attribute} {choice!r}")
    return options[choice]


def check_choice(attribute: str, choice: str, *options: str) -> None:
    chosen(dict.fromkeys(options), attribute, choice)
