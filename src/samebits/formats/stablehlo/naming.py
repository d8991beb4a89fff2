"""Names and source lines, from MLIR's attributes and locations. StableHLO itself has no names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlib.mlir import ir

from samebits.formats.names import Names

_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_NO_NAMES = ("", "XLA_Args", "XLA_Retvals")


def attribute(attributes: Any, name: str) -> Any:
    return attributes[name] if name in attributes else None  # noqa: SIM401  (it has no `get`)


def text_of(attributes: Any, name: str) -> str:
    found = attribute(attributes, name)
    return str(found.value) if isinstance(found, ir.StringAttr) else ""


def _of_side(function: Any, side: str, position: int, name: str) -> str:
    each = attribute(function.attributes, side) or ()
    return text_of(each[position], name) if position < len(each) else ""


def global_constant(function: Any, position: int) -> str:
    """The dimension variable that a parameter of one of JAX's functions holds, if any."""
    return _of_side(function, "arg_attrs", position, "jax.global_constant")


def _dotted(path: str) -> str:
    """`params['dense'][0]` as `params.dense.0`, which suits a command line and a file name."""
    return re.sub(r"\[['\"]?(.*?)['\"]?\]", r".\1", path).lstrip(".")


def _parameter_name(function: Any, position: int) -> str:
    location = function.regions[0].blocks[0].arguments[position].location
    name = location.name_str if isinstance(location, ir.NameLoc) else ""
    name = _of_side(function, "arg_attrs", position, "jax.arg_info") or name
    return "" if name in _NO_NAMES else _dotted(name)


def parameters(
    main: Any, functions: Mapping[str, Any]
) -> tuple[list[str], dict[tuple[int, int], str]]:
    """The inputs' names, and those of their sizes by position and axis.

    If sizes vary, JAX's `main` measures its inputs, asserts that sizes with one name are equal, and
    passes them to the function that has the names.
    """
    block = main.regions[0].blocks[0]
    positions = {x: at for at, x in enumerate(block.arguments)}
    names = [_parameter_name(main, at) for at in positions.values()]
    axes, sizes, pairs = {}, {}, []
    for op in (view.operation for view in block.operations):
        if op.name == "stablehlo.get_dimension_size" and op.operands[0] in positions:
            axes[op.results[0]] = positions[op.operands[0]], op.attributes["dimension"].value
        elif op.name == "stablehlo.convert" and op.operands[0] in axes:
            axes[op.results[0]] = axes[op.operands[0]]
        elif op.name == "stablehlo.compare" and "EQ" in str(op.attributes["comparison_direction"]):
            pairs.append([axes.get(x) for x in op.operands])
        elif op.name == "func.call" and "_wrapped_jax_export" in op.attributes["callee"].value:
            callee = functions.get(op.attributes["callee"].value)
            for at, x in enumerate(op.operands if callee else ()):
                if x in positions:
                    names[positions[x]] = names[positions[x]] or _parameter_name(callee, at)
                elif x in axes and (name := global_constant(callee, at)):
                    sizes[axes[x]] = name
    sizes |= {a: sizes[b] for pair in pairs for a, b in (pair, pair[::-1]) if a and b in sizes}
    taken = Names()
    return [taken.unique(name or f"arg{at}") for at, name in enumerate(names)], sizes


def results(main: Any, count: int, inputs: Iterable[str]) -> list[str]:
    """JAX's path to each result, without `result` in front of a key."""
    taken, names = Names(inputs), []
    for at in range(count):
        path = _dotted(_of_side(main, "res_attrs", at, "jax.result_info"))
        path = re.sub(r"^result\.(?=\D)", "", re.sub(r"^(?=\d)", "result.", path))
        names.append(taken.unique(path or ("result" if count == 1 else f"result.{at}")))
    return names


def scope(location: Any) -> str:
    """The framework's name for an operation, such as `model/dense_1/add`."""
    if isinstance(location, ir.NameLoc):
        name = str(location.name_str)
        if name.endswith(":"):  # it only names the kind of operation
            return scope(location.child_loc)
        parts = re.sub(r"^p?jit\(.*?\)(/|$)", "", name).split("/")
        unwrapped = (re.sub(r"^p?jit\((.*)\)$", r"\1", part) for part in parts)
        return "/".join(part for part in unwrapped if part not in ("jit", "pjit", *_NO_NAMES))
    if isinstance(location, ir.CallSiteLoc):
        outer, inner = scope(location.caller), scope(location.callee)
        return inner if inner.startswith(outer) else "/".join(filter(None, (outer, inner)))
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(scope, location.locations)), "")
    return ""


class SourceLines:
    """The innermost line of the user's own code, or else of a library, behind each location."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[bool, str]] = {}

    def __call__(self, location: Any) -> str:
        return self._best(location)[1]

    def _best(self, location: Any) -> tuple[bool, str]:
        if (known := self._known.get(location)) is not None:
            return known
        parts = []
        if isinstance(location, ir.FileLineColLoc):
            file, line = location.filename, location.start_line
            is_own = not _INSTALLED.search(file)
            return is_own, f"line {line}" if file == "-" else f"{file}:{line}"
        if isinstance(location, ir.NameLoc):
            parts = [location.child_loc]
        elif isinstance(location, ir.CallSiteLoc):
            parts = [location.callee, location.caller]
        elif isinstance(location, ir.FusedLoc):
            parts = location.locations
        found = map(self._best, parts)
        best = max(found, key=lambda x: (x[0], bool(x[1])), default=(False, ""))
        return self._known.setdefault(location, best)
