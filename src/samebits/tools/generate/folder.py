"""The files beside a language model, as onnxruntime-genai's builder and Optimum write them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from samebits.errors import InputError, InvalidModelError, UnsupportedError, require
from samebits.files import StrPath, read_file

T = TypeVar("T")

_GENAI, _CONFIG, _TOKENIZER_CONFIG = "genai_config.json", "config.json", "tokenizer_config.json"
# In the order of preference. Other names are variants, such as model_q4.onnx.
_MODEL_NAMES = "model", "decoder_model_merged", "decoder_with_past_model", "decoder_model"
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
_OTHER_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_EXPORT = (
    "Make one from a Hugging Face model's name or folder with `pip install optimum-onnx` and "
    "`optimum-cli export onnx --task text-generation-with-past -m MODEL FOLDER`."
)


class ModelFolder:
    """`path` is the folder, or one of the models in it or in its subfolder `onnx`.

    The settings are read at once, so a later change to their files changes no text.
    """

    def __init__(self, path: StrPath):
        given = Path(path)
        if not given.exists():
            raise InputError(f"there is no folder {given} with an exported model. {_EXPORT}")
        self.path = given if given.is_dir() else given.parent
        if not self._has_config() and self.path.absolute().name == "onnx":
            self.path = self.path.absolute().parent
        if not self._has_config():
            raise InputError(f"{self.path} has neither {_GENAI} nor {_CONFIG}. {_EXPORT}")
        names = _GENAI, _CONFIG, _TOKENIZER_CONFIG, *_OTHER_FILES
        self._contents = {name: self._read(name) for name in names}
        self._documents: dict[str, Any] = {}
        if self._setting(bool, _CONFIG, "is_encoder_decoder") or self._genai(dict, "encoder"):
            raise UnsupportedError(
                f"{self.path} holds an encoder and a decoder, and only a decoder alone can "
                "generate. Run each of them in a Session."
            )
        self.model = self._default_model() if given.is_dir() else given

    def _has_config(self) -> bool:
        return any((self.path / name).exists() for name in (_GENAI, _CONFIG))

    def _read(self, name: str) -> bytes | None:
        if not (path := self.path / name).exists():
            return None
        require(path.is_file(), f"{path} is not a file. Copy or download it again.")
        return read_file(path)

    def text(self, name: str) -> str | None:
        """The contents of a file, or None if the folder lacks it."""
        content = self._contents[name] if name in self._contents else self._read(name)
        try:
            return None if content is None else content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidModelError(
                f"{self.path / name} is not UTF-8. Copy or download it again."
            ) from None

    def _value(self, name: str, *keys: str) -> object:
        if name not in self._documents:
            text = self.text(name)
            try:
                self._documents[name] = {} if text is None else json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InvalidModelError(
                    f"{self.path / name} is not JSON: {error}. Copy or download it again."
                ) from None
        value = self._documents[name]
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _setting(self, kind: type[T], name: str, *keys: str) -> T | None:
        if (value := self._value(name, *keys)) is None or isinstance(value, kind):
            return value
        raise self._wrong(name, *keys)

    def _wrong(self, name: str, *keys: str) -> InvalidModelError:
        found = f"{'.'.join(keys)} in {self.path / name} is {self._value(name, *keys)!r:.80}"
        return InvalidModelError(f"{found}, which is not what that setting takes. Correct it.")

    def _genai(self, kind: type[T], *keys: str) -> T | None:
        return self._setting(kind, _GENAI, "model", *keys)

    def _default_model(self) -> Path:
        if name := self._genai(str, "decoder", "filename"):
            if Path(name).anchor or ".." in Path(name).parts:
                raise self._wrong(_GENAI, "model", "decoder", "filename")
            if not (self.path / name).is_file():
                raise InputError(f"{self.path} lacks {name}, which {_GENAI} names. Copy it there.")
            return self.path / name
        found = [*sorted(self.path.glob("*.onnx")), *sorted(self.path.glob("onnx/*.onnx"))]
        if usual := [path for name in _MODEL_NAMES for path in found if path.stem == name]:
            return usual[0]
        if not found:
            raise InputError(f"{self.path} has no .onnx file. {_EXPORT}")
        if len(found) > 1:
            names = ", ".join(path.relative_to(self.path).as_posix() for path in found)
            raise InputError(f"{self.path} has several models: {names}. Pass the path of one.")
        return found[0]

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if its configuration says."""
        places = [(_GENAI, "model", "context_length")]
        places += [(_CONFIG, "text_config", key) for key in _CONTEXT_KEYS]
        for place in (*places, *((_CONFIG, key) for key in _CONTEXT_KEYS)):
            if (length := self._setting(int, *place)) is not None:
                if length < 1:
                    raise self._wrong(*place)
                return length
        return None

    def token_ids(self, key: str) -> list[int]:
        """Those that any configuration lists under `key`, such as "eos_token_id"."""
        found: list[int] = []
        for place in (_GENAI, "model", key), ("generation_config.json", key), (_CONFIG, key):
            value = self._value(*place)
            ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
            if not all(type(token) is int for token in ids):
                raise self._wrong(*place)
            found += ids
        return found

    def tensor_name(self, side: str, usual: str) -> str:
        """What the model calls one of its "inputs" or "outputs"."""
        return self._genai(str, "decoder", side, usual) or usual

    def present_name(self, past: str) -> str | None:
        """The output that input `past` would be fed from, if its name is that of a cache."""
        for key in self._genai(dict, "decoder", "inputs") or ():
            pattern = re.escape(self.tensor_name("inputs", key)).replace("%d", r"(\d+)", 1)
            if key.startswith("past") and (match := re.fullmatch(pattern, past)):
                if present := self._genai(str, "decoder", "outputs", "present" + key[4:]):
                    return present.replace("%d", "".join(match.groups()))
        present, count = re.subn("^past(_key_values)?", "present", past)
        return present if count else None

    @property
    def chat_template(self) -> str | None:
        if (template := self.text("chat_template.jinja")) is not None:
            return template
        for name in (_TOKENIZER_CONFIG, "chat_template.json"):
            value = self._value(name, "chat_template")
            if isinstance(value, list):  # of templates with names, such as one for tools
                named = (x for x in value if isinstance(x, dict) and x.get("name") == "default")
                value = next(named, {}).get("template", value)
            if isinstance(value, str):
                return value
            if value is not None:
                raise self._wrong(name, "chat_template")
        return None

    @property
    def special_tokens(self) -> dict[str, str]:
        """The texts that a template knows as `bos_token`, `eos_token` and so on."""
        found = {}
        for name in ("special_tokens_map.json", _TOKENIZER_CONFIG):
            for key, token in (self._setting(dict, name) or {}).items():
                text = token.get("content") if isinstance(token, dict) else token
                if key.endswith("_token") and isinstance(text, str):
                    found[key] = text
        return found
