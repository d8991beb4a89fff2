"""Between text and tokens, with Hugging Face's `tokenizers`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from samebits.errors import BackendError, InputError, InvalidModelError
from samebits.runners.runtime import how_to_install, import_runtime
from samebits.tools.generate.folder import ModelFolder

_FILE = "tokenizer.json"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: ModelFolder):
        library, self._path = import_runtime("tokenizers"), folder.path / _FILE
        if not (version := library.__version__).startswith("0."):
            raise BackendError(
                f"tokenizers must be below 1.0, not {version}. {how_to_install('tokenizers')}"
            )
        if (text := folder.text(_FILE)) is None:
            raise InputError(f"{folder.path} lacks {_FILE}. Copy it from the original model.")
        with self._failures_explained():
            self._tokenizer = library.Tokenizer.from_str(text)
        # The file may hold settings for training, which would cut, pad or randomise a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None

    @contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # the library's own are plain `Exception`s, or Rust's panics
            if type(error).__name__ not in ("Exception", "PanicException"):
                raise
            raise InvalidModelError(
                f"{self._path} is damaged: {error!s:.200}. Copy or download it again."
            ) from None

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """With `add_special_tokens`, the tokenizer may add one that marks the start."""
        if not isinstance(text, str):
            raise InputError(f"the text is of type {type(text).__name__}. Pass a string.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"character {error.start} of the text is not valid Unicode. Convert it to UTF-8."
            ) from None
        with self._failures_explained():
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        with self._failures_explained():
            return str(self._tokenizer.decode(list(tokens), skip_special_tokens))

    def token_of(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token


class TextStream:
    """The text that each token adds, without special tokens.

    A token's text depends on its neighbours: a character may span several, and some tokenizers drop
    the space that a text starts with. So new tokens are decoded together with those before them.
    """

    def __init__(self, tokenizer: Tokenizer, earlier: Sequence[int] = ()):
        self._tokenizer, self._shown, self._waiting = tokenizer, list(earlier), list[int]()

    def add(self, token: int) -> str:
        self._waiting.append(token)
        if not (text := self.rest()) or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """What has been held back, since it might be the start of a character."""
        before, after = (self._decode(self._shown + new) for new in ([], self._waiting))
        # An invalid byte can spoil the text of the bytes before it.
        return after[len(before) :] if after.startswith(before) else self._decode(self._waiting)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
