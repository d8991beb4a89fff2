"""A model of a few layers alone, to run them on other inputs or to hand them to someone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samebits.content import Content
from samebits.errors import SamebitsError, support
from samebits.ir import Array, Graph, Value
from samebits.ir.rewrite import inline
from samebits.runners import Job, RunFailure, execute
from samebits.tools.diagnose.capture.sides import Feed, Side
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.file_tensors import as_in_file, as_value
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name


def _in_file(side: Side, value: Value, stored: Array) -> tuple[str, Array]:
    """The name and the contents of the file's tensor that `value` holds."""
    support(value.label, "cutting out a layer whose input or output has no name in the file")
    assert value.label is not None
    tensor = as_in_file(stored, value)
    known = side.shapes.get(value.label.name, ())
    return value.label.name, tensor.reshape(known) if len(known) > 1 else tensor


def cut_out(side: Side, subgraph: Subgraph, arrays: Sequence[Array]) -> tuple[Content, Feed]:
    """The subgraph as a model in the side's own format, and its inputs by name."""
    source, trace = side.spec.source, side.traces[0]
    states = {state.value for state in trace.network.graph.states}
    inputs = dict(
        _in_file(side, value, quantize(x, value.type))
        for value, x in zip(subgraph.inputs, arrays)
        if value not in states
    )
    output = subgraph.output
    while output.label is None and (readers := trace.network.readers.get(output)):
        output = readers[0].output
    outputs = dict([_in_file(side, output, np.empty(output.shape, output.dtype.numpy))])
    return source.model.extract(inputs, outputs), inputs


def rerun(side: Side, subgraph: Subgraph, arrays: Sequence[Array]) -> Array | None:
    """Runs the subgraph alone under the side's own runner. None if that cannot be done."""
    if side.spec.runner is None or subgraph.output.label is None:
        return None
    try:
        content, inputs = cut_out(side, subgraph, arrays)
    except SamebitsError:
        return None
    job = Job(content, numerics=side.spec.source.numerics, floats=side.spec.source.floats)
    outcome = execute(side.spec.runner, job, [inputs])
    if isinstance(outcome, RunFailure):
        return None
    return dequantize(as_value(outcome[0].outputs[0], subgraph.output), subgraph.output.type)


def written_as_onnx(subgraph: Subgraph, arrays: Sequence[Array]) -> tuple[Content, Feed]:
    """As `cut_out`, for a format whose files samebits cannot edit."""
    from samebits.formats.onnx.writer import onnx_file

    *names, result = (
        tensor_name(x) or f"tensor_{at}" for at, x in enumerate((*subgraph.inputs, subgraph.output))
    )
    names = [x if [*names, result].count(x) == 1 else f"{x}_{at}" for at, x in enumerate(names)]
    inputs = {name: Value(x.type) for name, x in zip(names, subgraph.inputs)}
    (output,) = inline(Graph.of(subgraph.inputs, [subgraph.output]), list(inputs.values()))
    content = onnx_file(Graph(inputs, {result: output}), profile=subgraph.profile).content
    return content, {name: quantize(x, v.type) for (name, v), x in zip(inputs.items(), arrays)}
