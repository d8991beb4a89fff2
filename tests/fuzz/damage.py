"""Ways to damage a file, whatever its format.

Most random bytes only upset a parser. So a file is usually parsed into a tree of tables and lists,
edited there and written again, which lets the damage reach the operators, passes and back ends.
"""

import contextlib
import math
import struct
from collections import defaultdict
from collections.abc import MutableSequence

import numpy as np
from google.protobuf.message import Message

SMALL = [0, 0, 1, 1, 2, 3, 4, 5, 7, -1, -1, -2, -3]
EDGES = [13, 32, 127, 128, 255, 256, -128, -129, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, 2.5, -1.0, 1e-9, 1e-44, 1e9, 3e38, math.inf, -math.inf, math.nan]
WORDS = ["", "x", "\0", "SAME_UPPER", "VALID", "linear", "cubic", "reflect", "reverse", "none"]
CANNOT_BE_WRITTEN = (AttributeError, KeyError, OverflowError, TypeError, ValueError, struct.error)


def damage_bytes(content, rng):
    data, at = bytearray(content or b"\0"), rng.randrange(len(content) or 1)
    match rng.randrange(8):
        case 0:
            del data[max(at, 8) :]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2 | 3:
            data[at] = rng.choice(SMALL + EDGES) & 0xFF
        case 4:
            other = rng.randrange(len(data))
            data[at : at + 4] = data[other : other + 4]
        case _:  # FlatBuffers keeps its sizes, indices and offsets in aligned 32-bit words
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", rng.choice(SMALL + EDGES) % 2**32)
    return bytes(data)


class MessageFields:
    """A protobuf message as a dict."""

    def __init__(self, message):
        self.message = message

    def __getitem__(self, name):
        return getattr(self.message, name)

    def __setitem__(self, name, value):
        self.message.ClearField(name) if value is None else setattr(self.message, name, value)


def members(item):
    """Something to index that holds the parts of `item`, and its keys."""
    if isinstance(item, Message):
        return MessageFields(item), [field.name for field, _ in item.ListFields()]
    if isinstance(item, MutableSequence):
        return item, range(len(item))
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    return fields, list(fields)


def places(tree):
    """Each (holder, key) in `tree`, by the name of its field. A list's items share a name."""
    found, pending = defaultdict(list), [("", tree)]
    while pending:
        path, item = pending.pop()
        holder, keys = members(item)
        for key in keys:
            value = holder[key]
            if isinstance(value, np.ndarray | tuple):
                is_bytes = getattr(value, "dtype", None) == np.uint8
                holder[key] = value = value.tobytes() if is_bytes else np.array(value).tolist()
            name = key if isinstance(key, str) else f"{path}[]"
            if value is not None:
                found[name].append((holder, key))
                if not isinstance(value, int | float | str | bytes):
                    pending.append((name, value))
    return found


def other_number(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return rng.choice([*FLOATS, -value, value * 300, value / 300])
    return rng.choice(rng.choice([SMALL, SMALL, EDGES, [value - 1, value + 1, 2 * value, -value]]))


def edit_list(items, rng):
    at = rng.randrange(len(items) or 1)
    match rng.randrange(4) if items else None:
        case 0:
            del items[at]
        case 1:
            del items[at:]
        case 2:
            items.insert(at, rng.choice(items))
        case 3:
            items.reverse()


def edit_place(holder, key, peers, rng):
    """`peers` are the places of the same name."""
    value = holder[key]
    peer = rng.choice([x[name] for x, name in peers if type(x[name]) is type(value)])
    if isinstance(value, MutableSequence) and rng.random() < 0.9:
        edit_list(value, rng)
    elif isinstance(value, int | float):
        holder[key] = other_number(value, rng) if rng.random() < 0.8 else peer
    elif isinstance(value, str | bytes):
        word = rng.choice(WORDS)
        others = [word] if isinstance(value, str) else [word.encode(), damage_bytes(value, rng)]
        holder[key] = rng.choice([peer, *others])
    else:
        holder[key] = None


def edit_elements(data, dtype, rng):
    """Sizes, axes, indices and scales are often the contents of a constant."""
    array = np.frombuffer(data, dtype, len(data) // dtype.itemsize).copy()
    if array.size:
        at = rng.randrange(array.size)
        array[at] = np.array(other_number(array[at].item(), rng)).astype(dtype)
    return array.tobytes()


def tables_with(found, field):
    return [holder for holder, _ in found[field]]


class Editor:
    """Edits one format's files as trees. A subclass gives `parse`, `write` and the fields' names.

    `TELLING` names the fields that deserve more than their share of the edits.
    """

    SIZES = TYPES = TELLING = ()

    def damage(self, content, rng):
        while True:
            with contextlib.suppress(*CANNOT_BE_WRITTEN), np.errstate(all="ignore"):
                tree = self.parse(content)
                for _ in range(rng.choice([1, 1, 1, 2, 3])):
                    rng.choice(self.edits())(tree, places(tree), rng)
                if (damaged := self.write(tree)) != content:
                    return damaged

    def any_field(self, tree, found, rng):
        peers = rng.choice([x for x in found.values() if x])
        edit_place(*rng.choice(peers), peers, rng)

    def telling_field(self, tree, found, rng):
        if peers := [place for name in self.telling(found) for place in found[name]]:
            edit_place(*rng.choice(peers), peers, rng)

    def telling(self, found):
        return self.TELLING

    def every_equal(self, found, names, change, rng):
        """An edit that keeps the tensors consistent with each other gets further."""
        if peers := [place for name in names for place in found[name]]:
            holder, key = rng.choice(peers)
            old, new = holder[key], change(holder[key])
            for holder, key in peers:
                holder[key] = new if holder[key] == old else holder[key]

    def resize(self, tree, found, rng):
        self.every_equal(found, self.SIZES, lambda size: abs(other_number(size, rng)), rng)

    def retype(self, tree, found, rng):
        self.every_equal(found, self.TYPES, lambda _: rng.randrange(18), rng)

    def reshape(self, tree, found, rng):
        if found[name := self.SHAPE]:
            holder, key = rng.choice(found[name])
            edit_list(holder[key], rng)

    def edits(self):
        general = self.any_field, self.telling_field, self.resize, self.retype, self.reshape
        return *general, self.telling_field, self.resize, *[self.constant] * 2, self.operator
