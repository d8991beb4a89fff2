"""Text, bytes and tables as C literals."""

from collections.abc import Iterable

_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]
_ESCAPES[ord("\n")] = "\\n"


def c_string(text: str | bytes) -> str:
    """A C string literal. Octal escapes have three digits, so none can take in the next one."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return f'"{"".join(map(_ESCAPES.__getitem__, data))}"'


def c_array(declaration: str, lines: Iterable[str]) -> str:
    """The definition of an array. Each line brings its own comma."""
    return "\n  ".join([f"\n{declaration}[] = {{", *lines]) + "\n};"
