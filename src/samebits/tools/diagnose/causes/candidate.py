"""What a cause is, and what its function can inspect and edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samebits import layers
from samebits.ir import Array
from samebits.tools.diagnose.causes.replay import Replay
from samebits.tools.diagnose.graph.dequantized import Constant, scale_of
from samebits.tools.diagnose.graph.node_matching import matching_node, same_values
from samebits.tools.diagnose.graph.subgraphs import EditableNode, Subgraph

_FEWEST_TO_FIT = 3  # with fewer values than this, some number would fit them by chance


class Hypothesis(NamedTuple):
    """An edited subgraph. `claim` describes it, completing "B ...", as in "adds no bias".

    It is `fitted` if it estimated a number from the values that it must then reproduce.
    """

    claim: str
    subgraph: Subgraph
    fitted: bool = False


@dataclass(frozen=True)
class Cause:
    """`rule` proposes edits of a node, and the search tests them. `fix` is advice to the user."""

    name: str
    rule: Callable[[CandidateNode], Iterable[Hypothesis]]
    fix: str


def channel_constant(node: EditableNode) -> int | None:
    """The position of the node's operand that has one number for each channel, if any."""
    if node.is_linear:
        return 2
    if not isinstance(node.op, layers.Binary) or len(node.constants) != 1:
        return None
    ((at, constant),) = node.constants.items()
    return at if constant.values.size in constant.values.shape else None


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


def _total_bias(subgraph: Subgraph, first: EditableNode) -> Constant:
    terms = [node.constants[at] for node, at in _bias_terms(subgraph, first)]
    values, scale = sum(x.values.ravel() for x in terms), sum(np.ravel(x.scale) for x in terms)
    return Constant(np.asarray(values), np.asarray(scale), terms[-1].origin)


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
    def x(self) -> Array:
        """The node's first operand, dequantised."""
        return self.subgraph.operand(self.node, self.replay.inputs)

    @property
    def input_scale(self) -> float:
        return scale_of(self.node.inputs[0]) or scale_of((self.match or self.node).inputs[0])

    @property
    def weights(self) -> Constant:
        return self.node.weights

    @cached_property
    def other_weights(self) -> Constant | None:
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
        slack = scale + theirs.scale + 1e-3 * abs(values)
        return bool(np.all(abs(values - theirs.values) <= slack))

    def with_weights(self, claim: str, values: Array) -> Hypothesis:
        return self.edit(claim, self.node.with_constant(1, values))

    @cached_property
    def bias(self) -> Constant:
        return _total_bias(self.subgraph, self.node)

    @cached_property
    def other_bias(self) -> Constant | None:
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
        found = self.subgraph.unclamped().evaluate(self.replay.inputs)
        usable = found.shape == self.replay.target.shape and found.dtype.kind == "f"
        return found if usable and self.replay.inside_range.sum() >= _FEWEST_TO_FIT else None

    def fit(self, unit: Hypothesis) -> float | None:
        """The multiple of the edit `unit` that best reproduces the target, by least squares."""
        if (baseline := self._baseline) is None:
            return None
        where = self.replay.inside_range
        edited = unit.subgraph.unclamped().evaluate(self.replay.inputs)
        effect = (edited - baseline)[where].astype(np.float64)
        with np.errstate(all="ignore"):
            amount = float(effect @ (self.replay.target - baseline)[where] / (effect @ effect))
        return amount if np.isfinite(amount) else None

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
