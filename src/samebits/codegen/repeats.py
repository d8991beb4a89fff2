"""Recognising a group that has been scheduled before, as most of a transformer's have."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields, is_dataclass

import numpy as np

from samebits import tosa
from samebits.codegen.fusion import Group
from samebits.ir import Value
from samebits.ir.sizes import structure

_COMPARED_BYTES = 1024  # a larger constant is a layer's own, so its group will not come again


def identify(group: Group) -> tuple[Hashable, list[Value]] | None:
    """A key for all that a schedule can see, and the group's tensors in the order of that key.

    Constants count by their bytes. A RESCALE also looks at the producer of its operand, which may
    be outside the group, so such a group has no key.
    """
    numbers: dict[Value, int] = {}

    def key_of(x: Value) -> Hashable:
        return _frozen((numbers.setdefault(x, len(numbers)), x.type, x.literal))

    nodes = group.all_nodes
    constants = (x.literal for node in nodes for x in node.inputs if x.literal is not None)
    if any(x.nbytes > _COMPARED_BYTES for x in constants):
        return None
    if any(isinstance(node.op, tosa.Rescale) for node in nodes):
        return None
    parts = [(_frozen(x.op), *map(key_of, (*x.inputs, *x.outputs))) for x in nodes]
    return (group.in_place, len(group.nodes), *parts), list(numbers)


def _frozen(thing: object) -> Hashable:
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, thing.tobytes()
    if isinstance(thing, tuple | list):
        return tuple(map(_frozen, thing))
    if is_dataclass(thing) and not isinstance(thing, type):
        return _frozen([type(thing), *(getattr(thing, x.name) for x in fields(thing))])
    return repr(thing) if isinstance(thing, float | np.floating) else structure(thing)
