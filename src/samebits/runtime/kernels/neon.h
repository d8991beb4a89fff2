/* Arm64's NEON, with dot products and i8mm where the compiler is told of them. avx2.h says what
 * the functions that it shares do. */
#ifndef SAMEBITS_NEON_H
#define SAMEBITS_NEON_H

#define SB_KEEP_IN_ORDER(sum) __asm__("" : "+w"(sum))
#include "vector.h" /* first, so that gcc reads the intrinsics under the same pragma */

#include <arm_neon.h>

SB_INLINE sb_f32x4 sb_rint_f32x4(sb_f32x4 x) { return vrndnq_f32(x); }
SB_INLINE sb_f32x4 sb_floor_f32x4(sb_f32x4 x) { return vrndmq_f32(x); }
SB_INLINE sb_f32x4 sb_ceil_f32x4(sb_f32x4 x) { return vrndpq_f32(x); }
SB_INLINE sb_f32x4 sb_sqrt_f32x4(sb_f32x4 x) { return vsqrtq_f32(x); }
SB_INLINE sb_f32x4 sb_fma_f32x4(sb_f32x4 a, sb_f32x4 b, sb_f32x4 c) { return vfmaq_f32(c, a, b); }
SB_INLINE sb_i32x4 sb_nearest_i32x4(sb_f32x4 x) { return vcvtnq_s32_f32(x); }
SB_INLINE sb_f32x4 sb_cast_f16_to_f32x4(sb_u16x4 x) { return vcvt_f32_f16((float16x4_t)x); }
SB_INLINE sb_u16x4 sb_cast_f32_to_f16x4(sb_f32x4 x) { return (sb_u16x4)vcvt_f16_f32(x); }

SB_INLINE sb_i32x4 sb_mul_high_i32x4(sb_i32x4 a, sb_i32x4 b) {
  const int64x2_t low = vmull_s32(vget_low_s32(a), vget_low_s32(b)), high = vmull_high_s32(a, b);
  return vuzp2q_s32((int32x4_t)low, (int32x4_t)high);
}

/* The compiler would spread a vector of four bytes over wider lanes, so it travels as a word. */
SB_INLINE sb_i8x4 sb_low_bytes(int8x8_t x) { return (sb_i8x4)vget_lane_s32((int32x2_t)x, 0); }

SB_INLINE sb_i32x4 sb_widen_pairs_i32x4(sb_i16x4 pairs) {
  return (sb_i32x4)vmovl_s8((int8x8_t)pairs);
}

SB_INLINE int8x8_t sb_narrow(sb_i32x4 a, sb_i32x4 b) {
  return vqmovn_s16(vqmovn_high_s32(vqmovn_s32(a), b));
}
SB_INLINE sb_i8x4 sb_pack_i8x4(sb_i32x4 a) { return sb_low_bytes(sb_narrow(a, a)); }
SB_INLINE sb_i8x8 sb_pack_i8x8(sb_i32x4 a, sb_i32x4 b) { return sb_narrow(a, b); }
SB_INLINE sb_i8x16 sb_pack_i8x16(sb_i32x4 a, sb_i32x4 b, sb_i32x4 c, sb_i32x4 d) {
  return vcombine_s8(sb_narrow(a, b), sb_narrow(c, d));
}

/* Each instruction covers 64 entries, and leaves alone the lanes whose index is beyond those. */
SB_INLINE sb_i8x16 sb_table_i8x16(const int8_t *table, sb_i8x16 bytes) {
  const sb_u8x16 x = (sb_u8x16)bytes;
  int8x16_t found = vqtbl4q_s8(vld1q_s8_x4(table), x ^ 128);
  found = vqtbx4q_s8(found, vld1q_s8_x4(table + 64), x ^ 192);
  found = vqtbx4q_s8(found, vld1q_s8_x4(table + 128), x);
  return vqtbx4q_s8(found, vld1q_s8_x4(table + 192), x ^ 64);
}
SB_NARROWER_TABLE(8, 16)
SB_NARROWER_TABLE(4, 8)

/* sb_dotN_laneK adds to every lane the N products of its weights with lane K of `x`. For N = 2,
 * the weights hold the four lanes' first terms and then their second. */
#define SB_EACH_LANE(define) define(0) define(1) define(2) define(3)
#define SB_BY_LANE(k)                                                                      \
  SB_INLINE sb_f32x4 sb_dot1_lane##k##_f32x4(sb_f32x4 total, sb_f32x4 x, sb_f32x4 w) {     \
    return vfmaq_laneq_f32(total, w, x, k);                                                \
  }                                                                                        \
  SB_INLINE sb_i32x4 sb_dot1_lane##k##_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 w) {     \
    total = (sb_i32x4)vmlaq_laneq_u32((uint32x4_t)total, (uint32x4_t)w, (uint32x4_t)x, k); \
    SB_KEEP_IN_ORDER(total);                                                               \
    return total;                                                                          \
  }                                                                                        \
  SB_INLINE sb_i32x4 sb_dot2_lane##k##_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 w) {     \
    total = vmlal_laneq_s16(total, vget_low_s16((int16x8_t)w), (int16x8_t)x, 2 * k);       \
    SB_KEEP_IN_ORDER(total);                                                               \
    total = vmlal_high_laneq_s16(total, (int16x8_t)w, (int16x8_t)x, 2 * k + 1);            \
    SB_KEEP_IN_ORDER(total);                                                               \
    return total;                                                                          \
  }
SB_EACH_LANE(SB_BY_LANE)

#if defined(__ARM_FEATURE_DOTPROD)
SB_INLINE sb_i32x4 sb_dot4_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 w) {
  return vdotq_s32(total, (int8x16_t)x, (int8x16_t)w);
}

#define SB_DOT_BY_LANE(k)                                                              \
  SB_INLINE sb_i32x4 sb_dot4_lane##k##_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 w) { \
    return vdotq_laneq_s32(total, (int8x16_t)w, (int8x16_t)x, k);                      \
  }
SB_EACH_LANE(SB_DOT_BY_LANE)

#define SB_ZIP_lo8(a, b) vzip1q_s8(a, b)
#define SB_ZIP_hi8(a, b) vzip2q_s8(a, b)
#define SB_ZIP_lo16(a, b) (int8x16_t)vzip1q_s16((int16x8_t)a, (int16x8_t)b)
#define SB_ZIP_hi16(a, b) (int8x16_t)vzip2q_s16((int16x8_t)a, (int16x8_t)b)
#define SB_ZIP(a, b, bits, half) SB_ZIP_##half##bits(a, b)
SB_INTERLEAVE4(16, int8x16_t, (int8x16_t), SB_ZIP)
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
/* Adds to a 2x2 matrix the product of the two halves of `x` with the two halves of `w`. */
SB_INLINE sb_i32x4 sb_matrix_i32x4(sb_i32x4 total, sb_i32x4 x, sb_i32x4 w) {
  return vmmlaq_s32(total, (int8x16_t)x, (int8x16_t)w);
}
SB_INLINE sb_i32x4 sb_zip1_i32x4(sb_i32x4 a, sb_i32x4 b) { return vzip1q_s32(a, b); }
SB_INLINE sb_i32x4 sb_zip2_i32x4(sb_i32x4 a, sb_i32x4 b) { return vzip2q_s32(a, b); }
SB_INLINE sb_i32x4 sb_low_halves_i32x4(sb_i32x4 a, sb_i32x4 b) {
  return (sb_i32x4)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}
SB_INLINE sb_i32x4 sb_high_halves_i32x4(sb_i32x4 a, sb_i32x4 b) {
  return (sb_i32x4)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}
#endif

#endif
