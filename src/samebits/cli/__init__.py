"""The command line: arguments and display only."""

from __future__ import annotations

import importlib
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from typer.core import TyperGroup

import samebits
from samebits.cli.display import note
from samebits.cli.progress import ProgressLines, progress_shown
from samebits.cli.streams import OutputLost, guarded_streams
from samebits.errors import OUT_OF_MEMORY
from samebits.errors.advice import Caller, called_by
from samebits.numerics.float_mode import ieee_mode

BAD_INPUT = 2
COMMANDS = (
    "demo",
    "inspect",
    "run",
    "generate",
    "convert",
    "diff",
    "check",
    "instrument",
    "compile",
    "quantize",
    "eval",
    "bench",
)


class Invocation(NamedTuple):
    """What a command finds in `context.obj`."""

    arguments: list[str]
    progress: ProgressLines


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"samebits {samebits.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One model, the same bits everywhere, and when another runtime disagrees, the reason."""


def _explain(error: Exception) -> str:
    if isinstance(error, samebits.SamebitsError):
        return str(error)
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"samebits has a bug: {error!r} in {Path(place.filename).name}, line {place.lineno}. "
        "Please report it, with the model if you can."
    )


@ieee_mode()
def main(arguments: list[str] | None = None) -> None:
    with guarded_streams():
        try:
            _execute(sys.argv[1:] if arguments is None else arguments)
        except OutputLost as lost:
            if not isinstance(lost.cause, BrokenPipeError):  # as when `head` has read enough
                note(
                    f"error: cannot write to standard output: {lost.cause.strerror}. "
                    "Send it elsewhere."
                )
            sys.exit(BAD_INPUT)


def command_group(names: Iterable[str]) -> TyperGroup:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        app.command()(getattr(importlib.import_module(f"{__name__}.commands.{name}"), name))
    return typer.main.get_group(app)


def _execute(arguments: list[str]) -> None:
    # Only the command that was asked for is imported, unless all are to be listed.
    asked = [name for name in COMMANDS if [name] == arguments[:1]]
    group = command_group(asked or COMMANDS)
    options = frozenset(  # those that an error message may advise
        option
        for name in asked
        for parameter in group.commands[name].params
        for option in parameter.opts
        if not (getattr(parameter, "is_flag", False) and option in arguments)  # already given
    )
    explained = _errors_explained(arguments)
    with called_by(Caller(options)), explained, _warnings_shown(), progress_shown() as progress:
        group(arguments, prog_name="samebits", obj=Invocation(arguments, progress))


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")


@contextmanager
def _warnings_shown() -> Iterator[None]:
    log, handler = logging.getLogger("samebits"), _WarningHandler(logging.WARNING)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


@contextmanager
def _errors_explained(arguments: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = _explain(error)
        note(f"error: {message}")
        if "--json" in arguments:
            with suppress(OutputLost):  # one error is enough
                print(json.dumps({"error": message}))
        sys.exit(BAD_INPUT)
