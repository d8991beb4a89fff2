"""From an image file to the picture that a viewer would show, in eight bits a channel."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from samebits.errors import InputError
from samebits.errors.advice import advice

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_BITS_PER_SAMPLE = 258  # a TIFF tag


@dataclass(frozen=True)
class ImageFile:
    """`name` is what errors call it."""

    content: bytes
    name: str

    def decode(self, channels: int, background: str) -> Image.Image:
        """The upright image. Without an alpha channel, `background` fills transparent areas."""
        try:
            file = Image.open(io.BytesIO(self.content))
            if file.format == "EPS":  # Pillow would hand this program to Ghostscript
                raise InputError(f"{self.name} is PostScript, which is a program. Save it as PNG.")
            image = self._in_eight_bits(ImageOps.exif_transpose(file), _bits_of(file))
            if image.has_transparency_data:
                image = image.convert("RGBA")
                image = image if channels == 4 else self._flattened(image, background)
            return image.convert(MODES[channels])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            raise InputError(
                f"{self.name} is damaged, or is not an input that samebits reads. "
                "Pass .npz, .npy, ONNX .pb, raw .bin or an image."
            ) from None

    def _in_eight_bits(self, image: Image.Image, bits: int) -> Image.Image:
        """Pillow would clip wider samples, rather than scale them."""
        if bits == 8:
            return image
        if bits == 32:
            raise InputError(
                f"{self.name} has signed or 32-bit samples, of no known range. Save them as .npy."
            )
        samples = np.asarray(image)
        narrowed = Image.fromarray((samples >> (bits - 8)).astype(np.uint8))
        if (transparent := image.info.get("transparency")) is not None:
            narrowed.putalpha(Image.fromarray(samples != transparent))
        if _is_blank(narrowed) and np.ptp(samples):
            raise InputError(
                f"{self.name} uses so little of its {bits}-bit range that it would be blank in "
                "8 bits. Save its samples as .npy."
            )
        return narrowed

    def _flattened(self, image: Image.Image, background: str) -> Image.Image:
        flat = Image.new("RGB", image.size, background)
        flat.paste(image, mask=image)
        if _is_blank(flat) and not _is_blank(image.getchannel("A")):
            other = "black" if np.asarray(flat).mean() > 127 else "white"
            raise InputError(
                f"{self.name} is partly transparent, and shows nothing on a {background} "
                f"background. {advice(f'pass --background {other}')}"
            )
        return flat


def _bits_of(file: Image.Image) -> int:
    """The width of the samples as Pillow gives them. It narrows colour images itself."""
    if file.mode.startswith("I;16"):  # which also holds a TIFF's 12-bit samples, unscaled
        return int(getattr(file, "tag_v2", {}).get(_BITS_PER_SAMPLE, [16])[0])
    if (file.mode, file.format) == ("I", "PPM"):
        return 16
    return 32 if file.mode in ("I", "F") else 8


def _is_blank(image: Image.Image) -> bool:
    return image.getcolors(1) is not None
