"""From a lowered graph to a module that has passed the validator."""

from __future__ import annotations

from samebits.errors import InvalidModelError, UnsupportedError
from samebits.formats.refusals import Refusals, RefusedError
from samebits.formats.tosa.legalize import NEXT_STEP, legalize
from samebits.formats.tosa.module import Module
from samebits.formats.tosa.validator import check
from samebits.formats.tosa.writer import write_module
from samebits.ir import Graph


def export_module(graph: Graph) -> Module:
    """Raises UnsupportedError, with every place that TOSA cannot express."""
    try:
        module, refusals = write_module(legalize(graph)), Refusals()
    except RefusedError:
        raise
    except UnsupportedError as error:  # from a rule, which names only the feature
        raise UnsupportedError(f"{error}. {NEXT_STEP}") from None
    for x in module.main.inputs:
        if not x.size:
            refusals.add("an empty input, which TOSA does not allow", x.name)
    for operator, _ in module.main.walk():
        try:
            check(operator)
        except (InvalidModelError, UnsupportedError) as error:
            refusals.add(f"{operator.name} in TOSA ({error})", operator.location)
    refusals.check(NEXT_STEP)
    return module
