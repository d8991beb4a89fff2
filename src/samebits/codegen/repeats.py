"""Recognising a group that has been scheduled before, as most of a transformer's have."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields, is_dataclass

import numpy as np

from samebits import tosa
from samebits.codegen.constants.narrow import narrowest
from samebits.codegen.graph.fusion import Group
from samebits.codegen.operators.elements import ignores_zeros, sole_value
from samebits.ir import Value, kind_of
from samebits.ir.sizes import structure

_COMPARED_BYTES = 1024  # a larger constant is a layer's own, so its group will not come again


def parameters_of(group: Group) -> tuple[Value, ...]:
    """The large float weights, and the bias, of the group's product. Layers differ only in those.

    Integer weights decide code, since they bound the sums. Packed ones do not.
    """
    anchor = group.anchor
    if anchor is None or not isinstance(anchor.op, tosa.Conv | tosa.MatMul | tosa.PackedMatMul):
        return ()
    weights, *_ = found = anchor.inputs[1:]
    read = [x for node in group.all_nodes for x in node.inputs]
    is_own = all(x.literal is not None and read.count(x) == 1 for x in found)
    is_large = is_own and weights.type.nbytes > _COMPARED_BYTES
    is_packed = isinstance(anchor.op, tosa.PackedMatMul)
    return found if is_large and (weights.dtype.is_float or is_packed) else ()


def identify(group: Group) -> tuple[Hashable, list[Value]] | None:
    """A key for all that a schedule can see, and the group's tensors in the order of that key.

    Constants count by their bytes, except `parameters_of` the group that hold several numbers. A
    RESCALE also looks at the producer of its operand, which may be outside the group, so such a
    group has no key.
    """
    numbers: dict[Value, int] = {}
    nodes, parameters = group.all_nodes, parameters_of(group)
    constants = {x: x.literal for node in nodes for x in node.inputs if x.literal is not None}
    for x in parameters:
        if (number := sole_value(constants.pop(x))) is not None:
            constants[x] = np.array(number)

    def key_of(x: Value) -> Hashable:
        return _frozen((numbers.setdefault(x, len(numbers)), x.type, constants.get(x)))

    if any(x.nbytes > _COMPARED_BYTES for x in constants.values()):
        return None
    if any(isinstance(node.op, tosa.Rescale) for node in nodes):
        return None
    parts = [(_frozen(x.op), *map(key_of, (*x.inputs, *x.outputs))) for x in nodes]
    if parameters and group.anchor and isinstance(group.anchor.op, tosa.PackedMatMul):
        parts.append((narrowest(np.asarray(parameters[1].literal), large=0),))
    elif parameters and group.anchor:
        parts.append((narrowest(np.asarray(parameters[0].literal)), ignores_zeros(group.anchor)))
    return (group.in_place, len(group.nodes), *parts), list(numbers)


def _frozen(thing: object) -> Hashable:
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, thing.tobytes()
    if isinstance(thing, tuple | list):
        return tuple(map(_frozen, thing))
    if is_dataclass(thing) and not isinstance(thing, type):
        return _frozen([type(thing), *(getattr(thing, x.name) for x in fields(thing))])
    is_float = isinstance(thing, float | np.generic) and kind_of(np.asarray(thing).dtype) == "f"
    return repr(thing) if is_float else structure(thing)
