"""The shapes that a state starts with: empty along the axis that grows, if it has one.

A file names its free axes as it likes. Where the names leave a doubt, the model is read with a
guess, and the shape of the output decides.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from samebits.backends.toolchain.cache import cached_json
from samebits.errors import InputError, InvalidModelError, UnsupportedError
from samebits.errors.advice import advice
from samebits.formats.ops.operands import NeedsValuesError
from samebits.inputs.checking import by_input_name, sharing_sizes
from samebits.inputs.files import default_shape
from samebits.inputs.state import StatePair
from samebits.ir import Array, Shape, TensorInfo
from samebits.loader import Source


def first_shapes(
    source: Source,
    pairs: Sequence[StatePair],
    inputs: Sequence[TensorInfo],
    arrays: Mapping[str, Array],
    constants: Mapping[str, Array],
    known: Mapping[str, Shape],
) -> dict[str, Shape]:
    """For a first run on `arrays`, which are `inputs`. Some shapes may be `known` already."""
    guesser = _Guesser(source, inputs, arrays, constants)
    guesses = {x.input.name: guesser.guesses(x) for x in pairs if x.input.name not in known}
    shapes = {**known, **{name: found[-1] for name, found in guesses.items()}}
    doubtful = [pair for pair in pairs if len(guesses.get(pair.input.name, ())) > 1]
    if not doubtful:
        return shapes

    def tested_shapes() -> dict[str, Shape]:
        settled: dict[tuple[Shape, ...], Shape] = {}  # a decoder's layers are all alike
        for pair in doubtful:
            if (own := guesses[pair.input.name]) not in settled:
                alike = [name for name, found in guesses.items() if found == own]
                settled[own] = guesser.tested(pair, own, alike, shapes)
                shapes.update(dict.fromkeys(alike, settled[own]))
        return shapes

    # The length of a prompt decides no size of an empty cache, and should not cost a reading.
    features = [x.shape for x in arrays.values() if x.dtype.kind == "f"]
    names = [(x.name, y.name) for x, y in pairs]
    key = f"first state {source.recipe({}, constants).key} {names} {guesses} {known} {features}"
    return {name: tuple(shape) for name, shape in cached_json(key, tested_shapes).items()}


def first_shapes_for(
    source: Source,
    pairs: Sequence[StatePair],
    inputs: Sequence[TensorInfo],
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, Array],
) -> dict[str, Shape]:
    """As `first_shapes`, without a run. `shapes` are the user's, and may include the state's."""
    given = by_input_name(source.interface, shapes)
    known = {x.name: given.get(x.name, x.static_shape) for x, _ in pairs}
    fixed = {name: tuple(shape) for name, shape in known.items() if shape is not None}
    if len(fixed) == len(pairs):
        return fixed
    usual = {x.name: default_shape(x) for x in sharing_sizes(source.interface, inputs)}
    arrays = stand_ins(inputs, usual)
    return first_shapes(source, pairs, inputs, arrays, constants, fixed)


def stand_ins(inputs: Sequence[TensorInfo], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Zeros that take no memory, for a first run of which only the shapes are known."""
    return {x.name: np.broadcast_to(np.zeros((), x.dtype), shapes[x.name]) for x in inputs}


def batch_sizes(inputs: Sequence[TensorInfo], arrays: Mapping[str, Array]) -> dict[str, int]:
    """The size for each name that the file gives to the first axis of an input."""
    return {name: size for axis, name, size in _named_axes(inputs, arrays) if axis == 0}


def _named_axes(
    inputs: Sequence[TensorInfo], arrays: Mapping[str, Array]
) -> Iterator[tuple[int, str, int]]:
    for info in inputs:
        for axis, name in enumerate(info.shape or ()):
            if isinstance(name, str) and name != "?":
                yield axis, name, arrays[info.name].shape[axis]


def _output_names(pair: StatePair) -> Sequence[int | str]:
    return pair.output.shape or ("?",) * len(pair.input.shape or ())


def _needs_shape(x: TensorInfo, reason: str = "") -> InputError:
    steps = advice(
        "check the shapes of the other inputs" if reason else None,
        "give it with --shape NAME=1x2x0x4, where 0 is the axis that grows",
    )
    return InputError(
        f"cannot tell the shape that the state {x.name!r} {x} starts with{reason}. {steps}"
    )


class _Guesser:
    def __init__(
        self,
        source: Source,
        inputs: Sequence[TensorInfo],
        arrays: Mapping[str, Array],
        constants: Mapping[str, Array],
    ):
        self.source, self.arrays, self.constants = source, arrays, dict(constants)
        self.batches = batch_sizes(inputs, arrays)
        self.named = {name: size for _, name, size in _named_axes(inputs, arrays)}
        self.batch = next((len(arrays[x.name]) for x in inputs if arrays[x.name].ndim > 1), 1)

    def guesses(self, pair: StatePair) -> tuple[Shape, ...]:
        """The likeliest first. If there are several, the last is that no axis grows."""
        if (declared := pair.input.shape) is None:
            raise _needs_shape(pair.input)
        sizes = [self.named.get(n, self.batch) if isinstance(n, str) else n for n in declared]
        free = [at for at, n in enumerate(declared) if isinstance(n, str)]
        unknown = [at for at in free if declared[at] not in self.batches]
        renamed = [at for at in unknown if declared[at] != _output_names(pair)[at]]
        order = sorted(unknown, key=lambda at: (at not in renamed, -at))
        growing = tuple((*sizes[:at], 0, *sizes[at + 1 :]) for at in order)
        if len(unknown) == len(renamed) == 1 < len(free) and declared[order[0]] not in self.named:
            return growing  # it is not the batch, and the output's size is another
        return *growing, tuple(sizes)

    def tested(
        self,
        pair: StatePair,
        guesses: Sequence[Shape],
        alike: Sequence[str],
        shapes: Mapping[str, Shape],
    ) -> Shape:
        """The first guess that the output bears out. The inputs `alike` take the same shape."""
        declared, names, reason = pair.input.shape or (), _output_names(pair), ""
        for guess in guesses:
            try:
                found = self._output_shape(pair, {**shapes, **dict.fromkeys(alike, guess)})
            except InvalidModelError as error:
                reason = f", since {str(error).rstrip('.')}"
                continue
            except UnsupportedError:  # it takes stages or another runtime, so only names can tell
                grows = (a != b for a, b, size in zip(declared, names, guesses[0]) if not size)
                return guesses[0] if any(grows) else guesses[-1]
            if len(found) != len(guess):
                continue
            # A reader ignores an empty operand, so the output shows the sizes that were wrong.
            axes = list(zip(guess, found, declared, names))
            if all(
                after > 0 if not size else after == size or (0 in guess and name == other != "?")
                for size, after, name, other in axes
            ):
                return tuple(size and after for size, after, *_ in axes)
        raise _needs_shape(pair.input, reason)

    def _output_shape(self, pair: StatePair, state: Mapping[str, Shape]) -> Shape:
        shapes = {name: x.shape for name, x in self.arrays.items()} | dict(state)
        while True:
            try:
                return self.source.model.output_shape(pair.output.name, shapes, self.constants)
            except NeedsValuesError as needed:
                if not self.arrays.keys() - self.constants.keys() >= set(needed.names):
                    raise UnsupportedError(str(needed)) from None
                self.constants |= {name: self.arrays[name] for name in needed.names}
