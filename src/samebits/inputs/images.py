"""From pictures, as files or as arrays, to a model's inputs. Every command goes through here."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
from PIL import Image, ImageColor, ImageOps

from samebits.errors import InputError
from samebits.errors.advice import Caller, advice, called_by
from samebits.files import StrPath, read_file
from samebits.inputs.decoding import MODES, ImageFile
from samebits.ir import Array, TensorInfo, kind_of
from samebits.numerics.float_mode import ieee_mode

ImageLayout = Literal["nchw", "nhwc"]
Fit = Literal["stretch", "crop"]
_BYTE_STATISTICS = 16, 256  # a mean or std in this range is meant for pixels from 0 to 255


class GivenInput(NamedTuple):
    """What the user has for one input. An array has the input's shape."""

    info: TensorInfo
    value: Array | ImageFile


@dataclass(frozen=True)
class Preprocessing:
    """The input is `(pixel * scale - mean) / std`, for the pixels of an image file or an array.

    Without `scale`, bytes are scaled to run from 0 to 1, unless `mean` and `std` only suit 0 to
    255. Where the unit is in doubt, `scale` is required. With none of the three, an array stays
    as it is, and an 8-bit input takes an image's pixels themselves (less 128 for int8).
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    scale: float | None = None
    bgr: bool = False
    layout: ImageLayout | None = None
    fit: Fit = "stretch"
    background: str = "white"

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # a number, a list or an array will do
            given = getattr(self, name)
            numbers = np.ravel(() if given is None else given).tolist()
            object.__setattr__(self, name, tuple(numbers))
        factors = *self.std, 1 if self.scale is None else self.scale
        if 0 in factors or not all(map(math.isfinite, (*self.mean, *factors))):
            raise InputError(
                "mean, std and scale must be finite, and std and scale not zero. Correct them."
            )
        if self.layout not in (None, *get_args(ImageLayout)):
            raise InputError(f"the layout cannot be {self.layout!r}. Use nchw or nhwc.")
        if self.fit not in get_args(Fit):
            raise InputError(f"the fit cannot be {self.fit!r}. Use stretch or crop.")
        try:
            ImageColor.getrgb(self.background)
        except ValueError:
            raise InputError(
                f"the background {self.background!r} is no colour. Write it like black or #808080."
            ) from None

    @ieee_mode()
    def read(self, path: StrPath, info: TensorInfo) -> Array:
        """An image file as the array for an input, such as one of `Session.inputs`."""
        if not isinstance(info, TensorInfo):
            raise InputError(f"{info!r:.60} is no input. Pass one of a session's `inputs`.")
        with called_by(Caller(frozenset(["preprocessing"]), is_python=True)):
            return self._from_image(ImageFile(read_file(path), str(path)), info)

    def prepare(self, given: Sequence[GivenInput]) -> dict[str, Array]:
        """An array for each input. Those that hold no pixels stay as they are."""
        images = self._image_inputs(given)
        arrays = {}
        for info, x in given:
            if isinstance(x, ImageFile):
                x = self._from_image(x, info)
            elif info.name in images:
                x = self._from_array(x, info)
            if _needs_scaling(x, info) and (len(given) == 1 or _is_unprepared(info, x)):
                raise InputError(
                    f"input {info.name!r} is {info}, but was given {x.dtype.name} values. "
                    + advice("say how to scale them, as with --scale 1 or --scale 1/255")
                )
            arrays[info.name] = x
        return arrays

    def notices(self, given: Sequence[GivenInput]) -> Iterator[str]:
        """Notes about options that apply to only some of the inputs."""
        images = self._image_inputs(given)
        if images and (others := [x.info.name for x in given if x.info.name not in images]):
            yield (
                f"the image options apply to {', '.join(map(repr, images))}, "
                f"and not to {', '.join(map(repr, others))}."
            )
        if (self.fit, self.background) != (Preprocessing.fit, Preprocessing.background):
            if not any(isinstance(x.value, ImageFile) for x in given):
                yield "the fit and the background apply to image files, and not to arrays."

    def image_axes(self, info: TensorInfo) -> tuple[int, int]:
        """Those of the height and the width. Raises `InputError` if the input is no image."""
        height = len(info.shape or ()) - (2 if self._geometry(info)[0] else 3)
        return height, height + 1

    @property
    def _normalizes(self) -> bool:
        return bool(self.mean or self.std or self.scale)

    def _image_inputs(self, given: Sequence[GivenInput]) -> list[str]:
        """The inputs that the options apply to: raw pixels, else 4-D images, else real values."""
        if not (self._normalizes or self.bgr or self.layout):
            return []
        scalable = [x.info for x in given if kind_of(x.info.dtype) == "f" or x.info.quantization]
        found = (
            [x.info for x in given if len(given) == 1 or _is_unprepared(*x)]
            or [x for x in scalable if len(x.shape or ()) == 4 and _possible_layouts(x)]
            or scalable
        )
        if not found:
            raise InputError("no input of the model takes pixels. Leave out the image options.")
        return [info.name for info in found]

    def _from_image(self, file: ImageFile, info: TensorInfo) -> Array:
        channels_first, (height, width, channels) = self._geometry(info)
        image = file.decode(channels, self.background)
        size = width or image.width, height or image.height
        resize = ImageOps.fit if self.fit == "crop" else Image.Image.resize
        pixels = np.asarray(resize(image, size, Image.Resampling.BILINEAR)).reshape(*size[::-1], -1)
        pixels = self._in_channel_order(pixels)
        if info.dtype in (np.int8, np.uint8) and not self._normalizes:
            values = (pixels.astype(np.int16) + np.iinfo(info.dtype).min).astype(info.dtype)
        else:
            values = self._normalized(pixels, info)
        values = values.transpose(2, 0, 1) if channels_first else values
        return np.ascontiguousarray(values[None] if len(info.shape or ()) == 4 else values)

    def _from_array(self, x: Array, info: TensorInfo) -> Array:
        if kind_of(x.dtype) not in "iuf":
            raise InputError(
                f"the {x.dtype.name} values for input {info.name!r} are no pixels. "
                "Leave out the image options."
            )
        by_channel = self.bgr or self.layout or max(len(self.mean), len(self.std)) > 1
        if not by_channel:  # so any shape will do
            return self._normalized(x[..., None], info).reshape(x.shape)
        axis = -3 if self._geometry(info)[0] else -1
        pixels = self._in_channel_order(np.moveaxis(x, axis, -1))
        values = self._normalized(pixels, info) if self._normalizes else pixels
        return np.ascontiguousarray(np.moveaxis(values, -1, axis))

    def _geometry(self, info: TensorInfo) -> tuple[bool, tuple[int, int, int]]:
        """Whether channels come first, and the height, width and channels. Zero is any size."""
        layouts, subject = _possible_layouts(info), f"input {info.name!r} is {info}"
        if not layouts:
            raise InputError(
                f"{subject}, which is no image with 1, 3 or 4 channels. "
                "Pass an array, and no option that refers to channels."
            )
        if self.layout is None and len(layouts) > 1:
            raise InputError(
                f"{subject}, which does not show where an image's channels go. "
                + advice("say so with --layout nchw or --layout nhwc")
            )
        if (layout := self.layout or next(iter(layouts))) not in layouts:
            raise InputError(f"{subject}, which cannot be {layout}. Leave the layout out.")
        return layout == "nchw", layouts[layout]

    def _in_channel_order(self, pixels: Array) -> Array:
        channels = pixels.shape[-1]
        return pixels[..., [2, 1, 0, 3][:channels]] if self.bgr and channels > 1 else pixels

    def _normalized(self, pixels: Array, info: TensorInfo) -> Array:
        """`pixels`, whose channels are last, in the input's type."""
        if {len(self.mean), len(self.std)} - {0, 1, channels := pixels.shape[-1]}:
            raise InputError(
                f"input {info.name!r} has {channels} channel(s). "
                "Give the mean and the std as one number, or as one for each channel."
            )
        scaled = pixels * np.float32(self.scale or self._implied_scale(pixels, info))
        real = (scaled - np.array(self.mean or 0, "f4")) / np.array(self.std or 1, "f4")
        return in_input_type(real, info)

    def _implied_scale(self, pixels: Array, info: TensorInfo) -> float:
        """The scale that the mean and the std imply. A mean of 0 and a std of 1 imply nothing."""
        numbers = [x for x in self.mean if x != 0] + [x for x in self.std if x != 1]
        if pixels.dtype == np.uint8:
            if all(abs(x) <= 1 for x in numbers):
                return 1 / 255
            if all(_BYTE_STATISTICS[0] <= x <= _BYTE_STATISTICS[1] for x in numbers):
                return 1
            raise InputError(
                "the mean and the std do not show whether pixels run from 0 to 1 or from 0 to 255. "
                + advice("pass --scale 1/255 for the first", "--scale 1 for the second")
            )
        if any(x > 1 for x in numbers):  # so they are not for values from 0 to 1
            return 1
        raise InputError(
            f"the {pixels.dtype.name} values for input {info.name!r} have no known range. "
            + advice(
                "pass --scale 1 to take them as they are",
                "--scale 1/255 if they run to 255 and should run to 1",
            )
        )


def for_image(info: TensorInfo, resizable: Container[int]) -> TensorInfo:
    """A TFLite file declares 1 for a size that it leaves open, which is no size for an image."""
    shape = info.shape or ()
    opened = ("?" if at and at in resizable and n == 1 else n for at, n in enumerate(shape))
    return replace(info, shape=tuple(opened)) if shape else info


def in_input_type(real: Array, info: TensorInfo) -> Array:
    """Real numbers as the input's floats, or quantised."""
    if kind_of(info.dtype) == "f":
        return np.asarray(real, info.dtype)
    if info.quantization is None:
        raise InputError(
            f"input {info.name!r} is {info} with no scale, so it cannot hold real numbers. "
            "Pass an array, and no mean, std or scale."
        )
    if np.isnan(real).any():
        raise InputError(f"input {info.name!r} is {info}, which cannot hold NaN. Check the data.")
    stored = np.rint(real / np.float32(info.quantization.scale)) + info.quantization.zero_point
    limits = np.iinfo(info.dtype)
    return np.asarray(np.clip(stored, limits.min, limits.max), info.dtype)


def _needs_scaling(x: Array, info: TensorInfo) -> bool:
    return kind_of(x.dtype) in "iu" and kind_of(info.dtype) == "f"


def _is_unprepared(info: TensorInfo, x: Array | ImageFile) -> bool:
    """Whether it is an image file, or 8-bit or 16-bit samples for an input of floats."""
    return isinstance(x, ImageFile) or (_needs_scaling(x, info) and x.dtype.itemsize <= 2)


def _possible_layouts(info: TensorInfo) -> dict[ImageLayout, tuple[int, int, int]]:
    """The height, width and channels under each layout in which the input could be an image."""
    sizes = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    if len(sizes) not in (3, 4):
        return {}
    a, b, c = sizes[-3:]
    layouts: dict[ImageLayout, tuple[int, int, int]] = {"nchw": (b, c, a), "nhwc": (a, b, c)}
    return {layout: sizes for layout, sizes in layouts.items() if sizes[2] in MODES}
