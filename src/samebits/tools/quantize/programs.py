"""Compiled code for one graph of the network, at the sizes of every sample."""

from __future__ import annotations

import gc
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.content import release_heap, release_pages
from samebits.formats.writing.sizes import Axis
from samebits.ir import Array, Graph, Shape
from samebits.ir.sizes import symbol, with_sizes
from samebits.ir.symbols import Symbols
from samebits.ir.types import MAX_ELEMENTS

Shapes = Mapping[str, Shape]


class NetworkProgram:
    """One compilation serves the `nominal` shapes, and one with symbols most others.

    `lower` gives the TOSA graph for some shapes of the model's inputs, and `identity` tells it
    apart in the cache. A program that `is_large` gives its memory back after each run.
    """

    def __init__(
        self,
        lower: Callable[[Shapes], Graph],
        identity: str,
        nominal: Shapes,
        dimensions: Mapping[str, Sequence[Axis]],
        is_large: bool,
    ):
        self._lower, self._identity, self._is_large = lower, identity, is_large
        self._nominal, self._dimensions = nominal, dimensions
        self._with_symbols = defaultdict[tuple[str, ...], list[CpuExecutable]](list)

    def run(self, inputs: Mapping[str, Array], shapes: Shapes) -> list[Array]:
        """From the initial state. `shapes` are those of the model's inputs in this sample."""
        executable = self._fixed if shapes == self._nominal else self._bound_to(shapes)
        executable.reset()
        found = executable.run([inputs[x.name] for x in executable.signature.inputs])
        if self._is_large:
            executable.release_arena()
            release_pages()
        return found

    @cached_property
    def _fixed(self) -> CpuExecutable:
        return self._compiled(self._nominal, None)

    def _bound_to(self, shapes: Shapes) -> CpuExecutable:
        """A size that is 1 in both samples stays a number, since it may decide the layers."""
        sizes = {
            name: shapes[x][axis]
            for name, ((x, axis), *_) in self._dimensions.items()
            if not shapes[x][axis] == self._nominal[x][axis] == 1
        }
        known = self._with_symbols[tuple(sizes)]
        for executable in known:
            if executable.bind(tuple(sizes.values())) is None:
                return executable
        symbols = Symbols()
        free = [symbol(symbols, name, size, 1, MAX_ELEMENTS) for name, size in sizes.items()]
        axes = (self._dimensions[name] for name in sizes)
        known.append(self._compiled(with_sizes(self._nominal, axes, free), symbols))
        return known[-1]

    def _compiled(self, shapes: Shapes, symbols: Symbols | None) -> CpuExecutable:
        key = hashlib.sha256(f"{self._identity} {shapes}".encode()).hexdigest()
        recipe = Recipe(key, partial(self._lower, shapes), symbols, maps_weights=self._is_large)
        executable = CpuExecutable(recipe)
        if self._is_large:
            gc.collect()  # the lowered graph has cycles, and holds weights
            release_heap()
        return executable
