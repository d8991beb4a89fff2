"""The platforms that `--target` names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from samebits.backends.toolchain.zig import architecture, operating_system, triple_of
from samebits.codegen.cpu.isa import DSP, GENERIC, HEXAGON, ISAS, MVE, SIMD128, Isa
from samebits.errors import InputError, UnsupportedError

System = Literal["linux", "android", "macos", "windows", "cortex-m", "wasm", "bare", "any"]

_X86 = (GENERIC, *(isa for isa in ISAS.values() if isa.architecture == "x86_64"))
_ARM64 = tuple(isa for isa in ISAS.values() if isa.architecture == "aarch64")

_SHARED_LIBRARIES = {
    "linux": "lib{}.so",
    "android": "lib{}.so",
    "macos": "lib{}.dylib",
    "windows": "{}.dll",
}


@dataclass(frozen=True)
class Platform:
    """Every processor of the platform has the first of `isas`. The rest are chosen at run time.

    `triple` and `cpu` are as zig spells them. The ABI adds the features in `extras` to any CPU.
    """

    name: str
    system: System
    triple: str
    isas: tuple[Isa, ...] = (GENERIC,)
    cpu: str = "baseline"
    extras: str = ""
    options: tuple[str, ...] = ()  # further ones for the compiler

    def up_to(self, isa: str | None) -> Platform:
        """Without the instruction sets after `isa`."""
        names = [found.name for found in self.isas]
        if isa is not None and isa not in names:
            raise InputError(f"{self.name} has no --isa {isa!r}. Use one of {', '.join(names)}.")
        return replace(self, isas=self.isas[: names.index(isa) + 1]) if isa else self

    def with_flushing_vectors(self) -> Platform:
        """For portable floats, which may use MVE's float instructions."""
        if self.isas != (MVE,):
            return self
        options = "-DSB_WRITTEN_VECTORS_ONLY", "-fno-vectorize", _NO_SLP
        return replace(self, extras="+mve_fp", options=options)

    @property
    def flags(self) -> list[str]:
        return ["-target", self.triple, f"-mcpu={self.cpu}{self.extras}", *self.options]

    def flags_of(self, isa: Isa) -> list[str]:
        return [flag + self.extras * flag.startswith("-mcpu=") for flag in isa.flags]

    @property
    def has_threads(self) -> bool:
        """Such a platform also has shared libraries."""
        return self.system in _SHARED_LIBRARIES

    def shared_library(self, name: str) -> str:
        return _SHARED_LIBRARIES[self.system].format(name)

    @property
    def libraries(self) -> tuple[str, ...]:
        """What a program that uses the static library must link, besides the C library."""
        linux, android = ("m", "dl", "pthread"), ("m", "dl", "log")
        return {"linux": linux, "android": android}.get(self.system, ())

    @property
    def is_microcontroller(self) -> bool:
        """Memory is so scarce there that inputs and outputs share it with other tensors."""
        return self.system == "cortex-m"

    @property
    def is_32_bit(self) -> bool:
        return self.system in ("cortex-m", "wasm", "bare")

    @property
    def has_libc(self) -> bool:
        return self.has_threads or self.system == "any"


_THUMB = "thumb-freestanding-eabihf"
_M55 = "cortex_m55+mve+fp_armv8d16"
_NO_SLP = "-fno-slp-vectorize"  # for MVE, LLVM 22 crashes on what it makes of a reduction of bools
PLATFORMS = {
    found.name: found
    for found in (
        Platform("linux-x86_64", "linux", "x86_64-linux-gnu.2.17", _X86),
        Platform("linux-arm64", "linux", "aarch64-linux-gnu.2.17", _ARM64),
        Platform("android-arm64", "android", "aarch64-linux-musl", _ARM64, extras="+reserve_x18"),
        Platform("android-x86_64", "android", "x86_64-linux-musl", _X86),
        Platform("macos-arm64", "macos", triple_of("macos", "aarch64"), _ARM64),
        Platform("macos-x86_64", "macos", triple_of("macos", "x86_64"), _X86),
        Platform("windows-x86_64", "windows", triple_of("windows", "x86_64"), _X86),
        # The runtime cannot detect Arm's optional instruction sets on Windows.
        Platform("windows-arm64", "windows", triple_of("windows", "aarch64"), _ARM64[:1]),
        Platform("cortex-m4", "cortex-m", _THUMB, (DSP,), "cortex_m4+vfp4d16sp"),
        # MVE's float instructions flush denormals, so default floats get only the integer ones.
        Platform("cortex-m55", "cortex-m", _THUMB, (MVE,), _M55, options=(_NO_SLP,)),
        Platform("hexagon", "bare", "hexagon-freestanding", (HEXAGON,), "hexagonv67"),
        Platform("riscv64", "linux", "riscv64-linux-gnu.2.27"),
        Platform("wasm", "wasm", "wasm32-freestanding", (SIMD128,), "generic+simd128"),
        Platform("c", "any", ""),
    )
}


def _host() -> Platform:
    system, machine = operating_system(), architecture()
    for found in PLATFORMS.values():
        if found.system == system and found.triple.startswith(f"{machine}-"):
            return found
    raise UnsupportedError(
        f"there are no ready-made libraries for {system} on {machine}. "
        "Use --target c, and build its CMake project."
    )


def platform_named(name: str) -> Platform:
    if name == "host":
        return _host()
    if name not in PLATFORMS:
        raise InputError(f"there is no target {name!r}. Use one of host, {', '.join(PLATFORMS)}.")
    return PLATFORMS[name]
