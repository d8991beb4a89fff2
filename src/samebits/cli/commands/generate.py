from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from samebits.cli import display, options
from samebits.tools.generate import Generation, driver
from samebits.tools.reports import counted, duration

_STOPS = {"end": "", "max_tokens": ", stopped by --max-tokens", "context": ", filling the context"}


def generate(
    context: Context,
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A language model's folder, or an .onnx file in it.")
    ],
    prompt: Annotated[str, Option(help="The text to answer or continue.")],
    max_tokens: Annotated[int, Option(help="The most tokens to write.")] = driver.MAX_TOKENS,
    temperature: Annotated[
        float | None,
        Option(help="0 takes the likeliest token. By default 0, or 1 with any of the next three."),
    ] = None,
    top_k: Annotated[int | None, Option(help="Choose among this many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(help="Choose among the likeliest tokens with this probability in all.")
    ] = None,
    seed: options.Seed = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    backend: options.Backend = "cpu",
    threads: options.Threads = None,
    floats: options.Floats = None,
    json: options.Json = False,
) -> None:
    """Write text with a language model.

    The text is the same on every machine. To try another instruction set, set SAMEBITS_ISA=generic.
    """

    def show(piece: str) -> None:
        context.obj.progress.hide()
        sys.stdout.write(driver.shown(piece))

    result = driver.generate(
        model,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        raw=raw,
        backend=backend,
        threads=threads,
        floats=floats,
        on_text=None if json else show,
    )
    if json:
        display.print_json(result.to_json())
    else:
        print()
        display.note(_summary(result))


def _summary(result: Generation) -> str:
    count = counted(len(result.tokens), "token") + _STOPS[result.stop]
    times = f"the first after {duration(result.first_token_seconds)}"
    if result.tokens_per_second:
        times += f", then {result.tokens_per_second:.1f} a second"
    where = f" with {result.isa}" if result.isa else ""
    return f"{count}; {times}; logits {result.logits_hash}{where}"
