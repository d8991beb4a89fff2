"""Runs of a program on state that a session lends it, with as little Python as they allow.

Decoding a token streams all the weights through the processor's caches. The Python code of the next
call then misses in those caches, and takes eight times as long as it would in a loop. So all that
can be known in advance is worked out once, into tables for `itemgetter`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np

from samebits.backends.cpu import THREADED_COST, CpuExecutable
from samebits.backends.fed_back import Contents, StateForm, spans_of
from samebits.backends.native import data_address
from samebits.codegen.memory import FIRST_TENSOR
from samebits.errors import CheckError
from samebits.ir import Array, Shape

_Getter = Callable[[Sequence[int]], tuple[int, ...]]


def _getter(positions: Iterable[int]) -> _Getter:
    """Unlike `itemgetter`, this gives a tuple for any number of positions."""
    at = list(positions)
    return itemgetter(*at) if len(at) > 1 else lambda items: tuple([items[n] for n in at])


class InPlaceRunner:
    """Repeats a first call, which `program` is bound to and has buffers for, with other sizes.

    Args:
        patterns: the shape of each input and then of each state, with a negative number for each
            axis that is a symbol. If None, the program serves only the first call.
        others: the values of the remaining symbols, which stay the same in every call.
        capacity: the positions for which a growing state has room.
    """

    def __init__(
        self,
        program: CpuExecutable,
        patterns: Sequence[Shape] | None,
        others: Sequence[int],
        capacity: int,
    ):
        entry, signature = program.entry, program.signature
        self.program, self._regions, self._capacity = program, program.regions, capacity
        self._bound = bound = entry.bound
        self._slots: Sequence[int] = bound.slots if bound else range(2**31)  # each size is itself
        self._inputs = [(x.name, x.dtype, len(x.shape or ())) for x in signature.inputs]
        tensors = (cast(Shape, x.shape) for x in signature.inputs + signature.outputs)
        shapes = list(entry.sizes["shapes"] if bound else tensors)[len(self._inputs) :]
        regions = itertools.count(FIRST_TENSOR + len(self._inputs))
        self._outputs = [
            (y.name, region, _getter(shape), y.dtype)
            for y, region, shape in zip(signature.outputs, regions, shapes)
        ]

        forms = [StateForm(*form) for form in entry.lent["forms"]]
        spans = spans_of(len(form.shape) for form in forms)
        self._spans = [spans[at] for at in program.state_form_of]
        self._sizes_after = _getter(n for form in forms for n in form.shape)
        self._moved = [
            (at, program.lent_region(at), _getter(forms[form].after))
            for at, form in enumerate(program.state_form_of)
            if not forms[form].in_place
        ]
        self._rooms = _getter(x.before[x.axis] for x in forms if x.axis is not None)
        self._needs = _getter(entry.sizes["needs"] if bound else ())
        self._is_threaded = bool(bound and bound.needs[2] >= THREADED_COST)
        self._overwrites: bool = entry.lent["overwrites"]
        self.overwritten: Contents | None = None
        """What the last run left, if it was interrupted too late to leave the state as it was."""

        self._known: tuple[int, ...] | None = None
        if patterns is not None:
            self._match(patterns, others, sum(len(form.shape) for form in forms))

    def _match(self, patterns: Sequence[Shape], others: Sequence[int], state_sizes: int) -> None:
        """Prepare the getters with which `bind` checks a call against the patterns.

        They index one row of numbers: the constants, the state's sizes, and the inputs' sizes. A
        call matches if each size that is `_found` equals the constant or the symbol that is
        `_wanted` there.
        """
        count = len(self._inputs)
        self._known = known = (*others, *{n for shape in patterns for n in shape if n >= 0})
        given = enumerate(itertools.chain(*patterns[:count]), len(known) + state_sizes)
        held = (enumerate(x, len(known) + at.start) for x, at in zip(patterns[count:], self._spans))
        places = sorted({*given, *itertools.chain(*held)})
        first = {n: at for at, n in places if n < 0}
        self._found = _getter(at for at, _ in places)
        self._wanted = _getter(first[n] if n < 0 else known.index(n) for _, n in places)
        self._symbols = _getter([*map(first.__getitem__, sorted(first)), *range(len(others))])

    def bind(self, inputs: Mapping[str, Any], contents: Contents) -> list[Array] | None:
        """The arguments for `run`, if the program and its memory serve this call as they are."""
        if self._known is None:
            return None
        row, arguments = self._known + contents.sizes, []
        for name, dtype, rank in self._inputs:
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.dtype != dtype or x.ndim != rank:
                return None
            row += x.shape
            arguments.append(x)
        if self._found(row) != self._wanted(row):
            return None
        if self._bound:
            if not self._bound.try_sizes(self._symbols(row)):
                return None
            arena, scratch, cost = self._needs(self._slots)
            if arena > self.program.arena_size or scratch > self.program.scratch_size:
                return None
            if (cost >= THREADED_COST) != self._is_threaded:
                return None
            if max(self._rooms(self._slots), default=0) > self._capacity:
                return None
        return arguments

    def run(
        self, arguments: Sequence[Array], buffers: list[Array]
    ) -> tuple[dict[str, Array], Contents]:
        """The outputs, and the next state. `buffers` stay valid for the present one."""
        program, regions, slots = self.program, self._regions, self._slots
        self.overwritten, inputs, outputs = None, [], {}
        for region, x in enumerate(arguments, FIRST_TENSOR):
            inputs.append(x if x.flags.c_contiguous and x.flags.aligned else x.copy())
            regions[region] = data_address(inputs[-1])
        for name, region, shape, dtype in self._outputs:
            outputs[name] = y = np.empty(shape(slots), dtype)
            regions[region] = data_address(y)
        after = buffers.copy() if self._moved else buffers
        for at, region, shape in self._moved:
            after[at] = np.empty(shape(slots), buffers[at].dtype)
            regions[region], regions[region + 1] = (
                data_address(buffers[at]),
                data_address(after[at]),
            )
        contents, run = Contents(after, self._sizes_after(slots), self._spans), program.sb_run
        run.next_instruction = 1  # so that it is 0 only once the program has run to its end
        try:
            if not program.launch():
                raise self._failure()
        finally:
            if self._overwrites and not (run.next_instruction or run.failure.check):
                self.overwritten = contents
        return outputs, contents

    def _failure(self) -> CheckError:
        if self._bound:  # the message has the bounds for these sizes
            self._bound.bind(self._bound.last_tried)
        return self.program.entry.error_for(self.program.sb_run.failure)
