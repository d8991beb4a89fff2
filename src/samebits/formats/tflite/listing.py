"""A TFLite file's operators as they are stored, for checks that must not depend on reading them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import UnsupportedError
from samebits.formats.biases import StoredBias
from samebits.formats.tflite.schema import integers, item, operator_name, schema, text
from samebits.formats.tflite.surgery import AlignedBuffer, opened, pack, tensor_names
from samebits.formats.tflite.tensors import tensor_constant, tensor_type
from samebits.ir import Array, DType, TensorType

_OPERANDS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2))
_OPERANDS["TRANSPOSE_CONV"] = 2, 1, 3
"""The positions of the input, the weights and the bias."""


@dataclass(frozen=True)
class Operator:
    """`tensor` names its first output. An operand that is absent or of a foreign type is None."""

    kind: str
    tensor: str
    place: tuple[int, int]
    inputs: tuple[TensorType | None, ...]
    output: TensorType | None

    def linear(self) -> tuple[TensorType | None, TensorType | None, TensorType | None]:
        """The input, the weights and the bias of a layer that has them."""
        padded = (*self.inputs, None, None, None, None)
        x, weights, bias = (padded[at] for at in _OPERANDS.get(self.kind, (-1, -1, -1)))
        return x, weights, bias


def _type(graph: Any, index: int) -> TensorType | None:
    try:
        return None if index < 0 else tensor_type(item(graph.tensors, index, "tensor"))
    except UnsupportedError:
        return None


def _operators(model: Any, names: list[str]) -> Iterator[Operator]:
    for number, graph in enumerate(model.subgraphs):
        for position, operator in enumerate(graph.operators or ()):
            kind = operator_name(item(model.operatorCodes, operator.opcodeIndex, "operator code"))
            first = next(iter(integers(operator.outputs)), -1)
            name = kind if first < 0 else text(item(graph.tensors, first, "tensor").name)
            yield Operator(
                kind,
                names[first] if number == 0 <= first else name,
                (number, position),
                tuple(_type(graph, index) for index in integers(operator.inputs)),
                _type(graph, first),
            )


def operators(content: bytes) -> list[Operator]:
    return list(_operators(opened(content), tensor_names(content)))


def stored_biases(content: bytes, path: Path | None) -> Iterator[StoredBias]:
    model = opened(content)
    for operator in _operators(model, tensor_names(content)):
        x, weights, bias = operator.linear()
        if not (x and weights and bias and x.quantization and weights.quantization):
            continue
        graph = model.subgraphs[operator.place[0]]
        index = graph.operators[operator.place[1]].inputs[_OPERANDS[operator.kind][2]]
        data = item(model.buffers, graph.tensors[index].buffer, "buffer").data
        steps = x.quantization.scales[0] * np.array(weights.quantization.scales)
        if data is None or len(steps) not in (1, bias.size):
            continue
        stored = tensor_constant(graph.tensors[index], operator.tensor, memoryview(data)).data
        assert stored is not None
        output = operator.output and operator.output.quantization
        yield StoredBias(
            operator.place,
            operator.tensor,
            stored.ravel(),
            np.array(bias.quantization.scales) if bias.quantization else None,
            steps,
            output.scales[0] if output else 0.0,
            x.dtype is DType.INT16,
        )


def with_biases(content: bytes, path: Path | None, counts: Mapping[StoredBias, Array]) -> bytes:
    """Each of these layers gets a new bias tensor, since other layers may share the old one."""
    model = opened(content)
    for bias, integer in counts.items():
        graph = model.subgraphs[bias.place[0]]
        operator = graph.operators[bias.place[1]]
        position = _OPERANDS[operator_name(model.operatorCodes[operator.opcodeIndex])][2]
        operator.inputs = list(operator.inputs)
        old = operator.inputs[position]
        tensor = copy.copy(graph.tensors[old])
        tensor.type = getattr(schema.TensorType, integer.dtype.name.upper())
        tensor.buffer = len(model.buffers)
        tensor.quantization = q = schema.QuantizationParametersT()
        q.scale, q.zeroPoint = bias.steps.astype(np.float32), np.zeros(len(bias.steps), np.int64)
        model.buffers.append(AlignedBuffer(integer.view(np.uint8)))
        if sum(integers(other.inputs).count(old) for other in graph.operators) == 1:
            graph.tensors[old] = tensor
        else:
            tensor.name = f"{text(tensor.name)}/{bias.place[1]}"
            operator.inputs[position] = len(graph.tensors)
            graph.tensors.append(tensor)
    return pack(model)
