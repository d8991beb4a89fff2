/* AVX-512 F, BW, DQ and VL, and VNNI where a program uses it. avx2.h describes the functions. */
#ifndef SAMEBITS_AVX512_H
#define SAMEBITS_AVX512_H

#include <immintrin.h>

#include "vector.h"

#define SB_ROUND(name, mode)                                   \
  SB_INLINE sb_f32x16 sb_##name##_f32x16(sb_f32x16 x) {        \
    return _mm512_roundscale_ps(x, mode | _MM_FROUND_NO_EXC);  \
  }
SB_ROUND(rint, _MM_FROUND_TO_NEAREST_INT)
SB_ROUND(floor, _MM_FROUND_TO_NEG_INF)
SB_ROUND(ceil, _MM_FROUND_TO_POS_INF)

SB_INLINE sb_f32x16 sb_fma_f32x16(sb_f32x16 a, sb_f32x16 b, sb_f32x16 c) {
  return _mm512_fmadd_ps(a, b, c);
}
SB_INLINE sb_f32x16 sb_sqrt_f32x16(sb_f32x16 x) { return _mm512_sqrt_ps(x); }
SB_INLINE sb_f32x16 sb_ldexp_f32x16(sb_f32x16 x, sb_f32x16 n) { return _mm512_scalef_ps(x, n); }
SB_INLINE sb_i32x16 sb_nearest_i32x16(sb_f32x16 x) { return (sb_i32x16)_mm512_cvtps_epi32(x); }
SB_INLINE sb_f32x16 sb_cast_f16_to_f32x16(sb_u16x16 x) { return _mm512_cvtph_ps((__m256i)x); }
SB_INLINE sb_u16x16 sb_cast_f32_to_f16x16(sb_f32x16 x) {
  return (sb_u16x16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

SB_INLINE sb_i32x16 sb_mul_high_i32x16(sb_i32x16 a, sb_i32x16 b) {
  const __m512i x = (__m512i)a, y = (__m512i)b;
  __m512i even, odd;
  SB_MULTIPLY_EVEN(even, x, y);
  SB_MULTIPLY_EVEN(odd, _mm512_shuffle_epi32(x, 0xf5), _mm512_shuffle_epi32(y, 0xf5));
  return __builtin_shufflevector((sb_i32x16)even, (sb_i32x16)odd, 1, 17, 3, 19, 5, 21, 7, 23, 9, 25,
                                 11, 27, 13, 29, 15, 31);
}

/* An exact RESCALE, as `FloatRescale` in codegen/operators/rescale.py explains. */
SB_INLINE sb_i32x16 sb_scale_i32x16(sb_i32x16 x, sb_f32x16 coarse, sb_f32x16 fine, sb_f32x16 half) {
  enum { TOWARDS_ZERO = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC };
  const sb_f32x16 real = __builtin_convertvector(x, sb_f32x16);
  const sb_f32x16 inner = _mm512_fmadd_round_ps(real, fine, half, TOWARDS_ZERO);
  const sb_f32x16 outer = _mm512_fmadd_round_ps(real, coarse, inner, TOWARDS_ZERO);
  return __builtin_convertvector(outer, sb_i32x16);
}
SB_INLINE sb_i32x16 sb_scale_signed_i32x16(sb_i32x16 x, sb_f32x16 coarse, sb_f32x16 fine,
                                           sb_f32x16 half) {
  return sb_scale_i32x16(x, coarse, fine, (sb_f32x16)((sb_i32x16)half | (x & INT32_MIN)));
}

/* The same for scalar code, and for a kernel whose other operations have 64-bit lanes. */
#define SB_TWICE(x) __builtin_shufflevector(x, x, SB_FIRST16)
#define SB_NARROWER_SCALE(name)                                                                \
  SB_INLINE sb_i32x8 name##_i32x8(sb_i32x8 x, sb_f32x8 a, sb_f32x8 b, sb_f32x8 c) {            \
    const sb_i32x16 y = name##_i32x16(SB_TWICE(x), SB_TWICE(a), SB_TWICE(b), SB_TWICE(c));     \
    return __builtin_shufflevector(y, y, SB_FIRST8);                                           \
  }                                                                                            \
  SB_INLINE int32_t name(int32_t x, float a, float b, float c) {                               \
    return name##_i32x16((sb_i32x16){x}, (sb_f32x16){a}, (sb_f32x16){b}, (sb_f32x16){c})[0];   \
  }
SB_NARROWER_SCALE(sb_scale)
SB_NARROWER_SCALE(sb_scale_signed)

SB_INLINE sb_i32x16 sb_dot2_i32x16(sb_i32x16 total, sb_i32x16 x, sb_i32x16 weights) {
#ifdef __AVX512VNNI__ /* clang splits the intrinsic into the two instructions below */
  __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(x), "v"(weights));
#else
  total = (sb_i32x16)_mm512_add_epi32((__m512i)total,
                                      _mm512_madd_epi16((__m512i)x, (__m512i)weights));
  SB_KEEP_IN_ORDER(total);
#endif
  return total;
}

SB_INLINE sb_i32x16 sb_short_dot4_i32x16(sb_i32x16 total, sb_i32x16 a, sb_i32x16 b) {
  __m512i sum = _mm512_add_epi16((__m512i)total, _mm512_maddubs_epi16((__m512i)a, (__m512i)b));
  SB_KEEP_IN_ORDER(sum);
  return (sb_i32x16)sum;
}

/* Adds to each lane the four products of its bytes: unsigned in `x`, signed in `weights`. */
SB_INLINE sb_i32x16 sb_dot4_i32x16(sb_i32x16 total, sb_i32x16 x, sb_i32x16 weights) {
  return (sb_i32x16)_mm512_dpbusd_epi32((__m512i)total, (__m512i)x, (__m512i)weights);
}

/* `b` where the mask has a bit. Every lane of `masks` is that mask. If clang could see it, it
 * would make a slower shuffle. */
SB_INLINE sb_i32x16 sb_blend_i32x16(sb_i32x16 a, sb_i32x16 b, sb_i32x16 masks) {
  int mask = masks[0];
  __asm__("" : "+r"(mask));
  return (sb_i32x16)_mm512_mask_blend_epi32((uint16_t)mask, (__m512i)a, (__m512i)b);
}
SB_INLINE sb_f32x16 sb_blend_f32x16(sb_f32x16 a, sb_f32x16 b, sb_i32x16 masks) {
  return (sb_f32x16)sb_blend_i32x16((sb_i32x16)a, (sb_i32x16)b, masks);
}

SB_INLINE sb_i32x16 sb_widen_pairs_i32x16(sb_i16x16 pairs) {
  return (sb_i32x16)_mm512_cvtepi8_epi16((__m256i)pairs);
}

SB_INLINE sb_i32x16 sb_interleave2_i32x16(sb_i8x16 a, sb_i8x16 b) {
  const sb_u32x16 low = (sb_u32x16)_mm512_cvtepi8_epi32((__m128i)a);
  return (sb_i32x16)((low & 0xffff) | (sb_u32x16)_mm512_cvtepi8_epi32((__m128i)b) << 16);
}

/* The 4 by 4 transpose of a vector's 32-bit lanes. */
SB_INLINE __m512i sb_transpose_lanes(__m512i x) {
  const sb_i32x16 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32((__m512i)order, x);
}

SB_INLINE __m512i sb_before_zips(__m512i x) {
  x = sb_transpose_lanes(x);
  SB_KEEP_IN_ORDER(x);
  return x;
}
#define SB_ZIP(a, b, bits, half) _mm512_unpack##half##_epi##bits(a, b)
SB_INTERLEAVE4(64, __m512i, sb_before_zips, SB_ZIP)

SB_INLINE sb_i8x64 sb_pack_i8x64(sb_i32x16 a, sb_i32x16 b, sb_i32x16 c, sb_i32x16 d) {
  return (sb_i8x64)sb_transpose_lanes(_mm512_packs_epi16(
      _mm512_packs_epi32((__m512i)a, (__m512i)b), _mm512_packs_epi32((__m512i)c, (__m512i)d)));
}
SB_INLINE sb_i8x32 sb_pack_i8x32(sb_i32x16 a, sb_i32x16 b) {
  const sb_i8x64 twice = sb_pack_i8x64(a, b, a, b);
  return __builtin_shufflevector(twice, twice, SB_FIRST32);
}
SB_INLINE sb_i8x64 sb_offset_pack_i8x64(sb_i32x16 a, sb_i32x16 b, sb_i32x16 c, sb_i32x16 d,
                                        int16_t n) {
  const __m512i low = _mm512_packs_epi32((__m512i)a, (__m512i)b), offset = _mm512_set1_epi16(n);
  const __m512i high = _mm512_packs_epi32((__m512i)c, (__m512i)d);
  if (n == -128) return (sb_i8x64)sb_transpose_lanes(_mm512_packus_epi16(low, high)) ^ INT8_MIN;
  return (sb_i8x64)sb_transpose_lanes(
      _mm512_packs_epi16(_mm512_adds_epi16(low, offset), _mm512_adds_epi16(high, offset)));
}
SB_INLINE sb_i8x32 sb_offset_pack_i8x32(sb_i32x16 a, sb_i32x16 b, int16_t n) {
  const sb_i8x64 twice = sb_offset_pack_i8x64(a, b, a, b, n);
  return __builtin_shufflevector(twice, twice, SB_FIRST32);
}
SB_INLINE sb_i8x16 sb_pack_i8x16(sb_i32x16 a) {
  return (sb_i8x16)_mm512_cvtsepi32_epi8((__m512i)a);
}

/* vpermi2w looks up 64 pairs of entries at a time. This finds the pair for the byte at `bit`. */
SB_INLINE __m512i sb_table_pairs(const int8_t *table, sb_i8x64 bytes, int bit) {
  const __m512i pair = (__m512i)((sb_u16x32)bytes >> (bit + 1));
  const __m512i sign = _mm512_set1_epi16((int16_t)(128 << bit));
#define SB_HALF(n)                                                      \
  _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 128 * n), pair, \
                            _mm512_loadu_si512(table + 128 * n + 64))
  const __mmask32 negative = _mm512_test_epi16_mask((__m512i)bytes, sign);
  return _mm512_mask_blend_epi16(negative, SB_HALF(1), SB_HALF(0));
}
SB_INLINE sb_i8x64 sb_table_i8x64(const int8_t *table, sb_i8x64 bytes) {
  const sb_i16x8 pairs = {0, 0x202, 0x404, 0x606, 0x808, 0xa0a, 0xc0c, 0xe0e};
  const __m512i picks = (__m512i)((bytes & 1) | (sb_i8x64)_mm512_broadcast_i32x4((__m128i)pairs));
  const __m512i odd = _mm512_shuffle_epi8(sb_table_pairs(table, bytes, 8), picks);
  const __m512i even = sb_table_pairs(table, bytes, 0);
  return (sb_i8x64)_mm512_mask_shuffle_epi8(odd, 0x5555555555555555, even, picks);
}
SB_NARROWER_TABLE(32, 64)
SB_NARROWER_TABLE(16, 32)

#endif
