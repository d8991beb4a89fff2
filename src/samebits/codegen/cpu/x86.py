"""x86-64. `runtime/x86.h` holds the instructions."""

from dataclasses import replace

from samebits.codegen.cpu.isa import Isa


def _natives(lanes: int) -> frozenset[str]:
    floats = ("fma", "sqrt", "rint", "floor", "ceil", "cast_f16_to")
    names = [*(f"{name}_f32" for name in floats), "cast_f32_to_f16", "mul_high_i32"]
    return frozenset(f"sb_{name}x{lanes}" for name in names)


AVX2 = Isa("avx2", "x86_64", 1, ("-mcpu=x86_64_v3",), "x86.h", 8, 16, 2, _natives(8))
AVX512 = Isa(
    "avx512",
    "x86_64",
    features=3,
    flags=("-mcpu=x86_64_v4", "-mprefer-vector-width=512"),
    header="x86.h",
    lanes=16,
    registers=32,
    natives=_natives(16),
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512vnni",
    features=7,
    flags=("-mcpu=x86_64_v4+avx512vnni", "-mprefer-vector-width=512"),
    dot_group=4,
)
