"""What an outside runtime looks like from here."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from samebits.errors import BackendError
from samebits.ir import Array


class Runtime(ABC):
    """One model, loaded in this process."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The outputs in the model's order. `inputs` is in the model's order too."""


def import_runtime(module: str, requirement: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BackendError(f"{module} is not installed. Run `pip install {requirement}`.") from None
