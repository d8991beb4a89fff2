"""A run of layers cut out of a model graph, in a form that a hypothesis can edit."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samebits import layers, tosa
from samebits.ir import Array, Graph, Node, Op, Value
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.quantize import QuantizationChange
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph.dequantized import Constant, compute, limits_of, replay

_AFFINE = ("add", "sub", "mul", "div")

Observer = Callable[["Step", Value, Array], Array]
"""Sees each result of a step, and returns what to go on with."""


@dataclass(frozen=True, eq=False)
class Step:
    """One node on real numbers: `before`, `op`, `after`, then the activation and the limits.

    `constants` holds the operands that depend on no input, by position. `after` takes the result
    and the first operand. `slack` is for a hypothesis that has a rounding of its own.
    """

    node: Node
    op: Op
    constants: Mapping[int, Constant]
    activation: Bounds
    limits: Bounds
    before: Callable[[Array], Array] | None = None
    after: Callable[[Array, Array], Array] | None = None
    slack: float = 0.0

    @property
    def is_view(self) -> bool:
        """Whether it only rearranges one tensor."""
        moves = isinstance(self.op, tosa.Movement | tosa.Annotate)
        return moves and len(self.node.inputs) - len(self.constants) == 1

    @property
    def is_light(self) -> bool:
        """Whether converters commonly fuse it into the layer before it."""
        affine = isinstance(self.op, layers.Binary) and self.op.function in _AFFINE
        return isinstance(self.op, QuantizationChange | layers.Clip) or (
            affine and bool(self.constants)
        )

    @property
    def computes(self) -> bool:
        """Whether it changes the real numbers by more than a rounding."""
        return not (self.is_view or isinstance(self.op, QuantizationChange))

    @property
    def is_anchor(self) -> bool:
        return not (self.is_view or self.is_light)

    @property
    def is_linear(self) -> bool:
        return isinstance(self.op, layers.Linear) and {1, 2} <= self.constants.keys()

    def clamp(self, saturating: bool) -> Bounds:
        """Without `saturating`, only those limits count that a quantiser uses as an activation."""
        low, high = self.limits
        if not saturating and _keeps_sign(self.node):
            return self.activation
        if not saturating:
            high = high if low == 0 and math.isclose(high, 6, rel_tol=1e-3) else math.inf
            low = low if low == 0 else -math.inf
        return self.activation.then(Bounds(low, high))

    def with_constant(self, position: int, real: Array) -> Step:
        old = self.constants[position]
        new = replace(old, real=np.asarray(real, old.real.dtype))
        return replace(self, constants={**self.constants, position: new})


def _keeps_sign(node: Node) -> bool:
    """Whether the result cannot be negative anyway, so that a range from zero is no ReLU."""
    op = node.op
    monotonic = isinstance(
        op, layers.Pooling | layers.Mean | layers.ImageResize | QuantizationChange
    ) or (isinstance(op, layers.Binary) and op.function in ("add", "mul", "maximum", "minimum"))
    return monotonic and all(limits_of(x.type).low == 0 for x in node.inputs)


@dataclass(frozen=True, eq=False)
class Segment:
    """The steps that compute `output` from `inputs`. There are none if it is an input itself."""

    inputs: tuple[Value, ...]
    output: Value
    steps: tuple[Step, ...]
    profile: Profile

    @property
    def anchors(self) -> list[Step]:
        return [step for step in self.steps if step.is_anchor]

    @property
    def main(self) -> Step | None:
        """The step that a person would call the segment by."""
        working = self.anchors or [step for step in self.steps if step.is_light] or self.steps
        return working[-1] if working else None

    @property
    def is_float(self) -> bool:
        """Whether nothing in it rounds to an integer."""
        nodes = [step.node for step in self.steps]
        hybrid = any(x.quantization for node in nodes for x in node.inputs)
        return not hybrid and all(y.dtype.is_float for node in nodes for y in node.outputs)

    @property
    def strips_scales(self) -> bool:
        """Whether it computes on the bare integers of a quantised tensor."""
        nodes = (step.node for step in self.steps if isinstance(step.op, tosa.Annotate))
        return any(node.output.quantization is None for node in nodes)

    def step_for(self, node: Node) -> Step:
        return next(step for step in self.steps if step.node is node)

    def edited(self, step: Step, new: Step | None = None, **changes: Any) -> Segment:
        """With `new`, or else `step` with `changes`, in place of the step for the same node."""
        steps = (replace(new or s, **changes) if s.node is step.node else s for s in self.steps)
        return replace(self, steps=tuple(steps))

    def following(self, step: Step) -> list[Step]:
        """`step`, and then the views and light steps that its result goes through."""
        chain = [step]
        for later in self.steps:
            if not later.is_anchor and chain[-1].node.outputs[0] in later.node.inputs:
                chain.append(later)
        return chain

    @property
    def last_steps(self) -> list[Step]:
        """The last step that changes a value, and those after it, which can only clamp."""
        chain = self.following(self.main) if self.main else []
        shifts = [at for at, step in enumerate(chain) if isinstance(step.op, layers.Binary)]
        return chain[max(shifts, default=0) :]

    def final_clamp(self, saturating: bool) -> Bounds:
        clamps = (step.clamp(saturating) for step in self.last_steps)
        return functools.reduce(Bounds.then, clamps, UNBOUNDED)

    def unclamped(self, steps: Collection[Step]) -> Segment:
        segment = self
        for step in steps:
            segment = segment.edited(step, activation=UNBOUNDED, limits=UNBOUNDED)
        return segment

    def evaluate(
        self, inputs: Sequence[Array], saturating: bool = True, observe: Observer | None = None
    ) -> Array:
        """The output in real numbers. Nothing is rounded on the way."""
        arrays = dict(zip(self.inputs, inputs, strict=True))
        last_reader = {x: step for step in self.steps for x in step.node.inputs}
        for step in self.steps:
            operands = [
                step.constants[at].real if at in step.constants else arrays[x]
                for at, x in enumerate(step.node.inputs)
            ]
            for value, y in zip(step.node.outputs, self._results(step, operands, saturating)):
                arrays.setdefault(value, observe(step, value, y) if observe else y)
            for x in step.node.inputs:
                if last_reader[x] is step and x is not self.output:
                    arrays.pop(x, None)
        return arrays[self.output]

    def _results(self, step: Step, operands: list[Array], saturating: bool) -> list[Array]:
        with np.errstate(all="ignore"):
            if step.before:
                operands[0] = step.before(operands[0])
            first, *others = compute(step.node, step.op, operands, self.profile)
            if first.size == (tensor := step.node.outputs[0].type).size:
                first = first.reshape(tensor.shape)
            if step.after:
                first = step.after(first, operands[0])
        if (bounds := step.clamp(saturating)) != UNBOUNDED:
            first = np.clip(first, *bounds).astype(first.dtype, copy=False)
        return [first, *others]

    def operand(self, step: Step, inputs: Sequence[Array]) -> Array:
        """The first operand that `step` gets."""
        earlier = self.steps[: self.steps.index(step)]
        return replace(self, steps=earlier, output=step.node.inputs[0]).evaluate(inputs)

    def replay(self, stored: Sequence[Array], profile: Profile | None = None) -> Array:
        """The exact bits of the layers as the file has them, whatever was edited since."""
        return replay(self.inputs, [self.output], stored, profile or self.profile)[0]


class Network:
    """A model graph as steps. What depends only on constants is an operand and not a step.

    Nor is a check: `checked` is the graph that still has them.
    """

    def __init__(self, graph: Graph, profile: Profile):
        self.checked, self.graph, self.profile = graph, tosa.without_checks(graph), profile
        self.steps: dict[Node, Step] = {}
        self.readers: dict[Value, list[Step]] = {x: [] for x in self.graph.parameters}
        for node in self.graph.nodes:
            if any(x in self.readers for x in node.inputs):
                self.steps[node] = step = self._step(node)
                for x in dict.fromkeys(node.inputs):
                    self.readers.get(x, []).append(step)
                self.readers |= {y: [] for y in node.outputs}

    def under(self, profile: Profile) -> Network:
        other = copy.copy(self)
        other.profile = profile
        return other

    def _step(self, node: Node) -> Step:
        op = node.op
        constants = {
            at: Constant.of(x, self.profile)
            for at, x in enumerate(node.inputs)
            if x not in self.readers
        }
        if isinstance(op, layers.Linear) and op.output and {1, 2} <= constants.keys():
            constants[2] = _effective_bias(node, constants[1], constants[2])
        activation = op.activation if isinstance(op, layers.Activated) else UNBOUNDED
        computes = isinstance(op, layers.Layer) and len(node.outputs) == 1
        return Step(
            node, op, constants, activation, limits_of(node.output.type) if computes else UNBOUNDED
        )

    def segment(self, output: Value, known: Container[Value]) -> Segment:
        """What computes `output` from the nearest values in `known`, and the graph's parameters."""
        inputs: set[Value] = set()
        nodes: set[Node] = set()
        pending = [output]
        while pending:
            value = pending.pop()
            if value in known or value.node is None or value.node not in self.steps:
                inputs.add(value)
            elif value.node not in nodes:
                nodes.add(value.node)
                pending += (x for x in value.node.inputs if x in self.readers)
        return Segment(
            tuple(sorted(inputs, key=lambda value: value.serial)),
            output,
            tuple(self.steps[node] for node in sorted(nodes, key=lambda node: node.serial)),
            self.profile,
        )

    def boundaries(self) -> list[Value]:
        """The values that end a layer together with whatever a converter might fuse into it."""
        outputs = set(self.graph.outputs.values())

        def can_end(step: Step) -> bool:
            """Integers that were computed bare mean nothing until they have their scale again."""
            x, y = step.node.inputs[0], step.node.outputs[0]
            return not step.is_view or bool(x.node and not x.quantization and y.quantization)

        def fuses_onward(value: Value) -> bool:
            readers = self.readers[value]
            if value in outputs or len(readers) != 1 or readers[0].is_anchor:
                return False
            y = readers[0].node.output
            return can_end(readers[0]) or (y.type.size == value.type.size and fuses_onward(y))

        return [
            y
            for step in self.steps.values()
            for y in step.node.outputs
            if y in outputs or (self.readers[y] and can_end(step) and not fuses_onward(y))
        ]


def _effective_bias(node: Node, weights: Constant, bias: Constant) -> Constant:
    """A quantised layer adds the integers to its accumulator, whatever scale they declare."""
    x, _, value = node.inputs
    assert x.quantization is not None
    step = np.broadcast_to(x.quantization.scale * weights.step.ravel(), value.shape)
    if value.data is None:
        return replace(bias, step=np.maximum(step, bias.step.ravel()))
    return Constant((value.data * step).astype(np.float32), step, value)


def tensor_name(value: Value, segment: Segment | None = None) -> str | None:
    """The file's name for `value`, or else for the nearest tensor after or before it."""
    later = [y for step in (segment.steps if segment else ()) for y in step.node.outputs]
    for candidate in (value, *(y for y in later if y.serial > value.serial)):
        if candidate.label:
            return candidate.label.name
    return tensor_name(value.operands[0]) if value.operands else None
