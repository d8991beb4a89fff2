"""The pipeline from a file to a TOSA graph.

A cached program needs no reader, pass or layer, so those are imported only when they are used.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import importlib
import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from samebits import formats
from samebits.backends.executable import Recipe
from samebits.backends.toolchain.cache import cached_json
from samebits.backends.toolchain.digests import recalled_digest
from samebits.content import Content, Mapped, joined, sha256_of, stays_in_memory
from samebits.errors import BackendError, InputError, SamebitsError
from samebits.files import StrPath
from samebits.formats.interface import ModelInterface
from samebits.formats.model import Model, name_of
from samebits.formats.staging import staged
from samebits.ir import Array, Graph, Shape
from samebits.ir.floats import PORTABLE, contract_named, portable_floats
from samebits.ir.symbols import Symbols
from samebits.numerics.profiles import Profile, profile_named
from samebits.progress import activity
from samebits.snapshot import ModelFile, Snapshot, changed


@runtime_checkable
class Message(Protocol):
    """An `onnx.ModelProto`, without the cost of importing it."""

    def SerializeToString(self) -> bytes: ...


@runtime_checkable
class ExportedProgram(Protocol):
    """A `torch.export.ExportedProgram`, likewise."""

    def run_decompositions(self) -> Any: ...


@runtime_checkable
class JaxExported(Protocol):
    """A `jax.export.Exported`, likewise."""

    def mlir_module(self) -> str: ...

    def serialize(self) -> bytearray: ...


ModelSource = StrPath | Content | Message | ExportedProgram | JaxExported


def _content_of(model: ModelSource) -> Content:
    if isinstance(model, Mapped):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, ExportedProgram):
        saved = io.BytesIO()
        try:
            importlib.import_module("torch.export").save(model, saved)
        except Exception as error:  # PyTorch raises many kinds
            raise InputError(f"torch.export.save fails on this program: {error}") from error
        return saved.getvalue()
    if isinstance(model, JaxExported):
        try:
            return bytes(model.serialize())
        except (ValueError, NotImplementedError) as error:
            raise InputError(f"JAX cannot serialise this export: {error}") from error
    if not isinstance(model, Message):
        is_module = hasattr(model, "named_parameters")
        wanted = "torch.export.export(model.eval(), (example_input,))" if is_module else "its file"
        raise InputError(f"a model is a path or bytes, not {type(model).__name__}. Pass {wanted}.")
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise InputError(
            "the model is over protobuf's 2 GB. Save it with external data, and pass its path."
        ) from None


class Source:
    """A model, its profile and its float contract. With the input shapes, they decide the bits."""

    _entry: tuple[str | None, bool] | None = None  # the arguments of `for_signature`
    _operators: Mapping[str, Any] | None = None  # the custom ones, as they were when it was opened

    def __init__(self, model: ModelSource, numerics: str | None = None, floats: str | None = None):
        self.numerics, self.floats = numerics, contract_named(floats)
        self._open(model)
        self._read_interface()

    def _open(self, model: ModelSource) -> None:
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self._file = self.path and ModelFile(self.path, recalled_digest)
        self._content = self._file.claim() if self._file else _content_of(model)
        self.file_digest = self._file.digest if self._file else sha256_of(self._content or b"")
        self._absolute = self.path and self.path.absolute()  # the process may change its folder
        self._external: Snapshot | None = None

    def _read_interface(self) -> None:
        # Parsing, and importing the parser, take longer than the rest of a cached start.
        self._cached = self._cached_interface()
        self.interface: ModelInterface = self._cached or self.model
        self.profile: Profile = profile_named(self.numerics or self.interface.default_numerics)

    def __getstate__(self) -> Any:
        """A model that has a file is pickled as its path and its digest, and not its contents."""
        options = self.numerics, self.floats, self._entry, self._operators
        return self._absolute or self._content, self.file_digest, self.digest(), options

    def __setstate__(self, state: Any) -> None:
        model, file_digest, digest, options = state
        self.numerics, self.floats, self._entry, self._operators = options
        if isinstance(model, Path) and not model.is_file():
            raise InputError(
                f"the model was opened from {model}, and this process finds no such file. "
                "Put it there, with any external weights. A model opened from bytes is sent along."
            )
        self._open(model)
        if self.file_digest != file_digest:
            raise changed(model)
        self._read_interface()
        if self.digest() != digest:
            raise changed(f"the external data of {name_of(self.path)}")

    def __copy__(self) -> Source:
        """Unlike a pickle, this shares the open files."""
        source = object.__new__(type(self))
        vars(source).update(vars(self))
        return source

    def self_contained(self) -> Source:
        """A copy that is pickled as its contents, unless its weights lie in other files."""
        has_other_files, source = self.model.dependencies, copy.copy(self)
        if not has_other_files:
            source._file = source._absolute = source._cached = None
        return source

    def part(self, content: Content) -> Source:
        """A model that was cut from this one, and is read in the same way."""
        source = Source(content, self.profile.name, self.floats)
        source.model.operator_definitions = self._operators or {}
        source._operators = source.model.custom_operators
        return source

    @staticmethod
    def of(
        model: ModelSource | Source, numerics: str | None = None, floats: str | None = None
    ) -> Source:
        """`model` opened, unless it is open already."""
        return model if isinstance(model, Source) else Source(model, numerics, floats)

    @functools.cached_property
    def model(self) -> Model:
        if self._external:
            self._external.check()
        has_moved = self.path and self.path.absolute() != self._absolute
        if self._content is None and self._file:
            self._content = self._file.read()
        with activity("opening the model"):
            model = formats.parse(self._content or b"", self._absolute if has_moved else self.path)
        self._external = self._external or Snapshot(model.dependencies)
        model.external.follow(self._external)
        model = model.for_signature(*self._entry) if self._entry else model
        if self._operators is None:
            self._operators = model.custom_operators
        model.operator_definitions = self._operators
        model.is_portable = self.floats == PORTABLE
        return model

    def for_signature(self, key: str | None, shares_variables: bool = False) -> Source:
        """One signature of the file, or its first graph.

        Unless it `shares_variables`, those that it does not assign itself are constants.
        """
        if key is None and not shares_variables:
            return self
        source = copy.copy(self)
        source._entry = key, shares_variables
        vars(source).pop("model", None)
        source._read_interface()
        return source

    def with_signature_first(self, key: str | None) -> Source:
        """A file whose first graph is this signature, for what reads no other graph of a file."""
        if key is None or key not in self.model.other_signatures:
            self.model.for_signature(key, False)  # refuses an unknown key
            return self
        source = Source(self.model.with_signature_first(key), self.numerics, self.floats)
        source.path = self.path
        return source

    @property
    def content(self) -> Content:
        """The model as other runtimes take it: in binary form, even if the file is text."""
        return self.model.content

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that holds part of the model."""
        return (*filter(None, [self.path]), *self.model.dependencies)

    def check_interface(self) -> None:
        """Refuse inputs and outputs that no back end holds. A cached interface has been checked."""
        if self._cached is None:
            self.model.check_interface()

    def release(self) -> None:
        """Free the file and its parsed form. If it is needed after all, it is read again."""
        self.interface = ModelInterface.from_json(self.interface.to_json())
        vars(self).pop("model", None)
        if self._file:
            self._content = None
        elif isinstance(self._content, bytes) and not stays_in_memory(len(self._content)):
            with suppress(BackendError):  # there is no room for it in a temporary file
                self._content = joined([self._content])

    def _cached_interface(self) -> ModelInterface | None:
        """None without a file, or if the interface is refused or depends on more than the file."""

        def read() -> object:
            model = self.model
            try:
                model.check_interface()
            except SamebitsError:
                return None
            is_complete = not (model.external.was_read or model.extensible)
            return [model.to_json(), model.external_names] if is_complete else None

        if self._absolute is None:
            return None
        if (
            facts := cached_json(f"interface {self.file_digest.hex()} {self._entry}", read)
        ) is None:
            return None
        interface, external_names = facts
        paths = [Path(os.path.realpath(self._absolute.parent / name)) for name in external_names]
        if not all(map(os.path.isfile, paths)):  # the reader says what is wrong
            return None
        self._external = self._external or Snapshot(paths)
        return ModelInterface.from_json(interface)

    def digest(self) -> bytes:
        """Identifies the model's files. From now on, no other contents will be read from them."""
        assert self._external
        entry = repr(self._entry).encode() if self._entry else b""
        return self.file_digest + self._external.digest(recalled_digest) + entry

    def recipe(
        self,
        shapes: Mapping[str, Shape],
        constants: Mapping[str, Array],
        symbols: Symbols | None = None,
        in_stages: bool = False,
        state: Callable[[Graph], Graph] | None = None,
    ) -> Recipe:
        """A size in `shapes`, or in a constant that holds objects, may be one of `symbols`.

        With `in_stages`, the graph may have padded outputs, and then their counts. `state`
        turns some inputs and outputs of the model graph into state, and its `repr` identifies it.
        """
        digest = hashlib.sha256(self.digest() + f"{self.profile.name} {self.floats}".encode())
        model_key, ranges = digest.hexdigest(), symbols and list(map(symbols.text, symbols.guards))
        digest.update(repr((sorted(shapes.items()), ranges, in_stages, state)).encode())
        for name, x in sorted(constants.items()):
            content = repr(x.tolist()).encode() if x.dtype == object else x.tobytes()
            digest.update(repr((name, x.dtype, x.shape)).encode() + content)
        if self._cached is None:
            digest.update(self.model.fingerprint(shapes, constants).encode())

        def lower() -> Graph:
            with staged(in_stages and self.model.can_be_staged):
                graph = self.model.read(shapes, constants)
            graph = self.to_tosa(graph, state)
            if symbols and self._cached and isinstance(self._content, Mapped):
                vars(self).pop("model", None)  # it may hold weights, and may never be needed again
            return graph

        return Recipe(digest.hexdigest(), lower, symbols, model_key)

    @property
    def takes_symbols(self) -> bool:
        """A plugin's code is promised integers, and its fingerprint is taken for fixed sizes."""
        return self._cached is not None or not self.model.custom_operators

    def legalized(self, graph: Graph) -> Graph:
        """One of this model's graphs, with its layers in the forms that TFLite's kernels take."""
        from samebits.passes.legalize import legalize, legalize_again

        if self.model.is_legalized:
            return graph
        with graph.contract():
            return legalize_again(graph) if self.model.is_from_tflite else legalize(graph)

    def to_tosa(self, graph: Graph, state: Callable[[Graph], Graph] | None = None) -> Graph:
        """The TOSA graph that one of this model's graphs means under its profile."""
        with portable_floats(self.floats == PORTABLE):
            graph = self.legalized(graph) if self.profile.legalize else graph
            return to_tosa(state(graph) if state else graph, self.profile)


@activity("lowering to TOSA")
def to_tosa(graph: Graph, profile: Profile) -> Graph:
    """The TOSA graph that a model graph means under `profile`, without legalising it first."""
    from samebits.layers import lower
    from samebits.passes.attention import hide_masked_keys
    from samebits.passes.checks import without_needless_checks

    with graph.contract():
        return hide_masked_keys(without_needless_checks(lower(graph, profile)))
