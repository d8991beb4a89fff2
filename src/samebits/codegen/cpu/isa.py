"""The instruction sets. A new one needs an `Isa` here, listed in `ISAS`, and a `runtime` header."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from samebits.ir import DType


@dataclass(frozen=True)
class Isa:
    """All that the schedules, the compilers and the runtime know about an instruction set.

    A `header` with vectors must define `sb_widen_pairs`, and either `sb_dot2` and `sb_interleave2`
    or Arm's products by lane. With `dot_bytes` it must also define `sb_dot4` and `sb_interleave4`.
    `avx2.h` and `avx512.h` say what each of these does.
    """

    name: str
    architecture: str | None = None
    header: str | None = None
    lanes: int = 1  # of 32 bits; one means scalar code
    registers: int = 16
    dot_bytes: DType | None = None  # the input type of its four-way product with int8 weights
    intrinsics: frozenset[str] = frozenset()  # the header's optional functions, used if listed
    flags: tuple[str, ...] = ()  # for zig
    gcc_flags: str = ""  # the same for gcc and plain clang
    extensions: tuple[str, ...] = ()  # the parts of clang's `immintrin.h` that `header` needs
    detect: str = ""  # a C condition in the terms of `runtime/features.c`: does the CPU have it?
    features: int = 0  # a bit of its own, and the bits of the sets that it extends

    @property
    def is_x86(self) -> bool:
        """Its products take their input from a broadcast load, where Arm's take it from a lane."""
        return self.architecture == "x86_64"

    def has(self, intrinsic: str) -> bool:
        """Whether the header has a function, such as `fma_f32`, for whole registers."""
        return f"sb_{intrinsic}x{self.lanes}" in self.intrinsics

    @property
    def main_header(self) -> str:
        """The one that its kernels include."""
        return self.header or "arithmetic.h"


def feature_detection(isas: Iterable[Isa]) -> str:
    """The macros, one for each architecture, whose value `sb_cpu_features` returns."""
    terms = defaultdict(list)
    for isa in filter(lambda isa: isa.detect, isas):
        terms[f"SB_DETECT_{isa.architecture}".upper()].append(
            f"({isa.detect} ? {isa.features} : 0)"
        )
    return "".join(f"#define {name} ({' | '.join(found)})\n" for name, found in terms.items())


def _named(*names: str) -> frozenset[str]:
    return frozenset(f"sb_{name}" for name in names)


_FLOAT_OPERATIONS = ("fma_f32", "sqrt_f32", "rint_f32", "floor_f32", "ceil_f32")


def _usual_intrinsics(lanes: int) -> frozenset[str]:
    """Those that every x86 and Arm64 header defines."""
    names = *_FLOAT_OPERATIONS, "cast_f16_to_f32", "cast_f32_to_f16", "mul_high_i32", "nearest_i32"
    on_bytes = (f"{name}_i8x{n * lanes}" for name in ("pack", "table") for n in (1, 2, 4))
    return _named(*(f"{name}x{lanes}" for name in names), *on_bytes)


GENERIC = Isa("generic")

AVX2 = Isa(
    "avx2",
    "x86_64",
    "avx2.h",
    lanes=8,
    intrinsics=_usual_intrinsics(8)
    | _named("pairs_i32x8", "short_dot4_i32x8", "offset_pack_i8x32", "index_opaque"),
    flags=("-mcpu=x86_64_v3",),
    gcc_flags="-march=x86-64-v3",
    extensions=("xmm", "emm", "smm", "avx", "avx2", "f16c", "fma"),
    detect="HAS(saved, 0x06) && HAS(leaf1.c, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)"
    " && HAS(leaf7.b, bit_AVX2 | bit_BMI | bit_BMI2)",
    features=1,
)
AVX_VNNI = replace(
    AVX2,
    name="avxvnni",
    header="avxvnni.h",
    intrinsics=AVX2.intrinsics - _named("pairs_i32x8"),
    dot_bytes=DType.UINT8,
    flags=("-mcpu=x86_64_v3+avxvnni",),
    gcc_flags="-march=x86-64-v3 -mavxvnni",
    extensions=(*AVX2.extensions, "avxvnni"),
    detect=f"{AVX2.detect} && HAS(leaf7_1.a, bit_AVXVNNI)",
    features=AVX2.features | 8,
)
AVX512 = Isa(
    "avx512",
    "x86_64",
    "avx512.h",
    lanes=16,
    registers=32,
    intrinsics=_usual_intrinsics(16)
    | _named(
        "short_dot4_i32x16",
        "blend_i32x16",
        "blend_f32x16",
        "ldexp_f32x16",
        "scale_i32x16",
        "offset_pack_i8x32",
        "offset_pack_i8x64",
        "index_opaque",
    ),
    flags=("-mcpu=x86_64_v4", "-mprefer-vector-width=512"),
    gcc_flags="-march=x86-64-v4 -mprefer-vector-width=512",
    extensions=(*AVX2.extensions, "avx512f", "avx512bw", "avx512vnni"),
    detect=f"{AVX2.detect} && HAS(saved, 0xe6)"
    " && HAS(leaf7.b, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL)",
    features=AVX2.features | 2,
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512vnni",
    dot_bytes=DType.UINT8,
    flags=("-mcpu=x86_64_v4+avx512vnni", "-mprefer-vector-width=512"),
    gcc_flags="-march=x86-64-v4 -mavx512vnni -mprefer-vector-width=512",
    detect=f"{AVX512.detect} && HAS(leaf7.c, bit_AVX512VNNI)",
    features=AVX512.features | 4,
)

_BY_LANE = _named("dot1_lane0_f32x4", "dot1_lane0_i32x4", "dot2_lane0_i32x4")
NEON = Isa("neon", "aarch64", "neon.h", 4, registers=32, intrinsics=_usual_intrinsics(4) | _BY_LANE)
DOTPROD = replace(
    NEON,
    name="dotprod",
    dot_bytes=DType.INT8,
    intrinsics=NEON.intrinsics | _named("dot4_lane0_i32x4"),
    # Of the cores that stop at this set, only the A55 runs in order, and so cares for the schedule.
    flags=("-mcpu=generic+v8_2a+dotprod", "-Xclang", "-tune-cpu", "-Xclang", "cortex-a55"),
    gcc_flags="-march=armv8.2-a+dotprod -mtune=cortex-a55",
    detect='HAS(AT_HWCAP, 20, "FEAT_DotProd")',
    features=1,
)
I8MM = replace(
    DOTPROD,
    name="i8mm",
    intrinsics=DOTPROD.intrinsics | _named("matrix_i32x4"),
    flags=("-mcpu=generic+v8_2a+dotprod+i8mm",),
    gcc_flags="-march=armv8.2-a+dotprod+i8mm",
    detect=f'{DOTPROD.detect} && HAS(AT_HWCAP2, 13, "FEAT_I8MM")',
    features=DOTPROD.features | 2,
)

ISAS = {
    isa.name: isa for isa in (GENERIC, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, NEON, DOTPROD, I8MM)
}
"""Those chosen at run time. Within an architecture, each is preferred to those before it."""

# Each of the rest is the only instruction set of a target of `samebits compile`.
_WASM_INTRINSICS = _named(
    *(f"{name}x4" for name in (*_FLOAT_OPERATIONS, "mul_high_i32")),
    *("pack_i8x8", "pack_i8x16", "shr_i8", "shr_u8", "shr_i16", "shr_u16"),
)
SIMD128 = Isa("simd128", "wasm32", "wasm.h", lanes=4, intrinsics=_WASM_INTRINSICS)
DSP = Isa("dsp", "thumb", "cortex_m.h", intrinsics=_named("div_f64"))
_MVE_INTRINSICS = _named("mul_high_i32x4", "eq_f32x4", "lt_f32x4", "le_f32x4", "flush_f32x4")
MVE = replace(DSP, name="mve", lanes=4, intrinsics=_MVE_INTRINSICS)
HEXAGON = Isa("scalar", "hexagon", "hexagon.h", intrinsics=_named("lt_b8", "le_b8"))
