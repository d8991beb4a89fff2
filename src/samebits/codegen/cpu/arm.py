"""Arm64."""

from dataclasses import replace

from samebits.codegen.cpu.isa import Isa
from samebits.ir import DType

_FLOATS = ("fma", "sqrt", "rint", "floor", "ceil", "cast_f16_to", "dot1_lane0")
_INTRINSICS = frozenset(
    [
        *(f"sb_{name}_f32x4" for name in _FLOATS),
        *(f"sb_{name}_i32x4" for name in ("mul_high", "nearest", "dot1_lane0", "dot2_lane0")),
        *(f"sb_{name}_i8x{lanes}" for name in ("pack", "table") for lanes in (4, 8, 16)),
        "sb_cast_f32_to_f16x4",
    ]
)

NEON = Isa("neon", "aarch64", header="neon.h", lanes=4, registers=32, intrinsics=_INTRINSICS)
DOTPROD = replace(
    NEON,
    name="dotprod",
    features=1,
    flags=("-mcpu=generic+v8_2a+dotprod",),
    dot_bytes=DType.INT8,
    intrinsics=_INTRINSICS | {"sb_dot4_lane0_i32x4"},
)
I8MM = replace(
    DOTPROD,
    name="i8mm",
    features=3,
    flags=("-mcpu=generic+v8_2a+dotprod+i8mm",),
    intrinsics=DOTPROD.intrinsics | {"sb_matrix_i32x4"},
)
