"""The forms in which a device may write a tensor: a layout, and a type of number."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samebits.errors import InputError
from samebits.ir import Array, Shape, TensorType, kind_of
from samebits.tools.diagnose.capture.dumps import text
from samebits.tools.diagnose.capture.dumps.files import RAW_SUFFIXES, TEXT_SUFFIXES, DumpFile
from samebits.tools.diagnose.graph.dequantized import quantize
from samebits.tools.diagnose.graph.layouts import squeezed

MODEL_LAYOUT, MODEL_TYPE = "model-layout", "model-type"
_MULTIPLES = (4, 8, 16, 32, 64)
_RAW_TYPES = ("float32", "float16", "uint8", "int8", "uint16", "int16", "int32", "int64", "float64")


@dataclass(frozen=True)
class DumpPrecision:
    """How far a dump's values may be from the device's. `half` means that they are float16."""

    relative: float = 0.0
    absolute: float = 0.0
    half: bool = False

    def bound(self, values: Array) -> Array:
        sizes = abs(np.nan_to_num(values, posinf=0, neginf=0))
        return np.asarray(self.relative * sizes + self.absolute)

    def __add__(self, other: DumpPrecision) -> DumpPrecision:
        errors = self.relative + other.relative, self.absolute + other.absolute
        return DumpPrecision(*errors, self.half or other.half)


EXACT, HALF = DumpPrecision(), DumpPrecision(2.0**-11, 2.0**-25, half=True)


@dataclass(frozen=True)
class Layout:
    """The channels, which are `axis` in the model's file, are padded to a `multiple` and placed.

    In "blocks" they are split in two, as in NC4HW4: the block comes first, and its lanes last.
    """

    axis: Literal[1, -1]
    place: Literal["first", "last", "blocks"]
    multiple: int = 1

    @property
    def moves(self) -> bool:
        return self.place != ("first" if self.axis == 1 else "last")

    def __str__(self) -> str:
        if self.place == "blocks":
            return f"blocks-of-{self.multiple}"
        words = [f"channels-{self.place}"] if self.moves else []
        if self.multiple > 1:
            words.append(f"padded-to-{self.multiple}")
        return ",".join(words) or MODEL_LAYOUT

    def _split(self, shape: Shape) -> tuple[int, int, Shape]:
        """The batch, the channels and the other sizes."""
        batch, *rest = (1, 1, *shape)[-max(len(shape), 2) :]
        channels = rest.pop(0 if self.axis == 1 else -1)
        return batch, channels, tuple(rest)

    def stored_shape(self, shape: Shape) -> Shape:
        batch, channels, rest = self._split(shape)
        blocks = -(-channels // self.multiple)
        if self.place == "blocks":
            return batch, blocks, *rest, self.multiple
        padded = blocks * self.multiple
        return (batch, padded, *rest) if self.place == "first" else (batch, *rest, padded)

    def offsets(self, shape: Shape, positions: Array) -> Array:
        """Where the elements at these flat positions of the tensor are stored."""
        _, channels, rest = self._split(shape)
        pixels, padded = math.prod(rest), -(-channels // self.multiple) * self.multiple
        sample, inside = np.divmod(positions, channels * pixels)
        if self.axis == 1:
            channel, pixel = np.divmod(inside, pixels)
        else:
            pixel, channel = np.divmod(inside, channels)
        lanes = {"first": 1, "last": padded, "blocks": self.multiple}[self.place]
        block, lane = np.divmod(channel, lanes)
        return np.asarray(((sample * (padded // lanes) + block) * pixels + pixel) * lanes + lane)


PLAIN = Layout(-1, "last")
_ORDERS = PLAIN, Layout(1, "first"), Layout(-1, "first"), Layout(1, "last")
LAYOUTS = (
    *(Layout(x.axis, x.place, multiple) for multiple in (1, *_MULTIPLES) for x in _ORDERS),
    *(Layout(x.axis, "blocks", multiple) for multiple in _MULTIPLES for x in _ORDERS[:2]),
)
"""From the plainest to the rarest."""
NUMBERS = (MODEL_TYPE, "dequantised", *_RAW_TYPES)


@dataclass(frozen=True, eq=False)
class FileReading:
    """One way to take a file's flat `array` as a tensor.

    `number` is the model's type at any width, "dequantised", the float type that stands in for the
    model's, or the integer type of the other signedness, whose values are half its range apart.
    """

    tensor: TensorType
    array: Array
    layout: Layout
    number: str
    precision: DumpPrecision = EXACT

    @property
    def words(self) -> tuple[str, str]:
        return str(self.layout), self.number

    @property
    def is_plain(self) -> bool:
        return self.words == (MODEL_LAYOUT, MODEL_TYPE)

    def could_undo_a_fault(self, usual: FileReading) -> bool:
        """Whether it moves or shifts the values in a way that the `usual` reading does not."""
        shifts = "int" in self.number and self.number != usual.number
        return shifts or (self.layout.moves and self.layout != usual.layout)

    def stored(self, positions: Array | None = None) -> Array:
        """The tensor as the model stores it, or its elements at these flat positions."""
        tensor = self.tensor
        if positions is None:
            if str(self.layout) == MODEL_LAYOUT:
                return self._converted(self.array.reshape(tensor.shape))
            offsets = self.layout.offsets(tensor.shape, np.arange(tensor.size))
            return self._converted(self.array[offsets].reshape(tensor.shape))
        if tensor.quantization and tensor.quantization.axis is not None:
            return np.asarray(self.stored().flat[positions])
        return self._converted(self.array[self.layout.offsets(tensor.shape, positions)])

    def _converted(self, values: Array) -> Array:
        dtype = self.tensor.dtype.numpy
        with np.errstate(all="ignore"):
            if self.number == "dequantised":
                return quantize(values.astype(np.float32), self.tensor)
            if kind_of(dtype) in "fb" or (values.dtype == dtype and self.number == MODEL_TYPE):
                return values.astype(dtype, copy=False)
            shift = 0 if self.number == MODEL_TYPE else 1 << (8 * dtype.itemsize - 1)
            return (values.astype(np.int64) + shift).astype(dtype)  # it wraps in either direction


def _numbers(values: Array, tensor: TensorType) -> Iterator[str]:
    """What these values could be, the likeliest first."""
    dtype = tensor.dtype.numpy
    if values.dtype == dtype:
        yield MODEL_TYPE
    elif kind_of(values.dtype) == "f" and kind_of(dtype) == "f":
        yield values.dtype.name
    elif kind_of(values.dtype) in "fiub" and kind_of(dtype) != "f":
        if kind_of(values.dtype) == "f" and not np.isfinite(values).all():
            return
        if kind_of(values.dtype) == "f" and tensor.quantization:
            yield "dequantised"
        if kind_of(values.dtype) == "f" and np.any(values != np.rint(values)):
            return
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        is_own = tensor.dtype.min <= low and high <= tensor.dtype.max
        other = np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
        is_other = np.iinfo(other).min <= low and high <= np.iinfo(other).max
        is_other &= dtype.kind != "b" and dtype.itemsize <= 2
        if is_own and values.dtype != other:
            yield MODEL_TYPE
        if is_other:
            yield other.name
        if (is_own or is_other) and (values.dtype == other or not is_own):
            yield MODEL_TYPE  # the same bytes, under the other signedness


def _layouts(size: int, tensor: TensorType) -> list[Layout]:
    return [x for x in LAYOUTS if math.prod(x.stored_shape(tensor.shape)) == size]


def _readings(
    array: Array, tensor: TensorType, layouts: list[Layout], precision: DumpPrecision = EXACT
) -> Iterator[FileReading]:
    flat = array.ravel()
    if flat.dtype == np.float16 and tensor.dtype.numpy != np.float16:
        precision = HALF
    numbers = None
    for layout in layouts:
        if flat.size > tensor.size:  # the padding may hold anything
            some = np.arange(0, tensor.size, tensor.size // 4096 + 1)
            numbers = list(_numbers(flat[layout.offsets(tensor.shape, some)], tensor))
        elif numbers is None:
            numbers = list(_numbers(flat, tensor))
        for number in numbers:
            is_rounded = number == "dequantised" or tensor.dtype.is_float
            yield FileReading(tensor, flat, layout, number, precision if is_rounded else EXACT)


def _from_array(array: Array, tensor: TensorType, file: DumpFile) -> list[FileReading]:
    layouts, sizes = _layouts(array.size, tensor), squeezed(array.shape)
    shaped = [x for x in layouts if squeezed(x.stored_shape(tensor.shape)) == sizes]
    if not shaped and array.ndim == tensor.rank and sorted(sizes) == sorted(squeezed(tensor.shape)):
        raise InputError(
            f"{file} has the shape {list(array.shape)}, but in the model's file its tensor is "
            f"{tensor.plain}. Transpose it to that order."
        )
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return list(_readings(native, tensor, shaped or layouts))


def _from_raw(content: bytes, tensor: TensorType) -> Iterator[FileReading]:
    for dtype in dict.fromkeys([tensor.dtype.numpy, *map(np.dtype, _RAW_TYPES)]):
        if len(content) % dtype.itemsize == 0:
            array = np.frombuffer(content, dtype)
            yield from _readings(array, tensor, _layouts(array.size, tensor))


def _from_text(content: bytes, tensor: TensorType) -> list[FileReading]:
    tokens: list[str] = []
    for found in text.token_lists(content):
        if len(found) == tensor.size:
            tokens = found
            break
        tokens = found if not tokens and _layouts(len(found), tensor) else tokens
    values, layouts = text.numbers(tokens), _layouts(len(tokens), tensor)
    precision = DumpPrecision(*text.rounding_of(tokens))
    if tensor.dtype.is_float:
        with np.errstate(over="ignore"):
            return list(_readings(values.astype(tensor.dtype.numpy), tensor, layouts, precision))
    # "%g" prints a float such as 6.0 as it prints an integer.
    arrays = [values] if kind_of(values.dtype) == "f" else [values, values.astype(np.float64)]
    return [x for array in arrays for x in _readings(array, tensor, layouts, precision)]


def readings(file: DumpFile, tensor: TensorType) -> list[FileReading]:
    """Every way to read the file that fits its size, the plainest first."""
    content, suffix = file.content(), file.path.suffix.lower()
    if isinstance(content, np.ndarray):
        found = _from_array(content, tensor, file)
        held = f"holds {content.dtype}{list(content.shape)}"
    elif suffix in TEXT_SUFFIXES:
        found = _from_text(content, tensor)
        held = "" if found else text.described(content)
    else:
        is_text = suffix not in RAW_SUFFIXES and content.isascii()
        found = (is_text and _from_text(content, tensor)) or list(_from_raw(content, tensor))
        held = f"has {len(content)} bytes"
    if not found:
        raise InputError(
            f"{file} {held}, but its tensor is {tensor.plain}, which has {tensor.size} values in "
            f"{tensor.nbytes} bytes. No other type or padding of channels explains that. "
            "Capture it again, or remove the file."
        )
    return sorted(found, key=lambda reading: LAYOUTS.index(reading.layout))


def form_words(form: str | None) -> tuple[str, str]:
    """The layout and the type of number that `--dump-form` names. Either may be empty."""
    words = (form or "").lower().replace(",", " ").split()
    numbers = [word for word in words if word in NUMBERS]
    layout = ",".join(sorted({*words} - {*numbers}))
    if len(numbers) > 1 or layout not in {"", *map(str, LAYOUTS)}:
        raise InputError(
            f"{form!r} is not the form of a dump. Give a layout ({MODEL_LAYOUT}, channels-first or "
            f"channels-last, with padded-to-N, or blocks-of-N), a type ({', '.join(NUMBERS[:6])}), "
            "or both with a comma between."
        )
    return layout, "".join(numbers)
