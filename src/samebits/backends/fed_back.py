"""What a session must know about the states that it lends to a program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from samebits.ir import Array, Graph, Shape
from samebits.ir.state import FedBack

if TYPE_CHECKING:
    from samebits.codegen.program import Program


class StateForm(NamedTuple):
    """The shapes of a state's memory `before` and `after` a run, and its own `shape` afterwards.

    Along `axis`, the memory has spare room. If it is `in_place`, one buffer serves as both.
    """

    before: Shape
    after: Shape
    shape: Shape
    axis: int | None
    in_place: bool


class Contents(NamedTuple):
    """State `i` is the corner of `buffers[i]` that has the shape `sizes[spans[i]]`.

    A run ends by replacing the whole tuple, so an interruption cannot leave half of it.
    """

    buffers: list[Array]
    sizes: tuple[int, ...]
    spans: Sequence[slice]

    @staticmethod
    def of(arrays: Sequence[Array]) -> Contents:
        spans = spans_of(x.ndim for x in arrays)
        return Contents(list(arrays), tuple(n for x in arrays for n in x.shape), spans)

    def value(self, at: int) -> Array:
        return corner(self.buffers[at], self.sizes[self.spans[at]])


def corner(buffer: Array, shape: Shape) -> Array:
    index: Any = *map(slice, shape), ...  # with the ellipsis, a scalar is a view too
    return cast(Array, buffer[index])


def spans_of(ranks: Iterable[int]) -> list[slice]:
    """Where each shape lies, when shapes of these ranks are put in one row."""
    return list(
        itertools.starmap(slice, itertools.pairwise(itertools.accumulate(ranks, initial=0)))
    )


def lent_facts(graph: Graph, program: Program, number: Callable[[int], int] = int) -> Any:
    """For the cache: the distinct `StateForm`s, and which of them each lent state has.

    `number` gives what to store for a size: the size itself, or its slot if sizes vary.
    """
    from samebits.codegen.graph.in_place import overwrites

    forms: dict[StateForm, int] = {}
    form_of, is_final = [], False
    for state, chain in zip(graph.states, program.state_chains):
        if isinstance(state, FedBack) and FedBack.is_lent(state):
            shapes = state.value.shape, state.update.shape, state.shape
            before, after, shape = (tuple(map(number, x)) for x in shapes)
            form = StateForm(before, after, shape, state.axis, chain is not None)
            form_of.append(forms.setdefault(form, len(forms)))
            is_final |= any(map(overwrites, chain or ()))
    return {"forms": list(forms), "form_of": form_of, "overwrites": is_final}


def forms_from(facts: Any, slots: Sequence[int] | None) -> list[StateForm]:
    """With `slots`, the sizes in `facts` are positions among them."""
    size = int if slots is None else slots.__getitem__
    return [
        StateForm(tuple(map(size, before)), tuple(map(size, after)), tuple(map(size, shape)), *rest)
        for before, after, shape, *rest in facts["forms"]
    ]
