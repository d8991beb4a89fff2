"""The pipeline from a file to a TOSA graph."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from samebits import formats, layers
from samebits.backends.executable import Recipe
from samebits.errors import InputError
from samebits.files import StrPath, read_file
from samebits.formats.model import Model
from samebits.ir import Array, Graph, Shape
from samebits.numerics.profiles import Profile, profile_named
from samebits.passes.legalize import legalize


@runtime_checkable
class Message(Protocol):
    """An `onnx.ModelProto`, without the cost of importing it."""

    def SerializeToString(self) -> bytes: ...


ModelSource = StrPath | bytes | Message


class Source:
    """A model with its numerics profile: everything but the shapes that decides the bits."""

    def __init__(self, model: ModelSource, numerics: str | None = None):
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        if self.path:
            content = read_file(self.path)
        elif isinstance(model, Message):
            content = model.SerializeToString()
        elif isinstance(model, bytes | bytearray | memoryview):
            content = bytes(model)
        else:
            raise InputError(f"a model is a path or bytes, not {type(model).__name__}")
        self.model: Model = formats.parse(content, self.path)
        self.content = self.model.binary or content  # as other runtimes need a text model
        self.profile: Profile = profile_named(numerics or self.model.default_numerics)
        self._digest = hashlib.sha256(content)

    def recipe(self, shapes: Mapping[str, Shape], constants: Mapping[str, Array]) -> Recipe:
        digest = self._digest.copy()
        for path in self.model.dependencies:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        frozen = sorted((name, x.shape, x.tobytes()) for name, x in constants.items())
        digest.update(repr((self.profile.name, sorted(shapes.items()), frozen)).encode())
        digest.update(self.model.fingerprint(shapes, constants).encode())
        return Recipe(digest.hexdigest(), lambda: self.to_tosa(self.model.read(shapes, constants)))

    def legalized(self, graph: Graph) -> Graph:
        """One of this model's graphs as a TFLite file holds it. A TFLite model's already is."""
        return graph if self.model.format == "tflite" else legalize(graph)

    def to_tosa(self, graph: Graph) -> Graph:
        """The TOSA graph that one of this model's graphs means under its profile."""
        return to_tosa(self.legalized(graph) if self.profile.legalize else graph, self.profile)


def to_tosa(graph: Graph, profile: Profile) -> Graph:
    """The TOSA graph that a model graph means under `profile`, taking each layer as it is."""
    return layers.lower(graph, profile)
