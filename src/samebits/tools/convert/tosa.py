"""Exporting to TOSA, as a `.tosa` file or as MLIR.

The file must give the bytes that samebits gives for the source. But TOSA only bounds float error,
and where a float is quantised, a difference of one step grows to many in the later layers. So the
graph is cut there: each such tensor is compared, and samebits goes on from the file's values.
"""

from __future__ import annotations

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from samebits import tosa
from samebits.backends import backend_named
from samebits.backends.executable import Recipe
from samebits.content import Content
from samebits.errors import BackendError, InputError
from samebits.formats.mlir.writer import write_mlir
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.module import Module, TosaOperator, TosaTensor
from samebits.formats.tosa.validator import validate
from samebits.ir import Array, Graph, Label, Node, Value
from samebits.ir.rewrite import rebuild
from samebits.progress import activity
from samebits.runners import tosa_tools
from samebits.runners.own import BackendRuntime, read_for
from samebits.runners.runtime import Job, Runtime
from samebits.tools.convert.exporting import ExportRequest, ExportResult
from samebits.tools.convert.precise import Arithmetic
from samebits.tools.convert.report import TensorDifference, Verification, float_factor
from samebits.tools.convert.rounding_error import FloatJudge

_EXACT = {"CONST", "IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE", "COND_IF", "WHILE_LOOP", "SELECT"}
_EXACT |= {"CONCAT", "PAD", "RESHAPE", "REVERSE", "SLICE", "TILE", "TRANSPOSE", "GATHER", "SCATTER"}


def export_tosa(request: ExportRequest) -> ExportResult:
    return _export(request, flatbuffer.encode, lambda content: content)


def export_mlir(request: ExportRequest) -> ExportResult:
    return _export(request, lambda module: write_mlir(module).encode(), tosa_tools.serialize)


@activity("writing and verifying TOSA")
def _export(
    request: ExportRequest,
    render: Callable[[Module], Content],
    to_flatbuffer: Callable[[Content], Content],
) -> ExportResult:
    lowered = request.source.to_tosa(request.graph)
    rounded = _label_rounded_floats(lowered)
    module = export_module(lowered)
    content, operators = render(module), [operator for operator, _ in module.main.walk()]
    notices = [*module.notices, f"it needs {validate(module)}."]
    floats = list(filter(_rounds_floats, operators))
    if floats:
        notices.append(
            "TOSA only bounds float error, so float results depend on the implementation."
        )

    _check_inputs_fit(request, module)
    computed = (y for operator in module.main.operators for y in operator.outputs)
    cuts = {y: x for y in computed if (x := rounded.get(y.name)) and x.type.size == y.size}
    exposed = replace(
        module,
        main=replace(module.main, outputs=list(dict.fromkeys([*module.main.outputs, *cuts]))),
    )
    verifier = _TosaVerifier(request, lowered, exposed, cuts)
    if tosa_tools.is_installed():
        verification = verifier.on_arms_model(render(exposed) if cuts else content, to_flatbuffer)
    else:
        verification = verifier.on_own_backend()
        notices.append(f"to verify on Arm's reference model, run `{tosa_tools.INSTALL}`.")

    quantized = any(x.quantization for node in request.graph.nodes for x in node.inputs)
    return ExportResult(
        content,
        dict(Counter(op.name for op in operators if not op.name.startswith("CONST")).most_common()),
        verification,
        tuple(dict.fromkeys(name for op in floats for name in op.sources)) if quantized else (),
        tuple(notices),
    )


def _check_inputs_fit(request: ExportRequest, module: Module) -> None:
    for x, sample in itertools.product(module.main.inputs, request.samples):
        given = sample[x.name]
        if given.dtype.kind in "iu" and x.dtype == "int32" and np.any(given != given.astype("i4")):
            raise InputError(
                f"input {x.name!r} has values beyond int32, which is TOSA's widest input. "
                "Make them smaller in the model's interface, or convert to .tflite."
            )


def _rounds_floats(operator: TosaOperator) -> bool:
    """Whether implementations may differ in the operator's result."""
    has_floats = any("float" in x.dtype for x in (*operator.inputs, *operator.outputs))
    return has_floats and operator.name not in _EXACT


def _label_rounded_floats(graph: Graph) -> dict[str, Value]:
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


class _TosaVerifier:
    """`cuts` are further outputs of `module`, and the values of `lowered` that they hold."""

    def __init__(
        self,
        request: ExportRequest,
        lowered: Graph,
        module: Module,
        cuts: Mapping[TosaTensor, Value],
    ):
        self.request, self.lowered, self.module, self.cuts = request, lowered, module, cuts
        self.factor = float_factor(lowered)
        has_float_products = any(
            op.name.startswith(("CONV", "MATMUL")) and _rounds_floats(op)
            for op, _ in module.main.walk()
        )
        self.backend = "cpu" if has_float_products else "reference"  # whichever is sooner done
        self.source_runs, self.runs = request.runs()

    def on_arms_model(
        self, content: Content, to_flatbuffer: Callable[[Content], Content]
    ) -> Verification:
        try:
            return self._verify("tosa-ref", tosa_tools.ReferenceModel(Job(to_flatbuffer(content))))
        except BackendError as error:
            return Verification("not compared", problem=str(error))

    def on_own_backend(self) -> Verification:
        job = Job(flatbuffer.encode(self.module), floats=self.request.source.floats)
        return self._verify(self.backend, BackendRuntime(job, self.backend))

    def _verify(self, runner: str, runtime: Runtime) -> Verification:
        main, found = self.module.main, []
        for run in self.runs:
            outputs = runtime.run(
                {x.name: run[x.name].astype(x.type.dtype.numpy) for x in main.inputs}
            )
            found.append({y.name: array for y, array in zip(main.outputs, outputs)})
        graph, runs = self._from_cuts(found) if self.cuts else (self.lowered, self.runs)
        expected = self._run(graph, runs) if self.cuts else self._from_source()
        # TOSA lets an implementation add in any order, and Arm's model adds in sequence.
        judge = FloatJudge(
            lambda: iter([(graph, runs)]), self.factor, in_file=Arithmetic.SEQUENTIAL
        )
        comparisons = [
            list(self._compare(partial(judge.difference, run), runner, *pair))
            for run, pair in enumerate(zip(found, expected))
        ]
        worst = (max(each, key=lambda c: (not c.agrees, c.error)) for each in zip(*comparisons))
        method = f"the program in {runner} against its source"
        method += f" under {self.request.source.profile.name} numerics"
        return Verification(method + (", rounding by rounding" if self.cuts else ""), tuple(worst))

    def _compare(
        self,
        difference: Callable[..., TensorDifference],
        runner: str,
        found: Mapping[str, Array],
        expected: Mapping[str, Array],
    ) -> Iterator[TensorDifference]:
        rounded = {tensor.name for tensor in self.cuts}
        for name, y in expected.items():
            steps = 1 + int(self.factor * abs(y.astype(np.float64)).max()) if name in rounded else 0
            yield difference(name, runner, found[name].astype(y.dtype).reshape(y.shape), y, steps)

    def _run(self, graph: Graph, runs: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        executable = backend_named(self.backend)(Recipe(secrets.token_hex(), lambda: graph), 1)
        results = (executable.run([run[name] for name in graph.inputs]) for run in runs)
        return [dict(zip(graph.outputs, outputs)) for outputs in results]

    def _from_source(self) -> list[dict[str, Array]]:
        """The source's own outputs, so that a changed interface is verified too."""
        source, interface = self.request.source, self.request.interface
        changes = [*interface.inputs.values(), *interface.outputs.values()]
        if not any(change.perm or change.int8 for change in changes):
            return self._run(self.lowered, self.runs)
        graph = source.to_tosa(read_for(source.model, self.source_runs[0]))
        return [
            {name: change.to_converted(outputs[name]) for name, change in interface.outputs.items()}
            for outputs in self._run(graph, self.source_runs)
        ]

    def _from_cuts(
        self, found: Sequence[Mapping[str, Array]]
    ) -> tuple[Graph, list[dict[str, Array]]]:
        """A graph that goes on from the file's values at each cut, and its inputs."""
        names = {value: tensor.name for tensor, value in self.cuts.items()}
        given, computed = dict[str, Value](), dict[str, Value]()

        def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
            results = node.op.apply(*inputs)
            if (name := names.get(node.outputs[0])) is None:
                return results
            computed[name], given[name] = results[0], Value(results[0].type)
            return [given[name]]

        graph = rebuild(self.lowered, translate)
        graph = replace(
            graph, inputs={**graph.inputs, **given}, outputs={**graph.outputs, **computed}
        )
        from_file = (
            {
                name: outputs[name].astype(x.dtype.numpy).reshape(x.shape)
                for name, x in given.items()
            }
            for outputs in found
        )
        return graph, [run | more for run, more in zip(self.runs, from_file)]
