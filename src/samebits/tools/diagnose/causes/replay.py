"""The replay: does a subgraph reproduce the values that the other side produced?"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from samebits import layers
from samebits.errors import SamebitsError
from samebits.ir import Array, Value, kind_of
from samebits.numerics.agreement import magnitudes
from samebits.tools.diagnose.capture.dumps.forms import DumpPrecision
from samebits.tools.diagnose.causes.tolerance import (
    bias_rounding,
    differently_rounded,
    dump_tolerance,
    float_coarseness,
    kernel_error,
    rounding_noise,
    rounding_tolerance,
)
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, limits_of, scale_of
from samebits.tools.diagnose.graph.layouts import LayoutMap
from samebits.tools.diagnose.graph.node_matching import equivalent_constants
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.packed_products import PackedDense
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.measures import FLOAT_AGREEMENT, distance, rms

SHAPE_ERRORS = (SamebitsError, ValueError, IndexError)
"""What an edit raises on a node whose shapes it does not fit. It is then skipped."""

_SCORING = 8e-9  # the `Subgraph.work` of comparing one value


def _rounds_unseen(subgraph: Subgraph) -> bool:
    """Whether it rounds in places that no tensor's scale shows.

    Two files are then compared without that rounding, which is far more exact than to allow for it.
    Whether the runner computes what the file says is tested separately.
    """
    return bool(float_coarseness(subgraph)) or any(
        x.is_hybrid or x.body for x in subgraph.all_nodes
    )


def _accuracy_levels(subgraph: Subgraph) -> set[int]:
    return {x.op.accuracy_level for x in subgraph.nodes if isinstance(x.op, PackedDense)}


def _showing_rounding(subgraph: Subgraph) -> Subgraph:
    for node in subgraph.nodes:
        if isinstance(node.op, PackedDense):
            subgraph = subgraph.edited(node, op=replace(node.op, shows_rounding=True))
    return subgraph


@dataclass(eq=False)
class Replay:
    """A test that `subgraph`, given `inputs`, gives `target`. The arrays are dequantised.

    `other` is the other file's subgraph that produced the target, or None if a runner of this file
    did. Where their ranges differ, saturation is no fault: `unclipped` is then the target before it
    saturated, and any value between the two is accepted. `weighted` has all the layers with weights
    in the file of `subgraph`.
    """

    subgraph: Subgraph
    inputs: Sequence[Array]
    target: Array
    tolerance: Array
    other: Subgraph | None = None
    unclipped: Array | None = None
    other_inputs: Sequence[Array] = ()
    weighted: Sequence[EditableNode] = ()
    _evaluations: int = field(default=0, init=False)

    @staticmethod
    def against_itself(
        subgraph: Subgraph,
        inputs: Sequence[Array],
        target: Array,
        precision: Mapping[Value, DumpPrecision],
    ) -> Replay:
        """Tests whether a runtime computed what its file says. `precision` is a dump's."""
        subgraph = subgraph.expanded() if subgraph.is_float else subgraph
        tolerance = rounding_tolerance(subgraph, inputs, target, subgraph)
        tolerance = tolerance + dump_tolerance(subgraph, inputs, target, precision)
        return Replay(subgraph, inputs, target, np.asarray(tolerance))

    @staticmethod
    def between(
        subgraph: Subgraph,
        inputs: Sequence[Array],
        other: Subgraph,
        other_inputs: Sequence[Array],
        target: Array,
        layout: LayoutMap | None,
    ) -> Replay:
        """Tests whether two files compute the same.

        `other` produced `target` from `other_inputs`, which are `inputs` in its own layout.
        `layout` converts its result to the layout of `subgraph`, and is None if their sizes differ.
        """
        subgraph, other = subgraph.expanded(), other.expanded()
        levels = [_accuracy_levels(x) for x in (subgraph, other)]
        if has_other_levels := all(levels) and levels[0] != levels[1]:
            subgraph, other = map(_showing_rounding, (subgraph, other))
        if has_other_levels or _rounds_unseen(other):
            target = other.evaluate(other_inputs)
        subgraph, mine, theirs = _with_shared_constants(subgraph, inputs, other)
        tolerance = rounding_tolerance(other, other_inputs, target, subgraph, theirs)
        tolerance = tolerance + kernel_error(other, other_inputs, target)
        unclipped = None
        if kind_of(target.dtype) == "f" and _have_other_ranges(subgraph, other):
            unclipped = _before_saturation(other, other_inputs, target)
        if layout is None:
            return Replay(subgraph, inputs, target, tolerance, other, unclipped, other_inputs)
        if tolerance.ndim:
            tolerance = layout(np.broadcast_to(tolerance, target.shape))
        noise = rounding_noise(subgraph, inputs, mine, tensors=not scale_of(other.output))
        tolerance = tolerance + bias_rounding(subgraph) + noise
        if unclipped is not None:
            if (unknown := _saturated_inside(other, other_inputs)) is not None:
                tolerance = np.where(layout(unknown), np.inf, tolerance)
            if (unknown := _saturated_inside(subgraph, inputs)) is not None:
                tolerance = np.where(unknown, np.inf, tolerance)
        unclipped = None if unclipped is None else layout(unclipped)
        return Replay(subgraph, inputs, layout(target), tolerance, other, unclipped, other_inputs)

    def evaluate(self, subgraph: Subgraph, saturating: bool = True) -> Array:
        """The result of an edited `subgraph` on the inputs."""
        self._evaluations += 1
        return subgraph.evaluate(self.inputs, saturating)

    @property
    def work(self) -> float:
        """What has gone into evaluating edits and scoring them, in units of `Subgraph.work`."""
        return self._evaluations * (self.subgraph.work + _SCORING * self.target.size)

    def gap(self, subgraph: Subgraph | None = None) -> Array | None:
        """Each value's error, for an edited `subgraph` if given. None if the shapes differ."""
        subgraph = subgraph or self.subgraph
        try:
            found = self.evaluate(subgraph)
            if found.shape != self.target.shape:
                return None
            if self.unclipped is None:
                return distance(found, self.target)
            free = self.evaluate(subgraph, saturating=False)
        except SHAPE_ERRORS:
            if subgraph is self.subgraph:
                raise
            return None
        low, high = np.minimum(self.target, self.unclipped), np.maximum(self.target, self.unclipped)
        nearest = np.clip(low, np.minimum(found, free), np.maximum(found, free))
        return distance(nearest, np.clip(nearest, low, high))

    def score(self, subgraph: Subgraph | None = None) -> tuple[bool, float]:
        """Whether every value is within tolerance, and the RMS of gap / tolerance."""
        if (gap := self.gap(subgraph)) is None:
            return False, math.inf
        slack = sum(node.slack for node in (subgraph or self.subgraph).all_nodes)
        with np.errstate(all="ignore"):
            shares = np.minimum(gap / np.maximum(self.tolerance, 1e-30), 1e30)
        return bool(np.all(gap <= self.tolerance + slack)), rms(shares)

    def passes(self) -> bool:
        """Whether the unedited subgraph gives the target.

        One that works on raw integers cannot run on another file's values. It passes here, and is
        tested by the replay in the other direction.
        """
        if self.other and self.subgraph.uses_raw_integers and not self.other.uses_raw_integers:
            return True
        return self.score()[0] or self._passes_exactly()

    def _passes_exactly(self) -> bool:
        """Whether the file's exact integer arithmetic gives the target."""
        subgraph = self.subgraph
        if subgraph.output.shape != self.target.shape or subgraph.is_float:
            return False
        found = subgraph.evaluate_exactly(self.inputs)
        return bool(np.all(distance(found, self.target) <= self.tolerance))

    def agrees_as_floats(self) -> bool:
        """Whether the gap is within the wider tolerance at which two float results agree."""
        bound = FLOAT_AGREEMENT * magnitudes(self.target) + 1e-6
        gap = self.gap()
        return gap is not None and bool(np.all(gap <= np.maximum(self.tolerance, bound)))

    @cached_property
    def inside_range(self) -> Array:
        """A mask of the target's values that are not saturated or at either extreme."""
        if not (finite := self.target[np.isfinite(self.target)]).size:
            return np.zeros(self.target.shape, bool)
        inside = (self.target > finite.min()) & (self.target < finite.max())
        return np.asarray(inside & (self.unclipped is None or self.unclipped == self.target))


def _with_shared_constants(
    subgraph: Subgraph, inputs: Sequence[Array], other: Subgraph
) -> tuple[Subgraph, list[ConstantOperand], list[ConstantOperand]]:
    """`subgraph` with the constants of `other` where only their rounding differs.

    That leaves their error out. Also returns each side's constants whose rounding still counts.
    """
    mine, theirs = differently_rounded(subgraph, other), differently_rounded(other, subgraph)
    shared = set()
    for node, at, match in list(equivalent_constants(subgraph, inputs, other)):
        own, current = node.constants[at], subgraph.node_for(node.original)
        adopted = current.with_constant(at, match.values.reshape(own.values.shape))
        subgraph = subgraph.edited(node, adopted)
        shared |= {own.origin, match.origin}
    mine, theirs = ([c for c in side if c.origin not in shared] for side in (mine, theirs))
    return subgraph, mine, theirs


def _before_saturation(source: Subgraph, inputs: Sequence[Array], target: Array) -> Array:
    """`target`, plus what the range of its type clipped off."""
    free, clipped = source.evaluate(inputs, saturating=False), source.evaluate(inputs)
    with np.errstate(invalid="ignore"):  # a mask puts the same infinities in both
        unclipped = np.where(free == clipped, target, target + (free - clipped))
    if source.uses_raw_integers:  # the amount that it clipped off is unknown
        (low, high), half = limits_of(source.output.type), scale_of(source.output) / 2
        unclipped[target < low + half], unclipped[target > high - half] = -np.inf, np.inf
    return unclipped


def _saturated_inside(subgraph: Subgraph, inputs: Sequence[Array]) -> Array | None:
    """The results that saturation between two layers with weights has changed, if it can.

    Equalised layers are compared as one, and their range hides the clamp that lies between them.
    """
    linear = [node for node in subgraph.nodes if node.is_linear]
    inner = [node for node in linear[:-1] if node.limits.low == 0]
    if not inner:
        return None
    free = functools.reduce(lambda x, node: x.edited(node, limits=layers.RELU), inner, subgraph)
    return np.asarray(free.evaluate(inputs) != subgraph.evaluate(inputs))


def _have_other_ranges(a: Subgraph, b: Subgraph) -> bool:
    """Whether one may saturate where the other does not, without that being a fault."""
    if not math.isclose(scale_of(a.output), scale_of(b.output), rel_tol=1e-5):
        return True
    return not scale_of(a.output) and any(map(scale_of, a.results + b.results))
