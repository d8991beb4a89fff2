"""The group that computes attention without storing its scores.

It also takes in the nodes that only rearrange its operands or its result, and those that build a
mask, even where other groups need them too. So it reads each head where the head already lies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.index import Counter, Index, Position, flatten, unflatten
from samebits.codegen.loop_ir.loops import Builder, Load
from samebits.codegen.operators.elements import Elements
from samebits.ir import DType, Graph, Node, Value
from samebits.ir.graph import readers_of
from samebits.ir.sizes import exact_quotient, surely_equal, surely_same, varies
from samebits.numerics.scalar import Expr, const, postorder
from samebits.passes.attention import Attention
from samebits.tosa.products import accumulator_dtype, as_factor

_LARGEST_HEAD = 512  # a panel of keys with more channels would not stay in the cache
_MOST_ABSORBED = 24  # nodes for one operand, or for the masks
_CHEAP = (
    *(tosa.add, tosa.sub, tosa.mul, tosa.minimum, tosa.maximum, tosa.select),
    *(tosa.logical_and, tosa.logical_or, tosa.logical_not),
    *(tosa.equal, tosa.greater, tosa.greater_equal),
)

Read = Callable[[Builder, Index, Index, Index], Expr]
"""Gives an element of the keys or of the values, for a batch, a key and a channel."""


@dataclass(eq=False, kw_only=True)
class AttentionGroup(Group):
    """A position (batch, row, key) is one of the first product, whose rows are the queries."""

    found: Attention
    results: tuple[Value, ...]  # from the second product to the root's result
    keys_first: bool  # the first product is that of the keys by the queries

    @property
    def size(self) -> int:
        return self.found.scores[0].type.size

    @property
    def sources(self) -> tuple[str, ...]:
        """Those of the first product come first, since they name the kernel."""
        product = self.found.scores[0].node
        return tuple(dict.fromkeys((*(product.sources if product else ()), *super().sources)))

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, columns = self.found.scores[0].shape
        return (batches, columns, rows) if self.keys_first else (batches, rows, columns)

    @property
    def depth(self) -> int:
        """The channels of a query and of a key."""
        return int(self.found.scores[0].operands[0].shape[2])

    @property
    def channels(self) -> int:
        """Those of a value."""
        return int(self.results[0].shape[2])

    @property
    def is_masked(self) -> bool:
        return isinstance(self.results[0].op, tosa.WeightedSum)

    def read(self, b: Builder, x: Value, at: Position, given: Iterable[tuple[Value, Expr]]) -> Expr:
        """An element of `x`, computed from the `given` elements of other tensors."""
        tensors = Elements(b, self)
        tensors.given.update(given)
        return tensors.ranges.simplify(tensors.read(x, at))

    def query(self, b: Builder, batch: Index, row: Index, channel: Index) -> Expr:
        return self._factor(b, self.keys_first, batch, row, channel)

    def key(self, b: Builder, batch: Index, key: Index, channel: Index) -> Expr:
        return self._factor(b, not self.keys_first, batch, key, channel)

    def _factor(self, b: Builder, is_right: bool, batch: Index, n: Index, channel: Index) -> Expr:
        at = (batch, channel, n) if is_right else (batch, n, channel)
        return self.read(b, self.found.scores[0].operands[is_right], at, ()).cast(DType.FLOAT32)

    def value(self, b: Builder, batch: Index, key: Index, channel: Index) -> Expr:
        at = self.in_weights(batch, Index(), Index())[0], key, channel
        return self.read(b, self.results[0].operands[1], at, ()).cast(DType.FLOAT32)

    def has_adjacent_keys(self, read: Read) -> bool:
        """Whether memory has the keys of one channel side by side, for `key` or for `value`."""
        key = Counter(0, self.shape[2] - 1)
        found = loads(read(Builder(), Index(), Index.of(key), Index()))
        return any(surely_equal(x.index.factor(key), 1) for x in found)

    def score(self, b: Builder, batch: Index, row: Index, key: Index, product: Expr) -> Expr:
        """The operand of the softmax."""
        first, last = self.found.scores[0], self.found.scores[-1]
        given = [(first, product.cast(first.dtype))]
        return self.read(b, last, self.in_scores(batch, row, key), given)

    def blind_score(self, b: Builder, batch: Index, row: Index, key: Index) -> Expr:
        """The score if the product were NaN. Where even this is low, the mask hides the key."""
        return self.score(b, batch, row, key, const(math.nan, DType.FLOAT32))

    def power(self, b: Builder, batch: Index, row: Index, score: Expr, largest: Expr) -> Expr:
        given = (self.found.scores[-1], score), (self.found.largest, largest)
        return self.read(b, self.found.powers, self.in_scores(batch, row, Index()), given)

    def weight(
        self, b: Builder, batch: Index, row: Index, key: Index, power: Expr, total: Expr
    ) -> Expr:
        given = (self.found.powers, power), (self.found.total, total)
        weight = self.read(b, self.found.weights[-1], self.in_weights(batch, row, key), given)
        return weight.cast(DType.FLOAT32)

    def store(self, b: Builder, batch: Index, row: Index, channel: Index, total: Expr) -> None:
        """Store the result, given the sum of the weighted values."""
        first, last = self.results[0], self.results[-1]
        at = moved((*self.in_weights(batch, row, Index())[:-1], channel), self.results)
        given = [(first, (total + 0 if self.is_masked else total).cast(first.dtype))]
        b.store(b.tensor(last), flatten(at, last.shape), self.read(b, last, at, given))

    def in_scores(self, batch: Index, row: Index, key: Index) -> Position:
        return moved((batch, key, row) if self.keys_first else (batch, row, key), self.found.scores)

    def in_weights(self, batch: Index, row: Index, key: Index) -> Position:
        return moved(self.in_scores(batch, row, key), self.found.weights)

    def keeps_rows_whole(self) -> bool:
        """Whether the softmax and the second product both run along the keys of one batch."""
        batch, row, key = (Index.of(Counter(0, size - 1)) for size in self.shape)
        reduce = self.found.total.op
        assert isinstance(reduce, tosa.Reduce)

        def is_along(x: Value, at: Position, axis: int) -> bool:
            others = (index.atoms for number, index in enumerate(at) if number != axis)
            is_alone = all(map(key.atoms.isdisjoint, others))
            return at[axis] == key and is_alone and surely_equal(x.shape[axis], self.shape[2])

        last = self.in_weights(batch, row, key)
        return (
            is_along(self.found.powers, self.in_scores(batch, row, key), reduce.axis)
            and is_along(self.found.weights[-1], last, 2)
            and last[0].atoms <= batch.atoms
        )

    def stacked_heads(self) -> int:
        """How many heads of queries lie one after another among the rows of a batch."""
        count = exact_quotient(self.shape[1], (1, *self.found.powers.shape)[-2])
        return 1 if count is None or varies(count) else int(count)

    def sharing(self) -> int:
        """How many consecutive batches read the same keys and values, through a TILE."""
        b, (batches, _, keys) = Builder(), self.shape
        counts = (n for x in self.nodes if isinstance(x.op, tosa.Tile) for n in x.op.multiples)
        for count in sorted({int(n) for n in counts if not varies(n)}, reverse=True):
            if count > 1 and (whole := exact_quotient(batches, count)) is not None:
                first, member, key = (Index.of(Counter(0, n - 1)) for n in (whole, count, keys))
                reads = (x(b, first * count + member, key, Index()) for x in (self.key, self.value))
                if all(member.atoms.isdisjoint(x.index.atoms) for y in reads for x in loads(y)):
                    return count
        return 1


class AttentionSchedule:
    """What the schedules for CPUs and GPUs share: the work, as sets of keys that each have `rows`.

    With grouped queries, the rows of several batches read the same set of keys and values.
    """

    def __init__(self, builder: Builder, group: AttentionGroup):
        self.builder, self.group, self.sharing = builder, group, group.sharing()
        batches, rows, self.keys = group.shape
        self.key_sets, self.rows = batches // self.sharing, rows * self.sharing
        self.depth, self.channels = group.depth, group.channels

    def batch_and_row(self, key_set: Index, number: Index) -> tuple[Index, Index]:
        """Where row `number` of a set of keys is in the first product.

        Heads alternate, so that a block has few positions, and a causal mask hides the most keys.
        """
        b, heads = self.builder, self.group.stacked_heads()
        length = self.group.shape[1] // heads
        number = b.named(number.expr, 0, self.rows - 1)
        position, head, member = unflatten(number, (length, heads, self.sharing))
        row = head * length + b.named(position.expr, 0, length - 1)
        return key_set * self.sharing + member, row


def loads(x: Expr) -> list[Load]:
    return [part.value for part in postorder([x]) if isinstance(part.value, Load)]


def moved(at: Position, path: Sequence[Value]) -> Position:
    """Where the element `at` of the path's first tensor is in its last."""
    for x, y in itertools.pairwise(path):
        if isinstance(y.op, tosa.Transpose):
            at = tuple(at[axis] for axis in y.op.perm)
        elif isinstance(y.op, tosa.Reshape):
            at = unflatten(flatten(at, x.shape), y.shape)
    return at


def attention_groups(graph: Graph) -> Iterator[AttentionGroup]:
    readers, stored = readers_of(graph), set(graph.results)
    for node in graph.nodes:
        found = Attention.ending_in(node.inputs[0]) if isinstance(node.op, tosa.MatMul) else None
        if not (found and _suits(found, node) and (inner := _inner_nodes(found))):
            continue
        results = [node.output]
        while results[-1] not in stored and len(readers[results[-1]]) == 1:
            (reader,) = readers[results[-1]]
            if not isinstance(reader.op, tosa.Reshape | tosa.Transpose | tosa.Cast):
                break
            results.append(reader.output)
        while isinstance(results[-1].op, tosa.Reshape):  # which costs nothing as an alias
            results.pop()
        nodes = inner | {y.node for y in results if y.node}
        others = [x for each in inner for x in each.inputs if x not in found.scores[0].operands]
        nodes |= _producers([x for x in others if x.node not in inner], _builds_mask)
        for operand in (*found.scores[0].operands, node.inputs[1]):
            nodes |= _producers([operand], _rearranges)
        ordered = sorted(nodes, key=lambda each: each.serial)
        for keys_first in (False, True):
            group = AttentionGroup(
                ordered[-1], ordered, found=found, results=tuple(results), keys_first=keys_first
            )
            if group.keeps_rows_whole():
                yield group
                break


def _suits(found: Attention, product: Node) -> bool:
    """Whether the schedules take this attention: float32 sums, and heads of a fixed size."""
    sizes = found.scores[0].operands[0].shape[2], product.output.shape[2]
    dtypes = {accumulator_dtype(y.dtype) for y in (found.scores[0], product.output)}
    pairs = itertools.pairwise((*found.scores, found.powers, *found.weights))
    return (
        dtypes == {DType.FLOAT32}
        and not varies(sizes)
        and max(sizes) <= _LARGEST_HEAD
        and all(
            surely_same(x.shape, y.shape) for x, y in pairs if isinstance(y.op, tosa.Elementwise)
        )
    )


def _inner_nodes(found: Attention) -> set[Node] | None:
    """The first product and all that depends on it, unless a weight needs other keys' scores."""
    product, ancestors, pending = found.scores[0], set[Node](), [found.weights[-1]]
    while pending:
        x = pending.pop()
        if x.node and x.serial >= product.serial and x.node not in ancestors:
            ancestors.add(x.node)
            pending += x.operands
    inner = {node for node in ancestors if product in node.outputs}
    for node in sorted(ancestors, key=lambda node: node.serial):
        if any(x.node in inner for x in node.inputs):
            inner.add(node)
    for path in (found.scores, found.weights):
        for x, y in itertools.pairwise(path):
            others = [a for a in y.operands if a is not x and a.node in inner]
            if not all(path is found.weights and _compares_with_itself(a, x) for a in others):
                return None
    return inner


def _compares_with_itself(condition: Value, x: Value) -> bool:
    while condition.op == tosa.logical_not:
        (condition,) = condition.operands
    return condition.op == tosa.equal and condition.operands == (x, x)


def _producers(values: list[Value], absorbs: Callable[[Node], bool]) -> set[Node]:
    """The nodes behind `values` that `absorbs` accepts, as far back as they go."""
    found: set[Node] = set()
    for x in values:
        if x.node and x.node not in found and len(found) < _MOST_ABSORBED and absorbs(x.node):
            found.add(x.node)
            values += x.operands
    return found


def _rearranges(node: Node) -> bool:
    """Whether the node moves, converts, or scales by one number: all cheap beside the products."""
    scales = node.op == tosa.mul and any(surely_equal(x.type.size, 1) for x in node.inputs)
    kinds = tosa.Reshape | tosa.Transpose | tosa.Slice | tosa.Tile | tosa.Cast
    return scales or node.op == as_factor or isinstance(node.op, kinds)


def _builds_mask(node: Node) -> bool:
    """Whether the node is a cheap step towards a mask.

    Only a matrix is worth recomputing for each head. A vector is small enough to store.
    """
    if not (
        isinstance(node.op, tosa.Reshape | tosa.Slice | tosa.Tile | tosa.Cast) or node.op in _CHEAP
    ):
        return False
    return sum(not surely_equal(size, 1) for size in node.output.shape[-2:]) == 2
