"""WebAssembly."""

from samebits.codegen.cpu.isa import Isa

_FLOATS = (f"{name}_f32x4" for name in ("fma", "sqrt", "rint", "floor", "ceil"))
_SHIFTS = (f"shr_{name}" for name in ("i8", "u8", "i16", "u16"))
_INTEGERS = ("mul_high_i32x4", "pack_i8x8", "pack_i8x16", *_SHIFTS)
_INTRINSICS = frozenset(f"sb_{name}" for name in (*_FLOATS, *_INTEGERS))

SIMD128 = Isa("simd128", "wasm32", header="wasm.h", lanes=4, intrinsics=_INTRINSICS)
