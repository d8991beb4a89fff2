"""The hand-written C that generated code includes and runs on.

| Folder         | Holds                                                                  |
|----------------|------------------------------------------------------------------------|
| This one       | What runs a program, in a session or a library: its loop, and threads  |
| `kernels/`     | The arithmetic and the intrinsics that generated kernels call          |
| `gpu/`         | The OpenCL host                                                        |
| `library/`     | The API of a compiled library                                          |
| `interpreter/` | TensorFlow Lite's C API over that, and the runner that plug-ins share  |
| `plugins/`     | The LiteRT delegate and the ONNX Runtime provider                      |
| `include/`     | The public headers                                                     |
| `examples/`    | The programs that come with a library                                  |

A compiled library has all its sources in one folder, so they include each other by name alone.
"""

import re
from pathlib import Path

DIRECTORY = Path(__file__).parent
INCLUDE_FLAGS = f"-I{DIRECTORY}", f"-I{DIRECTORY / 'kernels'}"
_SEARCHED = ".", "kernels", "gpu", "library", "interpreter", "plugins"


def _find(name: str) -> Path | None:
    return next(filter(Path.exists, (DIRECTORY / folder / name for folder in _SEARCHED)), None)


def path_of(name: str) -> Path:
    """`name` is a source's name, or a path from this folder."""
    path = _find(name)
    assert path, name
    return path


def text_of(name: str) -> str:
    return path_of(name).read_text("utf-8")


def files(*names: str) -> dict[str, str]:
    """The text of these sources, and of the private headers that they include, by name."""
    found, pending = dict[str, str](), list(names)
    while pending:
        if (name := pending.pop(0)) not in found:
            found[name] = text_of(name)
            pending += filter(_find, re.findall(r'#include "(.+)"', found[name]))
    return found
