"""The types and contents of a TFLite file's tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from samebits.content import Content
from samebits.errors import require, support
from samebits.formats.tflite.schema import (
    DTYPES,
    TYPE_NAMES,
    buffer_content,
    distinct_names,
    integers,
    item,
    operator_name,
    schema,
)
from samebits.formats.tflite.variables import StateVariable
from samebits.ir import Array, DType, Label, Quantization, TensorType, Value
from samebits.layers.blocks import BlockQuantized
from samebits.layers.layer import data_of

_PACKED = {"INT4": (DType.INT8, 4), "INT2": (DType.INT8, 2), "UINT4": (DType.UINT8, 4)}
"""Types with several elements to a byte: what kernels unpack them to, and their bits."""
NO_SCALE = np.finfo(np.float32).tiny
"""Stands for the scale zero, which converters give to a channel of zeros."""


def is_packed(tensor: Any) -> bool:
    return TYPE_NAMES.get(tensor.type) in _PACKED


def is_blockwise(tensor: Any) -> bool:
    q = tensor.quantization
    return bool(
        q and q.details and q.detailsType == schema.QuantizationDetails.BlockwiseQuantization
    )


def tensor_type(tensor: Any) -> TensorType:
    name = TYPE_NAMES.get(tensor.type, "unknown")
    support(tensor.type in DTYPES or name in _PACKED, f"tensors of type {name}")
    dtype = _PACKED[name][0] if name in _PACKED else DTYPES[tensor.type]
    shape, q = integers(tensor.shape), tensor.quantization
    support(q is None or not q.detailsType or is_blockwise(tensor), "custom quantisation")
    if (
        q is None
        or is_blockwise(tensor)
        or q.scale is None
        or not np.any(q.scale)
        or not dtype.is_integer
    ):
        return TensorType(dtype, shape)
    # Old converters gave a depthwise bias the axis of its weights.
    axis = 0 if len(shape) == 1 else q.quantizedDimension
    zero_point = 0 if q.zeroPoint is None or not len(q.zeroPoint) else q.zeroPoint
    scale = np.where(q.scale == 0, NO_SCALE, q.scale)
    return TensorType(dtype, shape, Quantization.of(dtype, scale, zero_point, axis))


def tensor_constant(tensor: Any, name: str, content: memoryview) -> Value:
    declared = tensor_type(tensor)
    positions = None if tensor.sparsity is None else _positions(tensor.sparsity, declared)
    count = declared.size if positions is None else len(positions)
    bits = _PACKED[TYPE_NAMES[tensor.type]][1] if is_packed(tensor) else 8 * declared.dtype.size
    needed = (count * bits + 7) // 8
    require(content or not count, f"tensor {name!r} is read, but is neither stored nor computed")
    require(len(content) >= needed, f"tensor {name!r} has {len(content)} bytes, but needs {needed}")

    data = np.frombuffer(content[:needed], declared.dtype.numpy)
    if is_packed(tensor):
        # The first element is in the low bits. Shifting it up and down again extends its sign.
        shifts = np.arange(8 - bits, -1, -bits, dtype=data.dtype)
        data = (data[:, None] << shifts).ravel() >> 8 - bits
    elif declared.dtype is DType.BOOL:
        data = data.view(np.uint8) != 0
    if positions is not None:
        stored, data = data, np.zeros(declared.size, data.dtype)
        data[positions] = stored[:count]
    aligned = np.require(data[: declared.size], None, "A")
    return Value(declared, data=aligned.reshape(declared.shape))


def _positions(sparsity: Any, dense: TensorType) -> Array:
    """Where each stored element of a sparse tensor lies in the flat dense one.

    The tensor is cut into blocks, which adds an axis for each entry of `blockMap`. The axes are
    nested in `traversalOrder`, and each level is either dense or compressed, as CSR's columns are.
    """
    order, blocked = integers(sparsity.traversalOrder), integers(sparsity.blockMap)
    levels = sparsity.dimMetadata or []
    require(
        sorted(order) == list(range(len(levels)))
        and len(levels) == dense.rank + len(blocked)
        and all(0 <= axis < dense.rank for axis in blocked),
        "a sparse tensor's axes do not match its shape",
    )
    sizes = list(dense.shape)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(dense.rank)]
    for extra, axis in enumerate(blocked, dense.rank):
        block = levels[order.index(extra)].denseSize
        require(block > 0 and sizes[axis] % block == 0, "a sparse tensor's blocks do not tile it")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level.format == schema.DimensionType.DENSE:
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        starts, indices = (
            np.array(integers(vector and vector.values), np.int64)
            for vector in (level.arraySegments, level.arrayIndices)
        )
        counts = np.diff(starts)
        require(
            len(counts) == len(positions)
            and np.all((counts >= 0) & (counts <= sizes[axis]))
            and counts.sum() == len(indices)
            and np.all((indices >= 0) & (indices < sizes[axis])),
            "a sparse tensor's indices do not match its shape",
        )
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions


class StoredSubgraph:
    """The tensors and operators of one `SubGraphT`, which is `table`."""

    def __init__(self, content: Content, file: Any, table: Any):
        self._content, self._file, self._table = content, file, table
        self.inputs, self.outputs = integers(table.inputs), integers(table.outputs)
        self.operators = table.operators or ()
        self.names = distinct_names(tensor.name for tensor in table.tensors or ())
        self._constants: dict[int, Value] = {}
        for index in self.inputs + self.outputs:
            self.tensor(index)

    def tensor(self, index: int) -> Any:
        return item(self._table.tensors, index, "tensor")

    def type(self, index: int) -> TensorType:
        """The type of a tensor that is not a constant, or of each part of a complex one."""
        tensor = self.tensor(index)
        support(not is_packed(tensor), "activations of fewer than 8 bits")
        support(not is_blockwise(tensor), "activations with a scale for each block")
        if tensor.type == schema.TensorType.COMPLEX64:
            return TensorType(DType.FLOAT32, integers(tensor.shape))
        return tensor_type(tensor)

    def variable(self, index: int) -> StateVariable | None:
        is_variable = self.tensor(index).isVariable
        return StateVariable(self.names[index], self, is_tensor=True) if is_variable else None

    def constant(self, index: int) -> Value:
        if index not in self._constants:
            stored, tensor = self._stored(index), self.tensor(index)
            if is_blockwise(tensor):
                stored = self._block_quantized(stored, tensor.quantization.details)
            self._constants[index] = stored
            stored.set_label(Label(self.names[index]))
        return self._constants[index]

    def _stored(self, index: int) -> Value:
        tensor = self.tensor(index)
        support(not tensor.externalBuffer, "weights in another file")
        buffer = item(self._file.buffers, tensor.buffer, "buffer")
        return tensor_constant(tensor, self.names[index], buffer_content(buffer, self._content))

    def _block_quantized(self, stored: Value, details: Any) -> Value:
        """Its real values. Without a shape, blocks run along the last axis."""
        support(BlockQuantized.suits(stored, DType.FLOAT32), f"blocks of {stored.type}")
        block = integers(details.blockShape) or (*[1] * (stored.rank - 1), details.blockSize)
        scales = self._stored(details.scales)
        require(scales.dtype.is_float, f"its weights' scales are {scales.dtype}, and not floats")
        support(scales.dtype.bits <= 32, "float64 scales")
        zeros = data_of(self._stored(details.zeroPoints)) if details.zeroPoints >= 0 else np.int8(0)
        parts = data_of(stored), data_of(scales), np.asarray(zeros)
        return BlockQuantized(*parts, block, DType.FLOAT32)

    def kind_of(self, table: Any) -> str:
        return operator_name(item(self._file.operatorCodes, table.opcodeIndex, "operator code"))
