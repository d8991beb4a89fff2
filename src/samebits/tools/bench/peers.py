"""The other runtimes, each with every form of a model that might suit it best."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from samebits.errors import SamebitsError
from samebits.ir import Array, Shape
from samebits.loader import Source
from samebits.runners import RUNNERS, Job
from samebits.runners.isolation import Loader, RunFailure
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.runners.openvino import OpenVino
from samebits.tools.convert import convert
from samebits.tools.convert.verification.runtimes import oracle_of


def peers(
    source: Source, inputs: Mapping[str, Array], threads: int, folder: Path
) -> Iterator[tuple[str, Loader | RunFailure]]:
    """Each peer's name, and a function that loads the model into it. `folder` is for copies."""
    path, shapes = source.path, {name: x.shape for name, x in inputs.items()}
    # OpenVINO goes by the suffix, and runs a file's first graph.
    if path is None or path.suffix != f".{source.model.format}" or source.model.other_signatures:
        (path := folder / f"model.{source.model.format}").write_bytes(source.content)
    if in_litert := RUNNERS["litert"].reads(source.model):
        yield "XNNPACK", functools.partial(LiteRt, source.content, threads)
    if in_onnxruntime := RUNNERS["onnxruntime"].reads(source.model):
        from samebits.formats.onnx.for_onnxruntime import with_unsigned_activations

        yield "ONNX Runtime", functools.partial(OnnxRuntime, Job.of(source).path or path, threads)
        if unsigned := with_unsigned_activations(source.content, source.path):
            yield "ONNX Runtime, as uint8", functools.partial(OnnxRuntime, unsigned, threads)
    if in_onnxruntime or oracle_of(source.model):
        yield "XNNPACK, on our conversion", _converted(path, shapes, threads, folder)
    if in_litert or in_onnxruntime:
        yield "OpenVINO", functools.partial(OpenVino, path, shapes, threads)


def _converted(
    path: Path, shapes: Mapping[str, Shape], threads: int, folder: Path
) -> Loader | RunFailure:
    try:
        convert(path, converted := folder / "converted.tflite", shapes=shapes)
    except SamebitsError as error:
        return RunFailure("refused", str(error).partition("\n")[0])
    return functools.partial(LiteRt, converted.read_bytes(), threads)
