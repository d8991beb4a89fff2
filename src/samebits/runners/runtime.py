"""The interface that wraps every runtime, ours and others'."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits.content import Content
from samebits.errors import BackendError
from samebits.ir import Array
from samebits.loader import Source
from samebits.numerics.float_mode import ieee_mode
from samebits.snapshot import changed

_REQUIREMENTS = {
    "tflite_micro": '"samebits[micro]"',
    "torch": '"samebits[torch]"',
    "tokenizers": '"samebits[text]"',
    "jax": '"samebits[jax]"',
    "tosa_tools": "--no-deps tosa-tools",
    "openvino": "--no-deps openvino",
}


@dataclass(frozen=True, eq=False)
class Feedback:
    """State that is passed along: in each run, `input` gets the previous run's `output`.

    The positions are among the model's inputs and outputs. A `hidden` output is only state.
    """

    input: str
    input_position: int
    output: str
    output_position: int
    initial: Array
    hidden: bool = False


@dataclass(frozen=True)
class Job:
    """A model to load. `path` is set only if its weights lie in files beside it.

    `watch` names the intermediate tensors to capture, and `constants` the inputs that never change.
    """

    content: Content
    path: Path | None = None
    watch: Sequence[str] = ()
    constants: Sequence[str] = ()
    digest: bytes | None = None  # what the files at `path` must still hold
    threads: int = 1  # for ONNX Runtime and LiteRT
    feedback: Sequence[Feedback] = ()
    resets: bool = False  # whether every run starts from the initial state
    numerics: str | None = None  # for our own back ends
    floats: str | None = None  # likewise
    signatures: Sequence[str] = ()  # for LiteRT: the one that each run calls

    @staticmethod
    def of(source: Source, watch: Sequence[str] = (), constants: Sequence[str] = ()) -> Job:
        path = source.path.absolute() if source.path and source.model.dependencies else None
        digest = source.digest() if path else None
        job = Job(source.content, path, watch, constants, digest)
        return replace(job, numerics=source.numerics, floats=source.floats)

    def open(self) -> Source:
        source = Source(self.path or self.content, self.numerics, self.floats)
        if self.path and self.digest and source.digest() != self.digest:
            raise changed(self.path)
        return source


class Runtime(ABC):
    """One model, loaded in this process."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The outputs in the model's order. `inputs` is in the model's order too."""

    def watched(self) -> dict[str, Array]:
        """Those of the watched tensors that the last run computed, as the file lays them out."""
        return {}


def how_to_install(package: str) -> str:
    return f"Run `pip install {_REQUIREMENTS.get(package, package)}`."


@ieee_mode()
def import_runtime(module: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise BackendError(f"cannot load {package}: {error}. {how_to_install(package)}") from None
