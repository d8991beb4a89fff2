"""Every file of a library that is not a binary."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits import runtime
from samebits.__about__ import __version__
from samebits.backends.toolchain.zig import EXACT_FLAGS
from samebits.codegen.binding import Binding
from samebits.codegen.cpu.isa import Isa, feature_detection
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.micro.target import MicroTarget
from samebits.codegen.program import Program, build_program
from samebits.codegen.source import program_source
from samebits.errors import InputError, UnsupportedError
from samebits.ir.sizes import polynomial_of
from samebits.ir.state import FedBack
from samebits.progress import activity
from samebits.tools.compile.gpu import check_gpu, gpu_files
from samebits.tools.compile.layout import (
    INSTANCE_SIZE,
    STRUCT_SIZES,
    InstanceLayout,
    lay_out,
    lay_out_ranged,
)
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import Platform
from samebits.tools.compile.ranges import Piece
from samebits.tools.compile.text import Files, embedded, identifier, numbered, render
from samebits.tools.compile.weights import LibraryWeights

_Built = tuple[int, Piece, Program]  # with the number of its covering

_CORE = ("api.c", "execute.c", "features.c", "resize.c", "self_test.c", "sha256.c", "trace.c")
_INTERPRETER = (
    *("runner.c", "tflite.c", "tflite_options.c", "tflite_signature.c"),
    *("tflite_subgraph.c", "tflite_tensor.c"),
)
_PLUGINS = ("plugin.c", "litert.c", "ort_files.c", "ort_node.c", "ort_provider.c")
_TFLITE_HEADERS = (
    *("c/c_api.h", "c/c_api_types.h", "c/common.h", "delegates/gpu/delegate.h"),
    *("delegates/nnapi/nnapi_delegate_c_api.h", "delegates/xnnpack/xnnpack_delegate.h"),
)
_EXAMPLES = {"cortex-m": ("firmware.c", "mps2.c", "mps2.ld"), "wasm": ("main.mjs",)}
_MAX_ARENA_32 = 2**31 - 1  # bytes, where pointers have 32 bits
_MAX_WEIGHTS = 2_000_000_000  # bytes; code finds its data by a signed 32-bit distance


@dataclass(frozen=True)
class Variant:
    """A model as one instruction set runs it."""

    symbol: str
    isa: Isa
    program: Program
    layout: InstanceLayout
    repacked: Sequence[int]  # the numbers of the blocks of weights to make before it runs
    pieces: Sequence[dict[str, list[int]]] = ()
    """For each covering: the symbol of each program, and the slots of its outputs' sizes."""


@dataclass(frozen=True)
class Sources:
    files: Files
    arena_sizes: list[int]  # for each model
    weights_size: int


def _targets(platform: Platform, shares_weights: bool = False) -> list[CpuTarget]:
    return [CpuTarget(isa, shares_weights, len(platform.isas) > 1) for isa in platform.isas]


def library_sources(
    models: Sequence[LibraryModel], platform: Platform, name: str, gpu: bool = False
) -> Sources:
    if gpu:
        check_gpu(models, platform)
    is_micro = platform.isas[0].architecture == "thumb"
    targets = list[CpuTarget](map(MicroTarget, platform.isas)) if is_micro else _targets(platform)
    alignment, overlay = targets[0].alignment, platform.system == "cortex-m"
    weights = LibraryWeights(alignment, repacks=gpu or len(targets) > 1)
    variants, stored_state = [], list[int]()
    has_ranges, has_stages = any(x.coverings for x in models), any(x.staged for x in models)
    headers = [header for target in targets for header in target.headers]
    optional = {"binding.c": has_ranges, "stages.c": has_stages, "repack.c": weights.repacks}
    files = _fixed_files(platform, [*headers, *filter(optional.get, optional)])
    for index, model in enumerate(models):
        if model.coverings:
            found = _ranged_variants(model, index, platform, weights, files)
        else:
            found = []
            for target in reversed(targets):  # the newest then finds its own layouts stored
                with activity(f"building {model.name} for {target.isa.name}"):
                    program = build_program(model.graph, target)
                weights.add(program)
                layout = lay_out(model, program, alignment, overlay)
                symbol, needed = f"sb_model{index}_{target.isa.name}", weights.needed_by([program])
                found.insert(0, Variant(symbol, target.isa, program, layout, needed))
                path = f"{_folder(platform, target.isa)}/model{index}.c"
                files[path] = program_source(program, symbol, target.headers)
        variants.append(found)
        stored_state.append(_stored_state(model, found[0].program))
        if (state := found[0].program.state).size:
            initial = state.pieces(stored_state[-1])
            files |= embedded(f"sb_state{index}", initial, alignment)
    files |= gpu_files(models, platform, weights) if gpu else {}
    if (size := weights.stored.size + weights.repacked_size) > _MAX_WEIGHTS:
        raise UnsupportedError(
            f"the weights would take {size:,} bytes in all their layouts, and linkers reach only "
            f"{_MAX_WEIGHTS:,}. Compile fewer models, or fewer instruction sets with --isa."
        )
    files |= embedded("sb_weights", weights.stored.pieces(), alignment)
    if weights.repacks:
        files["src/repacked.c"] = render("repacked.c", weights=weights, alignment=alignment)

    arena_sizes = [max(variant.layout.size for variant in found) for found in variants]
    values = {
        "name": name,
        "version": __version__,
        "platform": platform,
        "gpu": gpu,
        "repacks": weights.repacks,
        "overlay": overlay,
        "has_ranges": has_ranges,
        "has_stages": has_stages,
        "struct_sizes": STRUCT_SIZES,
        "alignment": alignment,
        "instance_size": INSTANCE_SIZE,
        "exact_flags": EXACT_FLAGS,
        "system_libraries": platform.libraries,
        "models": list(zip(models, variants, arena_sizes)),
        "files": [model.file_key for model in models],
        "stored_state": stored_state,
        "macros": numbered(identifier(model.name).upper() for model in models),
        "isa_flags": {isa.name: isa.gcc_flags for isa in platform.isas[1:]},
        "feature_detection": feature_detection(platform.isas),
    }
    for path in ("src/models.c", "src/config.h", "include/samebits_models.h", "CMakeLists.txt"):
        files[path] = render(path.rpartition("/")[2], **values)
    files[f"lib/cmake/{name}/{name}Config.cmake"] = render("Config.cmake", **values)
    return Sources(files, arena_sizes, weights.stored.size)


def _stored_state(model: LibraryModel, program: Program) -> int:
    """The bytes of the initial state to keep. A cache of zeros, which comes last, needs none."""
    size = program.state.size
    for state, block in reversed(list(zip(model.graph.states, program.state_blocks))):
        if not isinstance(state, FedBack) or state.initial.any():
            break
        size = block.offset if block.size else size
    return size


def _folder(platform: Platform, isa: Isa) -> str:
    return "src" if isa is platform.isas[0] else f"src/{isa.name}"


def _ranged_variants(
    model: LibraryModel, index: int, platform: Platform, weights: LibraryWeights, files: Files
) -> list[Variant]:
    """Also adds the programs' sources to `files`."""
    if platform.system == "cortex-m":
        advice = "Repeat --shape for each size."
        if model.staged:
            advice = f"The data decides a size in {model.name}, so export it up to that node."
        raise InputError(f"--target {platform.name} takes no ranges. {advice}")
    built = {isa: list[_Built]() for isa in platform.isas}
    for at, covering in enumerate(model.coverings):
        targets = _targets(platform, shares_weights=bool(covering.free))
        for piece in covering.pieces:
            for target in reversed(targets):
                with activity(f"building {model.name} for {target.isa.name}"):
                    weights.add(program := build_program(piece.graph, target))
                built[target.isa].append((at, piece, program))
            covering.settle()  # which may add pieces
    variants = []
    for isa, programs in built.items():
        target, bound = CpuTarget(isa), []
        slots = [dict[str, list[int]]() for _ in model.coverings]
        names = [f"model{index}_{number}" for number in range(len(programs))]
        for name, (at, piece, program) in zip(names, programs):
            binding = Binding(program, piece.symbols, target.alignment)
            sizes = (size for y in piece.graph.outputs.values() for size in y.shape)
            covering, table = model.coverings[at], binding.table
            lengths = covering.next_lengths(piece)
            slots[at][f"sb_{name}_{isa.name}"] = list(map(table.slot, (*sizes, *lengths)))
            for condition in covering.conditions(piece):
                table.guard(polynomial_of(condition))
            bound.append((piece.graph, binding))
        layout = lay_out_ranged(model, bound, target.alignment)
        if platform.system in ("wasm", "bare") and layout.size > _MAX_ARENA_32:
            raise InputError(f"the arena would take {layout.size:,} bytes. Give smaller ranges.")
        for name, (_, binding) in zip(names, bound):
            path, symbol = f"{_folder(platform, isa)}/{name}.c", f"sb_{name}_{isa.name}"
            files[path] = program_source(binding.program, symbol, target.headers, binding)
        repacked = weights.needed_by(program for *_, program in programs)
        variants.append(Variant("", isa, bound[0][1].program, layout, repacked, slots))
    return variants


def _fixed_files(platform: Platform, further: Sequence[str]) -> Files:
    sources, public = [*_CORE, *further], ["samebits.h"]
    if platform.has_threads:
        sources += ["threads.c", *_PLUGINS]
        public += ["samebits_plugins.h"]
    if platform.has_libc:
        sources += _INTERPRETER
        public += [f"tensorflow/lite/{header}" for header in _TFLITE_HEADERS]
    files: Files = {f"src/{name}": text for name, text in runtime.files(*sources).items()}
    copied = [f"include/{header}" for header in public]
    copied += [f"examples/{name}" for name in _EXAMPLES.get(platform.system, ["main.c"])]
    files |= {path: runtime.text_of(path) for path in copied}
    if platform.system == "wasm":
        files["lib/samebits.mjs"] = runtime.text_of("samebits.mjs")
    return files


def tflite_header_aliases(files: Mapping[str, object]) -> Files:
    """The other paths at which apps include TensorFlow Lite's headers, and LiteRT's."""
    prefix = "include/tensorflow/lite/"
    real = {path.removeprefix(prefix): path for path in files if path.startswith(prefix)}
    if real:
        real["c/c_api_experimental.h"] = real["c/c_api.h"]
    real |= {f"core/{name}": path for name, path in real.items() if name.startswith("c/")}
    return {
        alias: f'#include "{posixpath.relpath(path, alias.rpartition("/")[0])}"\n'
        for name, path in real.items()
        for alias in (prefix + name, f"include/tflite/{name}")
        if alias != path
    }
