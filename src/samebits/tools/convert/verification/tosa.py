"""Verifying a TOSA program, on Arm's reference model if that is installed.

The file must give the bytes that samebits gives for the source. But TOSA only bounds float error,
and where a float is quantised, a difference of one step grows to many in the later layers. So the
graph is cut there: each such tensor is compared, and samebits goes on from the file's values.
"""

from __future__ import annotations

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from samebits import tosa
from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.content import Content
from samebits.errors import BackendError, InputError
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.module import Module, TosaOperator
from samebits.ir import Array, Graph, Label, Value
from samebits.progress import activity
from samebits.runners import RUNNERS, tosa_tools
from samebits.runners.own import read_for
from samebits.runners.runtime import Job
from samebits.tools.convert.exporting import ExportRequest
from samebits.tools.convert.report import TensorDifference, Verification, float_factor, worst
from samebits.tools.convert.verification.precise import Arithmetic
from samebits.tools.convert.verification.rounding_error import FloatJudge, cut_at
from samebits.tools.convert.verification.runtimes import Runs

_EXACT = {"CONST", "IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE", "COND_IF", "WHILE_LOOP", "SELECT"}
_EXACT |= {"CONCAT", "PAD", "RESHAPE", "REVERSE", "SLICE", "TILE", "TRANSPOSE", "GATHER", "SCATTER"}


def rounds_floats(operator: TosaOperator) -> bool:
    """Whether implementations may differ in the operator's result."""
    has_floats = any("float" in x.dtype for x in (*operator.inputs, *operator.outputs))
    return has_floats and operator.name not in _EXACT


def label_rounded_floats(graph: Graph) -> dict[str, Value]:
    """The integers that are rounded from floats. Each gets a label, by which the file names it."""
    taken = Counter(y.label.name for node in graph.nodes for y in node.outputs if y.label)
    rounded = {}
    for number, node in enumerate(graph.nodes):
        x, y = node.inputs[0], node.outputs[0]
        if isinstance(node.op, tosa.Cast) and x.dtype.is_float and y.dtype.is_integer:
            if y.label is None or taken[y.label.name] > 1:
                y.label = Label(f"{next(iter(node.sources), '')}/rounded_{number}")
            rounded[y.label.name] = y
    return rounded


@activity("verifying")
def verify(
    request: ExportRequest,
    lowered: Graph,
    rounded: Mapping[str, Value],
    module: Module,
    to_flatbuffer: Callable[[Module], Content],
) -> Verification:
    """`module` was exported from `lowered`, after `label_rounded_floats` had found `rounded`."""
    _check_inputs_fit(request, module)
    main, runs = module.main, request.runs()[1]
    computed = (y for operator in main.operators for y in operator.outputs)
    cuts = {y: x for y in computed if (x := rounded.get(y.name)) and x.type.size == y.size}
    if cuts:
        main = replace(main, outputs=list(dict.fromkeys([*main.outputs, *cuts])))
        module = replace(module, main=main)
    operators = (op for op, _ in main.walk() if op.name.startswith(("CONV", "MATMUL")))
    backend = "cpu" if any(map(rounds_floats, operators)) else "reference"  # whichever is sooner

    runner = "tosa-ref" if tosa_tools.is_installed() else backend
    try:
        content = to_flatbuffer(module) if runner == "tosa-ref" else flatbuffer.encode(module)
        runtime = RUNNERS[runner].load(Job(content, floats=request.source.floats))
        feeds = (
            {x.name: run[x.name].astype(x.type.dtype.numpy) for x in main.inputs} for run in runs
        )
        found = [dict(zip((y.name for y in main.outputs), runtime.run(x))) for x in feeds]
    except BackendError as error:
        return Verification.impossible(error)

    factor, graph = float_factor(lowered), lowered
    if cuts:
        graph = cut_at(lowered, {x: Label(y.name) for y, x in cuts.items()})
        runs = [
            run | {y.name: outputs[y.name].astype(x.dtype.numpy).ravel() for y, x in cuts.items()}
            for run, outputs in zip(runs, found)
        ]
    if request.interface.changes_anything and not cuts:
        expected = _from_source(request, backend)
    else:
        expected = _run(backend, graph, runs)
    # TOSA lets an implementation add in any order, and Arm's model adds in sequence.
    judge = FloatJudge(lambda: iter([(graph, runs)]), factor, in_file=Arithmetic.SEQUENTIAL)
    cut_names = {y.name for y in cuts}

    def difference(run: int, name: str, y: Array) -> TensorDifference:
        steps = 1 + int(factor * abs(y.astype(np.float64)).max()) if name in cut_names else 0
        x = found[run][name].astype(y.dtype).reshape(y.shape)
        return judge.difference(run, name, runner, x, y, steps)

    comparisons = worst(
        difference(run, name, y)
        for run, outputs in enumerate(expected)
        for name, y in outputs.items()
    )
    return Verification(
        f"{RUNNERS[runner].title} against samebits' run of the source under "
        f"{request.source.profile.name} numerics, {'layer by layer' if cuts else 'end to end'}",
        comparisons,
    )


def _check_inputs_fit(request: ExportRequest, module: Module) -> None:
    for x, sample in itertools.product(module.main.inputs, request.samples):
        given = sample[x.name]
        if given.dtype.kind in "iu" and x.dtype == "int32" and np.any(given != given.astype("i4")):
            raise InputError(
                f"input {x.name!r} has values beyond int32, which is TOSA's widest input. "
                "Make them smaller in the model's interface, or convert to .tflite."
            )


def _run(backend: str, graph: Graph, runs: Runs) -> list[dict[str, Array]]:
    executable = backend_named(backend)(Recipe(secrets.token_hex(), lambda: graph), 1)
    results = (executable.run([run[name] for name in graph.inputs]) for run in runs)
    return [dict(zip(graph.outputs, outputs)) for outputs in results]


def _from_source(request: ExportRequest, backend: str) -> list[dict[str, Array]]:
    """The outputs of the unchanged source, so that a changed interface is verified too."""
    source, changes, runs = request.source, request.interface.outputs, request.runs()[0]
    graph = source.to_tosa(read_for(source.model, runs[0]))
    return [
        {name: change.to_converted(outputs[name]) for name, change in changes.items()}
        for outputs in _run(backend, graph, runs)
    ]
