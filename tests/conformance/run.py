"""Running tests on a back end."""

import secrets
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.errors import InvalidModelError, SamebitsError
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.reader import TosaModel
from samebits.formats.tosa.specification import LEVELS
from samebits.formats.tosa.validator import validate
from samebits.ir import Graph, interpret
from samebits.numerics.hashing import canonical_bytes
from tests.conformance.judge import conforms, describe

BATCH = 24  # tests in one compiled program, since starting a compiler costs more than most of them


@dataclass
class Case:
    test: Path
    graph: Graph
    inputs: list[np.ndarray]


def sample(tests, count, seed):
    """`count` valid tests, spread evenly over the operators."""
    by_operator = defaultdict(list)
    for test in tests:
        if not describe(test)["expected_failure"]:
            by_operator[test.parent].append(test)
    turns = [
        (turn, test)
        for group in by_operator.values()
        for turn, test in enumerate(Random(seed).sample(group, len(group)))
    ]
    return sorted(test for _, test in sorted(turns)[:count])


def lift_constants(module):
    """Make an input of the first operand of any operator that would be folded while it is read."""
    main, lifted = module.main, {}
    for operator in main.operators:
        if operator.inputs and all(x.data is not None for x in operator.inputs):
            if (first := operator.inputs[0]) not in module.variables:
                lifted[first.name], first.data = first.data, None
                main.inputs.append(first)
    main.operators = [op for op in main.operators if set(op.outputs).isdisjoint(main.inputs)]
    return lifted


def load(test):
    desc, module = describe(test), flatbuffer.decode((test / "test.tosa").read_bytes(), test.name)
    validate(module, LEVELS[0])  # the suite is for level 8K: ranks beyond it are among its errors
    if desc["expected_failure"]:
        return Case(test, TosaModel(module).read(), [])
    arrays = {name: np.load(test / file) for name, file in zip(desc["ifm_name"], desc["ifm_file"])}
    arrays |= lift_constants(module)
    graph = TosaModel(module).read()
    inputs = [
        arrays[name].astype(x.dtype.numpy).reshape(x.shape) for name, x in graph.inputs.items()
    ]
    return Case(test, graph, inputs)


def run_together(cases, backend):
    """The outputs of each case, from one program."""
    graphs = [case.graph for case in cases]
    joined = Graph.of(
        [x for graph in graphs for x in graph.inputs.values()],
        [y for graph in graphs for y in graph.outputs.values()],
    )
    states = tuple(state for graph in graphs for state in graph.states)
    recipe = Recipe(secrets.token_hex(), lambda: Graph(joined.inputs, joined.outputs, states))
    results = iter(backend_named(backend)(recipe, 1).run([x for c in cases for x in c.inputs]))
    return [{name: next(results) for name in graph.outputs} for graph in graphs]


def same_as_reference(case, outputs):
    expected = interpret(case.graph, case.inputs + [state.initial for state in case.graph.states])
    return all(canonical_bytes(a) == canonical_bytes(b) for a, b in zip(outputs.values(), expected))


def failures(tests, backend):
    """Why each of `tests` that fails does. An ERROR_IF test must raise InvalidModelError."""
    cases, found = [], {}
    for test in tests:
        invalid = describe(test)["expected_failure"]
        try:
            cases.append(load(test))
        except SamebitsError as error:
            if not (invalid and isinstance(error, InvalidModelError)):
                found[test] = f"{type(error).__name__}: {error}"
        else:
            if invalid:
                found[cases.pop().test] = "not refused"
    for case, outputs in zip(cases, run_together(cases, backend) if cases else []):
        if not conforms(case.test, outputs):
            found[case.test] = "outside the bounds"
        elif backend != "reference" and not same_as_reference(case, outputs):
            found[case.test] = "other bytes than the reference back end"
    return found
