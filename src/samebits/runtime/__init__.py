"""The hand-written C that generated code includes and runs on."""

from pathlib import Path

DIRECTORY = Path(__file__).parent


def text_of(path: str) -> str:
    return (DIRECTORY / path).read_text("utf-8")


def files(*paths: str) -> dict[str, str]:
    """The text of each, by its name without the folder."""
    return {Path(path).name: text_of(path) for path in paths}
