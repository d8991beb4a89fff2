"""The back ends. Each turns a TOSA graph into an `Executable`, and all give the same bits."""

import importlib
from collections.abc import Callable

from samebits.backends.executable import Executable, Recipe
from samebits.errors import InputError

BACKENDS = {
    "reference": "reference.ReferenceExecutable",
    "cpu": "cpu.CpuExecutable",
    "gpu": "gpu.GpuExecutable",
}
_CHOICES = BACKENDS | {"auto": "auto.AutoExecutable"}
TAKE_SYMBOLS = ("cpu", "gpu", "auto")
"""The back ends that compile a recipe with symbols. The others get fixed sizes."""


def backend_named(name: str) -> Callable[[Recipe, int], Executable]:
    """A function from a recipe and a thread count to an executable. It imports the back end."""
    if name not in _CHOICES:
        raise InputError(f"there is no back end {name!r}. Use one of {', '.join(_CHOICES)}.")
    file, factory = _CHOICES[name].split(".")
    module = importlib.import_module(f"{__name__}.{file}")
    found: Callable[[Recipe, int], Executable] = getattr(module, factory)
    return found
