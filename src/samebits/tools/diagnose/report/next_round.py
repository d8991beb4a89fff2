"""The commands that narrow a search by one more run on the device."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from samebits.tools.reports import Line

Purpose = Literal["narrow", "confirm", "rule out"]

_DUMP = "dump:"
_PURPOSES = {
    "narrow": "narrow the fault to one layer",
    "confirm": "confirm the layer, which was tested together with others",
    "rule out": "rule out a fault that the rounding of many layers could hide",
}


def _command(name: str, path: str, *options: str) -> str:
    return shlex.join(["samebits", name, "./" * path.startswith("-") + path, *options])


@dataclass(frozen=True)
class NextRound:
    """`model`, with `tensors` as outputs, is to be `written` and then run by `runner`.

    Attributes:
        input_options: those that give `diff` the same input. None if it must be in the dump.
        model_options: those that both commands need to read the model.
        is_a: whether the model is A's file, so that options that were given for A apply to it.
        arithmetic_options: those that chose samebits' own arithmetic in `diff`.
    """

    model: str
    tensors: tuple[str, ...]
    written: str
    runner: str
    purpose: Purpose
    input_options: tuple[str, ...] | None = None
    model_options: tuple[str, ...] = ()
    dump_form: str | None = None
    is_a: bool = True
    arithmetic_options: tuple[str, ...] = ()

    @property
    def instrument(self) -> str:
        tensors = (word for name in self.tensors for word in ("--tensor", name))
        return _command("instrument", self.model, *tensors, *self.model_options, "-o", self.written)

    @property
    def diff(self) -> str:
        form = ("--dump-form", self.dump_form) if self.dump_form else ()
        options = *(self.input_options or ()), *self.model_options, *self.arithmetic_options, *form
        return _command("diff", f"{self.written}@{self.runner}", *options)

    @property
    def folder(self) -> str | None:
        return self.runner.removeprefix(_DUMP) if self.runner.startswith(_DUMP) else None

    @property
    def steps(self) -> list[tuple[str, str]]:
        """Each instruction, and its command."""
        count = f"{len(self.tensors)} more tensor{'s' * (len(self.tensors) > 1)}"
        then = "Then:"
        if self.folder:
            saved = "that input and its outputs" if self.input_options is None else "its outputs"
            then = (
                f"Run that file on the device with the same input, save {saved} in the folder "
                f"{self.folder}, and then:"
            )
        return [
            (f"To {_PURPOSES[self.purpose]}, capture {count}:", self.instrument),
            (then, self.diff),
        ]

    def lines(self) -> Iterator[Line]:
        yield "\nNext", "heading"
        for instruction, command in self.steps:
            yield f"  {instruction}", "text"
            yield f"    {command}", "text"

    def to_json(self) -> dict[str, Any]:
        keys = "instrument", "written", "folder", "diff"
        return {"tensors": list(self.tensors), **{key: getattr(self, key) for key in keys}}
