"""`compile` from start to end: read the models, write and build the library, and report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.files import StrPath
from samebits.loader import ModelSource, Source
from samebits.progress import Progress
from samebits.tools.compile.package import library_name, write_package
from samebits.tools.compile.platforms import platform_named
from samebits.tools.compile.report import CompilationReport, CompiledModel
from samebits.tools.compile.requests import RequestedShapes, requested_models
from samebits.tools.compile.signatures import stem_of
from samebits.tools.public import public_function


@public_function("compiling")
def compile(
    models: ModelSource | Source | Sequence[ModelSource | Source],
    output: StrPath,
    *,
    target: str = "host",
    name: str | None = None,
    isa: str | None = None,
    shapes: RequestedShapes | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    signature: str | Sequence[str] | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    gpu: bool = False,
    trace: bool = False,
    progress: Progress | None = None,
) -> CompilationReport:
    """Build a C library of one model or of several, with its sources, in the folder `output`.

    Args:
        models: a path or whatever else `Session` takes, or a list of them. Each is named after its
            file, or else "model".
        target: the platform, such as "android-arm64", or "c" for portable source alone.
        name: as in libNAME.so. By default, the model's.
        isa: leave out the instruction sets that are newer than this one.
        shapes: for an input, a shape or a list of shapes. A size may be a range, so that
            `{"ids": (1, range(1, 513))}` serves lengths from 1 to 512.
        constants, state, numerics, floats: as for `Session`. A name applies to each model with it.
        signature: one or several TFLite signatures to take. By default, all.
        gpu: add the OpenCL delegate.
        trace: let the library show or save every tensor, for `diff`.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    platform = platform_named(target).up_to(isa)
    given: Sequence[Any] = models if isinstance(models, list | tuple) else [models]
    if not (sources := [Source.of(model, numerics, floats) for model in given]):
        raise InputError("there is no model to compile. Pass at least one.")
    name = library_name(name, list(map(stem_of, sources)))
    keys = [signature] if isinstance(signature, str) else signature or ()
    found = requested_models(sources, shapes or {}, constants or {}, state or {}, keys, trace)
    package = write_package(found, platform, name, Path(output), gpu)
    runtimes = (x.origin.runtime for x in found if platform.has_threads)
    return CompilationReport(
        name,
        Path(output),
        platform.name,
        tuple(x.name for x in platform.isas),
        package.floats,
        tuple(map(CompiledModel.of, found, package.arena_sizes)),
        package.weights_size,
        package.files,
        package.footprint,
        tuple(dict.fromkeys(filter(None, runtimes))),
        tuple(dict.fromkeys(notice for model in found for notice in model.notices)),
    )
