"""The back ends. Each turns a TOSA graph into an `Executable`, and all give the same bits."""

import importlib
from collections.abc import Callable

from samebits.backends.executable import Executable, Recipe
from samebits.errors import InputError

BACKENDS = {
    "reference": "reference.ReferenceExecutable",
    "cpu": "cpu.CpuExecutable",
}


def backend_named(name: str) -> Callable[[Recipe, int], Executable]:
    """What makes an executable from a recipe and a thread count. It is imported only now."""
    if name not in BACKENDS:
        raise InputError(f"there is no back end {name!r}. Use one of {', '.join(BACKENDS)}.")
    module, factory = BACKENDS[name].split(".")
    found: Callable[[Recipe, int], Executable] = getattr(
        importlib.import_module(f"{__name__}.{module}"), factory
    )
    return found
