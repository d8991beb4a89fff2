"""Readers and writers. Protobuf and FlatBuffers go no further than this package."""

from pathlib import Path

from samebits.errors import InvalidModelError
from samebits.formats.model import Model

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the model itself.",
    b"<!doctype html": "an HTML page. Download the raw file instead of the page that shows it.",
    b"<html": "an HTML page. Download the raw file instead of the page that shows it.",
    b"pk\x03\x04": "a zip archive, such as .npz, .pt or .keras. Export to ONNX or TFLite.",
    b"\x89hdf": "an HDF5 file. Export the model to ONNX or TFLite.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"\x89png": "a PNG image. Pass the model first, and the image with --input.",
    b"\xff\xd8\xff": "a JPEG image. Pass the model first, and the image with --input.",
    **dict.fromkeys(
        (b"module ", b'"builtin.module"'),
        "MLIR text, which samebits writes but does not read. "
        "Turn it into a .tosa file with `tosa-translate --serialize`.",
    ),
    b"\x93numpy": "a NumPy array. Pass the model first, and the array with --input.",
}


def parse(content: bytes, path: Path | None = None) -> Model:
    """The model in `content`, whose format is told from its bytes and never from its name."""
    name = str(path) if path else "the model"
    if not content:
        raise InvalidModelError(f"{name} is empty. Copy or download it again.")
    start = content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magic, explanation in _IMPOSTORS.items():
        if start.startswith(magic) and content[4:8] not in (b"TFL3", b"TOSA"):
            raise InvalidModelError(f"{name} is not a model but {explanation}")

    # Each reader's libraries take a while to import, so only the one that is needed is.
    if content[4:8] == b"TFL3":
        from samebits.formats.tflite.reader import TfliteModel

        return TfliteModel(content, name)
    if content[4:8] == b"TOSA":
        from samebits.formats.tosa.reader import TosaModel

        return TosaModel.parse(content, name)
    from samebits.formats.onnx.reader import OnnxModel

    return OnnxModel(content, name, path)
