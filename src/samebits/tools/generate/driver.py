"""The loop that reads a prompt and then chooses one token after another."""

from __future__ import annotations

import hashlib
import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.files import StrPath
from samebits.numerics.hashing import HASH_DIGITS
from samebits.progress import Progress, tracked
from samebits.tools.generate import chat
from samebits.tools.generate.language_model import LanguageModel
from samebits.tools.generate.sampling import Sampler
from samebits.tools.generate.tokenizer import TextStream
from samebits.tools.public import public_function
from samebits.tools.reports import json_object, printable

MAX_TOKENS = 256
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # these could command the terminal


def shown(text: str) -> str:
    """Unlike `printable`, this keeps tabs and the joiners that some scripts need."""
    return _CONTROL.sub(lambda match: printable(match[0]), text)


@dataclass(frozen=True)
class Generation:
    """What `generate` wrote. All but `isa` and the times are the same on every machine."""

    text: str
    tokens: list[int]
    """The new ones, with the token that ended the text, if one did."""
    prompt_tokens: list[int]
    logits_hash: str
    """The hash of a float32 tensor with a row of logits for each of `tokens`."""
    stop: Literal["end", "max_tokens", "context"]
    isa: str | None
    """The instruction set that ran, on the `cpu` back end."""
    first_token_seconds: float
    """From the call, so with opening the model and any compiling."""
    prompt_tokens_per_second: float
    """With any compiling."""
    tokens_per_second: float | None
    """After the first token, and None if there was no other."""

    def to_json(self) -> dict[str, Any]:
        return json_object(self)

    def __str__(self) -> str:
        return shown(self.text)


@public_function("generating")
def generate(
    model: StrPath | LanguageModel,
    prompt: str | chat.Messages,
    *,
    max_tokens: int = MAX_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    raw: bool = False,
    backend: str | None = None,
    threads: int | None = None,
    floats: str | None = None,
    on_text: Callable[[str], object] | None = None,
    progress: Progress | None = None,
) -> Generation:
    """Answer `prompt`, or continue it if the model has no chat template.

    Args:
        model: a folder or a file as for `LanguageModel`, or an open model, which is reset first.
        prompt: the user's text, or messages like `{"role": "user", "content": "Hello"}`.
        max_tokens: the most tokens to write.
        temperature: divides the logits. 0 always takes the likeliest token. That is the default,
            unless `top_k`, `top_p` or `seed` is given, which make it 1.
        top_k: choose among only this many of the likeliest tokens.
        top_p: choose among the fewest of those whose probabilities add up to this.
        seed: decides the random choices. By default it is 0.
        raw: continue the text as it is, without the chat template.
        backend, threads, floats: as for `Session`, if `model` is not yet open.
        on_text: called with each piece of the text as soon as it is known.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    called = time.perf_counter()
    sampler = Sampler(temperature, top_k, top_p, seed)
    if not (isinstance(max_tokens, int | np.integer) and max_tokens > 0):
        raise InputError(f"the most tokens to write is {max_tokens!r}. Pass 1 or more.")
    if not isinstance(model, LanguageModel):
        model = LanguageModel(model, backend=backend or "cpu", threads=threads, floats=floats)
    elif backend or threads or floats:
        raise InputError("the model is open already. Pass those options to LanguageModel.")
    template = None if raw else model.folder.chat_template
    prompt_tokens = _prompt_tokens(model, prompt, template)
    room = min(max_tokens, (model.context or math.inf) - len(prompt_tokens))
    if room < 1:
        raise InputError(
            f"the prompt has {len(prompt_tokens):,} tokens, but the model's context holds "
            f"{model.context:,}, with the answer. Shorten the prompt."
        )
    ends = _end_tokens(model)
    stream = TextStream(model.tokenizer, prompt_tokens if template is None else ())
    tokens, pieces, digest = list[int](), list[str](), hashlib.sha256()

    def write(piece: str) -> None:
        pieces.append(piece)
        if piece and on_text:
            on_text(piece)

    model.reset()
    started = first = time.perf_counter()
    for _ in tracked("writing tokens", range(int(room))):
        logits = model.read(tokens[-1:] or prompt_tokens)[-1]
        first = first if tokens else time.perf_counter()
        tokens.append(sampler.choose(logits))
        digest.update(logits.data)
        if tokens[-1] in ends:
            break
        write(stream.add(tokens[-1]))
    write(stream.rest())
    return Generation(
        text="".join(pieces),
        tokens=tokens,
        prompt_tokens=prompt_tokens,
        logits_hash=digest.hexdigest()[:HASH_DIGITS],
        stop="end" if tokens[-1] in ends else "max_tokens" if room == max_tokens else "context",
        isa=model.isa,
        first_token_seconds=first - called,
        prompt_tokens_per_second=len(prompt_tokens) / (first - started),
        tokens_per_second=(len(tokens) - 1) / (time.perf_counter() - first) or None,
    )


def _prompt_tokens(
    model: LanguageModel, prompt: str | chat.Messages, template: str | None
) -> list[int]:
    is_chat = isinstance(prompt, list | tuple) and all(isinstance(x, Mapping) for x in prompt)
    if not (isinstance(prompt, str) or (is_chat and prompt)):
        raise InputError(f"the prompt is {prompt!r:.80}. Pass text, or a list of messages.")
    if template is not None:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = chat.render(template, messages, model.folder.special_tokens)
        tokens = model.tokenizer.encode(text)
    elif isinstance(prompt, str):
        tokens = model.tokenizer.encode(prompt, add_special_tokens=True)
        tokens = tokens or model.folder.token_ids("bos_token_id")[:1]
    else:
        raise InputError("messages need a chat template, and there is none to use. Pass text.")
    if not tokens:
        step = advice("pass some text" if template is None else "pass --raw to skip the template")
        raise InputError(f"the prompt has no tokens. {step}")
    return tokens


def _end_tokens(model: LanguageModel) -> set[int]:
    """A chat model's turn may end with a token that only its tokenizer names."""
    named = model.folder.special_tokens.get("eos_token")
    token = model.tokenizer.token_of(named) if named else None
    return {*model.folder.token_ids("eos_token_id"), *([] if token is None else [token])}
