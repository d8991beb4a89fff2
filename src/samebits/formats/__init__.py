"""Readers and writers. Protobuf and FlatBuffers go no further than this package."""

import os
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path

from samebits.content import Content
from samebits.errors import OUT_OF_MEMORY, BackendError, InputError, InvalidModelError
from samebits.errors.advice import advice
from samebits.files import StrPath, check_not_an_input, write_file, write_with_data
from samebits.formats.model import Model, fits_one_message, name_of

_HLO = "samebits.formats.stablehlo.reader:StablehloModel"

# The reader of each format, by how its files start. A reader takes the contents and the path. Its
# libraries are slow to import, so it is imported only when a file needs it.
READERS = {
    rb".{4}TFL3": "samebits.formats.tflite.reader:TfliteModel",
    rb".{4}TOSA": "samebits.formats.tosa.reader:TosaModel.parse",
    # A truncated archive is known by its first entry, and one that was zipped again by any.
    rb"PK\x03\x04(?:.{26}[^/]*/data/weights/|.*(?:/archive_format|_exported_program\.json))": (
        "samebits.formats.pytorch.reader:Pt2Model"
    ),
    rb'(?:\xef\xbb\xbf)?\s*(?:module|func|"builtin|"func|#|//)[^\0]*?[\s{]"?tosa\.[a-z]': (
        "samebits.formats.mlir.reader:read_mlir"
    ),
    # Any other MLIR text, bytecode, and the FlatBuffer that JAX puts around bytecode.
    rb'(?:\xef\xbb\xbf)?(?:\s|//[^\n]*\n)*+(?:module\b|"builtin\.|"?func\.|[#!][\w.]+ = )': _HLO,
    rb"ML\xefR|.\0\0\0.*?ML\xefR.StableHLO": _HLO,
}
_ONNX_READER = "samebits.formats.onnx.reader:OnnxModel"  # its files have no magic number

_FROM_PYTORCH = """Build the model in Python, load its weights, and export it:
  program = torch.export.export(model.eval(), (example_input,))
  torch.export.save(program, "model.pt2")"""
_FROM_KERAS = """Export it in Python, with KERAS_BACKEND=jax:
  model = keras.saving.load_model(path)
  x = jax.ShapeDtypeStruct((1, *model.input_shape[1:]), model.inputs[0].dtype)
  exported = jax.export.export(jax.jit(lambda x: model(x)))(x)
  open("model.jax", "wb").write(exported.serialize())"""

# What people pass by mistake, by how the file starts.
_NOT_MODELS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the model itself.",
    rb"/annex/objects/": "a git-annex pointer. Run `git annex get` to get the model itself.",
    rb"<(?i:!doctype|!--|html|head|body)": (
        "an HTML page. Download the raw file instead of the page that shows it."
    ),
    rb"<\?xml": "XML: a server's error page, or OpenVINO's IR. Pass an ONNX or TFLite file.",
    rb'\{\s*"': "JSON, perhaps a server's error message. Pass a model file.",
    rb"PK\x03\x04.{26}[^/]*/(?:data\.pkl|data/|code/)|\x80\x02\x8a\x0a": (
        f"a PyTorch checkpoint or TorchScript, whose loading could run code. {_FROM_PYTORCH}"
    ),
    rb"PK\x03\x04.{26}(?:metadata|config)\.json": f"a Keras archive. {_FROM_KERAS}",
    rb"PK\x03\x04": "a zip archive, such as .npz. Pass the model file itself.",
    rb"\x89HDF": f"an HDF5 file, as Keras used to save. {_FROM_KERAS}",
    rb"GGUF": "a GGUF file. Export the model to ONNX or .pt2.",
    rb'.{4}\0{4}\{"': "safetensors, which are weights alone. Export the model to ONNX or .pt2.",
    rb".{4}ORTM": "ONNX Runtime's own format. Pass the .onnx file that it was made from.",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first.",
}
_INPUT_DATA = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"\x93NUMPY": "a NumPy array",
}


def parse(content: Content, path: Path | None = None) -> Model:
    """The model in `content`, whose format is recognised by its bytes and never by its name."""
    try:
        model: Model = pkgutil.resolve_name(_reader_of(content, name_of(path)))(content, path)
    except MemoryError:  # a few bytes can stand for a large constant
        raise BackendError(OUT_OF_MEMORY) from None
    return model


def write_model(path: StrPath, content: Content, inputs: Iterable[Path] = ()) -> None:
    """Write a model whole or not at all, and over none of the files that it was made from.

    If it is too large for Protobuf, an ONNX model's large tensors go to a second file, `PATH.data`.
    """
    path = Path(path)
    if fits_one_message(len(content)) or _reader_of(content, path.name) != _ONNX_READER:
        write_file(path, content)
        return
    from samebits.formats.onnx.embedded import with_external_data

    data_path = path.with_name(f"{path.name.encode(errors='replace').decode()}.data")
    check_not_an_input(data_path, inputs)
    if os.path.lexists(data_path) and not path.exists():  # its model may have been renamed
        raise InputError(f"{path.name} needs a second file, but {data_path} exists. Remove it.")
    outline, data = with_external_data(content, data_path.name)
    write_with_data(path, outline, data_path, data)


def _reader_of(content: Content, name: str) -> str:
    if not content:
        raise InvalidModelError(f"{name} is empty. Copy or download it again.")
    for start, reader in READERS.items():
        if re.match(start, content, re.DOTALL):
            return reader
    for start, explanation in _NOT_MODELS.items():
        if re.match(rb"(?s)(?:\xef\xbb\xbf)?\s*(?:%b)" % start, content[:1024]):
            raise InvalidModelError(f"{name} is not a model but {explanation}")
    for start, kind in _INPUT_DATA.items():
        if re.match(start, content):
            step = advice("pass the model first, and this with --input")
            step = step or advice("pass the model first, and data with --data")
            raise InvalidModelError(
                f"{name} is not a model but {kind}. {step or 'Pass a model file.'}"
            )
    return _ONNX_READER
