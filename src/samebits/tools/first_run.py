"""Opening a session for one set of inputs and running it once, as `run` and `bench` begin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from samebits.inputs.accepted import run_on_accepted
from samebits.inputs.checking import by_input_name, checked_inputs, sharing_sizes, unfrozen_inputs
from samebits.inputs.files import random_inputs
from samebits.inputs.state import state_pairs
from samebits.ir import Array
from samebits.loader import Source
from samebits.session import Session


class FirstRun(NamedTuple):
    session: Session
    inputs: Mapping[str, Array]
    outputs: dict[str, Array]


def first_run(
    source: Source,
    inputs: Mapping[str, ArrayLike] | None,
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, ArrayLike],
    state: Mapping[str, str],
    **options: Any,
) -> FirstRun:
    """Without `inputs`, it runs on seeded random data that passes the model's checks.

    The session is compiled for the shapes of these inputs, and gets the other `options`.
    """
    if not options.get("fallback"):
        source.check_interface()
    model = source.interface
    frozen = by_input_name(model, constants)
    held = [x.name for x, _ in state_pairs(model, state, frozen)]
    free = unfrozen_inputs(model, shapes, {*frozen, *held})
    if inputs is None:
        arrays = random_inputs(sharing_sizes(model, free))
    else:
        arrays = checked_inputs(model, free, inputs, held)
    sizes = {name: x.shape for name, x in arrays.items() if isinstance(x, np.ndarray)}
    fixed = by_input_name(model, shapes) | sizes
    session = Session(source, shapes=fixed, constants=constants, state=state, **options)

    def run(feed: Mapping[str, Array]) -> FirstRun:
        return FirstRun(session, feed, session.run(feed))

    return run_on_accepted(run, arrays) if inputs is None else run(arrays)
