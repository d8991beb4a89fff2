"""If and Loop. A subgraph reads outer tensors by name, so only what changes is passed to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx

from samebits import tosa
from samebits.formats.onnx.structure import ordered
from samebits.formats.onnx.writer.file import OnnxBuilder, Operand, declared
from samebits.formats.onnx.writer.rules import write
from samebits.ir import DType, TensorType, Value
from samebits.ir.rewrite import inline

_LOOP_INPUTS = TensorType(DType.INT64, ()), TensorType(DType.BOOL, ())  # its count and condition


def _subgraph(
    file: OnnxBuilder, types: Sequence[TensorType], body: Callable[..., Sequence[Value]]
) -> onnx.GraphProto:
    with file.subgraph() as nodes:
        inputs = [file.names.unique("carried") for _ in types]
        results = body(*map(file.value, inputs, types))
        outputs = [file.add("Identity", y) for y in results]  # each must be a tensor of its own
    return onnx.helper.make_graph(
        ordered(nodes, outputs),
        file.names.unique("region"),
        list(map(declared, inputs, types)),
        [declared(name, y.type) for name, y in zip(outputs, results)],
    )


def _outer(file: OnnxBuilder, operands: Sequence[Value]) -> list[Value]:
    """The operands, written outside the subgraph. A constant stays one, so that it folds."""
    return [x if x.is_constant else file.value(x, x.type) for x in operands]


@write.register
def _if(op: tosa.CondIf, file: OnnxBuilder, condition: Value, *operands: Value) -> list[str]:
    captures = _outer(file, operands)
    return file.add_many(
        len(op.then.results),
        "If",
        condition,
        then_branch=_subgraph(file, (), lambda: inline(op.then, captures)),
        else_branch=_subgraph(file, (), lambda: inline(op.otherwise, captures)),
    )


@write.register
def _loop(op: tosa.WhileLoop, file: OnnxBuilder, *operands: Value) -> Sequence[Operand]:
    first, pairs = _outer(file, operands), zip(op.body.parameters, op.body.results)
    changing = [at for at, (before, after) in enumerate(pairs) if after is not before]

    def with_changed(values: Sequence[Value]) -> list[Value]:
        changed = dict(zip(changing, values, strict=True))
        return [changed.get(at, x) for at, x in enumerate(first)]

    def goes_on(values: Sequence[Value]) -> Value:
        return tosa.reshape(inline(op.condition, values)[0], ())

    def body(count: Value, condition: Value, *carried: Value) -> list[Value]:
        results = inline(op.body, with_changed(carried))
        changed = [results[at] for at in changing]
        return [goes_on(with_changed(changed)), *changed]

    if not changing:
        return first
    carried, types = [first[at] for at in changing], [first[at].type for at in changing]
    graph = _subgraph(file, [*_LOOP_INPUTS, *types], body)
    last = file.add_many(len(changing), "Loop", "", goes_on(first), *carried, body=graph)
    return with_changed(list(map(file.value, last, types)))
