"""From a picture to a model's input."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from samebits.errors import InputError
from samebits.ir import Array, TensorInfo

Layout = Literal["nchw", "nhwc"]
Fit = Literal["stretch", "crop"]
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preprocessing:
    """The input is `(pixel * scale - mean) / std`, with pixels from 0 to 255.

    `scale` is 1/255 by default, or 1 if a mean or a deviation above one shows that they are in
    pixels. With none of the three, an 8-bit input takes the pixels themselves (less 128 for int8).
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    scale: float | None = None
    bgr: bool = False
    layout: Layout | None = None
    fit: Fit = "stretch"

    def tensor(self, content: bytes, info: TensorInfo, name: str) -> Array:
        """The image file `content`, called `name` in errors, as a value for the input `info`."""
        channels_first, (height, width, channels) = self._geometry(info)
        image = _decode(content, name, _MODES[channels])
        size = width or image.width, height or image.height
        resize = ImageOps.fit if self.fit == "crop" else Image.Image.resize
        pixels = np.asarray(resize(image, size, Image.Resampling.BILINEAR)).reshape(*size[::-1], -1)
        if self.bgr and channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
        values = self._values(pixels, info)
        values = values.transpose(2, 0, 1) if channels_first else values
        return np.ascontiguousarray(values[None] if len(info.shape or ()) == 4 else values)

    def normalized(self, pixels: Array, info: TensorInfo) -> Array:
        """An array that has the input's shape already, after `scale`, `mean` and `std`."""
        if max(len(self.mean), len(self.std)) <= 1:
            return self._values(pixels.reshape(1, -1, 1), info).reshape(pixels.shape)
        axis = -3 if self._geometry(info)[0] else -1
        last = np.moveaxis(pixels, axis, -1)
        values = self._values(last.reshape(1, -1, last.shape[-1]), info).reshape(last.shape)
        return np.ascontiguousarray(np.moveaxis(values, -1, axis))

    def _geometry(self, info: TensorInfo) -> tuple[bool, tuple[int, int, int]]:
        """Whether channels come first, and the height, width and channels. Zero is any size."""
        sizes = [size if isinstance(size, int) else 0 for size in info.shape or ()]
        if len(sizes) not in (3, 4):
            raise InputError(f"input {info.name!r} is {info}, which is no image. Pass an array.")
        a, b, c = sizes[-3:]
        readings = {"nchw": (b, c, a), "nhwc": (a, b, c)}
        fitting = [k for k, r in readings.items() if r[2] in _MODES and self.layout in (None, k)]
        if len(fitting) != 1:
            raise InputError(
                f"input {info.name!r} is {info}, which does not show where an image's channels go. "
                "Say so with --layout, or pass an array."
            )
        return fitting[0] == "nchw", readings[fitting[0]]

    def _values(self, pixels: Array, info: TensorInfo) -> Array:
        if info.dtype in (np.int8, np.uint8) and not (self.mean or self.std or self.scale):
            return (pixels.astype(np.int16) + np.iinfo(info.dtype).min).astype(info.dtype)
        if {len(self.mean), len(self.std)} - {0, 1, pixels.shape[2]} or 0 in self.std:
            raise InputError(
                f"--mean and --std take one number, or {pixels.shape[2]} with commas between, "
                "and a deviation cannot be zero."
            )
        in_pixels = max((*self.mean, *self.std), default=0) > 1
        scaled = pixels * np.float32(self.scale or (1 if in_pixels else 1 / 255))
        real = (scaled - np.array(self.mean or 0, "f4")) / np.array(self.std or 1, "f4")
        if info.dtype.kind == "f":
            return np.asarray(real, info.dtype)
        if info.quantization is None:
            raise InputError(f"input {info.name!r} is {info} with no scale. Pass an array.")
        stored = np.rint(real / np.float32(info.quantization.scale)) + info.quantization.zero_point
        limits = np.iinfo(info.dtype)
        return np.asarray(np.clip(stored, limits.min, limits.max), info.dtype)


def _decode(content: bytes, name: str, mode: str) -> Image.Image:
    try:
        file = Image.open(io.BytesIO(content))
        image = ImageOps.exif_transpose(file)
        # Pillow would clip samples of more than eight bits, rather than scale them.
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise InputError(f"{name} has 32-bit samples, of no known range. Save them as .npy.")
        if image.mode == "P":  # or else its transparency warns
            image = image.convert("RGBA")
        return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(
            f"{name} is damaged, or is not an input that samebits reads. "
            "Pass .npz, .npy, ONNX .pb, raw .bin or an image."
        ) from None
