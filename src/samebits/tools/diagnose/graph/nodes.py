"""Nodes that run on dequantised values, and that a hypothesis can edit."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from samebits import layers, tosa
from samebits.formats.stored import BatchNorm
from samebits.ir import Array, DType, Node, Op, Value
from samebits.layers import UNBOUNDED, Bounds
from samebits.layers.quantize import QuantizationChange
from samebits.layers.sums import Sum
from samebits.numerics.profiles import Profile
from samebits.tools.diagnose.graph.dequantized import ConstantOperand, compute, limits_of
from samebits.tools.diagnose.graph.packed_products import (
    PackedDense,
    block_length,
    hides_rounding,
    rounded_in_blocks,
)

AFFINE = ("add", "sub", "mul", "div")
PRODUCTS = layers.Linear | layers.BatchMatMul
_FLOAT16_OVERFLOW = 65520

Observer = Callable[[Value, Array], Array]  # gets each result, and returns the array to go on with


@dataclass(frozen=True, eq=False)
class EditableNode:
    """A node of the model graph, evaluated as `before`, `op`, `after` and then a clamp.

    `constants` holds the operands that depend on no input, by position. `after` gets the result and
    the first operand. The clamp is to the fused `activation` and to the `limits` of the output's
    quantised type. `slack` is added to the tolerance, for an edit that has a rounding of its own.

    Attributes:
        before_at: the position of the operand that `before` changes.
        rewired: the operands, if they are not those of the `original`.
        body: the nodes that run in place of `op`, which is a loop or a recurrent layer.
        expansion: the same node with a `body`, for a layer that otherwise runs as one.
        batch_norm, factors: what the file has after the node, and reading it has folded in.
        source_lines: those of the file's nodes that it came from, if the file has any.
        feeds_gates: whether its result is cut into the gates of a recurrent cell.
        is_widened: whether a float16 result has the range of float32.
    """

    original: Node
    op: Op
    constants: Mapping[int, ConstantOperand]
    activation: Bounds
    limits: Bounds
    before: Callable[[Array], Array] | None = None
    after: Callable[[Array, Array], Array] | None = None
    slack: float = 0.0
    before_at: int = 0
    rewired: tuple[Value, ...] | None = None
    body: Body | None = None
    expansion: EditableNode | None = None
    batch_norm: BatchNorm | None = None
    factors: Array | None = None
    source_lines: Mapping[str, str] = field(default_factory=dict)
    feeds_gates: bool = False
    is_widened: bool = False

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.rewired or self.original.inputs

    @property
    def variables(self) -> list[Value]:
        """The operands that depend on an input."""
        return [x for at, x in enumerate(self.inputs) if at not in self.constants]

    @property
    def output(self) -> Value:
        return self.original.outputs[0]

    @property
    def weights(self) -> ConstantOperand:
        return self.constants[1]

    @property
    def bias(self) -> ConstantOperand:
        return self.constants[2]

    @cached_property
    def is_view(self) -> bool:
        """Whether it only rearranges one tensor."""
        moves = isinstance(self.op, tosa.Movement | tosa.Annotate) and not self.is_lookup
        return moves and len(self.inputs) - len(self.constants) == 1

    @property
    def is_lookup(self) -> bool:
        """Whether it picks rows of a constant table."""
        return isinstance(self.op, tosa.Gather) and 0 in self.constants

    @property
    def only_rounds(self) -> bool:
        """Whether it only converts its values to another type."""
        if isinstance(self.op, tosa.Cast):
            return self.inputs[0].dtype.is_float and self.output.dtype.is_float
        return isinstance(self.op, QuantizationChange)

    @property
    def relabels(self) -> bool:
        """Whether it gives quantised integers another scale or zero point."""
        scaled = self.inputs[0].quantization and self.output.quantization
        return isinstance(self.op, tosa.Annotate) and bool(scaled)

    @property
    def is_affine(self) -> bool:
        """Whether it adds, subtracts, multiplies or divides by a constant."""
        is_binary = isinstance(self.op, layers.Binary) and self.op.function in AFFINE
        return is_binary and bool(self.constants)

    @cached_property
    def is_fusable(self) -> bool:
        """Whether converters commonly fuse it into the layer before it."""
        return self.is_affine or self.only_rounds or isinstance(self.op, layers.Clip)

    @property
    def computes(self) -> bool:
        """Whether it does more than rearrange or round its input."""
        return not (self.is_view or self.only_rounds)

    @property
    def is_anchor(self) -> bool:
        """Whether it is the core of a layer, such as a convolution or a pool."""
        return not (self.is_view or self.is_fusable)

    @property
    def is_linear(self) -> bool:
        """Whether it is a convolution or a dense layer, with constant `weights` and `bias`."""
        return isinstance(self.op, layers.Linear) and {1, 2} <= self.constants.keys()

    @property
    def is_hybrid(self) -> bool:
        """Whether the layer quantises its float input on the fly."""
        x, *others = self.inputs
        is_quantized = hides_rounding(self.op) or any(w.quantization for w in others)
        return x.dtype.is_float and not self.is_view and is_quantized

    @property
    def is_float_arithmetic(self) -> bool:
        return isinstance(self.op, layers.Layer | tosa.Slice) and self.output.dtype.is_float

    @property
    def is_recurrent(self) -> bool:
        return bool(self.body or self.expansion)

    @property
    def multiply_adds(self) -> int:
        is_product = isinstance(self.original.op, PRODUCTS)
        return self.output.type.size * summed_terms(self.original) if is_product else 0

    @property
    def work(self) -> float:
        """An estimate of the seconds that `run` takes in NumPy."""
        if body := self.body or (self.expansion and self.expansion.body):
            return body.repeats * (sum(node.work for node in body.nodes) + 1e-4)
        size, weights = self.output.type.size, self.inputs[1].type.size if self.is_linear else 0
        taps = math.prod(
            self.inputs[1].shape[1:-1] if self.is_linear else getattr(self.op, "kernel", ())
        )
        products = self.multiply_adds if weights else 0
        # The terms are the costs of each NumPy call, each value in memory, and each product.
        return 3e-5 * taps + 2e-9 * (size * (2 + taps) + weights) + 4e-11 * products

    def clamp(self, saturating: bool) -> Bounds:
        """The bounds that the result is clamped to.

        If not `saturating`, the limits of the quantised type are ignored, unless they start at 0:
        quantisers fold a ReLU or ReLU6 into the output's range in that way.
        """
        low, high = self.limits
        if self.limits == UNBOUNDED or (not saturating and _keeps_sign(self.original)):
            return self.activation
        if not saturating:
            high = high if low == 0 and math.isclose(high, 6, rel_tol=1e-3) else math.inf
            low = low if low == 0 else -math.inf
        return self.activation.then(Bounds(low, high))

    def with_constant(self, position: int, values: Array) -> EditableNode:
        old = self.constants[position]
        with np.errstate(over="ignore"):
            new = replace(old, values=np.asarray(values, old.values.dtype))
        return replace(self, constants={**self.constants, position: new})

    def as_function(self, op: Op, *operands: Value) -> EditableNode:
        """The node with `op` on other operands in place of its own work, and the same clamp."""
        return replace(self, op=op, rewired=operands, constants={}, body=None)

    def run(self, operands: list[Array], profile: Profile, saturating: bool) -> list[Array]:
        if self.before:
            operands[self.before_at] = self.before(operands[self.before_at])
        if isinstance(op := self.op, PackedDense) and op.shows_rounding and op.accuracy_level:
            length = block_length(self.inputs[1]) or operands[0].shape[-1]
            operands[0] = rounded_in_blocks(operands[0], length)
        if self.body:
            first, *others = self.body.run(operands, profile)
        else:
            first, *others = compute(self.original, self.op, operands, profile)
        if first.size == (tensor := self.output.type).size:
            first = first.reshape(tensor.shape)
        if tensor.dtype is DType.FLOAT16 and not self.is_widened:  # an overflow is no rounding
            first = np.where(abs(first) < _FLOAT16_OVERFLOW, first, first * np.inf)
        if self.after:
            first = self.after(first, operands[0])
        if (bounds := self.clamp(saturating)) != UNBOUNDED:
            first = np.clip(first, *bounds).astype(first.dtype, copy=False)
        return [first, *others]


def summed_terms(node: Node) -> int:
    """How many numbers a product, an average pool or a reduction combines into one result."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, layers.Linear):
        return math.prod(node.inputs[1].shape[1:])
    if isinstance(op, layers.BatchMatMul | tosa.MatMul):
        return x.shape[-1]
    if isinstance(op, layers.AveragePooling):
        return math.prod(op.kernel)
    if isinstance(op, layers.Mean | Sum | tosa.Reduce):
        return x.type.size // max(node.output.type.size, 1)
    return 1


def _keeps_sign(node: Node) -> bool:
    """Whether the result cannot be negative anyway. A range that starts at 0 is then no ReLU."""
    op = node.op
    keeps = isinstance(op, layers.Pooling | layers.Mean | layers.ImageResize | QuantizationChange)
    keeps |= isinstance(op, layers.Binary) and op.function in ("add", "mul", "maximum", "minimum")
    return keeps and all(limits_of(x.type).low == 0 for x in node.inputs)


def run_nodes(
    nodes: Sequence[EditableNode],
    arrays: dict[Value, Array],
    kept: Collection[Value],
    profile: Profile,
    saturating: bool = True,
    observe: Observer | None = None,
) -> None:
    """Adds each result to `arrays`, and drops those that are no longer needed unless `kept`."""
    last_reader = {x: node for node in nodes for x in node.inputs}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [
                node.constants[at].values if at in node.constants else arrays[x]
                for at, x in enumerate(node.inputs)
            ]
            for value, y in zip(node.original.outputs, node.run(operands, profile, saturating)):
                arrays.setdefault(value, observe(value, y) if observe else y)
            for x in node.inputs:
                if last_reader[x] is node and x not in kept:
                    arrays.pop(x, None)


@dataclass(frozen=True, eq=False)
class Body:
    """Nodes from `parameters` to `results`, some of which are `fixed` constants.

    With a `condition` they are a loop, which is expected to repeat `repeats` times. A
    hypothesis may end it early, with `stops_after`.
    """

    parameters: tuple[Value, ...]
    nodes: tuple[EditableNode, ...]
    results: tuple[Value, ...]
    fixed: Mapping[Value, Array]
    condition: Body | None = None
    repeats: int = 1
    stops_after: float = math.inf

    def run(self, operands: list[Array], profile: Profile) -> list[Array]:
        if self.condition is None:
            return self._once(operands, profile)
        done = 0
        while done < self.stops_after and self.condition.run(operands, profile)[0].item():
            operands, done = self._once(operands, profile), done + 1
        return operands

    def _once(self, operands: list[Array], profile: Profile) -> list[Array]:
        arrays = {**self.fixed, **dict(zip(self.parameters, operands, strict=True))}
        run_nodes(self.nodes, arrays, self.results, profile)
        return [arrays[y] for y in self.results]


def with_inner(nodes: Sequence[EditableNode]) -> Iterator[EditableNode]:
    """Each node, followed by those in its body."""
    for node in nodes:
        yield node
        yield from with_inner(node.body.nodes if node.body else ())


def with_edit(
    nodes: Sequence[EditableNode], old: Node, edit: Callable[[EditableNode], EditableNode]
) -> tuple[EditableNode, ...]:
    """The nodes, with `edit` applied to the one that stands for `old`, even inside a body."""

    def edited(node: EditableNode) -> EditableNode:
        if node.original is old:
            return edit(node)
        if node.body and any(inner.original is old for inner in with_inner(node.body.nodes)):
            return replace(
                node, body=replace(node.body, nodes=with_edit(node.body.nodes, old, edit))
            )
        return node

    return tuple(map(edited, nodes))
