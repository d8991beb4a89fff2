/* WebAssembly's 128-bit SIMD. avx2.h says what these functions do. */
#ifndef SAMEBITS_WASM_H
#define SAMEBITS_WASM_H

#include <wasm_simd128.h>

#include "vector.h"

SB_INLINE sb_f32x4 sb_rint_f32x4(sb_f32x4 x) { return (sb_f32x4)wasm_f32x4_nearest((v128_t)x); }
SB_INLINE sb_f32x4 sb_floor_f32x4(sb_f32x4 x) { return (sb_f32x4)wasm_f32x4_floor((v128_t)x); }
SB_INLINE sb_f32x4 sb_ceil_f32x4(sb_f32x4 x) { return (sb_f32x4)wasm_f32x4_ceil((v128_t)x); }
SB_INLINE sb_f32x4 sb_sqrt_f32x4(sb_f32x4 x) { return (sb_f32x4)wasm_f32x4_sqrt((v128_t)x); }

static __attribute__((noinline, unused)) sb_f32x4 sb_fma_apart(sb_f32x4 a, sb_f32x4 b, sb_f32x4 c) {
  for (int at = 0; at < 4; ++at) c[at] = sb_fma_f32(a[at], b[at], c[at]);
  return c;
}

/* As sb_fma_f32. The relaxed multiply-add may or may not be fused, so it is of no use. */
SB_INLINE sb_f32x4 sb_fma_f32x4(sb_f32x4 a, sb_f32x4 b, sb_f32x4 c) {
#define SB_LOW(x) wasm_f64x2_promote_low_f32x4((v128_t)x)
#define SB_HIGH(x) SB_LOW(__builtin_shufflevector(x, x, 2, 3, 2, 3))
  const v128_t low = wasm_f64x2_add(wasm_f64x2_mul(SB_LOW(a), SB_LOW(b)), SB_LOW(c));
  const v128_t high = wasm_f64x2_add(wasm_f64x2_mul(SB_HIGH(a), SB_HIGH(b)), SB_HIGH(c));
  const sb_u32x4 tails = (sb_u32x4)wasm_i32x4_shuffle(low, high, 0, 2, 4, 6);
  const sb_u32x4 bits = (sb_u32x4)wasm_i64x2_shuffle(wasm_f32x4_demote_f64x2_zero(low),
                                                     wasm_f32x4_demote_f64x2_zero(high), 0, 2);
  if (wasm_v128_any_true((v128_t)SB_ROUNDED_TWICE(tails, bits))) return sb_fma_apart(a, b, c);
  return (sb_f32x4)bits;
}

/* When LLVM shifts narrow lanes by different counts, it can shift in bits that a cast had dropped.
 * So each lane is shifted alone, as a word that it cannot narrow again. */
#define SB_SHIFT_RIGHT(name, type)                   \
  SB_INLINE type sb_shr_##name(type x, type count) { \
    int32_t word = x;                                \
    __asm__("" : "+r"(word));                        \
    return (type)(word >> count);                    \
  }
SB_SHIFT_RIGHT(i8, int8_t)
SB_SHIFT_RIGHT(u8, uint8_t)
SB_SHIFT_RIGHT(i16, int16_t)
SB_SHIFT_RIGHT(u16, uint16_t)

SB_INLINE sb_i32x4 sb_mul_high_i32x4(sb_i32x4 a, sb_i32x4 b) {
  return wasm_i32x4_shuffle(wasm_i64x2_extmul_low_i32x4(a, b), wasm_i64x2_extmul_high_i32x4(a, b),
                            1, 3, 5, 7);
}

SB_INLINE sb_i32x4 sb_dot2_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 weights) {
  return wasm_i32x4_add(total, wasm_i32x4_dot_i16x8(x, weights));
}

SB_INLINE sb_i32x4 sb_widen_pairs_i32x4(sb_i16x4 pairs) {
  return wasm_i16x8_extend_low_i8x16(wasm_i64x2_splat((int64_t)pairs));
}

SB_INLINE sb_i32x4 sb_interleave2_i32x4(sb_i8x4 a, sb_i8x4 b) {
  const v128_t x = wasm_i32x4_splat((int32_t)a), y = wasm_i32x4_splat((int32_t)b);
  return wasm_i16x8_extend_low_i8x16(
      wasm_i8x16_shuffle(x, y, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

SB_INLINE sb_i8x16 sb_pack_i8x16(sb_i32x4 a, sb_i32x4 b, sb_i32x4 c, sb_i32x4 d) {
  return (sb_i8x16)wasm_i8x16_narrow_i16x8(wasm_i16x8_narrow_i32x4(a, b),
                                           wasm_i16x8_narrow_i32x4(c, d));
}
SB_INLINE sb_i8x8 sb_pack_i8x8(sb_i32x4 a, sb_i32x4 b) {
  const sb_i8x16 bytes = sb_pack_i8x16(a, b, a, b);
  return __builtin_shufflevector(bytes, bytes, SB_FIRST8);
}

#endif
