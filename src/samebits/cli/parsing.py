"""From the text of options to the values that the Python functions take."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from samebits.errors import InputError
from samebits.ir import Shape
from samebits.ir.types import MAX_ELEMENTS

T = TypeVar("T")


def parse_ranged_shapes(arguments: Sequence[str]) -> dict[str, list[tuple[int | range, ...]]]:
    """All the shapes for each name. An argument is `NAME=1x3x224x224`, or `NAME=1x1..512`."""
    shapes: dict[str, list[tuple[int | range, ...]]] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = re.split("[xX,]", text) if text else []
        ends = [re.fullmatch(r" *(\d+)(?:\.\.(\d+))? *", size) for size in sizes]
        ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in ends]
        if ".." in text and not (name and all(x and x.stop <= MAX_ELEMENTS + 1 for x in ranges)):
            raise InputError(
                f"cannot read --shape {argument}. Write it as NAME=1x1..512, with the lowest size "
                f"first and none over {MAX_ELEMENTS:,}."
            )
        if not (name and all(ranges)):
            raise InputError(f"cannot read --shape {argument}. Write it as NAME=1x3x224x224.")
        shapes.setdefault(name, []).append(tuple(x if x[1:] else x.start for x in ranges))
    return shapes


def parse_shapes(arguments: Sequence[str]) -> dict[str, Shape]:
    """One shape for each name, with no ranges."""
    pairs = []
    for name, shapes in parse_ranged_shapes(arguments).items():
        for shape in shapes:
            if len(sizes := tuple(x for x in shape if isinstance(x, int))) < len(shape):
                raise InputError(
                    f"--shape gives {name!r} a range, which only `compile` takes. Give one size."
                )
            pairs.append((name, sizes))
    return _each_once("--shape", pairs)


def parse_constants(arguments: Sequence[str]) -> dict[str, Any]:
    """Each argument is `NAME=VALUE`, with a number, true, false or a JSON list."""
    pairs = []
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        try:
            pairs.append((name, json.loads(text.lower() if name else "")))
        except ValueError:
            raise InputError(f"cannot read --const {argument}. Write it as NAME=16000.") from None
    return _each_once("--const", pairs)


def parse_state(arguments: Sequence[str] | None) -> dict[str, str]:
    """Each argument is `INPUT=OUTPUT`."""
    pairs = []
    for argument in arguments or ():
        name, _, output = argument.partition("=")
        if not (name and output):
            raise InputError(f"cannot read --state {argument}. Write it as INPUT=OUTPUT.")
        pairs.append((name, output))
    return _each_once("--state", pairs)


def _each_once(option: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"input {name!r} is given twice with {option}. Leave one out.")
    return found


def parse_numbers(option: str, text: str | None) -> tuple[float, ...]:
    try:
        return tuple(map(float, (text or "").replace(",", " ").split()))
    except ValueError:
        raise InputError(
            f"cannot read {option} {text}. Write it like 0.5 or 0.4,0.5,0.6."
        ) from None


def parse_fraction(option: str, text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / float(below if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"cannot read {option} {text}. Write it like 0.5 or 1/255.") from None
