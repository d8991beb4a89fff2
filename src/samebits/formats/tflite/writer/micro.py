"""Refusing the written operators that TFLite Micro cannot run."""

from __future__ import annotations

from collections.abc import Iterable

from samebits.formats.refusals import Refusals
from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import StoredOperator
from samebits.formats.tflite.schema import schema
from samebits.formats.tflite.writer.builtin import ABSENT, Builtin
from samebits.ir import Node

_ACTIVATION = "fusedActivationFunction"


def micro_lacks(node: Node) -> str | None:
    """What TFLite Micro would need to run this operator correctly."""
    if not isinstance(op := node.op, Builtin):
        return None
    activation = op.options.get(_ACTIVATION, "NONE")
    operator = StoredOperator(
        op.code,
        inputs=tuple(None if x is ABSENT else x.type for x in node.inputs),
        output=node.outputs[0].type,
        options={**op.options, _ACTIVATION: getattr(schema.ActivationFunctionType, activation)},
        constant=lambda at: node.inputs[at].data,
    )
    faulty = (f"{op.code} {fault.form}" for fault in micro.faults(operator))
    return micro.lacks(operator) or next(faulty, None)


def check_for_micro(nodes: Iterable[Node]) -> None:
    refusals = Refusals()
    for node in nodes:
        if lacking := micro_lacks(node):
            for source in node.sources or ("the model's interface",):
                refusals.add(f"{lacking}, which TFLite Micro lacks", source)
    refusals.check()
