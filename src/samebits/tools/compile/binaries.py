"""Compiling a library's sources, and linking them as its platform wants."""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from samebits.backends.toolchain.zig import (
    EXACT_FLAGS,
    lasting_cache,
    system_libraries,
    usable_cores,
    zig,
)
from samebits.progress import activity, tracked
from samebits.tools.compile import android
from samebits.tools.compile.platforms import Platform

_SELF_CONTAINED = ("-Wl,-Bsymbolic", "-Wl,-z,defs")
_RAM_START = 0x20000000
_STACK_MARGIN = 128  # bytes, for the compiler's own routines such as memcpy


@dataclass(frozen=True)
class Footprint:
    """The bytes of a whole firmware image. `ram` includes `stack`."""

    flash: int
    ram: int
    stack: int


class Toolchain:
    """Builds for one platform, from the library in `root`. Intermediate files go to `work`."""

    def __init__(self, platform: Platform, root: Path, work: Path):
        self.platform, self.root, self.work = platform, root, work
        self.flags = [*platform.flags, *EXACT_FLAGS, "-g0", "-fvisibility=hidden"]
        self.flags += ["-ffunction-sections", "-fdata-sections"]
        self.flags += ["-fPIC"] if platform.has_threads else ["-ffreestanding", "-fno-PIC"]
        if platform.is_microcontroller:
            self.flags += ["-fomit-frame-pointer", "-fno-unwind-tables"]
        if platform.system == "android":
            self.flags += android.FLAGS

    def compile(self, sources: Sequence[Path]) -> list[Path]:
        """A source in a folder named after an instruction set gets that one's flags."""
        further = {isa.name: self.platform.flags_of(isa) for isa in self.platform.isas[1:]}
        common = ["cc", *self.flags, f"-I{self.root / 'src'}", f"-I{self.root / 'include'}"]
        common += ["-DSAMEBITS_BUILDING", *(f"-DSB_WITH_{name.upper()}" for name in further)]
        common += ["-DSB_INCBIN"] * (self.platform.system != "wasm")

        def compile_one(source: Path) -> Path:
            target = self.work / f"{source.parent.name}_{source.stem}.o"
            flags = [*further.get(source.parent.name, ()), f"-I{source.parent}"]
            if self.platform.is_microcontroller:
                flags += ["-Xclang", "-stack-usage-file", "-Xclang", f"{target}.su"]
            zig([*common, *flags, "-c", source, "-o", target], self.work)
            return target

        with ThreadPoolExecutor(usable_cores()) as pool:
            started = [pool.submit(compile_one, source) for source in sources]
            try:
                for ended in tracked("compiling code", as_completed(started), len(started)):
                    ended.result()
            finally:  # after an error or Ctrl-C, no further compiler starts
                pool.shutdown(cancel_futures=True)
        return [future.result() for future in started]

    @activity("linking")
    def link(self, inputs: Sequence[str | Path], output: Path) -> None:
        arguments = ["cc", *self.flags, "-s", "-Wl,--gc-sections", *inputs, "-o", str(output)]
        arguments += ["-nostdlib"] if self.platform.system == "android" else []
        zig(arguments, self.work, lasting_cache())

    def link_shared(self, objects: Sequence[Path], output: Path) -> None:
        self.link(["-shared", *objects, *self._shared_options(output)], output)

    def _shared_options(self, output: Path) -> list[str | Path]:
        triple, elf = self.platform.triple, [f"-Wl,-soname,{output.name}", *_SELF_CONTAINED]
        match self.platform.system:
            case "macos":
                name = f"-Wl,-install_name,@rpath/{output.name}"
                return [name, *system_libraries(triple, self.work)]
            case "windows":
                imports = "-Xlinker", "--out-implib", "-Xlinker", output.with_suffix(".lib")
                return [*imports, *system_libraries(triple, self.work)]
            case "android":
                pages = f"-Wl,-z,max-page-size={android.PAGE_SIZE}"
                return [*elf, pages, *self._android_stubs()]
        return [*elf]

    def _android_stubs(self) -> list[Path]:
        paths = [self.work / f"lib{library}.so" for library in android.IMPORTS]
        for library, path in zip(android.IMPORTS, paths):
            path.with_suffix(".c").write_text(android.stub_source(library))
            flags = ["-shared", "-fno-builtin", "-fvisibility=default", f"-Wl,-soname,{path.name}"]
            self.link([*flags, path.with_suffix(".c")], path)
        return paths

    def link_firmware(self, sources: Sequence[Path], archive: Path, output: Path) -> Footprint:
        """An image for an MPS2 or MPS3 board, with as much stack as the objects so far can need."""
        objects, stack = self.compile(sources), self._stack_bound()
        script = self.work / "board.ld"
        script.write_text(f"STACK_SIZE = {stack};\n{(self.root / 'examples/mps2.ld').read_text()}")
        self.link([*objects, archive, f"-Wl,-T,{script}", "-Wl,-e,reset"], output)
        return Footprint(*_loaded_sizes(output.read_bytes()), stack)

    def _stack_bound(self) -> int:
        """Nothing recurses and one kernel runs at a time, so each other frame counts once."""
        kernels, others = [0], [0]
        for report in self.work.glob("*.su"):
            for line in report.read_bytes().splitlines():
                function, size, _ = line.rsplit(b"\t", 2)
                is_kernel = b"_kernel" in function.rpartition(b":")[2]
                (kernels if is_kernel else others).append(int(size))
        return (max(kernels) + sum(others) + _STACK_MARGIN + 7) // 8 * 8


def _loaded_sizes(elf: bytes) -> tuple[int, int]:
    """Flash and RAM, from the program headers of a 32-bit ELF file."""
    start, entry_size, count = struct.unpack_from("<I10xHH", elf, 28)
    headers = (struct.unpack_from("<I4xI4xII", elf, start + at * entry_size) for at in range(count))
    loaded = [header[1:] for header in headers if header[0] == 1]
    flash = sum(stored for _, stored, _ in loaded)
    return flash, sum(size for address, _, size in loaded if address >= _RAM_START)


def build_binaries(root: Path, platform: Platform, name: str) -> Footprint | None:
    """Fill `lib/` from `src/`. A microcontroller also gets its example, which is measured."""
    if platform.system == "any":
        return None
    with tempfile.TemporaryDirectory(prefix="samebits-") as work:
        tools, archive = Toolchain(platform, root, Path(work)), root / f"lib/lib{name}.a"
        objects = tools.compile(sorted((root / "src").rglob("*.c")))
        kind = "darwin" if platform.system == "macos" else "gnu"
        zig(["ar", "rcsD", f"--format={kind}", archive, *objects], tools.work)
        if platform.has_threads:
            tools.link_shared(objects, archive.with_name(platform.shared_library(name)))
        elif platform.system == "wasm":
            tools.link([*objects, "-Wl,--no-entry", "-rdynamic"], root / f"lib/{name}.wasm")
        elif platform.is_microcontroller:
            sources = sorted((root / "examples").glob("*.c"))
            return tools.link_firmware(sources, archive, root / "examples/firmware.elf")
    return None
