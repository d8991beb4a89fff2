"""Einsum, as matrix products from left to right."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from samebits import tosa
from samebits.errors import require
from samebits.formats.ops import arrays
from samebits.formats.ops.arithmetic import matmul, mul, widened
from samebits.ir import Value, constant

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


@dataclass(frozen=True)
class Term:
    """A tensor with a label for each axis. The axes of an ellipsis are labelled ..., "-2", "-1"."""

    value: Value
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, *groups: Sequence[str]) -> Value:
        """The tensor, transposed and reshaped to one axis for each group of labels."""
        moved = tosa.transpose(self.value, (self.labels.index(x) for g in groups for x in g))
        return tosa.reshape(moved, (math.prod(self.sizes(group)) for group in groups))

    def summed_except(self, needed: Collection[str]) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        axes = [axis for axis in axes if self.value.shape[axis] != 1]
        kept = [label for label in self.labels if label in needed]
        return Term(tosa.reshape(tosa.reduce("SUM", self.value, axes), self.sizes(kept)), kept)


def _labels(text: str, rank: int) -> list[str]:
    require(_TERM.fullmatch(text), f"{text!r} is not a term of an equation")
    before, dots, after = text.partition("...")
    spread = rank - len(before + after)
    require(spread >= 0 if dots else spread == 0, f"{text!r} does not fit a tensor of rank {rank}")
    return [*before, *map(str, range(-spread, 0)), *after]


def _diagonal(x: Value, labels: list[str]) -> Term:
    """Take the diagonal of axes that share a label, so that no label is left twice."""
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first = labels.index(label)
        second, size = labels.index(label, first + 1), x.shape[first]
        require(x.shape[second] == size, f"the axes labelled {label} differ in size")
        shape = arrays.with_size(arrays.without_axis(x.shape, second), first, size * size)
        square = tosa.reshape(arrays.move_axis(x, second, first + 1), shape)
        x = arrays.gather(square, constant(np.arange(size) * (size + 1)), first)
        labels = labels[:second] + labels[second + 1 :]
    return Term(x, labels)


def _contracted(a: Term, b: Term, needed: Collection[str]) -> Term:
    a, b = a.summed_except({*needed, *b.labels}), b.summed_except({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    require(a.sizes(shared) == b.sizes(shared), "axes with one label differ in size")
    leading = [batch] if batch else []
    left, right = a.arranged(*leading, rows, inner), b.arranged(*leading, inner, columns)
    product = matmul(left, right) if inner else mul(left, right)
    shape = a.sizes(batch + rows) + b.sizes(columns)
    return Term(tosa.reshape(product, shape), batch + rows + columns)


def einsum(equation: str, first: Value, *others: Value) -> Value:
    operands = [widened(x) for x in (first, *others)]
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") == len(others), "the equation needs one term for each input")
    labels = [_labels(text, x.rank) for text, x in zip(left.split(","), operands)]
    counts = Counter(label for term in labels for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if counts[x] == 1 and x.isalpha()))
    spread = sum(not label.isalpha() for label in counts) if "..." in right else 0
    output = _labels(right, len(right.replace("...", "")) + spread)
    require(len(set(output) & set(counts)) == len(output), "the output's labels do not fit")

    # An axis of size one broadcasts, which is the same as not being there.
    terms = []
    for term in map(_diagonal, operands, labels):
        terms.append(term.summed_except([x for x in term.labels if term.sizes([x]) != [1]]))
    result = terms[0]
    for at in range(1, len(terms)):
        later = (label for term in terms[at + 1 :] for label in term.labels)
        result = _contracted(result, terms[at], {*output, *later})
    result = result.summed_except(output)
    y = result.arranged(*([label] if label in result.labels else [] for label in output))
    return tosa.cast(y, first.dtype)
