"""Every file of a library that is not a binary."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from samebits import runtime
from samebits.__about__ import __version__
from samebits.backends.toolchain.zig import EXACT_FLAGS
from samebits.codegen.cpu.isa import feature_detection
from samebits.errors import UnsupportedError
from samebits.tools.compile.gpu import gpu_files
from samebits.tools.compile.layout import INSTANCE_SIZE, STRUCT_SIZES
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.platforms import Platform
from samebits.tools.compile.programs import LibraryCompiler
from samebits.tools.compile.text import Files, embedded, identifier, numbered, render

_CORE = ("api.c", "execute.c", "features.c", "resize.c", "self_test.c", "sha256.c", "trace.c")
_INTERPRETER = (
    *("report.c", "runner.c", "tflite.c", "tflite_options.c", "tflite_signature.c"),
    *("tflite_subgraph.c", "tflite_tensor.c"),
)
_PLUGINS = ("plugin.c", "litert.c", "ort_files.c", "ort_node.c", "ort_provider.c")
_TFLITE_HEADERS = (
    *("c/c_api.h", "c/c_api_types.h", "c/common.h", "delegates/gpu/delegate.h"),
    *("delegates/nnapi/nnapi_delegate_c_api.h", "delegates/xnnpack/xnnpack_delegate.h"),
)
_EXAMPLES = {"cortex-m": ("firmware.c", "mps2.c", "mps2.ld"), "wasm": ("main.mjs",)}
_MAX_WEIGHTS = 2_000_000_000  # bytes; code finds its data by a signed 32-bit distance


@dataclass(frozen=True)
class Sources:
    files: Files
    arena_sizes: list[int]  # for each model
    weights_size: int


def library_sources(
    models: Sequence[LibraryModel], platform: Platform, name: str, gpu: bool = False
) -> Sources:
    compiler = LibraryCompiler(platform, gpu)
    compiled, weights, alignment = compiler.compile(models), compiler.weights, compiler.alignment
    has_ranges, has_stages = any(x.coverings for x in models), any(x.staged for x in models)
    headers = [header for target in compiler.targets for header in target.headers]
    optional = {"binding.c": has_ranges, "stages.c": has_stages, "repack.c": weights.repacks}
    files = _fixed_files(platform, [*headers, *filter(optional.get, optional)]) | compiler.files
    if gpu:
        files |= gpu_files([x.gpu_programs for x in compiled], platform, weights)
    if (size := weights.stored.size + weights.repacked_size) > _MAX_WEIGHTS:
        raise UnsupportedError(
            f"the weights would take {size:,} bytes in all their layouts, and linkers reach only "
            f"{_MAX_WEIGHTS:,}. Compile fewer models, or fewer instruction sets with --isa."
        )
    files |= embedded("sb_weights", weights.stored.pieces(), alignment)
    if weights.repacks:
        files["src/repacked.c"] = render("repacked.c", weights=weights, alignment=alignment)
    for index, x in enumerate(compiled):
        if (state := x.first_program.state).size:
            files |= embedded(f"sb_state{index}", state.pieces(x.stored_state_size), alignment)

    values = {
        "name": name,
        "version": __version__,
        "platform": platform,
        "gpu": gpu,
        "repacks": weights.repacks,
        "has_ranges": has_ranges,
        "has_stages": has_stages,
        "struct_sizes": STRUCT_SIZES,
        "alignment": alignment,
        "instance_size": INSTANCE_SIZE,
        "exact_flags": EXACT_FLAGS,
        "compiled": compiled,
        "file_keys": [model.file_key for model in models],
        "macros": numbered(identifier(model.name).upper() for model in models),
        "isa_flags": {isa.name: isa.gcc_flags for isa in platform.isas[1:]},
        "feature_detection": feature_detection(platform.isas),
    }
    for path in ("src/models.c", "src/config.h", "include/samebits_models.h", "CMakeLists.txt"):
        files[path] = render(path.rpartition("/")[2], **values)
    files[f"lib/cmake/{name}/{name}Config.cmake"] = render("Config.cmake", **values)
    return Sources(files, [x.arena_size for x in compiled], weights.stored.size)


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
    if platform.has_libc:
        files |= _tflite_header_aliases()
    if platform.system == "wasm":
        files["lib/samebits.mjs"] = runtime.text_of("samebits.mjs")
    return files


def _tflite_header_aliases() -> Files:
    """The other paths at which apps include TensorFlow Lite's headers, and LiteRT's."""
    prefix = "include/tensorflow/lite/"
    real = {name: prefix + name for name in _TFLITE_HEADERS}
    real["c/c_api_experimental.h"] = real["c/c_api.h"]
    real |= {f"core/{name}": path for name, path in real.items() if name.startswith("c/")}
    return {
        alias: f'#include "{posixpath.relpath(path, posixpath.dirname(alias))}"\n'
        for name, path in real.items()
        for alias in (prefix + name, f"include/tflite/{name}")
        if alias != path
    }
