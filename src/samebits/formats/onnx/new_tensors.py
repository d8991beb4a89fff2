"""The constants that a writer or an editor makes. Large ones are copied only into the file."""

from __future__ import annotations

import onnx

from samebits.content import Content, DistinctPieces, Piece
from samebits.formats.onnx.embedded import LARGE_BYTES, entries_of, place, serialized
from samebits.formats.onnx.tensors import Tensors
from samebits.ir import Array

_HELD = "\0new"  # a location that no file can have. The offset is the number of a piece


class NewTensors:
    def __init__(self) -> None:
        self._distinct = DistinctPieces()

    def key(self, array: Array, any_shape: bool = False) -> object:
        """Equal for equal tensors."""
        return array.dtype, None if any_shape else array.shape, self._distinct.number(array)

    def tensor(self, array: Array, name: str) -> onnx.TensorProto:
        is_packed = array.itemsize == 1 and array.dtype.kind not in "biu"  # it may have fewer bits
        if array.nbytes < LARGE_BYTES or is_packed:
            return onnx.numpy_helper.from_array(array, name)
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind)
        place(tensor, _HELD, self._distinct.number(array), array.nbytes)
        return tensor

    def serialized(self, model: onnx.ModelProto, old: Tensors | None = None) -> Content:
        """`model` has tensors that `tensor` made, and perhaps the `old` ones of an opened file."""

        def data_of(tensor: onnx.TensorProto) -> Piece:
            entries = entries_of(tensor)
            if old is not None and entries["location"] != _HELD:
                return old.external_data(tensor)
            return self._distinct.pieces[int(entries["offset"])]

        return serialized(model, data_of)
