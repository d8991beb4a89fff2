"""The tensors that a session feeds back from its outputs to its inputs.

On `cpu` it lends their memory to the program, which appends in place. Elsewhere, and for a model
that runs in several parts, it passes them as inputs and takes them from the outputs.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from samebits.backends.fed_back import Contents, corner
from samebits.errors import InputError, StateLostError
from samebits.inputs.checking import by_input_name, checked_inputs, checked_value, requested_shape
from samebits.inputs.state import StatePair, fits, misfit, zero_state
from samebits.ir import Array, Shape
from samebits.ir.state import is_placeholder
from samebits.numerics.float_mode import ieee_mode
from samebits.session.configuration import ConfiguredModel
from samebits.session.first_state import batch_sizes, first_shapes
from samebits.session.plan import Plan

if TYPE_CHECKING:
    from samebits.backends.cpu import CpuExecutable

_FIRST_CAPACITY = 64  # positions
_GROWTH = 4  # each move of the cache stalls a token, and spare room takes no memory
_MAPPED_BYTES = 1 << 20


class HeldState:
    """The value of each pair's input. Those that are not given get theirs in the first run."""

    def __init__(
        self,
        model: ConfiguredModel,
        pairs: Sequence[StatePair],
        shapes: Mapping[str, Sequence[int]],
        values: Mapping[str, Array] | None = None,
    ):
        self._model, self.pairs = model, pairs
        self.inputs, self.outputs = {x.name: x for x, _ in pairs}, {y.name for _, y in pairs}
        self.other_inputs = tuple(x for x in model.inputs if x.name not in self.inputs)
        self._first_shapes = {
            name: requested_shape(model.interface, self.inputs[name], shape)
            for name, shape in by_input_name(model.interface, shapes).items()
            if name in self.inputs
        }
        self.reset(values or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldState, (self._model, self.pairs, self._first_shapes, self.values())

    def reset(self, values: Mapping[str, ArrayLike]) -> None:
        interface = self._model.interface
        given = by_input_name(interface, values)
        if others := [name for name in given if name not in self.inputs]:
            raise InputError(f"input {others[0]!r} is not in the state. Pass it to run().")
        self._given = {
            name: checked_value(interface, self.inputs[name], x).copy() for name, x in given.items()
        }
        self.contents: Contents | None = None  # until a run has finished
        self.capacity = _FIRST_CAPACITY

    def values(self) -> dict[str, Array]:
        if self.contents is None:
            return {name: self._given[name] for name in self.inputs if name in self._given}
        return {name: self.contents.value(at) for at, name in enumerate(self.inputs)}

    def for_run(self, inputs: Mapping[str, ArrayLike]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The caller's `inputs` once they are checked, and the whole state for a run on them."""
        model, others = self._model, self.other_inputs
        arrays = checked_inputs(model.interface, others, inputs, self.inputs)
        held, batches = self.values(), batch_sizes(others, arrays)
        for name, x in held.items():
            for axis, size in zip(self.inputs[name].shape or (), x.shape):
                if isinstance(axis, str) and batches.get(axis, size) != size:
                    raise StateLostError(f"{axis} is {size} in {name!r}, and not {batches[axis]}")
        if len(held) == len(self.inputs):
            return arrays, held
        known: dict[str, Shape] = self._first_shapes | {n: x.shape for n, x in held.items()}
        shapes = first_shapes(model.source, self.pairs, others, arrays, model.constants, known)
        return arrays, {
            n: held[n] if n in held else zero_state(x, shapes[n]) for n, x in self.inputs.items()
        }

    def pass_through(
        self, plan: Plan, inputs: Mapping[str, ArrayLike], runs: int
    ) -> dict[str, Array]:
        """Run with the state as further inputs, and take the next state from the outputs."""
        with ieee_mode():
            arrays, before = self.for_run(inputs)
        outputs = plan.run(arrays | before, runs)
        after = []
        for x, y in self.pairs:
            new = outputs[y.name]
            if is_placeholder(before[x.name].shape, new.shape):
                new = before[x.name]
            elif not fits(x, new.shape):
                raise misfit(x, replace(y, shape=new.shape))
            after.append(new)
        self.contents = Contents.of(after)
        return {name: y for name, y in outputs.items() if name not in self.outputs}

    def grow_for(self, program: CpuExecutable) -> bool:
        """Raise the capacity if the run needs more. If so, the program must be bound again."""
        rooms = [x.before[x.axis] for x in program.state_forms if x.axis is not None]
        if (needed := max(rooms, default=0)) <= self.capacity:
            return False
        self.capacity = max(_GROWTH * self.capacity, 1 << (needed - 1).bit_length())
        return True

    def lend(self, values: dict[str, Array], program: CpuExecutable) -> list[Array]:
        """Give the program buffers of the shapes that it is bound to. This empties `values`."""
        forms = [program.state_forms[at] for at in program.state_form_of]
        # One buffer is replaced at a time, so that growing does not hold two whole caches.
        buffers = self.contents.buffers if self.contents else list(values.values())
        for at, (name, form) in enumerate(zip(self.inputs, forms)):
            value, old = values.pop(name), buffers[at]
            if old.shape != form.before or not old.flags.c_contiguous:
                new = _allocated(form.before, old.dtype)
                corner(new, value.shape)[...] = value
                buffers[at] = new
            program.regions[program.lent_region(at)] = buffers[at].ctypes.data
        return buffers


def _allocated(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Spare room takes no memory until it is written, unless it is in NumPy's huge pages."""
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return np.empty(shape, dtype)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    except OSError:
        raise MemoryError from None
