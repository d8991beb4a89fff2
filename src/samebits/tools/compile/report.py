"""What `compile` wrote."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.ir import TensorInfo
from samebits.tools.compile.binaries import Footprint
from samebits.tools.compile.models import LibraryModel
from samebits.tools.reports import Block, Report, counted, json_object, size


@dataclass(frozen=True)
class SizeRange:
    """A size from `low` to `high`, and the axes that have it, as an input's name and a position."""

    low: int
    high: int
    axes: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class CompiledModel:
    """One model of a library.

    Attributes:
        inputs, outputs: with their sizes at the top of any `ranges`.
        types: for each of the inputs and then of the outputs, its type in words, with its ranges.
        arena: the bytes of working memory that an instance needs.
        programs: how many it takes to cover the ranges.
        refused: an example, if the model refuses some combinations of sizes in the ranges.
    """

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    types: tuple[str, ...]
    arena: int
    self_test_hash: str
    ranges: tuple[SizeRange, ...] | None
    programs: int
    refused: str | None

    @staticmethod
    def of(model: LibraryModel, arena: int) -> CompiledModel:
        ranges, programs, refused = None, 1, None
        if ranged := model.ranged:
            ranges = tuple(SizeRange(x.values[0], x.values[-1], x.axes) for x in ranged.free)
            programs = len(ranged.pieces)
            refused = ranged.options(ranged.misfits.largest) if len(ranged.misfits) else None
        types = tuple(map(model.describe, (*model.inputs, *model.outputs)))
        digest = model.self_test.digest.hex()
        return CompiledModel(
            model.name, model.inputs, model.outputs, types, arena, digest, ranges, programs, refused
        )

    def to_json(self) -> dict[str, Any]:
        keys = ["name", "inputs", "outputs", "arena", "self_test_hash"]
        keys += [] if self.ranges is None else ["ranges", "programs"]
        return json_object({key: getattr(self, key) for key in keys})

    def lines(self) -> Iterator[Block]:
        yield f"{self.name}: arena {size(self.arena)}", "heading"
        types = iter(self.types)
        for side, tensors in (("input", self.inputs), ("output", self.outputs)):
            for index, info in enumerate(tensors):
                yield f"  {side} {index}: {info.name}, {next(types)}"
        inputs = {x.name for x in self.inputs}
        for free in self.ranges or ():
            axes = [f"{name} axis {axis}" for name, axis in free.axes if name in inputs]
            if len(axes) > 1:
                yield f"  one size: {', '.join(axes)}"
            elif not axes:
                tensors_held = counted(len(free.axes), "tensor")
                yield f"  state: {tensors_held} of up to {free.high} positions"
        if self.refused:
            yield f"  the model refuses some combinations, such as {self.refused}"


@dataclass(frozen=True)
class CompilationReport(Report):
    """The result of `samebits.compile`.

    Attributes:
        weights: their bytes, for all the models together.
        files: the size of each file that was written, by its path from the folder `path`.
        footprint: that of the example firmware, for a microcontroller.
        plugin_for: the runtimes that can load the shared library, to run these models with it.
    """

    name: str
    path: Path
    target: str
    isas: tuple[str, ...]
    floats: str
    models: tuple[CompiledModel, ...]
    weights: int
    files: Mapping[str, int]
    footprint: Footprint | None
    plugin_for: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        library = {key: getattr(self, key) for key in ("name", "target", "isas", "floats")}
        models = [model.to_json() for model in self.models]
        contents = {"models": models, "weights": self.weights, "files": self.files}
        return json_object(library, contents, self.footprint)

    def lines(self) -> Iterator[Block]:
        for model in self.models:
            yield from model.lines()
        isas, folder = ", ".join(self.isas), self.path
        yield f"\n{self.target} ({isas}), weights {size(self.weights)}"
        for path, count in self.files.items():
            if path.endswith((".so", ".dylib", ".dll", ".a", ".wasm")):
                yield f"  {folder / path}: {size(count)}"
        yield f"  headers, sources, CMake files and an example are in {folder}"
        if self.plugin_for:
            yield f"  the shared library also plugs into {' and '.join(self.plugin_for)}"
        if "AndroidManifest.xml" in self.files:
            yield f"  to reach the GPU, an app needs the lines in {folder}/AndroidManifest.xml"
        if footprint := self.footprint:
            flash, ram, stack = map(size, (footprint.flash, footprint.ram, footprint.stack))
            yield (
                f"flash {flash}, RAM {ram} with {stack} of stack, for all of the example firmware"
            )
