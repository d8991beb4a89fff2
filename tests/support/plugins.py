"""Loading a compiled library into the unmodified LiteRT and ONNX Runtime packages."""

from pathlib import Path

import onnxruntime
from ai_edge_litert.interpreter import Interpreter, load_delegate

from samebits.tools.compile.package import write_package
from samebits.tools.compile.platforms import platform_named


def library_of(models, folder, platform=None):
    platform = platform or platform_named("host")
    write_package(models, platform, "net", folder)
    return str(Path(folder, "lib", platform.shared_library("net")))


def interpreter(library, path=None, options=None, **arguments):
    delegates = [load_delegate(library, options)]
    return Interpreter(path and str(path), experimental_delegates=delegates, **arguments)


def invoke(litert, *inputs):
    for details, x in zip(litert.get_input_details(), inputs, strict=True):
        litert.resize_tensor_input(details["index"], x.shape)
    litert.allocate_tensors()
    for details, x in zip(litert.get_input_details(), inputs):
        litert.set_tensor(details["index"], x)
    litert.invoke()
    return [litert.get_tensor(y["index"]) for y in litert.get_output_details()]


def provider_options(name, **options):
    """Default session options, with the library that was registered under `name`."""
    found = onnxruntime.SessionOptions()
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == name]
    found.add_provider_for_devices(devices, options)
    return found


def as_bytes(arrays):
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]
