"""The runners by name."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.backends import BACKENDS
from samebits.errors import BackendError, InputError
from samebits.files import StrPath
from samebits.formats.model import Model
from samebits.runners import onnxruntime
from samebits.runners.runtime import Job, Runtime, how_to_install

if TYPE_CHECKING:
    from samebits.runners.litert import Kernels

DUMP = "dump:"
DEFAULTS = {"onnx": "onnxruntime", "tflite": "litert", "pt2": "torch", "stablehlo": "jax"}


@dataclass(frozen=True)
class Runner:
    """One way to run a model.

    Attributes:
        format: the file format that it reads, or None for all.
        package: what must be installed. A runner that has one is run in a child process.
        numerics: the profile that comes closest to it, or None for the format's own.
        takes_tensors: whether an input that is named as a watched tensor replaces that tensor for
            the nodes that read it. What is watched is still the runner's own value.
    """

    name: str
    title: str
    load: Callable[[Job], Runtime]
    format: str | None = None
    package: str | None = None
    numerics: str | None = None
    takes_tensors: bool = False

    def reads(self, model: Model) -> bool:
        return self.format in (None, model.format)

    @property
    def installed(self) -> bool:
        return self.package is None or importlib.util.find_spec(self.package) is not None

    def check_installed(self) -> None:
        if self.package and not self.installed:
            raise BackendError(f"{self.title} is not installed. {how_to_install(self.package)}")


# Each loader imports its runtime's module itself, since most commands need only one.


def _own(backend: str, job: Job) -> Runtime:
    from samebits.runners.own import BackendRuntime

    return BackendRuntime(job, backend)


def _load_ort(config: Mapping[str, str], job: Job) -> Runtime:
    if job.watch:
        return onnxruntime.WatchedOnnxRuntime(job, config)
    return onnxruntime.OnnxRuntime(job.path or job.content, job.threads, config)


def _load_ort_exact(job: Job) -> Runtime:
    """x64quantprecision rewrites int8 weights, and fails on shared ones, which we then copy.

    It also makes them uint8 beside int8 activations, for which there is no kernel. Products of two
    int8 numbers are never clipped, so such a model needs no option.
    """
    config = onnxruntime.NO_PAIR_SATURATION | onnxruntime.FLOAT_PRODUCTS
    try:
        return _load_ort(config, job)
    except Exception as error:
        if "the types are incompatible" in str(error):
            return _load_ort(onnxruntime.FLOAT_PRODUCTS, job)
        if "replace the existing tensor" not in str(error):
            raise
    from samebits.formats.onnx.for_onnxruntime import with_private_weights

    content = with_private_weights(job.content, job.path)
    return _load_ort(config, replace(job, content=content, path=None))


def _load_ort_plain(job: Job) -> Runtime:
    return onnxruntime.OnnxRuntime(job.path or job.content, level="ORT_DISABLE_ALL")


def _ort(name: str, title: str, load: Callable[[Job], Runtime]) -> Runner:
    return Runner(name, title, load, "onnx", "onnxruntime")


def _litert(name: str, kernels: Kernels, title: str, numerics: str) -> Runner:
    def load(job: Job) -> Runtime:
        from samebits.runners.litert import LiteRt, SignatureCalls

        if job.signatures:
            return SignatureCalls(job.content, kernels, job.signatures)
        return LiteRt(job.content, job.threads, kernels, job.watch)

    return Runner(name, f"LiteRT's {title}", load, "tflite", "ai_edge_litert", numerics)


def _micro(job: Job) -> Runtime:
    from samebits.runners.litert import Micro

    return Micro(job.content, job.watch)


def _torch(job: Job) -> Runtime:
    from samebits.runners.pytorch import PyTorch

    return PyTorch(job)


def _xla(job: Job) -> Runtime:
    from samebits.runners.xla import Xla

    return Xla(job)


def _tosa_reference(job: Job) -> Runtime:
    from samebits.runners.tosa_tools import ReferenceModel

    return ReferenceModel(job)


RUNNERS = {
    runner.name: runner
    for runner in (
        *(Runner(name, f"samebits' {name} back end", partial(_own, name)) for name in BACKENDS),
        _ort("onnxruntime", "ONNX Runtime", partial(_load_ort, {})),
        _ort("onnxruntime-exact", "ONNX Runtime with session.x64quantprecision", _load_ort_exact),
        _ort("onnxruntime-plain", "ONNX Runtime without optimisations", _load_ort_plain),
        _litert("litert", "xnnpack", "XNNPACK delegate", "xnnpack"),
        _litert("litert-opt", "optimized", "optimised kernels", "micro"),
        _litert("litert-ref", "reference", "reference kernels", "litert-ref"),
        Runner("micro", "TFLite Micro", _micro, "tflite", "tflite_micro", "micro"),
        Runner("torch", "PyTorch", _torch, "pt2", "torch", takes_tensors=True),
        Runner("tosa-ref", "Arm's TOSA reference model", _tosa_reference, "tosa", "tosa_tools"),
        Runner("jax", "JAX", _xla, "stablehlo", "jax", takes_tensors=True),
    )
}


def runners_for(format: str) -> list[Runner]:
    return [runner for runner in RUNNERS.values() if runner.format in (None, format)]


def runner_named(name: str | None, format: str) -> Runner:
    """The runner called `name`, or else the default one, for a model of this format."""
    suitable = {runner.name: runner for runner in runners_for(format)}
    name = name or DEFAULTS.get(format, "reference")
    if name not in suitable:
        problem = f"{name} does not run {format} files" if name in RUNNERS else None
        raise InputError(
            f"{problem or f'there is no runner {name!r}'}. Use one of {', '.join(suitable)}."
        )
    return suitable[name]


def split_runner(argument: StrPath) -> tuple[Path, str | None]:
    """`MODEL@RUNNER` as its two parts. Both a path and a dump's folder may contain an @."""
    text = os.fspath(argument)
    if "@" not in text or Path(text).is_file():
        return Path(text), None
    model, marker, folder = text.partition(f"@{DUMP}")
    if marker:
        return Path(model), DUMP + folder
    model, _, runner = text.rpartition("@")
    return (
        (Path(model), runner) if Path(model).is_file() or runner in RUNNERS else (Path(text), None)
    )
