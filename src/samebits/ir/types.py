"""Element types, quantisation and tensor types."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from samebits.errors import (
    InvalidModelError,
    SizeLimitError,
    TooLargeError,
    UnsupportedError,
    require,
    support,
)
from samebits.ir.sizes import as_size, check_once, hint, maximum, varies

Array = NDArray[Any]
Shape = tuple[int, ...]
"""While `cpu` compiles for sizes that vary, an entry may be a `sizes.Symbolic`."""

MAX_RANK = 12
MAX_ELEMENTS = 2**31 - 1  # so that every index fits the 32 bits of a microcontroller or a GPU


def numpy_type(name: str) -> np.dtype[Any]:
    """`ml_dtypes` takes up to a second to import, so that waits until one of its types is named."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's `dtype.kind`, but "f" for bfloat16 too, which NumPy takes for raw bytes."""
    return "f" if _is_bfloat16(dtype) else dtype.kind


def as_array(data: ArrayLike, dtype: np.dtype[Any] | None) -> Array:
    """`np.asarray`. Releases of ml_dtypes round float64 differently, so that takes two steps."""
    if dtype is not None and _is_bfloat16(dtype) and np.asarray(data).dtype != dtype:
        data = np.asarray(data, np.float32)
    return np.asarray(data, dtype)


class DType(enum.Enum):
    """An element type. int4 is stored as int8, and int48 as int64."""

    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT48 = "int48"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    __hash__ = object.__hash__  # an enum's own is written in Python

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        name = np.dtype(dtype).name
        try:
            return DType(name)
        except ValueError:
            raise UnsupportedError(f"tensors of type {name}") from None

    @cached_property
    def storage(self) -> DType:
        return {DType.INT4: DType.INT8, DType.INT48: DType.INT64}.get(self, self)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type(self.storage.value)

    @cached_property
    def size(self) -> int:
        """Bytes that one stored element takes."""
        return self.numpy.itemsize

    @cached_property
    def bits(self) -> int:
        return {DType.BOOL: 1, DType.INT4: 4, DType.INT48: 48}.get(self, 8 * self.size)

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_half(self) -> bool:
        """Whether this is float16 or bfloat16, which are stored so and computed in float32."""
        return self.is_float and self.size == 2

    @cached_property
    def limits(self) -> np.finfo[Any]:
        """The range and the precision of a float type."""
        if self is not DType.BFLOAT16:
            return np.finfo(self.numpy)
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed integer type."""
        return self.value.startswith("int")

    @cached_property
    def min(self) -> int:
        """The smallest value of an integer type."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @cached_property
    def max(self) -> int:
        """The largest value of an integer type."""
        return (1 << self.bits - self.is_signed) - 1


@dataclass(frozen=True)
class Quantization:
    """`real = scale * (stored - zero_point)`, for the whole tensor or for each slice of `axis`."""

    dtype: DType
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @staticmethod
    def of(
        dtype: DType, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None
    ) -> Quantization:
        """Checked parameters. Scales are float32 values, and a single one means per-tensor."""
        scales, zeros = np.asarray(scale, np.float32).ravel(), np.asarray(zero_point).ravel()
        require(dtype.is_integer, f"a {dtype} tensor cannot be quantised")
        require(scales.size and zeros.size in (1, scales.size), "each scale needs one zero point")
        require(np.all(np.isfinite(scales) & (scales > 0)), "scales must be positive and finite")
        require(
            dtype.min <= zeros.min() and zeros.max() <= dtype.max,
            f"a zero point lies outside the range of {dtype}",
        )
        require(scales.size == 1 or axis is not None, "per-channel scales need an axis")
        return Quantization(
            dtype,
            tuple(scales.tolist()),
            tuple(np.broadcast_to(zeros, scales.shape).astype(np.int64).tolist()),
            axis if scales.size > 1 else None,
        )

    @property
    def scale(self) -> float:
        support(self.axis is None, "per-channel scales on this tensor")
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        support(len(set(self.zero_points)) == 1, "per-channel zero points on this tensor")
        return self.zero_points[0]

    @property
    def signed(self) -> Quantization:
        """The int8 form of uint8 parameters, for values stored 128 lower. Others are unchanged."""
        if self.dtype is not DType.UINT8:
            return self
        return replace(self, dtype=DType.INT8, zero_points=tuple(z - 128 for z in self.zero_points))

    def arrays(self, rank: int) -> tuple[Array, Array]:
        """float32 scales and int64 zero points that broadcast against a tensor of `rank`."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, np.float32).reshape(shape), np.reshape(self.zero_points, shape)

    def real(self, stored: Array) -> Array:
        """The float32 numbers that `stored` stands for."""
        scales, zero_points = self.arrays(stored.ndim)
        centred = np.subtract(stored, zero_points, dtype=np.float32, casting="unsafe")
        return np.asarray(centred * scales)

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale:.6g}, zero point {self.zero_point}"
        return f"{len(self.scales)} scales on axis {self.axis}"


def _check_shape(shape: Shape) -> None:
    if not all(size >= 0 for size in shape):
        raise InvalidModelError(f"the shape {list(shape)} has a negative size")
    support(len(shape) <= MAX_RANK, f"a tensor of rank {len(shape)} (the limit is {MAX_RANK})")
    if math.prod(maximum(size, 1) for size in shape) > MAX_ELEMENTS:
        sizes = list(map(hint, shape))
        tensor = f"a tensor of shape {sizes} (the limit is {MAX_ELEMENTS} elements)"
        raise (SizeLimitError(f"it needs {tensor}") if varies(shape) else TooLargeError(tensor))


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type. Only the model graph has quantised types."""

    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        shape = tuple(map(as_size, self.shape))
        object.__setattr__(self, "shape", shape)
        check_once(_check_shape, shape)
        if (q := self.quantization) is not None:
            require(q.dtype is self.dtype, f"{self.dtype} data has a {q.dtype} zero point")
            require(
                q.axis is None or (0 <= q.axis < len(shape) and shape[q.axis] == len(q.scales)),
                f"{q} do not fit the shape {list(shape)}",
            )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def plain(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quantization)

    def __str__(self) -> str:
        return str(TensorInfo("", self.shape, self.dtype.numpy, self.quantization))


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as its model declares it. A symbolic dimension is a string.

    `shape` is None where the file does not even give the rank.
    """

    name: str
    shape: tuple[int | str, ...] | None
    dtype: np.dtype[Any]
    quantization: Quantization | None = None

    @staticmethod
    def of(name: str, tensor: TensorType) -> TensorInfo:
        return TensorInfo(name, tensor.shape, tensor.dtype.numpy, tensor.quantization)

    def to_json(self) -> dict[str, Any]:
        q = self.quantization
        quantization = q and {"scales": q.scales, "zero_points": q.zero_points, "axis": q.axis}
        fields = {"name": self.name, "shape": self.shape, "dtype": self.dtype.name}
        return fields | {"quantization": quantization}

    @staticmethod
    def from_json(data: dict[str, Any]) -> TensorInfo:
        dtype, q = numpy_type(data["dtype"]), data["quantization"]
        shape = None if data["shape"] is None else tuple(data["shape"])
        quantization = q and Quantization.of(
            DType.of(dtype), q["scales"], q["zero_points"], q["axis"]
        )
        return TensorInfo(data["name"], shape, dtype, quantization)

    @property
    def static_shape(self) -> Shape | None:
        if self.shape is None or any(isinstance(size, str) for size in self.shape):
            return None
        return tuple(map(int, self.shape))

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ",".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}]" + (f" ({self.quantization})" if self.quantization else "")
