"""A StableHLO file as a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from samebits import tosa
from samebits.content import Content
from samebits.errors import UnsupportedError, require, support
from samebits.formats.model import Model, name_of
from samebits.formats.refusals import Refusals
from samebits.formats.stablehlo import parsing
from samebits.formats.stablehlo.module import NARROW
from samebits.formats.stablehlo.reading import NEXT_STEP, BlockReader, list_refusals
from samebits.formats.stablehlo.scans import hoist_projection
from samebits.formats.stablehlo.tensor import Tensor
from samebits.ir import Graph, Value
from samebits.ir.rewrite import rewrite
from samebits.passes import canonicalize


class StablehloModel(Model):
    format = "stablehlo"
    default_numerics = "stablehlo"
    may_have_state = False

    def __init__(self, content: Content, path: Path | None = None):
        super().__init__(content, path)
        self.module = module = parsing.parse(content[:], name_of(path))
        require(module.outputs, f"{self.name} has a function without results. Export it again.")
        self.inputs = [x.info for x in module.main.parameters]
        self.outputs = [y.info for y in module.outputs]
        self.source_lines = module.lines

    def operator_names(self) -> Iterable[str]:
        return (op.title for op in self.module.main.walk() if op.kind != "constant")

    def check_interface(self) -> None:
        refusals = Refusals(self.source_lines)
        for x in (*self.module.main.parameters, *self.module.outputs):
            try:
                support(x.dtype and x.element not in NARROW, f"values of type {x.element}")
            except UnsupportedError as error:
                refusals.add(str(error), x.name)
        if refusals.locations:
            list_refusals(self.module.main.operations, refusals)
            refusals.check(NEXT_STEP)

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        main, arguments = self.module.main, [Tensor.of(inputs[x.name]) for x in self.inputs]
        results = BlockReader(self.source_lines).run(main, arguments)
        graph = Graph(
            {name: x for name, x in inputs.items() if not x.is_constant},
            {info.name: y.value for info, y in zip(self.outputs, results)},
        )
        graph = canonicalize(graph, fuse_qdq=True)
        has_loops = any(op.kind == "while" for op in main.walk())
        return rewrite(graph, {tosa.WhileLoop: [hoist_projection]}) if has_loops else graph
