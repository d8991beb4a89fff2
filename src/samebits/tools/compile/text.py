"""Templates, and the only ways in which users' text may enter them."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from samebits.codegen.loop_ir.literals import c_string
from samebits.codegen.loop_ir.printer import comment

Files = dict[str, str | Sequence[memoryview]]
"""Contents, by path in the output folder."""

_MAX_FILE_NAME = 240
_MAX_AS_TEXT = 1 << 20  # bytes; any compiler takes text, but slowly and at four times the size
_TEXT_PER_LINE = 32


def identifier(text: str) -> str:
    """Letters, digits and underscores, which may start with a digit."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_") or "model"


def numbered(names: Iterable[str]) -> list[str]:
    """`names`, with `_2`, `_3` and so on after any that is taken."""
    taken: dict[str, None] = {}
    for name in names:
        candidate, number = name, 1
        while candidate in taken:
            candidate = f"{name}_{(number := number + 1)}"
        taken[candidate] = None
    return list(taken)


def dump_name(tensor: str) -> str:
    """The file in which `diff` looks for a tensor."""
    data = tensor.encode(errors="replace")
    name = re.sub(rb"[^A-Za-z0-9_.-]", lambda found: b"%%%02X" % ord(found[0]), data).decode()
    if len(name) > _MAX_FILE_NAME:
        name = f"{name[:200]}~{hashlib.sha256(data).hexdigest()[:16]}"
    return f"{name}.npy"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {
    "c_string": c_string,
    "comment": comment,
    "dump_name": dump_name,
    "c_float": lambda number: f"{float(number).hex()}f",
    "product": math.prod,
    "braced": lambda items: f"{{{', '.join(map(str, items))}}}",
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(values)


def embedded(symbol: str, pieces: Sequence[memoryview], alignment: int = 64) -> Files:
    """The files that define `const uint8_t symbol[]`."""
    path = f"src/{symbol.removeprefix('sb_')}.c"
    lines, files = [], Files()
    if sum(map(len, pieces)) <= _MAX_AS_TEXT:
        data = b"".join(pieces)
        starts = range(0, len(data) + 1, _TEXT_PER_LINE)
        lines = [c_string(data[start : start + _TEXT_PER_LINE]) for start in starts]
    else:
        files[f"{path}.bin"] = pieces
    name = path.removeprefix("src/")
    files[path] = render("embedded.c", symbol=symbol, alignment=alignment, lines=lines, name=name)
    return files
