from __future__ import annotations

import contextlib
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit

from samebits.cli import display, options
from samebits.files import write_into
from samebits.progress import activity
from samebits.tools.reports import duration

if TYPE_CHECKING:
    from samebits.cli.demo.story import Answer, Story


def demo(
    output: Annotated[Path | None, options.output("A folder to keep the models in.")] = None,
    json: options.Json = False,
) -> None:
    """See a conversion go wrong, the diagnosis, the cure, and the same bits on each back end."""
    from samebits.cli.demo.story import Story

    with tempfile.TemporaryDirectory(prefix="samebits-") as scratch:
        with contextlib.chdir(scratch), activity("making the model"):
            story = Story(Path())  # so that the reports name the files without a folder
        if output:
            write_into(output, {path.name: path.read_bytes() for path in Path(scratch).iterdir()})
        with contextlib.chdir(scratch):
            hashes = _print_json(story) if json else _tell(story)
    if len({text for text in hashes.values() if not text.startswith("not run")}) > 1:
        raise Exit(1)


def _print_json(story: Story) -> dict[str, str]:
    files = story.original, story.careless, story.converted
    display.print_json(
        {
            "answers": [asdict(story.answer(path)) for path in files],
            "diff": story.diagnosis().to_json(),
            "hashes": (hashes := story.hashes()),
            "speed": story.speed().to_json(),
        }
    )
    return hashes


def _tell(story: Story) -> dict[str, str]:
    display.say(
        "1. A model is right in ONNX Runtime, and wrong after a careless conversion.\n", "bold"
    )
    _show_answers(story.answer(story.original), story.answer(story.careless))

    display.say(f"\n2. samebits diff {story.original} {story.careless}\n", "bold")
    report = story.diagnosis()
    display.say(report)

    display.say(f"\n3. samebits convert {story.original} -o {story.converted}\n", "bold")
    _show_answers(story.answer(story.original), story.answer(story.converted))

    display.say("\n4. samebits runs it with the same bits on every back end,\n", "bold")
    with activity("compiling"):
        hashes = story.hashes()
    display.table(["back end", "hash of the output"], hashes.items())

    display.say("\n5. and here is its speed on one thread of this machine.\n", "bold")
    speed = story.speed()
    peers = [[p.name, duration(p.seconds), f"{p.ratio:.1f}×"] for p in speed.peers if p.seconds]
    ours = [f"samebits, {speed.isa}", duration(speed.seconds), ""]
    display.table(["runtime", ">median", ">ratio"], [ours, *peers])
    return hashes


def _show_answers(*answers: Answer) -> None:
    rows = (
        [a.file, a.runtime, a.top_class, " ".join(f"{s:5.2f}" for s in a.scores[:6])]
        for a in answers
    )
    display.table(["file", "runtime", ">top class", "first scores"], rows)
