"""Generating each model's programs: for every instruction set of a platform, and for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from samebits.codegen.binding import Binding
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.micro.target import MicroTarget
from samebits.codegen.program import Program, build_program
from samebits.codegen.source import program_source
from samebits.errors import InputError
from samebits.ir import Graph
from samebits.ir.sizes import polynomial_of
from samebits.ir.state import FedBack
from samebits.progress import activity
from samebits.tools.compile.covering import Covering, Piece
from samebits.tools.compile.gpu import GpuProgram, check_gpu
from samebits.tools.compile.layout import InstanceLayout, lay_out, lay_out_ranged
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import Platform
from samebits.tools.compile.text import Files
from samebits.tools.compile.weights import LibraryWeights

_MAX_ARENA_32 = 2**31 - 1  # bytes, where pointers have 32 bits


@dataclass(frozen=True)
class Variant:
    """A model as one instruction set runs it: an `sb_variant`."""

    isa: Isa
    layout: InstanceLayout
    repacked: Sequence[int]  # the numbers of the blocks of weights to make before it runs
    symbol: str | None = None  # of its program, if the shapes are fixed
    pieces: Sequence[dict[str, list[int]]] = ()
    """For each covering: the symbol of each program, and the slots of its outputs' sizes."""


@dataclass(frozen=True)
class ModelPrograms:
    """All of its programs lay out the state as `first_program` does."""

    model: LibraryModel
    variants: Sequence[Variant]  # each is preferred to those before it
    first_program: Program
    gpu_programs: Sequence[GpuProgram]

    @property
    def arena_size(self) -> int:
        return max(variant.layout.size for variant in self.variants)

    @property
    def stored_state_size(self) -> int:
        """The bytes of the initial state to keep. A cache of zeros comes last, and needs none."""
        size, blocks = self.first_program.state.size, self.first_program.state_blocks
        for state, block in reversed(list(zip(self.model.graph.states, blocks))):
            if not isinstance(state, FedBack) or state.initial.any():
                break
            size = block.offset if block.size else size
        return size


@dataclass(frozen=True)
class _BuiltPiece:
    name: str
    covering: Covering
    piece: Piece
    programs: dict[Isa, Program]

    def bind(self, target: CpuTarget) -> tuple[Binding, list[int]]:
        """With the slots of each output's sizes, and then of the state's lengths after a run."""
        binding = Binding(self.programs[target.isa], self.piece.symbols, target.alignment)
        sizes = (size for y in self.piece.graph.outputs.values() for size in y.shape)
        slots = list(map(binding.table.slot, (*sizes, *self.covering.next_lengths(self.piece))))
        for condition in self.covering.conditions(self.piece):
            binding.table.guard(polynomial_of(condition))
        return binding, slots


class LibraryCompiler:
    """Collects the `files` of the programs for the CPU, and the `weights` that they share."""

    def __init__(self, platform: Platform, gpu: bool):
        self.platform, self.gpu, self.targets = platform, gpu, _targets(platform)
        self.alignment = self.targets[0].alignment
        self.weights = LibraryWeights(self.alignment, repacks=gpu or len(self.targets) > 1)
        self.files = Files()

    def compile(self, models: Sequence[LibraryModel]) -> list[ModelPrograms]:
        for model in models:
            self._check(model)
        found = [
            (self._for_ranges if model.coverings else self._for_fixed_shapes)(model, f"model{at}")
            for at, model in enumerate(models)
        ]
        for x in found if self.platform.is_32_bit else ():
            if x.arena_size > _MAX_ARENA_32:
                raise InputError(
                    f"the arena of {x.model.name} would take {x.arena_size:,} bytes, which "
                    f"{self.platform.name} cannot address. Give smaller sizes with --shape."
                )
        return found

    def _check(self, model: LibraryModel) -> None:
        if self.gpu:
            check_gpu(model, self.platform)
        if self.platform.is_microcontroller and model.coverings:
            advice = "Repeat --shape for each size."
            if model.staged:
                advice = f"The data decides a size in {model.name}, so export it up to that node."
            raise InputError(f"--target {self.platform.name} takes no ranges. {advice}")

    def _programs(self, name: str, graph: Graph, targets: list[CpuTarget]) -> dict[Isa, Program]:
        found = {}
        for target in reversed(targets):  # the newest then finds its own layouts stored
            with activity(f"building {name} for {target.isa.name}"):
                found[target.isa] = build_program(graph, target)
                self.weights.add(found[target.isa])
        return found

    def _write(
        self, name: str, target: CpuTarget, program: Program, binding: Binding | None = None
    ) -> str:
        """Returns the program's symbol."""
        folder = "src" if target.isa is self.platform.isas[0] else f"src/{target.isa.name}"
        symbol = f"sb_{name}_{target.isa.name}"
        self.files[f"{folder}/{name}.c"] = program_source(program, symbol, target.headers, binding)
        return symbol

    def _for_fixed_shapes(self, model: LibraryModel, name: str) -> ModelPrograms:
        programs, variants = self._programs(model.name, model.graph, self.targets), []
        for target in self.targets:
            program = programs[target.isa]
            layout = lay_out(model, program, self.alignment, self.platform.is_microcontroller)
            repacked, symbol = self.weights.needed_by([program]), self._write(name, target, program)
            variants.append(Variant(target.isa, layout, repacked, symbol))
        on_gpu = [GpuProgram(name, model.untraced)] if self.gpu else []
        return ModelPrograms(model, variants, programs[self.platform.isas[0]], on_gpu)

    def _for_ranges(self, model: LibraryModel, name: str) -> ModelPrograms:
        """Generating code may add guards to a piece, so none is bound until all is generated."""
        built, on_gpu = list[_BuiltPiece](), list[GpuProgram]()
        for covering in model.coverings:
            targets = _targets(self.platform, shares_weights=bool(covering.free))
            for piece in covering.pieces:
                programs = self._programs(model.name, piece.graph, targets)
                built.append(_BuiltPiece(f"{name}_{len(built)}", covering, piece, programs))
                if self.gpu:
                    on_gpu.append(GpuProgram(built[-1].name, piece.graph, piece.symbols))
                covering.settle()  # which may add pieces
        for program, x in zip(on_gpu, built):
            program.tuning_sizes = x.covering.large_sizes(x.piece)
        variants = [self._bound_variant(model, built, target) for target in self.targets]
        return ModelPrograms(model, variants, built[0].programs[self.platform.isas[0]], on_gpu)

    def _bound_variant(
        self, model: LibraryModel, built: Sequence[_BuiltPiece], target: CpuTarget
    ) -> Variant:
        bindings, slots = zip(*(x.bind(target) for x in built))
        graphs = [x.piece.graph for x in built]
        layout = lay_out_ranged(model, list(zip(graphs, bindings)), self.alignment)
        pieces = {covering: dict[str, list[int]]() for covering in model.coverings}
        for x, binding, own in zip(built, bindings, slots):
            pieces[x.covering][self._write(x.name, target, binding.program, binding)] = own
        repacked = self.weights.needed_by(binding.program for binding in bindings)
        return Variant(target.isa, layout, repacked, pieces=list(pieces.values()))


def _targets(platform: Platform, shares_weights: bool = False) -> list[CpuTarget]:
    if platform.isas[0].architecture == "thumb":
        return list(map(MicroTarget, platform.isas))
    return [CpuTarget(isa, shares_weights, len(platform.isas) > 1) for isa in platform.isas]
