"""Any text or bytes as a C string."""

_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]
_ESCAPES[ord("\n")] = "\\n"


def c_string(text: str | bytes) -> str:
    """A C string literal. Octal escapes have three digits, so none can take in the next one."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return f'"{"".join(map(_ESCAPES.__getitem__, data))}"'
