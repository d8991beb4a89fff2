"""Readers and writers. Protobuf and FlatBuffers go no further than this package."""

import re
from pathlib import Path

from samebits.errors import InvalidModelError
from samebits.errors.advice import advice
from samebits.formats.model import Model

# What people pass by mistake, by how the file starts.
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the model itself.",
    rb"/annex/objects/": "a git-annex pointer. Run `git annex get` to get the model itself.",
    rb"<(?i:!doctype|!--|html|head|body)": (
        "an HTML page. Download the raw file instead of the page that shows it."
    ),
    rb"<\?xml": "XML: a server's error page, or OpenVINO's IR. Pass an ONNX or TFLite file.",
    rb'\{\s*"': "JSON, perhaps a server's error message. Pass an ONNX or TFLite file.",
    rb"PK\x03\x04": "a zip archive, such as .npz, .pt or .keras. Export to ONNX or TFLite.",
    rb"\x89HDF": "an HDF5 file. Export the model to ONNX or TFLite.",
    rb"GGUF": "a GGUF file. Export the model to ONNX or TFLite.",
    rb'.{4}\0{4}\{"': "safetensors, which are weights alone. Export the model to ONNX or TFLite.",
    rb".{4}ORTM": "ONNX Runtime's own format. Pass the .onnx file that it was made from.",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first.",
    rb'module |"builtin\.module"': (
        "MLIR text, which samebits writes but does not read. "
        "Turn it into a .tosa file with `tosa-translate --serialize`."
    ),
}
_DATA = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x93NUMPY": "a NumPy array",
}


def parse(content: bytes, path: Path | None = None) -> Model:
    """The model in `content`, whose format is told from its bytes and never from its name."""
    name = str(path) if path else "the model"
    if not content:
        raise InvalidModelError(f"{name} is empty. Copy or download it again.")

    # Each reader's libraries take a while to import, so only the one that is needed is.
    if content[4:8] == b"TFL3":
        from samebits.formats.tflite.reader import TfliteModel

        return TfliteModel(content, name)
    if content[4:8] == b"TOSA":
        from samebits.formats.tosa.reader import TosaModel

        return TosaModel.parse(content, name)
    for start, explanation in _IMPOSTORS.items():
        if re.match(rb"(?s)(?:\xef\xbb\xbf)?\s*(?:%b)" % start, content[:1024]):
            raise InvalidModelError(f"{name} is not a model but {explanation}")
    for start, kind in _DATA.items():
        if re.match(start, content):
            step = advice("pass the model first, and this with --input")
            step = step or advice("pass the model first, and data with --data")
            raise InvalidModelError(
                f"{name} is not a model but {kind}. {step or 'Pass an ONNX or TFLite file.'}"
            )
    from samebits.formats.onnx.reader import OnnxModel

    return OnnxModel(content, name, path and path.absolute())  # its data is read much later
