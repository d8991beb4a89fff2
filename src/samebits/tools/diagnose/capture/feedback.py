"""Finding explicit state: outputs that the caller is meant to pass back as inputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from samebits.errors import SamebitsError
from samebits.formats.interface import ModelInterface
from samebits.inputs.checking import by_input_name, checked_constants, unfrozen_inputs
from samebits.inputs.files import names_of
from samebits.ir import Array, Shape, TensorInfo
from samebits.runners.own import read_for
from samebits.runners.runtime import Feedback
from samebits.tools.diagnose.capture.inputs import InputRequest
from samebits.tools.diagnose.capture.sides import RunSpec
from samebits.tools.diagnose.graph.dequantized import quantize
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.naming import input_namesakes

_TENSES = re.compile(
    r"serving_default|key_values|:0$|past|present|prev(ious)?|next|new|updated|init(ial)?|last"
    r"|final|(?<![a-z])(in|out)(put)?(?![a-z])|[\W_]"
)


def _stems(model: ModelInterface, name: str) -> set[str]:
    """`past_key_values.0.key` and `present.0.key` share one, as do `h0` and `hn`."""
    stems = {_TENSES.sub("", x.lower()) for x in names_of(name, model)}
    return (stems | {re.sub(r"(?<=[a-z])[0n]$", "", x) for x in stems}) - {""}


def feedback_of(
    model: ModelInterface,
    initial: Mapping[str, Array],
    shapes: Mapping[str, Shape],
    by_shape: Collection[str],
) -> list[Feedback]:
    """The state among the inputs in `initial`. `shapes` has those of the outputs.

    An input goes with the output that has a like name, and whose shape is the same or longer on one
    axis. Failing that, one of those in `by_shape` goes with the next output of its own shape.
    """
    found: dict[str, Feedback] = {}
    inputs = [(at, x) for at, x in enumerate(model.inputs) if x.name in initial]
    for needs_name in (True, False):
        for position, info in inputs:
            state, stems = initial[info.name], _stems(model, info.name)
            for at, output in enumerate(model.outputs):
                shape = shapes.get(output.name)
                if info.name in found or any(x.output_position == at for x in found.values()):
                    continue
                if shape is None or (output.dtype, len(shape)) != (info.dtype, state.ndim):
                    continue
                growth = [new - old for new, old in zip(shape, state.shape) if new != old]
                if needs_name:
                    fits = len(growth) <= 1 and sum(growth) >= 0
                    fits = fits and not stems.isdisjoint(_stems(model, output.name))
                else:
                    fits = info.name in by_shape and not growth
                if fits:
                    found[info.name] = Feedback(info.name, position, output.name, at, state)
    return list(found.values())


def zeros_for(info: TensorInfo, shape: Shape) -> Array:
    return quantize(np.zeros(shape, np.float32), tensor_type(info, shape))


def with_state_kept(spec: RunSpec, other: RunSpec, request: InputRequest) -> RunSpec:
    """`spec`, with the inputs that `other` lacks as state, if outputs can be fed back to them.

    That is how one file may pass along the state that the other keeps inside. It starts at zero.
    """
    model, theirs = spec.source.model, other.source.model
    given = {k: np.shape(x) for k, x in by_input_name(model, request.inputs or {}).items()}
    shapes = given | by_input_name(model, request.shapes)
    free = list(unfrozen_inputs(model, {}, by_input_name(model, request.constants)))
    surplus = len(free) - len(theirs.inputs)
    if surplus <= 0 or spec.dump or any(x.dtype == object or x.shape is None for x in free):
        return spec
    feed = {
        x.name: zeros_for(
            x, tuple(shapes.get(x.name) or (n if isinstance(n, int) else 1 for n in x.shape or ()))
        )
        for x in free
    }
    results = {x.name: x.static_shape for x in model.outputs if x.static_shape is not None}
    if len(results) < len(model.outputs):
        try:
            rest = checked_constants(model, request.constants)
            results = {k: y.shape for k, y in read_for(model, rest | feed, rest).outputs.items()}
        except SamebitsError:
            return spec
    shared = input_namesakes(model, theirs).keys() or {x.name for x in free[: len(free) - surplus]}
    for candidates in (feed.keys() - shared, feed.keys()):
        found = feedback_of(model, {name: feed[name] for name in candidates}, results, candidates)
        if len(found) == surplus and all(results[x.output] == x.initial.shape for x in found):
            hidden = len(model.outputs) - len(theirs.outputs) >= surplus
            return replace(spec, feedback=tuple(replace(x, hidden=hidden) for x in found))
    return spec
