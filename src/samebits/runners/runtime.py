"""What a runtime looks like from here."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.errors import BackendError
from samebits.ir import Array


@dataclass(frozen=True)
class Job:
    """A model to load. `path` is where the file lies.

    `watch` names the tensors to keep, and `constants` the inputs that never change.
    """

    content: bytes
    path: Path | None = None
    watch: Sequence[str] = ()
    constants: Sequence[str] = ()


class Runtime(ABC):
    """One model, loaded in this process."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The outputs in the model's order. `inputs` is in the model's order too."""

    def watched(self) -> dict[str, Array]:
        """Those of the watched tensors that the last run computed, as the file lays them out."""
        return {}


def import_runtime(module: str, requirement: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BackendError(f"{module} is not installed. Run `pip install {requirement}`.") from None
