"""`LanguageModel`: a decoder, its tokenizer, and the cache of what it has read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from samebits.backends.cpu import CpuExecutable
from samebits.errors import InputError, UnsupportedError, support
from samebits.errors.advice import offers_its_keywords
from samebits.files import StrPath
from samebits.ir import Array, TensorInfo
from samebits.progress import tracked
from samebits.session import Session
from samebits.session.whole import WholeModel
from samebits.tools.generate import sampling
from samebits.tools.generate.decoder_source import DecoderSource
from samebits.tools.generate.folder import ModelFolder
from samebits.tools.generate.tokenizer import Tokenizer

CHUNK = 256  # tokens in one run. More are no faster, and their activations take memory

# The usual name of each input, and its values for the tokens from `start` on, once all are `read`.
_Feed = Callable[[list[int], int], Array]
_FEEDS: dict[str, _Feed] = {
    "input_ids": lambda read, start: np.array([read[start:]]),
    "attention_mask": lambda read, start: np.ones((1, len(read)), np.int64),
    "position_ids": lambda read, start: np.arange(start, len(read))[None],
    "cache_position": lambda read, start: np.arange(start, len(read)),
}
_ANY_VOCABULARY = 2**31
_CACHE_BRANCH = "use_cache_branch"
_CONSTANTS = {_CACHE_BRANCH: True, "num_logits_to_keep": 0, "logits_to_keep": 0}  # 0 means all


class LanguageModel:
    """A model that reads tokens and gives the logits of the next one.

    The logits' bits do not depend on how the tokens are divided between calls of `read`.
    It can be pickled or copied as a `Session` can, with the tokens that it has read.

    Args:
        folder: as onnxruntime-genai's builder or Optimum exports it, or one of its .onnx files.
        backend, threads, floats: as for `Session`.
        all_logits: compute the logits after every token that is read, and not just the last.

    Attributes:
        tokens: those read since the last `reset`.
        context: the most tokens that the model takes, or None if its folder does not say.
    """

    frequencies = staticmethod(sampling.frequencies)

    @offers_its_keywords
    def __init__(
        self,
        folder: StrPath,
        *,
        backend: str = "cpu",
        threads: int | None = None,
        floats: str | None = None,
        all_logits: bool = False,
    ):
        self.folder = files = ModelFolder(folder)
        self.context, self.tokens, self._all_logits = files.context, list[int](), all_logits
        self.tokenizer = Tokenizer(files)
        ids = files.tensor_name("inputs", "input_ids")
        self._logits = files.tensor_name("outputs", "logits")
        source = DecoderSource(files.model, ids, floats)
        inputs = {x.name: x for x in source.interface.inputs}
        outputs = {y.name: y for y in source.interface.outputs}
        support(
            ids in inputs and self._logits in outputs,
            f"{files.model} does not take {ids!r} and give {self._logits!r}. "
            "Export the model for text generation, or run it in a Session.",
        )
        feeds = {files.tensor_name("inputs", usual): usual for usual in _FEEDS}
        self._feeds = [(x, feeds[name]) for name, x in inputs.items() if name in feeds]
        constants = {
            name: np.full(x.static_shape or (), _CONSTANTS[name], x.dtype)
            for name, x in inputs.items()
            if name in _CONSTANTS
        }
        state = {x: y for x in inputs if (y := files.present_name(x)) and y in outputs}
        if unknown := [x for x in inputs if not (x in feeds or x in constants or x in state)]:
            raise UnsupportedError(
                f"{files.model} has inputs that do not follow from the text: {', '.join(unknown)}. "
                "Run it in a Session."
            )
        # Optimum traced the branch that has a cache with one token, so it may lack a causal mask.
        takes_one = _CACHE_BRANCH in inputs or _holds_one_token(inputs[ids])
        takes_one |= bool(state or all_logits) and source.mixes_tokens()
        if takes_one or (all_logits and _holds_one_token(outputs[self._logits])):
            self._chunk = 1
        else:
            self._chunk = CHUNK if state else self.context or 2**31
        self._has_cache, self._is_reading = bool(state), False
        vocabulary = (outputs[self._logits].shape or "?")[-1]
        self._vocabulary = vocabulary if isinstance(vocabulary, int) else _ANY_VOCABULARY
        if not all_logits:
            source.keep_last(self._logits)
        self._session = Session(
            source, backend=backend, threads=threads, constants=constants, state=state
        )

    @property
    def isa(self) -> str | None:
        """The instruction set that computed the last logits, if the `cpu` back end did."""
        plan = self._session.plan
        executable = plan.last_run if isinstance(plan, WholeModel) else None
        return executable.isa.name if isinstance(executable, CpuExecutable) else None

    def encode(self, text: str) -> list[int]:
        """The tokens of the text alone, with no chat template and no token to mark its start."""
        return self.tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(_checked(tokens, self._vocabulary))

    def reset(self) -> None:
        """Forget the tokens that were read."""
        self._session.reset()
        self.tokens = []

    @offers_its_keywords
    def read(self, tokens: Sequence[int]) -> Array:
        """Append `tokens`, and return float32 logits. The last row is for the token after them.

        With `all_logits` there is a row for each of the tokens, and otherwise just that one.
        If it fails or is interrupted, none of them has been read.
        """
        if not (new := _checked(tokens, self._vocabulary)):
            raise InputError("there are no tokens to read. Pass at least one.")
        if (total := len(self.tokens) + len(new)) > (self.context or math.inf):
            raise InputError(
                f"that makes {total:,} tokens, but the model's context holds {self.context:,}. "
                "Read fewer, or call reset()."
            )
        read, first, rows = self.tokens + new, len(self.tokens), list[Array]()
        if self._is_reading:  # the last call was interrupted, and the cache may hold a part of it
            self._session.reset()
            first = 0
        self._is_reading = True
        starts = range(first, total, self._chunk)
        for start in tracked("reading the prompt", starts) if starts[1:] else starts:
            if not self._all_logits:
                rows.clear()
            rows.append(self._run(read[: start + self._chunk], start))
        logits = rows[0] if len(rows) == 1 else np.concatenate(rows)
        self.tokens, self._is_reading = read, False
        return logits[-len(new) :]

    def _run(self, read: list[int], start: int) -> Array:
        """The logits of the tokens from `start` on, or just of the last."""
        first = start if self._has_cache else 0
        inputs = {x.name: _FEEDS[usual](read, first).astype(x.dtype) for x, usual in self._feeds}
        logits = self._session.run(inputs)[self._logits]
        rows = logits.reshape(-1, logits.shape[-1])[start - len(read) if self._all_logits else -1 :]
        return rows.astype(np.float32, copy=False)


def _holds_one_token(x: TensorInfo) -> bool:
    return x.shape is not None and x.shape[1:2] == (1,)


def _checked(tokens: Sequence[int], vocabulary: int) -> list[int]:
    """A model may take a token outside its vocabulary for another one, or for zeros."""
    if not isinstance(tokens, Sequence) and np.ndim(tokens) != 1:
        raise InputError(f"the tokens are {tokens!r:.80}. Pass a list of whole numbers.")
    for token in tokens:
        if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
            raise InputError(f"{token!r:.80} is no token. Pass numbers from 0 to {vocabulary - 1}.")
    return list(map(int, tokens))
