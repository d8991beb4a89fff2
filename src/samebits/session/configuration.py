"""What is settled when a session opens: the model, the options, and the inputs that remain."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from samebits.backends import backend_named
from samebits.backends.toolchain.zig import usable_cores
from samebits.errors import InputError, SamebitsWarning
from samebits.formats.interface import ModelInterface
from samebits.inputs.checking import checked_constants, checked_inputs, unfrozen_inputs
from samebits.ir import Array, TensorInfo
from samebits.loader import Source

MAX_THREADS = 256
_DEFAULT_THREADS = 8  # at most; small networks gain nothing from more


@dataclass(frozen=True)
class SessionOptions:
    """As `Session` takes them."""

    backend: str
    threads: int | None
    seed: int
    fallback: bool

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int | np.integer) or not 0 <= self.seed < 2**64:
            raise InputError(f"the seed is {self.seed!r}. Pass a whole number from 0 to 2**64 - 1.")
        if self.threads is not None and self.threads not in range(1, MAX_THREADS + 1):
            raise InputError(f"threads is {self.threads!r}. Pass a number from 1 to {MAX_THREADS}.")
        backend_named(self.backend)

    @property
    def thread_count(self) -> int:
        return thread_count(self.threads)


def thread_count(threads: int | None) -> int:
    return int(threads) if threads else min(usable_cores(), _DEFAULT_THREADS)


@dataclass(frozen=True)
class ConfiguredModel:
    """A session's model, or a part that was cut from it.

    Attributes:
        inputs: those that are not `constants`, with any that the session holds as state.
        is_stage: whether it is one of a model's stages, and so will be cut again if need be.
        warned: the notices that the user has seen. A model shares them with its parts.
    """

    source: Source
    options: SessionOptions
    inputs: tuple[TensorInfo, ...]
    constants: Mapping[str, Array]
    is_stage: bool = False
    warned: set[str] = field(default_factory=set)

    @property
    def interface(self) -> ModelInterface:
        return self.source.interface

    def checked(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        return checked_inputs(self.interface, self.inputs, inputs)

    def part(
        self, source: Source, constants: Mapping[str, Array], is_stage: bool = False
    ) -> ConfiguredModel:
        """A part never falls back by itself. Whoever cut it out decides what to do instead."""
        frozen = checked_constants(source.interface, constants)
        inputs = unfrozen_inputs(source.interface, {}, frozen)
        options = replace(self.options, fallback=False)
        return ConfiguredModel(source, options, inputs, frozen, is_stage, self.warned)

    def warn_once(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self.warned:
                self.warned.add(notice)
                warnings.warn(notice, SamebitsWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` at which a warning names the line that called the session."""
    frame, level = sys._getframe(1), 1
    ours = "samebits.session", "contextlib"
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    return level
