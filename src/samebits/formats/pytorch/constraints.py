"""The sizes for which a program was exported. For others, its graph may not be the model's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from samebits.errors import SizesError, UnsupportedError
from samebits.formats.pytorch.expressions import Path, evaluate
from samebits.formats.pytorch.program import AtenProgram
from samebits.ir.sizes import hint

_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_NEXT_STEP = "Pass other sizes, or export it for these."


def dimension(size: int | str) -> int | str:
    """How `TensorInfo` declares a size: by its symbol, if it is just that."""
    if isinstance(size, int):
        return size
    return found[1] if (found := _SYMBOL.fullmatch(size)) else "?"


def _size_for(declared: str, symbol: int) -> Any:
    return evaluate(declared, lambda _: symbol)


def check_sizes(program: AtenProgram, shapes: Mapping[Path, Any]) -> None:
    """Raises where PyTorch would. `shapes` has each input's shape, or a number's value."""
    axes = [
        (f"axis {axis} of {x.name!r}", declared, size)
        for path, x in program.inputs.items()
        if x.is_tensor
        for axis, (declared, size) in enumerate(zip(program.tensors[x.name].shape, shapes[path]))
        if isinstance(declared, str)
    ]
    symbols: dict[str, int] = {}
    for place, declared, size in sorted(axes, key=lambda axis: dimension(axis[1]) == "?"):
        for name in set(_SYMBOL.findall(declared)) - symbols.keys():
            # A dimension is a linear function of one symbol.
            start = _size_for(declared, 0)
            symbols[name] = (size - start) // max(_size_for(declared, 1) - start, 1)
            low, high = program.ranges.get(name, (None, None))
            low = low if low and low > 2 else 0  # PyTorch traces for 2 and more, and accepts less
            if symbols[name] < low or (high is not None and symbols[name] > high):
                ends = (_size_for(declared, n) for n in (low, high or 0))
                allowed = ("at least {}" if high is None else "{} to {}").format(*ends)
                raise SizesError(
                    f"{place} is {hint(size)}, but the program was exported for {allowed}. "
                    + _NEXT_STEP
                )
        if size != (expected := evaluate(declared, symbols.__getitem__)):
            raise SizesError(
                f"{place} is {hint(size)}, where the program expects {hint(expected)}. {_NEXT_STEP}"
            )
    flat: dict[Path, Any]
    flat = {("flat_args", at): shapes[path] for path, at in program.flat_positions.items()}
    for guard in program.guards:
        try:
            holds = evaluate(guard, symbols.__getitem__, {**shapes, **flat})
        except UnsupportedError as error:
            raise UnsupportedError(
                f"the program has a guard with {error}, which samebits will not run. "
                "Export it with fixed shapes."
            ) from None
        if not holds:
            raise SizesError(f"the program was exported for inputs with {guard}. {_NEXT_STEP}")
