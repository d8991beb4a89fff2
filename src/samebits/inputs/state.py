"""Which outputs feed back to which inputs, from what the user passes as `state`."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from samebits.errors import InputError
from samebits.formats.interface import ModelInterface
from samebits.formats.staging import is_count
from samebits.inputs.checking import listed
from samebits.ir import Array, Graph, Shape, TensorInfo
from samebits.ir.sizes import hint
from samebits.ir.state import NotInPlaceError, is_placeholder


class StatePair(NamedTuple):
    """What `output` holds after one run, `input` holds in the next."""

    input: TensorInfo
    output: TensorInfo


@dataclass(frozen=True)
class AsState:
    """Turns `pairs` into the state of a model graph, with room for `capacity` positions."""

    pairs: Sequence[StatePair]
    capacity: int = 0

    def __call__(self, graph: Graph, rooms: Mapping[str, tuple[int, int]] | None = None) -> Graph:
        from samebits.passes.state import with_state  # a cached program starts without the passes

        if any(map(is_count, graph.outputs)):
            raise NotInPlaceError
        for x, y in self.pairs:
            before, after = graph.inputs[x.name].shape, graph.outputs[y.name].shape
            if not (is_placeholder(before, after) or fits(x, after)):
                raise misfit(x, replace(y, shape=tuple(map(hint, after))))
        return with_state(
            graph, {x.name: y.name for x, y in self.pairs}, self.capacity, rooms or {}
        )


def state_pairs(
    model: ModelInterface, given: Mapping[str, str], frozen: Container[str] = ()
) -> list[StatePair]:
    """In the order of the model's inputs."""
    _check_names(given)
    found: dict[str, StatePair] = {}
    for pair in (pair for names in given.items() for pair in _matching(model, *names)):
        if pair.input.name in found:
            raise InputError(f"input {pair.input.name!r} is in the state twice. Leave one out.")
        if pair.input.name in frozen:
            raise InputError(f"input {pair.input.name!r} is a constant and state. Leave one out.")
        _check_types(*pair)
        found[pair.input.name] = _opened(pair, model.resizable.get(pair.input.name, ()))
    return [found[x.name] for x in model.inputs if x.name in found]


def state_pairs_of(
    models: Sequence[ModelInterface], given: Mapping[str, str], frozen: Container[str]
) -> list[list[StatePair]]:
    """For each model, the pairs that it has. The first explains a pair that none has."""
    _check_names(given)
    own = [{key: y for key, y in given.items() if _is_meant_for(x, key, y)} for x in models]
    own[0] |= {key: y for key, y in given.items() if not any(key in x for x in own)}
    return [state_pairs(model, each, frozen) for model, each in zip(models, own)]


def _check_names(given: Mapping[str, str]) -> None:
    is_dict = isinstance(given, Mapping)
    if not (is_dict and all(isinstance(name, str) for pair in given.items() for name in pair)):
        raise InputError("pass `state` as a dict from an input's name to an output's.")


def _opened(pair: StatePair, axes: Container[int]) -> StatePair:
    """A TFLite file gives a size even to the axes that it lets vary."""
    shapes = (
        x.shape and tuple("?" if at in axes else n for at, n in enumerate(x.shape)) for x in pair
    )
    return StatePair(*(replace(x, shape=shape) for x, shape in zip(pair, shapes)))


def _by_name(model: ModelInterface, side: Sequence[TensorInfo]) -> dict[str, TensorInfo]:
    own = {x.name: x for x in side}
    return {key: own[name] for key, name in model.aliases.items() if name in own} | own


def _by_pattern(model: ModelInterface, name: str, output: str) -> list[StatePair]:
    """The pairs in whose two names the one `*` of each pattern stands for the same text."""
    if name.count("*") != 1 or output.count("*") != 1:
        raise InputError(f"the state has {name!r} and {output!r}. Put one * in each.")
    inputs, outputs = _by_name(model, model.inputs), _by_name(model, model.outputs)
    pattern = re.compile("(.*)".join(map(re.escape, name.split("*"))), re.DOTALL)
    named = {x: output.replace("*", part[1]) for x in inputs if (part := pattern.fullmatch(x))}
    pairs = (StatePair(inputs[x], outputs[y]) for x, y in named.items() if y in outputs)
    return list({pair.input.name: pair for pair in pairs}.values())  # an alias may match too


def _is_meant_for(model: ModelInterface, name: str, output: str) -> bool:
    return name in model.input_names or ("*" in name and bool(_by_pattern(model, name, output)))


def zero_state(info: TensorInfo, shape: Shape) -> Array:
    q = info.quantization
    zero_point = q.zero_point if q and q.axis is None else 0
    return np.full(shape, zero_point, info.dtype) if zero_point else np.zeros(shape, info.dtype)


def _matching(model: ModelInterface, name: str, output: str) -> Iterator[StatePair]:
    inputs, outputs = _by_name(model, model.inputs), _by_name(model, model.outputs)
    if name in inputs or "*" not in name:
        for key, side, known in ((name, "input", inputs), (output, "output", outputs)):
            if key not in known:
                infos = listed(model.inputs if side == "input" else model.outputs)
                raise InputError(
                    f"the state maps inputs to outputs, but the model has no {side} {key!r}. "
                    f"Its {side}s are {infos}."
                )
        yield StatePair(inputs[name], outputs[output])
        return
    if not (pairs := _by_pattern(model, name, output)):
        raise InputError(
            f"no input and output match {name!r} and {output!r}. "
            f"The inputs are {listed(model.inputs)}. The outputs are {listed(model.outputs)}."
        )
    yield from pairs


def fits(declared: TensorInfo, shape: Sequence[int | str] | None) -> bool:
    """Whether a tensor of `shape` could be the `declared` one."""
    if declared.shape is None or shape is None:
        return True
    return len(shape) == len(declared.shape) and all(
        isinstance(have, str) or isinstance(want, str) or have == want
        for have, want in zip(shape, declared.shape)
    )


def misfit(x: TensorInfo, y: TensorInfo) -> InputError:
    return InputError(
        f"output {y.name!r} is {y}, so it cannot feed input {x.name!r}, which is {x}. "
        "Pair tensors of one type and shape."
    )


def _check_types(x: TensorInfo, y: TensorInfo) -> None:
    scales = {info.quantization for info in (x, y)} - {None}
    if x.dtype != y.dtype or len(scales) > 1 or not fits(x, y.shape):
        raise misfit(x, y)
    if x.dtype == object:
        raise InputError(f"input {x.name!r} is not a tensor of numbers. Pass it in each run.")
