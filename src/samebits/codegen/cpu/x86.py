"""x86-64."""

from dataclasses import replace

from samebits.codegen.cpu.isa import Isa
from samebits.ir import DType


def _natives(lanes: int) -> frozenset[str]:
    floats = (f"{name}_f32" for name in ("fma", "sqrt", "rint", "floor", "ceil", "cast_f16_to"))
    names = [*floats, "cast_f32_to_f16", "mul_high_i32", "nearest_i32"]
    narrowed = (f"sb_{name}_i8x{n * lanes}" for name in ("pack", "table") for n in (1, 2, 4))
    return frozenset([*(f"sb_{name}x{lanes}" for name in names), *narrowed])


AVX2 = Isa(
    "avx2",
    "x86_64",
    features=1,
    flags=("-mcpu=x86_64_v3",),
    header="avx2.h",
    lanes=8,
    intrinsics=_natives(8) | {"sb_pairs_i32x8"},
)
AVX_VNNI = replace(
    AVX2,
    name="avxvnni",
    features=9,
    flags=("-mcpu=x86_64_v3+avxvnni",),
    header="avxvnni.h",
    dot_bytes=DType.UINT8,
)
AVX512 = Isa(
    "avx512",
    "x86_64",
    features=3,
    flags=("-mcpu=x86_64_v4", "-mprefer-vector-width=512"),
    header="avx512.h",
    lanes=16,
    registers=32,
    intrinsics=_natives(16),
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512vnni",
    features=7,
    flags=("-mcpu=x86_64_v4+avx512vnni", "-mprefer-vector-width=512"),
    dot_bytes=DType.UINT8,
)
