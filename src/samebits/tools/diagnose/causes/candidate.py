"""What a cause is, and what its function can inspect and edit."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samebits import layers
from samebits.ir import Array, kind_of
from samebits.layers import UNBOUNDED
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, scale_of
from samebits.tools.diagnose.graph.node_matching import (
    changed_attributes,
    matching_node,
    same_values,
)
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.measures import rms

_FEWEST_TO_FIT = 3  # with fewer values than this, some number would fit them by chance
_VALUES_PER_NUMBER = 5  # that are needed to fit several numbers at once
_MAX_FITTED = 1 << 16  # values that are used
_COUNTERPARTS = 4
_NEWTON_STEPS = 8


class Hypothesis(NamedTuple):
    """An edited subgraph. `claim` describes it, completing "B ...", as in "adds no bias".

    It is `fitted` if it estimated a number from the values that it must then reproduce.
    """

    claim: str
    subgraph: Subgraph
    fitted: bool = False


@dataclass(frozen=True)
class Cause:
    """`rule` proposes edits of a node, and the search tests them. `fix` is advice to the user.

    A `general` cause fits many faults, and is named only if no other one does.
    """

    name: str
    rule: Callable[[CandidateNode], Iterable[Hypothesis]]
    fix: str
    general: bool = False


def channel_constant(node: EditableNode) -> int | None:
    """The position of the node's operand that has one number for each channel, if any."""
    if node.is_linear:
        return 2
    if not isinstance(node.op, layers.Binary) or len(node.constants) != 1:
        return None
    ((at, constant),) = node.constants.items()
    return at if 1 < constant.values.size in constant.values.shape else None


def _kind(node: EditableNode) -> tuple[str, bool]:
    return node.op.name, bool(node.constants)


def _bias_terms(subgraph: Subgraph, first: EditableNode) -> list[tuple[EditableNode, int]]:
    """The (node, operand position) of each part of a bias, in the layer or in later additions."""
    terms: list[tuple[EditableNode, int]] = []
    for node in subgraph.fusable_chain(first):
        if node is not first and not isinstance(node.op, layers.Binary):
            continue
        at = channel_constant(node)
        if at is None or (isinstance(node.op, layers.Binary) and node.op.function != "add"):
            break
        if terms and node.constants[at].values.size != first.constants[terms[0][1]].values.size:
            break
        terms.append((node, at))
    return terms


def _total_bias(subgraph: Subgraph, first: EditableNode) -> ConstantOperand:
    terms = [node.constants[at] for node, at in _bias_terms(subgraph, first)]
    values, scale = sum(x.values.ravel() for x in terms), sum(np.ravel(x.scale) for x in terms)
    return ConstantOperand(np.asarray(values), np.asarray(scale), terms[-1].origin, terms[-1].error)


@dataclass(frozen=True, eq=False)
class CandidateNode:
    """A node that may be at fault, in a subgraph that fails its replay.

    A cause's function proposes hypotheses with `edit`, `with_weights` and `with_bias`. When two
    files are compared, `match` and `other_*` show what the other file has, which narrows the
    guesses. When a runner or a device is compared with its own file, they are None.
    """

    replay: Replay
    subgraph: Subgraph
    node: EditableNode

    def edit(self, claim: str, new: EditableNode | None = None, **changes: Any) -> Hypothesis:
        """Proposes `changes` to the fields of the node, or of `new` if that replaces it."""
        return Hypothesis(claim, self.subgraph.edited(self.node, new, **changes))

    @property
    def same_file(self) -> bool:
        """Whether a runner of this file produced the target, so there is no other to inspect."""
        return self.replay.other is None

    @cached_property
    def match(self) -> EditableNode | None:
        """The same node in the other file."""
        other = self.replay.other
        return matching_node(self.node, self.subgraph, other) if other else None

    @cached_property
    def unmatched_nodes(self) -> list[EditableNode]:
        """The other file's nodes of each kind that it has more of than this side."""
        theirs = self.replay.other.all_nodes if self.replay.other else []
        extra = Counter(map(_kind, theirs)) - Counter(map(_kind, self.subgraph.all_nodes))
        return list({_kind(x): x for x in theirs if _kind(x) in extra}.values())

    @cached_property
    def operators_differ(self) -> bool:
        sides = self.subgraph, self.replay.other or self.subgraph
        mine, theirs = (Counter(_kind(x) for x in side.all_nodes if x.computes) for side in sides)
        return mine != theirs

    @cached_property
    def counterparts(self) -> list[EditableNode]:
        """The `match`, or else the other file's nodes that might be it."""
        if self.match or self.replay.other is None:
            return [self.match] if self.match else []

        def key(x: EditableNode) -> object:
            return x.is_affine or x.op.name, [c.values.size for c in x.constants.values()]

        alike = (x for x in self.replay.other.all_nodes if key(x) == key(self.node))
        once = {tuple(c.origin for c in x.constants.values()) or x.op: x for x in alike}
        return list(once.values())[:_COUNTERPARTS]

    @cached_property
    def has_other_producers(self) -> bool:
        """Whether the other file has this node, but computes its operands by other operators."""
        if self.match is None or self.replay.other is None:
            return False
        return self.subgraph.producer_names(self.node) != self.replay.other.producer_names(
            self.match
        )

    @property
    def is_unchanged(self) -> bool:
        """Whether the other file has the same node, with no operands that could be exchanged."""
        node, match = self.node, self.match
        if match is None or node.is_view or node.body or changed_attributes(node.op, match.op):
            return False
        if self.has_other_producers or (node.variables[1:] and node.op.name not in ("Add", "Mul")):
            return False
        pairs = zip(node.constants.values(), match.constants.values())
        mine, theirs = (
            {x.clamp(True) for x in side.fusable_chain(first)} - {UNBOUNDED}
            for side, first in ((self.subgraph, node), (self.replay.other or self.subgraph, match))
        )
        return mine == theirs and all(same_values(*x) for x in pairs)

    def with_each_operand(
        self, claim: str, change: Callable[[Array], Array]
    ) -> Iterator[Hypothesis]:
        """Proposes to `change` each operand in turn that is no constant."""
        for at in range(len(self.node.inputs)):
            if at not in self.node.constants:
                yield self.edit(claim, before=change, before_at=at)

    @cached_property
    def x(self) -> Array:
        """The node's first operand, dequantised."""
        return self.subgraph.operand(self.node, self.replay.inputs)

    @property
    def input_scale(self) -> float:
        if self.replay.other and self.replay.other.quantizes_dynamically and self.node.is_linear:
            return float(self.x.max(initial=0) - self.x.min(initial=0)) / 255
        return scale_of(self.node.inputs[0]) or scale_of((self.match or self.node).inputs[0])

    @property
    def weights(self) -> ConstantOperand:
        return self.node.weights

    @cached_property
    def other_weights(self) -> ConstantOperand | None:
        if self.match is None or self.match.weights.values.size != self.weights.values.size:
            return None
        return self.match.weights.reshaped(self.weights.values.shape)

    @cached_property
    def weights_may_differ(self) -> bool:
        """False if the node has no weights, or the other file is known to have the same."""
        if not self.node.is_linear:
            return False
        return self.other_weights is None or not same_values(self.weights, self.other_weights)

    def could_have_weights(self, values: Array, scale: Array) -> bool:
        """Whether the other file, if there is one, has these weights to within rounding."""
        if (theirs := self.other_weights) is None:
            return True
        slack = scale + theirs.scale + 2e-3 * abs(values) + 1e-7
        return bool(np.all(abs(values - theirs.values) <= slack))

    def with_weights(self, claim: str, values: Array) -> Hypothesis:
        return self.edit(claim, self.node.with_constant(1, values))

    @cached_property
    def bias(self) -> ConstantOperand:
        return _total_bias(self.subgraph, self.node)

    @cached_property
    def other_bias(self) -> ConstantOperand | None:
        other = self.replay.other
        if self.match is None or other is None or not _bias_terms(other, self.match):
            return None
        theirs = _total_bias(other, self.match)
        return theirs if theirs.values.shape == self.bias.values.shape else None

    @cached_property
    def bias_may_differ(self) -> bool:
        if not _bias_terms(self.subgraph, self.node):
            return False
        return self.other_bias is None or not same_values(self.bias, self.other_bias)

    def with_bias(self, claim: str, values: Array, base: Subgraph | None = None) -> Hypothesis:
        subgraph = base or self.subgraph
        node, at = _bias_terms(subgraph, subgraph.node_for(self.node.original))[-1]
        held = node.constants[at].values
        rest = self.bias.values - held.ravel()
        changed = node.with_constant(at, (values - rest).reshape(held.shape))
        return Hypothesis(claim, subgraph.edited(node, changed))

    @cached_property
    def _baseline(self) -> Array | None:
        found = self.replay.evaluate(self.subgraph.unclamped())
        usable = found.shape == self.replay.target.shape and kind_of(found.dtype) == "f"
        return found if usable and self.replay.inside_range.sum() >= _FEWEST_TO_FIT else None

    def fit(self, unit: Hypothesis) -> float | None:
        """The multiple of the edit `unit` that best reproduces the target, by least squares."""
        amounts = self.fit_all([unit])
        return None if amounts is None else float(amounts[0])

    def fit_all(self, units: Sequence[Hypothesis]) -> Array | None:
        """As `fit`, for several edits whose effects add up."""
        where = np.flatnonzero(self.replay.inside_range)
        needed = _VALUES_PER_NUMBER * (len(units) - 1)
        if (baseline := self._baseline) is None or len(where) < needed:
            return None
        if len(where) > _MAX_FITTED:
            where = np.random.default_rng(0).choice(where, _MAX_FITTED)
        results = (self.replay.evaluate(unit.subgraph.unclamped()) for unit in units)
        with np.errstate(all="ignore"):
            *effects, wanted = (
                y.ravel()[where].astype(np.float64) - baseline.ravel()[where]
                for y in itertools.chain(results, [self.replay.target])
            )
        if not (np.isfinite(effects).all() and np.isfinite(wanted).all() and np.any(effects)):
            return None
        return np.asarray(np.linalg.lstsq(np.transpose(effects), wanted)[0])

    def solve(self, edited: Callable[[float], EditableNode], start: float) -> float | None:
        """The number for which the node `edited(number)` best gives the target, by Gauss-Newton."""
        if self._baseline is None:
            return None

        def residual(number: float) -> Array:
            found = self.replay.evaluate(self.subgraph.edited(self.node, edited(number)))
            with np.errstate(all="ignore"):
                apart = (found - self.replay.target)[self.replay.inside_range].astype(np.float64)
            return np.asarray(np.nan_to_num(apart, nan=1e30, posinf=1e30, neginf=1e30))

        number, apart = start, residual(start)
        first = rms(apart)
        for _ in range(_NEWTON_STEPS):
            # A share of an epsilon may be too small to show.
            nudge = 0.01 * number if abs(number) > 1e-5 else 1e-5
            if not (slope := (residual(number + nudge) - apart) / nudge).any():
                break
            step = float(slope @ apart / (slope @ slope))
            tries = ((number - x, residual(number - x)) for x in (step, step / 4))
            if (closer := next((x for x in tries if rms(x[1]) < 0.98 * rms(apart)), None)) is None:
                break
            number, apart = closer
        return number if rms(apart) < first / 2 else None

    def bias_bounds(self) -> tuple[Array, Array] | None:
        """The least and the greatest bias of each channel that would reproduce the target."""
        if (baseline := self._baseline) is None or baseline.shape[-1:] != self.bias.values.shape:
            return None
        target, rows = self.replay.target, (-1, baseline.shape[-1])
        wanted, slack = self.bias.values + target - baseline, self.replay.tolerance
        floor, ceiling = self.subgraph.final_clamp(saturating=True)
        low = np.where(target - slack > floor, wanted - slack, -np.inf)
        high = np.where(target + slack < ceiling, wanted + slack, np.inf)
        return low.reshape(rows).max(axis=0), high.reshape(rows).min(axis=0)

    def assuming(self, hypothesis: Hypothesis) -> CandidateNode:
        """The same node, once `hypothesis` has been applied."""
        subgraph = hypothesis.subgraph
        return CandidateNode(self.replay, subgraph, subgraph.node_for(self.node.original))

    @cached_property
    def channel_scales(self) -> Array | None:
        """The weights' scale for each output channel, from whichever side has several."""
        for weights in (self.weights, self.other_weights) if self.node.is_linear else ():
            if weights is not None and weights.scale.size > 1 and np.ptp(weights.scale):
                scales = np.broadcast_to(weights.scale, weights.values.shape)
                return scales.reshape(len(scales), -1)[:, 0]
        return None
