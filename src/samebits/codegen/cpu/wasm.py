"""WebAssembly."""

from samebits.codegen.cpu.isa import Isa

_FLOATS = (f"{name}_f32x4" for name in ("fma", "sqrt", "rint", "floor", "ceil"))
_NATIVES = frozenset(f"sb_{x}" for x in (*_FLOATS, "mul_high_i32x4", "pack_i8x8", "pack_i8x16"))

SIMD128 = Isa("simd128", "wasm32", header="wasm.h", lanes=4, natives=_NATIVES)
