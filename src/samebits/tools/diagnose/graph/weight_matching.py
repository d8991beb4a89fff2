"""Recognising a layer in the other file by its weights, whatever comes before it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from samebits.ir import Array, Shape, Value
from samebits.tools.diagnose.graph.network import EditableNetwork

_ROWS = 256  # of the weights, that are looked at
_ALIKE = 0.98  # the least correlation between two roundings of the same weights

Kind = tuple[Shape, int]


def _fingerprint(weights: Array) -> Array:
    """Each output channel's sum, which does not depend on the order of its inputs. Of length 1."""
    rows = weights[:_ROWS]
    sums = rows.sum(axis=tuple(range(1, rows.ndim)), dtype=np.float64)
    return np.asarray(sums / (np.linalg.norm(sums) or 1))


def _by_kind(network: EditableNetwork, boundaries: list[Value]) -> dict[Kind, dict[Value, Array]]:
    """The end of each layer that has weights or a table, by their size and the result's."""
    found: dict[Kind, dict[Value, Array]] = defaultdict(dict)
    seen = set()
    for value in boundaries:
        node = network.anchor_of(value)
        if node and (node.is_linear or node.is_lookup) and node not in seen:
            seen.add(node)
            weights = node.weights.values if node.is_linear else node.constants[0].values[0]
            found[(len(weights), weights.size), value.type.size][value] = _fingerprint(weights)
    return found


def match_by_weights(
    a: EditableNetwork, b: EditableNetwork, ends: tuple[list[Value], list[Value]]
) -> dict[Value, Value]:
    """For the `ends` of B's layers, those of A with the same weights, or the only ones left."""
    found, of_a = {}, _by_kind(a, ends[0])
    for kind, theirs in _by_kind(b, ends[1]).items():
        if not (mine := of_a.get(kind)):
            continue
        alike = np.stack(list(theirs.values())) @ np.stack(list(mine.values())).T >= _ALIKE
        alone = np.outer(alike.sum(axis=1) == 1, alike.sum(axis=0) == 1) & alike
        left = np.outer(~alike.any(axis=1), ~alike.any(axis=0))
        for row, column in np.argwhere(alone | left if left.sum() == 1 else alone):
            found[list(theirs)[row]] = list(mine)[column]
    return found
