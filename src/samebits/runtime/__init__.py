"""The hand-written C that generated code includes and runs on."""

from pathlib import Path

DIRECTORY = Path(__file__).parent


def text_of(path: str) -> str:
    return (DIRECTORY / path).read_text("utf-8")
