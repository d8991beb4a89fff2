"""Models whose outputs feed back to their inputs. The state has a fixed capacity in the arena.

The length of a state that grows is a symbol like any other, whose value the instance keeps.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from samebits.errors import InputError, InvalidModelError, UnsupportedError
from samebits.inputs.state import AsState, StatePair, zero_state
from samebits.ir import Array, Graph, Shape
from samebits.ir.polynomials import Polynomial
from samebits.ir.sizes import hint, polynomial_of, surely_equal, symbol
from samebits.ir.state import FedBack
from samebits.ir.symbols import Symbols
from samebits.loader import Source
from samebits.session.first_state import first_shapes, stand_ins
from samebits.tools.compile.boxes import Boxes, Sizes, values_at
from samebits.tools.compile.covering import FreeSize, Piece, RangedShape, at_end
from samebits.tools.compile.ranges import RangedModel

_Axis = tuple[str, int]


@dataclass(frozen=True)
class LibraryState:
    """The shape of each pair's input. Along its axis in `growing`, that is a range from 0."""

    pairs: Sequence[StatePair]
    shapes: Mapping[str, RangedShape]
    growing: Mapping[str, int]

    def __call__(self, graph: Graph) -> Graph:
        """The model graph, with the pairs as state that has room for the top of its ranges."""
        top = at_end(self.shapes, -1)
        rooms = {name: (axis, top[name][axis]) for name, axis in self.growing.items()}
        graph = AsState(self.pairs)(graph, rooms)
        zeros = {x.name: zero_state(x, top[x.name]) for x, _ in self.pairs}
        states = []
        for state in graph.states:
            if isinstance(state, FedBack):
                _check_kept(state)
                state = replace(state, initial=zeros[state.name])
            states.append(state)
        return replace(graph, states=tuple(states))


def _check_kept(state: FedBack) -> None:
    if state.value.shape != state.update.shape:
        raise InputError(
            f"a run changes the shape of the state {state.name!r}. "
            "Give its --shape, with a range from 0 along the one axis that grows."
        )


def library_state(
    source: Source,
    pairs: Sequence[StatePair],
    inputs: Mapping[str, RangedShape],
    given: Mapping[str, RangedShape],
    constants: Mapping[str, Array],
) -> LibraryState:
    """`inputs` has a shape for every other input, and `given` the user's for some of the state."""
    infos = [x for x in source.model.inputs if x.name in inputs]
    ends = []
    for end in (0, -1):
        arrays = stand_ins(infos, at_end(inputs, end))
        ends.append(first_shapes(source, pairs, infos, arrays, constants, at_end(given, 0)))
    found, growing = dict[str, RangedShape](), {}
    for pair in pairs:
        name = pair.input.name
        bounds = zip(ends[0][name], ends[1][name])
        sizes = list(given.get(name) or (a if a == b else range(a, b + 1) for a, b in bounds))
        if 0 in ends[0][name] and not pair.input.static_shape:
            axis = growing[name] = ends[0][name].index(0)
            if not isinstance(sizes[axis], range):
                sizes[axis] = range(_capacity(source, pair, ends[0][name], inputs, given) + 1)
        found[name] = tuple(sizes)
    return LibraryState(pairs, found, growing)


def _capacity(
    source: Source,
    pair: StatePair,
    empty: Shape,
    inputs: Mapping[str, RangedShape],
    given: Mapping[str, RangedShape],
) -> int:
    """How far a state may grow: as far as the others, or as an input axis of the output's name."""
    found = {n[-1] for shape in given.values() for n in shape if isinstance(n, range) and not n[0]}
    axis = empty.index(0)
    name = pair.output.shape[axis] if pair.output.shape else "?"
    for info in source.model.inputs if not found and name != "?" else ():
        axes = zip(info.shape or (), inputs.get(info.name, ()))
        found |= {n[-1] for other, n in axes if other == name and isinstance(n, range)}
    if len(found) == 1:
        return found.pop()
    shape = "x".join("0..512" if at == axis else str(n) for at, n in enumerate(empty))
    raise InputError(
        f"the state {pair.input.name!r} grows. Say how far, as in --shape {pair.input.name}={shape}"
    )


class StatefulModel(RangedModel):
    """The last of the `free` sizes are the `lengths` of the states that grow.

    An attention mask must be as long as the cache after the run. As a guard, that would take a box
    for every pair of sizes. So the model is read with the mask's length *derived* from the others,
    and the equality is left to the `conditions` that are tested when the program is bound.
    """

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, RangedShape],
        constants: Mapping[str, Array],
        state: LibraryState,
    ):
        self.state, self._sizes = state, dict[Graph, Sequence[int]]()
        self._derived: dict[_Axis, _Axis] = {}  # with the length that each follows
        self._growth: dict[_Axis, Polynomial] = {}  # each length after a run, in `_variables`
        self._variables: list[_Axis] = []
        super().__init__(source, {**shapes, **state.shapes}, constants)

    @property
    def inputs(self) -> Mapping[str, RangedShape]:
        return {name: x for name, x in self.shapes.items() if name not in self.state.shapes}

    @property
    def lengths(self) -> list[FreeSize]:
        return [x for x in self.free if x.axes[0][0] in self.state.shapes]

    @property
    def pinned(self) -> int:
        """A bit for each input size that the state has too, and that a run so fixes: its batch."""
        shared = (any(name in self.state.shapes for name, _ in x.axes) for x in self.free)
        return sum(bit << at for at, bit in enumerate(shared) if at < self._given_count)

    @property
    def _given_count(self) -> int:
        return len(self.free) - len(self.lengths)

    def _by_name(self) -> list[FreeSize]:
        """Another axis of the state shares the first input's symbol that has its range."""
        self.free, lengths = super()._by_name(), dict[range, list[_Axis]]()
        for name, shape in self.state.shapes.items():
            for axis, values in enumerate(shape):
                if isinstance(values, range) and self.state.growing.get(name) == axis:
                    lengths.setdefault(values, []).append((name, axis))
                elif isinstance(values, range):
                    self._share(values, (name, axis))
        self.free += [FreeSize(values, tuple(axes)) for values, axes in lengths.items()]
        self._find_derived()
        return self.free

    def _share(self, values: range, axis: _Axis) -> None:
        alike = [at for at, x in enumerate(self.free) if x.values == values]
        if not alike:
            raise InputError(
                f"no input has the range of axis {axis[1]} of {axis[0]!r}. Fix that size."
            )
        at = min(alike, key=lambda at: self.free[at].axes[0][1])
        self.free[at] = FreeSize(values, (*self.free[at].axes, axis))

    def _find_derived(self) -> None:
        """Find how each length grows, and the input sizes that must equal one after the run."""
        self._variables, symbols = self._first_axes, Symbols()
        hints = [min(x.values[0] + 2, x.values[-1]) for x in self.free]
        sizes = [
            symbol(symbols, "", n, x.values[0], x.values[-1]) for x, n in zip(self.free, hints)
        ]
        count = self._given_count
        full = [*hints[:count], *(x.values[-1] for x in self.lengths)]
        for length in self._variables[count:]:
            if (after := self._read_length(length, sizes)) is None:
                continue
            # A sliding window grows like a cache only until it is full.
            growth, at_full = polynomial_of(after), self._read_length(length, full)
            is_plain = all(at < len(sizes) for at in growth.variables)
            if is_plain and at_full in (None, growth.evaluate(full.__getitem__)):
                self._growth[length] = growth
                for at in set(range(count)) - growth.variables:
                    if not self.pinned >> at & 1 and self._takes_only(hints, at, hint(after)):
                        self._derived[self._variables[at]] = length

    def _read_length(self, length: _Axis, sizes: Sequence[int]) -> int | None:
        """The length after a run, or None if the nodes that compute the state refuse the sizes."""
        (name, axis), shapes = length, self.shapes_at(sizes)
        output = next(y.name for x, y in self.state.pairs if x.name == name)
        try:
            return self.source.model.output_shape(output, shapes, self.constants)[axis]
        except (InvalidModelError, UnsupportedError):
            return None

    def _takes_only(self, sizes: Sequence[int], at: int, size: int) -> bool:
        """Whether the model takes `size` as free size `at`, and refuses one more."""
        right, wrong = ([*sizes[:at], n, *sizes[at + 1 :]] for n in (size, size + 1))
        return self._takes(right) and not self._takes(wrong)

    def _takes(self, sizes: Sequence[int]) -> bool:
        try:
            self.source.model.read(self.shapes_at(sizes), self.constants)
        except InvalidModelError:
            return False
        return True

    def _grown(self, length: _Axis, sizes: Sequence[int]) -> int:
        """The length after a run at these sizes."""
        found = self._by_axis(sizes)
        return self._growth[length].evaluate(lambda at: found[self._variables[at]])

    def _with_derived(self, sizes: Iterable[int]) -> Sizes:
        given = list(sizes)
        return tuple(
            self._grown(self._derived[axis], given) if axis in self._derived else size
            for axis, size in zip(self._first_axes, given)
        )

    def shapes_at(self, sizes: Iterable[int]) -> dict[str, Shape]:
        return super().shapes_at(self._with_derived(sizes))

    def _lower(self, sizes: Sequence[int]) -> Graph:
        declared = self.source.model.read(self.shapes_at(sizes), self.constants)
        self._sizes[graph := self.source.to_tosa(declared, self.state)] = sizes
        return graph

    def _may_vary(self, size: int) -> bool:
        return True  # the readers guard against an empty cache where they have to

    def _cover_all(self) -> None:
        """Sizes that overfill the state are left out, since they may pass the model's own limit."""
        symbols, pending = Symbols(), Boxes.of([x.values for x in self.free])
        sizes = [symbol(symbols, "", x.values[0], x.values[0], x.values[-1]) for x in self.free]
        for x in (x for x in self.lengths if x.axes[0] in self._growth):
            if self._grown(x.axes[0], self.top) > x.values[-1]:
                raise InputError(
                    f"one run would overfill the state {x.axes[0][0]!r}. Give it more room."
                )
            symbols.guards.append(polynomial_of(x.values[-1] - self._grown(x.axes[0], sizes)))
        self.misfits = pending[:0]
        self._cover(pending.split(symbols)[0])

    def _check(self) -> None:
        self._check_served(self.free[: self._given_count], self.top)
        self._check_alike()

    @property
    def top(self) -> Sizes:
        """With the state empty, as it is in a new instance."""
        given = [x.values[-1] for x in self.free[: self._given_count]]
        return *given, *[0] * len(self.lengths)

    @property
    def start(self) -> Sizes:
        return self._with_derived(self.top)

    @property
    def initial(self) -> Sizes:
        given = super().initial[: self._given_count]
        return self._with_derived([*given, *[0] * len(self.lengths)])

    @property
    def fullest(self) -> Sizes:
        """The inputs at their tops, and the longest state that leaves room for them."""
        count, full, found = self._given_count, [x.values[-1] for x in self.free], []
        for piece in self.pieces:
            if at_top := piece.boxes[(piece.boxes.high[:, :count] == full[:count]).all(axis=1)]:
                found.append(self._with_room(piece, at_top, at_top.nearest(full)))
        return max(filter(None, found), default=self.top)

    @property
    def misfit_rule(self) -> str:
        most = " and ".join(str(x.values[-1]) for x in self.lengths)
        rule = f"the sizes must suit what the state holds, and leave it at most {most} positions"
        return rule if self.lengths else super().misfit_rule

    def next_lengths(self, piece: Piece) -> list[int]:
        states = {x.name: x.shape for x in piece.graph.states if isinstance(x, FedBack)}
        found = [[states[name][axis] for name, axis in x.axes] for x in self.lengths]
        for x, (first, *others) in zip(self.lengths, found):
            if not all(surely_equal(first, n) for n in others):
                raise InputError(
                    f"the states like {x.axes[0][0]!r} grow at different rates. "
                    "Give each rate its own range with --shape."
                )
        return [first for first, *_ in found]

    def conditions(self, piece: Piece) -> list[int]:
        sizes = self._sizes[piece.graph]
        gaps = [a - b for a, b in zip(sizes, self._with_derived(sizes))]
        room = [x.values[-1] - n for x, n in zip(self.lengths, self.next_lengths(piece))]
        return [*room, *gaps, *(-gap for gap in gaps)]

    def large_sizes(self, piece: Piece) -> Sizes | None:
        return self._with_room(piece, piece.boxes, piece.symbols.hints)

    def _with_room(self, piece: Piece, boxes: Boxes, sizes: Sizes) -> Sizes | None:
        """`sizes`, shortened within `boxes` until a run does not overfill the state.

        The boxes alone ensure that only if its growth is a plain polynomial, unlike after a stride.
        """

        def excess(point: Sizes) -> list[int]:
            after = values_at(piece.symbols, point, self.next_lengths(piece))
            return [max(n - x.values[-1], 0) for x, n in zip(self.lengths, after)]

        if any(over := excess(sizes)) and boxes:
            sizes = boxes.nearest([n - x for n, x in zip(sizes, [0] * self._given_count + over)])
        return None if any(excess(sizes)) else sizes

    @property
    def test_runs(self) -> list[tuple[Sizes, Sizes]]:
        """Pairs of runs for the self-test. The first of each starts from an empty state.

        It adds a few positions or the fewest, and the second adds the fewest.
        """
        count, runs = self._given_count, []
        lowest = [max(x.values[0], 1) for x in self.free[:count]]
        most = min((x.values[-1] - max(lowest, default=1) for x in self.lengths), default=2**31)
        odd = [
            max(min(n + (12 if x.axes[0][1] else 2), x.values[-1], most), n)
            for n, x in zip(lowest, self.free)
        ]
        for given in dict.fromkeys([tuple(odd), tuple(lowest)]):
            first = self._with_derived([*given, *[0] * len(self.lengths)])
            if (held := self._after(first)) is None:
                continue
            later = [
                first[at] if self.pinned >> at & 1 else n + self._covered(self.free[at], held)
                for at, n in enumerate(lowest)
            ]
            if self._after(second := self._with_derived([*later, *held])) is not None:
                runs.append((first, second))
        if not runs:
            raise InputError("the state has no room for two runs. Give it more with --shape.")
        return runs

    def _covered(self, size: FreeSize, held: Sequence[int]) -> int:
        """How many held positions this size must include, as a mask's does, by name or range."""
        model, (name, axis) = self.source.model, size.axes[0]
        own = next(x.shape[axis] if x.shape else "?" for x in model.inputs if x.name == name)
        outputs = {x.name: y.shape for x, y in self.state.pairs}
        for length, count in zip(self.lengths, held):
            state, at = length.axes[0]
            if (shape := outputs[state]) and shape[at] == own != "?":
                return count
            if growth := self._growth.get(length.axes[0]):
                adds = {self._variables[variable] for variable in growth.variables}
                if size.values[-1] >= length.values[-1] and adds.isdisjoint(size.axes):
                    return count
        return 0

    def _after(self, sizes: Sizes) -> list[int] | None:
        """The lengths after a run at these sizes, or None if the library refuses them."""
        for piece in self.pieces:
            if piece.boxes.holds(sizes):
                if min(values_at(piece.symbols, sizes, self.conditions(piece)), default=0) >= 0:
                    return values_at(piece.symbols, sizes, self.next_lengths(piece))
        return None
