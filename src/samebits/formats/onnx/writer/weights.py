"""The constants of an ONNX file that is being written. Large ones are copied only into the file."""

from __future__ import annotations

import onnx

from samebits.content import Content, DistinctPieces
from samebits.formats.onnx.embedded import LARGE_BYTES, OWN_FILE, entries_of, place, serialized
from samebits.ir import Array


class Weights:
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
        place(tensor, OWN_FILE, self._distinct.number(array), array.nbytes)
        return tensor

    def serialized(self, model: onnx.ModelProto) -> Content:
        """`model` has tensors that `tensor` made."""
        return serialized(model, lambda x: self._distinct.pieces[int(entries_of(x)["offset"])])
