"""A TFLite file's operators as they are stored, for checks that must not depend on reading them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from samebits.content import Content
from samebits.errors import UnsupportedError
from samebits.formats.tflite.schema import integers, item, operator_name, text
from samebits.formats.tflite.serialization import opened
from samebits.formats.tflite.surgery import tensor_names
from samebits.formats.tflite.tensors import tensor_constant, tensor_type
from samebits.ir import Array, TensorType

LINEAR_OPERANDS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2))
LINEAR_OPERANDS["TRANSPOSE_CONV"] = 2, 1, 3
"""The positions of the input, the weights and the bias."""
_DATA = {
    "TRANSPOSE_CONV": 2,
    **dict.fromkeys(("EMBEDDING_LOOKUP", "FILL", "SELECT_V2", "SPLIT"), 1),
}
_WEIGHTS = {"BATCH_MATMUL": 1, "SVDF": 1, "UNIDIRECTIONAL_SEQUENCE_LSTM": 2}
_WEIGHTS |= {kind: positions[1] for kind, positions in LINEAR_OPERANDS.items()}


def data_position(kind: str) -> int:
    """The position of the operand whose type chooses the kernel."""
    return _DATA.get(kind, 0)


@dataclass(frozen=True)
class StoredOperator:
    """`tensor` names its first output. An operand that is absent or of an unread type is None."""

    kind: str
    inputs: tuple[TensorType | None, ...]
    output: TensorType | None
    options: Mapping[str, Any]
    constant: Callable[[int], Array | None]
    """The contents of the operand at a position, if the file holds them."""
    tensor: str = ""
    position: tuple[int, int] = (0, 0)
    sparse: bool = False

    def operand(self, position: int) -> TensorType | None:
        return self.inputs[position] if 0 <= position < len(self.inputs) else None

    @property
    def data(self) -> TensorType | None:
        return self.operand(data_position(self.kind))

    @property
    def weights(self) -> TensorType | None:
        return self.operand(_WEIGHTS.get(self.kind, -1))

    @property
    def rescales(self) -> bool:
        """Whether the output has another scale or zero point than the data."""
        before, after = (x.quantization if x else None for x in (self.data, self.output))
        if before is None or after is None:
            return False
        ratio = before.scales[0] / after.scales[0]
        return abs(ratio - 1) > 1e-3 or before.zero_points != after.zero_points

    def linear(self) -> tuple[TensorType | None, TensorType | None, TensorType | None]:
        """The input, the weights and the bias of a layer that has them."""
        x, weights, bias = map(self.operand, LINEAR_OPERANDS.get(self.kind, (-1, -1, -1)))
        return x, weights, bias


def _type(tensor: Any) -> TensorType | None:
    try:
        return tensor and tensor_type(tensor)
    except UnsupportedError:
        return None


def _constant(model: Any, tensors: Sequence[Any], position: int) -> Array | None:
    if position >= len(tensors) or _type(tensor := tensors[position]) is None:
        return None
    if (data := item(model.buffers, tensor.buffer, "buffer").data) is None or not len(data):
        return None
    return tensor_constant(tensor, text(tensor.name), memoryview(data)).data


def operators_of(model: Any, names: Sequence[str]) -> Iterator[StoredOperator]:
    """The operators of every subgraph of a `ModelT`. `names` names the first one's tensors."""
    for number, graph in enumerate(model.subgraphs):
        for position, operator in enumerate(graph.operators or ()):
            kind = operator_name(item(model.operatorCodes, operator.opcodeIndex, "operator code"))
            first = next(iter(integers(operator.outputs)), -1)
            result, *operands = (
                None if index < 0 else item(graph.tensors, index, "tensor")
                for index in (first, *integers(operator.inputs))
            )
            name = text(result.name) if result else kind
            yield StoredOperator(
                kind,
                tuple(map(_type, operands)),
                _type(result),
                vars(operator.builtinOptions) if operator.builtinOptions else {},
                partial(_constant, model, operands),
                names[first] if number == 0 <= first else name,
                (number, position),
                any(x and x.sparsity for x in operands),
            )


def operators(content: Content) -> list[StoredOperator]:
    return list(operators_of(opened(content), tensor_names(content)))
