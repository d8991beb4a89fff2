"""The names of classes: the files that list them, and the numbers that they stand for."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from samebits.errors import InputError
from samebits.files import StrPath, read_file

Labels = StrPath | Sequence[str]
"""The names of the classes in order, or a file that has one on each line."""


def _lines_of(path: StrPath) -> list[str]:
    content = read_file(path)
    try:
        if b"\0" in content:  # UTF-16 without a byte order mark would pass for UTF-8
            raise UnicodeError
        lines = [line.decode("utf-8-sig").strip() for line in content.splitlines()]
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that, one label a line.") from None
    while lines and not lines[-1]:
        lines.pop()
    if not lines:
        raise InputError(f"{path} is empty. Give one label a line.")
    return lines


def label_names(given: Labels | None) -> list[str]:
    """The names as they are given, which may be in an array. A dict would give only its keys."""
    if isinstance(given, str | os.PathLike):
        return _lines_of(given)
    if isinstance(given, Iterable | None) and not isinstance(given, Mapping | set):
        names = [] if given is None else list(given)
        if all(isinstance(name, str) for name in names):
            return list(map(str, names))
    raise InputError(f"the labels are {given!r:.60}. Pass a file, or a list of names in order.")


def fitted_labels(given: Labels, classes: Sequence[int]) -> list[str]:
    """The names, for an output whose class count is one of `classes`. Empty means any count.

    A blank line is a class with no name if the count needs it, and is otherwise skipped.
    """
    is_file, lines = isinstance(given, str | os.PathLike), label_names(given)
    if not (classes and lines):
        return lines
    for labels in (lines, list(filter(None, lines))):
        if len(labels) in classes:
            return labels
        if len(labels) - 1 in classes and labels[0].lower().strip("_").endswith("background"):
            return labels[1:]
    counts = " or ".join(map(str, dict.fromkeys(classes)))
    found = f"{given} has {len(lines)} lines" if is_file else f"{len(lines)} labels were given"
    raise InputError(f"{found}, but there are {counts} classes. Give one for each class.")


class ClassNames:
    """A line may list synonyms, or start with a code: `n01440764 tench, Tinca tinca`."""

    def __init__(self, lines: Sequence[str]):
        self._whole, self._parts = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        for number, line in enumerate(map(_composed, lines)):
            self._whole[line].add(number)
            for part in (*line.split(", "), *line.split()[:1]):
                self._parts[part].add(number)

    def __contains__(self, name: str) -> bool:
        return bool(self._numbers(name))

    def number_of(self, name: str) -> int:
        if len(found := self._numbers(name)) != 1:
            raise InputError(
                f"{len(found) or 'no'} labels fit the class {name!r}. "
                "Give it one line's whole text."
            )
        return min(found)

    def _numbers(self, name: str) -> set[int]:
        return self._whole.get(_composed(name)) or self._parts.get(_composed(name), set())


def _composed(text: str) -> str:
    """macOS stores an accented letter as two characters, and a web page's space may not break."""
    return unicodedata.normalize("NFKC", text)
