"""For TFLite Micro: other forms for the layers that it gets wrong, and refusing what it lacks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from samebits import layers, tosa
from samebits.errors.advice import advice
from samebits.formats.refusals import Refusals
from samebits.formats.tflite import micro
from samebits.formats.tflite.listing import StoredOperator
from samebits.formats.tflite.schema import schema
from samebits.formats.tflite.writer.activations import FUSED
from samebits.formats.tflite.writer.builtin import ABSENT, Builtin
from samebits.ir import DType, Graph, Node, Quantization, Value, constant
from samebits.ir.rewrite import rewrite
from samebits.numerics.profiles import LITERT_REF
from samebits.passes.approximations import approximated

_ACTIVATION = "fusedActivationFunction"
_TANH = Quantization.of(DType.INT8, 1 / 128, 0)


def _rescale_first(node: Node) -> Value | None:
    """RELU6 ignores its output's scale."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, layers.Clip)
    if op.activation != FUSED["RELU6"] or x.quantization == op.output:
        return None
    return op(layers.requantize(x, op.output))


def _tanh_as_table(node: Node) -> Value | None:
    """TANH ignores its output's scale too."""
    op = node.op
    assert isinstance(op, layers.Unary)
    if op.function != "tanh" or node.output.dtype is not DType.INT8 or op.output == _TANH:
        return None
    return tosa.annotate(op.lower(LITERT_REF, *node.inputs), op.output)


def _wide_bias(node: Node) -> Value | None:
    """An int16 TRANSPOSE_CONV reads its bias as int64."""
    x, weights, bias = node.inputs
    if (x.dtype, bias.dtype) != (DType.INT16, DType.INT32) or bias.data is None:
        return None
    approximated(
        node, "TFLite Micro needs an int64 bias here, with which the layer rounds otherwise", 1
    )
    scales = bias.quantization and replace(bias.quantization, dtype=DType.INT64)
    return node.op(x, weights, constant(bias.data, DType.INT64, scales))


def without_micro_faults(graph: Graph) -> Graph:
    """Reading has removed most other forms in `micro.faults`. The rest are refused."""
    return rewrite(
        graph,
        {
            layers.Clip: [_rescale_first],
            layers.Unary: [_tanh_as_table],
            layers.TransposeConvolution: [_wide_bias],
        },
    )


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
    refusals.check(
        advice("export the model without them", "write it for LiteRT by leaving out --for")
    )
