"""The biases of a TFLite file's quantised layers, which `check` examines and repairs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import numpy as np

from samebits.content import Content
from samebits.formats.stored import StoredBias
from samebits.formats.tflite.listing import LINEAR_OPERANDS, operators_of
from samebits.formats.tflite.schema import integers, item, operator_name, schema, text
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.formats.tflite.surgery import tensor_names
from samebits.formats.tflite.tensors import tensor_constant
from samebits.ir import Array, DType


def stored_biases(content: Content) -> Iterator[StoredBias]:
    model = opened(content)
    for operator in operators_of(model, tensor_names(content)):
        x, weights, bias = operator.linear()
        if not (x and weights and bias and x.quantization and weights.quantization):
            continue
        graph = model.subgraphs[operator.position[0]]
        index = graph.operators[operator.position[1]].inputs[LINEAR_OPERANDS[operator.kind][2]]
        data = item(model.buffers, graph.tensors[index].buffer, "buffer").data
        steps = x.quantization.scales[0] * np.array(weights.quantization.scales)
        if data is None or len(steps) not in (1, bias.size):
            continue
        stored = tensor_constant(graph.tensors[index], operator.tensor, memoryview(data)).data
        assert stored is not None
        output = operator.output and operator.output.quantization
        yield StoredBias(
            operator.position,
            operator.tensor,
            stored.ravel(),
            np.array(bias.quantization.scales) if bias.quantization else None,
            steps,
            output.scales[0] if output else 0.0,
            x.dtype is DType.INT16,
        )


def with_biases(content: Content, counts: Mapping[StoredBias, Array]) -> Content:
    """Each of these layers gets a new bias tensor, since other layers may share the old one."""
    model = opened(content)
    for bias, integer in counts.items():
        graph = model.subgraphs[bias.position[0]]
        operator = graph.operators[bias.position[1]]
        position = LINEAR_OPERANDS[operator_name(model.operatorCodes[operator.opcodeIndex])][2]
        operator.inputs = list(operator.inputs)
        old = operator.inputs[position]
        tensor = copy.copy(graph.tensors[old])
        tensor.type = getattr(schema.TensorType, integer.dtype.name.upper())
        tensor.buffer = len(model.buffers)
        tensor.quantization = q = schema.QuantizationParametersT()
        q.scale, q.zeroPoint = (
            bias.accumulator_scales.astype(np.float32),
            np.zeros(len(bias.accumulator_scales), np.int64),
        )
        model.buffers.append(AlignedBuffer(integer.view(np.uint8)))
        if sum(integers(other.inputs).count(old) for other in graph.operators) == 1:
            graph.tensors[old] = tensor
        else:
            tensor.name = f"{text(tensor.name)}/{bias.position[1]}"
            operator.inputs[position] = len(graph.tensors)
            graph.tensors.append(tensor)
    return pack(model)
