/* Cortex-M's DSP and MVE instructions. Each has a plain C fallback, so that these kernels
 * also build for a smaller core, and run on a desktop under the sanitizers. */
#ifndef SAMEBITS_CORTEX_M_H
#define SAMEBITS_CORTEX_M_H

#include "vector.h"

/* Zig's software division misrounds subnormal results. So such a quotient is found scaled up, and
 * if scaling it down is a tie, the remainder says on which side the true one lies. */
static inline __attribute__((unused)) double sb_div_f64(double a, double b) {
  const double plain = a / b;
  if (!(sb_abs_f64(plain) <= 0x1p-1022 && sb_abs_f64(a) < 8)) return plain;
  const double large = a * 0x1p108 / b, narrowed = large * 0x1p-108;
  if (sb_abs_f64(large - narrowed * 0x1p108) != 0x1p-967) return narrowed;
  const double rest = sb_fma_f64(-large, b, a * 0x1p108);
  if (rest == 0) return narrowed;
  const double neighbour = large + ((rest < 0) == (b < 0) ? 0x1p-967 : -0x1p-967);
  return __builtin_copysign(neighbour * 0x1p-108, large);
}

/* sb_even_bytes and sb_odd_bytes widen two bytes of a word to its two int16 halves. */
#if defined(__ARM_FEATURE_SIMD32)
#define SB_DSP(name, parameters, instruction, ...)     \
  SB_INLINE int32_t sb_##name parameters {             \
    int32_t result;                                    \
    __asm__(instruction : "=r"(result) : __VA_ARGS__); \
    return result;                                     \
  }
SB_DSP(even_bytes, (int32_t x), "sxtb16 %0, %1", "r"(x))
SB_DSP(odd_bytes, (int32_t x), "sxtb16 %0, %1, ror #8", "r"(x))
SB_DSP(add_even_bytes, (int32_t to, int32_t x), "sxtab16 %0, %1, %2", "r"(to), "r"(x))
SB_DSP(add_odd_bytes, (int32_t to, int32_t x), "sxtab16 %0, %1, %2, ror #8", "r"(to), "r"(x))
#define SB_MULTIPLY(name, instruction)                                                           \
  SB_DSP(name, (int32_t total, int32_t x, int32_t w), instruction " %0, %2, %3, %1", "r"(total), \
         "r"(x), "r"(w))
SB_MULTIPLY(dot_halves, "smlad")
SB_MULTIPLY(dot_low, "smlabb")
SB_MULTIPLY(dot_high, "smlatt")
#else
SB_INLINE int32_t sb_add_even_bytes(int32_t to, int32_t x) {
  const uint16_t low = (uint16_t)((int16_t)to + (int8_t)x);
  return (int32_t)((uint32_t)((to >> 16) + (int8_t)(x >> 16)) << 16 | low);
}
SB_INLINE int32_t sb_add_odd_bytes(int32_t to, int32_t x) { return sb_add_even_bytes(to, x >> 8); }
SB_INLINE int32_t sb_even_bytes(int32_t x) { return sb_add_even_bytes(0, x); }
SB_INLINE int32_t sb_odd_bytes(int32_t x) { return sb_add_odd_bytes(0, x); }
SB_INLINE int32_t sb_dot_low(int32_t total, int32_t x, int32_t w) {
  return (int32_t)((uint32_t)total + (uint32_t)((int16_t)x * (int16_t)w));
}
SB_INLINE int32_t sb_dot_high(int32_t total, int32_t x, int32_t w) {
  return sb_dot_low(total, x >> 16, w >> 16);
}
SB_INLINE int32_t sb_dot_halves(int32_t total, int32_t x, int32_t w) {
  return sb_dot_high(sb_dot_low(total, x, w), x, w);
}
#endif

#if defined(__ARM_FEATURE_MVE)
#include <arm_mve.h>

SB_INLINE int32_t sb_dot_bytes(int32_t total, sb_i8x16 x, sb_i32x4 w) {
  return vmladavaq_s8(total, (int8x16_t)x, (int8x16_t)w);
}
SB_INLINE sb_i32x4 sb_even_products(sb_i16x8 x, sb_i16x8 w) {
  return (sb_i32x4)vmullbq_int_s16((int16x8_t)x, (int16x8_t)w);
}
SB_INLINE sb_i32x4 sb_odd_products(sb_i16x8 x, sb_i16x8 w) {
  return (sb_i32x4)vmulltq_int_s16((int16x8_t)x, (int16x8_t)w);
}
SB_INLINE sb_i32x4 sb_mul_high_i32x4(sb_i32x4 a, sb_i32x4 b) {
  return (sb_i32x4)vmulhq_s32((int32x4_t)a, (int32x4_t)b);
}
#else
SB_INLINE int32_t sb_dot_bytes(int32_t total, sb_i8x16 x, sb_i32x4 w) {
  for (int at = 0; at < 16; ++at) total = sb_dot_low(total, x[at], ((sb_i8x16)w)[at]);
  return total;
}
SB_INLINE sb_i32x4 sb_even_products(sb_i16x8 x, sb_i16x8 w) {
  return (sb_i32x4){x[0] * w[0], x[2] * w[2], x[4] * w[4], x[6] * w[6]};
}
SB_INLINE sb_i32x4 sb_odd_products(sb_i16x8 x, sb_i16x8 w) {
  return (sb_i32x4){x[1] * w[1], x[3] * w[3], x[5] * w[5], x[7] * w[7]};
}
SB_INLINE sb_i32x4 sb_mul_high_i32x4(sb_i32x4 a, sb_i32x4 b) {
  for (int at = 0; at < 4; ++at) a[at] = sb_mul_high_i32(a[at], b[at]);
  return a;
}
#endif

/* Portable floats. MVE's "less than" also holds for a NaN, and LLVM turns "greater than" into it
 * if the first operand has one number in all its lanes. So it must not see that operand. */
#if defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2 && \
    (defined(SB_WRITTEN_VECTORS_ONLY) || !defined(__clang__))
#define SB_COMPARISON(name, operator, reversed)                                              \
  SB_INLINE sb_i32x4 sb_##name##_f32x4(sb_f32x4 a, sb_f32x4 b) {                             \
    __asm__("" : "+w"(b));                                                                   \
    const mve_pred16_t holds = vcmp##reversed##q_f32((float32x4_t)b, (float32x4_t)a);        \
    return (sb_i32x4)vpselq_s32(vdupq_n_s32(-1), vdupq_n_s32(0), holds);                     \
  }
#else
#define SB_COMPARISON(name, operator, reversed) \
  SB_INLINE sb_i32x4 sb_##name##_f32x4(sb_f32x4 a, sb_f32x4 b) { return (sb_i32x4)(a operator b); }
#endif
SB_COMPARISON(eq, ==, eq) /* LLVM makes `x == x` of two such comparisons with 0 */
SB_COMPARISON(lt, <, gt)
SB_COMPARISON(le, <=, ge)

SB_INLINE sb_f32x4 sb_flush_f32x4(sb_f32x4 x, sb_f32x4 least) {
  return (sb_f32x4)((sb_i32x4)x & (sb_i32x4)(((sb_i32x4)x & 0x7fffffff) >= (sb_i32x4)least));
}

#endif
